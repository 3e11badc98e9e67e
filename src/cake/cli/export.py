"""`cake export`."""

from pathlib import Path
from typing import Annotated

import typer

from cake.cli import options
from cake.cli.options import AllowIncomplete, Dtypes, Json, ScheduleName, Settings, Target
from cake.cli.output import Result, stdout_to_stderr


def run(
    schedule: ScheduleName,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="DIR", help="Default: the schedule's name.")
    ] = None,
    target: Target = None,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="D=128", help="Static dimensions; repeat it for several builds.")
    ] = None,
    settings: Settings = None,
    dtypes: Dtypes = None,
    force: Annotated[bool, typer.Option("--force", help="Write into a folder that is not empty.")] = False,
    allow_incomplete: AllowIncomplete = False,
    as_json: Json = False,
) -> Result:
    """Write a schedule, or an op with its dispatch, as standalone CUDA."""
    from cake.dispatch import loading
    from cake.export.bundle import of_family, of_schedule
    from cake.export.write import render, write
    from cake.verify.render import open_questions

    shapes, parameters = [options.parse_shape(each) for each in shape or ()] or [{}], options.parse_settings(settings)
    choices = {"target": target, "dtypes": options.parse_dtypes(dtypes), "parameters": parameters}
    with stdout_to_stderr():
        family = None if parameters else loading.family(schedule, target)
        bundle = (
            of_family(family, shapes, **choices) if family else of_schedule(loading.load(schedule), shapes, **choices)
        )
    folder = output or Path(bundle.name)
    if not force and folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty: choose another folder with -o, or overwrite with --force")
    offered, bundle = bundle.variants, bundle if allow_incomplete else bundle.without_incomplete()
    files = render(bundle)
    write(files, folder)
    variants = [
        {"schedule": each.title, "static": dict(each.static), "verdict": report.verdict, "open": open_questions(report)}
        for each, report in zip(bundle.variants, bundle.reports, strict=True)
    ]
    dropped = [each.title for each in offered if not any(each is kept for kept in bundle.variants)]
    lines = [f"left out {title}: its proof is incomplete, which needs --allow-incomplete" for title in dropped]
    for index, (each, report) in enumerate(zip(bundle.variants, bundle.reports, strict=True)):
        lines += [f"{each.title}: {report.verdict}", *(f"  open: {text}" for text in open_questions(report))]
        if f"tests/expected{index}.bin" not in files:
            lines.append(
                "  its static dimensions are too large to simulate, so its test launches it and checks no output"
            )
    lines.append(f"wrote {len(files)} files; build and test them with `make -j -C {folder} test`")
    document = {"name": bundle.name, "directory": str(folder), "files": list(files), "variants": variants}
    return Result({**document, "dropped": dropped}, "\n".join(lines))
