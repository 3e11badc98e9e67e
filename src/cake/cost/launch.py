"""One kernel launch as the model sees it: occupancy, waves, traffic, and the run of its busiest cluster.

Only the first few thousand events are timed. The rest are counted, and each takes what its like took once the run had
settled, so an estimate's own cost does not grow with the problem.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from cake.cost.calibration import Rates
from cake.cost.engine import Agent, Engine, WhatIf, transfer_cycles
from cake.cost.occupancy import occupancy, usable_sms
from cake.cost.prices import DRAM, PORT, RESOURCES, SCHEDULERS, SHARED, TENSOR, instruction_count, product_cycles
from cake.cost.steps import MOST_IN_L1, Outline, Product, Step, Transfer
from cake.cost.survey import Survey
from cake.cost.walk import Team, teams_of
from cake.ir.launch import shape_of
from cake.ir.program import For, While
from cake.ir.resources import Tensor
from cake.targets import Target

EVENTS, PASSES = 3000, 8
"""The events that are timed: this many, or enough to pass this often through all the code."""
NEARLY_WHOLE = 3
SAMPLED_BLOCKS = 37
"""A prime, so that the samples do not fall in step with heads or tiles."""
LEAST_L1 = 28 << 10
"""What is left of the cache when shared memory takes all that it can."""
STARVED, MULTICAST_PORT = 0.125, 1.35
"""The idle share at which lockstep costs in full; and how much slower ports are that must be free together."""
DRAM_BOUND, DRAM_HEADROOM, RAMP_CYCLES = 0.75, 0.07, 1500
"""The busy share from which DRAM's queues can fill; what full ones save against its fitted rate; less this."""
OVERHANG = 1.25
"""Up to this many times a tensor's bytes, the excess is taken to lie past its edges, and not to be read again."""


def _trips(team: Team, loop: For | While | None) -> float:
    """In one block's whole run."""
    return max(1.0, team.times[team.outline.ends[id(loop)]]) if id(loop) in team.outline.ends else 1.0


@dataclass
class Outcome:
    cycles: float
    clock_mhz: float
    busy: list[float]
    """Cycles of each of `RESOURCES`, in the busiest multiprocessor."""
    spent: dict[Agent, dict[Step, list[float]]]
    """For the teams of one block: cycles awaiting loads, in arithmetic, and in each step's action."""
    engine: Engine

    @property
    def us(self) -> float:
        return self.cycles / self.clock_mhz


class Launch:
    def __init__(
        self, survey: Survey, target: Target, sm_count: int, odds: Mapping[int, float], written: set[str]
    ) -> None:
        """`written` names the tensors that earlier launches left in L2, if they fit."""
        self.survey, self.kernel, self.sm_count, self._written = survey, survey.kernel, sm_count, set(written)
        self.only_plans = False
        """It works out indices for later launches, and simulating that showed it to be brief."""
        kernel = self.kernel
        self.block, self.evenness, self.uneven_loop = survey.balance()
        self.steps: list[Step] = []
        outlines = [Outline(survey, role, self.steps) for role in kernel.roles]
        if survey.data and (survey.posts or survey.has_unknown_trips):
            self._sample_balance(outlines, odds)
        x, y, z = self.block
        self.teams = [team for rank in range(kernel.cluster) for team in teams_of(outlines, (x + rank, y, z), odds)]
        self.sms = min(survey.blocks, usable_sms(sm_count, kernel.cluster))
        self.occupancy = occupancy(kernel, target)
        self.waves = survey.blocks / (self.sms * self.occupancy)
        # Blocks of unequal length are handed out as seats come free, which evens them out.
        self.per_sm = max(1, math.ceil(survey.blocks * (self.evenness if self.waves > 1 else 1) / self.sms - 1e-6))
        seats = min(self.occupancy, self.per_sm)
        self.rounds = [(self.per_sm + seats - 1 - seat) // seats for seat in range(seats)]
        self.used = min(1.0, survey.blocks * self.evenness / (self.per_sm * sm_count))
        """The mean multiprocessor's work, as a share of the busiest one's."""
        self.budget = max(EVENTS, PASSES * sum(len(team.outline.steps) for team in self.teams))
        whole_run = self.per_sm * math.ceil(sum(sum(team.times.values()) for team in self.teams))
        if seats > 1 and whole_run <= NEARLY_WHOLE * self.budget:  # The last round has fewer blocks, and is faster.
            self.budget *= NEARLY_WHOLE
        self.traffic: dict[Transfer, float] = Counter()  # type: ignore[assignment]
        """Bytes that the whole grid asks of L2."""
        for team in self.teams:
            for transfer, size in team.bytes.items():
                self.traffic[transfer] += size * survey.blocks * self.evenness / kernel.cluster
        self._in_use: dict[Tensor, float] = Counter()  # type: ignore[assignment]
        """Of tensors that a loop reads again in each trip, the bytes that all resident blocks come back to."""
        for transfer in self.traffic:
            sharing = partial(survey.sharers, transfer.access, transfer.guards, self.sms * seats)
            transfer.sharers = sharing()
            transfer.readers = max(transfer.sharers, sharing(transfer.loop))
            if transfer.delivers and transfer.delivers.multicast is not None:
                transfer.fan_out = kernel.cluster
        for team in self.teams:
            for transfer, size in team.bytes.items():
                if transfer.repeated_by and (trips := team.times[team.outline.ends[id(transfer.repeated_by)]]):
                    clusters = self.sms * seats / kernel.cluster
                    self._in_use[transfer.access.window.tensor] += size / trips * clusters / transfer.sharers
        for tensor in {transfer.access.window.tensor for transfer in self.traffic} - set(self._in_use):
            self._in_use[tensor] = self._moving_window(tensor)
        self._read_between = {each: self._bytes_between(each, seats) for each in self.traffic if each.again}
        self._keep_in_l1(LEAST_L1 + target.shared_bytes - seats * kernel.shared_bytes, seats)

    def _moving_window(self, tensor: Tensor) -> float:
        """The bytes between a block's reads, if the grid passes over the tensor once, as a stencil does; else 0."""
        reads = [
            each.access for each in self.traffic if each.access.window.tensor == tensor and each.access.mode == "read"
        ]
        try:
            sweeps = [*map(self.survey.sweep, reads)] if len(reads) > 1 else []
        except KeyError:
            return 0.0
        once = sweeps and all(0.5 < span / max(1, self.size(tensor)) < OVERHANG for _, span in sweeps)
        return 1 + max(start for start, _ in sweeps) - min(start for start, _ in sweeps) if once else 0.0

    def _bytes_between(self, transfer: Transfer, seats: int) -> float:
        """What the resident blocks bring into L2 between an earlier pass over the same bytes and this one."""
        assert transfer.earlier
        first = transfer.earlier.loops
        common = [own for own, other in zip(transfer.loops, first, strict=False) if own is other]
        if len(common) == len(first):
            return 0.0
        one_cluster = sum(
            size / _trips(team, common[-1] if common else None)
            for team in self.teams
            for other, size in team.bytes.items()
            if not (other.streaming or other.again) and other.sharers < 2
            if any(each is loop for each in other.loops for loop in (first[-1], *transfer.loops[len(common) :]))
        )
        return one_cluster * self.sms * seats / self.kernel.cluster

    def _keep_in_l1(self, room: int, seats: int) -> None:
        """A multiprocessor fetches once a short row that is read twice, and what all blocks load, such as gains."""
        held = sum(transfer.held * len(team.warps) for team in self.teams for transfer in team.bytes)
        for transfer in self.traffic if held * seats / self.kernel.cluster > room else ():
            transfer.in_l1 = 0.0
        for transfer, between in self._read_between.items():
            if 0 < between / self.sms <= room / 2:
                transfer.in_l1 = max(transfer.in_l1, min(transfer.again, MOST_IN_L1))
        resident = self.sms * seats
        common = [each for each in self.traffic if each.cacheable and 2 * each.sharers >= resident > 2]
        asked: dict[Tensor, float] = defaultdict(float)
        for transfer in common:
            asked[transfer.access.window.tensor] += self.traffic[transfer] / self.survey.blocks
        distinct = {tensor: min(size, self.size(tensor)) for tensor, size in asked.items()}
        for transfer in common if sum(distinct.values()) <= room / 2 else ():
            tensor = transfer.access.window.tensor
            transfer.in_l1 = 1 - (1 - transfer.in_l1) * distinct[tensor] / max(1.0, asked[tensor]) / self.per_sm

    def _sample_balance(self, outlines: list[Outline], odds: Mapping[int, float]) -> None:
        """Where a block works out its own share of the job, walk a few blocks to see how they differ."""
        survey, loads = self.survey, {}
        for nth in range(SAMPLED_BLOCKS):
            number = (2 * nth + 1) * survey.blocks // (2 * SAMPLED_BLOCKS) // self.kernel.cluster * self.kernel.cluster
            x, y, z = (int(survey.places(number)[axis]) for axis in ("block_x", "block_y", "block_z"))
            loads[x, y, z] = sum(next(teams_of(outlines, (x, y, z), odds)).times.values()) + 1
        self.block = max(loads, key=lambda block: loads[block])
        self.evenness = sum(loads.values()) / len(loads) / loads[self.block]

    def size(self, tensor: Tensor) -> int:
        return math.prod(shape_of(tensor, self.survey.symbols)) * tensor.dtype.size

    def _place_in_l2(self, rates: Rates) -> None:
        """Each byte comes from DRAM once. If a tensor does not fit in L2, only blocks that run at once share."""
        asked: dict[tuple[Tensor, bool], float] = defaultdict(float)
        for transfer, size in self.traffic.items():
            asked[transfer.access.window.tensor, transfer.access.mode == "read"] += size * (1 - transfer.again)
        capacity = rates.l2_mb * 1e6
        for transfer in self.traffic:
            tensor, reads = transfer.access.window.tensor, transfer.access.mode == "read"
            size, total = self.size(tensor), max(1.0, asked[tensor, reads])
            once = 0.0 if tensor.name in self._written and size < capacity else min(1 / transfer.readers, size / total)
            spilled = min(1.0, max(0.0, min(size, self._in_use[tensor] or size) / capacity - 1))
            spilled *= not size < total < OVERHANG * size
            transfer.misses = once + spilled * max(0.0, 1 / transfer.readers - once)
            if transfer.again:
                evicted = min(1.0, max(0.0, self._read_between[transfer] / capacity - 1))
                transfer.misses *= 1 - transfer.again * (1 - evicted)
            if not reads:
                transfer.misses = once * max(0.0, 1 - capacity / 2 / min(size + 1, total))

    def run(self, rates: Rates, what_if: WhatIf = WhatIf()) -> Outcome:
        """The more slack a kernel has beside DRAM, the fuller it keeps DRAM's queues, and the faster DRAM is."""
        outcome = self._run(rates, what_if)
        waited = outcome.busy[DRAM]
        headroom = max(0.0, DRAM_HEADROOM * waited - RAMP_CYCLES)
        if headroom and (saturation := (waited / outcome.cycles - DRAM_BOUND) / (1 - DRAM_BOUND)) > 0:
            otherwise = self._run(replace(rates, dram_gb_per_s=math.inf), what_if).cycles
            outcome.cycles -= headroom * saturation * max(0.0, 1 - (otherwise / waited) ** 2)
        outcome.busy[DRAM] -= headroom
        return outcome

    def _run(self, rates: Rates, what_if: WhatIf) -> Outcome:
        self._place_in_l2(rates)
        sms = max(1.0, self.used * self.sm_count)
        engine = Engine(self.kernel, self.teams, self.steps, self.rounds, sms, rates, what_if)
        engine.run(self.budget)
        spent, ends = {}, []
        for agent in engine.agents[: len(self.teams) // self.kernel.cluster]:
            spent[agent] = self._extrapolate(agent, engine)
            ends.append((self._own_work(agent.team, engine), sum(map(sum, spent[agent].values()))))
        # A team that mostly waits has had too few of its long waits timed to speak for the whole run.
        most = max(work for work, _ in ends)
        cycles = max(engine.drained, *(agent.time for agent in engine.agents), *(e for w, e in ends if 2 * w >= most))
        busy = self._busy(engine)
        cycles = max(cycles, *busy, 1.0)
        fanned = {each: 2 if each is what_if.multicast else each.fan_out for each in self.traffic}
        if max(fanned.values(), default=1) > 1:
            # A ring that runs ahead of its consumers absorbs the wait for the slowest block.
            starved = min(1.0, (1 - max(busy[TENSOR], busy[DRAM]) / cycles) / STARVED)
            cycles = max(cycles * (1 + rates.lockstep * starved), MULTICAST_PORT * busy[PORT])
        load, fed = (busy[resource] / cycles * self.used for resource in (TENSOR, PORT))
        # Bytes that L2 reads once for a whole cluster draw less power.
        received = sum(size * each.fan_out for each, size in self.traffic.items())
        fed *= sum(size * each.fan_out / fanned[each] for each, size in self.traffic.items()) / max(1.0, received)
        clock = rates.clock_mhz * (1 - load * (rates.droop * load + rates.fed_droop * fed))
        code = max(sum(instruction_count(step.counts) for step in team.times) for team in self.teams)
        return Outcome(cycles + rates.cold_code * code, clock, busy, spent, engine)

    def _alone(self, step: Step, engine: Engine) -> list[float]:
        rates, action = engine.rates, step.action
        waited = product_cycles(action, rates) if isinstance(action, Product) else 0.0
        return [rates.l2_latency * bool(step.needs), engine.prices[step.index].alone, waited]

    def _own_work(self, team: Team, engine: Engine) -> float:
        return sum(times * sum(self._alone(step, engine)) for step, times in team.times.items())

    def _extrapolate(self, agent: Agent, engine: Engine) -> dict[Step, list[float]]:
        timed = defaultdict(list)
        for step, reached, fed, worked, end in agent.log:
            timed[step].append((fed - reached, worked - fed, end - worked))
        finished = agent.seat.finished == len(agent.seat.agents)
        spent = {}
        for step in {**agent.team.times, **timed}:
            seen = timed[step]
            left = 0 if finished else max(0.0, agent.team.times[step] * agent.rounds - len(seen))
            settled = seen[(len(seen) + 1) // 3 :]
            usual = [sum(part) / len(settled) for part in zip(*settled, strict=True)] or self._alone(step, engine)
            spent[step] = [sum(each[part] for each in seen) + left * usual[part] for part in range(3)]
        return spent

    def _busy(self, engine: Engine) -> list[float]:
        busy, rates = [0.0] * len(RESOURCES), engine.rates
        for team in self.teams:
            for step, warps in team.warp_times.items():
                for pipe, need in engine.prices[step.index].demands:
                    busy[pipe] += warps * need / (1 if pipe == SHARED else SCHEDULERS)
                if isinstance(step.action, Product):
                    times = team.times[step] * step.action.blocks
                    busy[TENSOR] += times * rates.product * step.action.operations / 1024
                    busy[SHARED] += times * rates.operand * step.action.operand_bytes / 128
            for transfer, size in team.bytes.items():
                for offset, need in enumerate(transfer_cycles(transfer, size, rates, engine.sms, engine.what_if)):
                    busy[PORT + offset] += need
        return [cycles * self.per_sm / self.kernel.cluster for cycles in busy]
