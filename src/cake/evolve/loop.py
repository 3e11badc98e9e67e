"""The inner loop: generate, filter, evaluate, route. All of its state is in the run, so it resumes anywhere."""

from __future__ import annotations

import itertools
import math
import re
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from cake.evolve.best import write_best
from cake.evolve.contracts import Contract, audit, read_seed
from cake.evolve.evaluate import similarity
from cake.evolve.evaluate.evaluator import Evaluator
from cake.evolve.evaluate.leader import simulate_leaders
from cake.evolve.floor import floor_of
from cake.evolve.learn.harness import Harness
from cake.evolve.proposers import Proposer
from cake.evolve.records import Arm, Candidate
from cake.evolve.shortlist import shortlist
from cake.evolve.store import FILE, Run, Setup, winner

GENERATION, GAIN = 12, 0.01


@dataclass(frozen=True)
class Budget:
    """Each limit covers the whole run, before a resume too."""

    candidates: int = 48
    tokens: int | None = None
    seconds: float | None = None
    plateau: int = 36
    """Stop once this many candidates in a row have not improved the best time by 1%."""
    measured: int = 5
    """How many of each generation go to the GPU."""
    enough_seconds: float | None = None
    """Start no more generations after this long, if a candidate has been timed. Unlike `seconds`, it drops no work."""


def start(
    folder: Path, contract: Contract, harness: Harness, *, seed: str | None, arm: Arm = "ir", **settings: Any
) -> Run:
    """A new run. Without a seed it is a clean start: the library can be neither imported nor copied."""
    audit(contract.workload)
    seeds = seeds_in(seed, contract)
    beside = contract.file if seed == contract.workload.seed else ""
    first, modules = read_seed(seed, beside, contract.workload) if seed and not seeds else (None, {})
    for path in seeds:
        candidate, neighbours = read_seed(str(path))
        note = re.sub(r"^\d+-", "", path.stem).replace("-", " ")
        settings["seeds"] = [*settings.get("seeds", ()), asdict(replace(candidate, proposer="generator", note=note))]
        modules |= neighbours
    for name in ["best.py", "best.cu", *(f"{each}.py" for each in [*modules, *harness.own_modules])]:
        if (folder / name).exists() and not (folder / FILE).exists():
            raise ValueError(f"a run would overwrite {folder / name}: choose another folder")
    forbidden = None if seed else similarity.library_fingerprints() if arm == "ir" else {}
    setup = Setup(contract, arm, harness, modules, forbidden)
    return Run.create(folder, setup, seed=first and asdict(first), **settings)


def seeds_in(seed: str | None, contract: Contract) -> list[Path]:
    """The schedules in a seed that is a folder. The contract's own is beside it."""
    folder = (Path(contract.file).parent if seed == contract.workload.seed else Path()) / Path(seed or "").expanduser()
    return sorted(folder.glob("*.py")) if seed and (contract.file or seed != contract.workload.seed) else []


def evolve(evaluator: Evaluator, proposer: Proposer, budget: Budget, *, gpu: bool) -> str:
    """Work on the evaluator's run until something stops it, and say what did."""
    run = evaluator.run
    began = time.monotonic() - run.setting("seconds", 0)
    if not len(run) and run.setting("seed"):
        run.add(Candidate(**run.setting("seed")))
    if budget.seconds is not None:
        evaluator.stop_after(began + budget.seconds - time.monotonic(), gpu)
    warming = evaluator.warm_up() if gpu else None
    while True:
        evaluator.screen()
        # The seed joins the first generation, which is screened while the GPU worker starts.
        if warming and len(run) > bool(run.setting("seed")):
            for ready in evaluator.finished([warming], last=True):
                ready.result()
                _measure_generation(evaluator, budget)
        write_best(run)
        run.set("seconds", time.monotonic() - began)
        if len(run):
            evaluator.tell(_progress(run, budget))
        stopped = _reason_to_stop(evaluator, budget, gpu)
        if not stopped and not _generate(run, proposer, min(GENERATION, budget.candidates - len(run))):
            stopped = _reason_to_stop(evaluator, budget, gpu) or "the proposer has nothing more to try"
        if stopped:
            break
    if gpu:
        _measure_generation(evaluator, budget)
        evaluator.confirm()
        evaluator.time_eager()
    simulate_leaders(evaluator)
    return stopped


def _progress(run: Run, budget: Budget) -> str:
    best, line = winner(run.entries()), f"[{len(run)}/{budget.candidates} candidates, {run.setting('seconds'):.0f} s]"
    if not best or not (best.time_us or best.estimate_us):
        return line
    floor = floor_of(run.setup.contract.workload)
    time_us = f"{best.time_us:.1f} us" if best.time_us else f"estimated {best.estimate_us:.1f} us"
    return f"{line} best: {best.id}, {time_us}" + (
        f"; an {floor.card}'s floor is {floor.time_us:.4g} us" if floor else ""
    )


def _generate(run: Run, proposer: Proposer, room: int) -> int:
    new = (candidate for candidate in proposer.propose(run) if run.find(candidate) is None)
    return len([run.add(candidate) for candidate in itertools.islice(new, room)])


def _measure_generation(evaluator: Evaluator, budget: Budget) -> None:
    """The choice is stored before it is measured, so that a resumed run finishes it and does not choose again."""
    run = evaluator.run
    entries, chosen = run.entries(), run.setting("shortlist", {"among": 0, "ids": []})
    if chosen["among"] < len(entries):
        margins = run.setup.harness.margins(run.setup.contract.workload.target)
        unfinished = [id for id in chosen["ids"] if entries[id - 1].status == "passed"]
        ids = unfinished + [entry.id for entry in shortlist(entries, budget.measured, margins)]
        chosen = {"among": len(entries), "ids": ids}
        run.set("shortlist", chosen)
    evaluator.measure([entry for entry in entries if entry.id in chosen["ids"] and entry.status == "passed"])


def _has_new_seeds(run: Run) -> bool:
    return any(run.find(Candidate(**seed)) is None for seed in run.setting("seeds", []))


def _reason_to_stop(evaluator: Evaluator, budget: Budget, gpu: bool) -> str:
    run = evaluator.run
    if not evaluator.seconds_left:
        return f"the budget of {budget.seconds:g} seconds is spent"
    if len(run) >= budget.candidates:
        return f"the budget of {budget.candidates} candidates is spent"
    if budget.tokens is not None and run.tokens >= budget.tokens:
        return f"the budget of {budget.tokens} tokens is spent"
    is_late = budget.enough_seconds is not None and run.setting("seconds", 0) > budget.enough_seconds
    if is_late and gpu and any(entry.time_us for entry in run.entries()) and not _has_new_seeds(run):
        return f"{budget.enough_seconds:g} seconds have passed, and every generated schedule has been tried"
    best, improved = math.inf, 0
    for entry in run.entries():
        time_us = entry.time_us if gpu else None if entry.slow else entry.estimate_us
        if entry.valid and time_us and time_us < best * (1 - GAIN):
            best, improved = time_us, entry.id
    if len(run) - improved >= budget.plateau:
        return f"a plateau: {len(run) - improved} candidates in a row gained less than {GAIN:.0%}"
    return ""
