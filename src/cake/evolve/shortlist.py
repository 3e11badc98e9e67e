"""Which of a generation's candidates go to the GPU."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from cake.evolve.records import GUESSED
from cake.evolve.store import Entry

COULD_WIN = 1.5


def shortlist(entries: Sequence[Entry], count: int, margins: Mapping[str, float]) -> list[Entry]:
    """The seed, the model's favourites, and two that it may misjudge: a new family and the leader's last child.

    The `margins` are learned, and `learn/margins.py` says what each leaves out.
    """
    waiting = sorted((entry for entry in entries if entry.status == "passed"), key=lambda entry: entry.rank)
    measured = sorted((entry for entry in entries if entry.time_us), key=lambda entry: entry.rank)
    waiting = [entry for entry in waiting if not entry.slow] or waiting[: 0 if measured else 1]
    waiting = [entry for entry in waiting if not _is_futile(entry, measured, margins)]
    if among_settings := margins.get("settings"):
        waiting = [entry for entry in waiting if not _is_outclassed(entry, [*measured, *waiting], among_settings)]
    tried = {entry.family for entry in measured}
    seed = [entry for entry in entries if entry.candidate.proposer == "seed" and entry.status == "passed"]
    # The model is less sure between structures than within one, so each that could win is timed.
    if any(entry.candidate.proposer == "generator" for entry in entries):
        least = min((each.estimate_us for each in [*waiting, *measured] if each.estimate_us), default=math.inf)
        waiting = [
            each
            for each in waiting
            if (each.estimate_us or 0) < margins.get("sources", COULD_WIN) * least or each.candidate.proposer == "model"
        ]
        seed += [each for each in waiting if each.candidate.proposer == "generator"]
    favourites = waiting[: max(1, count - 2)]
    rest = [entry for entry in waiting if entry not in favourites and entry not in seed]
    novel = [entry for entry in rest if entry.family not in tried | {each.family for each in favourites}]
    children = [entry for entry in reversed(rest) if measured and entry.candidate.parent == measured[0].id]
    others = {entry.id: entry for entry in [*favourites, *novel[:1], *children[:1], *rest] if entry not in seed}
    return [*seed, *list(others.values())[:count]]


def _is_outclassed(entry: Entry, ranked: Sequence[Entry], margin: float) -> bool:
    """By another setting of its source. Once the model's favourite is measured, the fastest's estimate is the bar."""
    kin = [each for each in ranked if each.estimate_us and each.candidate.source == entry.candidate.source]
    if entry not in kin or _is_guessed(entry):
        return False
    favourite = min(kin, key=lambda each: each.estimate_us or 0)
    return (entry.estimate_us or 0) > margin * ((kin[0] if favourite.time_us else favourite).estimate_us or 0)


def _is_futile(entry: Entry, measured: Sequence[Entry], margins: Mapping[str, float]) -> bool:
    """A setting of a generated schedule: one that ties with its defaults, or cannot be expected to catch up."""
    kin = [each for each in measured if each.estimate_us and each.candidate.source == entry.candidate.source]
    default = next((each for each in kin if each.candidate.proposer == "generator"), None)
    if not (default and entry.estimate_us) or entry.candidate.proposer == "model" or _is_guessed(entry):
        return False
    change = entry.estimate_us / (default.estimate_us or 0)
    hoped_us = (kin[0].time_us or 0) * min(1, entry.estimate_us / (kin[0].estimate_us or 0))
    is_tie = max(change, 1 / change) < margins.get("ties", 1)
    return is_tie or hoped_us > margins.get("times", math.inf) * (measured[0].time_us or 0)


def _is_guessed(entry: Entry) -> bool:
    return any(found.code == GUESSED for found in entry.findings)
