"""A warp's second search for up to 16 doubtful points: score them again, and subtract only the centroids in doubt."""

import math
from functools import reduce
from operator import or_

import cake
from cake import Index, Scalar, Tensor, Tile, f32, f64, i32, u32
from cake.helpers.portable import as_operand, in_pieces
from cake.kernels.kmeans.exact import Nearest, distances

POINTS, WIDTH, DEPTH = 16, 64, 32
MOST_CANDIDATES = 20
"""For each point, among `WIDTH` centroids. With more, it is faster to subtract them all."""


def norm_term(square: Tile, metric: str) -> Tile | float:
    """What a centroid's products are multiplied by, for `cosine`, or else what is added to them."""
    return {"l2": -0.5 * square, "cosine": cake.where(square > 0, cake.rsqrt(square), 0), "dot": 0.0}[metric]


def _scores(x: Tensor, centroids: Tensor, batch: Index, rows: list[Scalar], first: Scalar, metric: str) -> Tile:
    """`WIDTH` centroids against the points, from global memory. Each quad of lanes gives two points' rows."""
    layout, theirs = cake.fragment(WIDTH, POINTS, warps=1), in_pieces(WIDTH, DEPTH, x.dtype)
    products, squares = cake.zeros(f32, layout), cake.zeros(f32, theirs.with_extent(1, "partial"))
    for col in cake.range(0, x.shape[2], DEPTH):
        pieces = [x.load(cake.private(8), at=(batch, row, col + cake.lane() % 4 * 8)) for row in rows]
        points = cake.concatenate(pieces, 0).relabel(in_pieces(POINTS, DEPTH, x.dtype))
        values = centroids.load(theirs, at=(batch, first, col))
        cake.mma(products, as_operand(values), as_operand(points).T)
        squares += (values.to(f32) * values.to(f32)).fold("add", 1)
    term = norm_term(squares.across_lanes("add").relabel(layout.per_row), metric)
    return products * term if metric == "cosine" else products + term


def _hits(scores: Tile, floors: Tile) -> Scalar:
    """A bit for each score that reaches its point's floor: four for each of this lane's centroids."""
    places = [row // 8 * 4 + col // 8 * 2 + col % 2 for row, col in scores.layout.slot_offsets.tolist()]
    bits = cake.from_regs(u32, scores.layout, [1 << place for place in places])
    return reduce(or_, cake.where(scores >= floors, bits, 0).regs)


def search_again(
    x: Tensor,
    centroids: Tensor,
    span: tuple[Index, Index],
    batch: Index,
    pending: Scalar,
    point: tuple[Scalar, Scalar, Scalar],
    metric: str,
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
    of_columns = [cake.shuffle(each, lane=lane % 4 * 8 + 4 * odd) for each in of_quad for odd in (0, 1)]
    floors = cake.from_regs(f32, cake.fragment(WIDTH, POINTS, warps=1).per_col, of_columns)

    # Eight lanes measure one of their hits at a time. The n-th of them keeps the nearest for the points of quad n.
    nearest, is_crowded = [Nearest(f32 if metric == "l2" else f64) for _ in rows], cake.var(False)
    hits = cake.var(0, u32)
    for first in cake.range(*span, WIDTH):
        with cake.when(~is_crowded):
            hits.set(_hits(_scores(x, centroids, batch, rows, first, metric), floors))
            count = cake.warp_reduce("add", cake.popcount(hits).to(i32))
            is_crowded.set(cake.ballot(count > MOST_CANDIDATES * cake.popcount(served).to(i32)) != 0)
            for _ in cake.repeat_while(lambda: cake.ballot((hits != 0) & ~is_crowded) != 0):
                having = cake.ballot(hits != 0) >> (lane & 24).bitcast(u32) & 0xFF
                finder = lane & 24 | (31 - cake.leading_zeros(having)) & 7
                bit = cake.shuffle(31 - cake.leading_zeros(hits), lane=finder)
                col, its_quad = first + bit // 4 * 8 + finder // 4, finder % 4 * 2 + bit % 2
                its_row = cake.where(bit & 2 == 0, *(cake.shuffle(each, lane=4 * its_quad) for each in rows))
                distance = distances(x, centroids, batch, [its_row], col, 1, metric, lanes=8)[0].regs[0]
                for nth, best in enumerate(nearest):
                    is_own = (having != 0) & (col < span[1]) & (lane % 8 == its_quad) & (bit >> 1 & 1 == nth)
                    best.update(distance, cake.where(is_own, col, -1))
                hits.set(cake.where(lane == finder, hits & ~(1 << (bit & 31)).bitcast(u32), hits))

    labels = []
    for best in nearest:
        for other in (8, 16):
            best.update(cake.shuffle(best.distance, xor=other), cake.shuffle(best.label, xor=other))
        labels.append(cake.shuffle(cake.where(best.distance < math.inf, best.label, -1), lane=lane // 4))
    label = cake.where(lane == owners[0], *labels)
    return cake.where(is_served & ~is_crowded & (label >= 0), label, guess), cake.where(is_crowded, 0, served)
