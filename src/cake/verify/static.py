"""The first layer: every registered rule, on every kernel. Fast enough to run before each compile."""

from __future__ import annotations

from cake.ir.diagnostics import DECLARATION, UNSUPPORTED, Diagnostic
from cake.ir.program import Program
from cake.targets import target_named
from cake.verify import dataflow, hardware  # noqa: F401  (importing them registers their rules)
from cake.verify.rules import RULES, Subject
from cake.verify.wellformed import malformations


def check_static(program: Program) -> list[Diagnostic]:
    return examine(program)[0]


def examine(program: Program) -> tuple[list[Diagnostic], list[Subject]]:
    """The diagnostics, and the kernels with what the rules have found out about them."""
    try:
        target = target_named(program.target)
    except ValueError as problem:
        return [Diagnostic(UNSUPPORTED, str(problem), program.where, "choose one of those targets")], []
    if not program.kernels:
        return [Diagnostic(DECLARATION, f"`{program}` launches nothing", program.where, "call a schedule from it")], []
    if malformed := [found for kernel in program.kernels for found in malformations(program, kernel)]:
        return malformed, []
    subjects = [Subject(program, kernel, target) for kernel in program.kernels]
    return list(
        dict.fromkeys(found for subject in subjects for check in list(RULES.values()) for found in check(subject))
    ), subjects
