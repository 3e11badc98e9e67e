"""Keeping the k nearest rows: for a whole CTA in shared memory, or for each thread in global memory."""

import math
from collections.abc import Iterator

import cake
from cake import DType, Role, Scalar, Tensor, Tile, i32
from cake.kernels.knn.unfollowed import unfollowed

NO_ROW = 2**31 - 1
SPARE = 128


def before(distance: Scalar | Tile, row: Scalar | Tile, other: Scalar, other_row: Scalar) -> Scalar | Tile:
    """The order of results: by distance, and then by index."""
    return (distance < other) | ((distance == other) & (row < other_row))


class Nearest:
    """The rows offered so far that may be among the k nearest, unsorted. At most `batch` come between `make_room`s."""

    def __init__(self, team: Role, dtype: DType, max_k: int, batch: int) -> None:
        self._team, self._dtype, self._batch, self._most = team, dtype, batch, 2 * max_k + SPARE + batch
        room = self._most + 4
        self._distances, self._rows = cake.shared(dtype, room, name="distances"), cake.shared(i32, room, name="rows")
        self._best = cake.shared(dtype, max_k, name="best"), cake.shared(i32, max_k, name="best_rows")
        self._count = cake.shared(i32, 1, name="count")

    def start(self) -> None:
        """The team must sync before the first offer. Only rows that come `before` the limit are taken."""
        self.limit, self.limit_row = cake.var(math.inf, self._dtype), cake.var(NO_ROW)
        with cake.leader():
            self._count[0] = 0

    def offer(self, distance: Scalar, row: Scalar, wanted: Scalar | bool = True) -> None:
        with cake.when(unfollowed(before(distance, row, self.limit, self.limit_row) & wanted)):
            place = self._count.atomic("add", 1, at=0, fetch=True)
            _assume_count(place, self._most - 1)
            self._distances[place], self._rows[place] = distance, row

    def make_room(self, k: Scalar) -> None:
        """While another batch might not fit, keep the k nearest of the first few rows, and offer the rest again.

        Ranking takes a time that is quadratic in the rows, and a batch can have thousands.
        """
        team, few = self._team, k // 2 * 4 + SPARE
        is_full = cake.var(self._settled_count() > few)
        with cake.when(unfollowed(is_full), rare=True):
            for _ in cake.repeat_while(lambda: unfollowed(is_full)):
                count = self._settled_count()
                for rank, distance, row in self._ranked(few, count):
                    with cake.when(rank < k):
                        self._best[0][rank], self._best[1][rank] = distance, row
                starts = range(0, self._batch, team.threads)
                places = [cake.minimum(few + start + cake.thread(), count) for start in starts]
                rest = [(cake.var(self._distances[place]), cake.var(self._rows[place])) for place in places]
                team.sync()
                for rank in cake.range(cake.thread(), k, team.threads):
                    self._distances[rank], self._rows[rank] = self._best[0][rank], self._best[1][rank]
                self.limit.set(self._best[0][k - 1])
                self.limit_row.set(self._best[1][k - 1])
                with cake.leader():
                    self._count[0] = k
                team.sync()
                for distance, row in rest:
                    self.offer(distance, row)
                is_full.set(self._settled_count() > few)

    def store(self, distances: Tensor, indices: Tensor, *at: Scalar) -> Scalar:
        """Sort into one row of each tensor, where ranks from k on are dropped. Gives how many rows there were."""
        count = self._settled_count()
        for rank, distance, row in self._ranked(count, count):
            distances[*at, rank], indices[*at, rank] = distance, row
        return count

    def store_padded(self, distances: Tensor, indices: Tensor, *at: Scalar) -> None:
        """The same, if there may be fewer than k rows."""
        count = self.store(distances, indices, *at)
        for rank in cake.range(count + cake.thread(), indices.shape[-1], self._team.threads):
            distances[*at, rank], indices[*at, rank] = math.inf, NO_ROW

    def _settled_count(self) -> Scalar:
        self._team.sync()
        count = self._count[0]
        _assume_count(count, self._most)
        self._team.sync()
        return count

    def _ranked(self, few: Scalar, count: Scalar) -> Iterator[tuple[Scalar, Scalar, Scalar]]:
        """A loop over the rank, distance and index of the first `few` of `count` rows: all, or a multiple of four.

        It pads the rows with some that no limit lets in.
        """
        with cake.when(cake.thread() < 4):
            self._distances[count + cake.thread()], self._rows[count + cake.thread()] = math.inf, NO_ROW
        self._team.sync()
        for place in cake.range(cake.thread(), few, self._team.threads):
            distance, row, rank = self._distances[place], self._rows[place], cake.var(0)
            for first in cake.range(0, few, 4, unroll=2):
                others, other_rows = (each.load(cake.private(4), at=first) for each in (self._distances, self._rows))
                rank += before(others, other_rows, distance, row).to(i32).fold("add", 1).regs[0]
            _assume_count(rank, self._most)
            yield cake.assume_distinct(rank, "rows are distinct, so their ranks are too"), distance, row


def _assume_count(count: Scalar, most: int) -> None:
    cake.assume((count >= 0) & (count <= most), "the block's own counts start at zero and stay within their room")


class Heap:
    """A binary max-heap of k rows for each `active` thread, in its own row of two [heaps, k] tensors.

    It starts full of copies of the limit, so taking a row always replaces the root, which is the new limit.
    """

    def __init__(
        self, distances: Tensor, rows: Tensor, heap: Scalar, active: Scalar, limit: Scalar, limit_row: Scalar
    ) -> None:
        self._distances, self._rows, self._heap, self._k = distances, rows, heap, rows.shape[1]
        self.limit, self.limit_row = cake.var(limit), cake.var(limit_row)
        for place in cake.range(cake.where(active, self._k, 0)):
            self._put(place, limit, limit_row)

    def offer(self, distance: Scalar, row: Scalar, wanted: Scalar) -> None:
        with cake.when(wanted & before(distance, row, self.limit, self.limit_row)):
            place, sinking = cake.var(0), cake.var(True)
            for _ in cake.repeat_while(lambda: sinking):
                left, right = self._get(2 * place + 1), self._get(2 * place + 2)
                go_right = cake.var(before(*left, *right))
                child, child_row = (cake.var(cake.where(go_right, *pair)) for pair in zip(right, left, strict=True))
                sinking.set((2 * place + 1 < self._k) & before(distance, row, child, child_row))
                here, here_row = cake.where(sinking, child, distance), cake.where(sinking, child_row, row)
                self._put(place, here, here_row)
                self.limit.set(cake.where(place == 0, here, self.limit))
                self.limit_row.set(cake.where(place == 0, here_row, self.limit_row))
                place.set(2 * place + 1 + go_right.to(i32))

    def _get(self, place: Scalar) -> tuple[Scalar, Scalar]:
        at = self._heap, place
        return self._distances.load(at=at, other=-math.inf), self._rows.load(at=at, other=-1)

    def _put(self, place: Scalar, distance: Scalar, row: Scalar) -> None:
        self._distances[self._heap, place], self._rows[self._heap, place] = distance, row
