"""Coded, located findings, and the catalogue of their codes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

Severity = Literal["error", "warning", "hint"]
Category = Literal["safety", "hardware", "data", "semantics", "performance"]


@dataclass(frozen=True)
class Location:
    """A line of the user's source, and the lines whose calls led to it, innermost first."""

    file: str = "<unknown>"
    line: int = 0
    callers: tuple[Location, ...] = ()

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


NOWHERE = Location()
CATALOGUE: dict[str, Code] = {}


@dataclass(frozen=True)
class Code:
    """One kind of finding. Creating it enters it in the catalogue. Codes are stable: never reuse one."""

    id: str
    category: Category
    title: str
    fix: str
    severity: Severity = "error"

    def __post_init__(self) -> None:
        known = CATALOGUE.setdefault(self.id, self)
        if known.title != self.title:
            raise ValueError(f"the code {self.id} already means {known.title!r}")


@dataclass(frozen=True)
class Diagnostic:
    code: Code
    message: str
    where: Location = NOWHERE
    fix: str = ""
    related: tuple[tuple[str, Location], ...] = ()
    """Other lines involved, each with a label: the other side of a race, the members of a wait cycle."""
    details: dict[str, Any] = field(default_factory=dict, compare=False)
    """JSON-ready facts for a repair, such as `role`, `resource`, `stage` and `shape`."""

    @property
    def severity(self) -> Severity:
        return self.code.severity

    def to_json(self) -> dict[str, Any]:
        return {
            "code": self.code.id,
            "severity": self.severity,
            "category": self.code.category,
            "message": self.message,
            "file": self.where.file,
            "line": self.where.line,
            "fix": self.fix or self.code.fix,
            "called_from": [{"file": at.file, "line": at.line} for at in self.where.callers],
            "related": [{"label": label, "file": at.file, "line": at.line} for label, at in self.related],
            **self.details,
        }

    def __str__(self) -> str:
        place = f"{self.where}: " if self.where.line else ""
        return f"{place}{self.severity}[{self.code.id}]: {self.message}\n  fix: {self.fix or self.code.fix}"


class ScheduleError(Exception):
    """A schedule was refused. `diagnostics` says why and where."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))

    def located(self, where: Location) -> ScheduleError:
        """The same error, with `where` on every diagnostic that has no line yet."""
        return ScheduleError(
            *(found if found.where.line else replace(found, where=where) for found in self.diagnostics)
        )


def error(code: Code, message: str, fix: str = "", where: Location = NOWHERE) -> ScheduleError:
    return ScheduleError(Diagnostic(code, message, where, fix))


def require(condition: object, code: Code, message: str, fix: str = "") -> None:
    if not condition:
        raise error(code, message, fix)


# E0xx: loading. E1xx: tracing and types. E2xx: hardware conformance. The verifier's rules declare their own codes.
SYNTAX = Code("E001", "semantics", "the file is not valid Python", "correct the syntax at this line")
PYTHON = Code("E002", "semantics", "Python raised an exception", "correct the Python code at this line")
TYPE = Code("E101", "data", "operand types do not fit", "convert explicitly with `.to(dtype)`")
LAYOUT = Code(
    "E102", "data", "register layouts do not fit", "give both tiles one layout, or pass one through shared memory"
)
SHAPE = Code("E103", "data", "shapes do not fit", "make the extents agree")
TRACED_BOOL = Code(
    "E104",
    "semantics",
    "Python needs a value that is only known on the GPU",
    "use `cake.when`, `cake.where` or `cake.range`, and `&`, `|`, `~` for logic",
)
LOOP_CARRIED = Code(
    "E105",
    "semantics",
    "a Python name carries state around a run-time loop",
    "create a `cake.var` before the loop and update it with `.set(...)`",
)
LOOP_EXIT = Code(
    "E106",
    "semantics",
    "a run-time loop was left early",
    "guard the rest of the body with `cake.when`, or loop with `cake.repeat_while`",
)
SCOPE = Code(
    "E107",
    "semantics",
    "a value is used outside its role or region",
    "create a `cake.var` in the outer region and `.set(...)` it; between roles, use shared memory",
)
DECLARATION = Code(
    "E108",
    "semantics",
    "a declaration is missing or out of place",
    "declare roles, buffers, barriers and the grid at the top of the schedule",
)
REQUIREMENT = Code(
    "E109", "semantics", "a requirement of the schedule does not hold", "choose parameters or a shape that meet it"
)
UNSUPPORTED = Code(
    "E201", "hardware", "the target lacks this instruction", "use the alternative named, or a newer target"
)
FORM = Code("E202", "hardware", "the instruction has no such form", "use a shape and type that the instruction admits")
ALIGNMENT = Code("E203", "hardware", "an address is not aligned", "align the offset, stride or start")
