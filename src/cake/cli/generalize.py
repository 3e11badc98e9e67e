"""`cake generalize`."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cake.cli.evolve import Device, WorkloadName, tell
from cake.cli.options import AllowIncomplete, Dtypes, Inputs, Json, parse_workload_options
from cake.cli.output import Result, table

if TYPE_CHECKING:
    from cake.dispatch.table import Family, Table
    from cake.dispatch.workload import Workload

_BOUNDS = re.compile(r"(?P<quantity>\w+(?:\*\w+)*)=(?P<low>\d+):(?P<high>\d+)(?::(?P<step>[1-9]\d*))?")


def run(
    workload: WorkloadName,
    seeds: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SCHEDULE]...", help="The first is the fallback. Default: the op's, or the seed."),
    ] = None,
    domain: Annotated[
        list[str] | None, typer.Option(metavar="N=1:4096,D=16:512:16", help="Least and greatest extents, and a step.")
    ] = None,
    shapes: Annotated[list[Path] | None, typer.Option(metavar="FILE.csv", help="Shapes that matter most.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: an op's own table, or NAME.dispatch.json."),
    ] = None,
    device: Device = None,
    drawn: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Random shapes to tune on. Default: 200; 12 without a GPU.")
    ] = None,
    unseen: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Shapes kept for the report. Default: 50; 4 without a GPU.")
    ] = None,
    routes: Annotated[int, typer.Option(metavar="N", min=1, help="Settings to try of each SCHEDULE.")] = 12,
    seed: Annotated[int, typer.Option(help="For drawing shapes.")] = 0,
    repeats: Annotated[int, typer.Option(min=1, help="Timed calls for each shape and route.")] = 3,
    verify: Annotated[bool, typer.Option(help="Verify each route first, which takes seconds for each.")] = True,
    inputs: Inputs = None,
    dtypes: Dtypes = None,
    allow_incomplete: AllowIncomplete = False,
    as_json: Json = False,
    keep_guards: Annotated[
        bool, typer.Option("--keep-guards", help="Only check and score the table that is there, on today's schedules.")
    ] = False,
) -> Result:
    """Tune schedules over a domain of shapes, and write a dispatch table."""
    from cake.dispatch import loading
    from cake.dispatch.inputs import describe as describe_inputs
    from cake.dispatch.table import describe
    from cake.evolve.contracts import find_contract
    from cake.evolve.generalize.tuning import generalize, recheck
    from cake.measure.shapes import read_shapes
    from cake.runtime.device import chosen_device

    contract = find_contract(workload, **parse_workload_options(inputs, None, dtypes), local_gpu=device != "sim")
    task, gpu = contract.workload, (device or chosen_device()) == "cuda"
    declared = None if seeds else loading.family(workload, task.target)
    own = declared and contract.file and declared.table_path
    output = output or own or Path(f"{task.name}.dispatch.json")
    if output.is_dir() or not output.parent.is_dir():
        raise ValueError(f"{output} is not a file in a folder that exists")
    names = task.dimensions
    tell("\n".join(describe_inputs(task)))
    rows = [row for path in shapes or [] for row in read_shapes(path, names, tell, task.shape)]
    listed = [{dim: row.shape.get(dim, int(task.shape[dim])) for dim in names} for row in rows]
    if inputs:
        listed.append({dim: int(task.shape[dim]) for dim in names})
        declared = declared and _including(declared, listed[-1])
    family = _family(task, declared, contract.file, seeds or [], domain or [], listed, routes)
    drawn, unseen = (200 if gpu else 12) if drawn is None else drawn, unseen or (50 if gpu else 4)
    common: dict[str, Any] = {"gpu": gpu, "unseen": unseen, "seed": seed, "repeats": repeats, "verify": verify}
    if keep_guards:
        outcome = recheck(family, task, _present_table(family, output), listed, **common, tell=tell)
    else:
        outcome = generalize(family, task, listed, **common, drawn=drawn, allow_incomplete=allow_incomplete, tell=tell)
    document = {"table": outcome.table.to_json(), "file": None, "faults": outcome.faults, **outcome.report}
    verdicts = {each["route"]: each for each in outcome.report["verdicts"]}
    rules = [
        *((describe(rule.guard), rule.route) for rule in outcome.table.rules),
        ("otherwise", outcome.table.fallback),
    ]
    shown = [(guard, route, verdicts[str(route)]["verdict"] or "not verified") for guard, route in rules]
    lines = [
        *(f"dropped {reason}" for reason in outcome.report["dropped"]),
        table(("guard", "route", "verdict"), shown, left=3),
        *(f"open in {route}: {text}" for route, each in verdicts.items() for text in each["open"]),
    ]
    if outcome.faults:
        return Result(document, "\n".join([*lines, "", *outcome.faults, "No table was written."]), ok=False)
    outcome.table.save(output)
    lines += [
        f"\n{_scores(outcome.report)}\n",
        f"Geometric means, measured on {outcome.report['card']}." if gpu else "Geometric means, estimated: no GPU ran.",
        f"{_checked(outcome.report['checked_shapes'])} Wrote {output}.",
    ]
    return Result({**document, "file": output}, "\n".join(lines))


def _present_table(family: Family, output: Path) -> Table:
    path = output if output.exists() else family.table_path
    if path is None or not path.exists():
        raise ValueError(f"--keep-guards needs a table, and {output} does not exist")
    found = family.load_table(path)
    if found.family != family.name:
        raise ValueError(f"{path} is not a table of these schedules")
    return found


def _including(family: Family, shape: dict[str, int]) -> Family:
    """Its domain, stretched to a shape. A dimension that was fixed is fixed there instead."""
    from cake.dispatch.table import value_of

    domain = {}
    for quantity, (low, high) in family.domain.items():
        size = value_of(quantity, shape)
        domain[quantity] = (size, size) if low == high else (min(low, size), max(high, size))
    return replace(family, domain=domain)


def _checked(count: int) -> str:
    if count:
        return f"Results were checked at the contract's small shapes, and at {count} of the domain."
    return "Results were checked only at the contract's small shapes: those of the domain are too large to simulate."


def _scores(report: dict[str, Any]) -> str:
    columns = {
        "time_us": "table (us)",
        "worst_inputs_us": "on its worst inputs",
        "fallback_us": "fallback",
        "best_route_us": "best route",
        "wall_us": "wall clock",
    }
    rows = [
        (name, score["shapes"], *(f"{score[key]:.1f}" if score[key] else "-" for key in columns))
        for name in ("tuned", "unseen")
        if (score := report[name])
    ]
    return table(("", "shapes", *columns.values()), rows)


def _family(
    workload: Workload,
    declared: Family | None,
    file: str,
    seeds: list[str],
    texts: list[str],
    listed: list[dict[str, int]],
    most: int,
) -> Family:
    from cake.dispatch import loading
    from cake.evolve.generalize.tuning import family_of
    from cake.runtime.schedule import Schedule

    domain, multiples = _parse_domain(texts)
    if declared:
        known = family_of(workload, list(declared.schedules.values()), domain, multiples, 1)
        return replace(
            declared, domain={**declared.domain, **domain}, multiples={**declared.multiples, **known.multiples}
        )
    if not seeds and not workload.seed:
        raise ValueError(f"the workload `{workload.name}` has no seed: name the schedules to choose between")
    beside = Path(file).parent if ".py" in (workload.seed or "") else Path()
    schedules = [loading.load(reference) for reference in seeds or [str(beside / (workload.seed or ""))]]
    for dim in listed[0] if listed else ():
        sizes = [shape[dim] for shape in listed]
        if min(sizes) < max(sizes) or sizes[0] != workload.shape[dim] or len(listed) == 1:
            domain.setdefault(dim, (min(sizes), max(sizes)))
    if not domain:
        raise ValueError("declare the shapes to serve, with --domain or --shapes")
    if not all(isinstance(schedule, Schedule) for schedule in schedules):
        raise ValueError("an IR file has no parameters left to tune: name its schedule")
    return family_of(workload, [each for each in schedules if isinstance(each, Schedule)], domain, multiples, most)


def _parse_domain(texts: list[str]) -> tuple[dict[str, tuple[int, int]], dict[str, int]]:
    domain, multiples = {}, {}
    for part in filter(None, re.split(r"[,;\s]+", re.sub(r"\s*([=:*])\s*", r"\1", " ".join(texts)))):
        found = _BOUNDS.fullmatch(part)
        if not found or not 0 < int(found["low"]) <= int(found["high"]) or found["quantity"] in domain:
            raise ValueError(f"--domain gives each dimension once, like N=1:4096 or D=16:512:16, not {part!r}")
        domain[found["quantity"]] = int(found["low"]), int(found["high"])
        if found["step"]:
            multiples[found["quantity"]] = int(found["step"])
    return domain, multiples
