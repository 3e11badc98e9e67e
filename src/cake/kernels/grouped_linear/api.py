"""`cake.kernels.grouped_linear`."""

from __future__ import annotations

import math

from cake.dispatch.functions import needs_gradient, operator
from cake.ir.dtypes import bf16, e4m3, f16, i32, i64
from cake.kernels.fp8_linear.api import check_scaled
from cake.kernels.gemm.axes import as_rows
from cake.kernels.grouped_linear import programs
from cake.kernels.grouped_linear.op import GROUPED, GROUPED_FP8
from cake.kernels.grouped_linear.weight_gradient import tiling, weight_gradient
from cake.runtime import arrays
from cake.runtime.arrays import Array
from cake.runtime.executable import NoBackward

_NOT_IN_FP8 = "`grouped_linear` has no backward pass in fp8: use `torch.no_grad()`, or detach its inputs"


def _allocate(
    x: Array, weight: Array, sizes: Array, x_scale: Array | None = None, weight_scale: Array | None = None
) -> Array:
    arrays.check(x=x, weight=weight, sizes=sizes, x_scale=x_scale, weight_scale=weight_scale)
    inputs, weights = tuple(x.shape), tuple(weight.shape)
    if len(inputs) not in (2, 3) or len(weights) != 3:
        raise ValueError(f"grouped_linear takes x [M, K] or [E, M, K] and weight [E, N, K], not {inputs}, {weights}")
    (groups, n, k), dtype = weights, arrays.dtype_of(x)
    arrays.expect("x", x, (groups, inputs[-2], k)[-len(inputs) :], bf16, f16, e4m3)
    arrays.expect("weight", weight, weights, dtype)
    arrays.expect("sizes", sizes, (groups,), i32, i64)
    if not (x_scale is not None) == (weight_scale is not None) == (dtype is e4m3):
        raise ValueError("e4m3 operands need both `x_scale` and `weight_scale`, and others take neither")
    if dtype is e4m3:
        check_scaled(x, x_scale, weight, weight_scale)
    return (arrays.empty if groups and k else arrays.zeros)(x, (*inputs[:-1], n), bf16 if dtype is e4m3 else dtype)


def grouped_linear(
    x: Array, weight: Array, sizes: Array, x_scale: Array | None = None, weight_scale: Array | None = None
) -> Array:
    """Each group's rows of `x` times `weight[e].T`, for `weight` [E, N, K] and int32 or int64 `sizes` [E].

    `x` [M, K] holds each group's `sizes[e]` rows in turn; or `x` is [E, M, K], and group e has the first `sizes[e]`
    rows of `x[e]`. Other rows give zeros, and a size is cut to the rows that there are. The operands are bf16 or f16;
    or e4m3 with scales as in `fp8_linear`, and then the result is bf16 and there is no backward pass.
    """
    if x_scale is not None and needs_gradient([x, weight, x_scale, weight_scale]):
        raise NoBackward(_NOT_IN_FP8)
    return _grouped_linear(x, weight, sizes, x_scale, weight_scale)


def _multiply(
    x: Array, weight: Array, sizes: Array, x_scale: Array | None = None, weight_scale: Array | None = None
) -> Array:
    out = _allocate(x, weight, sizes, x_scale, weight_scale)
    (*rows, _), (groups, n, k) = x.shape, weight.shape
    if not ((m := math.prod(rows)) and groups and n and k):
        return out
    op, program, scales = GROUPED, programs.grouped, []
    if x_scale is not None:
        op, program = GROUPED_FP8, programs.grouped_fp8
        scales = [arrays.contiguous(x_scale).reshape(m, -1), arrays.contiguous(weight_scale)]
    elif arrays.strides(weight)[1] == 1 and not arrays.is_aligned(weight):
        program, weight = programs.grouped_transposed, weight.swapaxes(1, 2)
    route = op.on(arrays.target(x)).route({"M": m, "N": n, "K": k, "E": groups})
    operands = _rows(x), arrays.aligned(weight), arrays.contiguous(sizes)
    program(*operands, *scales, as_rows(out), masked=len(rows) == 2, **route.parameters)
    return out


def _rows(array: Array) -> Array:
    return arrays.aligned(as_rows(array))


def _gradients(
    upstream: Array, _: Array, x: Array, weight: Array, sizes: Array, x_scale: Array | None, weight_scale: Array | None
) -> dict[str, Array]:
    if x_scale is not None:
        raise NoBackward(_NOT_IN_FP8)
    found = {}
    if x.requires_grad:
        found["x"] = _input_gradient(upstream, weight.mT, sizes)
    if weight.requires_grad:
        # It is laid out as the weight is, so that autograd keeps it without a copy.
        by_column = weight.stride()[1] == 1 and weight.stride()[2] != 1
        found["weight"] = (
            grouped_weight_gradient(x, upstream, sizes).mT if by_column else grouped_weight_gradient(upstream, x, sizes)
        )
    return found


_grouped_linear = operator(
    _allocate,
    name="grouped_linear",
    backward=_gradients,
    reads={"x": ["weight", "sizes"], "weight": ["x", "sizes"]},
    autocast=("x", "weight"),
)(_multiply)
_input_gradient = operator(_allocate, name="grouped_input_gradient")(_multiply)


def _allocate_weights(upstream: Array, x: Array, sizes: Array) -> Array:
    arrays.check(upstream=upstream, x=x, sizes=sizes)
    if x.ndim not in (2, 3) or upstream.ndim != x.ndim or sizes.ndim != 1:
        shapes = ", ".join(str(tuple(each.shape)) for each in (upstream, x, sizes))
        raise ValueError(
            f"grouped_weight_gradient takes [M, N], [M, K] and [E], or [E, M, N] and [E, M, K], not {shapes}"
        )
    rows = (sizes.shape[0], x.shape[-2])[1 - x.ndim :]
    arrays.expect("x", x, (*rows, x.shape[-1]), bf16, f16)
    arrays.expect("upstream", upstream, (*rows, upstream.shape[-1]), arrays.dtype_of(x))
    arrays.expect("sizes", sizes, sizes.shape, i32, i64)
    return arrays.empty(x, (sizes.shape[0], upstream.shape[-1], x.shape[-1]))


@operator(_allocate_weights)
def grouped_weight_gradient(upstream: Array, x: Array, sizes: Array) -> Array:
    """The gradient of `grouped_linear`'s weight, [E, N, K], from that of its result. Rows outside the groups have no
    effect, and an empty group gives zeros."""
    out = _allocate_weights(upstream, x, sizes)
    groups, n, k = out.shape
    if groups and n and k:
        tiles = tiling(math.prod(x.shape[:-1]), groups, n, k, arrays.sm_count(x))
        options = {"masked": x.ndim == 3, "staged": k % 8 == 0, **tiles}
        weight_gradient(_rows(upstream), _rows(x), arrays.contiguous(sizes), out, **options)
    return out
