"""Which kernel multiplies two arrays, for `matmul`, `linear` and their gradients."""

from __future__ import annotations

import math

from cake.ir.dtypes import f32
from cake.kernels.gemm import blackwell, float32, mma
from cake.kernels.gemm.axes import Labelled, arranged, as_rows, reshaped
from cake.kernels.gemm.choice import Sizes, best_tiles, portable_tiles
from cake.kernels.gemm.sums import add_parts
from cake.kernels.gemm.tiles import tiled
from cake.kernels.linear.direct import direct
from cake.kernels.linear.op import LINEAR, SMALL_BATCH, WIDEST_TABULATED
from cake.runtime import arrays
from cake.runtime.arrays import Array

_TMA_AXES = 5
_FEW_RESULTS = 1 << 14
_LINE = 64
"""The 16-bit elements in a line of L2."""


def multiply(a: Labelled, b: Labelled, bias: Array | None, out: Array, tf32: bool = False) -> None:
    """`out = a @ b + bias`, for a contiguous `out` and the axes that `arranged` takes."""
    shape, b_shape = tuple(out.shape), b.array.shape
    if 0 in shape:
        return None
    rows, n, k = math.prod(shape[:-1]), shape[-1], b_shape[b.axes.index("k") - 2]
    if 0 in b_shape or 0 in a.array.shape:
        return add_parts(arrays.empty(out, (0, rows, n), f32), bias, as_rows(out), aligned=False)
    target, is_float32 = arrays.target(out), arrays.dtype_of(out) is f32
    on_hopper = "wgmma" in target.features
    # Hopper's tiles need results enough to fill the card. Elsewhere, the small-batch schedules take any weights.
    is_tiny = (rows <= 8 or rows * n <= _FEW_RESULTS) and max(n, k) <= WIDEST_TABULATED
    is_small = rows <= SMALL_BATCH and len(b_shape) == 2 and (is_tiny or not on_hopper)
    if is_small and not is_float32 and arrays.strides(a.array)[-1] == arrays.strides(b.array)[b.axes.index("k")] == 1:
        x, weight, out = reshaped(a.array, (rows, k)), b.array if b.axes == "nk" else b.array.T, as_rows(out)
        if k % 8:
            return direct(arrays.contiguous(x), arrays.contiguous(weight), bias, out, aligned=False, batch=16, depth=32)
        return LINEAR.on(target).choose(M=rows, N=n, K=k)(arrays.aligned(x), arrays.aligned(weight), bias, out)

    a, b, result = arranged(a, b, out)
    if len(shape) > 2:
        lengths = dict(zip(a.axes, a.array.shape, strict=True))
        m, k = lengths["m"], math.prod(size for letter, size in lengths.items() if letter not in result.axes)
        on_hopper &= max(len(a.axes), len(b.axes), len(result.axes)) <= _TMA_AXES
    else:
        m = rows
    straddles = bool(arrays.strides(a.array)[-2] % _LINE or arrays.strides(b.array)[-2] % _LINE)
    sizes = Sizes(rows // m, m, n, k, a.axes[-1] == "m", b.axes[-1] == "n", straddles)
    if is_float32:
        return float32.multiply(a, b, bias, result, sizes, on_hopper, tf32)
    if not on_hopper and bias is None and (a.axes, result.axes) == ("mk", "mn"):
        module = blackwell if "tcgen05" in target.features else mma
        return (module.matmul if b.axes == "kn" else module.matmul_nt)(a.array, b.array, result.array)
    tiles = best_tiles(sizes, arrays.sm_count(out))[1] if on_hopper else portable_tiles(m)
    return tiled(a.axes, b.axes, result.axes, tiles, n % 8 == 0)(a.array, b.array, bias, result.array)
