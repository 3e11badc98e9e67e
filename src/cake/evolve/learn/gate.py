"""The gate that every change to the harness passes. What could not be checked does not count as a pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median
from typing import Any

import cake._public
from cake.evolve.evaluate.screening import screen
from cake.evolve.learn import deriving, margins, transfer
from cake.evolve.learn.deriving import Proposal
from cake.evolve.learn.evidence import Sample
from cake.evolve.learn.harness import Harness, instructions_in, module_of
from cake.evolve.learn.tactics import Tactic
from cake.evolve.learn.timings import Timed, timed_samples
from cake.ir.node import find
from cake.ir.program import Program
from cake.ir.serialize import from_json

EVIDENCE, CORPUS, HELD_OUT = "catches its evidence", "refuses nothing valid", "does not worsen what is held out"
ANALYSES = ("check", "simulate", "emit", "cost")


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


class Gate:
    def __init__(self, harness: Harness, samples: Sequence[Sample], kept: Sequence[Timed] = ()) -> None:
        """`kept` are times from files of measurements."""
        self.harness, self.samples, self.kept = harness, samples, kept

    @cached_property
    def corpus(self) -> dict[str, Program]:
        """The library, and every sound candidate of the runs and of the kept measurements."""
        from cake.dispatch import catalog

        programs = {name: schedule.trace() for name, schedule in catalog.schedules().items()}
        programs |= {each.name: each.program for each in {id(each.program): each for each in self.kept}.values()}
        return programs | {sample.name: sample.program for sample in self.samples if sample.sound and sample.program}

    @cached_property
    def timed(self) -> list[Timed]:
        return [*timed_samples(self.samples), *self.kept]

    def judge(self, proposal: Proposal) -> list[Check]:
        checks: list[Check] = []
        try:
            proposal.change.validate()
            checks += getattr(self, f"_{proposal.change.kind}")(proposal, self.harness.with_change(proposal.change))
        except Exception as problem:
            checks.append(Check("runs", False, f"{type(problem).__name__}: {problem}"))
        return checks

    def _evidence(self, proposal: Proposal) -> list[Sample]:
        return [sample for sample in self.samples if sample.name in proposal.evidence]

    def _rule(self, proposal: Proposal, changed: Harness) -> Iterator[Check]:
        alone = Harness().with_change(proposal.change)

        def refuses(program: Program | None) -> bool:
            return program is not None and any(found.severity == "error" for found in alone.check(program))

        evidence = self._evidence(proposal)
        caught = [sample for sample in evidence if refuses(sample.program)]
        yield Check(
            EVIDENCE, 0 < len(caught) == len(proposal.evidence), f"refuses {len(caught)} of {len(proposal.evidence)}"
        )
        wronged = [name for name, program in self.corpus.items() if refuses(program)]
        yield Check(CORPUS, not wronged, f"refuses {len(wronged)} of {len(self.corpus)}" + _such_as(wronged))
        # A candidate that spills may still be the fastest, and then the rule would have lost it.
        measured = sorted((each for each in self.samples if each.entry.time_us), key=lambda each: each.entry.rank)
        winners = {each.run: each for each in reversed(measured)}.values()
        lost = [each.name for each in winners if refuses(each.program)]
        yield Check(
            HELD_OUT, not lost, f"changes no estimate, and refuses {len(lost)} of {len(winners)} measured winners"
        )

    def _primitive(self, proposal: Proposal, changed: Harness) -> Iterator[Check]:
        name = proposal.change.name
        module = module_of(name, proposal.change.body)
        classes = instructions_in(module)
        lacking = [method for cls in classes for method in ANALYSES if method not in vars(cls)]
        whole = len(classes) == 1 and not lacking and callable(getattr(module, name, None))
        yield Check(
            "arrives with its analyses", whole, f"a function `{name}`, and one instruction with {', '.join(ANALYSES)}"
        )
        yield Check(
            CORPUS, name not in cake._public.__all__, f"`cake.{name}` must be a new name, so no valid schedule changes"
        )
        if not whole:
            return
        passing, faults = 0, []
        for sample in self._evidence(proposal):
            result = screen(replace(sample.run.setup, harness=changed), sample.entry.candidate)
            used = result.programs and any(find(from_json(result.programs[0]), classes[0]))
            passing += bool(used and result.status == "passed")
            faults += [found.message for found in result.findings if found.severity == "error"][:1]
        detail = f"{passing} of {len(proposal.evidence)} now verify, match the oracle in the simulator, and compile"
        yield Check(
            EVIDENCE, passing > 0 and not any(f"'{name}'" in each for each in faults), detail + _such_as(faults)
        )
        yield Check(HELD_OUT, True, "no held-out program uses it, so no estimate changes")

    def _calibration(self, proposal: Proposal, changed: Harness) -> Iterator[Check]:
        yield Check(CORPUS, True, "it only ranks, by positive factors")
        if margin := proposal.change.body.get("margin"):
            yield from self._margin(proposal, changed, margin)
        touched = [
            each for each in self.timed if transfer.corrected(changed, each) != transfer.corrected(self.harness, each)
        ]
        for name, fitted in (
            ((EVIDENCE, True), (HELD_OUT, False)) if proposal.change.body["terms"] or not margin else ()
        ):
            part = [each for each in touched if (each.name in proposal.evidence) == fitted]
            if not part:
                yield Check(name, False, "it changes no such measured candidate's estimate")
                continue
            before, after = (transfer.mean_error(harness, part) for harness in (self.harness, changed))
            detail = f"mean error {before:.1%} before and {after:.1%} after, on {len(part)} of {_subjects(part)}"
            yield Check(name, after <= before, detail)

    def _margin(self, proposal: Proposal, changed: Harness, margin: dict[str, Any]) -> Iterator[Check]:
        timed = [each for each in self.timed if each.program.target == margin["target"]]
        among, ratio = margin["among"], margin["ratio"]
        for name, fitted in ((EVIDENCE, True), (HELD_OUT, False)):
            part = [each for each in margins.contests(timed, among) if (each[0].name in proposal.evidence) == fitted]
            found = sum(margins.keeps_a_winner(contest, among, ratio, changed) for contest in part)
            yield Check(name, 0 < found == len(part), f"the fastest is measured in {found} of {len(part)} workloads")

    def _tactic(self, proposal: Proposal, changed: Harness) -> Iterator[Check]:
        tactic = Tactic(name=proposal.change.name, **proposal.change.body)
        yield Check(CORPUS, True, "it only proposes candidates, which are checked like any other")
        claimed = max(deriving.SMALLEST_GAIN, 0.95 * (tactic.gain or 0))
        for name, fitted, least in ((EVIDENCE, True, claimed), (HELD_OUT, False, 1.0)):
            gains, unit = self._gains(tactic, set(proposal.evidence), fitted)
            detail = (
                f"a median gain of {median(gains):.2f}x in {len(gains)} {unit}{'s' * (len(gains) > 1)}"
                if gains
                else "no measured pair shows it"
            )
            yield Check(name, bool(gains) and median(gains) >= least, detail)

    def _gains(self, tactic: Tactic, evidence: set[str], fitted: bool) -> tuple[list[float], str]:
        if tactic.moves:
            pairs = transfer.trials_of(tactic, transfer.steps(self.timed))
            chosen = [pair for pair in pairs if (transfer.pair_name(pair) in evidence) == fitted]
            return transfer.gains_by_subject(chosen), "kernel"
        trials = deriving.trials_of(tactic, self.samples)
        return [gain for old, new, gain in trials if (f"{old.name}>{new.entry.id}" in evidence) == fitted], "pair"


def _subjects(timed: Sequence[Timed]) -> str:
    return ", ".join(dict.fromkeys(each.subject for each in timed))


def _such_as(examples: Sequence[str]) -> str:
    return f"; for one, {examples[0]}" if examples else ""
