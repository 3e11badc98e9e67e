"""The screen's epilogue: which centroids may be a point's nearest, given scores of rounded rows.

A point with one candidate gets it as its label. Any other gets `-1 - c` for some candidate `c`, and has a bit set in
`masks` for each candidate from the tile of `c` on, and `c` has the bit `MANY` if they are many. Or it gets
`UNSCREENED`, and every centroid is a candidate.
"""

import math
from dataclasses import dataclass

import cake
from cake import Index, Layout, Scalar, Tensor, Tile, f32, i32, u32
from cake.kernels.kmeans.exact import Values, summation_error
from cake.kernels.kmeans.rounding import LONGEST, underflow
from cake.kernels.kmeans.subsets import Among, Listed

TILE = 128
"""Four lanes hold a row's scores for a tile of centroids, and each has one word of its mask."""
UNSCREENED, MANY = -(2**31), 1 << 30


def column_of(bit: Values, lane: Index) -> Values:
    """The column within a tile for which a lane's word has this bit."""
    return 120 - (bit & 15) * 8 + 2 * (lane % 4) + (bit >> 4)


def at_least(scores: Tile, floor: Tile) -> Tile:
    """Each lane's word for each row. A sign is shifted in with one instruction."""
    narrow = scores.layout.resized(1, 8)
    below = cake.zeros(u32, narrow)
    for col in range(0, TILE, 8):
        below = below << 1 | (scores[:, col : col + 8] - floor).bitcast(u32) >> 31
    even, odd = (below.relabel(floor.layout, range(parity, narrow.slots, 2)) for parity in (0, 1))
    return ~(even | odd << 16)


@dataclass(frozen=True)
class Screen:
    """What the epilogues of one launch share."""

    scale: Tensor
    norms: Tensor
    limits: Tensor
    masks: Tensor
    labels: Tensor
    d: Index
    metric: str
    listed: Listed | None
    among: Among | None


class Candidates:
    """For the rounded rows from `first`, over tiles of scores that are seen from left to right."""

    def __init__(self, screen: Screen, layout: Layout, batch: Index, first: Index) -> None:
        rows = layout.resized(1, TILE).per_row
        self._screen, self._batch, self._rows = screen, batch, first + cake.row_index(rows)
        if screen.listed:
            self._rows = cake.from_regs(
                i32, self._rows.layout, [screen.listed.point(batch, at) for at in self._rows.regs]
            )
        self._square, moved = (screen.norms.load(rows, at=(batch, nth, first)) for nth in (0, 1))
        self._length, self._moved = cake.sqrt(self._square), moved + underflow(screen.d)
        self._longest, self._share = (screen.limits[batch, nth].bitcast(f32) for nth in (0, 1))
        self._error = summation_error(screen.d)
        self._best, self._count = cake.full(f32, rows, -math.inf), cake.zeros(i32, rows)
        self._since, self._first_word = cake.zeros(i32, rows), cake.zeros(u32, rows)

    def _distance(self) -> Tile:
        """At least the distance from each rounded point to its best rounded centroid."""
        square = cake.maximum(self._square - 2 * self._best, 0) + 4 * self._error * self._square + 1e-20
        return 1.01 * square * cake.rsqrt(square)

    def _margin(self) -> Tile:
        """How far below the best score that of the truly nearest centroid may be."""
        if self._screen.metric == "dot":
            relative = self._share + self._error + underflow(self._screen.d) / self._longest
            return 2.02 * self._longest * (self._moved + relative * self._length)
        distance = self._distance()
        contender = cake.minimum(self._length + distance, self._longest)  # The length of one, at most.
        moved = self._moved + self._share * contender
        cancelled = cake.maximum(self._length, contender) * contender + 0.5 * distance * distance
        return 2 * moved * (distance + moved) + self._error * cancelled

    def update(self, scores: Tile, base: Index) -> None:
        for col in range(0, scores.shape[1], TILE):
            tile, before = scores[:, col : col + TILE], self._best.copy()
            self._best.set(cake.maximum(tile.fold("max", 1, chains=2).across_lanes("max"), before))
            floor = cake.maximum(self._best - self._margin(), -3e38)
            word, afresh = at_least(tile, floor), before < floor
            self._count.set(cake.where(afresh, 0, self._count) + cake.popcount(word))
            self._since.set(cake.where(afresh, base + col, self._since))
            self._first_word.set(cake.where(afresh, word, self._first_word))
            for row, bits in zip(self._rows.regs, word.regs, strict=True):
                at = (self._batch, (base + col) // TILE, row, cake.lane() % 4)
                self._screen.masks.store(bits.bitcast(i32), at=at, streaming=True)

    @property
    def state(self) -> tuple[Tile, ...]:
        return self._best, self._count, self._since, self._first_word

    def store_labels(self) -> None:
        bit = 31 - cake.leading_zeros(self._first_word)
        col, count = cake.where(bit < 0, 0, column_of(bit, cake.lane())), self._count
        for lanes in (1, 2):
            col, count = cake.maximum(col, cake.shuffle(col, xor=lanes)), count + cake.shuffle(count, xor=lanes)
        label = cake.where(count == 1, self._since + col, -1 - self._since - col - cake.where(count > 6, MANY, 0))
        label = cake.where((count > 0) & self._is_screened(), label, UNSCREENED)
        for row, value in zip(self._rows.regs, label.regs, strict=True):
            self._screen.labels.store(value, at=(self._batch, row), mask=cake.lane() % 4 == 0)
        if self._screen.among:
            self._store_bounds(self._screen.among, label != UNSCREENED)

    def _store_bounds(self, among: Among, is_screened: Tile) -> None:
        """The margin covers the errors of two scores, and a squared distance has twice that of one."""
        unit, estimates = 1 / self._screen.scale[self._batch], self._square - 2 * self._best
        errors = cake.where(is_screened, 2 * self._margin() + 4 * self._error * self._square, math.inf)
        for row, estimate, error in zip(self._rows.regs, estimates.regs, errors.regs, strict=True):
            among.store(self._batch, row, estimate * unit * unit, error * unit * unit, cake.lane() % 4 == 0)

    def _is_screened(self) -> Tile:
        """Whether the point is usable, and no centroid that was left out could be nearer than the best."""
        if self._screen.metric == "l2":
            return self._length + self._distance() < 0.99 * LONGEST
        complete: Scalar = self._longest < math.inf
        return (self._square < math.inf) & complete
