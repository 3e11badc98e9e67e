"""As in scikit-learn, the empty clusters take the points that are farthest from their own centroids, in order.

A CTA serves a few hundred clusters in each round. Every thread finds the farthest of its share of the points. The n-th
of those is a floor that n points reach, and few more: they are collected, ranked and moved together.
"""

from collections.abc import Iterator

import cake
from cake import DType, Index, InOut, Role, Scalar, Tensor, Tile, f64, i32
from cake.helpers.portable import EVERY_TARGET, follow_previous_launch
from cake.kernels.kmeans.exact import Point, Real, Values, weight_of, widened
from cake.kernels.kmeans.scan import BlockScan, Counter, own_share

B, N, K, D, SEGMENTS = cake.dims("B N K D S")
THREADS, LOADS, MOVES = 512, 16, 4
"""A thread has so many distances, or so many elements of the points that move, in flight."""


def farther(distance: Values, point: Values, other: Scalar, other_point: Scalar) -> Values:
    return (distance > other) | ((distance == other) & (point < other_point))


def own_points(distances: Tensor, weights: Tensor | None, batch: Index) -> Iterator[tuple[Tile, Tile]]:
    """A run-time loop over this thread's distances and points, in order. A point of no weight is at 0."""
    layout = cake.blocked(1, LOADS * THREADS, across=THREADS)
    # Each trip overlaps the last by one column, so that periodic data does not give the same threads its far points.
    for first in cake.range(0, distances.shape[1], layout.cols - 1):
        cols, loaded = cake.col_index(layout), distances.load(layout, at=(batch, first))
        counts = cols < layout.cols - 1
        if weights is not None:
            counts &= weights.load(layout, at=(batch, first)) > 0
        own = cake.private(LOADS)
        yield cake.where(counts, loaded, 0).relabel(own), (first + cols).relabel(own)


class Ranking:
    """Up to one point for each thread, in smem."""

    def __init__(self, team: Role, dtype: DType) -> None:
        self._team, self._dtype = team, dtype
        self._distances, self._points = cake.shared(dtype, THREADS), cake.shared(i32, THREADS)
        self._floor, self._floor_point, self._count = cake.shared(dtype, 1), cake.shared(i32, 1), cake.shared(i32, 1)

    def floor(self, distances: Tensor, weights: Tensor | None, batch: Index, wanted: Scalar) -> tuple[Scalar, Scalar]:
        """The distance and point that rank `wanted` among the threads' farthest."""
        greatest, chosen = cake.var(0, self._dtype), cake.var(distances.shape[1] + cake.thread())
        for loaded, points in own_points(distances, weights, batch):
            top = loaded.fold("max", 1).regs[0]
            first = cake.where(loaded == top, points, 2**31 - 1).fold("min", 1).regs[0]
            chosen.set(cake.where(top > greatest, first, chosen))
            greatest.set(cake.maximum(top, greatest))
        self._distances[cake.thread()], self._points[cake.thread()] = greatest, chosen
        self._team.sync()
        rank = self._rank(greatest, chosen, THREADS)
        with cake.when(rank == wanted - 1):
            place = cake.assume_distinct(rank - wanted + 1, "points are distinct, so their ranks are too")
            self._floor[place], self._floor_point[place], self._count[place] = greatest, chosen, 0
        self._team.sync()
        return self._floor[0], self._floor_point[0]

    def collect(self, distances: Tensor, weights: Tensor | None, batch: Index, floor: tuple[Scalar, Scalar]) -> Scalar:
        """Keep the points from `floor` up that are not on their centroids. Their count goes on past the capacity."""
        for loaded, points in own_points(distances, weights, batch):
            with cake.when(loaded.fold("max", 1).regs[0] >= floor[0]):
                reach = (loaded > 0) & farther(loaded, points, floor[0], floor[1] + 1)
                slots = cake.where(reach, 1 << cake.col_index(loaded.layout), 0).fold("or", 1)
                self._keep(slots.regs[0], points.regs[0])
        self._team.sync()
        return self._count[0]

    def _keep(self, reached: Scalar, first_point: Scalar) -> None:
        slots = cake.var(reached)
        for _ in cake.repeat_while(lambda: slots != 0):
            slot, place = 31 - cake.leading_zeros(slots), self._count.atomic("add", 1, at=0, fetch=True)
            with cake.when((place >= 0) & (place < THREADS)):
                self._points[place] = first_point + slot * THREADS
            slots.set(slots & ~(1 << slot))

    def own(self, distances: Tensor, batch: Index, count: Scalar) -> tuple[Scalar, Scalar]:
        """The rank among those collected of this thread's, and its point."""
        point = self._points[cake.thread()]
        self._distances[cake.thread()] = distance = distances[batch, point]
        self._team.sync()
        return self._rank(distance, point, count), point

    def _rank(self, distance: Scalar, point: Scalar, count: Index) -> Scalar:
        rank, layout = cake.var(0), cake.private(16)
        for first in cake.range(0, cake.minimum(count, THREADS), layout.cols):
            others = self._distances.load(layout, at=first), self._points.load(layout, at=first)
            ahead = farther(*others, distance, point) & (cake.col_index(layout) < count - first)
            rank += ahead.to(i32).sum(axis=1).regs[0]
        return rank


class EmptyClusters:
    """Each warp looks after a run of clusters, and knows how many empty ones come before it."""

    def __init__(self, team: Role, starts: Tensor) -> None:
        self._team, self._starts, self._scan = team, starts, BlockScan(team)

    def count(self, batch: Index) -> Scalar:
        own = cake.var(0)
        for _, is_empty in self._own(batch):
            own += is_empty.to(i32)
        self._before, total = self._scan(own)
        return total

    def write(self, batch: Index, first: Scalar, out: cake.View) -> None:
        """Those from number `first` on, as far as they fit."""
        count_empty = Counter(self._before - first)
        for cluster, is_empty in self._own(batch):
            place = count_empty(is_empty)
            with cake.when(is_empty & (place >= 0) & (place < THREADS)):
                out[cake.assume_distinct(place, "each empty cluster has its own number")] = cluster

    def _own(self, batch: Index) -> Iterator[tuple[Scalar, Scalar]]:
        for cluster in own_share(self._team, k := self._starts.shape[1] - 1):
            yield cluster, (cluster < k) & (self._starts[batch, cluster] == self._starts[batch, cluster + 1])


@cake.schedule(target=EVERY_TARGET, name="kmeans-relocate", static=[D], dependent=True)
def relocate_empty(
    x: Tensor[Point, B, N, D],
    labels: Tensor[i32, B, N],
    weights: Tensor[Real, B, N] | None,
    starts: Tensor[i32, B, "K + 1"],
    has_empty: Tensor[i32, B],
    distances: InOut[Real, B, N],
    sums: InOut[f64, B, SEGMENTS, D],
    masses: InOut[f64, B, SEGMENTS],
) -> None:
    """A cluster stays empty once every point that is left lies on its centroid."""
    batches, _, d = x.shape
    team = cake.role("relocate", warps=THREADS // 32)
    ranking, empty = Ranking(team, distances.dtype), EmptyClusters(team, starts)
    points, clusters = cake.shared(i32, THREADS), cake.shared(i32, THREADS)
    batch = cake.grid(batches)

    def move(count: Scalar) -> None:
        """A thread has one column, or the masses. Its atomics keep their order, and spare it waiting for each."""
        for col in cake.range(cake.thread(), d + 1, THREADS):
            for first in cake.range(0, count, MOVES):
                places = [cake.minimum(first + nth, THREADS - 1) for nth in range(MOVES)]
                loaded = [
                    (labels[batch, point], weight_of(weights, batch, point), x[batch, point, col])
                    for point in (points[place] for place in places)
                ]
                for nth, (donor, weight, value) in enumerate(loaded):
                    with cake.when(first + nth < count):
                        cluster, moved = clusters[places[nth]], cake.where(col < d, widened(value, f64), 1) * weight
                        sums[batch, cluster, col] = moved
                        sums.atomic("add", -moved, at=(batch, donor, col))
                        with cake.when(col == d):
                            masses[batch, cluster] = moved
                            masses.atomic("add", -moved, at=(batch, donor))

    with team:
        follow_previous_launch()
        cake.assume_disjoint(distances, "a point is collected once, and cleared between syncs")
        cake.assume_written(distances, "distances are found in the batches that have an empty cluster")
        cake.assume_disjoint(masses, "one thread moves the masses")
        with cake.when(has_empty[batch] != 0, rare=True):
            total, served, most = cake.var(empty.count(batch)), cake.var(0), cake.var(THREADS // 2)
            for _ in cake.repeat_while(lambda: served < total):
                wanted = cake.var(cake.minimum(total - served, most))
                found = ranking.collect(distances, weights, batch, ranking.floor(distances, weights, batch, wanted))
                count = cake.var(cake.where(found > THREADS, 0, cake.minimum(found, total - served)))
                rank, point = ranking.own(distances, batch, found)
                with cake.when((cake.thread() < found) & (rank >= 0) & (rank < cake.minimum(count, THREADS))):
                    points[cake.assume_distinct(rank, "points are distinct, so their ranks are too")] = point
                    distances[batch, point] = 0
                empty.write(batch, served, clusters)
                team.sync()
                move(count)
                served.set(cake.where(found < wanted, total, served + count))
                most.set(cake.where(found > THREADS, wanted // 2, most))  # A floor for one lets only that one through.
