"""`cake.kernels.linear`."""

from __future__ import annotations

from cake.dispatch.functions import operator
from cake.kernels.gemm.axes import Labelled
from cake.kernels.gemm.float32 import allows_tf32
from cake.kernels.gemm.gradients import bias_gradient, gradient_of
from cake.kernels.gemm.results import as_matrices, check_operands, delivered, result_for
from cake.kernels.gemm.routes import multiply
from cake.runtime import arrays
from cake.runtime.arrays import Array


def linear(x: Array, weight: Array, bias: Array | None = None, *, out: Array | None = None) -> Array:
    """`x @ weight.T + bias` for `x` [..., K], `weight` [N, K] and `bias` [N] of one type, summed in float32.

    Types, gradients and `out` are as for `matmul`.
    """
    return _linear(x, weight, bias) if out is None else _linear_out(x, weight, bias, out)


def _result_shape(x: Array, weight: Array, bias: Array | None) -> tuple[int, ...]:
    inputs, weights = tuple(x.shape), tuple(weight.shape)
    if not inputs or len(weights) != 2 or inputs[-1] != weights[1]:
        raise ValueError(f"linear takes shapes [..., K] and [N, K], not {inputs} and {weights}")
    n = weights[0]
    if bias is not None and tuple(bias.shape) != (n,):
        raise ValueError(f"`bias` must have shape ({n},), not {tuple(bias.shape)}")
    return *inputs[:-1], n


def _allocate(x: Array, weight: Array, bias: Array | None = None) -> Array:
    check_operands(x=x, weight=weight, bias=bias)
    return arrays.empty(x, _result_shape(x, weight, bias))


@arrays.replayed
def _layer(x: Array, weight: Array, bias: Array | None, out: Array | None, tf32: bool) -> Array:
    check_operands(x=x, weight=weight, bias=bias, out=out)
    result, bias = result_for(out, x, _result_shape(x, weight, bias)), None if bias is None else arrays.contiguous(bias)
    multiply(Labelled(as_matrices(x), "mk"), Labelled(weight, "nk"), bias, as_matrices(result), tf32)
    return delivered(result, out)


def _gradients(upstream: Array, _: Array, x: Array, weight: Array, bias: Array | None) -> dict[str, Array]:
    upstream, found = as_matrices(upstream), {}
    if x.requires_grad:
        found["x"] = gradient_of(x, upstream, weight)
    if weight.requires_grad:
        found["weight"] = gradient_of(weight, upstream.mT, as_matrices(x))
    if bias is not None and bias.requires_grad:
        found["bias"] = bias_gradient(upstream)
    return found


@operator(
    _allocate,
    name="linear",
    backward=_gradients,
    reads={"x": ["weight"], "weight": ["x"]},
    autocast=("x", "weight", "bias"),
    replay=False,
)
def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    return _layer(x, weight, bias, None, allows_tf32(x))


@operator(lambda given: given["out"], name="linear_out", mutates=("out",), replay=False)
def _linear_out(x: Array, weight: Array, bias: Array | None, out: Array) -> Array:
    return _layer(x, weight, bias, out, allows_tf32(x))
