"""Assigns of some of the points, or among some of the centroids. Only the GPU knows how many."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import cake
from cake import Index, Range, Scalar, Tensor, i32


class Listed(NamedTuple):
    """Each batch has a count, and then that many of its N points. Their order varies, and no result depends on it."""

    tensor: Tensor

    def length(self, batch: Index) -> Scalar:
        return self.tensor[batch, 0]

    def point(self, batch: Index, place: Scalar) -> Scalar:
        """Past the count it is N, for which nothing is read or written."""
        return self.tensor.load(at=(batch, 1 + place), mask=place < self.length(batch), other=self.tensor.shape[1] - 1)

    def append(self, batch: Index, points: Sequence[Scalar], wanted: Sequence[Scalar]) -> None:
        """A whole warp adds its lanes' wanted points, with one atomic."""
        cake.assume_disjoint(self.tensor, "places in the list are drawn from its count")
        own = sum((each.to(i32) for each in wanted[1:]), wanted[0].to(i32))
        through = cake.warp_scan("add", own)
        first = self.tensor.atomic("add", through, at=(batch, 0), mask=(cake.lane() == 31) & (through > 0), fetch=True)
        place = cake.var(1 + cake.shuffle(first, lane=31) + through - own)
        for point, is_wanted in zip(points, wanted, strict=True):
            self.tensor.store(point, at=(batch, place), mask=is_wanted)
            place += is_wanted.to(i32)


def when_listed(listed: Listed | None, batch: Index, place: Index) -> AbstractContextManager[None]:
    return nullcontext() if listed is None else cake.when(place < listed.length(batch))


def up_to_last_listed(tiles: Range, listed: Listed | None, points: int) -> Range:
    """A loop over each batch's tiles of so many places. It keeps the first, and ends with the last batch's list."""
    if listed is None:
        return tiles
    last, n = listed.tensor.shape[0] - 1, listed.tensor.shape[1] - 1
    return tiles.before(cake.maximum(last * cake.cdiv(n, points) + cake.cdiv(listed.length(last), points), 1))


class Among(NamedTuple):
    """Only the first centroids are searched, and the squared distance to the nearest of them is bounded."""

    centroids: Tensor
    """Its first element says how many."""
    bounds: Tensor
    """[B, 2, N]: each point's lower and upper bound."""

    def store(self, batch: Index, row: Scalar, estimate: Scalar, error: Scalar, mask: Scalar) -> None:
        """What is not finite bounds nothing."""
        is_known = abs(estimate) + error < math.inf
        self.bounds.store(cake.where(is_known, estimate - error, 0), at=(batch, 0, row), mask=mask)
        self.bounds.store(cake.where(is_known, estimate + error, math.inf), at=(batch, 1, row), mask=mask)


def searched(count: Tensor | None, k: Index) -> Index:
    """How many of the `k` centroids are searched. In a dependent launch, ask after the wait."""
    return k if count is None else cake.minimum(count[0], k)
