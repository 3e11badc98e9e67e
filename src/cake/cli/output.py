"""How every command ends: one JSON document or some text, an exit status, and never a traceback.

A command takes `as_json: Json` and returns a `Result`. It raises `ValueError`, `TypeError` or `OSError` for wrong
usage (status 2), and `ScheduleError` or `RuntimeError` for a failure (status 1). Under `--json`, whatever else is
printed, by the command or by a user's file, goes to standard error.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import typer

FINE, FAILED, WRONG_USAGE = 0, 1, 2


@dataclass(frozen=True)
class Result:
    document: dict[str, Any]
    text: str = ""
    ok: bool = True


def command(function: Callable[..., Result | None]) -> Callable[..., None]:
    @functools.wraps(function)
    def wrapper(**options: Any) -> None:
        as_json = options.get("as_json", False)
        try:
            with stdout_to_stderr() if as_json else contextlib.nullcontext():
                result = function(**options)
            status = FINE if result is None or result.ok else FAILED
        except (typer.Exit, typer.Abort, typer.BadParameter, BrokenPipeError):
            raise
        except Exception as problem:
            if os.environ.get("CAKE_TRACEBACK"):
                raise
            result, status = _failure(problem)
            print(result.text, file=sys.stderr)
            result = Result(result.document)
        if result and as_json:
            print(json.dumps(_plain(result.document), indent=2), flush=True)
        elif result and result.text:
            print(result.text.rstrip("\n"), flush=True)
        raise typer.Exit(status)

    wrapper.__signature__ = inspect.signature(function, eval_str=True)  # type: ignore[attr-defined]
    return wrapper


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Also for C code and child processes, which write to the descriptor."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def table(header: Sequence[str], rows: Sequence[Sequence[object]], *, left: int = 1) -> str:
    """Plain text. The first `left` columns are set to the left, and the others to the right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{'<' if at < left else '>'}{widths[at]}}" for at, cell in enumerate(row)).rstrip()
        for row in cells
    )


def _failure(problem: Exception) -> tuple[Result, int]:
    from cake.ir.diagnostics import ScheduleError

    if isinstance(problem, ScheduleError):
        from cake.verify.render import render

        document = {"verdict": "error", "diagnostics": [found.to_json() for found in problem.diagnostics]}
        return Result(document, "\n\n".join(map(render, problem.diagnostics))), FAILED
    message = str(problem)
    if isinstance(problem, OSError) and problem.filename:
        message = f"{problem.filename}: {problem.strerror}"
    wrong_usage = isinstance(problem, ValueError | TypeError | OSError)
    if not wrong_usage and not isinstance(problem, RuntimeError | MemoryError | ImportError):
        message = f"internal error, {type(problem).__name__}: {problem} (CAKE_TRACEBACK=1 shows where)"
    return Result({"error": message}, f"cake: {message}"), WRONG_USAGE if wrong_usage else FAILED


def _plain(item: Any) -> Any:
    """Strict JSON has no NaN or infinity, and knows nothing of paths or NumPy's numbers."""
    if isinstance(item, dict):
        return {str(key): _plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(part) for part in item]
    if hasattr(item, "tolist"):
        return _plain(item.tolist())
    if isinstance(item, float):
        return item if math.isfinite(item) else None
    return item if item is None or isinstance(item, int | str) else str(item)
