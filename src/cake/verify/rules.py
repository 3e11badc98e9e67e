"""The registry of static rules, and what a rule is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from cake.ir.diagnostics import Diagnostic
from cake.ir.effects import Effect
from cake.ir.facts import Facts
from cake.ir.program import Body, Instruction, Kernel, Program, RoleRegion
from cake.ir.resources import Role
from cake.targets import Target

E = TypeVar("E", bound=Effect)


@dataclass
class Subject:
    """One kernel of a program, with the analyses that rules share."""

    program: Program
    kernel: Kernel
    target: Target

    @cached_property
    def facts(self) -> Facts:
        return Facts(self.program, self.kernel)

    @cached_property
    def instructions(self) -> list[tuple[Instruction, Role | None]]:
        """Every instruction in source order, with its role, or None if the whole block runs it."""
        return list(_with_roles(self.kernel.body, None))

    def effects(self, kind: type[E]) -> Iterator[tuple[E, Instruction, Role | None]]:
        for instruction, role in self.instructions:
            for effect in instruction.effects:
                if isinstance(effect, kind):
                    yield effect, instruction, role


Rule = Callable[[Subject], Iterable[Diagnostic]]
RULES: dict[str, Rule] = {}
"""By module and name, so that loading a file again replaces its rules."""


def rule(function: Rule) -> Rule:
    """Register a function that yields the diagnostics of one kernel. It then runs before every compile."""
    RULES[f"{function.__module__}.{function.__qualname__}"] = function
    return function


def _with_roles(body: Body, role: Role | None) -> Iterator[tuple[Instruction, Role | None]]:
    for statement in body:
        if isinstance(statement, Instruction):
            yield statement, role
        for inner in statement.bodies:
            yield from _with_roles(inner, statement.role if isinstance(statement, RoleRegion) else role)
