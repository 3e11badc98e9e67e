"""Tracing a candidate's Python in a child process. Only text comes back, and the IR in it is validated again."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from subprocess import DEVNULL, PIPE

from cake.evolve.evaluate.tracing_child import REPLY, REQUEST
from cake.evolve.evaluate.workers import WorkerKilled
from cake.evolve.modules import write_file
from cake.evolve.records import FILE_NAMES, Candidate, Finding, Refusal, Route, Screening
from cake.evolve.store import Setup
from cake.ir.diagnostics import ScheduleError
from cake.ir.program import Program
from cake.ir.serialize import from_json

SECONDS, MEMORY_BYTES, OUTPUT_BYTES = 30, 3 << 30, 64 << 20
_CHILD = "cake.evolve.evaluate.tracing_child"
_one_at_a_time = threading.Lock()


def trace_candidate(setup: Setup, candidate: Candidate, result: Screening, seconds: int = SECONDS) -> list[Program]:
    """At the timed shape, then each small one. `result` gets the entry point and choices, even on a `Refusal`."""
    setup.harness.define_primitives()
    workload, learned = setup.contract.workload, {name: f"cake_learned_{name}" for name in setup.harness.modules}
    modules = setup.modules | {learned[name]: source for name, source in setup.harness.modules.items()}
    request = {
        "entry": candidate.entry,
        "parameters": candidate.parameters,
        "target": workload.target,
        "dtypes": {name: workload.dtype(name).name for name in workload.tensors},
        "calls": [
            {
                name: workload.extents(name, shape) if name in workload.tensors else shape[name]
                for name in workload.arguments
            }
            for shape in (workload.shape, *workload.small_shapes)
        ],
        "modules": list(setup.modules),
        "primitives": learned,
        "library": setup.forbidden is None,
        "limits": {"RLIMIT_CPU": seconds, "RLIMIT_AS": MEMORY_BYTES, "RLIMIT_FSIZE": OUTPUT_BYTES, "RLIMIT_CORE": 0},
    }
    files = {FILE_NAMES["ir"]: candidate.source, **{f"{name}.py": source for name, source in modules.items()}}
    text = _run_child(json.dumps(request), files, seconds)
    try:
        reply = json.loads(text)
        choices = {name: [*map(str, values)] for name, values in reply.get("choices", {}).items()}
        if all(map(str.isidentifier, [reply.get("entry", ""), *choices])):
            result.entry_point, result.choices = reply["entry"], choices
        if "diagnostics" in reply:
            findings = [Finding.of("trace", found, _route(found)) for found in reply["diagnostics"][:20]]
            raise Refusal(*findings or [Finding("trace", "forged", "the tracer refused it without a reason")])
        programs = [from_json(each) for each in reply["programs"]]
        if len(programs) != 1 + len(workload.small):
            raise ValueError("the reply does not match the request")
        return programs
    except ScheduleError as problem:
        raise Refusal(*(Finding.of("trace", found) for found in problem.diagnostics)) from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as problem:
        fix = "use only the language's own instructions, and let the file run to its end"
        raise Refusal(Finding("trace", "not-ir", f"what came back is not valid IR: {problem}", fix=fix)) from None


@cache
def _fork_server(owner: int) -> subprocess.Popen[str]:
    """A process with the package imported and nothing else. Importing anew for each candidate takes a second."""
    path = os.pathsep.join(map(os.path.abspath, filter(None, sys.path)))
    environment = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    environment |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    command = [sys.executable, "-P", "-X", "utf8", "-m", _CHILD]
    return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, cwd="/", env=environment, text=True)


def _child_status(folder: Path, seconds: int) -> int:
    with _one_at_a_time:
        server, status = _fork_server(os.getpid()), ""
        assert server.stdin and server.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps([str(folder), seconds]), file=server.stdin, flush=True)
                status = server.stdout.readline()
        finally:
            if not status:
                server.kill()
                _fork_server.cache_clear()
        if not status and server.wait() > 0:
            raise OSError(f"the tracing process could not start: `python -m {_CHILD}` shows why")
        return int(status or server.returncode)


def _run_child(request: str, files: Mapping[str, str], seconds: int) -> str:
    with tempfile.TemporaryDirectory(prefix="cake-trace-") as made:
        folder = Path(made).resolve()
        for name, text in {**files, REQUEST: request, REPLY: ""}.items():
            write_file(folder / name, text)
        # Wall-clock time is allowed more than processor time, so that a busy machine refuses nothing.
        status, reply = _child_status(folder, 4 * seconds), folder / REPLY
        if status in (-signal.SIGKILL, -signal.SIGTERM):
            raise WorkerKilled(f"the tracing process was killed by signal {-status}")
        if status == os.EX_IOERR and reply.stat().st_size < OUTPUT_BYTES:
            raise OSError(f"a temporary file in {folder.parent} cannot be written: free some space, or set TMPDIR")
        if status == -signal.SIGXCPU:
            fix = "loop on the GPU with `cake.range`: Python's own loops run while tracing"
            raise Refusal(Finding("trace", "time-limit", f"tracing took more than {seconds} s", fix=fix))
        if status:
            raise Refusal(Finding("trace", "crashed", f"the tracing process ended with status {status}"))
        return reply.read_bytes().decode(errors="replace").replace(f"{folder}/", "")


def _route(found: Mapping[str, object]) -> Route:
    """Asking for a name that the language lacks, or a form that no instruction has, is evidence about the language."""
    missing = re.search("has no attribute|cannot import name", str(found["message"])) or found["code"] in (
        "E201",
        "E202",
    )
    return "vocabulary" if missing else "candidate"
