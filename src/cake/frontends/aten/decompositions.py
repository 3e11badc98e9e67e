"""How PyTorch's operations are broken down into those that have rules: mostly by PyTorch, and a few here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from cake.frontends.aten.interpolation import INTERPOLATIONS, enlarging

aten = torch.ops.aten
_DECOMPOSED = """
    _softmax _log_softmax native_layer_norm _native_batch_norm_legit _adaptive_avg_pool2d var_mean
    _native_batch_norm_legit_no_training _native_batch_norm_legit_functional std std_mean linalg_vector_norm gelu elu
    leaky_relu diagonal_scatter addmv dot mv reflection_pad1d reflection_pad2d replication_pad2d
    cudnn_batch_norm
    mish_backward log_sigmoid_backward native_layer_norm_backward native_group_norm_backward
"""
"""Operations that PyTorch's core set keeps, or that this package has no rule for, and that PyTorch can decompose."""
_KEPT = ("logsumexp", "native_group_norm")
"""Operations whose rules give better kernels than their decompositions."""
_ON_LISTS = """
    add sub mul div addcmul addcdiv lerp sqrt rsqrt neg abs exp log pow sign reciprocal
    clamp_min clamp_max maximum minimum
"""
"""Those with a `_foreach_` form, as optimizers use."""


def decompositions() -> dict[Any, Callable[..., Any]]:
    table = {
        **core_aten_decompositions(),
        **get_decompositions([getattr(aten, name) for name in (*_DECOMPOSED.split(), *INTERPOLATIONS)]),
        aten.rms_norm.default: lambda *given, **named: _rms_norm(*given, **named)[0],
        aten._fused_rms_norm.default: _rms_norm,
        aten.silu_backward.default: _silu_backward,
        aten._cdist_forward.default: _distances,
        aten._foreach_norm.Scalar: lambda xs, ord=2, dtype=None: [
            torch.linalg.vector_norm(x, ord, dtype=dtype) for x in xs
        ],
    }
    table |= {getattr(aten, name).vec: enlarging(getattr(aten, name)) for name in INTERPOLATIONS}
    for name in _ON_LISTS.split():
        family = getattr(aten, f"_foreach_{name}")
        table |= {
            getattr(family, each): functools.partial(_for_each, name)
            for each in family.overloads()
            if "out" not in each
        }
    return {op: how for op, how in table.items() if op._opname not in _KEPT}


def _for_each(name: str, *arguments: Any, **options: Any) -> list[torch.Tensor]:
    count = max(len(each) for each in arguments if isinstance(each, list | tuple))
    calls = zip(*(each if isinstance(each, list | tuple) else [each] * count for each in arguments), strict=True)
    function = getattr(torch, {"maximum": "clamp_min", "minimum": "clamp_max"}.get(name, name))
    if name in ("addcmul", "addcdiv"):
        return [function(*call[:3], **({"value": call[3]} if call[3:] else options)) for call in calls]
    return [function(*call, **options) for call in calls]


def _silu_backward(upstream: Any, x: Any) -> Any:
    gate = torch.sigmoid(x)
    return upstream * gate * (1 + x * (1 - gate))


def _distances(a: Any, b: Any, p: float, mode: int | None) -> Any:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


def _rms_norm(x: Any, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> tuple[Any, Any]:
    """On a GPU this is a fused operation, which only recent releases of PyTorch can decompose."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean_square = (wide * wide).mean(list(range(-len(shape), 0)), keepdim=True)
    inverse = torch.rsqrt(mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps))
    return (wide * inverse if weight is None else wide * inverse * weight).type_as(x), inverse
