"""What the second pass reads from a query's lists: a key that k rows reach, and the candidates above a cutoff."""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from operator import add

import cake
from cake import Role, Scalar, Tensor, Tile, f32, i32
from cake.kernels.knn.lists import Lists
from cake.kernels.knn.metrics import EMPTY
from cake.kernels.knn.spares import Share

BISECTIONS = 24


class Reducer:
    """Reductions over a CTA's warps."""

    def __init__(self, team: Role) -> None:
        self._team, self._parts = team, cake.shared(f32, (3, team.warps), stages=2, name="parts")

    def start(self) -> None:
        self._stage = cake.var(0)

    def combine(self, *reductions: tuple[Callable[[Scalar, Scalar], Scalar], Scalar]) -> list[Scalar]:
        """Up to three pairs of a function and each warp's value. Alternating stages saves a second sync."""
        warps = self._team.warps
        if warps == 1:
            return [value for _, value in reductions]
        self._stage ^= 1
        parts = self._parts[self._stage]
        with cake.leader("warp"):
            for nth, (_, value) in enumerate(reductions):
                parts[nth, cake.warp()] = value
        self._team.sync()
        return [reduce(join, [parts[nth, warp] for warp in range(warps)]) for nth, (join, _) in enumerate(reductions)]


class Candidates:
    """A query's candidate groups, by their first rows, and its spilled lists. The counts go on past the capacity."""

    def __init__(self, team: Role, keys: Tensor, max_k: int) -> None:
        self._team, self._keys, self._kept = team, keys, keys.shape[3]
        self.first_rows = cake.shared(i32, 4 * max_k, name="first_rows")
        self.spilled, self._counts = cake.shared(i32, max_k, name="spilled"), cake.shared(i32, 2, name="counts")

    def clear(self) -> None:
        for first in cake.range(4 * cake.thread(), self.spilled.shape[1], 4 * self._team.threads):
            self.spilled.store(cake.zeros(i32, cake.private(4)), at=first)
        with cake.leader():
            self._counts.store(cake.zeros(i32, cake.private(2)))

    def capacity_needed(self, batch: Scalar, query: Scalar, cutoff: Scalar, spill_share: Scalar) -> Scalar:
        """The share of the capacity that this warp's lists would take, if a spilled one counts as `spill_share`."""
        share, least = cake.var(0.0), 1 / self.spilled.shape[1]
        for _, _, passed in self._lists(batch, query, cutoff):
            of_groups = passed.to(f32) * (1 / self.first_rows.shape[1])
            share += cake.where(passed == self._kept, cake.maximum(spill_share, least), of_groups)
        return over_warp("add", share)

    def collect(
        self, lists: Lists, batch: Scalar, query: Scalar, cutoff: Scalar, spill: Scalar | bool, share: Share | None
    ) -> tuple[Scalar, Scalar]:
        """Gives the numbers of groups and of spilled lists. Without `spill`, full lists give their groups too."""
        self._team.sync()
        for which, keys, passed in self._lists(batch, query, cutoff, share):
            spills = cake.var((passed == self._kept) & spill)
            with cake.when(spills, rare=True):
                place = self._counts.atomic("add", 1, at=1, fetch=True)
                with cake.when(place < self.spilled.shape[1]):
                    self.spilled[place] = which
            with cake.when((passed > 0) & ~spills):
                place, rows = self._counts.atomic("add", passed, at=0, fetch=True), lists.first_rows(which, keys)
                for nth in range(self._kept - (spill is True)):
                    with cake.when((nth < passed) & (place + nth < self.first_rows.shape[1])):
                        self.first_rows[place + nth] = rows.regs[nth]
        self._team.sync()
        return self._counts[0], self._counts[1]

    def _lists(
        self, batch: Scalar, query: Scalar, cutoff: Scalar, share: Share | None = None
    ) -> Iterator[tuple[Scalar, Tile, Scalar]]:
        """A loop over this thread's lists: each one's number, its keys, and how many of them reach the cutoff."""
        first, step = (share.nth, share.count) if share else (0, 1)
        for nth in cake.range(cake.thread(), self._keys.shape[2], self._team.threads, unroll=2):
            which = first + nth * step
            keys = self._keys.load(cake.private(self._kept), at=(batch, query, which, 0), other=-math.inf)
            yield which, keys, (keys >= cutoff).to(i32).fold("add", 1).regs[0]

    def member(self, lists: Lists, place: Scalar) -> Scalar:
        """The row at a place in the sequence of all the groups' rows."""
        group = cake.minimum(place // lists.group, self.first_rows.shape[1] - 1)
        return self.first_rows[group] + lists.member(place % lists.group)


def over_warp(op: str, value: Scalar) -> Scalar:
    """The last shuffle shows the verifier that all lanes agree."""
    return cake.shuffle(cake.warp_reduce(op, value), lane=0)


def _count_in_warp(conditions: Tile) -> Scalar:
    return reduce(add, (cake.popcount(cake.ballot(each)) for each in conditions.regs)).to(f32)


def reached_by_k(reducer: Reducer, keys: Tile, k: Scalar) -> Scalar:
    """A value that at least k of the CTA's keys reach, and by bisection few more; `EMPTY` if there are not k keys."""
    real = keys > EMPTY / 2
    least = over_warp("min", cake.where(real, keys, -EMPTY).fold("min", 1).regs[0])
    start = (cake.minimum, least), (cake.maximum, over_warp("max", keys.regs[0])), (add, _count_in_warp(real))
    low, high, count = map(cake.var, reducer.combine(*start))
    enough, close, trips = k.to(f32), (k + k // 16 + 1).to(f32), cake.var(0)
    for _ in cake.repeat_while(lambda: (count > close) & (trips < BISECTIONS)):
        middle = cake.var(0.5 * low + 0.5 * high)
        above = cake.var(reducer.combine((add, _count_in_warp(keys >= middle)))[0])
        high.set(cake.where(above >= enough, high, middle))
        low.set(cake.where(above >= enough, middle, low))
        count.set(cake.where(above >= enough, above, count))
        trips.set(trips + 1)
    return cake.where(count >= enough, low, EMPTY)
