"""The few centroids that score too close to a point's best, noted as they stream past and subtracted at the end."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import reduce
from operator import or_

import cake
from cake import Index, Layout, Scalar, Tensor, Tile, f32, f64, i32, u32, u64
from cake.kernels.kmeans.exact import Nearest, distances

MOST_LISTED = 0xFFFF
"""With more centroids than a shortlist can name, every doubtful point counts as crowded."""
LANES = 8
"""So many lanes share each subtraction."""


class Shortlist:
    """A lane's stack of eight centroids, in 16 bits each. Zero is an empty place."""

    def __init__(self) -> None:
        self._top, self._rest = cake.var(0, u64), cake.var(0, u64)

    def _set(self, top: Scalar | int, rest: Scalar | int, wanted: Scalar) -> None:
        for half, value in ((self._top, top), (self._rest, rest)):
            half.set(cake.where(wanted, value, half))

    def clear(self, wanted: Scalar) -> None:
        self._set(0, 0, wanted)

    def push(self, col: Scalar, wanted: Scalar) -> None:
        entry = cake.minimum(col + 1, MOST_LISTED).to(u64)
        self._set(self._top << 16 | entry, self._rest << 16 | self._top >> 48, wanted)

    def pop(self, wanted: Scalar) -> None:
        self._set(self._top >> 16 | self._rest << 48, self._rest >> 16, wanted)

    @property
    def last(self) -> Scalar:
        """Or -1."""
        return (self._top & 0xFFFF).to(i32) - 1

    @property
    def is_full(self) -> Scalar:
        return self._rest >> 48 != 0

    def has_rivals(self) -> Scalar:
        """Whether the four lanes of a row have listed two centroids or more."""
        return (cake.popcount(_of_quad(self._top != 0)) > 1) | (_of_quad(self._top >> 16 != 0) != 0)


def in_any_lane(flags: Tile) -> Scalar:
    """Whether any element is set, in the whole warp."""
    return cake.ballot(reduce(or_, flags.regs)) != 0


def _of_quad(flag: Scalar) -> Scalar:
    return cake.ballot(flag) >> (cake.lane() & 28).bitcast(u32) & 15


class Rivals:
    """A shortlist for each row of a fragment, over tiles of scores. Scores that do not matter cost one vote a tile."""

    def __init__(self, layout: Layout) -> None:
        self._best = cake.full(f32, layout.per_row, -math.inf)
        self.shortlists = [Shortlist() for _ in self._best.regs]

    def update(self, scores: Tile, first_col: Index, top: Tile, margin: Tile, matters_from: Tile) -> None:
        """`top` is each lane's greatest score, of this tile or of all so far."""
        with cake.when(in_any_lane(top > matters_from), rare=True):
            best = cake.maximum(top.across_lanes("max"), self._best)
            floor = cake.where(best > matters_from, best - margin, math.nan)
            for shortlist, is_outdone in zip(self.shortlists, (self._best < floor).regs, strict=True):
                shortlist.clear(is_outdone)
            self._best.set(best)
            words = [cake.var(word) for word in _reaching(scores, floor).regs]
            for _ in cake.repeat_while(lambda: cake.ballot(reduce(or_, words) != 0) != 0):
                for shortlist, word in zip(self.shortlists, words, strict=True):
                    bit = 31 - cake.leading_zeros(word & (0 - word))
                    col = first_col + (bit & 15) * 8 + cake.lane() % 4 * 2 + (bit >> 4)
                    shortlist.push(col, (word != 0) & ~shortlist.is_full)
                    word.set(cake.where(shortlist.is_full, 0, word & (word - 1)))

    def when_any(self) -> AbstractContextManager[None]:
        return cake.when(cake.ballot(reduce(or_, [each.last >= 0 for each in self.shortlists])) != 0, rare=True)


def _reaching(scores: Tile, floor: Tile) -> Tile:
    """A bit for each of a lane's scores from its row's `floor` up: the even columns, and from bit 16 the odd ones."""
    narrow = scores.layout.resized(1, 8)
    bits = cake.zeros(f32, narrow)  # Additions leave the integer pipe to the comparisons.
    for col in range(0, scores.shape[1], 8):
        bits.set(cake.where(scores[:, col : col + 8] >= floor.broadcast_to(narrow), bits + 2.0 ** (col // 8), bits))
    even, odd = (bits.to(u32).relabel(floor.layout, range(parity, narrow.slots, 2)) for parity in (0, 1))
    return even | odd << 16


def nearest_listed(
    x: Tensor, centroids: Tensor, batch: Index, row: Scalar, guess: Scalar, shortlists: Sequence[Shortlist], metric: str
) -> tuple[Scalar, Scalar]:
    """Each lane's label, and whether its point is *crowded*: it has too many rivals to list, and is still in doubt.

    The n-th lane of a quad has the `row` and the `guess` for the quad's n-th shortlists.
    """
    is_crowded, lane = cake.var(False), cake.lane()
    for nth, shortlist in enumerate(shortlists):
        has_rivals = shortlist.has_rivals()
        overflows = (_of_quad(shortlist.is_full) != 0) | (centroids.shape[1] > MOST_LISTED)
        is_crowded.set(is_crowded | (has_rivals & overflows & (lane % 4 == nth)))
        shortlist.clear(~has_rivals | overflows)
    nearest, first = Nearest(f32 if metric == "l2" else f64), lane & -LANES

    def next_pair() -> Scalar:
        """A centroid times four, plus the number of its shortlist. Negative if this lane has none left."""
        return reduce(cake.maximum, [4 * each.last + nth for nth, each in enumerate(shortlists)])

    for _ in cake.repeat_while(lambda: cake.ballot(next_pair() >= 0) != 0):
        having = cake.ballot(next_pair() >= 0) >> first.bitcast(u32) & (1 << LANES) - 1
        finder = first | (31 - cake.leading_zeros(having)) & LANES - 1
        pair = cake.shuffle(next_pair(), lane=finder)
        owner, col = finder & 28 | pair & 3, pair >> 2
        its_row = cake.shuffle(row, lane=owner)
        distance = distances(x, centroids, batch, [its_row], col, 1, metric, lanes=LANES)[0].regs[0]
        nearest.update(distance, cake.where(lane == owner, col, -1))
        for nth, shortlist in enumerate(shortlists):
            shortlist.pop((lane == finder) & (pair & 3 == nth))
    return cake.where(nearest.distance < math.inf, nearest.label, guess), is_crowded
