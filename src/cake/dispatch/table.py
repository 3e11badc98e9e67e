"""Choosing a schedule for a shape: families of routes, and the tables that `cake generalize` writes for them.

A *quantity* is a dimension or a product of dimensions, written `B*N`. A guard bounds some quantities. A table is a list
of guards, each naming a route, before one fallback that takes every other shape.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from cake.ir.serialize import fingerprint

FORMAT, VERSION = "cake-dispatch", 1
Shape = Mapping[str, int]
Box = Mapping[str, tuple[int, int]]
"""The least and the greatest value of some quantities."""


def value_of(quantity: str, shape: Shape) -> int:
    return math.prod(map(shape.__getitem__, quantity.split("*"))) if "*" in quantity else shape[quantity]


def contains(box: Box, shape: Shape) -> bool:
    return all(low <= value_of(quantity, shape) <= high for quantity, (low, high) in box.items())


def describe(box: Box) -> str:
    return ", ".join(f"{low} <= {quantity} <= {high}" for quantity, (low, high) in box.items()) or "any shape"


def extent_of(quantity: str, domain: Box) -> tuple[int, int]:
    """The values that a quantity can take in a domain."""
    low, high = (math.prod(domain[dim][end] for dim in quantity.split("*")) for end in (0, 1))
    stated_low, stated_high = domain.get(quantity, (low, high))
    return max(low, stated_low), min(high, stated_high)


@dataclass(frozen=True)
class Route:
    """A schedule of the family, by name, with its compile-time parameters."""

    schedule: str
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in sorted(self.parameters.items()))
        return f"{self.schedule}({settings})"

    def __hash__(self) -> int:
        return hash(str(self))

    def to_json(self) -> dict[str, Any]:
        return {"schedule": self.schedule, "parameters": dict(self.parameters)}


@dataclass(frozen=True)
class Rule:
    guard: Box
    route: Route


@dataclass(frozen=True)
class Table:
    family: str
    domain: Box
    rules: tuple[Rule, ...]
    fallback: Route
    evidence: Mapping[str, Any] = field(default_factory=dict)
    """Where and how it was measured, and the `fingerprint` of the schedules that were."""

    @property
    def routes(self) -> list[Route]:
        return list(dict.fromkeys([*(rule.route for rule in self.rules), self.fallback]))

    def route(self, shape: Shape) -> Route:
        if self.rules and contains(self.domain, shape):
            return next((rule.route for rule in self.rules if contains(rule.guard, shape)), self.fallback)
        return self.fallback

    def problems(self) -> list[str]:
        """Guards that admit nothing, guards that overlap, and gaps. Quantities are taken to be independent."""
        quantities = dict.fromkeys(quantity for rule in self.rules for quantity in rule.guard)
        whole: Box = {quantity: extent_of(quantity, self.domain) for quantity in quantities}
        boxes = [_common(whole, rule.guard) for rule in self.rules]
        found, uncovered = [], [whole] if self.rules else []
        for number, box in enumerate(boxes, 1):
            if box is None:
                found.append(f"guard {number} admits no shape of the domain")
                continue
            for earlier, other in enumerate(boxes[: number - 1], 1):
                if other is not None and (shared := _common(box, other)) is not None:
                    found.append(f"guards {earlier} and {number} overlap at {describe(shared)}")
            uncovered = [piece for part in uncovered for piece in _without(part, box)]
        return found + [f"no guard covers {describe(gap)}" for gap in uncovered]

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "family": self.family,
            "domain": dict(self.domain),
            "rules": [{"guard": dict(rule.guard), **rule.route.to_json()} for rule in self.rules],
            "fallback": self.fallback.to_json(),
            "evidence": dict(self.evidence),
        }

    def save(self, path: Path) -> None:
        """One rule a line, so that a new table is a readable diff."""
        parts = {key: json.dumps(value) for key, value in self.to_json().items()}
        parts["rules"] = "[" + ",".join(f"\n    {json.dumps(rule)}" for rule in self.to_json()["rules"]) + "\n  ]"
        draft = path.with_name(path.name + ".part")
        draft.write_text("{\n" + ",\n".join(f'  "{key}": {text}' for key, text in parts.items()) + "\n}\n")
        draft.replace(path)

    @staticmethod
    def load(path: Path) -> Table:
        """Raises `ValueError` for anything but a sound table of a known version."""
        try:
            stored = json.loads(path.read_text(encoding="utf-8-sig"))
            if (stored["format"], stored["version"]) != (FORMAT, VERSION):
                raise ValueError(f"it is {stored['format']} version {stored['version']}, not {FORMAT} {VERSION}")
            rules = tuple(Rule(_box(rule["guard"]), _route(rule)) for rule in stored["rules"])
            table = Table(
                stored["family"], _box(stored["domain"]), rules, _route(stored["fallback"]), stored.get("evidence", {})
            )
            problems = table.problems()
        except KeyError as missing:
            problems = [f"it lacks {missing}"]
        except (ValueError, TypeError, AttributeError) as problem:
            problems = [str(problem)]
        if problems:
            raise ValueError(f"{path} is not a usable dispatch table: {problems[0]}. `cake generalize` writes one")
        return table


@dataclass(frozen=True, eq=False)
class Family:
    """An op's routes and table for one target. `Op` describes the fields."""

    name: str
    schedules: Mapping[str, Any]
    routes: Sequence[Route]
    fallback: Route
    domain: Box
    quantities: Sequence[str] = ()
    multiples: Mapping[str, int] = field(default_factory=dict)
    settle: Callable[[Shape], Shape] = dict
    admits: Callable[[Route, Shape], bool] = lambda route, shape: True
    table_path: Path | None = None
    override: Callable[[Family, Route, Shape], Route] | None = None
    target: str | None = None

    @property
    def dimensions(self) -> list[str]:
        return [quantity for quantity in self.domain if "*" not in quantity]

    @cached_property
    def table(self) -> Table:
        """The stored table; before there is one, a table of the fallback alone."""
        if self.table_path is None or not self.table_path.exists():
            return Table(self.name, self.domain, (), self.fallback)
        return self.load_table(self.table_path)

    def load_table(self, path: Path) -> Table:
        """Raises `ValueError` unless it is a table of this family's schedules."""
        table = Table.load(path)
        for route in table.routes:
            if route.schedule not in self.schedules:
                raise ValueError(f"{path} names `{route.schedule}`, which {self.name} does not have")
        return table

    def route(self, shape: Shape, table: Table | None = None) -> Route:
        """The route that a call takes; or, given another table, the one that it alone would choose."""
        consulted = table or self.table
        route = consulted.route(shape)
        if route is not consulted.fallback and route != consulted.fallback and not self.admits(route, shape):
            route = consulted.fallback
        return self.override(self, route, shape) if self.override and not table else route

    def fingerprint(self, table: Table) -> str:
        """It changes when the IR of one of the table's routes does, which makes the table's times stale."""
        programs = (self.schedule(route).trace(target=self.target) for route in table.routes)
        return hashlib.sha256("".join(map(fingerprint, programs)).encode()).hexdigest()[:16]

    @cached_property
    def schedule(self) -> Callable[[Route], Any]:
        """A route's schedule, with its parameters set."""
        return lru_cache(None)(lambda route: self.schedules[route.schedule].with_parameters(**route.parameters))

    @cached_property
    def choose(self) -> Callable[..., Any]:
        """`family.choose(B=1, N=512, K=8192, D=48)(x, centroids, labels)`. The lookup is cached by shape."""
        return lru_cache(4096)(lambda **shape: self.schedule(self.route(shape)))


def _box(stored: Mapping[str, Sequence[int]]) -> Box:
    for quantity, bounds in stored.items():
        if not isinstance(bounds, list) or [type(bound) for bound in bounds] != [int, int]:
            raise ValueError(f"the bounds of {quantity} must be two integers, not {bounds}")
    return {quantity: (low, high) for quantity, (low, high) in stored.items()}


def _route(stored: Mapping[str, Any]) -> Route:
    return Route(str(stored["schedule"]), dict(stored["parameters"]))


def _common(box: Box, other: Box) -> Box | None:
    """The part of `box` that lies in `other`, if there is one."""
    common = dict(box)
    for quantity, (low, high) in other.items():
        common[quantity] = max(low, box[quantity][0]), min(high, box[quantity][1])
    return common if all(low <= high for low, high in common.values()) else None


def _without(box: Box, hole: Box) -> Iterator[Box]:
    """Boxes that together are `box` less `hole`."""
    if _common(box, hole) is None:
        yield box
        return
    rest = dict(box)
    for quantity, (first, last) in hole.items():
        low, high = rest[quantity]
        if low < first:
            yield {**rest, quantity: (low, first - 1)}
        if last < high:
            yield {**rest, quantity: (last + 1, high)}
        rest[quantity] = max(low, first), min(high, last)
