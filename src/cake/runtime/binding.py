"""`cake.ir.launch.bind`, written out for one program, since a server meets a new shape at every step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache, partial

from cake.ir.dtypes import boolean
from cake.ir.expr import SMS, Apply, Const, Expr, Symbol
from cake.ir.launch import GRID_LIMITS, as_line, launch_requirements, scalar_value
from cake.ir.program import Program
from cake.ir.resources import Tensor
from cake.runtime.host_code import HostCode, as_tuple


def write_binding(code: HostCode, program: Program, sm_count: int) -> str:
    """Find the symbols from lists named `geometry` and `values`. Gives the condition for arguments that plainly fit.

    The code raises `ValueError` for a wrong rank. `bind` itself says what is wrong, and judges empty arrays.
    """
    exact, lines, axes = {SMS.name: str(sm_count)}, dict[str, str](), []
    for at, declared in enumerate(program.arguments):
        if not isinstance(declared, Tensor):
            convert = lru_cache(64, typed=True)(partial(scalar_value, declared))
            exact[declared.name] = f"{code.constant(convert)}(values[{at}])"
            continue
        sizes, steps = ([f"{stem}{at}_{axis}" for axis in range(len(declared.shape))] for stem in ("size", "step"))
        code.lines.append(f"{as_tuple(sizes)}, {as_tuple(steps)} = geometry[{at}]")
        for size, extent in zip(sizes, declared.shape, strict=True):
            if isinstance(extent, Symbol):
                exact.setdefault(extent.name, size)
            elif line := as_line(extent):
                lines.setdefault(line[0].name, f"max(0, ({size} - {line[2]}) // {line[1]})")
        for size, step, extent, stride in zip(sizes, steps, declared.shape, declared.strides, strict=True):
            own = f"{step} if {size} > 1 else 0"
            is_free = isinstance(stride, Symbol) and exact.setdefault(stride.name, own) == own
            axes.append((size, step, extent, stride, is_free, declared.usage != "in"))
    code.symbols, holds = lines | exact, []
    # Many numbers are tested at once, by the bits that any of them has.
    sizes, steps = [], []
    for size, step, extent, stride, is_free, is_written in axes:
        holds += [f"{code.value(extent)} == {size}"] * (code.value(extent) != size)
        if not (isinstance(extent, Const) and extent.value < 2**31):
            sizes.append(code.value(extent))
        if is_free and not is_written:
            steps.append(code.value(stride))
        elif isinstance(stride, Const) and stride.value > 0:
            holds.append(f"({step} == {stride.value} or {size} < 2)")
        else:
            agrees = "" if is_free else f"{code.value(stride)} == "
            holds.append(f"({agrees}{step} >= {int(is_written)} or {size} < 2)")
    holds += [f"{_any_bits(sizes)} < {2**31}", f"{_any_bits(steps)} >= 0"]
    holds += _conditions(code, [requirement.condition for requirement in launch_requirements(program)])
    for kernel in program.kernels:
        for blocks, most in zip(kernel.grid, GRID_LIMITS, strict=True):
            if not (isinstance(blocks, Const) and 0 <= blocks.value <= most):
                holds.append(f"0 <= {code.value(blocks)} <= {most}")
        holds += [f"{code.value(kernel.grid[0])} % {kernel.cluster} == 0"] * (kernel.cluster > 1)
    return " and ".join(dict.fromkeys(holds))


def _conditions(code: HostCode, conditions: list[Expr]) -> list[str]:
    """Most ask for a multiple of a power of two, and those are tested together."""
    holds, multiples = [], defaultdict[int, list[str]](list)
    while conditions:
        match condition := conditions.pop():
            case Apply(op="and") if condition.dtype is boolean:
                conditions += condition.args
            case Apply(op="eq", args=(Apply(op="mod", args=(number, Const(value=int(unit)))), Const(value=0))) if (
                number.dtype.is_integer and unit > 0 and unit.bit_count() == 1
            ):
                multiples[unit].append(code.value(number))
            case _:
                holds.append(code.value(condition))
    return holds + [f"not {_any_bits(numbers)} & {unit - 1}" for unit, numbers in multiples.items()]


def _any_bits(numbers: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(numbers)) or 0})"
