"""Does what is learned on some workloads help on others? Replays recorded H100 times through the real search.

    python benchmarks/learning/transfer.py         # the library's six families
    python benchmarks/learning/transfer.py TIMES   # the functions in a folder of `../schedules.py`, or in a kept file

Each seed splits the families in two, and each half is searched twice: with nothing learned, and with all that passes
the gate on the other half. A candidate that was not recorded counts as refused. A replay needs no GPU.
"""

import argparse
import random
import sys
import tempfile
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean
from textwrap import shorten

from cake.cli.output import table
from cake.cost import calibration_for, estimate
from cake.evolve import loop
from cake.evolve.contracts import find_contract
from cake.evolve.evaluate.evaluator import Evaluator
from cake.evolve.evaluate.similarity import family_of
from cake.evolve.learn import margins, transfer
from cake.evolve.learn.evidence import Sample, samples_of
from cake.evolve.learn.features import structure_of
from cake.evolve.learn.gate import Gate
from cake.evolve.learn.harness import Harness
from cake.evolve.learn.timings import Timed, grouped, timed_rows, timed_samples
from cake.evolve.proposers import Search
from cake.evolve.records import Candidate, Finding, Measurement, Screening
from cake.evolve.session import SEEDED_PLATEAU
from cake.evolve.store import Run, Setup, winner

BENCHMARKS = Path(__file__).parents[1]
sys.path.append(str(BENCHMARKS / "cost"))
SEEDS = 3
FEWER, FASTER, SLOWER = 1 / 3, 0.03, 0.01
"""The bar: a third fewer measurements for the same time, or 3% faster; and no workload over 1% slower."""


@dataclass(frozen=True)
class Recorded:
    screening: Screening
    structure: dict[str, float] | None
    timed: Timed | None


@dataclass(frozen=True)
class Space:
    """One workload's recorded candidates, by their keys, and how a run on it begins."""

    name: str
    setup: Setup
    settings: dict
    candidates: dict[str, Recorded]


class RecordedRun:
    def __init__(self, folder):
        self.run, self.family = (run := Run(folder)), run.setup.contract.name
        samples = samples_of([folder])
        timed = {each.name: each for each in timed_samples(samples)}
        self.timed = list(timed.values())
        self._candidates = {each.entry.candidate.key: self._recorded(each, timed.get(each.name)) for each in samples}

    @staticmethod
    def _recorded(sample: Sample, timed):
        entry = sample.entry
        screening = Screening(
            "passed" if entry.valid else "refused",
            [found for found in entry.findings if found.stage != "gpu"],
            entry_point=entry.entry_point,
            choices=entry.choices,
            family=entry.family,
            estimate_us=entry.estimate_us,
            bottleneck=timed.bottleneck if timed else entry.bottleneck,
        )
        return Recorded(screening, sample.program and structure_of(sample.program), timed)

    def space(self, chance):
        settings = {name: self.run.setting(name, []) for name in ("seed", "seeds")}
        return Space(self.run.setup.contract.name, self.run.setup, settings, self._candidates)


class KeptWorkload:
    """One workload of `benchmarks/cost`, estimated with the rates that were fitted without its family."""

    def __init__(self, family, rows):
        from accuracy import rates_without

        calibration = replace(calibration_for("sm_90a"), rates=rates_without(rows[0].family))
        self.family, self.name = family, rows[0].workload
        self._estimates = [estimate(each.program, each.shape, data=each.data, calibration=calibration) for each in rows]
        self.timed = list(timed_rows(rows, self._estimates))
        self._families = [family_of(each.program) for each in rows]

    def space(self, chance):
        """The search starts from a variant that is drawn at random."""
        source = f"# {self.name}\n"
        candidates = self._settings(source, range(len(self.timed)), chance.choice(self.timed))
        return self._space({"seed": {"source": source, "proposer": "seed"}}, candidates)

    def _space(self, settings, candidates):
        return Space(self.name, Setup(find_contract("matmul", local_gpu=False)), settings, candidates)

    def _settings(self, source, places, start):
        """The variants at these places, as settings of one source whose defaults are those of `start`."""
        settings, first = {at: dict(self.timed[at].program.parameters) for at in places}, dict(start.program.parameters)
        values = {name: [*dict.fromkeys([first[name], *(each[name] for each in settings.values())])] for name in first}
        choices, candidates = {name: own for name, own in values.items() if len(own) > 1}, {}
        for place, chosen in settings.items():
            timed, family = self.timed[place], self._families[place]
            positions = {name: at for name in choices if (at := choices[name].index(chosen[name]))}
            hints = [Finding("verify", hint.cause, hint.message, "hint") for hint in self._estimates[place].hints]
            screening = Screening("passed", hints, [], "seed", choices, family, bottleneck=timed.bottleneck)
            candidates[Candidate(source, parameters=positions).key] = Recorded(screening, timed.features, timed)
        return candidates


class KeptFunction(KeptWorkload):
    """A PyTorch function's generated schedules and their settings. It is a family of its own."""

    def __init__(self, rows):
        super().__init__(rows[0].workload, rows)

    def space(self, chance):
        """The search starts from the schedules' defaults, as `cake.optimize` does."""
        seeds, candidates = [], {}
        for own in grouped(self.timed, lambda each: each.source):
            seeds.append({"source": f"# {own[0].source}\n", "proposer": "generator"})
            candidates |= self._settings(seeds[-1]["source"], map(self.timed.index, own), own[0])
        return self._space({"seeds": seeds}, candidates)


def kept_recordings():
    from accuracy import FAMILIES, kept

    rows = [each for family in (*FAMILIES, "others") for each in kept(family)]
    for name in dict.fromkeys(each.workload for each in rows):
        own = [each for each in rows if each.workload == name]
        yield KeptWorkload(name.split("-")[0].split()[0] if own[0].family == "others" else own[0].family, own)
    tiles = RecordedRun(Path(__file__).with_name("first"))
    tiles.family = "gemm"
    yield tiles


class Replayer(Evaluator):
    """Answers from the recording."""

    def __init__(self, run, space):
        super().__init__(run, None)
        self._recorded = space.candidates

    def screen(self):
        for entry in (entry for entry in self.run.entries() if entry.status == "proposed"):
            recorded = self._recorded.get(entry.candidate.key)
            screening = recorded.screening if recorded else Screening("refused")
            if recorded and recorded.timed:
                screening = replace(screening, estimate_us=transfer.corrected(self.run.setup.harness, recorded.timed))
            self.run.screened(entry.id, screening)

    def measure(self, entries):
        for entry in entries:
            timed = self._recorded[entry.candidate.key].timed
            found = Measurement("measured", time_us=timed.time_us) if timed else Measurement("failed")
            self.run.measured("search", {entry.id: found})

    def warm_up(self):
        (ready := Future()).set_result(None)
        return ready

    def confirm(self):
        """A second look would give the same time."""

    def time_eager(self):
        """No baseline was recorded."""


class ReplayedSearch(Search):
    def __init__(self, seed, space):
        super().__init__(seed)
        self._recorded = space.candidates

    def structure(self, run, candidate):
        return self._recorded[candidate.key].structure if candidate.key in self._recorded else None


def search(space, harness, seed):
    """The final time, and the number of candidates that were measured."""
    with tempfile.TemporaryDirectory() as folder:
        run = Run.create(Path(folder), replace(space.setup, harness=harness), **space.settings)
        budget = loop.Budget(plateau=SEEDED_PLATEAU) if space.settings.get("seeds") else loop.Budget()
        loop.evolve(Replayer(run, space), ReplayedSearch(seed, space), budget, gpu=True)
        entries = run.entries()
        return winner(entries).time_us, sum(entry.measurement is not None for entry in entries)


def learn(timed):
    """All that is derived from these times and passes the gate."""
    gate = Gate(Harness(), [], timed)
    for proposal in [*transfer.derive(timed, gate.harness), *margins.derive(timed, gate.harness)]:
        if all(check.passed for check in gate.judge(proposal)):
            gate.harness = gate.harness.with_change(proposal.change)
    return gate.harness


def replay(recordings):
    """Whether the bar is met."""
    families, rows, results = sorted({each.family for each in recordings}), [], []
    for seed in range(SEEDS):
        chance = random.Random(seed)
        shuffled = chance.sample(families, len(families))
        for tested in (shuffled[::2], shuffled[1::2]):
            harness = learn([timed for each in recordings if each.family not in tested for timed in each.timed])
            print(
                f"seed {seed}, for {', '.join(tested)}: {', '.join(each.name for each in harness.changes) or 'nothing'}"
            )
            spaces = [each.space(chance) for each in recordings if each.family in tested]
            own = [(space.name, *search(space, Harness(), seed), *search(space, harness, seed)) for space in spaces]
            rows.append([seed, shorten(", ".join(tested), 40), *summary(own)[0]])
            results += own
    cells, met = summary(results)
    header = ["seed", "tested", "searches", "measured: before", "after", "fewer", "faster", "worst"]
    print(table(header, [*rows, ["all", "", *cells]], left=2))
    for name, before, _, after, _ in results:
        if after > (1 + SLOWER) * before:
            print(f"slower: {name}, {before:.1f} us before and {after:.1f} us after")
    print(f"The bar is {'met' if met else 'missed'}, on times that were replayed and not measured again.")
    return met


def summary(results):
    _, times, counts, new_times, new_counts = zip(*results, strict=True)
    ratios = [after / before for before, after in zip(times, new_times, strict=True)]
    fewer, faster, worst = 1 - sum(new_counts) / sum(counts), 1 / geometric_mean(ratios) - 1, max(ratios) - 1
    cells = [len(results), sum(counts), sum(new_counts), f"{fewer:.0%}", f"{faster:+.1%}", f"{worst:+.1%}"]
    return cells, (fewer >= FEWER or faster >= FASTER) and worst <= SLOWER


def main():
    from unseen import recorded

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("times", nargs="?", type=Path, metavar="TIMES")
    if not (times := parser.parse_args().times):
        replay(list(kept_recordings()))
    elif len(functions := grouped(recorded(times)[0], lambda each: each.workload)) < 2:
        parser.error(f"{times} has the times of fewer than two functions")
    else:
        replay([*map(KeptFunction, functions)])


if __name__ == "__main__":
    main()
