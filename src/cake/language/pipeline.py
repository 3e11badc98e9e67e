"""Producer-consumer pipelines between roles, built on raw mbarriers: phases, counts, bytes and fences are derived."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cake.instructions.sync import Fence
from cake.ir import resources
from cake.ir.diagnostics import DECLARATION, SCOPE, error, require
from cake.ir.dtypes import DType
from cake.ir.effects import SharedAccess
from cake.ir.program import Body, Instruction, RoleRegion, Statement, instructions
from cake.language import control, tracer
from cake.language.barriers import Barrier, barrier, sync_warp
from cake.language.functions import where
from cake.language.shared import View, shared
from cake.language.tensors import Tensor
from cake.language.values import Index, Position, Scalar, Variable, as_expr


class Slot:
    """One stage of a pipeline. Index its buffers with it; a producer's copies complete on `full`."""

    def __init__(self, ring: Pipeline, stage: Index) -> None:
        self.ring, self.stage = ring, stage
        self.bytes, self.region = 0, tracer.kernel().regions[-1]

    @property
    def full(self) -> Barrier:
        full = self.ring.full[self.stage]
        full.on_copy = self._count_copy
        return full

    @property
    def previous(self) -> Slot:
        """The slot before this one, for a release that comes one trip late."""
        return Slot(self.ring, where(self.stage == 0, self.ring.stages - 1, self.stage - 1))

    def _count_copy(self, size: int) -> None:
        if tracer.kernel().regions[-1] is self.region and self.region.leader:
            self.bytes += size
        else:
            self.ring.full[self.stage].expect(size)


@dataclass
class _Side:
    """The producers or the consumers."""

    name: str
    roles: list[resources.Role]
    take_turns: bool
    signal: Barrier
    first_phase: int
    arrivals: dict[resources.Role, int] = field(default_factory=dict)
    fences: list[tuple[resources.Role, Instruction]] = field(default_factory=list)
    led: set[resources.Role] = field(default_factory=set)
    """The roles that hand slots over from a leader."""
    by_warp: list[tuple[resources.Role, Statement]] = field(default_factory=list)
    by_lane: list[tuple[resources.Role, Statement]] = field(default_factory=list)
    """Whole warps' arrivals are recorded in both forms, and one is dropped once all accesses are known."""


class Pipeline:
    def __init__(
        self,
        name: str,
        stages: int,
        producers: Sequence[control.Role],
        consumers: Sequence[control.Role],
        multicast: bool,
        producers_take_turns: bool,
        consumers_take_turns: bool,
    ) -> None:
        trace = tracer.kernel()
        self.stages, self._where, self._blocks = stages, tracer.here(), trace.cluster if multicast else 1
        self.full, self.empty = barrier(f"{name}_full", stages=stages), barrier(f"{name}_empty", stages=stages)
        self._name = self.full[0].ref.barrier.name.replace("_full", "").lower()
        # A producer's first wait, on parity 1, passes at once: every slot starts out empty.
        self._producers = _Side("producer", [role.ir for role in producers], producers_take_turns, self.full, 1)
        self._consumers = _Side("consumer", [role.ir for role in consumers], consumers_take_turns, self.empty, 0)
        self._buffers: list[resources.Buffer] = []
        self._is_drained = False
        trace.finishers.append(self._derive)

    def buffer(self, dtype: DType, shape: int | tuple[int, ...], **options: Any) -> View:
        """Declare a buffer with one stage for each slot. The options are those of `cake.shared`."""
        view = shared(dtype, shape, stages=self.stages, **options)
        self._buffers.append(view.buffer)
        return view

    def acquire(self) -> Slot:
        """As a producer, wait until the next slot is empty."""
        return self._take(self._producers, self.empty)

    def commit(self, slot: Slot) -> None:
        """Hand a slot to the consumers. They get it once its copies have landed too."""
        require(
            not slot.bytes or tracer.kernel().regions[-1] is slot.region,
            SCOPE,
            "a slot that has copies must be committed in the region that acquired it",
            "move the commit there",
        )
        self._signal(self._producers, slot, 1)

    def send(self, buffer: View, tensor: Tensor, at: Position, **options: Any) -> None:
        """Acquire a slot, fill its stage of one buffer by TMA, and commit it. The options are those of `tma_load`."""
        slot = self.acquire()
        buffer[slot].tma_load(tensor, at, done=slot.full, **options)
        self.commit(slot)

    def drain(self) -> None:
        """As a producer, after the last commit, wait until every slot is empty.

        No other block then signals this one, so a multicast kernel need not end with `sync_cluster`.
        """
        for _ in control.range(self.stages):
            self.acquire()
        self._is_drained = True

    def wait(self) -> Slot:
        """As a consumer, wait until the next slot is full."""
        return self._take(self._consumers, self.full)

    def release(self, slot: Slot | None = None) -> None:
        """Hand a slot, by default the one last waited for, back to the producers."""
        self._signal(self._consumers, slot or self.latest, self._blocks)

    @property
    def latest(self) -> Slot:
        """The slot that this consumer last waited for, even if that was in an earlier trip of a loop."""
        return Slot(self, Scalar(as_expr(self._cursor(self._consumers)[0]))).previous

    def skip(self, count: Index = 1) -> None:
        """Pass over slots that another copy of this role takes."""
        role = tracer.current_role("a pipeline's cursor")
        stage, phase = self._cursor(self._producers if role in self._producers.roles else self._consumers)
        moved = stage + count
        phase.set(phase ^ (moved // self.stages % 2))
        stage.set(moved % self.stages)

    def _cursor(self, side: _Side) -> tuple[Variable, Variable]:
        role, trace = tracer.current_role("a pipeline's cursor"), tracer.kernel()
        require(
            role in side.roles,
            SCOPE,
            f"`{role}` is not a {side.name} of `{self._name}`",
            "producers `acquire` and `commit`; consumers `wait` and `release`",
        )
        stem = f"{self._name}_{role}_{'put' if side is self._producers else 'get'}"
        return (
            Variable(trace.cursor(f"{stem}_stage", 0, self._where)),
            Variable(trace.cursor(f"{stem}_phase", side.first_phase, self._where)),
        )

    def _take(self, side: _Side, awaited: Barrier) -> Slot:
        stage, phase = self._cursor(side)
        current, parity = Scalar(as_expr(stage)) if self.stages > 1 else 0, Scalar(as_expr(phase))
        awaited[current].wait(parity)
        wraps = current == self.stages - 1
        if self.stages > 1:
            stage.set(where(wraps, 0, current + 1))
        phase.set(where(wraps, parity ^ 1, parity) if self.stages > 1 else parity ^ 1)
        return Slot(self, current)

    def _signal(self, side: _Side, slot: Slot, blocks: int) -> None:
        """One arrival for each leader or, from whole warps, for each warp or lane, in each of `blocks` blocks."""
        self._cursor(side)
        require(
            isinstance(slot, Slot) and slot.ring is self,
            SCOPE,
            f"this is not a slot of `{self._name}`",
            "pass what it gave you",
        )
        role, leader, signal = (
            tracer.current_role("a slot"),
            tracer.kernel().regions[-1].leader,
            side.signal[slot.stage],
        )
        arrivals = (1 if leader == "role" else role.warps) * (1 if side.take_turns else role.copies) * blocks
        require(
            side.arrivals.setdefault(role, arrivals) == arrivals,
            SCOPE,
            f"`{role}` hands over slots of `{self._name}` from a leader in one place and from whole warps in another",
            "do it one way",
        )
        side.fences.append((role, tracer.emit(Fence, "proxy")))
        if leader:
            side.led.add(role)
            for rank in range(blocks):
                (signal.on(rank) if blocks > 1 else signal).arrive(bytes=slot.bytes)
        else:
            recorded = tracer.kernel().regions[-1].statements
            first = len(recorded)
            sync_warp()
            with control.when(control.lane() < blocks if blocks > 1 else control.lane() == 0):
                (signal.on(control.lane()) if blocks > 1 else signal).arrive()
            if blocks == 1:
                side.by_warp += [(role, statement) for statement in recorded[first:]]
                signal.arrive()
                side.by_lane.append((role, recorded[-1]))
        slot.bytes = 0

    def _derive(self, body: Body) -> None:
        trace = tracer.program().kernel
        assert trace
        trace.sync_at_exit |= self._blocks > 1 and not self._is_drained
        kinds = {role: set(self._accesses(body, role)) for role in self._producers.roles + self._consumers.roles}
        ordinary = {role for role in kinds if "generic" in kinds[role]}
        filled_by_lanes = ordinary.intersection(self._producers.roles) - self._producers.led
        for side, other in ((self._producers, self._consumers), (self._consumers, self._producers)):
            if side.arrivals and len(side.arrivals) < len(side.roles):
                raise error(
                    DECLARATION,
                    f"a {side.name} of `{self._name}` never hands a slot over",
                    "call `commit` or `release` in it",
                    self._where,
                )
            # One lane could arrive for its synchronized warp, but compute-sanitizer would report the others as racing.
            each_lane = {role for role, _ in side.by_lane if filled_by_lanes and role in ordinary - side.led}
            trace.unneeded.update(id(statement) for role, statement in side.by_warp if role in each_lane)
            trace.unneeded.update(id(statement) for role, statement in side.by_lane if role not in each_lane)
            count = sum(arrivals * (32 if role in each_lane else 1) for role, arrivals in side.arrivals.items())
            declared = side.signal[0].ref.barrier
            trace.barriers[declared.name] = replace(declared, count=count or 1)
            # A proxy fence is only needed where ordinary accesses come before asynchronous ones.
            followed = any("async" in kinds[role] for role in other.roles + side.roles * (side is self._producers))
            trace.unneeded.update(id(fence) for role, fence in side.fences if not (followed and role in ordinary))

    def _accesses(self, body: Body, role: resources.Role) -> list[str]:
        """The proxies through which a role touches this pipeline's memory, under any name."""
        own = tuple(part for part in body if isinstance(part, RoleRegion) and part.role == role)
        return [
            effect.proxy
            for instruction in instructions(own)
            for effect in instruction.effects
            if isinstance(effect, SharedAccess)
            and any(
                effect.view.buffer.offset < buffer.end and buffer.offset < effect.view.buffer.end
                for buffer in self._buffers
            )
        ]


def pipeline(
    name: str,
    stages: int,
    *,
    producer: control.Role | Sequence[control.Role],
    consumer: control.Role | Sequence[control.Role],
    multicast: bool = False,
    producers_take_turns: bool = False,
    consumers_take_turns: bool = False,
) -> Pipeline:
    """Declare a ring of `stages` slots. Every copy of each role handles every slot, unless they take turns with `skip`.

    With `multicast`, producers fill the slots of the whole cluster, so a slot is empty once all blocks have released
    it.
    """
    producers, consumers = ([side] if isinstance(side, control.Role) else side for side in (producer, consumer))
    return Pipeline(name, stages, producers, consumers, multicast, producers_take_turns, consumers_take_turns)
