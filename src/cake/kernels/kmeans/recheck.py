"""Deciding among a point's candidates, from the original rows. A warp loads each candidate once for a whole group."""

import math

import cake
from cake import InOut, Scalar, Strided, Tensor, Tile, f32, f64, i32, tf32, u32
from cake.helpers.portable import EVERY_TARGET, follow_previous_launch
from cake.kernels.kmeans.doubt_groups import GROUP, ROUND, DoubtGroup, collect_doubts
from cake.kernels.kmeans.doubts import when_given_up
from cake.kernels.kmeans.exact import Centre, Nearest, Point, require_whole_vectors, summation_error, widened
from cake.kernels.kmeans.subsets import searched

B, N, K, D, TILES, SLOTS = cake.dims("B N K D T S")
NO_COLUMN = 2**31 - 1


def candidate_distances(x: Tensor, centroids: Tensor, group: DoubtGroup, cols: list[Scalar], metric: str) -> Tile:
    """Eight lanes share out the columns of the group's rows and of the centroids `cols`. Each ends with one row.

    For `cosine` and `dot`, which cancel, it gives float64 numbers that rise with the distance.
    """
    dtype, batch = f32 if metric == "l2" else f64, group.batch
    run = 4 if f32 in (x.dtype, centroids.dtype) or dtype is f64 else 8
    layout, lane = cake.private(run, len(cols)), cake.lane() % GROUP
    sums, squares = [cake.zeros(dtype, layout.per_row) for _ in group.rows], cake.zeros(dtype, layout.per_row)
    for first in cake.range(0, x.shape[2], GROUP * run):
        col = first + lane * run
        loaded = [centroids.load(cake.private(run), at=(batch, at, col)) for at in cols]
        theirs = widened(cake.concatenate(loaded, 0), dtype)
        if metric == "cosine":
            squares += (theirs * theirs).sum(axis=1)
        for total, row in zip(sums, [x.load(layout.per_col, at=(batch, at, col)) for at in group.rows], strict=True):
            left = theirs - widened(row, dtype) if metric == "l2" else theirs
            total += (left * (left if metric == "l2" else -widened(row, dtype))).sum(axis=1)
    for bit in (4, 2, 1):  # A lane keeps half of its rows, and adds its neighbour's part of them.
        upper = lane & bit != 0
        halves = zip(sums[:bit], sums[bit:], strict=True)
        sums = [cake.where(upper, b, a) + cake.shuffle(cake.where(upper, a, b), xor=bit) for a, b in halves]
        if metric == "cosine":
            squares += cake.shuffle(squares, xor=bit)
    return cake.where(squares == 0, 0, sums[0] / cake.sqrt(squares)) if metric == "cosine" else sums[0]


def nearest_by_subtraction(x: Tensor, centroids: Tensor, group: DoubtGroup, metric: str) -> Scalar:
    """Each lane's label. In each round, a quarter of the warp takes four candidates."""
    nearest = Nearest(f32 if metric == "l2" else f64)
    for col in group.rounds():
        cols = [cake.shuffle(col, lane=cake.lane() // GROUP * 4 + nth) for nth in range(4)]
        for distance, at in zip(candidate_distances(x, centroids, group, cols, metric).regs, cols, strict=True):
            nearest.update(distance, at)
    for bit in (8, 16):
        nearest.update(cake.shuffle(nearest.distance, xor=bit), cake.shuffle(nearest.label, xor=bit))
    return nearest.label


def tf32_parts(values: Tile) -> tuple[Tile, Tile]:
    """Each lane's pieces of one or two rows as two operands that add up to them, with their columns shuffled alike."""
    fragment = cake.fragment(8 * values.shape[0], 4 * values.shape[1], tf32, warps=1)
    whole = values.relabel(
        fragment, [row // 8 * values.shape[1] + col // 4 for row, col in fragment.slot_offsets.tolist()]
    )
    high = (whole.bitcast(u32) & 0xFFFFE000).bitcast(f32)
    return high.bitcast(tf32), (whole - high).bitcast(tf32)


def local_products(x: Tensor, centroids: Tensor, group: DoubtGroup, cols: list[Scalar]) -> tuple[Tile, Tile, Scalar]:
    """With the common candidate as origin: 16 candidates times the 8 points, and the squared lengths of both."""
    layout, piece, batch = cake.fragment(ROUND, GROUP, warps=1), cake.private(8), group.batch
    row, large, small = cake.shuffle(group.row, lane=cake.lane() // 4), cake.zeros(f32, layout), cake.zeros(f32, layout)
    their_squares, own_squares = cake.zeros(f32, cake.private(8, 2).per_row), cake.zeros(f32, piece.per_row)
    for first in cake.range(0, x.shape[2], 32):

        def load(rows: Tensor, at: Scalar, first: Scalar = first) -> Tile:
            run = min(8, 16 // x.dtype.size, 16 // centroids.dtype.size)
            starts = (first + part * 4 + cake.lane() % 4 * run for part in range(0, 8, run))
            return cake.concatenate([rows.load(cake.private(run), at=(batch, at, col)) for col in starts], 1).to(f32)

        origin = load(centroids, group.candidate)
        theirs, mine = cake.concatenate([load(centroids, at) - origin for at in cols], 0), load(x, row) - origin
        their_squares += (theirs * theirs).sum(axis=1)
        own_squares += (mine * mine).sum(axis=1)
        (their_high, their_low), (own_high, own_low) = tf32_parts(theirs), tf32_parts(mine)
        cake.mma(large, their_high, own_high.T)
        cake.mma(small, their_high, own_low.T)
        cake.mma(small, their_low, own_high.T)
    squares = their_squares.relabel(layout.with_extent(1, "partial")).across_lanes("add")
    return large + small, squares, own_squares.regs[0]


def nearest_by_local_products(x: Tensor, centroids: Tensor, group: DoubtGroup) -> tuple[Scalar, Scalar]:
    """Each lane's label, and whether all the group's are beyond doubt.

    Within a tight cluster, products cancel no more than its own size makes them. Copies of the origin count as one.
    """
    layout, error = cake.fragment(ROUND, GROUP, warps=1), 2 * summation_error(2 * x.shape[2]) + 2.0**-18
    least, second, upper = (cake.full(f32, layout, math.inf) for _ in range(3))
    label, first_copy, own_square = cake.full(i32, layout, NO_COLUMN), cake.var(NO_COLUMN), cake.var(0.0)
    for col in group.rounds():
        cols = [cake.shuffle(col, lane=cake.lane() // 4 + half) for half in (0, 8)]
        products, squares, own_part = local_products(x, centroids, group, cols)
        own_square.set(own_part)
        its_col = cake.from_regs(i32, layout.per_row, cols)
        copies = cake.where((its_col >= 0) & (squares == 0), its_col, NO_COLUMN)
        first_copy.set(cake.minimum(first_copy, cake.minimum(*copies.regs)))
        estimate = cake.where((its_col >= 0) & (squares != 0), squares, math.inf) - 2 * products
        lower = estimate - error * squares
        second.set(cake.minimum(second, cake.maximum(lower, least)))
        label.set(cake.where(lower < least, its_col, label))
        upper.set(cake.where(lower < least, estimate + error * squares, upper))
        least.set(cake.minimum(lower, least))

    lowest = least.min(axis=0)
    winner = cake.where(least == lowest, label, NO_COLUMN).min(axis=0)
    rival = cake.minimum(cake.where(label == winner, second, least).min(axis=0), 0)  # The origin's estimate is 0.
    at_most = cake.where(label == winner, upper, math.inf).min(axis=0)
    for bit in (1, 2):
        own_square += cake.shuffle(own_square, xor=bit)
    margin = 2 * error * cake.warp_reduce("max", own_square) + 1e-30
    chosen = cake.where(at_most + margin < rival, winner, -1)
    chosen = cake.where(lowest > margin, cake.warp_reduce("min", first_copy), chosen)
    even, odd = (cake.shuffle(each, lane=cake.lane() % GROUP // 2) for each in chosen.regs)
    mine = cake.where(cake.lane() % 2 == 0, even, odd)
    return mine, cake.ballot((mine < 0) | (mine == NO_COLUMN)) == 0


@cake.schedule(target=EVERY_TARGET, name="kmeans-recheck", dependent=True, blocks_per_sm="occupancy")
def search_candidates(
    x: Strided[Tensor[Point, B, N, D]],
    centroids: Strided[Tensor[Centre, B, K, D]],
    masks: Tensor[i32, B, TILES, N, 4],
    groups: Tensor[i32, 1],
    doubts: Tensor[i32, SLOTS],
    labels: InOut[i32, B, N],
    doubtful: Tensor[i32, 2] | None,
    count: Tensor[i32, 4] | None,
    *,
    metric: str = "l2",
    aligned: bool = True,
    occupancy: int = 4,
) -> None:
    """A crowded group is tried on the tensor cores first. Whichever decides, the label is that of subtraction."""
    if aligned:
        require_whole_vectors(x, centroids)
    team = cake.role("recheck", warps=4)
    blocks = cake.minimum(cake.cdiv(doubts.shape[0], team.warps * GROUP), occupancy * cake.sm_count())
    block = cake.grid(blocks)
    follow_previous_launch()
    with team, when_given_up(doubtful):
        cake.assume_disjoint(labels, "a point is in one group")
        cake.assume_written(doubts, "`groups` counts the groups that were written")
        # Neighbouring groups often have the same candidates, which then come from L1.
        first, step = GROUP * (block * team.warps + cake.warp()), GROUP * team.warps * blocks
        stop, lane = GROUP * cake.shuffle(groups[0], lane=0), cake.lane() % GROUP
        point = cake.var(doubts.load(at=first + lane, mask=first < stop))
        for at in cake.range(first, stop, step):
            upcoming = doubts.load(at=at + step + lane, mask=at + step < stop)
            group = DoubtGroup(point, x, labels, masks, searched(count, centroids.shape[1]))
            label, is_decided = cake.var(0), cake.var(False)
            if metric == "l2":
                with cake.when(group.is_crowded):
                    for kept, found in zip(
                        (label, is_decided), nearest_by_local_products(x, centroids, group), strict=True
                    ):
                        kept.set(found)
            with cake.when(~is_decided):
                label.set(nearest_by_subtraction(x, centroids, group, metric))
            cake.sync_warp()
            labels.store(label, at=(group.batch, group.row), mask=(cake.lane() < GROUP) & ~group.is_padding)
            point.set(upcoming)


@cake.program(target=EVERY_TARGET, name="kmeans-recheck", example={"B": 1, "N": 1 << 20, "K": 1024, "D": 128, "T": 8})
def recheck_doubts(
    x: Strided[Tensor[Point, B, N, D]],
    centroids: Strided[Tensor[Centre, B, K, D]],
    masks: Tensor[i32, B, TILES, N, 4],
    groups_in_doubt: InOut[i32, 1],
    labels: InOut[i32, B, N],
    doubtful: Tensor[i32, 2] | None,
    count: Tensor[i32, 4] | None,
    *,
    metric: str = "l2",
    aligned: bool = True,
) -> None:
    """Replace the negative labels that the screen left. `groups_in_doubt` must be zero."""
    batches, n = labels.shape
    doubts = cake.scratch(i32, (batches * (2 * n + GROUP),))  # Padding at most doubles them.
    collect_doubts(labels, groups_in_doubt, doubts, doubtful)
    occupancy = 4 if x.dtype is f32 and aligned and metric == "l2" else 3  # Conversions need more registers.
    tensors = (x, centroids, masks, groups_in_doubt, doubts, labels, doubtful, count)
    search_candidates(*tensors, metric=metric, aligned=aligned, occupancy=occupancy)
