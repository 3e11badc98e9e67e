"""The checks of a product's arguments, and the arrays that it writes."""

from __future__ import annotations

from collections.abc import Sequence

from cake.ir.dtypes import bf16, f16, f32
from cake.runtime import arrays
from cake.runtime.arrays import Array


def check_operands(**named: Array | None) -> None:
    arrays.check(**named)
    first, differ = None, False
    for name, array in named.items():
        if array is not None and (dtype := arrays.dtype_of(array)) is not first:
            if dtype not in (bf16, f16, f32):
                raise TypeError(f"`{name}` must be bf16, f16 or f32, not {dtype}")
            first, differ = first or dtype, first is not None
    if differ:
        types = (f"`{name}` is {arrays.dtype_of(array)}" for name, array in named.items() if array is not None)
        raise TypeError(f"{', '.join(types)}: give them one type")


def product_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    if len(a) < 1 + (len(b) > 2) or len(b) < 2 or a[-1] != b[-2]:
        raise ValueError(f"matmul takes shapes [..., M, K] and [..., K, N], not {tuple(a)} and {tuple(b)}")
    if len(b) == 2:
        return *a[:-1], b[1]
    rank = max(len(a), len(b))
    pairs = list(zip(*((1,) * (rank - len(shape)) + tuple(shape[:-2]) for shape in (a, b)), strict=True))
    if any(ours != theirs and 1 not in (ours, theirs) for ours, theirs in pairs):
        raise ValueError(f"the leading axes of {tuple(a)} and {tuple(b)} do not broadcast")
    return *(theirs if ours == 1 else ours for ours, theirs in pairs), a[-2], b[-1]


def result_for(out: Array | None, like: Array, shape: Sequence[int]) -> Array:
    """What the kernels write: `out` itself, if it is contiguous and aligned."""
    if out is not None:
        arrays.expect("out", out, shape, arrays.dtype_of(like))
        if arrays.is_contiguous(out) and arrays.starts_aligned(out):
            return out
    return arrays.empty(like, shape)


def delivered(result: Array, out: Array | None) -> Array:
    if out is None or out is result:
        return result
    arrays.assign(out, result)
    return out


def as_matrices(array: Array) -> Array:
    """A vector as one row."""
    return array[None] if array.ndim == 1 else array
