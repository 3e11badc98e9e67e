"""The checks and conversions that the attention functions share, forward and backward."""

from __future__ import annotations

import math
from functools import lru_cache
from numbers import Integral
from typing import Any

from cake.kernels.attention.hopper import Half
from cake.kernels.attention.problem import LOWER_RIGHT
from cake.runtime import arrays
from cake.runtime.arrays import Array

SMALLEST_SCALE = 1e-37
"""Stands in for a scale of 0, by which a masked score of minus infinity cannot be multiplied."""
LARGEST_SOFTCAP = 1e4
"""A capped score is off by about 2^-22 of the cap, which beyond this would show in 16-bit weights."""


def is_lower_right(causal: bool | str) -> bool:
    if isinstance(causal, str) and causal != LOWER_RIGHT:
        raise ValueError(f"`causal` is True, False or {LOWER_RIGHT!r}, not {causal!r}")
    return isinstance(causal, str)


def mask_of(causal: bool, lower_right: bool, q: Array, k: Array) -> bool | str:
    """With as many keys as queries, the two causal masks are one."""
    return LOWER_RIGHT if lower_right and (q.shape[2] != k.shape[2] or not causal) else causal


def window_of(window: int | None) -> int | None:
    """It is checked before torch's operator, whose fake may get a symbolic integer."""
    if window is not None and (isinstance(window, bool) or not isinstance(window, Integral)):
        raise ValueError(f"`window` must be a positive integer, the number of keys that a query sees; it is {window!r}")
    return None if window is None else int(window)


def along_keys(bias: Array | None) -> Array | None:
    """A copy, if one is needed, still shares what batches, heads or queries shared."""
    if bias is None or (strides := arrays.strides(bias))[3] == 1 or bias.shape[3] == 1:
        return bias
    distinct = bias[tuple(slice(None if stride else 1) for stride in strides[:3])]
    return arrays.broadcast(arrays.copy(distinct), bias.shape)


def offsets_of(cu_seqlens: Array) -> Array:
    """No sequences are as one that is empty, whose kernel clears the rows after it."""
    return arrays.contiguous(cu_seqlens) if cu_seqlens.shape[0] > 1 else arrays.zeros(cu_seqlens, (2,))


def check_dense(
    q: Array, k: Array, v: Array, causal: bool, window: int | None, scale: float | None, softcap: float | None, **_: Any
) -> tuple[int, ...]:
    """Gives the shape of the result."""
    queries, keys, values = q.shape, k.shape, v.shape
    if len(queries) == len(keys) == len(values) == 4:
        (batches, heads, t, size), (key_batches, groups, s, key_size), (*leading, width) = queries, keys, values
        if key_batches == batches and leading == [batches, groups, s]:
            check(q, k, v, heads, groups, (size, key_size, width), causal, window, scale, softcap)
            return batches, heads, t, width
    raise ValueError(f"attention takes q [B, H, T, D], k [B, G, S, D] and v [B, G, S, DV], not {shapes(q, k, v)}")


def check(
    q: Array,
    k: Array,
    v: Array,
    heads: int,
    groups: int,
    head_sizes: tuple[int, int, int],
    causal: bool,
    window: int | None,
    scale: float | None,
    softcap: float | None,
    in_fp8: bool = False,
) -> None:
    if (dtype := arrays.dtype_of(q)) not in Half.options:
        raise TypeError(f"attention takes bf16 or f16, not {dtype}")
    if not in_fp8 and not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"the queries are {dtype}, and keys and values must have one type with them, not {k.dtype} and {v.dtype}"
        )
    size, key_size, width = head_sizes
    if size != key_size or size % 8 or width % 8 or not (0 < size <= 256 and 0 < width <= 256):
        raise ValueError(f"head sizes must be multiples of 8 up to 256, the same for q and k: {shapes(q, k, v)}")
    if groups == 0 or heads % groups:
        raise ValueError(f"the {groups} key heads must divide the {heads} query heads")
    if window is not None and not (causal and 0 < window < 2**30):
        raise ValueError(f"`window` must be a positive integer below 2^30, with `causal`; it is {window!r}")
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"`scale` must be finite, not {scale}")
    if softcap is not None and not 0 < softcap <= LARGEST_SOFTCAP:
        raise ValueError(f"`softcap` must be positive and at most {LARGEST_SOFTCAP:g}, or None; it is {softcap}")


def options_of(
    size: int, scale: float | None, window: int | None, softcap: float | None
) -> tuple[float, dict[str, Any]]:
    """The kernels' positive scale, and their parameters."""
    scale = size**-0.5 if scale is None else scale
    return max(abs(scale), SMALLEST_SCALE), {"negated": scale < 0, "window": window and int(window), "softcap": softcap}


@lru_cache(1024)
def with_parameters(schedule: Any, **parameters: Any) -> Any:
    return schedule.with_parameters(**parameters)


def number(given: float | None) -> float | None:
    return None if given is None else float(given)


def shapes(*given: Array) -> str:
    return ", ".join(str(tuple(each.shape)) for each in given)
