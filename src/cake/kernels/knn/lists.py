"""The lists that the first pass writes and the second reads.

The database is dealt to `splits` in tiles of `width` rows. Each of the four threads that share a query sees a quarter
of a tile, and keeps one sorted *list* for the split. A list's *keys* are the best scores of groups of `group` rows,
with the group's number in their low bits.
"""

from collections.abc import Callable

import cake
from cake import Scalar, Tile, f32, i32, u32
from cake.kernels.knn.metrics import EMPTY, Value


class Lists:
    """Which rows each list and group stands for."""

    def __init__(self, rows: Scalar, splits: Scalar, width: int, group: int) -> None:
        self.splits, self.width, self.group = splits, width, group
        self.groups_per_tile = width // 4 // group
        self.groups = cake.var(cake.cdiv(cake.cdiv(rows, width), splits) * self.groups_per_tile)
        self.number_mask = cake.var((1 << (32 - cake.leading_zeros(self.groups - 1))) - 1)

    def row(self, which: Scalar, place: Value) -> Value:
        """The database row at a place in a list's sequence of rows."""
        tile, nth = which // 4 + place // (self.width // 4) * self.splits, place % (self.width // 4)
        return tile * self.width + which % 4 * 2 + self.member(nth)

    def first_rows(self, which: Scalar, keys: Tile) -> Tile:
        """Of the groups that a list's keys stand for."""
        return self.row(which, (keys.bitcast(i32) & self.number_mask) * self.group)

    def member(self, nth: Value) -> Value:
        """How far a group's n-th row is from its first: a thread holds two of every eight columns of a fragment."""
        return nth // 2 * 8 + nth % 2


class Doubts:
    """All the rows of some lists, as one sequence of `count` places that goes through the database from its start."""

    def __init__(self, lists: Lists, how_many: Scalar, nth_list: Callable[[Scalar], Scalar]) -> None:
        self._lists, self._how_many, self._nth_list, self._run = lists, how_many, nth_list, lists.width // 4
        self.count = cake.var(how_many * (lists.groups * lists.group))

    def row(self, place: Scalar) -> Scalar:
        run, how_many = (place // self._run).to(u32), cake.maximum(self._how_many, 1).to(u32)
        which, tile = self._nth_list((run % how_many).to(i32)), (run // how_many).to(i32)
        return self._lists.row(which, tile * self._run + place % self._run)

    def end_at(self, row: Scalar) -> None:
        """Leave out most of the rows after this one."""
        tiles = row // self._lists.width // self._lists.splits + 1
        self.count.set(cake.minimum(self.count, tiles * self._run * self._how_many))


class BestGroups:
    """For each of a thread's two rows of a 64-row fragment, the `kept` greatest keys so far, in order."""

    def __init__(self, lists: Lists, kept: int) -> None:
        self._group, self._mask = lists.group, lists.number_mask
        self._keys = [cake.full(f32, cake.private(1, 2), EMPTY) for _ in range(kept)]

    def update(self, scores: Tile, first_number: Scalar) -> None:
        """A group costs `group` + 2 x `kept` operations, and no branch. NaN never gets in."""
        own = by_thread(scores)
        for nth, left in enumerate(range(0, own.shape[1], self._group)):
            top = own[:, left : left + self._group].fold("max", 1).relabel(self._keys[0].layout)
            key = ((cake.maximum(top, EMPTY).bitcast(i32) & ~self._mask) | (first_number + nth)).bitcast(f32)
            for held in self._keys:
                lesser = cake.minimum(held, key)
                held.set(cake.maximum(held, key))
                key = lesser
        cake.pin(*self._keys)

    def result(self) -> list[tuple[Scalar, Tile]]:
        """Each row's number in the fragment, and its keys."""
        both, top = cake.concatenate(self._keys, axis=1), cake.warp() * 16 + cake.lane() // 4
        return [(top + 8 * half, both[half : half + 1, :]) for half in (0, 1)]


def by_thread(fragment: Tile) -> Tile:
    """A thread's elements of a 64-row fragment, as a private matrix of two rows."""
    order = sorted(range(fragment.layout.slots), key=lambda slot: tuple(fragment.layout.slot_offsets[slot]))
    return fragment.relabel(cake.private(len(order) // 2, 2), order)


def merged(one: Tile, other: Tile) -> Tile:
    """The greater half of two descending lists, descending: a bitonic merge."""
    keys = [cake.maximum(left, right) for left, right in zip(one.regs, [*other.regs][::-1], strict=True)]
    for shift in reversed(range(len(keys).bit_length() - 1)):
        for low in (at for at in range(len(keys)) if not at >> shift & 1):
            pair = keys[low], keys[low + (1 << shift)]
            keys[low], keys[low + (1 << shift)] = cake.var(cake.maximum(*pair)), cake.var(cake.minimum(*pair))
    return cake.from_regs(f32, one.layout, keys)
