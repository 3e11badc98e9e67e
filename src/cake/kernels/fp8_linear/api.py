"""`cake.kernels.fp8_linear`."""

from __future__ import annotations

import math

from cake.dispatch.functions import operator
from cake.ir.dtypes import bf16, e4m3, f32
from cake.kernels.fp8_linear import programs
from cake.kernels.fp8_linear.op import FP8_LINEAR
from cake.kernels.fp8_linear.problem import BLOCK
from cake.kernels.gemm.axes import as_rows
from cake.runtime import arrays
from cake.runtime.arrays import Array


def check_scaled(x: Array, x_scale: Array, weight: Array, weight_scale: Array) -> None:
    """Raise unless `x` [..., K] and `weight` [..., N, K] are e4m3, with float32 scales of the right shapes."""
    (*rows, _), (*groups, n, k) = x.shape, weight.shape
    n_blocks, k_blocks = (n + BLOCK - 1) // BLOCK, (k + BLOCK - 1) // BLOCK
    arrays.expect("x", x, (*rows, k), e4m3)
    arrays.expect("x_scale", x_scale, (*rows, k_blocks), f32)
    arrays.expect("weight", weight, (*groups, n, k), e4m3)
    arrays.expect("weight_scale", weight_scale, (*groups, n_blocks, k_blocks), f32)


def _allocate(x: Array, x_scale: Array, weight: Array, weight_scale: Array) -> Array:
    arrays.check(x=x, x_scale=x_scale, weight=weight, weight_scale=weight_scale)
    if x.ndim < 1 or weight.ndim != 2:
        raise ValueError(f"fp8_linear takes x [..., K] and weight [N, K], not {tuple(x.shape)}, {tuple(weight.shape)}")
    check_scaled(x, x_scale, weight, weight_scale)
    *rows, k = x.shape
    return (arrays.empty if k else arrays.zeros)(x, (*rows, weight.shape[0]), bf16)


@operator(_allocate)
def fp8_linear(x: Array, x_scale: Array, weight: Array, weight_scale: Array) -> Array:
    """`x @ weight.T` in bf16, for e4m3 `x` [..., K] and `weight` [N, K] of any size.

    Float32 scales multiply them: `x_scale` [..., K / 128] has one for each 128 elements of a row, and `weight_scale`
    [N / 128, K / 128] one for each block. Both quotients round up.
    """
    out = _allocate(x, x_scale, weight, weight_scale)
    (*rows, _), (n, k) = x.shape, weight.shape
    if (m := math.prod(rows)) and n and k:
        route = FP8_LINEAR.on(arrays.target(x)).route({"M": m, "N": n, "K": k})
        if len(rows) == 1 and m > 1 and (steps := arrays.strides(x_scale))[0] == 1 and steps[1] >= m:
            program, x_scale = programs.scales_by_column, x_scale.T
        else:
            program, x_scale = programs.fp8_linear, as_rows(arrays.contiguous(x_scale))
        operands = arrays.aligned(as_rows(x)), x_scale, arrays.aligned(weight), arrays.contiguous(weight_scale)
        program(*operands, as_rows(out), **route.parameters)
    return out
