"""What the harness has learned: a numbered list of changes, of which each run keeps a frozen copy."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import cake
from cake.cost import Estimate
from cake.evolve.learn import features
from cake.evolve.learn.tactics import BUILT_IN, Tactic
from cake.evolve.modules import write_file
from cake.ir.diagnostics import Diagnostic
from cake.ir.node import Node
from cake.ir.program import Instruction, Program
from cake.targets import target_named
from cake.verify import Report, Subject

FORMAT, VERSION = "cake-harness", 2
"""Version 1 had no features, `moves` or margins. It is read as it is."""
SHIPPED = Path(__file__).with_name("shipped.json")
NONE = Path("none")
"""As a harness's folder: nothing learned, not even what the package ships."""
MARGINS = ("settings", "sources", "times", "ties")
Kind = Literal["rule", "primitive", "calibration", "tactic"]
KINDS = ("rule", "primitive", "calibration", "tactic")


@dataclass(frozen=True)
class Change:
    kind: Kind
    name: str
    body: Any
    """A rule or a primitive is Python source. A calibration or a tactic is a dictionary."""
    reason: str = ""

    def validate(self) -> None:
        """Raises `ValueError` for a body that would fail only later, on some candidate."""
        try:
            if self.kind in ("rule", "primitive"):
                compile(self.body, f"{self.name}.py", "exec", dont_inherit=True)
            elif self.kind == "tactic":
                Tactic(name=self.name, **self.body)
            elif self.kind != "calibration":
                raise ValueError(f"the kinds are {', '.join(KINDS)}")
            else:
                _validate_calibration(self.body)
        except (KeyError, ValueError, TypeError, AttributeError, SyntaxError) as problem:
            raise ValueError(f"the {self.kind} `{self.name}` is damaged: {cause_of(problem)}") from None


def _validate_calibration(body: dict[str, Any]) -> None:
    for term in body["terms"]:
        if not (isinstance(term["when"], dict) and 0 < term["factor"] < math.inf):
            raise ValueError("each term needs a table `when` and a positive `factor`")
        features.require_ranges(term["when"], features.NAMES)
        if term.get("per", features.NAMES[0]) not in features.NAMES:
            raise ValueError(f"`per` is not one of the features {', '.join(features.NAMES)}")
    margin = body.get("margin")
    if margin is not None and not (margin["target"] and margin["among"] in MARGINS and margin["ratio"] >= 1):
        raise ValueError(f"a margin needs a `target`, `among` one of {', '.join(MARGINS)}, and a `ratio` of 1 or more")


def cause_of(problem: Exception) -> str:
    return f"it lacks the key {problem}" if isinstance(problem, KeyError) else str(problem)


@dataclass(frozen=True)
class Harness:
    version: int = 0
    changes: tuple[Change, ...] = field(default=())

    def to_json(self) -> dict[str, Any]:
        changes = [vars(change) for change in self.changes]
        return {"format": FORMAT, "version": VERSION, "harness": self.version, "changes": changes}

    @staticmethod
    def from_json(document: dict[str, Any]) -> Harness:
        if document.get("format") != FORMAT or document.get("version") not in range(1, VERSION + 1):
            raise ValueError(f"this release reads harnesses of format {FORMAT}, versions 1 to {VERSION}")
        changes = tuple(Change(**change) for change in document["changes"])
        for change in changes:
            change.validate()
        return Harness(document["harness"], changes)

    def with_change(self, change: Change, version: int = 0) -> Harness:
        """A change replaces an earlier one of its kind and name."""
        kept = (old for old in self.changes if (old.kind, old.name) != (change.kind, change.name))
        return Harness(version, (*kept, change))

    def of_kind(self, kind: Kind) -> list[Change]:
        return [change for change in self.changes if change.kind == kind]

    @property
    def modules(self) -> dict[str, str]:
        return {change.name: change.body for change in self.of_kind("primitive")}

    @property
    def own_modules(self) -> dict[str, str]:
        """Those that the package does not ship, so that a schedule needs them beside it."""
        given = [change for change in self.of_kind("primitive") if change in shipped().changes]
        return {change.name: change.body for change in self.of_kind("primitive") if change not in given}

    @property
    def tactics(self) -> list[Tactic]:
        return [*(Tactic(name=change.name, **change.body) for change in self.of_kind("tactic")), *BUILT_IN]

    def define_primitives(self) -> None:
        """Before IR that uses them is loaded."""
        for name, source in self.modules.items():
            module = module_of(name, source)
            # Another harness's primitive of this name may have been defined since.
            Node.registry.update({cls.__name__: cls for cls in instructions_in(module)})

    def extend_language(self) -> None:
        """Make each primitive a name of `cake`, for the schedules that this process traces."""
        cake._primitives = {name: getattr(module_of(name, source), name) for name, source in self.modules.items()}

    def check(self, program: Program) -> Iterator[Diagnostic]:
        for change in self.of_kind("rule"):
            for kernel in program.kernels:
                subject = Subject(program, kernel, target_named(program.target))
                try:
                    yield from module_of(change.name, change.body).check(subject)
                except Exception as problem:
                    raise RuntimeError(f"the learned rule `{change.name}` failed: {problem!r}") from problem

    def advise(self, program: Program) -> Iterator[Diagnostic]:
        """`check`, of a schedule that someone wrote. They did not accept the package's rules, so those only warn."""
        for change in self.of_kind("rule"):
            for found in Harness(changes=(change,)).check(program):
                is_given = change in shipped().changes
                yield replace(found, code=replace(found.code, severity="warning")) if is_given else found

    def amend(self, report: Report, program: Program) -> Report:
        """The verifier's report, with what the learned rules find in a program that it accepts."""
        amended = replace(report, diagnostics=(*report.diagnostics, *(() if report.errors else self.advise(program))))
        return replace(amended, verdict="error") if amended.errors else amended

    def calibrated(
        self, time_us: float, program: Program, bottleneck: str, known: features.Features | None = None
    ) -> float:
        """The cost model's time, corrected by each term whose conditions the program and its `known` features meet.

        A factor `per` a feature is raised to that feature's value.
        Terms that were fitted to this very program replace the `general` ones, which were learned from others.
        """
        facts = {**conditions_of(program, bottleneck), **(known or {})}
        terms = [term for change in self.of_kind("calibration") for term in change.body["terms"]]
        met = [term for term in terms if features.meets(term["when"], facts)]
        if any("program" in term["when"] for term in met):
            met = [term for term in met if "program" in term["when"] or not term.get("general")]
        powers = [(known or {}).get(term["per"], 0) if "per" in term else 1 for term in met]
        return time_us * math.prod(term["factor"] ** power for term, power in zip(met, powers, strict=True))

    def corrected(self, found: Estimate, program: Program) -> Estimate:
        """The estimate with its time calibrated, which its assumptions then say."""
        if not (found.time_us and self.of_kind("calibration")):
            return found
        time_us = self.calibrated(found.time_us, program, found.bottleneck, features.features_of(program, found))
        note = f"the model's {found.time_us:.1f} us is corrected by a learned calibration; `cake learn` lists them"
        return replace(found, time_us=time_us, assumptions=(*found.assumptions, *[note] * (time_us != found.time_us)))

    def margins(self, target: str) -> dict[str, float]:
        """The ratios that decide which candidates are worth a measurement, by what each is `among`."""
        every = [change.body.get("margin") for change in self.of_kind("calibration")]
        return {each["among"]: each["ratio"] for each in every if each and each["target"] == target}


def conditions_of(program: Program, bottleneck: str) -> dict[str, str]:
    """What a calibration's terms may depend on."""
    parameters = {f"parameter {name}": value for name, value in program.parameters}
    return {"program": program.name, "target": program.target, "bottleneck": bottleneck, **parameters}


@cache
def shipped() -> Harness:
    """What `benchmarks/learning/ship.py` took through the gate."""
    return Harness.from_json(json.loads(SHIPPED.read_bytes()))


@cache
def module_of(name: str, source: str) -> ModuleType:
    module = sys.modules[f"cake_learned_{name}"] = ModuleType(f"cake_learned_{name}")
    exec(compile(source, f"{name}.py", "exec", dont_inherit=True), vars(module))
    return module


def instructions_in(module: ModuleType) -> list[type[Instruction]]:
    own = [item for item in vars(module).values() if isinstance(item, type) and item.__module__ == module.__name__]
    return [cls for cls in own if issubclass(cls, Instruction)]


class Versions:
    """A folder with every accepted version of a harness. Version 0 adds nothing to what the package ships."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or Path(os.environ.get("CAKE_HARNESS") or "cake-harness")

    @property
    def numbers(self) -> list[int]:
        return sorted(int(path.stem) for path in self.folder.glob("versions/*.json") if path.stem.isdigit())

    def in_force(self) -> Harness:
        """What the package ships, with the newest version laid over it."""
        if self.folder == NONE:
            return Harness()
        harness, own = shipped(), self.load()
        for change in own.changes:
            harness = harness.with_change(change)
        return Harness(own.version, harness.changes)

    def load(self, number: int | None = None) -> Harness:
        number = max(self.numbers, default=0) if number is None else number
        if number and number not in self.numbers:
            raise ValueError(f"{self.folder} has no version {number}; it has {', '.join(map(str, [0, *self.numbers]))}")
        path = self.folder / "versions" / f"{number}.json"
        try:
            return Harness.from_json(json.loads(path.read_bytes())) if number else Harness()
        except (ValueError, KeyError, TypeError, AttributeError) as problem:
            raise ValueError(f"{path} cannot be read: {cause_of(problem)}") from None

    def require_folder(self) -> None:
        if self.folder == NONE:
            raise ValueError("the harness `none` learns nothing: name a folder")

    def commit(self, changes: tuple[Change, ...]) -> Harness:
        """Versions are only ever added: a rollback is a new version with an old one's changes."""
        self.require_folder()
        harness = Harness(max(self.numbers, default=0) + 1, changes)
        path = self.folder / "versions" / f"{harness.version}.json"
        partial = path.with_suffix(f".{os.getpid()}")
        write_file(partial, json.dumps(harness.to_json(), indent=2) + "\n")
        try:
            path.hardlink_to(partial)  # Unlike a rename, this fails if another process took the number.
        finally:
            partial.unlink()
        return harness
