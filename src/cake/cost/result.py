"""What estimates and profiles say."""

from __future__ import annotations

from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal

from cake.cost.calibration import Calibration
from cake.ir.diagnostics import Location


def as_json(item: Any) -> Any:
    """Dataclasses as dictionaries, with each `where` spread into `file` and `line`."""
    if isinstance(item, Location):
        return {"file": item.file, "line": item.line}
    if is_dataclass(item):
        document = {each.name: as_json(getattr(item, each.name)) for each in fields(item) if each.repr}
        return {**document.pop("where", {}), **document}
    if isinstance(item, dict):
        return {key: as_json(value) for key, value in item.items()}
    if isinstance(item, tuple | list):
        return [as_json(part) for part in item]
    return float(f"{item:.6g}") if isinstance(item, float) else item


@dataclass(frozen=True)
class Hint:
    cause: str
    message: str
    fix: str
    where: Location
    gain: float
    """The share of the program's time that would go if the cause did."""
    gain_us: float | None

    def to_json(self) -> dict[str, Any]:
        return as_json(self)

    def __str__(self) -> str:
        gain = f"{self.gain:.0%}" + (f", {self.gain_us:.3g} us" if self.gain_us is not None else "")
        return f"{self.where}: {self.cause} (up to {gain}): {self.message}\n  fix: {self.fix}"


@dataclass(frozen=True)
class Entry:
    """The part of a team's time that goes to one line."""

    team: str
    kind: Literal["wait", "work"]
    name: str
    """What is waited for, or what the work is."""
    where: Location
    share: float
    count: float


@dataclass(frozen=True)
class Span:
    team: str
    kind: Literal["wait", "work"]
    name: str
    where: Location
    start_us: float
    end_us: float


@dataclass(frozen=True)
class KernelEstimate:
    name: str
    time_us: float | None
    floor_us: float | None
    """The time of the busiest resource, were its work spread evenly over the device."""
    bottleneck: str
    utilization: dict[str, float]
    blocks: int
    blocks_per_sm: int
    waves: float
    counts: dict[str, float]
    lines: tuple[Entry, ...]
    timeline: tuple[Span, ...]
    """The start of the busiest block's run; empty without a calibration."""


@dataclass(frozen=True)
class Estimate:
    program: str
    target: str
    shape: dict[str, int | float]
    time_us: float | None
    """None where the target has no calibration."""
    floor_us: float | None
    bottleneck: str
    hints: tuple[Hint, ...]
    assumptions: tuple[str, ...]
    """What was guessed, because it depends on data."""
    kernels: tuple[KernelEstimate, ...]
    calibration: Calibration | None

    def to_json(self) -> dict[str, Any]:
        """Everything but the timelines and the calibration's rates."""
        kernels = [as_json({**vars(kernel), "timeline": ()}) for kernel in self.kernels]
        document = {**as_json({**vars(self), "kernels": ()}), "kernels": kernels}
        for kernel in kernels:
            del kernel["timeline"]
        if self.calibration:
            del document["calibration"]["rates"]
        return document
