"""Reductions whose partial results threads keep on their own and merge later, with `Rows` or `Columns`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from cake.ir.dtypes import DType, f32, i32
from cake.ir.layout import Layout
from cake.language.control import lane
from cake.language.functions import exp2, maximum, rcp, warp_scan, where
from cake.language.tiles import from_regs, full, var
from cake.language.values import Tile, Traced, elementwise, shuffle

if TYPE_CHECKING:
    from cake.helpers.spans import Span

Fields = Sequence[Any]
"""An accumulator's state: traced scalars or tiles, or the numbers that they start as."""


class Accumulator:
    """One result in each thread or, with a `layout`, one for each element of a tile."""

    def __init__(self, layout: Layout | None, *fields: tuple[DType, float]) -> None:
        self.identity = [initial for _, initial in fields]
        self.fields = [full(dtype, layout, initial) if layout else var(initial, dtype) for dtype, initial in fields]

    def add(self, values: Traced, span: Span) -> None:
        """Take in the values of all of this thread's columns."""
        self.merge(self._folded(span.spread(values), span))

    def add_each(self, values: Traced, position: Traced) -> None:
        """Take in one more value for each result."""
        self.merge(self._single(values, position))

    def merge(self, other: Fields) -> None:
        self.set(self._merged(self.fields, other))

    def merge_lanes(self, first: int, stop: int) -> None:
        """Merge with the lanes of the warp whose numbers differ in the bits from `first` up to `stop`."""
        for bit in _bits(first, stop):
            self.merge([shuffle(field, xor=bit) for field in self.fields])

    def set(self, fields: Fields) -> None:
        for field, value in zip(self.fields, [var(value) for value in fields], strict=True):
            field.set(value)

    def _folded(self, values: Tile, span: Span) -> Fields:
        raise NotImplementedError

    def _single(self, values: Traced, position: Traced) -> Fields:
        raise NotImplementedError

    def _merged(self, ours: Fields, theirs: Fields) -> Fields:
        raise NotImplementedError


def _bits(first: int, stop: int) -> list[int]:
    return [bit for bit in (1, 2, 4, 8, 16) if first <= bit < stop]


def _across(op: str, value: Any, first: int, stop: int) -> Any:
    for bit in _bits(first, stop):
        value = elementwise(op, value, shuffle(value, xor=bit))
    return value


def _fold(op: str, values: Tile) -> Any:
    return values.fold(op, 1).regs[0]


def _extreme(dtype: DType, largest: bool) -> float:
    return (-math.inf, math.inf)[largest] if dtype.is_float else dtype.limits[largest]


class _Simple(Accumulator):
    def __init__(self, op: str, dtype: DType, layout: Layout | None, initial: float) -> None:
        super().__init__(layout, (dtype, initial))
        self.op, (self.value,) = op, self.fields

    def scan(self, values: Traced, span: Span) -> Tile:
        """The running results at this thread's columns, where one warp sweeps along the row."""
        registers, results = list(span.masked(span.spread(values), self.identity[0]).regs), []
        for first in range(0, len(registers), span.run):
            own = list(itertools.accumulate(registers[first : first + span.run], partial(elementwise, self.op)))
            so_far = elementwise(self.op, self.value, warp_scan(self.op, own[-1]))
            before = where(lane() == 0, self.value, shuffle(so_far, up=1))
            results += [elementwise(self.op, before, each) for each in own]
            self.value.set(shuffle(so_far, lane=31))
        return from_regs(values.dtype, span.layout, results)

    def _folded(self, values: Tile, span: Span) -> Fields:
        return [_fold(self.op, span.masked(values, self.identity[0]))]

    def _single(self, values: Traced, position: Traced) -> Fields:
        return [values]

    def _merged(self, ours: Fields, theirs: Fields) -> Fields:
        return [elementwise(self.op, ours[0], theirs[0])]


class Sum(_Simple):
    """Its result is `value`, as for `Prod`, `Max` and `Min`."""

    def __init__(self, dtype: DType, layout: Layout | None = None) -> None:
        super().__init__("add", dtype, layout, 0)


class Prod(_Simple):
    def __init__(self, dtype: DType, layout: Layout | None = None) -> None:
        super().__init__("mul", dtype, layout, 1)


class Max(_Simple):
    """A NaN wins, as in PyTorch."""

    def __init__(self, dtype: DType, layout: Layout | None = None) -> None:
        super().__init__("max_nan" if dtype.is_float else "max", dtype, layout, _extreme(dtype, False))


class Min(_Simple):
    def __init__(self, dtype: DType, layout: Layout | None = None) -> None:
        super().__init__("min_nan" if dtype.is_float else "min", dtype, layout, _extreme(dtype, True))


class ArgMax(Accumulator):
    """`position` is that of the first NaN, or else of the first greatest value."""

    wins: ClassVar[str] = "gt"

    def __init__(self, dtype: DType, layout: Layout | None = None) -> None:
        super().__init__(layout, (dtype, _extreme(dtype, self.wins == "lt")), (i32, 0 if layout else i32.limits[1]))
        self.value, self.position = self.fields

    def add_each(self, values: Traced, position: Traced) -> None:
        """Positions rise, so a tie changes nothing. If no value beats the initial one, 0 is the right position."""
        better = ~elementwise("le" if self.wins == "gt" else "ge", values, self.value) & (self.value == self.value)
        self.set((where(better, values, self.value), where(better, position, self.position)))

    def _folded(self, values: Tile, span: Span) -> Fields:
        op = {"gt": "max", "lt": "min"}[self.wins] + "_nan" * values.dtype.is_float
        best = _fold(op, span.masked(values, self.identity[0]))
        positions = where((values == best) | (values != values), span.index, self.identity[1])
        return best, _fold("min", span.masked(positions, self.identity[1]))

    def _merged(self, ours: Fields, theirs: Fields) -> Fields:
        (a, at), (b, other) = ours, theirs
        tie = (a == b) | ((a != a) & (b != b))
        better = (tie & (other < at)) | (~tie & (elementwise(self.wins, b, a) | (b != b)))
        return where(better, b, a), where(better, other, at)


class ArgMin(ArgMax):
    wins = "lt"


_LOWEST = -3.4028234663852886e38
"""float32's, which masks use."""


def _decay(values: Any, peak: Any) -> Any:
    """exp(values - peak), which is 0 rather than NaN while every value so far is -inf."""
    return exp2((values - maximum(peak, _LOWEST)) * math.log2(math.e))


class SumExp(Accumulator):
    """Online softmax in f32: the `peak`, and the `value` of the sum of exp(x - peak).

    With `weights`, it takes that many more values beside each x, and `weighted` has their sums times exp(x - peak).
    """

    def __init__(self, layout: Layout | None = None, *, weights: int = 0) -> None:
        super().__init__(layout, (f32, -math.inf), *[(f32, 0)] * (1 + weights))
        self.peak, self.value, *self.weighted = self.fields

    def add(self, values: Traced, span: Span, *weights: Traced) -> None:
        tile = span.masked(span.spread(values), -math.inf)
        peak = elementwise("max_nan", self.peak, _fold("max_nan", tile))
        shrink = _decay(self.peak, peak)
        earlier, exps = [each * shrink for each in self.fields[1:]], _decay(tile, peak)
        terms = [exps, *(exps * span.masked(span.spread(each), 0) for each in weights)]
        self.set((peak, *(total + _fold("add", term) for total, term in zip(earlier, terms, strict=True))))

    def add_each(self, values: Traced, position: Traced, *weights: Traced) -> None:
        self.merge((values, 1.0, *weights))

    def merge_lanes(self, first: int, stop: int) -> None:
        if first < stop:
            peak = _across("max_nan", self.peak, first, stop)
            shrink = _decay(self.peak, peak)
            self.set((peak, *(_across("add", each * shrink, first, stop) for each in self.fields[1:])))

    def _merged(self, ours: Fields, theirs: Fields) -> Fields:
        peak = elementwise("max_nan", ours[0], theirs[0])
        own, other = _decay(ours[0], peak), _decay(theirs[0], peak)
        return peak, *(a * own + b * other for a, b in zip(ours[1:], theirs[1:], strict=True))


class Moments(Accumulator):
    """One pass in f32, without cancellation, for the `mean` and the `value` of the sum of (x - mean)²."""

    def __init__(self, layout: Layout | None = None) -> None:
        super().__init__(layout, (f32, 0), (f32, 0), (f32, 0))
        self.count, self.mean, self.value = self.fields

    def add_each(self, values: Traced, position: Traced) -> None:
        count, gap = _shared_count(self.count) + 1, values - self.mean
        mean = self.mean + gap * rcp(count)
        self.set((count, mean, self.value + gap * (values - mean)))

    def merge_lanes(self, first: int, stop: int) -> None:
        if first < stop:
            own = _shared_count(self.count)
            count = _across("add", own, first, stop)
            mean = _across("add", own * self.mean, first, stop) * rcp(maximum(count, 1))
            gap = self.mean - mean
            self.set((count, mean, _across("add", self.value + own * gap * gap, first, stop)))

    def _folded(self, values: Tile, span: Span) -> Fields:
        count = _fold("add", span.masked(full(f32, span.layout, 1), 0))
        mean = _fold("add", span.masked(values, 0)) * rcp(maximum(count, 1))
        centred = span.masked(values - mean, 0)
        return count, mean, _fold("add", centred * centred)

    def _merged(self, ours: Fields, theirs: Fields) -> Fields:
        own, other = _shared_count(ours[0]), _shared_count(theirs[0])
        count, gap = own + other, theirs[1] - ours[1]
        step = gap * (other * rcp(maximum(count, 1)))
        return count, ours[1] + step, ours[2] + theirs[2] + own * step * gap


def _shared_count(count: Any) -> Any:
    """All the results that a thread holds have taken in equally many values."""
    return count.regs[0] if isinstance(count, Tile) else count
