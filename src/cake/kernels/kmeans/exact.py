"""Distances without tensor cores, for any element type. They subtract before they square, so nothing cancels."""

import math
from collections.abc import Sequence
from typing import TypeVar

import cake
from cake import DType, Index, Out, Scalar, Strided, Tensor, Tile, bf16, f16, f32, f64, i8, i32, u8
from cake.helpers.portable import EVERY_TARGET, follow_previous_launch

B, N, K, D = cake.dims("B N K D")
Element, Real = cake.OneOf(f32, f64, bf16, f16), cake.OneOf(f32, f64)
Point, Centre = (cake.OneOf(*Element.options, u8, i8) for _ in range(2))
"""Rows of bytes have float32 centroids, so the two types are chosen separately."""
Values = TypeVar("Values", Scalar, Tile)
EXAMPLE = {"B": 2, "N": 65536, "K": 256, "D": 64}
SPAN = 8


def real_type(dtype: DType) -> DType:
    """The type of distances between, and of weights on, points of this type."""
    return f64 if dtype is f64 else f32


def centroid_type(dtype: DType) -> DType:
    return dtype if dtype.is_float else f32


def widened(value: Values, dtype: DType) -> Values:
    return value.to(real_type(value.dtype) if value.dtype.is_float else dtype).to(dtype)


def summation_error(d: Index) -> Scalar:
    """What a tensor core's truncation may add to a score of `d` terms, relative to the rows' squared length.

    From Hopper on it truncates once for every 16 terms. Ampere and Ada do so for every 8, and keep one bit fewer of
    each. Eight more units cover the norms.
    """
    d = cake.var(d) if isinstance(d, int) else d
    return (d // (16 if cake.target().capability >= (9, 0) else 4) + 8).to(f32) * 2.0**-23


def distances(
    x: Tensor,
    others: Tensor,
    batch: Index,
    rows: Sequence[Index],
    first: Index,
    count: int,
    metric: str,
    lanes: int = 1,
) -> list[Tile]:
    """For each of this thread's `rows` of `x`, its distances to `count` rows of `others` from `first`.

    A distance is a squared length, one minus a cosine, or minus a dot product. The last two cancel, and are float64.
    Each group of `lanes` neighbouring lanes asks for the same rows, and shares out their columns.
    """
    layout, dtype = cake.private(SPAN, count), real_type(x.dtype) if metric == "l2" else f64
    sums, own_squares = ([cake.zeros(dtype, layout.per_row) for _ in rows] for _ in range(2))
    squares = cake.zeros(dtype, layout.per_row)
    for col in cake.range(0, x.shape[2], lanes * SPAN, unroll=2 if lanes > 1 else 1):
        start = col + cake.lane() % lanes * SPAN
        theirs = widened(others.load(layout, at=(batch, first, start)), dtype)
        if metric == "cosine":
            squares += (theirs * theirs).sum(axis=1)
        for row, total, own_square in zip(rows, sums, own_squares, strict=True):
            mine = widened(x.load(layout.per_col, at=(batch, row, start)), dtype).broadcast_to(layout)
            total += ((mine - theirs) * (mine - theirs) if metric == "l2" else -mine * theirs).sum(axis=1)
            if metric == "cosine":
                own_square += (mine * mine).sum(axis=1)
    for bit in (1, 2, 4, 8, 16)[: lanes.bit_length() - 1]:
        for part in (*sums, *own_squares, squares) if metric == "cosine" else sums:
            part += cake.shuffle(part, xor=bit)
    if metric != "cosine":
        return sums
    lengths = [cake.sqrt(own_square) * cake.sqrt(squares) for own_square in own_squares]
    return [
        cake.where(size == 0, 1, cake.maximum(1 + total / size, 0)) for total, size in zip(sums, lengths, strict=True)
    ]


class Nearest:
    """The least finite distance so far, and the lowest column that has it; before there is one, column 0."""

    def __init__(self, dtype: DType) -> None:
        self.distance, self.label = cake.var(math.inf, dtype), cake.var(0)

    def update(self, distance: Scalar, col: Scalar) -> None:
        nearer = (col >= 0) & ((distance < self.distance) | ((distance == self.distance) & (col < self.label)))
        self.label.set(cake.where(nearer, col, self.label))
        self.distance.set(cake.where(nearer, distance, self.distance))


def least_in_warp(value: Scalar, index: Scalar) -> tuple[Scalar, Scalar]:
    """The least of the lanes' values, and the least index that has it."""
    least = cake.warp_reduce("min", value)
    return least, cake.warp_reduce("min", cake.where(value == least, index, 2**31 - 1))


def nearest_by_warp(
    x: Tensor, centroids: Tensor, span: tuple[Index, Index], batch: Index, rows: Sequence[Index], metric: str
) -> list[Scalar]:
    """Each point's nearest in this `span` of the centroids, found by a warp whose lanes take four centroids each."""
    dtype = real_type(x.dtype) if metric == "l2" else f64
    nearest, (start, stop) = [Nearest(dtype) for _ in rows], span
    for base in cake.range(start, stop, 128):
        first = base + 4 * cake.lane()
        with cake.when(first < stop):
            for best, found in zip(nearest, distances(x, centroids, batch, rows, first, 4, metric), strict=True):
                for nth, distance in enumerate(found.regs):
                    best.update(distance, cake.where(first + nth < stop, first + nth, -1))
    return [least_in_warp(best.distance, best.label)[1] for best in nearest]


def require_whole_vectors(*tensors: Tensor) -> None:
    for tensor in tensors:
        unit = 16 // tensor.dtype.size
        for extent in (tensor.shape[2], *tensor.strides[:2]):
            cake.require(extent % unit == 0, "with `aligned`, rows must be whole, aligned runs of 16 bytes")


@cake.schedule(target=EVERY_TARGET, name="kmeans-assign-exact", example=EXAMPLE)
def assign_exact(
    x: Strided[Tensor[Point, B, N, D]],
    centroids: Strided[Tensor[Centre, B, K, D]],
    labels: Out[i32, B, N],
    *,
    metric: str = "l2",
    aligned: bool = True,
    few_points: bool = False,
) -> None:
    """The nearest centroid in float32 or float64: two points a thread or, with `few_points`, one point a warp."""
    (batches, n, _), k = x.shape, centroids.shape[1]
    if aligned:
        require_whole_vectors(x, centroids)
    team = cake.role("search", warps=4)
    points, group = 4 if few_points else 256, 8 if metric == "l2" and x.dtype is not f64 else 4
    block = cake.grid(batches * cake.cdiv(n, points))
    with team:
        batch, first = block // cake.cdiv(n, points), block % cake.cdiv(n, points) * points
        if few_points:
            row = first + cake.warp()
            (label,) = nearest_by_warp(x, centroids, (0, k), batch, [row], metric)
            labels.store(label, at=(batch, row), mask=cake.lane() == 0)
            return
        rows = [first + cake.thread(), first + 128 + cake.thread()]
        dtype = real_type(x.dtype) if metric == "l2" else f64
        bests, chosen = [cake.var(math.inf, dtype) for _ in rows], [cake.var(0) for _ in rows]
        for base in cake.range(0, k, group):
            found = distances(x, centroids, batch, rows, base, group, metric)
            for tile, best, label in zip(found, bests, chosen, strict=True):
                for nth, distance in enumerate(tile.regs):
                    nearer = (distance < best) & (base + nth < k)
                    label.set(cake.where(nearer, base + nth, label))
                    best.set(cake.where(nearer, distance, best))
        for row, label in zip(rows, chosen, strict=True):
            labels[batch, row] = label


@cake.schedule(
    target=EVERY_TARGET, name="kmeans-assign-narrow", static=[D], example={**EXAMPLE, "D": 3}, dependent=True
)
def assign_narrow(
    x: Strided[Tensor[Point, B, N, D]], centroids: Strided[Tensor[Centre, B, K, D]], labels: Out[i32, B, N]
) -> None:
    """`l2` for a few columns, in float32. Four points stay in each thread while the centroids pass through smem."""
    (batches, n, d), k = x.shape, centroids.shape[1]
    team, staged = cake.role("search", warps=4), cake.shared(f32, (128, cake.cdiv(d, 4) * 4))
    block = cake.grid(batches * cake.cdiv(n, 512))
    with team:
        follow_previous_launch()
        batch, first = block // cake.cdiv(n, 512), block % cake.cdiv(n, 512) * 512 + 4 * cake.thread()
        layout, padded = cake.private(d, 4), cake.private(staged.shape[1])
        points = x.load(layout, at=(batch, first, 0), axes=(1, 2)).to(f32)
        least, label = cake.full(f32, layout.per_row, math.inf), cake.zeros(i32, layout.per_row)
        for base in cake.range(0, k, 128):
            team.sync()
            staged.store(centroids.load(padded, at=(batch, base + cake.thread(), 0)).to(f32), at=(cake.thread(), 0))
            team.sync()
            for nth in cake.range(cake.minimum(k - base, 128), unroll=4):
                difference = points - staged.load(padded, at=(nth, 0)).relabel(layout.per_col, range(d))
                distance = (difference * difference).sum(axis=1)
                label.set(cake.where(distance < least, base + nth, label))
                least.set(cake.minimum(distance, least))
        labels.store(label, at=(batch, first))


@cake.schedule(target=EVERY_TARGET, name="kmeans-distances", static=[D], example=EXAMPLE, dependent=True)
def own_distances(
    x: Tensor[Point, B, N, D],
    centroids: Tensor[Centre, B, K, D],
    labels: Tensor[i32, B, N],
    wanted: Tensor[i32, B] | None,
    out: Out[Real, B, N],
    *,
    metric: str = "l2",
) -> None:
    """Each point's distance to its own centroid, in the batches where `wanted` is not zero."""
    batches, n, d = x.shape
    team, lanes = cake.role("measure", warps=8), 8 if d >= 128 else 4 if d >= 32 else 1
    step = team.threads // lanes
    blocks = cake.minimum(cake.cdiv(n, step), cake.cdiv(8 * cake.sm_count(), cake.maximum(batches, 1)))
    block = cake.grid(batches * blocks)
    with team:
        follow_previous_launch()
        batch = block // blocks
        with cake.when(True if wanted is None else wanted[batch] != 0, rare=wanted is not None):
            for top in cake.range(block % blocks * step, n, blocks * step):
                row = top + cake.thread() // lanes
                (distance,) = distances(x, centroids, batch, [row], labels[batch, row], 1, metric, lanes)
                out.store(distance.regs[0].to(out.dtype), at=(batch, row), mask=cake.lane() % lanes == 0)


@cake.schedule(target=EVERY_TARGET, name="kmeans-transform", example=EXAMPLE)
def all_distances(x: Tensor[Point, B, N, D], centroids: Tensor[Centre, B, K, D], out: Out[Real, B, N, K]) -> None:
    """The Euclidean distance, not squared, from each point to each centroid."""
    batches, n, k = out.shape
    team = cake.role("measure", warps=4)
    block = cake.grid(batches * cake.cdiv(n, 128))
    with team:
        batch, row = block // cake.cdiv(n, 128), block % cake.cdiv(n, 128) * 128 + cake.thread()
        for base in cake.range(0, k, 8):
            (squares,) = distances(x, centroids, batch, [row], base, 8, "l2")
            out.store(cake.sqrt(squares).to(out.dtype), at=(batch, row, base))


@cake.schedule(target=EVERY_TARGET, name="kmeans-unit-weights", static=[D], example={"B": 2, "N": 65536, "D": 64})
def unit_weights(x: Tensor[Point, B, N, D], weights: Tensor[Real, B, N] | None, out: Out[Real, B, N]) -> None:
    """Weights divided by the points' lengths, under which a sum of points is a sum of their directions."""
    batches, n, _ = x.shape
    team = cake.role("measure", warps=4)
    block = cake.grid(batches * cake.cdiv(n, 128))
    with team:
        batch, row = block // cake.cdiv(n, 128), block % cake.cdiv(n, 128) * 128 + cake.thread()
        length = cake.sqrt(-distances(x, x, batch, [row], row, 1, "dot")[0].regs[0])
        out[batch, row] = cake.where(length > 0, weight_of(weights, batch, row) / length, 0).to(out.dtype)


def weight_of(weights: Tensor | None, batch: Index, row: Index) -> Scalar | float:
    """In float64. A negative weight, or NaN, counts as zero."""
    return 1.0 if weights is None else cake.maximum(weights[batch, row].to(f64), 0)


@cake.schedule(target=EVERY_TARGET, name="kmeans-total", example={"B": 2, "N": 65536})
def total(values: Tensor[Real, B, N], weights: Tensor[Real, B, N] | None, out: Out[f64, B]) -> None:
    """Each batch's weighted sum, in a fixed order."""
    team = cake.role("add", warps=32)
    by_warp = cake.shared(f64, team.warps)
    batch = cake.grid(values.shape[0])
    with team:
        mine = cake.var(0, f64)
        layout = cake.blocked(1, 16 * team.threads, across=team.threads)
        for first in cake.range(0, values.shape[1], layout.cols):
            part = values.load(layout, at=(batch, first)).to(f64)
            if weights is not None:
                part *= cake.maximum(weights.load(layout, at=(batch, first)).to(f64), 0)
            mine += part.fold("add", 1).regs[0]
        whole = cake.warp_reduce("add", mine)
        with cake.leader("warp"):
            by_warp[cake.warp()] = whole
        team.sync()
        with cake.leader():
            out[batch] = by_warp.load(cake.private(team.warps)).sum(axis=1).regs[0]
