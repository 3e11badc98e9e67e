"""Straight-line Python for the host's hot paths. Walking an expression's tree costs ten times as much as running it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any

import numpy as np

from cake.ir.dtypes import DType, boolean
from cake.ir.expr import Apply, Cast, Const, Expr, Symbol, host_value
from cake.ir.node import find
from cake.ir.ops import OPS

_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_INFIX = {"add", "sub", "mul", "and", "or", "xor", *_COMPARISONS}
_STAY_IN_RANGE = {"and", "or", "xor", "mod"}
_CHOICES = {"min": "{1} if {1} < {0} else {0}", "max": "{1} if {1} > {0} else {0}", "where": "{1} if {0} else {2}"}


class HostCode:
    """A function's body. Its expressions give what `host_value` would."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {}
        self.symbols: dict[str, str] = {}
        """The Python for each symbol's value."""
        self._names: dict[str, str] = {}

    def constant(self, value: Any) -> str:
        self.scope[name := f"_constant{len(self.scope)}"] = value
        return name

    def value(self, expr: Expr) -> str:
        """A name or a literal for a launch constant."""
        match expr:
            case Const() if _is_whole(expr):
                return f"({expr.value!r})"
            case Const():
                return self.constant(_number(expr, {}))
            case Symbol():
                return self.local(self.symbols[expr.name])
            case Cast() if _is_whole(expr.arg) and expr.dtype.is_integer:
                (low, high), (least, most) = expr.arg.dtype.limits, expr.dtype.limits
                widens = least <= low and high <= most and expr.arg.dtype is not boolean
                return self.value(expr.arg) if widens else self._wrapped(f"{self.value(expr.arg)} + 0", expr.dtype)
            case Apply() if expr.op in _COMPARISONS or (OPS[expr.op].exact and all(map(_is_whole, expr.args))):
                return self._applied(expr)
        used = ", ".join(f"{each.name!r}: {self.value(each)}" for each in find(expr, Symbol))
        return self.local(f"{self.constant(functools.partial(_number, expr))}({{{used}}})")

    def values(self, exprs: Iterable[Expr]) -> str:
        return as_tuple(map(self.value, exprs))

    def define(self, header: str) -> Callable[..., Any]:
        exec(_compiled("\n    ".join([f"def {header}:", *self.lines])), self.scope)
        return self.scope[header.partition("(")[0]]

    def local(self, text: str) -> str:
        """A name for this Python expression, which is computed once."""
        if text.isidentifier():
            return text
        if text not in self._names:
            self._names[text] = f"_value{len(self._names)}"
            self.lines.append(f"{self._names[text]} = {text}")
        return self._names[text]

    def _applied(self, expr: Apply) -> str:
        op, operands = OPS[expr.op], [*map(self.value, expr.args)]
        if op.name in _COMPARISONS and not _is_whole(expr.args[0]):
            operands = [f"float({each})" for each in operands]  # NumPy's scalars are slow to compare.
        if op.name in _CHOICES:
            return self.local(_CHOICES[op.name].format(*operands))
        if op.name in ("floordiv", "mod"):
            text = f" {op.symbol} ".join(operands)
            if isinstance(by := expr.args[1], Const) and by.value > 0:
                return self.local(text)
            text = f"({text} if {operands[1]} else 0)"
        else:
            self.scope[f"_{op.name}"] = op.exact
            text = f" {op.symbol} ".join(operands) if op.name in _INFIX else f"_{op.name}({', '.join(operands)})"
        if op.name in _STAY_IN_RANGE or op.name in _COMPARISONS:
            return self.local(text)
        return self.local(f"bool({text})") if expr.dtype is boolean else self._wrapped(text, expr.dtype)

    def _wrapped(self, text: str, dtype: DType) -> str:
        low, high = dtype.limits
        return self.local(
            f"_whole if {low} <= (_whole := {text}) <= {high} else (_whole + {-low} & {high - low}) + {low}"
        )


def as_tuple(parts: Iterable[str]) -> str:
    return f"({''.join(f'{part}, ' for part in parts)})"


@functools.lru_cache(1024)
def _compiled(source: str) -> CodeType:
    return compile(source, "<cake host code>", "exec")


def _is_whole(expr: Expr) -> bool:
    return not expr.dtype.is_float


def _number(expr: Expr, symbols: Mapping[str, Any]) -> Any:
    return np.asarray(host_value(expr, symbols)).item()
