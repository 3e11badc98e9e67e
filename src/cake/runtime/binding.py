"""`cake.ir.launch.bind`, written out for one program, since a server meets a new shape at every step."""

from __future__ import annotations

from functools import lru_cache, partial

from cake.ir.expr import SMS, Symbol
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
            axes.append((size, step, extent, None if is_free else stride, int(declared.usage != "in")))
    code.symbols, holds = lines | exact, []
    for size, step, extent, wanted, least in axes:
        holds.append(f"{size} < {2**31}" if code.value(extent) == size else f"{code.value(extent)} == {size} < {2**31}")
        agrees = "" if wanted is None else f"{code.value(wanted)} == "
        holds.append(f"({agrees}{step} >= {least} or {size} < 2)")
    holds += [code.value(requirement.condition) for requirement in launch_requirements(program)]
    for kernel in program.kernels:
        holds += [f"0 <= {code.value(size)} <= {most}" for size, most in zip(kernel.grid, GRID_LIMITS, strict=True)]
        holds += [f"{code.value(kernel.grid[0])} % {kernel.cluster} == 0"] * (kernel.cluster > 1)
    return " and ".join(dict.fromkeys(holds)) or "True"
