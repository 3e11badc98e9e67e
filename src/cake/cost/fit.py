"""Fitting a card's rates to measured times, and scoring a model against others."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache

import numpy as np

from cake.cost.calibration import SHIPPED, Calibration, Rates
from cake.cost.launch import Launch
from cake.cost.measurements import Measurement
from cake.cost.model import launches, symbols_for, total_us
from cake.runtime.forking import map_forked

PRIOR, STEP, FORGIVEN = 0.08, 0.06, 0.05
"""The pull towards the first guess; a derivative's step; the error beyond which a time counts as an outlier."""
DEFINING = ("issue", "fma")
"""These say what a cycle is, so they are not fitted."""
FIT_EVENTS, MOVES = 1500, 3
"""The events timed of each launch; and the moves made on one set of slopes, which cost far more than a move."""
MISFITS = SHIPPED / "sm_90a.misfits.json"
"""By microbenchmark: the shipped rates' prediction, over the time on their own card."""


def prepare(measurement: Measurement) -> list[Launch]:
    program = measurement.program
    return launches(program, symbols_for(program, measurement.shape, measurement.sm_count), measurement.data)


def fit(measurements: Sequence[Measurement], rounds: int, guess: Rates, prior: float) -> Rates:
    """Robust least squares on the logarithms of rates and times, in which each family weighs the same. A rate that no
    time depends on keeps its guess."""
    prepared = [prepare(each) for each in measurements]
    for launch in (launch for each in prepared for launch in each):
        launch.budget = min(launch.budget, FIT_EVENTS)
    measured, first = np.log([each.time_us for each in measurements]), np.log(astuple(guess))
    sizes = Counter(each.family for each in measurements)
    weights = np.array([len(measurements) / len(sizes) / sizes[each.family] for each in measurements])

    @cache
    def errors_at(point: tuple[float, ...]) -> np.ndarray:
        rates = Rates(*np.exp(point).tolist())
        return np.log([total_us(each, rates) for each in prepared]) - measured

    def errors(point: np.ndarray) -> np.ndarray:
        return errors_at(tuple(point))

    def loss(point: np.ndarray) -> float:
        misfit = 2 * FORGIVEN * weights @ np.hypot(errors(point), FORGIVEN)
        return float(misfit + prior**2 * ((point - first) ** 2).sum())

    point, unit = first, np.eye(len(first))
    free = [name not in DEFINING for name in vars(guess)]
    for turn in range(rounds):
        # Times are maxima of straight lines, so the slopes are taken to either side in turn.
        step, here = STEP * (-1) ** turn, errors(point)
        slopes = (np.array(map_forked(errors, list(point + step * unit * free))) - here).T / step
        for _ in range(MOVES):
            weighted = slopes.T * weights * FORGIVEN / np.hypot(errors(point), FORGIVEN)
            pull = weighted @ errors(point) + prior**2 * (point - first)
            moves = [np.linalg.solve(weighted @ slopes + (prior**2 + damping) * unit, pull) for damping in (0, 0.1, 1)]
            point = min([point, *(point - np.clip(move, -0.5, 0.5) for move in moves)], key=loss)
    return Rates(*(float(f"{rate:.4g}") for rate in np.exp(point)))


def calibration_from(
    measurements: Sequence[Measurement], rounds: int, guess: Rates, prior: float = PRIOR
) -> Calibration:
    some, families = measurements[0], ", ".join(dict.fromkeys(each.family for each in measurements))
    source, rates = f"fitted to {len(measurements)} times ({families})", fit(measurements, rounds, guess, prior)
    return Calibration(some.program.target, some.card, some.driver, some.date, source, some.sm_count, rates)


def misfits(measurements: Sequence[Measurement], rates: Rates) -> dict[str, float]:
    return {each.workload: round(total_us(prepare(each), rates) / each.time_us, 3) for each in measurements}


def calibrate(microbenchmarks: Sequence[Measurement], rounds: int) -> Calibration:
    """Move the shipped rates by as much as this card differs from theirs.

    Whole kernels shaped those rates. Fitting their misfit on microbenchmarks away would predict kernels worse.
    """
    known = json.loads(MISFITS.read_text())
    aims = [replace(each, time_us=each.time_us * known.get(each.workload, 1)) for each in microbenchmarks]
    return calibration_from(aims, rounds, Calibration.load(SHIPPED / "sm_90a.json").rates)


@dataclass(frozen=True)
class Score:
    count: int
    median_error: float
    worst_tenth: float
    """The error that nine in ten stay below."""
    spearman: dict[str, float]
    """By workload, among its variants."""
    regret: dict[str, float]
    """By workload: how much slower than the best variant the best of the predicted best tenth is."""


def _ranks(values: np.ndarray) -> np.ndarray:
    return (values[:, None] > values).sum(axis=1) + (values[:, None] == values).sum(axis=1) / 2


def spearman(one: np.ndarray, other: np.ndarray) -> float:
    """A model that gives every variant the same time scores 0."""
    return float(np.corrcoef(_ranks(one), _ranks(other))[0, 1]) if np.ptp(one) and np.ptp(other) else 0.0


def score(measurements: Sequence[Measurement], predict: Callable[[Measurement], float]) -> Score:
    workloads = defaultdict(list)
    for each in measurements:
        workloads[each.workload].append((predict(each), each.time_us))
    pairs = {name: np.array(rows).T for name, rows in workloads.items()}
    errors = np.concatenate([abs(predicted / measured - 1) for predicted, measured in pairs.values()])
    ranked = {name: pair for name, pair in pairs.items() if pair.shape[1] > 2}
    return Score(
        len(errors),
        float(np.median(errors)),
        float(np.quantile(errors, 0.9)),
        {name: spearman(*pair) for name, pair in ranked.items()},
        {
            name: float(
                measured[np.argsort(predicted, kind="stable")[: -(-len(measured) // 10)]].min() / measured.min() - 1
            )
            for name, (predicted, measured) in ranked.items()
        },
    )
