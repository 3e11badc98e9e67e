"""The three layers, put together."""

from __future__ import annotations

from cake.ir.program import Program
from cake.verify.report import Report
from cake.verify.static import check_static


def check(program: Program) -> Report:
    found = tuple(check_static(program))
    if any(each.severity == "error" for each in found):
        return Report("error", found)
    return Report("incomplete", found, not_analyzed=("races and deadlocks",))
