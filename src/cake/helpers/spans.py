"""A thread's share of a row, as a private tile, and the loads and stores that move it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cake.ir.dtypes import DType, boolean, f32, i32
from cake.language.functions import where
from cake.language.tensors import Tensor
from cake.language.tiles import concatenate, from_regs, full, private
from cake.language.values import Scalar, Tile, Traced, as_expr

Int = Scalar | int
Mask = Scalar | bool
At = Callable[..., Sequence[Int]]
"""Gives a tensor's coordinates for a column."""


def both(a: Mask, b: Mask) -> Mask:
    return b if a is True else a if b is True else a & b


def _widened(value: Any) -> Any:
    return value.to(f32) if value.dtype.is_float and value.dtype.bits < 32 else value


class Run(NamedTuple):
    """Consecutive columns that one access moves."""

    col: Scalar
    inside: Mask
    width: int


class Span:
    """Runs of `run` columns each. Nothing is stored unless `writes` holds."""

    def __init__(self, runs: Sequence[Run], run: int, writes: Mask = True) -> None:
        self.runs, self.run, self.writes = runs, run, writes
        self.layout = private(len(runs) * run)
        self.trip: Int = 0
        """Its number in a sweep."""

    @property
    def index(self) -> Tile:
        """Each element's column."""
        return from_regs(i32, self.layout, [each.col + at for each in self.runs for at in range(self.run)])

    def spread(self, value: Traced) -> Tile:
        return value if isinstance(value, Tile) else full(value.dtype, self.layout, value)

    def masked(self, values: Tile, other: float) -> Tile:
        """The values, with `other` for the elements that lie outside the row."""
        inside = [each.inside if at < each.width else False for each in self.runs for at in range(self.run)]
        if all(each is True for each in inside):
            return values
        return where(from_regs(boolean, self.layout, inside), values, other)

    def load(
        self, tensor: Tensor, *row: Int, at: At | None = None, indices: Sequence[Tile] = (), streaming: bool = False
    ) -> Tile:
        """`tensor[*row, col]`, or `tensor[at(col, *indices)]`, which must advance along the last axis in a run."""
        parts = []
        for number, each in enumerate(self.runs):
            own = [index.regs[number * self.run] for index in indices]
            view, place = (tensor, at(each.col, *own)) if at and own else self.place(tensor, row, at, each)
            layout = private(each.width) if each.width > 1 else None
            parts.append(view.load(layout, at=place, mask=each.inside, streaming=streaming))
        return self.joined(tensor.dtype, parts)

    def repeat(self, tensor: Tensor, at: At) -> Tile:
        """`tensor[at(col)]`, which must be one element for a whole run.

        Like `vector` and `gather`, this gives narrow floats as f32, which saves packing them into registers.
        """
        values = [tensor.load(at=at(each.col), mask=each.inside) for each in self.runs]
        return self._assembled([value for value in map(_widened, values) for _ in range(self.run)])

    def vector(self, tensor: Tensor, at: At, width: int, lines: int = 1) -> list[Sequence[Scalar]]:
        """For strides, reversals and windows: `width` elements of `lines` lines from `at(col)` on, each with a value
        for each run."""
        layout = private(width, lines) if width * lines > 1 else None
        loaded = [_widened(tensor.load(layout, at=at(each.col), mask=each.inside)) for each in self.runs]
        return list(zip(*(each.regs if layout else [each] for each in loaded), strict=True))

    def arrange(self, *elements: Sequence[Scalar]) -> Tile:
        """The tile whose runs each consist of these elements of vectors."""
        return self._assembled([value for run in zip(*elements, strict=True) for value in run])

    def gather(self, tensor: Tensor, at: At, *indices: Tile) -> Tile:
        """`tensor[at(col, *indices)]`, element by element."""
        values = [
            tensor.load(at=at(each.col + step, *(index.regs[slot] for index in indices)), mask=inside)
            for slot, each, step, inside in self._elements()
        ]
        return self._assembled([_widened(value) for value in values])

    def store(
        self,
        tensor: Tensor,
        values: Traced,
        *row: Int,
        at: At | None = None,
        mask: Mask = True,
        streaming: bool = False,
    ) -> None:
        """The counterpart of `load`."""
        tile, mask = self.spread(values), both(self.writes, mask)
        for number, each in enumerate(self.runs):
            view, place = self.place(tensor, row, at, each)
            first = number * self.run
            part = tile[:, first : first + each.width] if each.width > 1 else tile.regs[first]
            view.store(part, at=place, mask=both(mask, each.inside), streaming=streaming)

    def scatter(self, tensor: Tensor, values: Traced, at: At, mask: Mask = True) -> None:
        """The counterpart of `gather`."""
        tile, mask = self.spread(values), both(self.writes, mask)
        for slot, each, step, inside in self._elements():
            if inside is not False:
                tensor.store(tile.regs[slot], at=at(each.col + step), mask=both(mask, inside))

    def _elements(self) -> list[tuple[int, Run, int, Mask]]:
        pairs = [(each, step) for each in self.runs for step in range(self.run)]
        return [
            (slot, each, step, each.inside if step < each.width else False) for slot, (each, step) in enumerate(pairs)
        ]

    def place(self, tensor: Tensor, row: Sequence[Int], at: At | None, run: Run) -> tuple[Tensor, Sequence[Int]]:
        return tensor, at(run.col) if at else (*row, run.col)

    def _assembled(self, values: Sequence[Scalar]) -> Tile:
        return from_regs(values[0].dtype, self.layout, values)

    def joined(self, dtype: DType, parts: Sequence[Any]) -> Tile:
        if self.run == 1:
            return from_regs(dtype, self.layout, parts)
        return concatenate(
            [each if isinstance(each, Tile) else full(dtype, private(self.run), each) for each in parts], 1
        )


def _aligned_part(row: Int, length: Int, run: int) -> tuple[Int, Int]:
    """The columns of a row before its first run that is aligned in memory, and the number of such runs."""
    head = -(row % run * (length % run)) % run
    return head, (length - head) // run


def leftovers(row: Int, length: Int, run: int, nth: Scalar, wanted: Mask) -> list[Run]:
    """If `wanted`, the `nth` of the columns before a row's aligned runs, and of those after them."""
    head, count = _aligned_part(row, length, run)
    tail = head + count * run + nth
    inside = [both(wanted, nth < head), both(wanted, tail < length)]
    if not isinstance(length, int):  # The row may end before its first aligned run.
        inside = [inside[0] & (nth < length), inside[1] & (count >= 0)]
    return [Run(nth, inside[0], 1), Run(tail, inside[1], 1)]


class UnalignedSpan(Span):
    """For rows whose length is no multiple of `run`. The runs are aligned in memory rather than in the row."""

    def __init__(
        self, row: Int, length: Int, run: int, numbers: Sequence[Scalar], edges: Sequence[Run], writes: Mask
    ) -> None:
        """This thread has the aligned runs `numbers`, and the `leftovers` in `edges`."""
        self.row, self.length = row, length
        head, count = _aligned_part(row, length, run)
        runs = [Run(head + number * run, number < count, run) for number in numbers]
        super().__init__([*runs, *edges], run, writes)
        first = row * (length // run) + (row * (length % run) + head) // run
        self._number = {id(each): first + number for each, number in zip(runs, numbers, strict=True)}

    def place(self, tensor: Tensor, row: Sequence[Int], at: At | None, run: Run) -> tuple[Tensor, Sequence[Int]]:
        given = [as_expr(each) for each in (*(row or [0]), tensor.shape[-1])]
        if at or run.width == 1 or given != [as_expr(self.row), as_expr(self.length)]:
            return super().place(tensor, row, at, run)
        rows = tensor.shape[0] if row else 1
        whole_runs = rows * (self.length // self.run) + rows * (self.length % self.run) // self.run
        return tensor.reshape((whole_runs, self.run), prefix=True), (self._number[id(run)], 0)
