"""The library's schedules and workloads, found by looking: a family is a package here.

It lists `SCHEDULES` in its `schedules.py` or `__init__.py`, and `WORKLOADS` in its `workload.py`.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator
from difflib import get_close_matches
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cake.schedules import Schedule


def families() -> list[str]:
    return sorted(found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)]) if found.ispkg)


def schedules() -> dict[str, Schedule]:
    return _by_name(_listed("schedules", "SCHEDULES"))


def workloads() -> dict[str, Any]:
    return _by_name(_listed("workload", "WORKLOADS"))


def schedule_named(name: str) -> Schedule:
    return _named(name, "schedule", _listed("schedules", "SCHEDULES"))


def workload_named(name: str) -> Any:
    return _named(name, "workload", _listed("workload", "WORKLOADS"))


def _listed(module: str, attribute: str) -> Iterator[Any]:
    for family in families():
        package = f"cake.kernels.{family}"
        home = f"{package}.{module}"
        yield from getattr(import_module(home if find_spec(home) else package), attribute, ())


def _by_name(items: Iterator[Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for item in items:
        if found.setdefault(item.name, item) is not item:
            raise RuntimeError(f"two entries of the library are named {item.name!r}")
    return dict(sorted(found.items()))


def _named(name: str, what: str, items: Iterator[Any]) -> Any:
    """Stops at the first match, so that later families are not imported."""
    names = []
    for item in items:
        if item.name == name:
            return item
        names.append(item.name)
    close = get_close_matches(name, names, 1)
    advice = f"did you mean {close[0]}?" if close else "`cake list` shows them all"
    raise ValueError(f"the library has no {what} named {name!r}: {advice}")
