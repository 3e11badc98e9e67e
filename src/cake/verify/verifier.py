"""The static rules, the proof about each cluster and the proof about global memory, put together."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from cake.ir.effects import Assumes, Distinct, Precondition
from cake.ir.program import Program, instructions
from cake.verify.hints import needless_waits, unused_resources
from cake.verify.proof.cluster.prover import Prover
from cake.verify.proof.cluster.strangers import alone_if_strangers
from cake.verify.proof.grid.prover import prove_global_memory
from cake.verify.proof.shapes import Sizes
from cake.verify.report import Report, Verdict
from cake.verify.static import examine

_WORST_FIRST: tuple[Verdict, ...] = ("error", "incomplete", "bounded", "proved")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A proof keeps nearly all that it makes, so collecting only walks the caller's heap again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_collector_paused()
def check(program: Program, shapes: Sequence[Mapping[str, int | float]] = ()) -> Report:
    """Whether a program is safe to launch, for every shape that meets its requirements and every interleaving.

    Each of `shapes` is laid over the program's example and run with real numbers, whatever the proofs show.
    """
    found, subjects = examine(program)
    if any(each.severity == "error" for each in found):
        return Report("error", tuple(found))
    given = [
        {name: size for name, size in {**dict(program.example), **shape}.items() if isinstance(size, int)}
        for shape in shapes
    ]
    sizes = Sizes(program, subjects[0].target.sm_count)
    findings = [Prover(alone_if_strangers(subject), sizes).run(given) for subject in subjects]
    if all(finding.verdict != "error" for finding in findings):
        findings.append(prove_global_memory(subjects, sizes, given))
    for subject, finding in zip(subjects, findings, strict=False):
        found += [*finding.hints, *needless_waits(subject.kernel.body), *unused_resources(subject)]
    assumed = [
        effect.text
        for kernel in program.kernels
        for instruction in instructions(kernel.body)
        for effect in instruction.effects
        if isinstance(effect, Precondition | Distinct | Assumes)
    ]
    assumed += [text for finding in findings for text in finding.preconditions]
    tried = {tuple(shape.items()): shape for finding in findings for shape in finding.shapes}
    # A given shape counts as run if both its clusters and its global memory were.
    unfinished = [shape for shape in given if not all(shape in finding.shapes for finding in findings)]
    return Report(
        min((finding.verdict for finding in findings), key=_WORST_FIRST.index),
        tuple(dict.fromkeys([*(each for finding in findings for each in finding.diagnostics), *found])),
        tuple(dict.fromkeys([*(requirement.text for requirement in program.requirements), *assumed])),
        tuple(shape for shape in tried.values() if shape not in unfinished),
        tuple(dict.fromkeys(what for finding in findings for what in finding.not_analyzed)),
        sum(finding.states for finding in findings),
    )
