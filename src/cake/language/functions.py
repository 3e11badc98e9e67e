"""Elementwise functions and warp-wide helpers, on scalars and tiles alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cake.instructions.warp import Ballot
from cake.ir.dtypes import u32
from cake.ir.ops import OPS
from cake.language import tracer
from cake.language.control import lane
from cake.language.values import Scalar, Traced, as_expr, elementwise, shuffle


def _function(op: str) -> Callable[..., Any]:
    def function(*operands: Any) -> Any:
        exact = OPS[op].exact
        return (
            exact(*operands)
            if exact and not any(isinstance(item, Traced) for item in operands)
            else elementwise(op, *operands)
        )

    function.__name__, function.__doc__ = op, f"Elementwise `{op}`. {OPS[op].doc}".strip()
    return function


where, minimum, maximum, fma = _function("where"), _function("min"), _function("max"), _function("fma")
exp2, log2, rcp, rsqrt, tanh = (
    _function("exp2"),
    _function("log2"),
    _function("rcp"),
    _function("rsqrt"),
    _function("tanh"),
)
exp, log, log1p, sqrt = _function("exp"), _function("log"), _function("log1p"), _function("sqrt")
floor, ceil, rint, sin, cos = (
    _function("floor"),
    _function("ceil"),
    _function("rint"),
    _function("sin"),
    _function("cos"),
)
indicator, popcount, leading_zeros = _function("indicator"), _function("popcount"), _function("leading_zeros")


def cdiv(a: Any, b: Any) -> Any:
    """`a / b`, rounded up."""
    return (a + (b - 1)) // b


def ballot(condition: Any) -> Any:
    """A u32 whose bit n is lane n's condition."""
    result = tracer.new_value(u32)
    tracer.emit(Ballot, result, as_expr(condition))
    return Scalar(result)


def warp_reduce(op: str, value: Any) -> Any:
    """Combine a value over the 32 lanes with `add`, `min`, `max`, `and`, `or` or `xor`; every lane gets the result."""
    for bit in (1, 2, 4, 8, 16):
        value = elementwise(op, value, shuffle(value, xor=bit))
    return value


def warp_scan(op: str, value: Any) -> Any:
    """The inclusive scan of a value over the 32 lanes."""
    for distance in (1, 2, 4, 8, 16):
        value = where(lane() >= distance, elementwise(op, shuffle(value, up=distance), value), value)
    return value
