"""From schedules that are fast at one shape to a dispatch table for a domain of shapes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, product
from statistics import geometric_mean
from typing import Any

from cake.dispatch.op import routes_of
from cake.dispatch.table import Box, Family, Route, Shape, Table, contains
from cake.dispatch.workload import Workload
from cake.evolve.generalize.fit import fit
from cake.evolve.generalize.shapes import boundary_shapes, draw_shapes
from cake.evolve.generalize.trials import Trials
from cake.runtime.forking import map_forked
from cake.runtime.schedule import Schedule
from cake.verify import Report, check
from cake.verify.render import open_questions

HELD_BACK = 1e6
"""The factor on the times of a route whose proof is incomplete, while a table is fitted."""


@dataclass(frozen=True)
class Outcome:
    table: Table
    faults: list[str]
    """Shapes at which the table's route breaks the contract. A table with faults must not be used."""
    report: dict[str, Any]


def family_of(
    workload: Workload, seeds: Sequence[Schedule], domain: Box, multiples: Mapping[str, int], most: int
) -> Family:
    """Routes from the seeds' `tune(...)` choices, `most` of each. The first seed, as it is, is the fallback."""
    names = set(workload.dimensions)
    for dim in {part for quantity in (*domain, *multiples) for part in quantity.split("*")} - names:
        raise ValueError(f"the workload `{workload.name}` has no dimension {dim}; it has {', '.join(sorted(names))}")
    schedules = {seed.name: seed for seed in seeds}
    if len(schedules) < len(seeds):
        raise ValueError("two seeds have the same name: give each its own with `name=`")
    routes = [route for seed in seeds for route in routes_of(seed, most)]
    fixed = {dim: (int(size), int(size)) for dim, size in workload.shape.items() if dim in names}
    return Family(workload.name, schedules, routes, routes[0], {**fixed, **domain}, list(domain), multiples)


def generalize(
    family: Family,
    workload: Workload,
    listed: Sequence[Shape] = (),
    *,
    gpu: bool,
    drawn: int,
    unseen: int,
    seed: int = 0,
    repeats: int = 3,
    verify: bool = True,
    allow_incomplete: bool = False,
    tell: Callable[[str], None] = lambda line: None,
) -> Outcome:
    """Tune on the listed shapes and on `drawn` more; then check and score, also on `unseen` shapes like the listed."""
    trials = Trials(family, workload, gpu, repeats)
    near = draw_shapes(family, drawn // 2 if listed else 0, f"near {seed}", around=listed, unlike=listed)
    far = draw_shapes(family, drawn - len(near), f"far {seed}", unlike=[*listed, *near])
    tuning = [*(shape for shape in listed if contains(family.domain, shape)), *near, *far]
    if not tuning:
        raise ValueError("there is no shape to tune on: widen the domain, or list some shapes inside it")
    held_out = draw_shapes(family, unseen, f"unseen {seed}", around=listed, unlike=tuning)

    routes = list(dict.fromkeys([family.fallback, *family.routes]))
    tell(f"compiling {len(routes)} routes for {len(tuning)} shapes")
    shapes = [*listed, *tuning, *held_out]
    trials.compile((route, shape) for route in routes for shape in (*shapes, *trials.small_shapes))
    for shape in shapes:
        if not trials.runs(family.fallback, shape):
            raise ValueError(f"the fallback must run every shape, but not {shape}: {trials.refusals[family.fallback]}")
    reports = _verified(trials, routes, tuning) if verify else {}
    held_back = [route for route in reports if reports[route].verdict == "incomplete" and not allow_incomplete]
    dropped = {
        route: f"{route}: {trials.refusals.get(route, 'it admits none of the shapes')}"
        for route in routes
        if not any(trials.runs(route, shape) for shape in tuning)
    }
    dropped |= _unsound(trials, [route for route in routes if route not in dropped], reports)
    for route in held_back if family.fallback not in held_back else ():
        why = "; ".join(open_questions(reports[route]))
        dropped.setdefault(route, f"{route}: its proof is incomplete, which needs --allow-incomplete: {why}")
    routes = _without(dropped, routes, family.fallback)

    tell("timing" if gpu else "estimating")
    times = trials.times(tuning, routes)
    dropped |= {route: sign for route in routes if (sign := trials.skips_work(route))}
    routes = _without(dropped, routes, family.fallback)
    times = [{route: found[route] for route in routes if route in found} for found in times]
    # An incomplete fallback keeps only the shapes that no better-proved route runs.
    ranked = [{route: us * (HELD_BACK if route in held_back else 1) for route, us in found.items()} for found in times]
    table = fit(family, list(zip(tuning, ranked, strict=True)))
    tell(f"checking {len(table.rules)} guards over {len(table.routes)} routes")
    edges = boundary_shapes(family, table, tuning)
    faults, checked = _check(trials, table, [*listed, *held_out], [*near, *far, *edges])
    report: dict[str, Any] = {"measured": gpu, "card": trials.card, "seed": seed, "checked_shapes": checked}
    if faults:
        report["times"] = [
            {"shape": dict(shape), "routes_us": _by_name(found)} for shape, found in zip(tuning, times, strict=True)
        ]
    else:
        tell("scoring")
        report["tuned"] = _score(trials, table, tuning, times)
        report["unseen"] = _score(trials, table, held_out, trials.times(held_out, routes))
        evidence = {key: _summary(value) if key in ("tuned", "unseen") else value for key, value in report.items()}
        table = replace(table, evidence={**evidence, "fingerprint": family.fingerprint(table)})
    report |= {"boundary_shapes": len(edges), "dropped": list(dropped.values()), "verdicts": _verdicts(table, reports)}
    return Outcome(table, faults, report)


def recheck(
    family: Family,
    workload: Workload,
    table: Table,
    listed: Sequence[Shape] = (),
    *,
    gpu: bool,
    unseen: int,
    seed: int = 0,
    repeats: int = 3,
    verify: bool = True,
    tell: Callable[[str], None] = lambda line: None,
) -> Outcome:
    """Keep a table's guards. Check them on the schedules as they are now, and score them against every route."""
    if table.evidence.get("measured") and not gpu:
        raise ValueError("this table was measured, so only a GPU can check it again")
    trials, routes = Trials(family, workload, gpu, repeats), list(dict.fromkeys([*table.routes, *family.routes]))
    held_out = draw_shapes(family, unseen, f"unseen {seed}", around=listed, unlike=listed)
    edges, small = boundary_shapes(family, table, [*listed, *held_out]), trials.small_shapes
    tell(f"checking {len(table.rules)} guards over {len(table.routes)} routes")
    trials.compile([*product(routes, held_out), *product(table.routes, small)])
    reports = _verified(trials, table.routes, [*small, *held_out]) if verify else {}
    for route in table.routes if verify else ():
        if route not in reports:  # It admits none of those shapes.
            own = [shape for shape in edges if family.route(trials.whole(shape), table) == route]
            reports |= _verified(trials, [route], sorted(own, key=trials.elements)[:1])
    faults, checked = _check(trials, table, held_out, edges)
    faults += _unsound(trials, table.routes, reports).values()
    report: dict[str, Any] = {"measured": gpu, "card": trials.card, "seed": seed, "checked_shapes": checked}
    if not faults:
        tell("scoring")
        score = _score(trials, table, held_out, trials.times(held_out, routes))
        rechecked = {**report, "unseen": _summary(score)}
        table = replace(
            table, evidence={**table.evidence, "rechecked": rechecked, "fingerprint": family.fingerprint(table)}
        )
        report |= {"tuned": None, "unseen": score}
    report |= {"boundary_shapes": len(edges), "dropped": [], "verdicts": _verdicts(table, reports)}
    return Outcome(table, faults, report)


def _check(trials: Trials, table: Table, fully: Sequence[Shape], once: Sequence[Shape]) -> tuple[list[str], int]:
    """The table's faults, and how many shapes were run: some on every distribution, and the others on one each."""

    def route(shape: Shape) -> Route:
        return trials.family.route(trials.whole(shape), table)

    trials.compile((route(shape), shape) for shape in (*fully, *once))
    names = list(trials.workload.inputs)
    cases = [(shape, names) for shape in fully if trials.can_check(shape)]
    cases += [(shape, [name]) for shape, name in zip(filter(trials.can_check, once), cycle(names))]
    wrong = [fault for shape, own in cases for fault in trials.faults([route(shape)], shape, own).values()]
    return [*table.problems(), *wrong], len(cases)


def _verdicts(table: Table, reports: Mapping[Route, Report]) -> list[dict[str, Any]]:
    return [
        {"route": str(route), "verdict": found and found.verdict, "open": open_questions(found) if found else []}
        for route in table.routes
        for found in [reports.get(route)]
    ]


def _without(dropped: Mapping[Route, str], routes: Sequence[Route], fallback: Route) -> list[Route]:
    if fallback in dropped:
        raise RuntimeError(f"the fallback is wrong. {dropped[fallback]}")
    return [route for route in routes if route not in dropped]


def _verified(trials: Trials, routes: Sequence[Route], tuning: Sequence[Shape]) -> dict[Route, Report]:
    """Each route with the largest shape that it runs as its example, since the verifier always tries that one."""
    programs = {}
    for route in routes:
        shape = max((shape for shape in tuning if trials.runs(route, shape)), key=trials.elements, default=None)
        if shape and (executable := trials.executable(route, shape)):
            example = tuple((dim, shape.get(dim, size)) for dim, size in executable.program.example)
            programs[route] = replace(executable.program, example=example)
    return dict(zip(programs, map_forked(check, list(programs.values())), strict=True))


def _unsound(trials: Trials, routes: Sequence[Route], reports: Mapping[Route, Report]) -> dict[Route, str]:
    """Routes that the verifier refuses, or that are wrong on the workload's small shapes."""
    dropped = {route: f"{route}: {found.errors[0].message}" for route, found in reports.items() if found.errors}
    for shape in trials.small_shapes:
        running = [route for route in routes if route not in dropped and trials.runs(route, shape)]
        dropped |= trials.faults(running, shape, trials.workload.inputs)
    return dropped


def _score(trials: Trials, table: Table, shapes: Sequence[Shape], times: Sequence[Mapping[Route, float]]) -> Any:
    rows: list[dict[str, Any]] = [
        {
            "shape": dict(shape),
            "route": str(trials.family.route(trials.whole(shape), table)),
            "time_us": taken.gpu_us,
            "wall_us": taken.wall_us,
            "worst_inputs_us": taken.worst_us,
            "routes_us": _by_name(found),
        }
        for shape, found, taken in zip(shapes, times, trials.dispatched(shapes, table), strict=True)
    ]
    if not rows:
        return None
    return {
        "shapes": len(rows),
        "time_us": geometric_mean(row["time_us"] for row in rows),
        "wall_us": geometric_mean(row["wall_us"] for row in rows) if trials.gpu else None,
        "worst_inputs_us": geometric_mean(row["worst_inputs_us"] for row in rows),
        "fallback_us": geometric_mean(found[table.fallback] for found in times),
        "best_route_us": geometric_mean(min(found.values()) for found in times),
        "rows": rows,
    }


def _by_name(times: Mapping[Route, float]) -> dict[str, float]:
    return {str(route): each for route, each in times.items()}


def _summary(score: Mapping[str, Any] | None) -> dict[str, Any] | None:
    return {key: value and round(value, 2) for key, value in score.items() if key != "rows"} if score else None
