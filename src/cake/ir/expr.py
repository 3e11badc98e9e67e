"""Pure expressions: trees over constants, launch-time symbols, thread identities and registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from cake.ir.diagnostics import TYPE, require
from cake.ir.dtypes import DType, boolean, f32, i32, tf32
from cake.ir.layout import Layout
from cake.ir.node import Node, check_name
from cake.ir.ops import OPS


class Expr(Node):
    dtype: DType


@dataclass(frozen=True)
class Const(Expr):
    value: bool | int | float
    dtype: DType = i32

    def check(self) -> None:
        if not self.dtype.is_float:
            low, high = self.dtype.limits
            require(
                isinstance(self.value, int) and low <= self.value <= high,
                TYPE,
                f"{self.value} is not a value of {self.dtype}",
            )
        elif self.value != self.value:
            # Nodes compare as tuples of their fields, where NaN equals only the very same object.
            object.__setattr__(self, "value", math.nan)

    def __str__(self) -> str:
        return str(self.value)


@dataclass(frozen=True)
class Symbol(Expr):
    """A number that the host knows at launch: a dimension, a stride, a scalar argument, or `SMS`."""

    name: str
    dtype: DType = i32

    def check(self) -> None:
        check_name(self.name)

    def __str__(self) -> str:
        return self.name


SMS = Symbol("sm_count")
"""The number of multiprocessors of the device."""


@dataclass(frozen=True)
class Special(Expr):
    """Who is running. `thread` and `warp` count within one copy of the enclosing role; `rank` within the cluster."""

    name: Literal["lane", "thread", "warp", "copy", "block_thread", "block_x", "block_y", "block_z", "rank"]
    dtype: DType = i32

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Value(Expr):
    """Registers: one scalar in each thread, or a tile. The name is unique within a kernel."""

    name: str
    dtype: DType
    layout: Layout | None = None

    def check(self) -> None:
        check_name(self.name)

    @property
    def slots(self) -> int:
        return self.layout.slots if self.layout else 1

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Apply(Expr):
    op: str
    args: tuple[Expr, ...]
    dtype: DType

    def check(self) -> None:
        require(self.op in OPS, TYPE, f"there is no operation `{self.op}`", f"use one of {', '.join(OPS)}")
        require(
            OPS[self.op].result_type([arg.dtype for arg in self.args]) is self.dtype,
            TYPE,
            f"`{self.op}` does not give {self.dtype}",
        )

    def __str__(self) -> str:
        symbol = OPS[self.op].symbol
        if not symbol:
            return f"{self.op}({', '.join(map(str, self.args))})"
        return f" {symbol} ".join(
            f"({arg})" if isinstance(arg, Apply) and OPS[arg.op].symbol else str(arg) for arg in self.args
        )


@dataclass(frozen=True)
class Cast(Expr):
    """A conversion of the value or, if `bitwise`, a new reading of the same bits."""

    arg: Expr
    dtype: DType
    bitwise: bool = False

    def check(self) -> None:
        if self.bitwise:
            require(
                self.arg.dtype.bits == self.dtype.bits and boolean not in (self.dtype, self.arg.dtype),
                TYPE,
                f"the bits of {self.arg.dtype} cannot be read as {self.dtype}",
                "bitcast to a type of the same width",
            )

    def __str__(self) -> str:
        return f"{'bits_as_' * self.bitwise}{self.dtype}({self.arg})"


ZERO, ONE, TRUE = Const(0), Const(1), Const(True, boolean)


def constant(value: bool | int | float, dtype: DType) -> Const:
    """A literal as `dtype`. Floats are rounded now, so that every consumer sees the same number."""
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return Const(float(dtype.convert(float(value))), dtype)
    require(
        isinstance(value, int),
        TYPE,
        f"the literal {value} is not a value of {dtype}",
        "convert the other operand with `.to(cake.f32)`",
    )
    Const(value, dtype)
    return Const(bool(value) if dtype is boolean else int(value), dtype)


def apply(op: str, *args: Expr) -> Expr:
    """Build an operation, folding integer constants and identities so that static extents stay static."""
    require(op in OPS, TYPE, f"there is no operation `{op}`")
    dtype, exact = OPS[op].result_type([arg.dtype for arg in args]), OPS[op].exact
    known = [arg.value if isinstance(arg, Const) and not arg.dtype.is_float else None for arg in args]
    require(op not in ("floordiv", "mod") or known[1] != 0, TYPE, "division by zero", "divide by a positive number")
    if exact and None not in known:
        return constant(dtype.wrap(exact(*known)), dtype)
    if op == "where" and known[0] is not None:
        return args[1] if known[0] else args[2]
    neutral = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0, "mul": 1, "floordiv": 1}.get(op)
    if op == "and" and dtype is boolean:
        neutral = True
    if neutral is not None and known[1] == neutral:
        return args[0]
    if neutral is not None and known[0] == neutral and op in ("add", "or", "xor", "mul", "and"):
        return args[1]
    vanishes = (op == "mul" and 0 in known) or (op == "mod" and known[1] == 1)
    if vanishes and all(map(is_scalar, args)):
        return Const(0, dtype)
    return Apply(op, args, dtype)


def cast(arg: Expr, dtype: DType, bitwise: bool = False) -> Expr:
    if arg.dtype is dtype:
        return arg
    if isinstance(arg, Const) and not arg.dtype.is_float and dtype.is_integer and not bitwise:
        return Const(dtype.wrap(int(arg.value)), dtype)
    return Cast(arg, dtype, bitwise)


def leaves(expr: Expr) -> list[Expr]:
    if isinstance(expr, Apply):
        return [leaf for arg in expr.args for leaf in leaves(arg)]
    return leaves(expr.arg) if isinstance(expr, Cast) else [expr]


def is_launch_constant(expr: Expr) -> bool:
    """Whether the host can compute it."""
    return all(isinstance(leaf, Const | Symbol) for leaf in leaves(expr))


def is_scalar(expr: Expr) -> bool:
    return not any(isinstance(leaf, Value) and leaf.layout for leaf in leaves(expr))


def evaluate(expr: Expr, leaf: Callable[[Any], Any]) -> Any:
    """Compute as the GPU would. `leaf` gives Python numbers or NumPy arrays for symbols, specials and values."""
    if isinstance(expr, Const):
        return expr.dtype.compute.type(expr.value) if expr.dtype.is_float else expr.value
    if isinstance(expr, Apply):
        op, args = OPS[expr.op], [evaluate(arg, leaf) for arg in expr.args]
        if op.exact and all(isinstance(arg, int) for arg in args):
            result = op.exact(*args)
            return bool(result) if expr.dtype is boolean else expr.dtype.wrap(result)
        result = op.numpy(*(np.asarray(arg, node.dtype.compute) for arg, node in zip(args, expr.args, strict=True)))
        return result if expr.dtype is tf32 else expr.dtype.convert(result)
    if isinstance(expr, Cast):
        arg, source = evaluate(expr.arg, leaf), expr.arg.dtype
        if isinstance(arg, int) and expr.dtype.is_integer:
            return expr.dtype.wrap(int(arg))
        array = np.asarray(arg, source.compute)
        if expr.bitwise:
            return array.astype(source.storage).view(expr.dtype.storage).astype(expr.dtype.compute)
        return expr.dtype.convert(f32.convert(array) if expr.dtype.is_float and expr.dtype.bits < 32 else array)
    return leaf(expr)


def host_value(expr: Expr, symbols: Mapping[str, Any]) -> Any:
    """The value of a launch constant."""
    return evaluate(expr, lambda symbol: symbols[symbol.name])
