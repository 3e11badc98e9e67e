"""Python work on all cores, by forking. It may use the GPU only if the caller has not touched it yet."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_inherited: list[Any] = []


def map_forked(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`function` of each item, in forked processes. Only results and exceptions are pickled."""
    workers = min(len(items), len(os.sched_getaffinity(0)))
    if workers < 2 or multiprocessing.current_process().daemon:
        return [*map(function, items)]
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, context, _inherited.append, ((function, items),)) as pool:
        return [*pool.map(_apply, range(len(items)))]


def _apply(place: int) -> Any:
    function, items = _inherited[-1]
    return function(items[place])
