"""Positions in tensors, as sums of digits of loop variables. Views are arithmetic on these, and move no data."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from cake.frontends.graph import Node
from cake.frontends.sizes import Dynamic, Shape, Size, concrete, factor_of, names_of, quotient, strides

_TRIAL_SIZES = ((1,), (2,), (10007, 3), (3, 10007))
"""Bounds are low-degree polynomials of the dynamic dimensions, and are compared at these values of them."""


@dataclass(frozen=True)
class Variable:
    """Counts from 0 up to `extent`. With `data`, it is the value of that node: an index that was read from a tensor."""

    name: str
    extent: Size
    data: Node | None = None

    @property
    def index(self) -> Index:
        return Index.of([(Digit(self, 1, self.extent), 1)])


@dataclass(frozen=True)
class Digit:
    """`source // divisor % extent`. The source is an index only where it could not be divided term by term."""

    source: Variable | Index
    divisor: Size
    extent: Size | None
    is_padded: bool = False
    """Wherever the `%` changes it, padding is used in place of the element."""

    @property
    def wraps(self) -> bool:
        """Whether the `%` does anything."""
        top = isinstance(self.source, Variable) and self.divisor * (self.extent or 0) == self.source.extent
        return self.extent is not None and not top


Term = tuple[Digit | None, Size]
"""A digit, or None for the number 1, and its stride."""


@dataclass(frozen=True)
class Index:
    terms: tuple[Term, ...] = ()

    @staticmethod
    def of(terms: Iterable[Term]) -> Index:
        """The sum, in a form that is the same for equal sums of digits."""
        factors: Counter[tuple[Digit | None, tuple[str, ...]]] = Counter()
        for digit, stride in terms:
            if digit and isinstance(digit.source, Index) and (digit.divisor, digit.extent) == (1, None):
                for inner, step in digit.source.terms:
                    factors[inner, names_of(stride * step)] += factor_of(stride * step)
            elif not digit or digit.extent != 1:
                factors[digit, names_of(stride)] += factor_of(stride)
        kept: list[Term] = [(digit, Dynamic(names, n) if names else n) for (digit, names), n in factors.items() if n]
        for low, stride in kept:
            for high, step in kept if low and low.extent else ():
                assert low and low.extent
                if high and (high.source, high.divisor, step) == (
                    low.source,
                    low.divisor * low.extent,
                    stride * low.extent,
                ):
                    joined = Digit(low.source, low.divisor, high.extent and low.extent * high.extent)
                    return Index.of([(joined, stride), *(t for t in kept if t not in ((low, stride), (high, step)))])
        return Index(tuple(sorted(kept, key=_largest_first)))

    def __add__(self, other: Index | Size) -> Index:
        return Index.of([*self.terms, *(other.terms if isinstance(other, Index) else [(None, other)])])

    def __mul__(self, by: Size) -> Index:
        return Index.of((digit, stride * by) for digit, stride in self.terms)

    def __divmod__(self, by: Size) -> tuple[Index, Index]:
        high: list[Term] = []
        low: list[Term] = []
        for digit, stride in self.terms:
            fits = quotient(by, stride) if factor_of(stride) > 0 else None
            if (whole := quotient(stride, by)) is not None:
                high.append((digit, whole))
            elif not digit and names_of(stride) == names_of(by):
                times, left = divmod(factor_of(stride), factor_of(by))
                high.append((None, times))
                low.append((None, Dynamic(names_of(by), left) if names_of(by) else left))
            elif digit and fits and _can_split(digit, fits):
                above = digit.extent and quotient(digit.extent, fits)
                high.append((Digit(digit.source, digit.divisor * fits, above), 1))
                low.append((digit if above == 1 else Digit(digit.source, digit.divisor, fits), stride))
            else:
                low.append((digit, stride))
        rest = Index.of(low)
        if rest.within(0, by):
            return Index.of(high), rest
        return Index.of([*high, (Digit(rest, by, None), 1)]), Index.of([(Digit(rest, 1, by), 1)])

    def substituted(self, variable: Variable, value: Index) -> Index:
        total = Index()
        for digit, stride in self.terms:
            if digit and variable in _variables(digit):
                source = digit.source.substituted(variable, value) if isinstance(digit.source, Index) else value
                source = divmod(source, digit.divisor)[0]
                total += (divmod(source, digit.extent)[1] if digit.extent and digit.wraps else source) * stride
            else:
                total += Index(((digit, stride),))
        return total

    def into_padding(self) -> Index:
        """Without the remainders that only keep it inside a padded tensor."""
        return Index.of(
            (Digit(digit.source, 1, None) if digit and digit.is_padded else digit, stride)
            for digit, stride in self.terms
        )

    def within(self, start: Size, stop: Size) -> bool:
        """Whether it is always in this range."""
        for trial in _TRIAL_SIZES:
            sizes = _cycling(trial)
            least, most = self.bounds(sizes)
            if least < concrete(start, sizes) or most >= concrete(stop, sizes):
                return False
        return True

    def bounds(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        """The least and the greatest value."""
        ends = []
        for digit, stride in self.terms:
            if not digit:
                span = [1, 1]
            elif digit.extent:
                span = [0, concrete(digit.extent, sizes) - 1]
            else:
                assert isinstance(digit.source, Index)
                span = [end // concrete(digit.divisor, sizes) for end in digit.source.bounds(sizes)]
            ends.append(sorted(end * concrete(stride, sizes) for end in span))
        return sum(least for least, _ in ends), sum(most for _, most in ends)

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return frozenset(variable for digit, _ in self.terms for variable in _variables(digit))

    @property
    def is_plain(self) -> bool:
        """Whether every digit is one of a variable."""
        return all(not digit or isinstance(digit.source, Variable) for digit, _ in self.terms)

    def digits(self, variable: Variable) -> Iterator[tuple[Digit, Size]]:
        """The terms that depend on it."""
        return ((digit, stride) for digit, stride in self.terms if digit and variable in _variables(digit))

    def run(self, variable: Variable, stride: int) -> int:
        """The largest n such that the index moves by `stride`, 0 or 1, with each step within aligned runs of n steps.

        0 means that it does so all the way.
        """
        length, moving = 0, 0
        for digit, step in self.digits(variable):
            inner = 0
            if isinstance(digit.source, Index):
                if digit.source.run(variable, 0) != 1:
                    length = math.gcd(length, digit.source.run(variable, 0))
                    continue
                inner = digit.source.aligned_run(variable)
            if digit.divisor != 1:
                length = math.gcd(length, inner, factor_of(digit.divisor))
            elif step == 1:
                length, moving = math.gcd(length, inner, factor_of(digit.extent or 0) * digit.wraps), moving + 1
            else:
                return 1
        return length if moving == stride else 1

    def aligned_run(self, variable: Variable) -> int:
        """Like `run` with a stride of 1, where each run also starts at a multiple of its length."""
        moving = [(digit, stride) for digit, stride in self.digits(variable) if (digit.divisor, stride) == (1, 1)]
        others = [factor_of(stride) for digit, stride in self.terms if (digit, stride) not in moving]
        return math.gcd(self.run(variable, 1), *others)


def _can_split(digit: Digit, at: Size) -> bool:
    return bool(quotient(digit.extent, at)) if digit.extent else not Index(((digit, 1),)).within(0, at)


def _variables(digit: Digit | None) -> Iterable[Variable]:
    return () if not digit else digit.source.variables if isinstance(digit.source, Index) else (digit.source,)


def _cycling(values: Sequence[int]) -> dict[str, int]:
    sizes: dict[str, int] = defaultdict(lambda: values[len(sizes) % len(values)])
    return sizes


def _largest_first(term: Term) -> tuple[bool, int, int, str]:
    digit, stride = term
    return not digit, -len(names_of(stride)), -abs(factor_of(stride)), repr(term)


def flatten(coordinates: Sequence[Index], shape: Shape) -> Index:
    """The offset of an element in a contiguous tensor."""
    pairs = zip(coordinates, strides(shape), strict=True)
    return Index.of((digit, step * stride) for index, stride in pairs for digit, step in index.terms)


def unflatten(offset: Index, shape: Shape) -> list[Index]:
    coordinates = []
    for extent in reversed(shape[1:]):
        offset, coordinate = divmod(offset, extent)
        coordinates.append(coordinate)
    return [offset if shape[0] != 1 else Index(), *reversed(coordinates)] if shape else []


def through_view(view: Node, offset: Index) -> Index:
    """The offset in `view.inputs[0]` of the element at this offset in one of `graph.VIEWS`."""
    if view.op == "reshape":
        return offset
    shape, at = view.inputs[0].shape, unflatten(offset, view.shape)
    if view.op == "broadcast":
        at = [Index() if extent == 1 else index for index, extent in zip(at, shape, strict=True)]
    elif view.op == "permute":
        at = [at[view.detail.index(axis)] for axis in range(len(shape))]
    elif view.op == "windows":
        (axis, step, dilation), within = view.detail, at.pop()
        at[axis] = at[axis] * step + within * dilation
    else:
        axis, start, step = view.detail
        at[axis] = at[axis] * step + start
    return flatten(at, shape)
