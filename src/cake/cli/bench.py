"""`cake bench`."""

from functools import partial
from typing import Annotated

import typer

from cake.cli.options import Dtypes, Json, ScheduleName, Settings, Shape, Target, load_program
from cake.cli.output import Result


def run(
    schedule: ScheduleName,
    target: Target = None,
    shape: Shape = None,
    settings: Settings = None,
    dtypes: Dtypes = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed calls for each shape.")] = 9,
    as_json: Json = False,
) -> Result:
    """Time a schedule on the GPU, with random inputs."""
    from cake.runtime.executable import Executable
    from cake.runtime.samples import sample_arguments
    from cake.runtime.timing import METHODS, measure

    program = load_program(schedule, target=target, shape=shape, settings=settings, dtypes=dtypes)
    call = partial(Executable(program), *sample_arguments(program))
    timing = measure({"": call}, repeats=repeats)[""]
    text = (
        f"{timing.gpu_us:.1f} us on {timing.card} ({METHODS[timing.method]}); {timing.wall_us:.1f} us on the wall clock"
    )
    return Result({"name": program.name, "shape": dict(program.example), **timing.to_json()}, text)
