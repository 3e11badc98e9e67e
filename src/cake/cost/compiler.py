"""What the CUDA compiler makes of the IR's arithmetic: it reorders, hoists, reuses and fuses some, and adds moves."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from cake.cost.survey import Survey, global_accesses, values_in
from cake.instructions.pipes import FOLDS_INTO, formula_cost
from cake.ir import effects
from cake.ir.effects import GlobalAccess
from cake.ir.expr import Apply, Cast, Expr, Symbol, Value, is_scalar
from cake.ir.program import Body, For, Instruction, Statement, statements


class Compiler:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.loop: For | None = None
        self._known: set[Expr] = set()
        self._changing: set[str] | None = None
        """The registers that the innermost loop changes."""

    @contextmanager
    def inside(self, body: Body, loop: Any) -> Iterator[None]:
        before = set(self._known), self._changing, self.loop
        if loop:
            self.loop = loop if isinstance(loop, For) else None
            self._changing = {
                value.name
                for part in (loop, *statements(body))
                for value in (part.index if isinstance(part, For) else None, *_written(part))
                if value
            }
        yield
        self._known, self._changing, self.loop = before

    def cost(self, instruction: Instruction) -> Any:
        """The instruction's `cost()`, corrected for its surroundings."""
        formula, result = instruction.computes, instruction.defines
        written = result or instruction.updates
        if not (formula and written):
            return Counter(instruction.cost()) + self._addressing(instruction)
        variable = len(self.survey.writers[written.name]) > 1
        if not variable and self._changing is not None and self._changing.isdisjoint(values_in([formula])):
            self._changing.discard(written.name)
            return Counter()
        if not variable and self._fuses(written.name, formula):
            return Counter()
        counts = formula_cost(written, self._new_part(formula))
        if result and result.layout and variable and not counts and getattr(formula, "layout", None) != result.layout:
            counts = dict.fromkeys(("alu", "fma"), result.slots * result.dtype.bits / 64)
        return Counter(counts)

    def _addressing(self, instruction: Instruction) -> Any:
        """The coordinates of an access to global memory, which are computed on the spot."""
        counts: Any = Counter()
        for effect in instruction.effects:
            for start in effect.window.start if isinstance(effect, GlobalAccess) else ():
                counts.update(formula_cost(Value("at", start.dtype), self._new_part(start)))
        return counts

    def _new_part(self, expr: Expr) -> Expr:
        """The expression with a symbol in place of each scalar that is at hand already."""
        if not isinstance(expr, Apply | Cast):
            return expr
        if is_scalar(expr):
            names = values_in([expr])
            if expr in self._known or (self._changing is not None and self._changing.isdisjoint(names)):
                return Symbol("known", expr.dtype)
            if all(len(self.survey.writers[name]) == 1 for name in names):
                self._known.add(expr)
        if isinstance(expr, Cast):
            return replace(expr, arg=self._new_part(expr.arg))
        return replace(expr, args=tuple(map(self._new_part, expr.args)))

    def _fuses(self, name: str, formula: Expr) -> bool:
        """Whether one operation folds into its one use: a product into a sum, or a mask into another."""
        if not isinstance(formula, Apply) or not all(
            is_scalar(arg) or len(values_in([arg])) == 1 for arg in formula.args
        ):
            return False
        uses = [use.combines_with for use in self.survey.readers.get(name, ())]
        return len(uses) == 1 and uses[0] in FOLDS_INTO.get(formula.op, ())


def is_load(instruction: Instruction) -> bool:
    """Whether it fills registers from global memory."""
    return bool(instruction.defines and global_accesses(instruction))


def loads_first(body: Body) -> Iterator[Statement]:
    """The body as ptxas orders it: between two stores or barriers, a load starts as soon as its address is known."""
    for movable, group in itertools.groupby(body, _may_move):
        run = list(group)
        depths: list[int] = []
        ready: Counter[str] = Counter()
        used: Counter[str] = Counter()
        for instruction in (each for each in run if movable and isinstance(each, Instruction)):
            reads, writes = values_in(instruction.reads), values_in(_written(instruction))
            depths.append(
                depth := max([0, *(ready[name] for name in reads + writes), *(used[name] for name in writes)])
            )
            for name in reads:
                used[name] = max(used[name], depth)
            for name in writes:
                ready[name] = depth + is_load(instruction)
        yield from (run[at] for at in sorted(range(len(run)), key=depths.__getitem__)) if movable else run


def trips_at_once(loop: For | None) -> int:
    """In an unrolled loop with no store or barrier, ptxas starts the loads of several trips together."""
    return loop.unroll if loop and loop.unroll > 1 and all(map(_may_move, loop.body)) else 1


def _may_move(statement: Statement) -> bool:
    def only_reads(effect: effects.Effect) -> bool:
        if isinstance(effect, GlobalAccess | effects.SharedAccess):
            return effect.mode == "read" and not effect.until and getattr(effect, "order", "weak") == "weak"
        return isinstance(effect, effects.Collective | effects.Aligned | effects.Precondition)

    return isinstance(statement, Instruction) and all(map(only_reads, statement.effects))


def _written(statement: Any) -> tuple[Any, ...]:
    return (statement.defines, statement.updates) if isinstance(statement, Instruction) else ()
