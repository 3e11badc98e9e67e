"""Compiling what a range of sizes needs, before the first real call."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, TypeVar

from cake.runtime.compiler import Compiled, compile_program
from cake.runtime.device import chosen_device
from cake.runtime.executable import RECORDING, Executable, locate
from cake.runtime.schedule import Rehearsal, Schedule, planner_key

Size = TypeVar("Size")


def compile_ahead(call: Callable[[Size], object], sizes: Iterable[Size]) -> int:
    """Compile and load every kernel that `call(size)` would launch for these sizes, and give their number.

    The calls allocate as usual but launch nothing, so they must not depend on what their kernels write.
    """
    compiling: dict[Executable, Future[Compiled]] = {}
    seen: set[Any] = set()
    needed: list[Size] = []

    def start_compiling(schedule: Schedule, arguments: Sequence[Any], parameters: dict[str, Any]) -> None:
        if (form := (schedule, planner_key(schedule._fingerprint(arguments)[0], parameters))) not in seen:
            seen.add(form)
            needed.append(size)
            if (executable := schedule.executable(*arguments, **parameters)) not in compiling:
                compiling[executable] = pool.submit(compile_program, executable.program, check=False)

    def load(schedule: Schedule, arguments: Sequence[Any], parameters: dict[str, Any]) -> None:
        if locate(schedule._arrays(arguments))[1] is not None:
            schedule._first_call(arguments, parameters)

    def rehearse(action: Rehearsal, size: Size) -> None:
        token, torch = RECORDING.set(action), sys.modules.get("torch")
        try:
            # Autograd would run a GPU's backward pass on a thread of its own, which does not see the rehearsal.
            with torch.autograd.set_multithreading_enabled(False) if torch else nullcontext():
                call(size)
        finally:
            RECORDING.reset(token)

    with ThreadPoolExecutor() as pool:
        for size in sizes:
            rehearse(Rehearsal(start_compiling), size)
    for executable, future in compiling.items():
        executable.compiled = future.result()
    # Sizes are rehearsed again, since keeping their arrays could fill the card.
    for size in needed if chosen_device() == "cuda" else ():
        rehearse(Rehearsal(load), size)
    return len(compiling)
