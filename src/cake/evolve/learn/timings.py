"""Measured times beside the model's, from runs and from kept measurements: what calibrations and tactics learn from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from cake.cost import Estimate, estimate, measurements
from cake.evolve.estimates import estimate_on
from cake.evolve.learn.evidence import Sample
from cake.evolve.learn.features import Features, features_of
from cake.ir.program import Program


@dataclass(frozen=True, eq=False)
class Timed:
    name: str
    subject: str
    """The kernel or contract. What is to carry to other workloads is judged on subjects that it never saw."""
    workload: str
    """Those of one workload do the same job on the same shape, so their times compete."""
    source: str
    """Those of one source differ only in their parameters."""
    program: Program
    time_us: float
    card: str
    model_us: float
    """Today's estimate, before any learned calibration."""
    bottleneck: str
    features: Features
    key: str = ""
    """Equal for one candidate in two runs."""
    is_generated_default: bool = False
    """Whether it is a schedule of `cake.optimize`, with the parameters that the generator chose."""


def timed_samples(samples: Iterable[Sample]) -> Iterator[Timed]:
    """Those that were measured, and that the cost model could have got right."""
    for sample in samples:
        entry, contract = sample.entry, sample.run.setup.contract
        if sample.sound and entry.latest and entry.time_us and entry.estimate_us and (program := sample.program):
            found = estimate_on([contract.workload], program, hints=False)
            if found.time_us and not found.guesses:
                names = sample.name, contract.name, str(sample.run.folder.resolve()), entry.candidate.source
                model = found.time_us, found.bottleneck, features_of(program, found)
                key, is_default = entry.candidate.key, entry.candidate.proposer == "generator"
                yield Timed(*names, program, entry.time_us, entry.latest.card, *model, key, is_default)


def timed_measurements(path: Path) -> Iterator[Timed]:
    """Times compete only within a file, as they do within a run."""
    rows = measurements.load(path)
    estimates = [estimate(each.program, each.shape, data=each.data, hints=False) for each in rows]
    for timed, found in zip(timed_rows(rows, estimates), estimates, strict=True):
        if found.time_us and not found.guesses:
            yield replace(timed, workload=f"{timed.workload} in {path}")


def timed_rows(rows: Iterable[measurements.Measurement], estimates: Iterable[Estimate]) -> Iterator[Timed]:
    """A generated variant begins with its schedule's name, and each schedule's defaults come first."""
    met = set()
    for each, found in zip(rows, estimates, strict=True):
        is_generated = each.family == "generated"
        source = each.variant.partition(" ")[0] if is_generated else each.program.name
        names = f"{each.workload} {each.variant}".strip(), each.program.name, each.workload, source
        model = found.time_us or 0.0, found.bottleneck, features_of(each.program, found)
        is_default = is_generated and (each.workload, source) not in met
        met.add((each.workload, source))
        yield Timed(*names, each.program, each.time_us, each.card, *model, is_generated_default=is_default)


def grouped(timed: Iterable[Timed], key: Callable[[Timed], object]) -> list[list[Timed]]:
    groups = defaultdict(list)
    for each in timed:
        groups[key(each)].append(each)
    return list(groups.values())
