"""The second pass's loop over a query's candidates: it takes their true distances, and keeps the nearest."""

from collections.abc import Callable
from contextlib import nullcontext

import cake
from cake import Role, Scalar, Tensor, Tile
from cake.kernels.knn.distances import TrueDistances
from cake.kernels.knn.lists import Doubts
from cake.kernels.knn.sieve import Sieve
from cake.kernels.knn.top_k import Nearest
from cake.kernels.knn.unfollowed import unfollowed


class Scan:
    """The whole CTA measures `trip_rows` rows in each trip, and offers them to `nearest`."""

    def __init__(
        self, team: Role, true: TrueDistances, m: Scalar, distances: Tensor, max_k: int, can_be_negative: bool
    ) -> None:
        self._true, self._m, self._k, self._can_be_negative = true, m, distances.shape[2], can_be_negative
        self.trip_rows = team.threads // true.lanes * true.rows
        self.nearest = Nearest(team, distances.dtype, max_k, max(self.trip_rows, team.threads))

    def run(
        self,
        at: tuple[Scalar, Scalar],
        held: Tile | None,
        square: Scalar,
        members: Scalar,
        member: Callable[[Scalar], Scalar],
        doubts: Doubts,
        sieve: Sieve | None,
    ) -> None:
        """First the groups' `members`. Then the rows in doubt: a trip's worth at a time, or what the sieve keeps."""
        total, dealt, nearest, trip_rows = cake.var(members), cake.var(0), self.nearest, self.trip_rows
        if sieve:
            sieves = cake.var(sieve.is_promising(square, nearest.limit) & (doubts.count > 2 * trip_rows))

        # One loop takes the distances of all these, which keeps the code short and the registers few.
        for _ in cake.repeat_while(lambda: unfollowed((total > 0) | (dealt < doubts.count))):
            for first in cake.range(0, unfollowed(total), trip_rows):
                starts = range(0, trip_rows, trip_rows // self._true.rows)
                places = [cake.var(first + start + cake.thread() // self._true.lanes) for start in starts]
                pairs = [(cake.var(member(place)), place) for place in places]
                with cake.when(unfollowed(dealt > 0), rare=True):
                    if sieve:
                        for row, place in pairs:
                            row.set(sieve.row(place))
                    with cake.when(unfollowed(~sieves)) if sieve else nullcontext():
                        for row, place in pairs:
                            row.set(doubts.row(dealt - trip_rows + place))
                self._measure(at, held, [cake.var(cake.where(place < total, row, self._m)) for row, place in pairs])
            total.set(0)
            with cake.when(unfollowed(dealt < doubts.count), rare=True):
                if not self._can_be_negative:
                    # Once k copies of the query have been seen, no later row can beat them.
                    with cake.when(nearest.limit == 0):
                        doubts.end_at(cake.minimum(nearest.limit_row, self._m))
                total.set(cake.minimum(cake.maximum(doubts.count - dealt, 0), trip_rows))
                if sieve:
                    with cake.when(unfollowed(sieves)):
                        total.set(sieve.step(at, dealt, doubts.count, doubts.row, nearest))
                dealt.set(dealt + (cake.where(sieves, sieve.step_rows, trip_rows) if sieve else trip_rows))

    def _measure(self, at: tuple[Scalar, Scalar], held: Tile | None, rows: list[Scalar]) -> None:
        for row, distance in zip(rows, self._true.from_query(*at, held, rows), strict=True):
            self.nearest.offer(distance, row, (row < self._m) & (cake.thread() % self._true.lanes == 0))
        self.nearest.make_room(self._k)
