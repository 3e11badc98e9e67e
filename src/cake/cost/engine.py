"""Timing the events of one cluster's multiprocessors. Barriers are the machine's; pipes serve first comers first."""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from cake.cost.calibration import Rates
from cake.cost.prices import DRAM, ISSUE, L2, PORT, RESOURCES, SCHEDULERS, SHARED, TENSOR, Price, price, product_cycles
from cake.cost.steps import Product, Step, Transfer
from cake.cost.walk import Event, Team
from cake.ir import effects
from cake.ir.program import Kernel
from cake.machine.barriers import PhaseBarrier, Rendezvous

BRIEF = 48
"""After arithmetic this short, an action need not wait for its turn among the other teams' events."""
ASYNCHRONOUS = len(RESOURCES)
"""Kept after the resources: until when asynchronous products hold the tensor cores."""
Record = tuple[Step, float, float, float, float]
"""A step, and when it was reached, had its operands, had done its arithmetic, and let the team go on."""


@dataclass(frozen=True)
class WhatIf:
    """Costs to leave out, to learn what removing them would gain."""

    no_conflicts: bool = False
    early_loads: bool = False
    free_arithmetic: bool = False
    multicast: Transfer | None = None
    """A pair of blocks can share only one of their tiles."""


@dataclass
class Signal:
    """A barrier, with times. Arrivals are entered as soon as their time is known, which may lie ahead."""

    state: Any
    latest: float = 0.0
    opened: float = 0.0
    waiting: list[Agent] = field(default_factory=list)


@dataclass
class Seat:
    """Room for one cluster, which runs `rounds` of them in turn."""

    rounds: int
    agents: list[Agent] = field(default_factory=list)
    signals: dict[tuple[Any, ...], Signal] = field(default_factory=dict)
    finished: int = 0


class Agent:
    def __init__(self, team: Team, seat: Seat, schedulers: list[list[float]], first_warp: int, order: int) -> None:
        """`schedulers` holds when each resource is next free; what they all share is kept by the first."""
        self.team, self.seat, self.order, self.free = team, seat, order, schedulers[0]
        self.schedulers = [
            schedulers[(first_warp + n) % len(schedulers)] for n in range(len(team.warps))[: len(schedulers)]
        ]
        self.position, self.time, self.rounds = 0, 0.0, seat.rounds
        self.event: Event | None = None
        self.reached = self.fed = self.worked = 0.0
        self.demands: tuple[tuple[int, float], ...] = ()
        """Those of its latest arithmetic, which lasted from `fed` to `worked`."""
        self.neighbours: list[Agent] = []
        """The other teams on its schedulers."""
        self.log: list[Record] = []
        self.loaded: dict[str, float] = {}
        self.misses_owed: dict[Transfer, float] = {}
        self.open: dict[str, tuple[float, float]] = {}
        self.groups: dict[str, list[tuple[float, float]]] = defaultdict(list)
        """For each group in a queue, when it has read its operands and when it is done."""


def transfer_cycles(transfer: Transfer, size: float, rates: Rates, sms: float, what_if: WhatIf) -> list[float]:
    """How long a multiprocessor's bytes occupy its port, and its shares of L2 and DRAM while `sms` are at work."""
    fan_out, reads = transfer.fan_out, transfer.access.mode == "read"
    per_rate = size * sms * rates.clock_mhz / 1e3
    past_l1 = 1 - transfer.in_l1
    requests = past_l1 * transfer.lines / (2 if transfer is what_if.multicast else 1)
    return [
        size * past_l1 * fan_out / (rates.port_bytes_per_cycle if reads else rates.store_bytes_per_cycle),
        per_rate * requests / (rates.shared_l2_gb_per_s if reads and transfer.sharers >= 2 else rates.l2_gb_per_s),
        per_rate * transfer.misses / rates.dram_gb_per_s,
    ]


class Engine:
    def __init__(
        self,
        kernel: Kernel,
        teams: list[Team],
        steps: list[Step],
        rounds: list[int],
        sms: float,
        rates: Rates,
        what_if: WhatIf,
    ) -> None:
        self.kernel, self.sms, self.rates, self.what_if = kernel, sms, rates, what_if
        self.prices, self._prices_beside = ([self._price(step, beside) for step in steps] for beside in (False, True))
        # Where every team has a warp on each scheduler, one scheduler stands for all.
        distinct = 1 if all(len(team.warps) == SCHEDULERS for team in teams) else SCHEDULERS
        free = [[[0.0] * (len(RESOURCES) + 1) for _ in range(distinct)] for _ in range(kernel.cluster)]
        self.agents: list[Agent] = []
        for number, count in enumerate(rounds):
            seat = Seat(count)
            seat.agents = [
                Agent(team, seat, free[team.rank], number * kernel.warps + team.warps.start, len(self.agents) + n)
                for n, team in enumerate(teams)
            ]
            self.agents += seat.agents
        for agent in self.agents:
            own = {*map(id, agent.schedulers)}
            agent.neighbours = [
                other for other in self.agents if other is not agent and not own.isdisjoint(map(id, other.schedulers))
            ]
        self._rivals = len(self.agents) // kernel.cluster - 1
        self._ready = [(0.0, agent.order) for agent in self.agents]
        self._counts = {each.offset + 8 * n: each.count for each in kernel.barriers for n in range(each.stages)}
        self._started = set[int]()
        self.drained, self.forced = 0.0, set[Step]()
        """When the last write has landed; and waits that nothing would have ended."""
        self._actions: dict[type, Any] = {
            effects.Waits: self._wait,
            effects.Arrives: self._arrive,
            effects.Delivers: self._arrive,
            effects.Signals: self._signal,
            effects.Meets: self._meet,
            effects.Commits: self._commit,
            effects.Drains: self._drain,
            Product: self._multiply,
            Transfer: self._transfer,
        }

    def _price(self, step: Step, beside_tensor: bool) -> Price:
        full = price(step, self.rates, not self.what_if.no_conflicts, beside_tensor)
        if not self.what_if.free_arithmetic:
            return full
        kept = tuple((pipe, need) for pipe, need in full.demands if pipe == TENSOR)
        return Price(max([min(full.alone, BRIEF), *(need for _, need in kept)]), kept)

    def run(self, budget: int) -> None:
        """Stop when all is done or after `budget` events."""
        ready, actions = self._ready, self._actions
        while budget > 0 and (ready or self._force()):
            now, order = heapq.heappop(ready)
            agent = self.agents[order]
            event = agent.event
            if event is None:
                event = agent.event = agent.team.event(agent.position)
                if event is None:
                    self._leave(agent)
                    continue
                budget -= 1
                agent.position += 1
                worked = self._work(agent, event, now)
                if event.step.action and worked > now + BRIEF:
                    heapq.heappush(ready, (worked, order))
                    continue
            action = event.step.action
            end = actions[type(action)](agent, action, event.detail, agent.worked) if action else agent.worked
            if end is not None:
                self._resume(agent, end)

    def _resume(self, agent: Agent, end: float) -> None:
        assert agent.event
        agent.log.append((agent.event.step, agent.reached, agent.fed, agent.worked, end))
        agent.event, agent.time = None, end
        heapq.heappush(self._ready, (end, agent.order))

    def _force(self) -> bool:
        """A guess about data can leave a wait without its signal. Let the earliest such wait pass."""
        stuck = [(each, signal) for a in self.agents for signal in a.seat.signals.values() for each in signal.waiting]
        if stuck:
            agent, signal = min(stuck, key=lambda pair: pair[0].worked)
            assert agent.event
            signal.waiting.remove(agent)
            self.forced.add(agent.event.step)
            self._resume(agent, agent.worked)
        return bool(stuck)

    def _leave(self, agent: Agent) -> None:
        seat = agent.seat
        seat.finished += 1
        if seat.finished == len(seat.agents) and seat.rounds > 1:
            start = max(each.time for each in seat.agents) + self.rates.block_start
            seat.rounds, seat.finished, seat.signals = seat.rounds - 1, 0, {}
            for each in seat.agents:
                each.position = 0
                heapq.heappush(self._ready, (start, each.order))

    def _work(self, agent: Agent, event: Event, now: float) -> float:
        step, free = event.step, agent.free
        agent.reached = agent.time
        for name in step.needs:
            now = max(now, agent.loaded.get(name, 0.0))
        first = agent.schedulers[0]
        beside = first[ASYNCHRONOUS] > now
        alone, demands = (self._prices_beside if beside else self.prices)[step.index]
        end = now + alone + (self._contention(agent, demands, now) if alone > BRIEF else 0.0)
        if beside and step.counts["warp_product"]:
            end += first[ASYNCHRONOUS] - now
        if beside and demands and demands[0][0] == ISSUE:
            # The delay falls on the next product, since the one in progress has been given its end already.
            lost = self.rates.tensor_lost * demands[0][1] / self.rates.beside_tensor
            for own in agent.schedulers:
                own[TENSOR] += lost
        for pipe, need in demands:
            need *= event.warps if pipe == SHARED else 1
            for own in (free,) if pipe == SHARED else agent.schedulers:
                # Warps take turns, so a little work never waits for all of a long queue.
                queued = max(0.0, own[pipe] - now)
                own[pipe] = now + queued + need
                end = max(end, now + need + min(queued, need * self._rivals))
        agent.fed, agent.worked, agent.demands = now, end, demands
        return end

    def _contention(self, agent: Agent, demands: tuple[tuple[int, float], ...], now: float) -> float:
        """Even a pipe with room to spare is sometimes taken by another warp just when it is wanted."""
        waited, own = 0.0, dict(demands)
        for other in agent.neighbours:
            if other.worked > now >= other.fed:
                overlap = sum(need * own.get(pipe, 0.0) for pipe, need in other.demands) / (other.worked - other.fed)
                waited += overlap * min(1.0, len(other.schedulers) / len(agent.schedulers))
        return self.rates.contention * waited

    def _barrier(self, seat: Seat, rank: int, address: int) -> Signal:
        return seat.signals.get((rank, address)) or seat.signals.setdefault(
            (rank, address), Signal(PhaseBarrier(self._counts.get(address, 1)))
        )

    def _wait(self, agent: Agent, _: Any, detail: Any, now: float) -> float | None:
        if detail is None:
            return now + self.rates.poll
        signal = self._barrier(agent.seat, agent.team.rank, detail[0])
        if signal.state.passes(detail[1]):
            return max(now, signal.opened) + self.rates.poll
        signal.waiting.append(agent)
        return None

    def _open(self, signal: Signal, latency: float) -> None:
        signal.opened = signal.latest
        for waiter in signal.waiting:
            self._resume(waiter, max(waiter.worked, signal.opened) + latency)
        signal.waiting.clear()

    def _arrive(self, agent: Agent, _: Any, detail: Any, now: float) -> float:
        for rank, address, arrivals, size in detail or ():
            signal = self._barrier(agent.seat, rank, address)
            latency = self.rates.signal_latency + self.rates.cluster_latency * (rank != agent.team.rank and size >= 0)
            signal.latest = max(signal.latest, now + latency)
            if signal.state.add(arrivals, size):
                self._open(signal, self.rates.poll)
        return now

    def _signal(self, agent: Agent, action: effects.Signals, detail: Any, now: float) -> float:
        self._arrive(agent, action, detail, max(now, agent.open.get(action.queue, (0.0, 0.0))[1]))
        return now

    def _meet(self, agent: Agent, action: effects.Meets, detail: Any, now: float) -> float | None:
        if detail is None:
            return now
        wide, kernel = action.scope == "cluster", self.kernel
        threads = getattr(action.scope, "threads", kernel.threads * (kernel.cluster if wide else 1))
        key = ("meeting", -1 if wide else agent.team.rank, detail[0], threads)
        signal = agent.seat.signals.get(key) or agent.seat.signals.setdefault(key, Signal(Rendezvous(threads)))
        signal.latest = max(signal.latest, now)
        if action.waits:
            signal.waiting.append(agent)
        if signal.state.arrive(detail[1]) < signal.state.phase:
            self._open(signal, self.rates.cluster_meet_latency if wide else self.rates.meet_latency)
        return None if action.waits else now

    def _commit(self, agent: Agent, action: effects.Commits, _: Any, now: float) -> float:
        agent.groups[action.queue].append(agent.open.get(action.queue, (0.0, 0.0)))
        return now

    def _drain(self, agent: Agent, action: effects.Drains, _: Any, now: float) -> float:
        groups = agent.groups[action.queue]
        return max(now, groups[-1 - action.keep][not action.reads_only]) if len(groups) > action.keep else now

    def _join(self, agent: Agent, queue: str, read: float, done: float) -> None:
        before = agent.open.get(queue, (0.0, 0.0))
        agent.open[queue] = max(read, before[0]), max(done, before[1])

    def _multiply(self, agent: Agent, product: Product, _: Any, now: float) -> float:
        rates = self.rates
        end = max(now, *(own[TENSOR] for own in agent.schedulers)) + product_cycles(product, rates)
        for own in agent.schedulers:
            own[TENSOR] = own[ASYNCHRONOUS] = end
        self._join(agent, product.queue, end, end + rates.product_latency)
        return max(now, end - rates.product_queue)

    def _transfer(self, agent: Agent, transfer: Transfer, detail: Any, now: float) -> float:
        rates, free, access = self.rates, agent.free, transfer.access
        fetched = 1 - transfer.in_l1
        waited_for = fetched / transfer.together
        if transfer.into and waited_for < 1:
            # Hits and misses take turns, since a mean latency would hide behind work that a miss does not.
            owed = agent.misses_owed.get(transfer, 0.0)
            agent.misses_owed[transfer] = owed + (owed <= 0) - waited_for
            if owed > 0:
                agent.loaded[transfer.into] = now + rates.shared_latency
                return now
        cycles = transfer_cycles(transfer, detail[0] * transfer.bytes / waited_for, rates, self.sms, self.what_if)
        latency = rates.copy_latency if transfer.bulk else rates.l2_latency
        early = self.what_if.early_loads and access.mode == "read"
        asked = max(0.0, now - latency - rates.dram_latency - max(cycles)) if early else now
        for resource, need in zip((PORT, L2, DRAM), cycles, strict=True):
            free[resource] = max(free[resource], asked) + need
        if access.mode == "read" or transfer.into:
            # Blocks that share a line all wait for the one that missed.
            missed = min(1.0, transfer.misses * transfer.sharers / transfer.fan_out / fetched) * (
                not transfer.prefetched
            )
            latency += missed * (rates.dram_latency + rates.scatter_latency * transfer.scattered)
            # Multiprocessors fall out of step, so only their first requests all come at once.
            queued = rates.l2_queueing * cycles[1] + rates.dram_queueing * cycles[2] * (not transfer.prefetched)
            if id(free) not in self._started:
                self._started.add(id(free))
                free[L2], free[DRAM] = free[L2] + latency, free[DRAM] + latency
            read = done = max(now, free[PORT] + latency + queued, free[L2], 0.0 if transfer.prefetched else free[DRAM])
        else:
            read = now if self.what_if.free_arithmetic else free[PORT] + rates.signal_latency * transfer.bulk
            done = max(free[PORT], free[L2]) + latency
            self.drained = max(self.drained, done)
        if transfer.into:
            agent.loaded[transfer.into] = done
        elif transfer.delivers:
            self._arrive(agent, None, detail[1], done)
        elif isinstance(access.until, str):
            self._join(agent, access.until, read, done)
        elif access.mode != "read":
            return max(now, read - rates.l2_latency)
        return now
