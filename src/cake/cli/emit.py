"""`cake emit`."""

import base64
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from cake.cli.options import Dtypes, Json, ScheduleName, Settings, Shape, Target, load_program
from cake.cli.output import Result


class Format(StrEnum):
    ir = "ir"
    json = "json"
    cuda = "cuda"
    ptx = "ptx"
    sass = "sass"
    cubin = "cubin"


def run(
    schedule: ScheduleName,
    target: Target = None,
    form: Annotated[
        Format | None, typer.Option("--format", case_sensitive=False, help="Default: by FILE's suffix, or cuda.")
    ] = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", metavar="FILE", help="Write here.")] = None,
    shape: Shape = None,
    settings: Settings = None,
    dtypes: Dtypes = None,
    as_json: Json = False,
) -> Result | None:
    """Lower a schedule to IR, CUDA, PTX, SASS or a cubin."""
    form = form or Format.__members__.get(output.suffix[1:] if output else "", Format.cuda)
    if output and output.resolve() == Path(schedule.rsplit(":", 1)[0]).resolve():
        raise ValueError(f"-o would overwrite the schedule itself, {output}")
    if form is Format.cubin and not (output or as_json) and sys.stdout.isatty():
        raise ValueError("a cubin is binary: give -o FILE")
    program = load_program(schedule, target=target, shape=shape, settings=settings, dtypes=dtypes)
    content = _lowered(program, form)
    document = {"name": program.name, "target": program.target, "format": form.value}
    if output:
        output.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Result({**document, "file": str(output)})
    if isinstance(content, str):
        return Result({**document, "text": content}, content)
    if not as_json:
        sys.stdout.buffer.write(content)
    return Result({**document, "base64": base64.b64encode(content).decode()})


def _lowered(program: Any, form: Format) -> str | bytes:
    from cake.codegen.lower import lower
    from cake.ir.serialize import to_json
    from cake.ir.text import to_text
    from cake.runtime.compiler import compile_program, require_well_formed
    from cake.verify.render import render

    if form in (Format.ir, Format.json):
        return to_text(program) if form is Format.ir else to_json(program)
    require_well_formed(program)
    if form is Format.cuda:
        return lower(program).source
    compiled = compile_program(program, check=False)
    for warning in compiled.diagnostics:
        print(render(warning), file=sys.stderr)
    return getattr(compiled, form.value)
