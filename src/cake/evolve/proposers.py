"""Where candidates come from. The built-in proposer needs no model: it searches parameters and applies tactics."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

from cake.evolve.records import Candidate
from cake.evolve.store import Entry, Run, population


class Proposer(Protocol):
    def propose(self, run: Run) -> Iterator[Candidate]:
        """Candidates for one generation, from what the run holds now. The loop takes as many as it has room for."""


class Search:
    """Learned tactics first; then, in turn, one-step changes, blends of two leaders, rewrites and random jumps."""

    def propose(self, run: Run) -> Iterator[Candidate]:
        entries, chance = run.entries(), random.Random(len(run))
        # A seed that the checks refuse may still have parameters that they accept.
        parents = population(entries) or [entry for entry in entries if entry.choices][:1]
        if not parents:
            return
        steps = _in_turn([self._steps(parent, chance) for parent in [parents[0], *parents]])
        rewrites = _in_turn([self._rewrites(run, parent, chance) for parent in parents[:2]])
        yield from self._learned(run, entries, parents[0])
        sources = [steps, self._blends(entries, parents[0], chance), steps, self._jumps(parents[0], chance), steps]
        yield from _in_turn([(each for each in source if run.find(each) is None) for source in [*sources, rewrites]])

    def _learned(self, run: Run, entries: list[Entry], best: Entry) -> Iterator[Candidate]:
        """Each tactic on the best candidate that meets its condition; then all that suit the very best, at once."""
        ranked = [best, *sorted((entry for entry in entries if entry.valid), key=lambda entry: entry.rank)]
        together: dict[str, int] = {}
        for tactic in run.setup.harness.tactics:
            for parent in ranked:
                if tactic.suits(parent.bottleneck) and (positions := tactic.positions(parent.choices)):
                    together |= positions if parent is best else {}
                    yield _moved(parent, positions, f"tactic {tactic.name}")
                    break
        if together:
            yield _moved(best, together, "tactics")

    def _steps(self, parent: Entry, chance: random.Random) -> Iterator[Candidate]:
        moves = [{name: at} for name, values in parent.choices.items() for at in range(len(values))]
        return (_moved(parent, move, "step") for move in chance.sample(moves, len(moves)))

    def _blends(self, entries: list[Entry], best: Entry, chance: random.Random) -> Iterator[Candidate]:
        kin = [entry for entry in entries if entry.valid and entry.choices == best.choices]
        for other in sorted(kin, key=lambda entry: entry.rank)[1:6]:
            yield _moved(best, other.candidate.parameters, f"blend with {other.id}")

    def _jumps(self, parent: Entry, chance: random.Random) -> Iterator[Candidate]:
        """Several parameters at once, since many settings are only legal together. A small space is covered whole."""
        sizes = {name: len(values) for name, values in parent.choices.items()}
        for _ in range(200 if len(sizes) > 3 else 0):
            yield _moved(parent, {name: chance.randrange(sizes[name]) for name in chance.sample([*sizes], 3)}, "jump")
        if math.prod(sizes.values()) <= 4096:
            every = list(itertools.product(*map(range, sizes.values())))
            for positions in chance.sample(every, len(every)):
                yield _moved(parent, dict(zip(sizes, positions, strict=True)), "jump")

    def _rewrites(self, run: Run, parent: Entry, chance: random.Random) -> Iterator[Candidate]:
        found = [
            replace(_moved(parent, {}, ""), source=source, proposer="tactic", note=f"{tactic.name} at line {line}")
            for tactic in run.setup.harness.tactics
            if run.setup.arm == "ir" and tactic.suits(parent.bottleneck)
            for line, source in tactic.rewrites(parent.candidate.source)
        ]
        return iter(chance.sample(found, len(found)))


def _moved(parent: Entry, positions: dict[str, int], how: str) -> Candidate:
    old = parent.candidate.parameters
    changes = ", ".join(
        f"{name}={parent.choices[name][at]}" for name, at in positions.items() if at != old.get(name, 0)
    )
    parameters = {name: at for name in parent.choices if (at := {**old, **positions}.get(name, 0))}
    return replace(
        parent.candidate, parameters=parameters, parent=parent.id, proposer="search", note=f"{how}: {changes}"
    )


def _in_turn(sources: list[Iterator[Candidate]]) -> Iterator[Candidate]:
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*sources)))
