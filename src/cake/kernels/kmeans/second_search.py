"""A warp's second search for up to 16 doubtful points: score them again, and subtract only the centroids in doubt."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import or_

import cake
from cake import Index, Scalar, Tensor, Tile, bf16, f32, f64, i32, u32
from cake.helpers.portable import as_operand, in_pieces
from cake.kernels.kmeans.exact import Nearest, distances, summation_error

POINTS, WIDTH, DEPTH = 16, 32, 32
MOST_CANDIDATES = 10
"""For each point, among `WIDTH` centroids. With more, it is faster to subtract them all."""
LEAST_SIFTED = 12
"""So many hits among `WIDTH` centroids take as long to subtract as to score from local origins."""
NO_ORIGIN = 2**31 - 1


def norm_term(square: Tile, metric: str) -> Tile | float:
    """What a centroid's products are multiplied by, for `cosine`, or else what is added to them."""
    return {"l2": -0.5 * square, "cosine": cake.where(square > 0, cake.rsqrt(square), 0), "dot": 0.0}[metric]


def _gathered(rows: Tensor, batch: Index, chosen: Sequence[Scalar], col: Scalar) -> Tile:
    """`DEPTH` columns of the rows that each quad of lanes has `chosen`, `in_pieces`."""
    # Rows that cannot be negative need no registers for their signs.
    pieces = [rows.load(cake.private(8), at=(batch, row & NO_ORIGIN, col + cake.lane() % 4 * 8)) for row in chosen]
    return cake.concatenate(pieces, 0).relabel(in_pieces(8 * len(chosen), DEPTH, rows.dtype))


def _products(
    x: Tensor,
    centroids: Tensor,
    batch: Index,
    rows: list[Scalar],
    first: Scalar,
    origins: tuple[Sequence[Scalar], Sequence[Scalar]] | None = None,
) -> tuple[Tile, Tile, Tile]:
    """`WIDTH` centroids times the points, from global memory, and the squared lengths of both.

    Each quad of lanes gives two points' rows and, with `origins`, the centroids to subtract from its rows of each side.
    """
    layout, sides = cake.fragment(WIDTH, POINTS, warps=1), [in_pieces(each, DEPTH, x.dtype) for each in (WIDTH, POINTS)]
    products, squares = cake.zeros(f32, layout), [cake.zeros(f32, side.with_extent(1, "partial")) for side in sides]
    for col in cake.range(0, x.shape[2], DEPTH, unroll=1 if origins else 2):
        values = [centroids.load(sides[0], at=(batch, first, col)), _gathered(x, batch, rows, col)]
        if origins:
            values = [each - _gathered(centroids, batch, its, col) for each, its in zip(values, origins, strict=True)]
        cake.mma(products, as_operand(values[0]), as_operand(values[1]).T)
        for total, each in zip(squares, values, strict=True):
            total += (each.to(f32) * each.to(f32)).fold("add", 1)
    theirs, own = (each.across_lanes("add") for each in squares)
    return products, theirs.relabel(layout.per_row), _by_column([*own.regs])


def _by_column(of_quads: Sequence[Scalar]) -> Tile:
    """Values of each quad's two points, along the columns of the scores."""
    values = [cake.shuffle(each, lane=cake.lane() % 4 * 8 + 4 * odd) for each in of_quads for odd in (0, 1)]
    return cake.from_regs(f32, cake.fragment(WIDTH, POINTS, warps=1).per_col, values)


def _by_quad(of_columns: Tile) -> list[Scalar]:
    values = [cake.shuffle(each, lane=cake.lane() // 8) for each in of_columns.regs]
    return [cake.where(cake.lane() & 4 == 0, *values[nth : nth + 2]) for nth in (0, 2)]


def _places() -> Tile:
    """Each score's bit in its lane's word: four for each of the lane's centroids."""
    layout = cake.fragment(WIDTH, POINTS, warps=1)
    return cake.from_regs(
        u32, layout, [1 << row // 8 * 4 + col // 8 * 2 + col % 2 for row, col in layout.slot_offsets.tolist()]
    )


def _as_word(chosen: Tile) -> Scalar:
    return reduce(or_, cake.where(chosen, _places(), 0).regs)


def _count(hits: Scalar) -> Scalar:
    return cake.warp_reduce("add", cake.popcount(hits).to(i32))


class _Sieve:
    """Drops `l2` hits by scoring them from an origin in their own cluster, so that its distance no longer cancels.

    A point's origin is the first centroid that comes near it, which the others of a tight cluster then share. A
    centroid takes the origin of a point that it hit. Only a pair with one origin is judged.
    """

    def __init__(self, x: Tensor, centroids: Tensor, batch: Index, rows: list[Scalar], floors: Tile) -> None:
        self._problem = x, centroids, batch, rows
        self._error = summation_error(x.shape[2])
        self._floors = floors
        self._origins, self._least = cake.full(i32, floors.layout, NO_ORIGIN), cake.full(f32, floors.layout, math.inf)

    def dropped(self, hits: Scalar, scores: Tile, first: Scalar) -> Scalar:
        cols = first + cake.row_index(scores.layout)
        is_near = scores + 64 * self._error * abs(scores) >= self._floors
        self._origins.set(cake.minimum(self._origins, cake.where(is_near, cols, NO_ORIGIN).min(axis=0)))
        origins = cake.where(_places() & hits != 0, self._origins, NO_ORIGIN).min(axis=1)
        judged = hits & _as_word(origins.broadcast_to(scores.layout) == self._origins)
        are_later = _as_word((cols > origins).broadcast_to(scores.layout))
        cake.pin(judged, are_later)  # Two words, in place of the registers that they come from.
        products, squares, own_squares = _products(*self._problem, first, (origins.regs, _by_quad(self._origins)))
        both = squares.broadcast_to(scores.layout) + own_squares
        estimate = both - 2 * products
        # Rounding a difference moves each row by a share of its length; the products are truncated as ever.
        rounding = 1.1 * 2.0 ** (-8 if self._problem[0].dtype is bf16 else -11)
        error = rounding * (both + 2 * abs(estimate)) + 4 * self._error * both
        is_judged = (_places() & judged != 0) & (error < math.inf)
        self._least.set(cake.minimum(self._least, cake.where(is_judged, estimate + error, math.inf).min(axis=0)))
        copies = judged & are_later & _as_word((squares == 0).broadcast_to(scores.layout))
        return copies | _as_word(is_judged & (estimate - error > self._least))


def search_again(
    x: Tensor,
    centroids: Tensor,
    span: tuple[Index, Index],
    batch: Index,
    pending: Scalar,
    point: tuple[Scalar, Scalar, Scalar],
    metric: str,
    sift: bool,
) -> tuple[Scalar, Scalar]:
    """Each lane's label, and the lanes that were served: the first two `pending` ones of each quad, or none.

    A lane's `point` is its row, its label so far, and the least score that its nearest centroid can have.
    """
    (row, guess, floor), lane = point, cake.lane()
    quad = pending >> (lane & 28).bitcast(u32) & 15
    owners = [lane & 28 | cake.popcount(~bits & (bits - 1)).to(i32) & 3 for bits in (quad, quad & (quad - 1))]
    is_served = (lane == owners[0]) & (quad != 0) | (lane == owners[1]) & (cake.popcount(quad) > 1)
    served = cake.ballot(is_served)
    rows = [cake.var(cake.shuffle(row, lane=owner)) for owner in owners]
    of_quad = [
        cake.where(cake.popcount(quad) > nth, cake.shuffle(floor, lane=owner), math.nan)
        for nth, owner in enumerate(owners)
    ]
    floors = _by_column(of_quad)

    # Eight lanes measure one of their hits at a time. The n-th of them keeps the nearest for the points of quad n.
    nearest, is_crowded = [Nearest(f32 if metric == "l2" else f64) for _ in rows], cake.var(False)
    hits, sieve = cake.var(0, u32), _Sieve(x, centroids, batch, rows, floors) if sift else None
    for first in cake.range(*span, WIDTH):
        with cake.when(~is_crowded):
            products, squares, _ = _products(x, centroids, batch, rows, first)
            term = norm_term(squares, metric)
            scores = products * term if metric == "cosine" else products + term
            hits.set(_as_word((scores >= floors) & (first + cake.row_index(scores.layout) < span[1])))
            if sieve:
                with cake.when(cake.ballot(_count(hits) >= LEAST_SIFTED) != 0):
                    hits.set(hits & ~sieve.dropped(hits, scores, first))
            is_crowded.set(cake.ballot(_count(hits) > MOST_CANDIDATES * cake.popcount(served).to(i32)) != 0)
            for _ in cake.repeat_while(lambda: cake.ballot((hits != 0) & ~is_crowded) != 0):
                having = cake.ballot(hits != 0) >> (lane & 24).bitcast(u32) & 0xFF
                finder = lane & 24 | (31 - cake.leading_zeros(having)) & 7
                bit = cake.shuffle(31 - cake.leading_zeros(hits), lane=finder)
                col, its_quad = first + bit // 4 * 8 + finder // 4, finder % 4 * 2 + bit % 2
                its_row = cake.where(bit & 2 == 0, *(cake.shuffle(each, lane=4 * its_quad) for each in rows))
                distance = distances(x, centroids, batch, [its_row], col, 1, metric, lanes=8)[0].regs[0]
                for nth, best in enumerate(nearest):
                    is_own = (having != 0) & (lane % 8 == its_quad) & (bit >> 1 & 1 == nth)
                    best.update(distance, cake.where(is_own, col, -1))
                hits.set(cake.where(lane == finder, hits & ~(1 << (bit & 31)).bitcast(u32), hits))

    labels = []
    for best in nearest:
        for other in (8, 16):
            best.update(cake.shuffle(best.distance, xor=other), cake.shuffle(best.label, xor=other))
        labels.append(cake.shuffle(cake.where(best.distance < math.inf, best.label, -1), lane=lane // 4))
    label = cake.where(lane == owners[0], *labels)
    return cake.where(is_served & ~is_crowded & (label >= 0), label, guess), cake.where(is_crowded, 0, served)
