"""Evaluation on a GPU, inside a replaceable worker. The harness launches, on its own buffers, and checks every call."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median

from cake.dispatch.benchmark import baseline_call, working_baselines
from cake.dispatch.inputs import Given
from cake.dispatch.workload import Shape, Workload
from cake.evolve.contracts import Contract
from cake.evolve.evaluate import direct_cuda
from cake.evolve.evaluate.cases import Buffer, Case, make_case
from cake.evolve.evaluate.peaks import require_possible, shortest_time
from cake.evolve.evaluate.screening import bind_contract
from cake.evolve.evaluate.workers import WorkerLost
from cake.evolve.records import Finding, Measurement, Refusal
from cake.evolve.store import Setup
from cake.ir.diagnostics import ScheduleError
from cake.ir.launch import Symbols, shape_of
from cake.ir.serialize import from_json
from cake.measure import timing
from cake.measure.lock import gpu_lock
from cake.runtime.compiler import Compiled, compile_program
from cake.runtime.device import Device, current_device
from cake.runtime.driver import DeviceError
from cake.runtime.kinds import OWN
from cake.runtime.plan import Loaded
from cake.targets import target_named

SECONDS = 60
TIMED_CALLS, FEWEST_CALLS = 9, 3
"""In all, shared between the timed distributions; and the least for each."""
STAGED_SHARE = 0.25
"""Of the free memory, for the buffers of the calls that are timed in one profiler session."""


@dataclass(frozen=True)
class Survivor:
    source: str
    programs: list[str]


@dataclass(frozen=True)
class Turn:
    """One timed case: each candidate's time and then the baseline's, and each candidate's error."""

    inputs: str
    times_us: list[float]
    errors: list[float | Refusal]


def build(setup: Setup, survivor: Survivor, sm_count: int) -> list[tuple[Compiled, Symbols]]:
    """For the timed shape, then for each small one."""
    workload = setup.contract.workload
    shapes = [workload.shape, *workload.small_shapes]
    if setup.arm == "cuda":
        return [direct_cuda.build(survivor.source, workload, shape, sm_count) for shape in shapes]
    setup.harness.define_primitives()
    return [
        (compile_program(program), bind_contract(workload, program, shape, sm_count))
        for program, shape in zip(map(from_json, survivor.programs), shapes, strict=True)
    ]


def precompile(setup: Setup, survivor: Survivor) -> None:
    """Fill the disk cache, so that the GPU does not wait for the compiler. `measure` reports any failure."""
    with contextlib.suppress(Exception):
        build(setup, survivor, target_named(setup.contract.workload.target).sm_count)


class Launcher:
    """One candidate at one shape. Its scratch tensors become arguments, so that they are poisoned and guarded too."""

    def __init__(self, compiled: Compiled, symbols: Symbols, device: Device) -> None:
        program = compiled.lowered.program
        lowered = replace(
            compiled.lowered, program=replace(program, arguments=(*program.arguments, *program.scratch), scratch=())
        )
        self._run = Loaded(lowered, compiled.cubin, device, fixed=symbols).plan(OWN.streams(device.index), (), ())
        self._scratch = {f"scratch {each.name}": (each.dtype, shape_of(each, symbols)) for each in program.scratch}

    def stage(self, case: Case) -> tuple[Callable[[], None], dict[str, Buffer]]:
        place = "torch" if case.torch_device == "cuda" else "device"
        buffers = case.buffers(place) | {name: Buffer(*form, None, place) for name, form in self._scratch.items()}
        names = [*case.workload.arguments, *self._scratch]
        values = [buffers[name].address if name in buffers else case.shape[name] for name in names]
        return functools.partial(self._run, values), buffers


class Bench:
    """A workload's private cases, their oracles and its baseline, kept while the worker lives."""

    def __init__(self, workload: Workload) -> None:
        self.workload, self.device, self.torch = workload, current_device(), timing.torch_has_gpu()
        self.device.choose_target([workload.target], workload.name)
        small = [[self._case(name, shape) for name in workload.inputs] for shape in workload.small_shapes]
        with gpu_lock():
            self.checks = [[self._case(name, workload.shape) for name in workload.inputs], *small]
            self.timed: list[Case]
            self.draw_timed_cases()
            self.device.synchronize()
        # Other baselines may tune themselves on the card. torch.compile takes seconds, and nearly all on the host.
        with contextlib.nullcontext() if list(workload.baselines)[:1] == ["torch.compile"] else gpu_lock():
            self.baseline = next(working_baselines(workload, self.timed[0].inputs), [""])[0]
            self.device.synchronize()
        self.staged_bytes = int(STAGED_SHARE * self.device.free_bytes())
        timing.time_each([])  # The profiler takes a while to start.

    def draw_timed_cases(self) -> None:
        workload, self.timed = self.workload, []
        count = max(FEWEST_CALLS, math.ceil(TIMED_CALLS / len(workload.timed_inputs)))
        for name in workload.timed_inputs:
            if isinstance(workload.inputs[name], Given):
                self.timed += [case for case in self.checks[0] if case.distribution == name] * count
            else:
                self.timed += [self._case(name, workload.shape) for _ in range(count)]

    def _case(self, distribution: str, shape: Shape) -> Case:
        return make_case(self.workload, distribution, shape, torch_gpu=self.torch)

    def check(self, launchers: Sequence[Launcher]) -> float:
        """The small shapes go first: their faults are the easiest to read."""
        worst = 0.0
        for launcher, cases in reversed([*zip(launchers, self.checks, strict=True)]):
            for case in cases:
                call, buffers = launcher.stage(case)
                call()
                self.device.synchronize()
                worst = max(worst, case.judge(buffers, "gpu"))
        return worst

    def time(self, launchers: Sequence[Launcher]) -> list[Measurement]:
        """In turn with each other and the baseline. Drawn inputs are new in every timed call."""
        workload, turns = self.workload, []
        size = sum(map(workload.bytes_of, workload.tensors)) * len(launchers)
        step = max(1, self.staged_bytes // max(1, size))
        for first in range(0, len(self.timed), step):
            turns += self._take_turns(launchers, self.timed[first : first + step])
        return [self._summary(at, turns) for at in range(len(launchers))]

    def _take_turns(self, launchers: Sequence[Launcher], cases: Sequence[Case], attempts: int = 3) -> list[Turn]:
        staged = [[launcher.stage(case) for launcher in launchers] for case in cases]
        calls: list[timing.Call] = []
        for case, turn in zip(cases, staged, strict=True):
            calls += [call for call, _ in turn]
            calls += [baseline_call(self.workload, self.baseline, case.inputs, case.shape)] if self.baseline else []
        try:
            times, self.method = timing.time_each(calls)
        except DeviceError:
            self.device.synchronize()  # After a fault this raises too. Otherwise the profiler dropped an event.
            if attempts == 1:
                raise
            del staged, calls, turn
            return self._take_turns(launchers, cases, attempts - 1)
        width = len(calls) // len(cases)
        return [
            Turn(case.distribution, times[at * width : (at + 1) * width], [_judged(case, each) for _, each in turn])
            for at, (case, turn) in enumerate(zip(cases, staged, strict=True))
        ]

    def _summary(self, at: int, turns: Sequence[Turn]) -> Measurement:
        def medians(column: int) -> dict[str, float]:
            names = self.workload.timed_inputs
            return {name: median(turn.times_us[column] for turn in turns if turn.inputs == name) for name in names}

        own, theirs, error = medians(at), medians(-1) if self.baseline else {}, 0.0
        try:
            for judged in (turn.errors[at] for turn in turns):
                if isinstance(judged, Refusal):
                    raise judged
                error = max(error, judged)
            shortest = shortest_time(self.workload, self.device.sm_count)
            require_possible(min(own.values()), shortest)
        except Refusal as refusal:
            return refused(refusal)
        by_inputs = {name: {"time_us": own[name], "baseline_us": theirs.get(name)} for name in own}
        return Measurement(
            "measured",
            time_us=timing.score(own.values()),
            baseline=self.baseline,
            baseline_us=timing.score(theirs.values()) if theirs else None,
            error=error,
            card=self.device.name,
            method=self.method,
            samples_us=tuple(turn.times_us[at] for turn in turns),
            by_inputs=by_inputs if len(own) > 1 else {},
        )


def _judged(case: Case, buffers: dict[str, Buffer]) -> float | Refusal:
    try:
        return case.judge(buffers, "gpu")
    except Refusal as refusal:
        return Refusal(*refusal.findings)  # Without the traceback, which holds the buffers.


def refused(refusal: Refusal) -> Measurement:
    return Measurement("wrong" if refusal.findings[0].code == "wrong-values" else "failed", refusal.findings)


@functools.lru_cache(maxsize=1)
def _bench(contract: Contract) -> Bench:
    return Bench(contract.workload)


def prepare(contract: Contract) -> None:
    _bench(contract)


def time_baseline(contract: Contract, name: str) -> float:
    bench = _bench(contract)
    calls = [baseline_call(bench.workload, name, case.inputs, case.shape) for case in bench.timed]
    return median(timing.time_each([calls[0], *calls])[0][1:])


def measure(setup: Setup, survivors: Sequence[Survivor], fresh: bool = False) -> list[Measurement]:
    """Check each survivor on every distribution and shape, then time those that are right, on new inputs if `fresh`."""
    bench, results, ready = _bench(setup.contract), {}, {}
    device = bench.device
    if fresh:
        bench.draw_timed_cases()
    try:
        for at, survivor in enumerate(survivors):
            try:
                launchers = [Launcher(*each, device) for each in build(setup, survivor, device.sm_count)]
                ready[at] = launchers[0], bench.check(launchers)
            except Refusal as refusal:
                results[at] = refused(refusal)
            except ScheduleError as refusal:
                results[at] = Measurement("failed", tuple(Finding.of("gpu", found) for found in refusal.diagnostics))
        timed = bench.time([launcher for launcher, _ in ready.values()]) if ready else []
    except (DeviceError, MemoryError, ValueError, RuntimeError) as problem:
        raise WorkerLost(str(problem).splitlines()[0]) from None
    if bench.torch:  # The user's own process, and other runs, share the card.
        sys.modules["torch"].cuda.empty_cache()
    for (at, (_, error)), measurement in zip(ready.items(), timed, strict=True):
        results[at] = (
            replace(measurement, error=max(error, measurement.error or 0)) if measurement.time_us else measurement
        )
    return [results[at] for at in range(len(survivors))]
