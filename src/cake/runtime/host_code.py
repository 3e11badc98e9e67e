"""Straight-line Python for the host's hot paths. Walking an expression's tree costs ten times as much as running it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any

import numpy as np

from cake.ir.dtypes import DType, boolean
from cake.ir.expr import Apply, Cast, Const, Expr, Symbol, host_value
from cake.ir.ops import OPS

_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_INFIX = {"add", "sub", "mul", "and", "or", "xor", *_COMPARISONS}
_STAY_IN_RANGE = {"and", "or", "xor", "mod"}
_CHOICES = {"min": "{1} if {1} < {0} else {0}", "max": "{1} if {1} > {0} else {0}", "where": "{1} if {0} else {2}"}


class HostCode:
    """A function's body. Its expressions read a dictionary named `symbols`, and give what `host_value` would."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {}
        self.names: dict[str, str] = {}
        """Of the expressions that have been computed."""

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
                return self.local(f"symbols[{expr.name!r}]")
            case Cast() if _is_whole(expr.arg) and expr.dtype.is_integer:
                (low, high), (least, most) = expr.arg.dtype.limits, expr.dtype.limits
                widens = least <= low and high <= most and expr.arg.dtype is not boolean
                return self.value(expr.arg) if widens else self._wrapped(f"{self.value(expr.arg)} + 0", expr.dtype)
            case Apply() if expr.op in _COMPARISONS or (OPS[expr.op].exact and all(map(_is_whole, expr.args))):
                return self._applied(expr)
        return self.local(f"{self.constant(functools.partial(_number, expr))}(symbols)")

    def values(self, exprs: Iterable[Expr]) -> str:
        return as_tuple(map(self.value, exprs))

    def define(self, header: str) -> Callable[..., Any]:
        exec(_compiled("\n    ".join([f"def {header}:", *self.lines])), self.scope)
        return self.scope[header.partition("(")[0]]

    def local(self, text: str) -> str:
        """A name for this Python expression, which is computed once."""
        if text not in self.names:
            self.names[text] = f"_value{len(self.names)}"
            self.lines.append(f"{self.names[text]} = {text}")
        return self.names[text]

    def _applied(self, expr: Apply) -> str:
        op, operands = OPS[expr.op], [*map(self.value, expr.args)]
        if op.name in _CHOICES:
            return self.local(_CHOICES[op.name].format(*operands))
        divides = op.name in ("floordiv", "mod") and isinstance(by := expr.args[1], Const) and by.value > 0
        self.scope[f"_{op.name}"] = op.exact
        is_infix = divides or op.name in _INFIX
        text = f" {op.symbol} ".join(operands) if is_infix else f"_{op.name}({', '.join(operands)})"
        if divides or op.name in _STAY_IN_RANGE or (op.name in _COMPARISONS and _is_whole(expr.args[0])):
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
