"""The process that runs a candidate's Python. Its restrictions stop mistakes and casual cheating, not an attacker."""

from __future__ import annotations

import ast
import builtins
import json
import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path
from typing import Any

import cake._public
from cake.dispatch import loading
from cake.evolve.records import FILE_NAMES
from cake.ir.diagnostics import PYTHON, ScheduleError, error
from cake.ir.dtypes import dtype_named
from cake.ir.program import Program
from cake.ir.serialize import to_json
from cake.language.signature import dimensions_from
from cake.runtime.schedule import Schedule

IMPORTABLE = (
    *("cake", "numpy", "ml_dtypes", "math", "itertools", "functools", "operator", "collections"),
    *("abc", "contextlib", "dataclasses", "enum", "types", "typing", "__future__"),
)
REQUEST, REPLY = ".request", ".reply"
FORBIDDEN_EVENTS = ("socket.", "subprocess.", "ctypes.", "os.", "shutil.", "mmap.", "resource.")
HARMLESS_EVENTS = ("os.listdir", "os.scandir")


def restrict(request: dict[str, Any]) -> None:
    for name, limit in request["limits"].items():
        _, hard = resource.getrlimit(getattr(resource, name))
        soft = limit if hard < 0 else min(limit, hard)
        # A second of slack makes the time limit SIGXCPU, so that SIGKILL always comes from outside.
        resource.setrlimit(getattr(resource, name), (soft, soft + (name == "RLIMIT_CPU" and soft != hard)))
    folder, package = os.getcwd(), str(Path(cake.__file__).resolve().parent)
    installed = [
        sys.prefix,
        sys.base_prefix,
        *(str(Path(str(sys.modules[name].__file__)).parent) for name in IMPORTABLE[1:3]),
    ]
    readable = tuple(os.path.join(os.path.realpath(root), "") for root in (folder, package, *installed))
    closed = ("evolve", "cli", *([] if request["library"] else ["kernels", "conformance", "explain"]))
    hidden = tuple(os.path.join(package, name, "") for name in closed)
    candidate, plain_import = os.path.join(folder, FILE_NAMES["ir"]), builtins.__import__
    allowed = (*IMPORTABLE, *dict.fromkeys(name.partition("/")[0] for name in request["modules"]))

    def checked_import(name: str, *arguments: Any, **options: Any) -> Any:
        if sys._getframe(1).f_code.co_filename == candidate:
            root, part = [*name.split("."), ""][:2]
            if root not in allowed or (root == "cake" and part in closed):
                raise ImportError(f"a candidate may not import `{name}`; it may import {', '.join(allowed)}")
        return plain_import(name, *arguments, **options)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, writes = os.path.realpath(str(arguments[0])), arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
            if writes or not path.startswith(readable) or path.startswith(hidden):
                raise PermissionError(f"a candidate may not open {arguments[0]}")
        elif event.startswith(FORBIDDEN_EVENTS) and event not in HARMLESS_EVENTS:
            raise PermissionError(f"a candidate may not use {event}")

    sys.dont_write_bytecode = True
    builtins.__import__ = checked_import  # type: ignore[assignment]
    sys.addaudithook(audit)


def trace_call(schedule: Schedule, call: dict[str, Any], request: dict[str, Any]) -> Program:
    """The contract's arguments go by name if the schedule has those names, and otherwise by position."""
    declared, tensors = schedule.signature.arguments, schedule.signature.tensors
    by_name = set(call) <= set(declared)
    needed = [name for name in declared if name in call or not getattr(declared[name], "optional", False)]
    if len(needed if by_name else declared) != len(call):
        raise TypeError(
            f"the contract's arguments are {', '.join(call)}, but `{schedule.name}` takes {', '.join(declared)}"
        )
    shape: dict[str, Any] = {}
    dtypes = dict.fromkeys(tensors)
    for theirs, ours in zip(call if by_name else declared, call, strict=True):
        given = call[ours]
        if (theirs in tensors) != isinstance(given, list) or (
            theirs in tensors and len(given) != len(tensors[theirs].dims)
        ):
            raise TypeError(
                f"`{theirs}` must be {f'a tensor with {len(given)} axes' if isinstance(given, list) else 'a scalar'}"
            )
        if theirs in tensors:
            dtypes[theirs] = dtype_named(request["dtypes"][ours])
            shape |= dimensions_from(tensors, {theirs: given})
        else:
            shape[theirs] = given
    return schedule.trace(shape, dtypes=dtypes, target=request["target"])


def as_text(entry: str, name: str, value: Any, choices: tuple[Any, ...]) -> str:
    """Python that gives the value again at the end of the candidate's file."""
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        position = (
            f".signature.tunable[{name!r}][{choices.index(value)}]" if value in choices else f".parameters[{name!r}]"
        )
        return entry + position
    return repr(value)


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """A refusal still names the choices, if it can: the search may find a setting that is accepted."""
    reply: dict[str, Any] = {}
    try:
        module = loading.run_file(Path(FILE_NAMES["ir"]))
        schedule = loading.schedule_in(module, request["entry"])
        entry = next(name for name, item in reversed(vars(module).items()) if item is schedule)
        tunable, in_force = schedule.signature.tunable, schedule.parameters
        values = {
            name: [in_force[name], *(each for each in tunable[name] if each != in_force[name])] for name in tunable
        }
        schedule = schedule.with_parameters(**{name: values[name][at] for name, at in request["parameters"].items()})
        reply["entry"] = entry
        reply["choices"] = {key: [as_text(entry, key, each, tunable[key]) for each in values[key]] for key in values}
        return {**reply, "programs": [to_json(trace_call(schedule, call, request)) for call in request["calls"]]}
    except ScheduleError as problem:
        refusal = problem
    except Exception as problem:
        refusal = error(
            PYTHON, str(problem) or type(problem).__name__, "match the contract, with one entry point in the file"
        )
    return {**reply, "diagnostics": [found.to_json() for found in refusal.diagnostics]}


def trace_in(folder: str) -> None:
    os.chdir(folder)
    sys.path.insert(0, folder)  # The run's copies of the seed's neighbours, and not the originals.
    request, reply = json.loads(Path(REQUEST).read_bytes()), Path(REPLY).open("w")  # noqa: SIM115
    os.dup2(2, 1)
    learned = request["primitives"]
    cake._primitives = {name: getattr(loading.run_file(Path(f"{learned[name]}.py")), name) for name in learned}
    restrict(request)
    answered = answer(request)
    try:
        json.dump(answered, reply, default=str)
        reply.flush()
    except OSError:
        os._exit(os.EX_IOERR)
    os._exit(0)


def serve() -> None:
    """For each line of input, a folder and a time limit, fork a child and print how it ended."""
    for folder, seconds in map(json.loads, sys.stdin):
        child = multiprocessing.get_context("fork").Process(target=trace_in, args=[folder])
        child.start()
        child.join(seconds)
        status = -signal.SIGXCPU if child.exitcode is None else child.exitcode
        child.kill()
        child.join()
        print(int(status), flush=True)


if __name__ == "__main__":
    serve()
