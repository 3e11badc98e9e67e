"""Running the blocks of one cluster: a generator for each group of warps, blocked and woken by instruction effects."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from cake.ir import effects
from cake.ir.diagnostics import Diagnostic, ScheduleError, require
from cake.ir.expr import is_launch_constant
from cake.ir.program import Instruction, Kernel
from cake.ir.resources import BarrierRef, NamedBarrier
from cake.machine import faults
from cake.machine.barriers import PhaseBarrier, Rendezvous
from cake.simulate.threads import SimulatedThreads

if TYPE_CHECKING:
    from cake.simulate.run import Launch

Ready = Callable[[], bool]
POISON = 0xFF
"""NaN in every float type, and -1 in the signed integers."""


def _always() -> bool:
    return True


class Cluster:
    def __init__(self, launch: Launch, kernel: Kernel, first_block: tuple[int, int, int], teams: list[range]) -> None:
        self.launch, self.kernel, self.timing = launch, kernel, launch.timing
        self.block_bytes = -(-kernel.shared_bytes // 1024) * 1024
        self.shared = np.full(kernel.cluster * self.block_bytes, POISON, np.uint8)
        self._barriers: dict[tuple[int, int], PhaseBarrier] = {}
        self._rendezvous: dict[tuple[int, int], Rendezvous] = {}
        self._in_flight: list[Callable[[], None]] = []
        x, y, z = first_block
        self.agents = [
            SimulatedThreads(self, (x + rank, y, z), warps) for rank in range(kernel.cluster) for warps in teams
        ]

    def run(self) -> None:
        runs = {agent: self._run_agent(agent) for agent in self.agents}
        waiting: dict[SimulatedThreads, Ready] = dict.fromkeys(self.agents, _always)
        while waiting:
            ready = [agent for agent, is_ready in waiting.items() if is_ready()]
            if self._in_flight and (not ready or self.timing.completes_now()):
                self._in_flight.pop(self.timing.pick(len(self._in_flight)))()
                continue
            if not ready:
                raise self._deadlock(list(waiting))
            agent = ready[self.timing.pick(len(ready))]
            del waiting[agent]
            try:
                if condition := next(runs[agent], None):
                    waiting[agent] = condition
            except ScheduleError as problem:
                raise problem.located(agent.instruction.where if agent.instruction else self.kernel.where) from None

    def _deadlock(self, stuck: list[SimulatedThreads]) -> ScheduleError:
        places = {str(agent): agent.instruction.where for agent in stuck if agent.instruction}
        related = tuple((f"{name} waits here", where) for name, where in places.items())
        return ScheduleError(
            Diagnostic(
                faults.DEADLOCK,
                f"{', '.join(places)} of block {stuck[0].block} will wait for ever",
                related[0][1],
                related=related,
            )
        )

    def _run_agent(self, agent: SimulatedThreads) -> Iterator[Ready]:
        for instruction in agent.walk(self.kernel.body):
            agent.instruction = instruction
            if not instruction.effects:
                instruction.simulate(agent)
                continue
            self._check(agent, instruction)
            instruction.simulate(agent)
            for effect in instruction.effects:
                if condition := self._apply(agent, effect):
                    yield condition
            if self.timing.preempts():
                yield _always
        agent.queues.finish()

    def _check(self, agent: SimulatedThreads, instruction: Instruction) -> None:
        for effect in instruction.effects:
            if isinstance(effect, effects.Collective) and agent.active is not agent.everyone:
                lanes = agent.active.reshape(-1, 32)
                whole = effect.scope == "warp" and (lanes.all(axis=1) == lanes.any(axis=1)).all()
                require(
                    whole, faults.DIVERGED, f"only {lanes.sum()} threads of {agent} are here, not whole {effect.scope}s"
                )
            elif isinstance(effect, effects.Aligned):
                for (index,) in agent.distinct(effect.index):
                    require(
                        index % effect.multiple == 0,
                        faults.MISALIGNED,
                        f"{effect.what} is {index}, not a multiple of {effect.multiple}",
                    )
            elif isinstance(effect, effects.Precondition) and not is_launch_constant(effect.condition):
                require(agent.lanes(effect.condition)[agent.active].all(), faults.BROKEN_PRECONDITION, effect.text)

    def _apply(self, agent: SimulatedThreads, effect: effects.Effect) -> Ready | None:
        """Carry out an effect, and give the condition to wait for if it blocks."""
        match effect:
            case effects.Initializes():
                for (stage,) in agent.distinct(effect.barrier.stage):
                    self._barriers[self._address(effect.barrier, agent.rank, stage)] = PhaseBarrier(
                        effect.barrier.barrier.count
                    )
            case effects.Arrives():
                self._arrive(agent, effect)
            case effects.Delivers():
                for thread in agent.each_active():
                    self._deliver(agent, effect, thread)
            case effects.Waits():
                awaited = [
                    (self._barrier(effect.barrier, agent.rank, stage), parity)
                    for stage, parity in agent.distinct(effect.barrier.stage, effect.parity)
                ]
                return lambda: all(barrier.passes(parity) for barrier, parity in awaited)
            case effects.Meets() if effect.scope != "warp":
                meeting = self._meeting(agent, effect)
                joined = meeting.arrive(int(np.count_nonzero(agent.active)))
                return (lambda: meeting.phase > joined) if effect.waits else None
            case effects.Commits():
                agent.queues.commit(effect.queue, agent.active)
            case effects.Drains():
                agent.queues.drain(effect.queue, agent.active, effect.keep, effect.reads_only)
        return None

    def _address(self, ref: BarrierRef, rank: int, stage: int) -> tuple[int, int]:
        require(
            0 <= stage < ref.barrier.stages and 0 <= rank < self.kernel.cluster,
            faults.OUT_OF_BOUNDS,
            f"there is no `{ref.barrier}[{stage}]` in block {rank} of the cluster",
        )
        return rank, ref.barrier.offset + 8 * stage

    def _barrier(self, ref: BarrierRef, rank: int, stage: int) -> PhaseBarrier:
        address = self._address(ref, rank, stage)
        require(
            address in self._barriers,
            faults.BARRIER_MISUSE,
            f"`{ref.barrier}[{stage}]` is used before it is initialized",
        )
        return self._barriers[address]

    def _arrive(self, agent: SimulatedThreads, effect: effects.Arrives) -> None:
        ref = effect.barrier
        for thread in agent.each_active():
            rank = agent.rank if ref.peer is None else agent.of_thread(ref.peer, thread)
            barrier = self._barrier(ref, rank, agent.of_thread(ref.stage, thread))
            barrier.add(effect.count, agent.of_thread(effect.bytes, thread))
            require(
                barrier.arrivals <= barrier.count,
                faults.BARRIER_MISUSE,
                f"`{ref.barrier}` got more than its {barrier.count} arrivals in one phase",
            )

    def _deliver(self, agent: SimulatedThreads, effect: effects.Delivers, thread: int) -> None:
        stage, transfer = agent.of_thread(effect.barrier.stage, thread), agent.transfers.pop(thread)
        barriers = [self._barrier(effect.barrier, rank, stage) for rank in agent.ranks(effect.multicast, thread)]

        def complete() -> None:
            transfer()
            for barrier in barriers:
                barrier.add(bytes=-effect.bytes)

        if self.timing.completes_now():
            complete()
        else:
            self._in_flight.append(complete)

    def _meeting(self, agent: SimulatedThreads, effect: effects.Meets) -> Rendezvous:
        scope, kernel = effect.scope, self.kernel
        if isinstance(scope, NamedBarrier):
            stage = agent.of_thread(effect.stage, agent.first_active)
            require(0 <= stage < scope.stages, faults.OUT_OF_BOUNDS, f"there is no `{scope}[{stage}]`")
            key, threads = (agent.rank, scope.first + stage), scope.threads
        else:
            key, threads = (
                ((agent.rank, 0), kernel.threads) if scope == "block" else ((-1, -1), kernel.cluster * kernel.threads)
            )
        meeting = self._rendezvous.setdefault(key, Rendezvous(threads))
        require(
            meeting.threads == threads or not meeting.arrived,
            faults.BARRIER_MISUSE,
            f"hardware barrier {key[1]} is gathering {meeting.threads} threads and {threads} at once",
        )
        meeting.threads = threads
        return meeting
