"""A role's code as steps: a straight run of arithmetic, then at most one action that others can see or that can block.

Everything here is a count, read from the instructions' costs and effects. `prices.py` turns counts into cycles.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cake.cost.banks import LINE, SECTOR, addresses, bank_passes, copied_rows
from cake.cost.calibration import Rates
from cake.cost.compiler import Compiler, is_load, loads_first, trips_at_once
from cake.cost.lanes import Lanes
from cake.cost.survey import Guards, Survey, header, values_in
from cake.ir import effects
from cake.ir.diagnostics import NOWHERE, Location
from cake.ir.program import Body, For, If, Instruction, RoleRegion, While, instructions
from cake.ir.resources import NamedBarrier, Role, TensorMemory

Counts = dict[str, float]
Path = tuple[float, tuple[tuple[str, float], ...]]
"""A chain of dependent instructions: its rough length, and how many of each latency it holds."""
_NO_PATH: Path = (0.0, ())
_ROUGH = Rates()
_LATENCIES = {"special": "special_latency", "shuffle": "shuffle_latency", "warp_product": "warp_product_latency"}
TENSOR_CORES = "tensor cores"
MMA_OPERATIONS, CREEP_TRIPS, MOST_IN_L1 = 4096, 8, 0.99
LEAST_REQUEST = 2
"""L2 spends the time of this many sectors on a line of which fewer are wanted."""


def blocks_on(effect: effects.Effect) -> str | None:
    """What an effect can wait for, by the name that both estimates and profiles use."""
    match effect:
        case effects.Waits():
            return effect.barrier.barrier.name
        case effects.Meets() if effect.waits and effect.scope != "warp":
            return effect.scope.name if isinstance(effect.scope, NamedBarrier) else f"{effect.scope} barrier"
        case effects.Drains():
            return effect.queue
        case effects.Holds() | Product():
            return TENSOR_CORES
        case effects.AwaitsGrid():
            return "previous launch"
    return None


@dataclass
class Product(effects.Effect):
    """Asynchronous work for the tensor cores."""

    operations: float
    """For each of a multiprocessor's four schedulers."""
    operand_bytes: int
    queue: str
    blocks: int
    """How many multiprocessors do that much."""


@dataclass(eq=False)
class Transfer(effects.Effect):
    """Bytes to or from global memory: of each warp or, if `bulk`, of each thread."""

    access: effects.GlobalAccess
    bytes: float
    bulk: bool
    into: str | None
    delivers: effects.Delivers | None
    where: Location
    loop: For | None
    repeated_by: For | None = None
    """The innermost loop in each trip of which it moves the same bytes again."""
    scattered: bool = False
    """Whether a bulk copy's rows lie apart."""
    lines: float = 1.0
    """How much of L2's time it takes, against whole and aligned lines."""
    streaming: bool = False
    """Whether its lines are the first to leave L2."""
    misses: float = 1.0
    """The share of the bytes that DRAM moves."""
    sharers: float = 1.0
    """How many of the blocks that run at once read the same bytes."""
    readers: float = 1.0
    """How many read them while they are sure to be in L2."""
    fan_out: int = 1
    """How many blocks receive them."""
    loops: tuple[For | While, ...] = ()
    """Those around it, outermost first."""
    guards: Guards = ()
    again: float = 0.0
    """The share of its bytes that the warp has read before, last by `earlier`."""
    earlier: Transfer | None = None
    in_l1: float = 0.0
    """The share of its bytes that the multiprocessor's own cache holds."""
    held: int = 0
    """The bytes of L1 that each warp needs for that."""
    prefetched: bool = False
    together: int = 1
    """The trips of an unrolled loop whose loads start at once."""

    @property
    def cacheable(self) -> bool:
        """Whether it is an ordinary load into registers, which goes through L1."""
        return bool(self.into) and self.access.mode == "read" and self.access.order == "weak"

    @property
    def could_multicast(self) -> bool:
        return self.bulk and self.access.mode == "read" and self.fan_out == 1 and self.sharers >= 2


@dataclass(eq=False)
class Step:
    index: int
    where: Location = NOWHERE
    counts: Counts = field(default_factory=Counter)  # type: ignore[arg-type]
    """What one warp asks of each pipe."""
    lines: dict[Location, Counts] = field(default_factory=dict)
    path: Path = _NO_PATH
    needs: list[str] = field(default_factory=list)
    """Registers that loads from global memory must have filled before it starts."""
    loaded_ahead: bool = False
    """Whether those loads were started in the trip before."""
    computes: list[Instruction] = field(default_factory=list)
    """Those of its instructions that control flow depends on."""
    action: Any = None


@dataclass(eq=False)
class Nest:
    """A loop or a branch."""

    statement: For | While | If
    bodies: list[list[Step | Nest]]


class Outline:
    """One role's steps, nested as its code is."""

    def __init__(self, survey: Survey, role: Role, steps: list[Step]) -> None:
        """`steps` gathers those of all roles, so that each has an index of its own."""
        self.survey, self.role, self._all = survey, role, steps
        self._loading: dict[str, set[str]] = {}
        """For registers that loads from global memory may still be filling, the names that those load."""
        self._started: set[str] = set()
        """The loads that come before this point in the source."""
        self._sectors: list[tuple[Transfer, set[int]]] = []
        """What the first warp has surely read by this point."""
        self._compiler, self._lanes = Compiler(survey), Lanes(survey, role)
        self._paths: dict[str, Path] = {}
        self._open: Step | None = None
        self._loops: list[For | While] = []
        self._guards: Guards = ()
        self.ends: dict[int, Step] = {}
        """The step that ends each trip of a loop, by the loop's identity."""
        first = len(steps)
        self.body = self._block(survey.kernel.body)
        self.steps = steps[first:]

    def _block(self, body: Body, closing: For | While | None = None) -> list[Step | Nest]:
        parts: list[Step | Nest] = []
        self._open, read_before = None, len(self._sectors)
        if closing:
            self._loading.update(_loaded_for_next_trip(body))
            self._loops.append(closing)
        with self._compiler.inside(body, closing):
            self._add(body, parts)
        if closing:
            self.ends[id(self._loops.pop())] = end = self._step(parts)
            self._charge(end, closing.where, {"alu": 2, "branch": 1})
        else:
            del self._sectors[read_before:]
        self._open = None
        return parts

    def _add(self, body: Body, parts: list[Step | Nest]) -> None:
        for statement in loads_first(body):
            if isinstance(statement, Instruction):
                self._instruction(statement, parts)
            elif isinstance(statement, RoleRegion):
                self._add(statement.body if statement.role.name == self.role.name else (), parts)
            elif isinstance(statement, If | For | While):
                self._await(self._loads_behind(values_in(header(statement))), statement.where, parts)
                if self._open:
                    self._charge(self._open, statement.where, {"alu": 1})
                bodies = (
                    self._arms(statement) if isinstance(statement, If) else [self._block(statement.body, statement)]
                )
                parts.append(Nest(statement, bodies))

    def _arms(self, branch: If) -> list[list[Step | Nest]]:
        outer, arms = self._guards, []
        for body, taken in zip(branch.bodies, (True, False), strict=True):
            self._guards = (*outer, (branch.condition, taken))
            arms.append(self._block(body))
        self._guards = outer
        return arms

    def _step(self, parts: list[Step | Nest]) -> Step:
        if self._open is None:
            self._open, self._paths = Step(len(self._all)), {}
            self._all.append(self._open)
            parts.append(self._open)
        return self._open

    def _loads_behind(self, names: Iterable[str]) -> set[str]:
        return {load for name in names for load in self._loading.get(name, ())}

    def _await(self, needed: set[str], where: Location, parts: list[Step | Nest]) -> None:
        if needed:
            self._loading = {name: loads - needed for name, loads in self._loading.items() if loads - needed}
            self._open = None
            step = self._step(parts)
            step.needs, step.where, step.loaded_ahead = sorted(needed), where, needed.isdisjoint(self._started)

    def _instruction(self, instruction: Instruction, parts: list[Step | Nest]) -> None:
        written, counts = instruction.defines or instruction.updates, self._compiler.cost(instruction)
        names = [value.name for value in instruction.reads]
        loads = self._loads_behind(names)
        if written and not instruction.cost():
            self._loading[written.name] = loads  # A copy is only a new name for the registers.
        else:
            # A load's registers must have been handed on before the next trip fills them again.
            refilled = {written.name} & self._loads_behind(self._loading) if written and is_load(instruction) else set()
            self._await(loads | refilled, instruction.where, parts)
        step, hops = self._step(parts), counts.pop("depth", 1)
        actions = self._actions(instruction, counts)
        latency = next((name for pipe, name in _LATENCIES.items() if counts[pipe]), "alu_latency")
        latency = "shared_latency" if written and counts["passes"] else latency
        path = max((self._paths.get(name, _NO_PATH) for name in names), default=_NO_PATH)
        if counts.total():
            path = (path[0] + hops * getattr(_ROUGH, latency), (*path[1], (latency, hops)))
        if written:
            self._paths[written.name] = path
            if written.name in self.survey.control:
                step.computes.append(instruction)
        elif any(instruction is post for post in self.survey.posts):
            step.computes.append(instruction)
        if latency != "shared_latency":
            step.path = max(step.path, path)
        self._charge(step, instruction.where, counts)
        for action in actions:
            step = self._step(parts)
            step.action, step.where, self._open = action, instruction.where, None

    def _actions(self, instruction: Instruction, counts: Any) -> list[Any]:
        """The instruction's actions. What its effects cost the warp is added to `counts`."""
        every, actions = instruction.effects, list[Any]()
        delivers = next((effect for effect in every if isinstance(effect, effects.Delivers)), None)
        if operations := counts.pop("tensor", 0):
            reads = [each for each in every if isinstance(each, effects.SharedAccess) and each.until]
            if reads:
                counts["fixed"] += 4
                warps = 4 if effects.Collective("warpgroup") in every else 1
                size = sum(each.view.bytes for each in reads if each.view.peer is None and _in_banks(each))
                blocks = len({each.view.peer for each in reads})
                return [Product(operations * warps / 4, size, str(reads[0].until), blocks)]
            counts["warp_product"] = operations
            counts["fixed"] += operations / MMA_OPERATIONS
        for effect in every:
            match effect:
                case effects.SharedAccess(layout=layout) if layout and _in_banks(effect):
                    matrices = any(isinstance(other, effects.Collective) for other in every)
                    passes, least = bank_passes(self._lanes, effect, counts["memory"], matrices)
                    counts["passes"] += least
                    counts["conflicts"] += max(0, passes - least)
                case effects.GlobalAccess():
                    actions.append(self._transfer(instruction, effect, delivers, counts))
                    delivers = None
                    counts["device_fence"] += effect.order in ("release", "acq_rel") and effect.scope == "device"
                case effects.MeetsGrid():
                    counts["device_fence"] += 2
                case effects.Fences(kind=kind):
                    counts["device_fence" if kind == "device" else "fence"] += 1
                case effects.Meets(scope="warp"):
                    pass
                case effects.Waits() | effects.Arrives() | effects.Meets() | effects.Commits() | effects.Drains():
                    actions.append(effect)
                case effects.Signals():
                    actions.append(effect)
        return actions + [delivers] * bool(delivers)

    def _transfer(
        self, instruction: Instruction, access: effects.GlobalAccess, delivers: effects.Delivers | None, counts: Any
    ) -> Transfer:
        into, tensor = instruction.defines.name if instruction.defines else None, access.window.tensor
        size = access.shape[0] * access.shape[1] * tensor.dtype.size
        transfer = Transfer(access, size, not access.layout, into, delivers, instruction.where, self._compiler.loop)
        transfer.loops, transfer.guards = tuple(self._loops), self._guards
        transfer.repeated_by = self._repeating(access)
        transfer.prefetched = access.mode == "read" and tensor.name in self.survey.prefetched
        if transfer.bulk:
            transfer.scattered, transfer.lines = copied_rows(self.survey, access)
            counts["copies"] += counts.pop("memory", 1)
        else:
            address = addresses(self._lanes, access)
            transfer.bytes = SECTOR * len(np.unique(address // SECTOR))
            lines = len(np.unique(address[:, 0] // LINE))
            first = address[:, : max(1, round(address.shape[1] / max(counts["memory"], 1)))]
            transfer.lines = max(1.0, LEAST_REQUEST * lines / len(np.unique(first // SECTOR))) if lines > 1 else 1.0
            counts["passes"] += max(counts["memory"] * lines, transfer.bytes / LINE)
            transfer.streaming = getattr(instruction, "streaming", False)
            if transfer.cacheable:
                self._find_reuse(transfer, address)
                transfer.together = trips_at_once(transfer.loop)
        if into:
            self._loading[into] = {into}
            self._started.add(into)
        return transfer

    def _find_reuse(self, transfer: Transfer, address: np.ndarray) -> None:
        """Which of a load's sectors the warp has read already: by another load, or by this one in the trip before."""
        access, sectors = transfer.access, set((address // SECTOR).ravel().tolist())
        if transfer.loop and address.shape[1] <= 2 and not self.survey.varies(access.window.start):
            later = addresses(Lanes(self.survey, self.role, transfer.loop, CREEP_TRIPS), access)
            creep = float(abs(later - address).mean()) / CREEP_TRIPS
            transfer.in_l1 = max(0.0, 1 - creep / SECTOR) if creep else 0.0
            transfer.held = LINE * len(np.unique(address // LINE)) * bool(transfer.in_l1)
        if self._lanes.is_exact(access.window.start):
            fresh = set(sectors)
            for earlier, theirs in self._sectors:
                if earlier.access.window.tensor == access.window.tensor and not sectors.isdisjoint(theirs):
                    transfer.earlier, fresh = earlier, fresh - theirs
            transfer.again = 1 - len(fresh) / len(sectors)
            self._sectors.append((transfer, sectors))
            if transfer.earlier and [*map(id, transfer.earlier.loops)] == [*map(id, transfer.loops)]:
                transfer.in_l1 = max(transfer.in_l1, min(transfer.again, MOST_IN_L1))

    def _repeating(self, access: effects.GlobalAccess) -> For | None:
        if self.survey.varies(access.window.start):
            return None
        sources = self.survey.sources(values_in(access.window.start))
        counted = (loop for loop in reversed(self._loops) if isinstance(loop, For))
        return next((loop for loop in counted if loop.index.name not in sources), None)

    @staticmethod
    def _charge(step: Step, where: Location, counts: Any) -> None:
        step.where = step.where if step.where.line else where
        line = step.lines.setdefault(where, Counter())  # type: ignore[arg-type]
        for name, count in counts.items():
            step.counts[name] += count
            line[name] += count


def _in_banks(access: effects.SharedAccess) -> bool:
    return not isinstance(access.view.buffer, TensorMemory)


def _loaded_for_next_trip(body: Body) -> dict[str, set[str]]:
    """The variables that end a trip as copies of what it loaded, and those loads."""
    loads: dict[str, set[str]] = {}
    variables = set()
    for instruction in instructions(body):
        if written := instruction.defines or instruction.updates:
            copied = () if instruction.cost() else instruction.reads
            behind = {load for value in copied for load in loads.get(value.name, ())}
            loads[written.name] = {written.name} if is_load(instruction) else behind
            variables |= {written.name} if instruction.updates else set()
    return {name: loads[name] for name in variables if loads[name]}
