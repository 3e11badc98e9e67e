"""Expressions as closures. A run computes the same few thousand formulas over and over, mostly on plain integers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cake.ir.dtypes import boolean, tf32
from cake.ir.expr import Apply, Cast, Const, Expr, Value, evaluate
from cake.ir.layout import Layout, slot_map
from cake.ir.ops import OPS
from cake.machine.threads import Threads

Formula = Callable[[Threads], Any]


def compile_formula(expr: Expr, layout: Layout | None) -> Formula:
    """A function that gives what `Threads.value(expr, layout)` does."""
    if isinstance(expr, Const):
        number = evaluate(expr, lambda leaf: leaf)
        return lambda threads: number
    if isinstance(expr, Value):
        name = expr.name
        if expr.layout and layout and expr.layout != layout:
            slots = np.array(slot_map(expr.layout, layout))
            return lambda threads: threads.registers[name].take(slots, axis=1)
        return lambda threads: threads.registers[name]
    if isinstance(expr, Apply):
        return _operation(expr, [compile_formula(arg, layout) for arg in expr.args])
    if isinstance(expr, Cast):
        operand = compile_formula(expr.arg, layout)
        cast = Cast(Value("operand", expr.arg.dtype), expr.dtype, expr.bitwise)
        return lambda threads: evaluate(cast, lambda _: operand(threads))
    return lambda threads: Threads.value(threads, expr)


def _operation(expr: Apply, operands: list[Formula]) -> Formula:
    op, dtype, types = OPS[expr.op], expr.dtype, [arg.dtype.compute for arg in expr.args]
    exact, storage = op.exact, dtype.storage

    def on_arrays(*args: Any) -> Any:
        result = op.numpy(*map(np.asarray, args, types))
        return result if dtype is tf32 or (result.dtype == storage and dtype.bits >= 32) else dtype.convert(result)

    if not exact or dtype.is_float:
        return lambda threads: on_arrays(*[operand(threads) for operand in operands])
    (low, high), is_bool = dtype.limits, dtype is boolean

    def compute(threads: Threads) -> Any:
        args = [operand(threads) for operand in operands]
        for arg in args:
            if not isinstance(arg, int):
                return on_arrays(*args)
        result = exact(*args)
        return bool(result) if is_bool else result if low <= result <= high else dtype.wrap(result)

    return compute
