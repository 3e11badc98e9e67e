"""A running argmax over register tiles, built from the plain vocabulary."""

from __future__ import annotations

import math

from cake.ir.diagnostics import SHAPE, require
from cake.ir.dtypes import f32, i32
from cake.ir.layout import Layout
from cake.language.functions import indicator, maximum, minimum, where
from cake.language.tiles import col_index, from_regs, full, zeros
from cake.language.values import Index, Tile, finished, lane_bits, shuffle


class RunningArgmax:
    """Each row's greatest value and its column, over f32 tiles that are seen from left to right.

    Ties go to the lowest column, NaN never wins, and a row with no value above minus infinity gets column 0.
    """

    def __init__(self, layout: Layout) -> None:
        partial = layout.with_extent(1, "partial")
        self._layout = layout
        self.best, self._start, self._hits = full(f32, partial, -math.inf), zeros(i32, partial), full(f32, partial, 1.0)
        self._columns = sorted(set(layout.slot_offsets[:, 1].tolist()))
        require(
            len(self._columns) <= 64,
            SHAPE,
            "a thread can search at most 64 columns at a time",
            "pass the tile in slices",
        )

    def update(self, tile: Tile, first_col: Index, *, chains: int = 1) -> None:
        """Take in a tile of the layout whose column 0 is column `first_col` of the whole row."""
        # Weighting a thread's n-th column by 4^-n leaves the first maximum's place in the exponent of a sum. That takes
        # a compare and a multiply-add for each element, on two pipes, where compare-and-select would saturate one.
        weights = from_regs(f32, self._layout.per_col, [4.0**-n for n in range(len(self._columns))])
        top = tile.fold("max", 1, chains=chains)
        hits = (indicator(tile, top.broadcast_to(tile.layout)) * weights).fold("add", 1, chains=chains)
        better = top > self.best
        self._start.set(where(better, first_col, self._start))
        self._hits.set(where(better, hits, self._hits))
        self.best.set(maximum(top, self.best))

    @property
    def state(self) -> tuple[Tile, ...]:
        """The registers that `update` changes, for `cake.pin`."""
        return self.best, self._start, self._hits

    def result(self) -> tuple[Tile, Tile]:
        """The greatest values and their columns, each of shape (rows, 1)."""
        return _across_lanes(self._layout, self.best, self._start, (127 - (self._hits.bitcast(i32) >> 23)) >> 1)


class KeepingArgmax:
    """A `RunningArgmax` that spends registers to save instructions.

    Each thread keeps the `group` values among which its greatest lies, and only looks for its place at the end. With
    `second` it also keeps the greatest outside that group, which `has_rival` needs.
    """

    def __init__(self, layout: Layout, group: int, second: bool = True) -> None:
        self._keeps_second = second
        self._layout = layout.resized(1, group * layout.across)
        partial = self._layout.with_extent(1, "partial")
        self.best, self._start = full(f32, partial, -math.inf), zeros(i32, partial)
        self._kept, self._second = full(f32, self._layout, -math.inf), full(f32, partial, -math.inf)

    def update(self, tile: Tile, first_col: Index) -> None:
        for start in range(0, tile.shape[1], self._layout.cols):
            part = tile[:, start : start + self._layout.cols]
            top = part.fold("max", 1)
            better = top > self.best
            # An addition can be predicated on the FMA pipe, where a select would share one with the maxima.
            self._kept.set(where(better.broadcast_to(self._layout), part + 0.0, self._kept))
            self._start.set(where(better, first_col + start, self._start))
            if self._keeps_second:
                self._second.set(maximum(self._second, minimum(top, self.best)))
            self.best.set(maximum(top, self.best))

    @property
    def state(self) -> tuple[Tile, ...]:
        return self.best, self._start, self._kept, *[self._second] * self._keeps_second

    def result(self) -> tuple[Tile, Tile]:
        layout, count = self._layout, self._layout.per_col.slots
        places = from_regs(i32, layout.per_col, range(count))
        nth = where(self._kept == self.best.broadcast_to(layout), places, count).fold("min", 1)
        return _across_lanes(layout, self.best, self._start, nth)

    def has_rival(self, floor: Tile) -> Tile:
        """Whether a row has at least two values from its `floor` upwards."""
        floor = floor.relabel(self.best.layout)
        close = where(self._kept >= floor.broadcast_to(self._layout), 1.0, 0.0).fold("add", 1)
        return (close + where(self._second >= floor, 1.0, 0.0)).across_lanes("add") > 1


def _across_lanes(layout: Layout, best: Tile, start: Tile, nth: Tile) -> tuple[Tile, Tile]:
    """Each row's winner, from each thread's: its `nth` element of the tile that began at column `start`."""
    col = start + nth // layout.run * (layout.run * layout.across) + nth % layout.run + col_index(layout).regs[0]
    for bit in lane_bits(best.layout):
        other, other_col = shuffle(best, xor=bit), shuffle(col, xor=bit)
        col = where((other > best) | ((other == best) & (other_col < col)), other_col, col)
        best = maximum(best, other)
    return best.relabel(finished(best.layout)), col.relabel(finished(best.layout))
