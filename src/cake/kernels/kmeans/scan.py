"""Numbering the clusters that have some property, in order, by one CTA."""

from collections.abc import Iterator

import cake
from cake import Index, Role, Scalar, i32


def own_share(team: Role, k: Index) -> Iterator[Scalar]:
    """A run-time loop over this warp's adjacent clusters, 32 at a time. The last lanes may get `k` or more."""
    length = 32 * cake.cdiv(k, team.threads)
    for first in cake.range(cake.warp() * length, cake.minimum(cake.warp() * length + length, k), 32, unroll=4):
        yield first + cake.lane()


class BlockScan:
    """It is used once."""

    def __init__(self, team: Role) -> None:
        self._team, self._by_warp = team, cake.shared(i32, team.warps)

    def __call__(self, own: Scalar) -> tuple[Scalar, Scalar]:
        """The sum over the threads of the earlier warps, and over all."""
        of_warp = cake.warp_reduce("add", own)
        with cake.leader("warp"):
            self._by_warp[cake.warp()] = of_warp
        self._team.sync()
        sums = [self._by_warp[warp] for warp in range(self._team.warps)]
        earlier = [cake.where(warp < cake.warp(), each, 0) for warp, each in enumerate(sums)]
        return sum(earlier[1:], earlier[0]), sum(sums[1:], sums[0])


class Counter:
    """Numbers a warp's chosen lanes in order, from `first` and on from one call to the next."""

    def __init__(self, first: Scalar) -> None:
        self._next = cake.var(first)

    def __call__(self, is_chosen: Scalar) -> Scalar:
        chosen = cake.ballot(is_chosen).bitcast(i32)
        number = self._next + cake.popcount(chosen & ((1 << cake.lane()) - 1))
        self._next += cake.popcount(chosen)
        return number
