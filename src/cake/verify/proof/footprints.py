"""The physical bytes of shared memory that each warp and lane touches in one access."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from cake.ir.layout import Layout
from cake.ir.resources import Buffer
from cake.verify.proof import forms
from cake.verify.proof.forms import Number


@dataclass(frozen=True)
class Index:
    """In each thread, `by_thread` plus any of `offsets`, as far as that lies from `low` to `high`."""

    by_thread: Number
    offsets: range
    low: int
    high: int
    uniform: bool = True
    """All threads have the same one of the offsets."""

    @property
    def fixed(self) -> int | None:
        return self.low if self.low == self.high else None

    @staticmethod
    def at(value: int) -> Index:
        return Index(0, range(value, value + 1), value, value)

    def of_thread(self, start: int) -> np.ndarray:
        values = start + np.arange(self.offsets.start, self.offsets.stop, self.offsets.step)
        return values[(values >= self.low) & (values <= self.high)]


@dataclass(frozen=True)
class Shape:
    """Everything that decides a footprint. Addresses count in `unit` bytes."""

    buffer: Buffer
    stage: Index
    row: Index
    col: Index
    size: tuple[int, int]
    layout: Layout | None
    """In the buffer's own rows and columns."""
    writes: bool
    mask: int
    warps: range
    unit: int


class Footprint:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.exact = all(len(index.offsets) == 1 for index in (shape.stage, shape.row, shape.col))
        threads = np.flatnonzero(forms.from_mask(shape.mask, 32 * len(shape.warps)))
        if shape.layout and shape.writes:
            threads = threads[(threads + 32 * shape.warps.start) & shape.layout.replica_bits == 0]
        self._threads = threads
        self._same_for_all = shape.layout is None and all(
            index.by_thread == 0 for index in (shape.stage, shape.row, shape.col)
        )
        self.by_warp: dict[int, int] = {}
        """Bit masks of addresses."""
        for warp in dict.fromkeys((threads // 32).tolist()):
            if self._same_for_all and self.by_warp:
                self.by_warp[warp] = next(iter(self.by_warp.values()))
            else:
                own = threads[threads // 32 == warp]
                self.by_warp[warp] = _as_mask(self._addresses(own[:1] if self._same_for_all else own)[1])
        self.all = 0
        for mask in self.by_warp.values():
            self.all |= mask
        self.start, self.stop = (self.all & -self.all).bit_length() - 1, self.all.bit_length()
        self._lanes: dict[int, np.ndarray] = {}

    def _addresses(self, threads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A thread and an address for each unit touched."""
        shape, buffer = self.shape, self.shape.buffer
        indices = (shape.stage, shape.row, shape.col)
        starts = [
            np.broadcast_to(forms.per_thread(index.by_thread), 32 * len(shape.warps))[threads] for index in indices
        ]
        if shape.layout:
            places = shape.layout.positions[(threads + 32 * shape.warps.start) % shape.layout.threads]
        else:
            places = np.broadcast_to(
                np.indices(shape.size).reshape(2, -1).T, (len(threads), shape.size[0] * shape.size[1], 2)
            )
        if self.exact:
            stage, row, col = (
                start[:, None] + index.offsets.start for start, index in zip(starts, indices, strict=True)
            )
            addresses = buffer.address(stage, row + places[..., 0], col + places[..., 1])
            owners, addresses = np.repeat(threads, addresses.shape[1]), addresses.ravel()
        else:
            parts = [
                self._spread(
                    [index.of_thread(start[at]) for start, index in zip(starts, indices, strict=True)], places[at]
                )
                for at in range(len(threads))
            ]
            owners, addresses = np.repeat(threads, list(map(len, parts))), np.concatenate(parts)
        width = buffer.dtype.size // shape.unit
        if width == 1:
            return owners, addresses // shape.unit
        return np.repeat(owners, width), (addresses[:, None] // shape.unit + np.arange(width)).ravel()

    def _spread(self, corners: list[np.ndarray], places: np.ndarray) -> np.ndarray:
        """One thread's addresses from any corner: the rows that it may touch, by the columns."""
        rows, cols = (np.unique(corners[axis + 1][:, None] + np.unique(places[:, axis])) for axis in (0, 1))
        addresses: np.ndarray = self.shape.buffer.address(corners[0][:, None, None], rows[:, None], cols)
        return addresses.ravel()

    def lanes(self, warp: int) -> np.ndarray:
        """For each address from `start`, the mask of the warp's lanes that touch it."""
        if warp not in self._lanes:
            own = self._threads[self._threads // 32 == warp]
            table = np.zeros(self.stop - self.start, np.uint32)
            if self._same_for_all:
                table[self._addresses(own[:1])[1] - self.start] = (1 << own % 32).sum()
            else:
                owners, addresses = self._addresses(own)
                np.bitwise_or.at(table, addresses - self.start, (1 << owners % 32).astype(np.uint32))
            self._lanes[warp] = table
        return self._lanes[warp]

    def between_lanes(self, other: Footprint, warp: int, shift: int) -> tuple[bool, bool]:
        """Whether, in one warp, two lanes touch one address and whether one lane does, with `other` moved by `shift`."""
        start, stop = max(self.start, other.start + shift), min(self.stop, other.stop + shift)
        ours = self.lanes(warp)[start - self.start : stop - self.start]
        theirs = other.lanes(warp)[start - other.start - shift : stop - other.start - shift]
        both = (ours != 0) & (theirs != 0)
        ours, theirs = ours[both], theirs[both]
        return bool(((ours != theirs) | (ours & (ours - 1) != 0)).any()), bool((ours & theirs).any())

    @cached_property
    def overlaps_itself(self) -> bool:
        """Whether two threads touch one address."""
        if len(self._threads) < 2:
            return False
        shape = self.shape
        if self.exact and shape.layout:
            elements = len(self._threads) * shape.layout.slots
            return self.all.bit_count() < elements * shape.buffer.dtype.size // shape.unit
        indices = {"stage": shape.stage, "row": shape.row, "col": shape.col}
        if not self.exact and all(index.uniform for index in indices.values()):
            first: dict[str, Any] = {name: replace(index, offsets=index.offsets[:1]) for name, index in indices.items()}
            return Footprint(replace(shape, **first)).overlaps_itself
        if sum(mask.bit_count() for mask in self.by_warp.values()) > self.all.bit_count():
            return True
        return any(self.between_lanes(self, warp, 0)[0] for warp in self.by_warp)


def _as_mask(addresses: np.ndarray) -> int:
    if not addresses.size:
        return 0
    start = int(addresses.min())
    chosen = np.zeros(int(addresses.max()) - start + 1, bool)
    chosen[addresses - start] = True
    return forms.to_mask(chosen) << start
