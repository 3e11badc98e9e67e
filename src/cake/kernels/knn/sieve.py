"""Ruling rows out by eight of their columns, for a query that must read many rows and cannot be deferred.

That happens in a tight cluster or among copies, where the k-th distance is far less than that to most rows.
"""

from collections.abc import Callable

import cake
from cake import Role, Scalar, Tensor, View, f32, i32
from cake.kernels.knn.metrics import HUGE, Errors, widened
from cake.kernels.knn.top_k import Nearest, before
from cake.kernels.knn.unfollowed import unfollowed

COLUMNS, LOADS = 8, 4
"""With more loads in flight, the second pass would need more registers on easy data too."""


def can_sieve(points: Tensor, metric: str, warps: int) -> bool:
    """Smaller CTAs serve many queries, and its few registers would cost them resident warps."""
    return metric == "l2" and points.dtype.size <= 2 and points.shape[2] >= 4 * COLUMNS and warps >= 4


class Sieve:
    """Each step tries `step_rows` rows, and gathers in `kept` those that may be among the nearest."""

    def __init__(self, team: Role, queries: Tensor, database: Tensor, kept: View) -> None:
        self._team, self._queries, self._database, self._kept = team, queries, database, kept
        self._count, self.step_rows = cake.shared(i32, 1, name="sieved"), LOADS * team.threads
        assert kept.shape[1] >= 2 * self.step_rows

    def start(self) -> None:
        with cake.leader():
            self._count[0] = 0

    def is_promising(self, square: Scalar, limit: Scalar) -> Scalar:
        """Whether those columns of an unrelated row are likely to lie beyond `limit` by themselves."""
        return limit * self._queries.shape[2] < square * (COLUMNS / 2)

    def step(
        self,
        at: tuple[Scalar, Scalar],
        start: Scalar,
        total: Scalar,
        row_at: Callable[[Scalar], Scalar],
        nearest: Nearest,
    ) -> Scalar:
        """From `start`, of `total` rows. Gives how many are kept and must be measured now: none, until enough are."""
        (batch, query), (_, m, d), team, layout = at, self._database.shape, self._team, cake.private(COLUMNS)
        column = d // (2 * COLUMNS) * COLUMNS  # In the middle, since images have blank borders.
        own = widened(self._queries.load(layout, at=(batch, query, column)), f32)
        places = [start + first + cake.thread() for first in range(0, self.step_rows, team.threads)]
        rows = [cake.var(cake.where(place < total, row_at(place), m)) for place in places]
        parts = [self._database.load(layout, at=(batch, row, column)) for row in rows]
        errors = Errors.of(d, None)
        team.sync()
        for row, part in zip(rows, parts, strict=True):
            difference = widened(part, f32) - own
            partial = cake.minimum((difference * difference).fold("add", 1).regs[0], HUGE)
            at_least = cake.maximum(partial * (1 - errors.product) - errors.underflow, 0)
            with cake.when(unfollowed((row < m) & before(at_least, row, nearest.limit, nearest.limit_row))):
                place = self._count.atomic("add", 1, at=0, fetch=True)
                with cake.when((place >= 0) & (place < self._kept.shape[1])):
                    self._kept[place] = row
        team.sync()
        count = cake.var(self._count[0])
        team.sync()
        is_due = cake.var((count > self.step_rows) | unfollowed(start + self.step_rows >= total))
        with cake.when(is_due):
            self.start()
        return cake.where(is_due, count, 0)

    def row(self, place: Scalar) -> Scalar:
        return self._kept[cake.minimum(place, self._kept.shape[1] - 1)]
