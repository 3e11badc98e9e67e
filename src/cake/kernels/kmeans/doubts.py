"""Noticing the points that tensor cores cannot decide, and searching those again by subtraction.

The nearest centroid has the greatest score `x . c - |c|^2 / 2`. That difference cancels for a point that is much nearer
to two centroids than to the origin.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import cake
from cake import Index, Layout, Registers, Scalar, Tensor, Tile, f32, i32
from cake.helpers.argmax import KeepingArgmax
from cake.kernels.kmeans.exact import Values, distances, nearest_by_warp, summation_error
from cake.kernels.kmeans.rivals import Rivals, Shortlist, in_any_lane, nearest_listed
from cake.kernels.kmeans.second_search import search_again
from cake.kernels.kmeans.subsets import Among, Listed

TOLERANCE = 1e-4
MOST_SETTLED = 64
"""A launch that counts its doubtful points searches only so many itself. Past that, it gives up for the screen."""


class Handover(NamedTuple):
    """What a 16-bit launch leaves for the screen."""

    counts: Tensor
    """The count of its doubtful points, and that of an earlier iteration's if it gave up."""
    listed: Listed | None
    """Its doubtful points. Without the list, the screen labels every point."""
    given_up: Tensor | None = None
    """A copy of the second count, which the launch itself never writes."""


def when_given_up(doubtful: Tensor | None, just_now: bool = False) -> AbstractContextManager[None]:
    """Run the body unless the 16-bit launch before has labelled every point. `doubtful` is its `Handover.counts`."""
    if doubtful is None:
        return nullcontext()
    return cake.when((doubtful[0] if just_now else doubtful[0] + doubtful[1]) > MOST_SETTLED)


def unless_given_up_before(doubtful: Handover | None) -> AbstractContextManager[None]:
    return cake.when(doubtful.given_up[0] == 0) if doubtful and doubtful.given_up else nullcontext()


def skipped_together(doubtful: Tensor | None, *tensors: Tensor) -> None:
    for tensor in tensors if doubtful else ():
        cake.assume_written(tensor, "the launches that write and read it either all run, or all skip their work")


def uncertainty(square: Values, d: Index, metric: str) -> tuple[Values, Values]:
    """For a point of this squared norm: what rounding may add to a score, and from which score on that matters."""
    error = summation_error(d)
    if metric == "cosine":
        return error * cake.sqrt(square), (1 - error * (1 / TOLERANCE)) * cake.sqrt(square)
    return error * square, (0.5 - error * (1 / TOLERANCE)) * square if metric == "l2" else square + math.inf


def settle(
    x: Tensor,
    centroids: Tensor,
    batch: Index,
    row: Scalar,
    guess: Scalar,
    is_doubtful: Scalar,
    metric: str,
    floor: Scalar,
    doubtful: Handover | None,
    span: tuple[Index, Index],
) -> Scalar:
    """Each lane's label. The whole warp searches again for the doubtful lanes, whose rivals score `floor` or more."""
    label, is_pending = cake.var(guess), is_doubtful & (row < x.shape[1])
    pending = cake.var(cake.ballot(is_pending))
    with cake.when(pending != 0, rare=True):
        if doubtful is not None:
            if doubtful.listed:
                doubtful.listed.append(batch, [row], [is_pending])
            # A CTA waits for its slowest warp, so several points in one count for much more.
            own, first_lane = cake.popcount(pending), cake.lane() == 0
            count = cake.minimum(own * own * own, MOST_SETTLED + 1)
            earlier = cake.shuffle(doubtful.counts.atomic("add", count, at=0, mask=first_lane, fetch=True), lane=0)
            pending.set(cake.where(earlier + count > MOST_SETTLED, 0, pending))
        is_sparse = cake.var(True)
        for _ in cake.repeat_while(lambda: (pending != 0) & is_sparse):
            found, served = search_again(x, centroids, span, batch, pending, (row, label, floor), metric)
            label.set(found)
            pending.set(pending & ~served)
            is_sparse.set(served != 0)
        for _ in cake.repeat_while(lambda: pending != 0):
            owners = []
            for _ in range(4 if metric == "l2" else 1):  # Others sum in float64, which takes twice the registers.
                owners.append(31 - cake.leading_zeros(pending))
                pending.set(pending & cake.ballot(cake.lane() < owners[-1]))
            rows = [cake.shuffle(row, lane=owner & 31) for owner in owners]
            for owner, exact in zip(owners, nearest_by_warp(x, centroids, span, batch, rows, metric), strict=True):
                label.set(cake.where(cake.lane() == owner, exact, label))
    return label


class Contest:
    """A point in each lane, with its best score, that score's column as its `label`, and its squared norm."""

    def __init__(self, x: Tensor, centroids: Tensor, batch: Index, metric: str, point: Sequence[Scalar]) -> None:
        self._problem, self._metric = (x, centroids, batch), metric
        self.row, self.best, col, self.square = point
        self.label, self.is_crowded = cake.var(col), cake.var(False)

    def subtract_rivals(self, shortlists: Sequence[Shortlist]) -> None:
        label, is_crowded = nearest_listed(*self._problem, self.row, self.label, shortlists, self._metric)
        self.label.set(label)
        self.is_crowded.set(self.is_crowded | is_crowded)

    def settle_crowded(self, doubtful: Handover | None, span: tuple[Index, Index]) -> None:
        floor = self.best - 2 * uncertainty(self.square, self._problem[0].shape[2], self._metric)[0]
        self.label.set(
            settle(*self._problem, self.row, self.label, self.is_crowded, self._metric, floor, doubtful, span)
        )
        self.is_crowded.set(False)


def dealt_to_lanes(first: Index, n: Index, *vectors: Tile) -> list[Scalar]:
    """Lanes that hold the same rows, from `first`, take one each: its number, or else `n`, and its values."""
    turn, rows = cake.lane() % 4, first + cake.row_index(vectors[0].layout)
    row, *values = (_nth(each.regs, turn) for each in (rows, *vectors))
    return [cake.where(turn < len(rows.regs), row, n), *values]


class Listing:
    """The `l2` rivals of `points` that are in registers, beside an argmax over the same scores."""

    def __init__(self, layout: Layout, points: Tile, d: int) -> None:
        self._points, self._rivals, self._d = points, Rivals(layout), d
        # Only a positive score can matter, so the points' squared norms wait for the first.
        self._squares, self._matters_from = cake.zeros(f32, layout.per_row), cake.zeros(f32, layout.per_row)

    def update(self, scores: Tile, first_col: Index, found: KeepingArgmax) -> None:
        with cake.when(in_any_lane(found.best > self._matters_from), rare=True):
            with cake.when(~in_any_lane(self._squares != 0)):
                values = self._points.to(f32)
                self._squares.set((values * values).sum(axis=1).relabel(self._squares.layout))
                self._matters_from.set(uncertainty(self._squares, self._d, "l2")[1])
            margin = uncertainty(self._squares, self._d, "l2")[0]
            self._rivals.update(scores, first_col, found.best, margin, self._matters_from)

    def store_labels(
        self,
        labels: Tensor,
        x: Tensor,
        centroids: Tensor,
        batch: Index,
        first: Index,
        found: KeepingArgmax,
        doubtful: Handover | None,
        k: Index,
    ) -> None:
        contest = Contest(x, centroids, batch, "l2", dealt_to_lanes(first, x.shape[1], *found.result(), self._squares))
        with self._rivals.when_any():
            contest.subtract_rivals(self._rivals.shortlists)
            contest.settle_crowded(doubtful, (0, k))
        labels[batch, contest.row] = contest.label


def store_labels(
    labels: Tensor,
    x: Tensor,
    centroids: Tensor,
    batch: Index,
    first: Index,
    found: KeepingArgmax,
    doubtful: Handover | None = None,
    k: Index | None = None,
) -> None:
    """Store the `l2` labels of the rows from `first`. With no lists of rivals, every doubtful point is crowded."""
    (n, d), turn, (bests, cols) = x.shape[1:], cake.lane() % found.best.layout.across, found.result()
    error = summation_error(d)
    share = 0.5 - error * (1 / TOLERANCE)
    # A score that matters exceeds a share of the squared norm, and so bounds it.
    rivals = found.has_rival(bests - bests * (error / cake.maximum(share, 0.01))).to(i32)
    rows = first + cake.row_index(bests.layout)
    best, col, rivalled, row = (_nth(each.regs, turn) for each in (bests, cols, rivals, rows))
    row, label = cake.where(turn < len(rows.regs), row, n), cake.var(col)
    with cake.when(cake.ballot((rivalled != 0) & (best > 0)) != 0, rare=True):
        if doubtful and doubtful.listed:  # Listed whether or not the launch has given up yet, so that results repeat.
            doubtful.listed.append(batch, [row], [(rivalled != 0) & (best > 0) & (row < n)])
            doubtful = doubtful._replace(listed=None)
        with _still_settling(doubtful):
            square = -distances(x, x, batch, [row], row, 1, "dot")[0].regs[0].to(f32)
            is_doubtful = (rivalled != 0) & (best > share * square)
            floor, span = best - 2 * error * square, (0, centroids.shape[1] if k is None else k)
            label.set(settle(x, centroids, batch, row, col, is_doubtful, "l2", floor, doubtful, span))
    labels[batch, row] = label


def store_bounds(among: Among, squares: Tensor, points: Tile, batch: Index, first: Index, found: KeepingArgmax) -> None:
    """For the `points` from row `first`. `squares` starts as zeros, and keeps their squared norms for later calls."""
    bests, is_first_lane = found.best.across_lanes("max"), cake.lane() % found.best.layout.across == 0
    rows, known = first + cake.row_index(bests.layout), squares.load(bests.layout, at=(batch, first))
    with cake.when(in_any_lane(known == 0), rare=True):
        known.set((points.to(f32) * points.to(f32)).sum(axis=1).relabel(bests.layout))
        cake.sync_warp()
        squares.store(known, at=(batch, first))
    for row, best, square in zip(rows.regs, bests.regs, known.regs, strict=True):
        estimate = square - 2 * best
        # A centroid is no longer than the point and their distance together, which bounds what truncation adds.
        error = summation_error(points.shape[1]) * (6 * square + 6 * abs(estimate))
        among.store(batch, row, estimate, error, is_first_lane)


def _still_settling(doubtful: Handover | None) -> AbstractContextManager[None]:
    if doubtful is None:
        return nullcontext()
    return cake.when(cake.ballot(doubtful.counts.load(at=0, order="relaxed") > MOST_SETTLED) == 0)


def _nth(values: Registers, turn: Scalar) -> Scalar:
    """Lanes that hold the same rows take one each."""
    chosen = values[-1]
    for nth in reversed(range(len(values) - 1)):
        chosen = cake.where(turn == nth, values[nth], chosen)
    return chosen
