"""How many blocks of a kernel run at once, without compiling it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

from cake.cost.compiler import is_load
from cake.cost.survey import touches_memory
from cake.ir.expr import Value
from cake.ir.program import For, Instruction, Kernel, While, instructions, statements
from cake.targets import Target

MAX_BLOCKS_PER_SM, MOST_REGISTERS = 32, 255
BASE_REGISTERS, ELEMENTWISE_BASE_REGISTERS = 32, 22
LARGE_CLUSTER, LARGE_CLUSTERS_FILL = 8, 0.92
Lifetime = tuple[int, int]


def occupancy(kernel: Kernel, target: Target) -> int:
    """The blocks that one multiprocessor holds."""
    if any(role.registers for role in kernel.roles):
        return kernel.blocks_per_sm
    by_registers = max(kernel.blocks_per_sm, target.registers_per_sm // (kernel.threads * _registers(kernel)))
    by_memory = (target.shared_bytes + 1024) // (kernel.shared_bytes + 1024)
    return max(1, min(MAX_BLOCKS_PER_SM, target.threads_per_sm // kernel.threads, by_registers, by_memory))


def usable_sms(sm_count: int, cluster: int) -> int:
    """A cluster lies within one GPC, and large ones leave some multiprocessors of each over."""
    usable = sm_count if cluster < LARGE_CLUSTER else int(LARGE_CLUSTERS_FILL * sm_count)
    return max(cluster, usable // cluster * cluster)


def _registers(kernel: Kernel) -> int:
    """Without products or a loop around an exchange between threads, ptxas works through tiles element by element.
    It then only holds whole what is loaded, and what outlives an exchange."""
    code = list(instructions(kernel.body))
    lifetimes = _lifetimes(code)
    count = BASE_REGISTERS + _peak(lifetimes)
    loops = (part for part in statements(kernel.body) if isinstance(part, For | While))
    is_recurrent = any(_exchanges(each) for loop in loops for each in instructions(loop.body))
    if not is_recurrent and not any(each.cost().get("tensor") for each in code):
        exchanges = list(accumulate(map(_exchanges, code)))
        kept = _peak(
            {tile: (born, dead) for tile, (born, dead) in lifetimes.items() if exchanges[born] < exchanges[dead]}
        )
        loaded = sum(max(1, _size(each.defines)) for each in code if each.defines and is_load(each))
        count = min(count, ELEMENTWISE_BASE_REGISTERS + max(kept, loaded) + min(kept, loaded) / 4)
    return min(MOST_REGISTERS, math.ceil(count / 8) * 8)


def _exchanges(instruction: Instruction) -> bool:
    return bool(instruction.effects) and not touches_memory(instruction)


def _lifetimes(code: Sequence[Instruction]) -> dict[Value, Lifetime]:
    """Of tiles, in source order."""
    found: dict[Value, Lifetime] = {}
    for position, instruction in enumerate(code):
        for value in (*instruction.reads, instruction.defines, instruction.updates):
            if value and value.layout:
                found[value] = found.get(value, (position,))[0], position
    return found


def _peak(lifetimes: Mapping[Value, Lifetime]) -> float:
    changes = (
        (at, sign * _size(tile)) for tile, ends in lifetimes.items() for at, sign in zip(ends, (1, -1), strict=True)
    )
    return max(accumulate((change for _, change in sorted(changes)), initial=0.0))


def _size(value: Value) -> float:
    return value.slots * value.dtype.bits / 32
