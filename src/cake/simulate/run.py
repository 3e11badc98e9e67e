"""Simulating a whole program."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cake.ir import effects
from cake.ir.facts import Facts, Spread
from cake.ir.launch import bind, grid_of, shape_of
from cake.ir.program import Instruction, Kernel, Program, RoleRegion, instructions
from cake.ir.resources import Role, Tensor
from cake.simulate.cluster import POISON, Cluster
from cake.simulate.timing import Timing, TimingChoice


def poisoned(shape: Sequence[int], storage: np.dtype[Any]) -> np.ndarray:
    """An array of NaN or -1, so that what nothing wrote shows."""
    return np.full((*shape[:-1], shape[-1] * storage.itemsize), POISON, np.uint8).view(storage)


class Launch:
    """One call of a program: its symbols and its global memory."""

    def __init__(self, program: Program, arguments: Sequence[Any], sm_count: int, timing: TimingChoice) -> None:
        self.program, self.timing = program, Timing(timing)
        geometry = [
            (given.shape, [stride // given.itemsize for stride in given.strides])
            if isinstance(given, np.ndarray) and given.ndim
            else given
            for given in arguments
        ]
        self.symbols = bind(program, geometry, sm_count)
        self.arrays = {
            tensor.name: poisoned(shape_of(tensor, self.symbols), tensor.dtype.storage) for tensor in program.scratch
        }
        for declared, given in zip(program.arguments, arguments, strict=True):
            if isinstance(declared, Tensor):
                if given.dtype != declared.dtype.storage:
                    raise TypeError(f"`{declared}` must be {declared.dtype}, not {given.dtype}")
                self.arrays[declared.name] = given

    def memory(self, tensor: Tensor, row_bytes: int = 1) -> np.ndarray:
        return self.arrays[tensor.name]

    def wrote(self, tensor: Tensor, index: Any, instruction: Instruction | None) -> None:
        """Told of every write to global memory."""

    def run(self) -> None:
        with np.errstate(all="ignore"):
            for kernel in self.program.kernels:
                facts = Facts(self.program, kernel)
                teams = [team for role in kernel.roles for team in self._teams(kernel, role, facts)]
                width, height, depth = grid_of(kernel, self.symbols)
                for z, y, x in itertools.product(range(depth), range(height), range(0, width, kernel.cluster)):
                    Cluster(self, kernel, (x, y, z), teams).run()

    def _teams(self, kernel: Kernel, role: Role, facts: Facts) -> list[range]:
        """Up to a warpgroup steps as one, which is much faster, unless its warps might wait for different things."""
        size = 4 if role.warps % 4 == 0 else role.warps if role.warps < 4 else 1
        own = tuple(part for part in kernel.body if not isinstance(part, RoleRegion) or part.role == role)
        for instruction in instructions(own):
            for effect in instruction.effects:
                if isinstance(effect, effects.Waits):
                    apart = max(facts.spread(effect.barrier.stage), facts.spread(effect.parity))
                elif isinstance(effect, effects.Meets) and effect.scope != "warp":
                    apart = facts.spread(effect.stage)
                else:
                    continue
                if max(apart, facts.control(instruction)) > Spread.COPY:
                    size = 1
        size = 1 if self.timing.interleaves else size
        return [range(first, first + size) for first in role.all_warps[::size]]


def simulate(program: Program, arguments: Sequence[Any], *, sm_count: int = 4, timing: TimingChoice = "late") -> None:
    """Run a program in place on NumPy arrays and Python scalars, given in the order of `program.arguments`.

    Clusters run one after another, so blocks cannot wait for each other through global memory.
    """
    Launch(program, arguments, sm_count, timing).run()
