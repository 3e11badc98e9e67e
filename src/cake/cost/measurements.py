"""Measured times, kept with the IR that was timed so that any later model can be scored on them."""

from __future__ import annotations

import datetime
import json
import lzma
import shutil
import subprocess
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_int
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cake.ir.program import Program
from cake.ir.serialize import from_json, to_json

if TYPE_CHECKING:
    from cake.measure.timing import Timing

FORMAT, VERSION = "cake-measurements", 1
BATCH = 32


@dataclass(frozen=True)
class Measurement:
    family: str
    workload: str
    """Measurements of one workload do the same job on the same shape."""
    variant: str
    program: Program
    shape: dict[str, int | float] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    time_us: float = 0.0
    card: str = ""
    driver: str = ""
    date: str = ""
    method: str = ""
    sm_count: int = 132


def save(measurements: Sequence[Measurement], path: Path, root: Path | None = None, preset: int = 3) -> None:
    """Source files under `root` are named from there."""
    programs = {id(each.program): each.program for each in measurements}
    texts = [to_json(each).replace(f'"file": "{root}/', '"file": "') for each in programs.values()]
    rows = [{**vars(each), "program": list(programs).index(id(each.program))} for each in measurements]
    document = {"format": FORMAT, "version": VERSION, "programs": texts, "measurements": rows}
    path.write_bytes(lzma.compress(json.dumps(document).encode(), preset=preset))


def load(path: Path) -> list[Measurement]:
    try:
        document = json.loads(lzma.decompress(path.read_bytes()))
        if (document["format"], document["version"]) != (FORMAT, VERSION):
            raise ValueError(f"it is {document['format']} {document['version']}")
        if not document["measurements"]:
            raise ValueError("it is empty")
        programs = [from_json(text) for text in document["programs"]]
        return [Measurement(**{**row, "program": programs[row["program"]]}) for row in document["measurements"]]
    except (lzma.LZMAError, ValueError, LookupError, TypeError) as problem:
        raise ValueError(f"{path} is not a file of {FORMAT}, version {VERSION}: {problem}") from None


@cache
def driver_version() -> str:
    from cake.runtime import driver

    cuda = driver.query(c_int, "cuDriverGetVersion")
    text = f"CUDA {cuda // 1000}.{cuda % 1000 // 10}"
    if tool := shutil.which("nvidia-smi"):
        said = subprocess.run([tool, "--query-gpu=driver_version", "--format=csv,noheader"], capture_output=True)
        text = f"{said.stdout.decode().split()[0]}, {text}" if said.stdout and not said.returncode else text
    return text


def with_times(planned: Iterable[Measurement], timings: Iterable[Timing]) -> list[Measurement]:
    """Stamped with today's date, and with this machine's card and driver."""
    from cake.runtime.device import current_device

    stamp: dict[str, Any] = {"driver": driver_version(), "date": datetime.date.today().isoformat()}
    stamp["sm_count"] = current_device().sm_count
    return [
        replace(each, time_us=round(timing.gpu_us, 2), card=timing.card, method=timing.method, **stamp)
        for each, timing in zip(planned, timings, strict=True)
    ]


def measure_all(
    planned: Sequence[Measurement], arguments: Callable[[Measurement], Sequence[Any]] | None = None, repeats: int = 5
) -> list[Measurement]:
    """The same measurements with their times, on random arguments unless `arguments` makes others."""
    from cake.measure.samples import sample_arguments
    from cake.measure.timing import measure
    from cake.runtime.executable import Executable

    programs = {id(each.program): each.program for each in planned}
    executables = {key: Executable(program) for key, program in programs.items()}
    make = arguments or (lambda each: sample_arguments(each.program, each.shape))
    done = []
    for first in range(0, len(planned), BATCH):
        batch = planned[first : first + BATCH]
        calls = {n: partial(executables[id(each.program)], *make(each)) for n, each in enumerate(batch)}
        done += with_times(batch, measure(calls, repeats=repeats, warmup=1).values())
    return done
