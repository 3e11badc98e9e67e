"""Spare CTAs of the second pass, which share the work of hard queries in a search that has no third pass.

They come last in the grid, and wait until each query's own CTA has either kept it or *handed it over*. Then they divide
themselves among the queries that were handed over. Each takes a *share* of its query's lists, and the last to finish
merges the shares' results. On easy data they only wait and leave, which costs far less than a launch.
"""

from typing import NamedTuple

import cake
from cake import DType, Role, Scalar, Tensor, i32
from cake.kernels.knn.top_k import Nearest
from cake.kernels.knn.unfollowed import unfollowed

DECIDED, HANDED_OVER, FINISHED = 0, 1, 2
"""Places in `counters`. From the last on, they count the finished shares of each query."""
LEAST_SHARES = 2
"""Once more queries have been handed over than can have this many shares each, the rest are kept."""
MERGING_TRIPS = 16
"""One CTA merges a query's shares, so a large k gets fewer."""


class Handover(NamedTuple):
    counters: Tensor
    queries: Tensor
    """By number: the query's index, counted over all batches."""
    distances: Tensor
    rows: Tensor
    """By spare CTA: the k nearest rows of its share."""

    @staticmethod
    def allocate(all_queries: Scalar, spares: Scalar, k: Scalar, dtype: DType) -> "Handover":
        return Handover(
            cake.scratch(i32, (FINISHED + all_queries,), "counters"),
            cake.scratch(i32, (spares,), "handed_over"),
            cake.scratch(dtype, (spares, k), "share_distances"),
            cake.scratch(i32, (spares, k), "share_rows"),
        )


class Share:
    """What a CTA works on: a query, by its `index` over all batches, and every `count`-th list from its `nth`."""

    def __init__(self, team: Role, handover: Handover, all_queries: Scalar) -> None:
        self._team, self._handover, self._all_queries = team, handover, all_queries
        self.spares, self._news = handover.rows.shape[0], cake.shared(i32, 1, name="news")

    def start(self, block: Scalar) -> Scalar:
        """Gives whether there is work."""
        counters, queries, k = self._handover.counters, self._handover.queries, self._handover.rows.shape[1]
        self.index, self.nth, self.count, self._first = cake.var(block), cake.var(0), cake.var(1), cake.var(0)
        self.is_spare, spare = cake.var(block >= self._all_queries), block - self._all_queries
        with cake.when(self.is_spare):
            with cake.leader():
                for _ in cake.repeat_while(lambda: counters.load(at=DECIDED, order="acquire") < self._all_queries):
                    pass
                self._news[0] = counters.load(at=HANDED_OVER, coherent=True)
            handed_over = cake.var(cake.minimum(self._heard(), self.spares // LEAST_SHARES))
            self.index.set(-1)
            with cake.when(handed_over > 0, rare=True):
                self.count.set(cake.minimum(self.spares // handed_over, MERGING_TRIPS * self._team.threads // k))
                self.nth.set(spare % self.count)
                self._first.set(spare - self.nth)
                with cake.leader():
                    number = spare // self.count
                    self._news[0] = queries.load(at=number, mask=number < handed_over, other=-1)
                self.index.set(self._heard())
        return self.index >= 0

    def decide(self, is_hard: Scalar) -> Scalar:
        """A query's own CTA keeps it or hands it over. Gives whether this CTA goes on."""
        (counters, queries, *_), goes_on = self._handover, cake.var(True)
        with cake.when(~self.is_spare):
            with cake.when(is_hard, rare=True):
                with cake.leader():
                    number = counters.atomic("add", 1, at=HANDED_OVER, fetch=True)
                    queries[number], self._news[0] = self.index, number
                    cake.fence("device")
                goes_on.set(self._heard() >= self.spares // LEAST_SHARES)
            with cake.leader():
                counters.atomic("add", 1, at=DECIDED)
        return goes_on

    def join(self, nearest: Nearest, k: Scalar) -> Scalar:
        """Gives whether `nearest` now has the whole query's rows, which in a spare CTA means that it was the last."""
        (counters, _, distances, rows), team, is_whole = self._handover, self._team, cake.var(True)
        with cake.when(self.is_spare, rare=True):
            nearest.store_padded(distances, rows, self._first + self.nth)
            team.sync()
            with cake.leader():
                own = FINISHED + self.index
                self._news[0] = counters.atomic("add", 1, at=own, order="acq_rel", fetch=True)
            is_whole.set(self._heard() == self.count - 1)
            for first in cake.range(0, unfollowed(cake.where(is_whole, self.count * k, 0)), team.threads):
                share, rank = cake.var((first + cake.thread()) // k), cake.var((first + cake.thread()) % k)
                at, wanted = (self._first + share, rank), cake.var((share < self.count) & (share != self.nth))
                nearest.offer(distances.load(at=at, mask=wanted), rows.load(at=at, mask=wanted), wanted)
                nearest.make_room(k)
        return unfollowed(is_whole)

    def _heard(self) -> Scalar:
        """What the leader has just written."""
        self._team.sync()
        news = cake.var(self._news[0])
        self._team.sync()
        return news
