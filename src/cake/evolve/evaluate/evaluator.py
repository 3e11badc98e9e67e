"""Sending a run's candidates through the filter and the GPU, and recording each result as it arrives."""

from __future__ import annotations

import contextlib
import math
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, as_completed
from dataclasses import replace
from functools import partial
from typing import Any

from cake.evolve.best import edited_files, write_best
from cake.evolve.evaluate import counting, measuring, screening
from cake.evolve.evaluate.workers import Pool, Task, WorkerKilled, WorkerLost
from cake.evolve.floor import baselines_of, floor_of
from cake.evolve.records import LOST, Candidate, Finding, Measurement, Screening
from cake.evolve.store import Entry, Run, winner
from cake.targets import target_named

FINALISTS, MISPREDICTED = 3, 1.25
LAST_TIMING_SHARE, LAST_TIMING_SECONDS = 0.2, 20
"""What a time limit keeps back for measuring the last generation and confirming the winner, whichever is less."""


class Evaluator:
    def __init__(self, run: Run, pool: Pool, tell: Callable[[str], None] = lambda _: None) -> None:
        self.run, self.pool, self.tell = run, pool, tell
        self._search_ends = self._ends = math.inf

    def stop_after(self, seconds: float, gpu: bool) -> None:
        """Work that is unfinished by then is dropped, and a resumed run takes it up again."""
        self._ends = time.monotonic() + seconds
        self._search_ends = self._ends - gpu * max(0, min(LAST_TIMING_SHARE * seconds, LAST_TIMING_SECONDS))

    @property
    def seconds_left(self) -> float:
        """For proposing and screening."""
        return max(0.0, self._search_ends - time.monotonic())

    def finished(self, futures: Iterable[Future[Any]], *, last: bool = False) -> Iterator[Future[Any]]:
        """As they complete, until the search's time is up or, if `last`, the run's."""
        futures, left = list(futures), (self._ends if last else self._search_ends) - time.monotonic()
        with contextlib.suppress(TimeoutError):
            yield from as_completed(futures, None if left == math.inf else max(0, left))
        for future in futures:
            future.cancel()

    def try_out(self, candidate: Candidate) -> Screening:
        """The filter's answer, which is not recorded."""
        late = Screening("refused", [Finding("simulate", LOST, "the run's time is up")])
        return next(map(self._screening, self.finished([self._start_screening(candidate)])), late)

    def screen(self) -> None:
        """Every candidate that is only proposed."""
        waiting = [entry for entry in self.run.entries() if entry.status == "proposed"]
        futures = {self._start_screening(entry.candidate): entry.id for entry in waiting}
        for future in self.finished(futures):
            self.run.screened(futures[future], self._screening(future))
            self.tell(summary_line(self.run.entry(futures[future])))

    def _start_screening(self, candidate: Candidate) -> Future[Any]:
        call = partial(screening.screen, self.run.setup, candidate, not self.run.defers_simulation(candidate))
        return self.pool.submit(Task("cpu", call, screening.SECONDS))

    def _screening(self, future: Future[Any]) -> Screening:
        try:
            return future.result()
        except WorkerLost as loss:
            return Screening("refused", [Finding("simulate", LOST, f"the checks were given up: {loss}")])

    def warm_up(self) -> Future[Any]:
        """The GPU worker starts and computes its oracles while the processors screen."""
        return self.pool.submit(self._gpu_task(int))

    def precompile(self, entries: Sequence[Entry]) -> list[Future[Any]]:
        calls = [partial(measuring.precompile, self.run.setup, self._survivor(entry)) for entry in entries]
        return [self.pool.submit(Task("cpu", call, screening.SECONDS)) for call in calls]

    def measure(self, entries: Sequence[Entry]) -> None:
        self._measure_each(entries)
        self._follow_card()

    def _follow_card(self) -> None:
        """Times on two kinds of card do not compare, so the leaders on an earlier kind are timed again."""
        entries, leaders = [entry for entry in self.run.entries() if entry.valid], dict[int, str]()
        for card in {card for entry in entries for card in entry.elsewhere}:
            times = sorted(
                (each.held_back, each.elsewhere[card], each.id) for each in entries if card in each.elsewhere
            )
            leaders |= {id: card for *_, id in times[:FINALISTS]}
        if again := [entry for entry in entries if entry.id in leaders and not entry.latest]:
            self.tell(f"This run was timed on {leaders[again[0].id]} before, so its leaders there are timed again.")
            self.run.set("baselines", {})
            self._measure_each(again)

    def _measure_each(self, entries: Sequence[Entry]) -> None:
        """One task for each, so that a crash or a hang has one owner."""
        futures = {self._start_measuring([entry]): entry for entry in entries}
        for future in self.finished(futures, last=True):
            entry = futures[future]
            self._record("search", {entry.id: self._routed(entry, self._measurement(future))})

    def confirm(self) -> None:
        """Measure the fastest few again, side by side on new inputs, until the leader is one that has been."""
        while True:
            measured = [entry for entry in self.run.entries() if entry.status == "measured" and entry.latest]
            finalists = sorted(measured, key=_first_time)[:FINALISTS]
            if all(entry.confirmation for entry in finalists):
                return
            finalists += [entry for entry in measured if entry.candidate.proposer == "seed" and entry not in finalists]
            together = next(self.finished([self._start_measuring(finalists, fresh=True)], last=True), None)
            if together is None:
                return
            try:
                results = dict(zip((entry.id for entry in finalists), together.result(), strict=True))
            except WorkerLost:
                alone = {self._start_measuring([entry], fresh=True): entry.id for entry in finalists}
                results = {alone[future]: self._measurement(future) for future in self.finished(alone, last=True)}
            self._record("confirm", results)
            self._follow_card()

    def count(self, entries: Sequence[Entry]) -> None:
        """Keep Nsight Compute's counters for each, or the reason why there are none."""
        for entry in entries:
            call = partial(counting.count, self.run.setup, self._survivor(entry))
            for future in self.finished([self.pool.submit(Task("gpu", call, counting.SECONDS))], last=True):
                problem = future.exception()
                self.run.set_counters(
                    entry.id, {"text": f"There are no counters: {problem}"} if problem else future.result()
                )

    def time_eager(self) -> None:
        """Speed-ups are against the first baseline. A later one named `eager` is timed once, to be shown."""
        contract = self.run.setup.contract
        if "eager" in list(contract.workload.baselines)[1:] and not self.run.setting("baselines"):
            timed = self.pool.submit(self._gpu_task(partial(measuring.time_baseline, contract, "eager")))
            for future in self.finished([timed], last=True):
                if problem := future.exception():
                    self.tell(f"The baseline eager is not timed: {problem}")
                else:
                    self.run.set("baselines", {"eager": future.result()})

    def _record(self, purpose: str, results: dict[int, Measurement]) -> None:
        self.run.measured(purpose, results)
        for id in results:
            self.tell(summary_line(self.run.entry(id)))

    def _survivor(self, entry: Entry) -> measuring.Survivor:
        return measuring.Survivor(entry.candidate.source, self.run.programs(entry.id))

    def _gpu_task(self, call: Callable[[], Any], count: int = 1) -> Task:
        return Task("gpu", call, measuring.SECONDS * count, partial(measuring.prepare, self.run.setup.contract))

    def _start_measuring(self, entries: Sequence[Entry], fresh: bool = False) -> Future[Any]:
        call = partial(measuring.measure, self.run.setup, [*map(self._survivor, entries)], fresh)
        return self.pool.submit(self._gpu_task(call, len(entries) + 4 * fresh))

    def _measurement(self, future: Future[Any]) -> Measurement:
        try:
            return future.result()[0]
        except WorkerLost as loss:
            code = LOST if isinstance(loss, WorkerKilled) else "fault"
            return Measurement("failed", (Finding("gpu", code, f"it failed on the GPU: {loss}"),))

    def _routed(self, entry: Entry, result: Measurement) -> Measurement:
        """What the GPU finds in a schedule that passed the filter, the filter should have found."""
        findings = [
            replace(found, route="verifier" if self.run.setup.arm == "ir" else "candidate") for found in result.findings
        ]
        if (
            result.time_us
            and entry.estimate_us
            and not 1 / MISPREDICTED < entry.estimate_us / result.time_us < MISPREDICTED
        ):
            message = f"estimated at {entry.estimate_us:.4g} us, measured at {result.time_us:.4g} us"
            findings.append(Finding("gpu", "mispredicted", message, "hint", route="cost"))
        return replace(result, findings=tuple(findings))


def _first_time(entry: Entry) -> tuple[bool, float]:
    return entry.held_back, getattr(entry.measurement, "time_us", 0)


def summary_line(entry: Entry) -> str:
    latest, errors = entry.latest, [found for found in entry.findings if found.severity == "error"]
    if errors:
        outcome = f"{errors[0].code}: {errors[0].message.splitlines()[0][:90]}"
    elif latest and latest.time_us:
        outcome = f"{latest.time_us:.1f} us" + (f", {latest.speedup:.2f}x {latest.baseline}" if latest.speedup else "")
        outcome += _worst(latest.worst) + ", measured again" * bool(entry.confirmation)
    else:
        outcome = f"estimated {entry.estimate_us:.1f} us" if entry.estimate_us else "not timed, and no estimate"
        outcome += ", but it spills or serializes" * entry.slow
        outcome += "".join(f", {time_us:.1f} us on {card}" for card, time_us in entry.elsewhere.items())
    outcome += f", verdict {entry.verdict}" * (entry.valid and entry.verdict not in ("", "proved"))
    return (
        f"{entry.id:>4}  {entry.status:<8}  {outcome}"
        + f"  ({textwrap.shorten(entry.candidate.note, 200, placeholder='...')})" * bool(entry.candidate.note)
    )


def _worst(worst: dict[str, Any] | None) -> str:
    if not worst:
        return ""
    speedup = f", {worst['speedup']:.2f}x" if worst["speedup"] else ""
    return f"; worst on `{worst['inputs']}`: {worst['time_us']:.1f} us{speedup}"


def outcome(run: Run) -> dict[str, Any]:
    """The run as the commands report it."""
    entries, path = run.entries(), write_best(run)
    best, described = winner(entries), None
    if best:
        latest = best.latest or Measurement("passed")
        described = {
            "id": best.id,
            "file": str(path),
            "time_us": best.time_us or best.estimate_us,
            "measured": best.time_us is not None,
            "confirmed": best.confirmation is not None,
            "verdict": best.verdict or None,
            "open": best.open_questions,
            "parameters": best.changed,
            "speedup": latest.speedup,
            **{
                key: getattr(latest, key) or None
                for key in ("baseline", "baseline_us", "card", "method", "by_inputs", "worst")
            },
        }
    return {
        "workload": run.setup.contract.name,
        "run": str(run.folder),
        "arm": run.setup.arm,
        "target": run.setup.contract.workload.target,
        "edited": [*map(str, edited_files(run, entries))],
        "harness": run.setup.harness.version,
        "best": described,
        "floor_us": floor.time_us if (floor := floor_of(run.setup.contract.workload)) else None,
        "baselines_us": baselines_of(run),
        "simulated": best is not None and _was_simulated(run, best),
        "tokens": run.tokens,
        "compilations": sum(entry.compiled for entry in entries),
        "wasted_compilations": sum(entry.compiled and (entry.slow or not entry.valid) for entry in entries),
        "gpu_evaluations": sum(bool(entry.measurement or entry.elsewhere) for entry in entries),
        "candidates": [{**entry.to_json(), "counters": run.counters(entry.id)} for entry in entries],
    }


def _was_simulated(run: Run, entry: Entry) -> bool:
    in_time = not run.defers_simulation(entry.candidate) or entry.id in run.setting("simulated", [])
    return in_time and run.setup.arm == "ir" and any(screening.simulation_plan(run.setup.contract.workload))


def describe_outcome(document: dict[str, Any]) -> str:
    best, statuses = document["best"], [each["status"] for each in document["candidates"]]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    lines = [
        f"{document['workload']}: {len(statuses)} candidates" + f" ({counts})" * bool(counts) + f" in {document['run']}"
    ]
    if "stopped" in document:
        lines.append(f"stopped: {document['stopped']}")
    lines += [f"{file} was edited, so it is left as it is." for file in document["edited"]]
    if not best and "proposed" in statuses:
        return "\n".join([*lines, "No candidate has passed yet: `--resume`, with more `--seconds`, goes on."])
    if not best:
        findings = [Finding(**found) for each in document["candidates"][:1] for found in each["findings"]]
        faults = [f"The first failed with {found.describe()}" for found in findings if found.severity == "error"]
        return "\n".join([*lines, "No candidate met the contract.", *faults[:1]])
    lines.append(f"best: candidate {best['id']}, written to {best['file']}")
    lines += [
        f"verdict: {best['verdict'] or 'none, as CUDA is not verified'}",
        *(f"  open: {each}" for each in best["open"]),
    ]
    marks = {**document["baselines_us"], f"an {target_named(document['target']).card}'s floor": document["floor_us"]}
    lines += filter(None, ["; ".join(f"{name}: {time_us:.4g} us" for name, time_us in marks.items() if time_us)])
    if best["measured"]:
        against = (
            f", {best['speedup']:.2f}x {best['baseline']} ({best['baseline_us']:.1f} us)" if best["speedup"] else ""
        )
        mean = f", the geometric mean over {', '.join(best['by_inputs'])}" if best["by_inputs"] else ""
        return "\n".join([*lines, f"{best['time_us']:.1f} us on {best['card']}{against}{mean}{_worst(best['worst'])}"])
    checked = (
        "Values were checked in the simulator at a reduced shape" if document["arm"] == "ir" else "It was only compiled"
    )
    if document["arm"] == "ir" and not document["simulated"]:
        checked = "Its values are unchecked, as there was no time to simulate it or it is too large"
    ranked = (
        f", and {best['time_us']:.1f} us is the cost model's estimate"
        if best["time_us"]
        else ", and there is no estimate to rank by"
    )
    return "\n".join([*lines, f"Nothing was measured. {checked}{ranked}."])
