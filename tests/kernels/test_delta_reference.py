"""The chunked float64 form that checks the benchmarks, against the token recurrence and its written-out gradients."""

import importlib
from pathlib import Path

import numpy as np
import pytest

from cake.kernels.kda.backward.reference import gradients
from cake.kernels.kda.contract import FUSED, GATED_DELTA_FUSED
from cake.kernels.kda.reference import recurrence, relative_l2

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("gates", "shift", "options"),
    [
        ((8,), -3, {**FUSED, "cu_seqlens": np.array([0, 70, 70, 75])}),
        ((8,), 40, GATED_DELTA_FUSED),
        ((), -6, {**GATED_DELTA_FUSED, "allow_neg_eigval": True, "initial_state": None}),
    ],
    ids=["packed", "forgetting", "gated-delta"],
)
def test_chunks_equal_the_recurrence(gates, shift, options, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    reference = importlib.import_module("delta_reference")
    monkeypatch.setattr(reference, "SLAB", 2**15)
    normal, (batch, count) = np.random.default_rng(0).standard_normal, (1, 3) if "cu_seqlens" in options else (2, 2)
    sizes = {"q": (1, 8), "k": (1, 8), "v": (2, 8), "g": (2, *gates), "beta": (2,)}
    case = {name: normal((batch, 75, *size)) for name, size in sizes.items()}
    case.update(A_log=0.1 * normal(2), dt_bias=normal((2, *gates)) + shift, initial_state=normal((count, 2, 8, 8)))
    case.update(options)
    upstream = normal(case["v"].shape), normal((count, 2, 8, 8))
    tensors = {name: torch.tensor(each) if isinstance(each, np.ndarray) else each for name, each in case.items()}

    found = *reference.by_chunks(**tensors), *reference.gradients_by_chunks(*map(torch.tensor, upstream), **tensors)
    for ours, exact in zip(found, (*recurrence(**case), *gradients(*upstream, **case)), strict=True):
        assert ours is None if exact is None else relative_l2(ours.numpy(), exact) < 1e-12
