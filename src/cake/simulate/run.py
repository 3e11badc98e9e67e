"""Simulating a whole program."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from cake.ir import effects
from cake.ir.diagnostics import Location
from cake.ir.facts import Facts, Spread
from cake.ir.launch import bind, grid_of, shape_of
from cake.ir.program import Instruction, Kernel, Program, RoleRegion, instructions
from cake.ir.resources import Role, Tensor
from cake.simulate.cluster import Cluster
from cake.simulate.formulas import Formula
from cake.simulate.proxies import POISON
from cake.simulate.shown import Shown
from cake.simulate.threads import SimulatedThreads
from cake.simulate.timing import Timing, TimingChoice


def poisoned(shape: Sequence[int], storage: np.dtype[Any]) -> np.ndarray:
    """An array of NaN or -1, so that what nothing wrote shows."""
    return np.full((*shape[:-1], shape[-1] * storage.itemsize), POISON, np.uint8).view(storage)


def with_whole_rows(array: np.ndarray, row_bytes: int) -> np.ndarray:
    """The array with each row extended to a multiple of `row_bytes`, if the memory that it is a view of has room."""
    extra = -array.shape[-1] * array.itemsize % row_bytes
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if not extra or not array.size or byte_bounds(array)[1] + extra > byte_bounds(owner)[1]:
        return array
    shape = (*array.shape[:-1], array.shape[-1] + extra // array.itemsize)
    return as_strided(array.view(f"u{array.itemsize}"), shape, (*array.strides[:-1], array.itemsize)).view(array.dtype)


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
        self.unfinished: dict[str, np.ndarray] = {}
        """For a dependent kernel, what the previous one writes, as it was before."""
        self.suspects: dict[tuple[str, Location], None] = {}
        """Where the hostile machine took a liberty that a correct schedule would not have left it."""
        self.formulas: dict[tuple[int, int], tuple[Formula, object]] = {}

    def memory(self, tensor: Tensor, row_bytes: int = 1) -> np.ndarray:
        array = self.arrays[tensor.name]
        return with_whole_rows(array, row_bytes) if row_bytes > 1 else array

    def wrote(self, tensor: Tensor, index: Any, instruction: Instruction | None, by: SimulatedThreads) -> None:
        """Told of every write to global memory."""

    def reached(self, threads: SimulatedThreads, instruction: Instruction) -> None:
        """Told of every instruction that has effects."""

    def show(self, shown: Shown) -> None:
        print(shown)

    def run(self) -> None:
        kernels = self.program.kernels
        with np.errstate(all="ignore"):
            for kernel, following in itertools.zip_longest(kernels, kernels[1:]):
                overtaken = self.timing.hostile and following and following.dependent
                before = {name: self.arrays[name].copy() for name in _written(kernel)} if overtaken else {}
                self._run_kernel(kernel)
                self.unfinished = before

    def _run_kernel(self, kernel: Kernel) -> None:
        teams = []
        for role in kernel.roles:
            size = 1 if self.timing.hostile else _known_team_size(self.program, kernel, role)
            teams += [range(first, first + size) for first in role.all_warps[::size]]
        width, height, depth = grid_of(kernel, self.symbols)
        corners = list(itertools.product(range(depth), range(height), range(0, width, kernel.cluster)))
        for z, y, x in self.timing.shuffled(corners):
            Cluster(self, kernel, (x, y, z), teams).run()


def _written(kernel: Kernel) -> set[str]:
    return {
        effect.window.tensor.name
        for instruction in instructions(kernel.body)
        for effect in instruction.effects
        if isinstance(effect, effects.GlobalAccess) and effect.mode != "read"
    }


_team_sizes: dict[int, dict[str, int]] = {}


def _known_team_size(program: Program, kernel: Kernel, role: Role) -> int:
    """Kept while the kernel lives: for a small launch, the analysis takes longer than the simulation."""
    if id(kernel) not in _team_sizes:
        facts = Facts(program, kernel)
        _team_sizes[id(kernel)] = {each.name: _team_size(kernel, each, facts) for each in kernel.roles}
        weakref.finalize(kernel, _team_sizes.pop, id(kernel), None)
    return _team_sizes[id(kernel)][role.name]


def _team_size(kernel: Kernel, role: Role, facts: Facts) -> int:
    """Up to a warpgroup steps as one, which is much faster, unless its warps might wait for different things."""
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
                return 1
    return 4 if role.warps % 4 == 0 else role.warps if role.warps < 4 else 1


def simulate(program: Program, arguments: Sequence[Any], *, sm_count: int = 4, timing: TimingChoice = "late") -> None:
    """Run a program in place on NumPy arrays and Python scalars, given in the order of `program.arguments`.

    Clusters run one after another, so blocks cannot wait for each other through global memory.
    """
    Launch(program, arguments, sm_count, timing).run()
