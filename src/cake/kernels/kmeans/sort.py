"""A stable counting sort of the points by label: count each chunk's labels, scan the counts, and place the points."""

from collections.abc import Iterator
from itertools import accumulate

import cake
from cake import Index, InOut, Out, Scalar, Tensor, Tile, i32
from cake.helpers.portable import EVERY_TARGET, follow_previous_launch
from cake.kernels.kmeans.exact import Real

B, N, K, CHUNKS, GROUPS = cake.dims("B N K C G")
CHUNKS_A_WARP = 16


def share_of_sort(counts: Tensor, bits: int) -> tuple[Scalar, Scalar, Scalar]:
    """Declare a grid of one warp for each batch, chunk of points and range of `2**bits` clusters."""
    batches, chunks, k = counts.shape
    ranges = cake.cdiv(k, 1 << bits)
    block = cake.grid(batches * chunks * ranges)
    return block // ranges // chunks, block // ranges % chunks, block % ranges << bits


def chunk_labels(
    labels: Tensor, weights: Tensor | None, batch: Scalar, chunk: Scalar, chunks: Index
) -> Iterator[tuple[Scalar, Scalar]]:
    """A chunk's points and their labels, in order, 32 at a time. A point of no weight has label -1.

    The next 256 are loaded while these are used.
    """
    n, layout = labels.shape[1], cake.blocked(1, 256, across=32)
    length = cake.cdiv(n, layout.cols * chunks) * layout.cols

    def labels_from(first: Scalar) -> Tile:
        found = labels.load(layout, at=(batch, first), other=-1)
        return found if weights is None else cake.where(weights.load(layout, at=(batch, first)) > 0, found, -1)

    start, stop = chunk * length, cake.minimum(chunk * length + length, n)
    upcoming = labels_from(start)
    for first in cake.range(start, stop, layout.cols):
        found = upcoming.copy()
        upcoming.set(labels_from(first + layout.cols))
        for point in cake.range(first, cake.minimum(first + layout.cols, n), 32, unroll=4):
            yield point + cake.lane(), found.regs[0]
            found.set(found.relabel(layout, [*range(1, layout.slots), 0]))


@cake.schedule(target=EVERY_TARGET, name="kmeans-count", dependent=True)
def count_members(
    labels: Tensor[i32, B, N],
    weights: Tensor[Real, B, N] | None,
    counts: Out[i32, B, CHUNKS, K],
    has_empty: Out[i32, B],
    *,
    bits: int = 10,
) -> None:
    """It also clears `has_empty`, for the scan to set."""
    team, counters = cake.role("count", warps=1), cake.shared(i32, 1 << bits)
    batch, chunk, lowest = share_of_sort(counts, bits)
    with team:
        layout = cake.blocked(1, 1 << bits, across=32)
        counters.store(cake.zeros(i32, layout))
        cake.sync_warp()
        follow_previous_launch()
        for _, label in chunk_labels(labels, weights, batch, chunk, counts.shape[1]):
            with cake.when(((index := label - lowest) >= 0) & (index < 1 << bits)):
                counters.atomic("add", 1, at=index)
        cake.sync_warp()
        counts.store(counters.load(layout), at=(batch, chunk, lowest))
        has_empty.store(0, at=batch, mask=(chunk == 0) & (lowest == 0) & (cake.lane() == 0))


@cake.schedule(target=EVERY_TARGET, name="kmeans-offsets", dependent=True)
def counts_to_offsets(
    counts: InOut[i32, B, CHUNKS, K], group_sizes: Out[i32, B, GROUPS], has_empty: InOut[i32, B], *, warps: int = 32
) -> None:
    """A CTA takes a group of 32 clusters. Each count becomes the place of its first point among the group's points."""
    batches, groups = group_sizes.shape
    team, by_warp = cake.role("scan", warps=warps), cake.shared(i32, (warps, 32))
    block = cake.grid(batches * groups)
    with team:
        follow_previous_launch()
        batch, group = block // groups, block % groups
        cluster, layout = 32 * group + cake.lane(), cake.private(CHUNKS_A_WARP)
        at = (batch, CHUNKS_A_WARP * cake.warp(), cluster)
        column = counts.load(layout, at=at, axes=(None, 1))
        by_warp[cake.warp(), cake.lane()] = column.sum(axis=1).regs[0]
        team.sync()
        sizes = by_warp.load(cake.private(1, warps), at=(0, cake.lane()))
        size = sizes.sum(axis=0).regs[0]
        earlier_chunks = cake.where(cake.row_index(sizes.layout) < cake.warp(), sizes, 0).sum(axis=0).regs[0]
        through = cake.warp_scan("add", size)
        places = [*accumulate(column.regs, initial=through - size + earlier_chunks)]
        counts.store(cake.from_regs(i32, layout, places[:-1]), at=at, axes=(None, 1))
        group_sizes.store(through, at=(batch, group), mask=cake.thread() == 31)
        has_empty.atomic("or", 1, at=batch, mask=(size == 0) & (cluster < counts.shape[2]) & (cake.warp() == 0))


@cake.schedule(target=EVERY_TARGET, name="kmeans-sort", dependent=True)
def place_members(
    labels: Tensor[i32, B, N],
    weights: Tensor[Real, B, N] | None,
    offsets: Tensor[i32, B, CHUNKS, K],
    group_sizes: Tensor[i32, B, GROUPS],
    order: Out[i32, B, N],
    starts: Out[i32, B, "K + 1"],
    *,
    bits: int = 10,
) -> None:
    """Write the sorted list. The first chunk's warps also write where each cluster starts in it."""
    team, k = cake.role("place", warps=1), offsets.shape[2]
    next_place, lanes_with = cake.shared(i32, 1 << bits), cake.shared(i32, 1 << bits)
    batch, chunk, lowest = share_of_sort(offsets, bits)
    with team:
        layout = cake.blocked(1, 1 << bits, across=32)
        lanes_with.store(cake.zeros(i32, layout))
        follow_previous_launch()
        next_place.store(offsets.load(layout, at=(batch, chunk, lowest)))
        earlier, size = cake.var(0), group_sizes[batch, lowest // 32 + cake.lane()]
        for group in cake.range(cake.lane(), lowest // 32, 32):
            earlier += group_sizes[batch, group]
        group_end = cake.warp_reduce("add", earlier) + cake.warp_scan("add", size)
        group_start = group_end - size
        cake.sync_warp()
        with cake.when(chunk == 0):
            for first in cake.range(0, cake.minimum(k - lowest, 1 << bits), 32):
                start = cake.shuffle(group_start, lane=first // 32) + next_place[(first + cake.lane()) % (1 << bits)]
                starts.store(start, at=(batch, lowest + first + cake.lane()), mask=lowest + first + cake.lane() < k)
            starts.store(group_end, at=(batch, k), mask=(cake.lane() == 31) & (k - lowest <= 1 << bits))
        cake.assume_disjoint(order, "the counts give each point a place of its own")
        cake.assume_written(order, "the list is read only up to the last cluster's end")
        for point, label in chunk_labels(labels, weights, batch, chunk, offsets.shape[1]):
            index = label - lowest
            mine = (index >= 0) & (index < 1 << bits) & (label < k)
            own, bit = index % (1 << bits), 1 << cake.lane()
            with cake.when(mine):
                lanes_with.atomic("or", bit, at=own)
            cake.sync_warp()
            twins = lanes_with[own]
            place = next_place[own] + cake.popcount(twins & (bit - 1))
            order.store(point, at=(batch, cake.shuffle(group_start, lane=own // 32) + place), mask=mine)
            cake.sync_warp()
            with cake.when(mine & (twins & -bit == bit)):
                last = cake.assume_distinct(own, "one lane is the last with its label")
                next_place[last], lanes_with[last] = place + 1, 0
            cake.sync_warp()


def sort_by_label(
    labels: Tensor, weights: Tensor | None, k: Index, few_clusters: bool, many_problems: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """In a program: the points of some weight in order, where each cluster starts, and whether any is empty.

    With `few_clusters` or `many_problems`, each problem gets fewer chunks and smaller CTAs.
    """
    (batches, n), (bits, warps) = labels.shape, (5, 1) if few_clusters else (10, 4 if many_problems else 32)
    # Enough chunks to fill the device, but no more counters than there are points or than L2 holds with ease.
    to_fill = cake.minimum(cake.cdiv(16 * cake.sm_count(), batches), CHUNKS_A_WARP * warps)
    affordable = cake.cdiv(cake.maximum(n, (1 << 21) // batches), k)
    counts = cake.scratch(i32, (batches, cake.minimum(cake.minimum(cake.cdiv(n, 256), to_fill), affordable), k))
    group_sizes, has_empty = cake.scratch(i32, (batches, cake.cdiv(k, 32))), cake.scratch(i32, (batches,))
    order, starts = cake.scratch(i32, (batches, n)), cake.scratch(i32, (batches, k + 1))
    count_members(labels, weights, counts, has_empty, bits=bits)
    counts_to_offsets(counts, group_sizes, has_empty, warps=warps)
    place_members(labels, weights, counts, group_sizes, order, starts, bits=bits)
    return order, starts, has_empty
