"""The ranges of values that follow from positions alone. PyTorch counts in 64 bits, which a GPU is slow at."""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable
from weakref import WeakKeyDictionary

from cake.frontends import graph as g
from cake.frontends.graph import Node
from cake.frontends.sizes import Dynamic
from cake.ir.dtypes import boolean, f32, i32, i64

Interval = tuple[float, float]
_LEAST, _MOST = i32.limits
_MONOTONE: dict[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge")},
    **{"min": min, "max": max, "floor": math.floor},
}
"""Their extremes lie at the corners of their operands' ranges."""
_KNOWN: WeakKeyDictionary[Node, Interval | None] = WeakKeyDictionary()


def narrowed(value: Node) -> Node:
    """The same element, with i32 for i64 and without the tests whose answer is known."""
    op, inputs = value.op, value.inputs
    if op == "where" and inputs[0].op == "constant":
        return inputs[1] if inputs[0].detail else inputs[2]
    if not inputs or inputs[-1].dtype is not i64 or not all(map(_fits, inputs[op == "where" :])):
        return value
    if value.dtype is boolean and (answers := _interval(value)) and answers[0] == answers[1]:
        return g.constant(answers[0], (), boolean)
    operands = [as_i32(x) if x.dtype is i64 else x for x in inputs]
    if op == "cast":
        return g.cast(operands[0], value.dtype)
    if value.dtype is boolean:
        return g.make(op, operands, (), boolean)
    return g.cast(g.make(op, operands, (), i32), i64) if value.dtype is i64 and _fits(value) else value


def _fits(value: Node) -> bool:
    ends = _interval(value)
    return ends is not None and ends[0] >= _LEAST and ends[1] <= _MOST


def as_i32(value: Node) -> Node:
    """Without passing through i64."""
    return g.cast(value.inputs[0] if value.op == "cast" and value.dtype is i64 else value, i32)


def _interval(value: Node) -> Interval | None:
    if value not in _KNOWN:
        _KNOWN[value] = _found(value)
    return _KNOWN[value]


def _found(value: Node) -> Interval | None:
    if value.op == "constant":
        if isinstance(value.detail, Dynamic):
            return (0, _MOST) if value.detail == Dynamic(value.detail.names[:1]) else None
        return (value.detail, value.detail) if math.isfinite(value.detail) else None
    if value.op == "index" and not value.inputs:
        least, most = value.detail.bounds(defaultdict(lambda: _MOST))
        return max(least, _LEAST), min(most, _MOST)
    if value.op not in g.ELEMENTWISE or value.dtype not in (i32, i64, f32, boolean):
        return None
    ends = [_interval(x) for x in value.inputs[value.op == "where" :]]
    known = [each for each in ends if each]
    if len(known) < len(ends):
        return None
    if value.op == "where":
        corners = [end for each in known for end in each]
    elif value.op == "cast" and value.dtype is not boolean:
        corners = [end if value.dtype is f32 else math.trunc(end) for end in known[0]]
    elif value.op in _MONOTONE:
        corners = [_MONOTONE[value.op](*corner) for corner in itertools.product(*known)]
    elif value.op in ("floordiv", "mod") and value.dtype.is_integer and known[1][0] > 0:
        corners = [0, known[1][1] - 1] if value.op == "mod" else [a // b for a, b in itertools.product(*known)]
    else:
        return None
    slack = 1e-6 * max(map(abs, corners)) * (value.dtype is f32)  # For its rounding.
    return min(corners) - slack, max(corners) + slack
