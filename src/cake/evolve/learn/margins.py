"""Margins: which candidates are not worth a measurement. Each must leave a winner in every workload that it has seen.

Among `settings` or `sources`, it drops those that are estimated far behind. The other two drop settings of a generated
schedule: all but the promising ones if its `times` trail the best, and `ties`, which are estimated as its defaults are.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from cake.evolve.learn.deriving import Proposal, slug
from cake.evolve.learn.harness import MARGINS, Change, Harness
from cake.evolve.learn.timings import Timed, grouped
from cake.evolve.learn.transfer import corrected, mean_error, seen_part

FEWEST_WORKLOADS = 4
AS_GOOD = 1.01
"""A time within this of the best loses nothing."""
SAFETY, TIMING_SAFETY = 1.05, 1.02
"""A margin is this much wider than any that was needed: on estimates, and on times."""
WIDEST_TIE = 1.0025
Contest = Sequence[Timed]
_FOUND = {
    "settings": "the fastest of the settings was estimated within {:.2f}x of the least",
    "sources": "the fastest of the sources was estimated within {:.2f}x of the least",
    "times": "the fastest was a setting of a schedule whose defaults came within {:.2f}x of the best defaults",
    "ties": "no setting that was estimated within {:.4f}x of its defaults was needed",
}


def contests(timed: Iterable[Timed], among: str) -> list[list[Timed]]:
    """Groups whose members compete for a measurement."""
    if among == "settings":
        return [group for group in grouped(timed, lambda each: (each.workload, each.source)) if len(group) > 2]
    workloads = grouped(timed, lambda each: each.workload)
    if among == "sources":
        return [group for group in workloads if len({each.source for each in group}) > 2]
    return [group for group in workloads if 0 < sum(each.is_generated_default for each in group) < len(group)]


def needed(contest: Contest, among: str, harness: Harness) -> float:
    """The ratio at which the last of the winners is only just measured."""
    best = min(each.time_us for each in contest)
    winners = [each for each in contest if each.time_us <= AS_GOOD * best]
    if among in ("settings", "sources"):
        return min(corrected(harness, each) for each in winners) / min(corrected(harness, each) for each in contest)
    defaults = {each.source: each for each in contest if each.is_generated_default}
    if any(defaults.get(each.source, each) is each for each in winners):
        return math.inf if among == "ties" else 1.0
    expected = {each: corrected(harness, each) / corrected(harness, defaults[each.source]) for each in winners}
    if among == "ties":
        return max(max(change, 1 / change) for change in expected.values())
    hoped_us = min(defaults[each.source].time_us * min(1, change) for each, change in expected.items())
    return max(1.0, hoped_us / min(each.time_us for each in defaults.values()))


def keeps_a_winner(contest: Contest, among: str, ratio: float, harness: Harness) -> bool:
    limit = needed(contest, among, harness)
    return ratio <= limit if among == "ties" else limit <= ratio


def derive(timed: Sequence[Timed], harness: Harness) -> Iterator[Proposal]:
    """From two thirds of the subjects. The gate has the others."""
    for same_target in grouped(timed, lambda each: each.program.target):
        for among in MARGINS:
            seen = contests(seen_part([each for contest in contests(same_target, among) for each in contest]), among)
            if len(seen) >= FEWEST_WORKLOADS and len({contest[0].subject for contest in seen}) > 1:
                yield from _margin(seen, among, harness)


def _margin(seen: Sequence[Contest], among: str, harness: Harness) -> Iterator[Proposal]:
    limits, members = [needed(each, among, harness) for each in seen], [each for own in seen for each in own]
    if among == "ties":
        limit = ratio = round(min(WIDEST_TIE, math.sqrt(min(limits))), 4)
    elif among == "times":
        ratio = round(TIMING_SAFETY * (limit := max(limits)), 2)
    else:  # A few lucky workloads must not make it tighter than the errors of the two estimates that it compares.
        ratio = round(max(SAFETY * (limit := max(limits)), 1 + 2 * mean_error(harness, members)), 2)
    if ratio > 1:
        target = members[0].program.target
        body = {"terms": [], "margin": {"target": target, "among": among, "ratio": ratio}}
        reason = f"In {len(seen)} workloads, {_FOUND[among].format(limit)}."
        change = Change("calibration", slug(f"margin {among} {target}"), body, reason)
        yield Proposal(change, [each.name for each in members])
