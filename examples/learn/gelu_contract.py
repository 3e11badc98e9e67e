"""The exact GELU, to a tolerance that the tanh approximation misses."""

import math

import numpy as np

import cake
from cake import Out, Tensor, f32


def torch_gelu(x):
    import torch

    return torch.nn.functional.gelu(x)


GELU = cake.Workload(
    name="gelu",
    arguments={"x": Tensor[f32, "N"], "out": Out[f32, "N"]},
    shape={"N": 1 << 20},
    small=[{"N": 1500}],
    inputs={"normal": lambda draw: {"x": draw.normal(draw.N)}, "wide": lambda draw: {"x": 8 * draw.normal(draw.N)}},
    reference=lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    tolerance=2e-6,
    baselines={"torch": torch_gelu},
    seed="gelu.py",
)
