"""RMSNorm fused with a residual: add `x` to the residual stream, and normalize the sum."""

import functools

import cake
from cake import Out, Tensor, bf16, f32

T, H = cake.dims("T H")


def normal(draw):
    return {"x": draw.normal(draw.T, draw.H), "residual": draw.normal(draw.T, draw.H), "weight": draw.normal(draw.H)}


def extreme(draw):
    """Rows from 1e-6, where `eps` decides, to 1e6, where float16 overflows."""
    arrays, scale = normal(draw), 10 ** (12 * draw.uniform(draw.T, 1) - 6)
    return {**arrays, "x": arrays["x"] * scale, "residual": arrays["residual"] * scale}


def reference(x, residual, weight, eps):
    total = x + residual
    return total, total * ((total * total).mean(-1)[..., None] + eps) ** -0.5 * weight


@functools.cache
def compiled():
    import torch

    def fused(x, residual, weight, eps):
        return [each.to(x.dtype) for each in reference(x.float(), residual.float(), weight.float(), eps)]

    return torch.compile(fused, dynamic=False)


RMSNORM = cake.Workload(
    name="add-rmsnorm",
    description="`total = x + residual`, and `out = total / sqrt(mean(total^2) + eps) * weight`, before rounding.",
    arguments={
        "x": Tensor[bf16, T, H],
        "residual": Tensor[bf16, T, H],
        "weight": Tensor[bf16, H],
        "total": Out[bf16, T, H],
        "out": Out[bf16, T, H],
        "eps": f32,
    },
    shape={"T": 16384, "H": 4096, "eps": 1e-6},
    small=[{"T": 5}, {"T": 11, "H": 1000}],
    inputs={"normal": normal, "extreme": extreme},
    reference=reference,
    tolerance=2**-8,
    library="either",
    baselines={"torch.compile": lambda **arguments: compiled()(**arguments)},
    seed="schedule.py",
)
