"""Calibrations and tactics that name no program or parameter, and so carry to other workloads.

Each is proposed only where several subjects agree on it. A regression on all features at once fits the kernels that it
sees, and predicts others worse than no calibration does.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import mean, median
from typing import Any

from cake.evolve.learn import features
from cake.evolve.learn.deriving import SMALLEST_GAIN, Proposal, slug
from cake.evolve.learn.harness import Change, Harness
from cake.evolve.learn.tactics import Tactic
from cake.evolve.learn.timings import Timed, grouped

FEWEST_SUBJECTS, MOST_TERMS = 3, 8
TELLING_SHARE = 0.3
"""A kernel with less of a share says little about a factor for it."""
AGREEING = 0.8
"""The share of subjects that must err in one direction."""
Pair = tuple[Timed, Timed]


def derive(timed: Sequence[Timed], harness: Harness) -> Iterator[Proposal]:
    """From two thirds of the subjects that show each. The gate has the others."""
    for same_target in grouped(timed, lambda each: each.program.target):
        yield from _corrections(seen_part(same_target), harness)
    yield from _tactics(timed)


def seen_part(timed: Sequence[Timed]) -> list[Timed]:
    """All but every third subject."""
    held_out = sorted({each.subject for each in timed})[2::3]
    return [each for each in timed if each.subject not in held_out]


def corrected(harness: Harness, each: Timed) -> float:
    return harness.calibrated(each.model_us, each.program, each.bottleneck, each.features)


def mean_error(harness: Harness, timed: Sequence[Timed]) -> float:
    """Each subject counts once, however many times it has."""
    subjects = grouped(timed, lambda each: each.subject)
    return mean(mean(abs(corrected(harness, each) / each.time_us - 1) for each in own) for own in subjects)


def _terms(timed: Sequence[Timed]) -> Iterator[dict[str, Any]]:
    """Without their factors. A share scales a factor: a threshold on it would reorder the candidates on either side."""
    bottlenecks = [{"bottleneck": name} for name in sorted({each.bottleneck for each in timed})]
    flags = [{name: [1, None]} for name in features.FLAGS]
    yield from ({"when": when} for when in (*bottlenecks, *flags))
    yield from ({"when": when, "per": share} for when in ({}, *flags) for share in (*features.SHARES, "idle", "brief"))


def _corrections(timed: Sequence[Timed], harness: Harness) -> Iterator[Proposal]:
    """The condition under which a factor mends most, and then the next, on what is left."""
    for _ in range(MOST_TERMS):
        offered = [found for term in _terms(timed) if (found := _correction(timed, term, harness))]
        known = {change.name for change in harness.changes}
        gains = [
            (mean_error(harness, timed) - mean_error(harness.with_change(each.change), timed), at)
            for at, each in enumerate(offered)
            if each.change.name not in known
        ]
        if not gains or max(gains)[0] <= 0:
            return
        yield (best := offered[max(gains, key=lambda pair: pair[0])[1]])
        harness = harness.with_change(best.change)


def _correction(timed: Sequence[Timed], term: dict[str, Any], harness: Harness) -> Proposal | None:
    when, per = term["when"], term.get("per")
    members = [each for each in timed if features.meets(when, {**each.features, "bottleneck": each.bottleneck})]
    powers = {each: each.features[per] if per else 1.0 for each in members}
    subjects = grouped((each for each in members if powers[each] >= TELLING_SHARE), lambda each: each.subject)
    if len(subjects) < FEWEST_SUBJECTS:
        return None
    ratios = [
        median((each.time_us / corrected(harness, each)) ** (1 / powers[each]) for each in own) for own in subjects
    ]
    factor, target = median(ratios), members[0].program.target
    agreeing = sum((ratio > 1) == (factor > 1) for ratio in ratios)
    if max(factor, 1 / factor) < SMALLEST_GAIN or agreeing < AGREEING * len(ratios):
        return None
    where = " and ".join(filter(None, [features.describe(when), per and f"`{per}` is high"]))
    way = "slower" if factor > 1 else "faster"
    reason = f"Where {where}, {agreeing} of {len(ratios)} kernels were {way} on {members[0].card} than estimated."
    body = {"terms": [{**term, "when": {"target": target, **when}, "factor": round(factor, 3), "general": True}]}
    name = slug(" ".join(filter(None, [when.get("bottleneck") or next(iter(when), ""), per, target])))
    return Proposal(Change("calibration", name, body, reason), [each.name for each in members])


def pair_name(pair: Pair) -> str:
    return f"{pair[0].name}>{pair[1].name}"


def steps(timed: Iterable[Timed]) -> list[Pair]:
    """Measured pairs of one source that differ in one parameter."""
    return [
        (before, after)
        for group in grouped(timed, lambda each: (each.workload, each.source))
        for before, after in itertools.permutations(group, 2)
        if len(set(before.program.parameters) - set(after.program.parameters)) == 1
    ]


def trials_of(tactic: Tactic, pairs: Iterable[Pair]) -> list[Pair]:
    return [
        (before, after)
        for before, after in pairs
        if tactic.suits(before.bottleneck, before.features) and tactic.is_made_by(before.features, after.features)
    ]


def gains_by_subject(pairs: Iterable[Pair]) -> list[float]:
    gains = defaultdict(list)
    for before, after in pairs:
        gains[before.subject].append(before.time_us / after.time_us)
    return [median(own) for own in gains.values()]


def _tactics(timed: Sequence[Timed]) -> Iterator[Proposal]:
    """A feature and a direction, with the bottlenecks at which moving it gained in every subject."""
    every, covered = steps(timed), list[set[str]]()
    for feature, direction in itertools.product(features.STRUCTURE, (1, -1)):
        moving = trials_of(Tactic(name="", advice="", moves={feature: direction}), every)
        seen = {each.subject for each in seen_part([before for before, _ in moving])}
        by_bottleneck = defaultdict(list)
        for pair in (pair for pair in moving if pair[0].subject in seen):
            by_bottleneck[pair[0].bottleneck].append(pair)
        gains = {name: gains_by_subject(pairs) for name, pairs in sorted(by_bottleneck.items())}
        bottlenecks = [name for name, own in gains.items() if len(own) > 1 and min(own) >= SMALLEST_GAIN]
        used = [pair for name in bottlenecks for pair in by_bottleneck[name]]
        # Features that always move together need only one tactic.
        if used and not any({*map(pair_name, used)} <= earlier for earlier in covered):
            covered.append({*map(pair_name, used)})
            yield _tactic(feature, direction, bottlenecks, used)


def _tactic(feature: str, direction: int, bottlenecks: list[str], used: Sequence[Pair]) -> Proposal:
    gained = [before.features[feature] for before, after in used if before.time_us >= SMALLEST_GAIN * after.time_us]
    when = {feature: [None, math.ceil(max(gained))] if direction > 0 else [math.floor(min(gained)), None]}
    word = "more" if direction > 0 else "fewer"
    body: dict[str, Any] = {"advice": f"Use {word} {features.STRUCTURE[feature]}.", "bottlenecks": bottlenecks}
    body |= {"when": when, "moves": {feature: direction}}
    used = trials_of(Tactic(name="", **body), used)
    body["gain"] = round(median(gains := gains_by_subject(used)), 3)
    reason = f"A median gain of {body['gain']:.2f}x in {len(used)} pairs of {len(gains)} kernels on {used[0][0].card}."
    return Proposal(Change("tactic", f"{word}_{feature}", body, reason), [*map(pair_name, used)])
