"""`cake.ir.launch.bind`, written out for one program, since a server meets a new shape at every step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from cake.ir.expr import SMS, Expr, Symbol
from cake.ir.launch import GRID_LIMITS, Symbols, as_line, bind, launch_requirements, scalar_value
from cake.ir.program import Program
from cake.ir.resources import Tensor
from cake.runtime.host_code import HostCode, as_tuple


def binder(program: Program) -> Callable[[Sequence[Any], int], Symbols]:
    """`bind` for this program. Whatever it does not plainly accept goes to `bind` itself, which says what is wrong."""
    accept = _acceptance(program)

    def bound(geometry: Sequence[Any], sm_count: int) -> Symbols:
        try:
            symbols = accept(geometry, sm_count)
        except (KeyError, ValueError):  # No tensor gives a dimension, or one has another rank.
            symbols = None
        return symbols or bind(program, [*map(usable, geometry)], sm_count)

    return bound


def usable(given: Any) -> Any:
    """An empty array may come with any strides. They are never used, so give it some that alignment accepts."""
    if isinstance(given, tuple) and 0 in given[0]:
        return given[0], (*[16] * (len(given[0]) - 1), 1)
    return given


def _acceptance(program: Program) -> Callable[[Sequence[Any], int], Symbols | None]:
    code, exact, lines = HostCode(), {SMS.name: "sm_count"}, dict[str, str]()
    axes: list[tuple[str, str, Expr, Expr]] = []
    for at, declared in enumerate(program.arguments):
        if not isinstance(declared, Tensor):
            convert = lru_cache(64, typed=True)(partial(scalar_value, declared))
            exact[declared.name] = code.local(f"{code.constant(convert)}(geometry[{at}])")
            continue
        sizes, steps = ([f"{stem}{at}_{axis}" for axis in range(len(declared.shape))] for stem in ("size", "step"))
        code.lines.append(f"{as_tuple(sizes)}, {as_tuple(steps)} = geometry[{at}]")
        axes += zip(sizes, steps, declared.shape, declared.strides, strict=True)
        for size, extent in zip(sizes, declared.shape, strict=True):
            if isinstance(extent, Symbol):
                exact.setdefault(extent.name, size)
            elif line := as_line(extent):
                lines.setdefault(line[0].name, f"max(0, ({size} - {line[2]}) // {line[1]})")
        for size, step, stride in zip(sizes, steps, declared.strides, strict=True):
            if isinstance(stride, Symbol):
                exact.setdefault(stride.name, code.local(f"{step} if {size} > 1 else 0"))
    found = {name: code.local(text) for name, text in lines.items() if name not in exact} | exact
    code.lines.append(f"symbols = {{{', '.join(f'{name!r}: {local}' for name, local in found.items())}}}")
    code.names |= {f"symbols[{name!r}]": local for name, local in found.items()}
    holds = []
    for size, step, extent, stride in axes:
        holds.append(f"{size} < {2**31}" if code.value(extent) == size else f"{code.value(extent)} == {size} < {2**31}")
        is_free = (wanted := code.value(stride)) == code.names.get(f"{step} if {size} > 1 else 0")
        holds.append(f"{wanted} >= 0" if is_free else f"({wanted} == {step} >= 0 or {size} < 2)")
    holds += [code.value(requirement.condition) for requirement in launch_requirements(program)]
    for kernel in program.kernels:
        holds += [f"0 <= {code.value(size)} <= {most}" for size, most in zip(kernel.grid, GRID_LIMITS, strict=True)]
        holds += [f"{code.value(kernel.grid[0])} % {kernel.cluster} == 0"] * (kernel.cluster > 1)
    code.lines.append(f"if {' and '.join(dict.fromkeys(holds)) or True}: return symbols")
    return code.define("accept(geometry, sm_count)")
