"""Lloyd's assign without the centroids that have stopped moving.

Those are *parked*, and the others *active*. Each point holds its nearest parked centroid, and bounds on the distance to
it. An iteration searches only the active ones, and takes the nearer of the two. A parked centroid that moves becomes
active. The points that held it keep their lower bound, and search the parked ones again only if that does not decide.
"""

import math

import cake
from cake import InOut, Out, Scalar, Tensor, f32, f64, i32
from cake.helpers.portable import EVERY_TARGET, follow_previous_launch
from cake.kernels.kmeans.doubts import MOST_SETTLED
from cake.kernels.kmeans.exact import Centre, Point, distances
from cake.kernels.kmeans.scan import BlockScan, Counter, own_share
from cake.kernels.kmeans.subsets import Listed

N, K, D = cake.dims("N K D")
EXAMPLE = {"N": 1 << 20, "K": 4096, "D": 256}
ACTIVE, PARKED = 0, 1
"""The two sides, in `counts`, `members` and the like."""
ASSIGNS, WASTED, PARKS_NOW = range(3)
"""Places in `history`: the assigns so far, the centroids searched in vain since parking, and whether this one parks."""
MOVED, LISTED = -1, -2
"""What a point holds in place of a parked centroid that has moved, and while it is searching them again."""
POINTS_A_THREAD = 8


@cake.schedule(target=EVERY_TARGET, name="kmeans-park", dependent=True)
def park(
    shifts: Tensor[f64, 1, K],
    is_parked: InOut[i32, K],
    history: InOut[i32, 3],
    members: Out[i32, 2, K],
    counts: Out[i32, 2, 4],
    listed: InOut[i32, 1, "N + 1"],
    doubtful: Out[i32, 2] | None,
    assigns: i32,
    *,
    width: int = 128,
    overhead: int = 512,
) -> None:
    """Sort the centroids into the two sides, and empty the list. `history` starts as zeros; `assigns` is their most.

    Centroids are searched `width` at a time. Parking makes every point search all of the parked ones, and costs as much
    as `overhead` more. It is done once as much has been spent on still centroids, if the assigns left can repay it.
    `doubtful` belongs to a guarded assign that makes that search in place, and gives up at once in other iterations.
    """
    k, team = is_parked.shape[0], cake.role("park", warps=16)
    scans = BlockScan(team), BlockScan(team)
    cake.grid(1)
    with team:
        follow_previous_launch()
        cake.assume_disjoint(members, "each centroid has its own place on its side")
        cake.assume_written(members, "a side is read only up to its count")
        done, wasted = history[ASSIGNS], history[WASTED]

        def is_still(cluster: Scalar) -> Scalar:
            return (done > 0) & (shifts[0, cluster] == 0) & (cluster > 0) & (cluster < k)  # One always stays active.

        def cost(count: Scalar) -> Scalar:
            return cake.cdiv(count, width) * width

        own_still, own_kept = cake.var(0), cake.var(0)
        for cluster in own_share(team, k):
            own_still += is_still(cluster).to(i32)
            own_kept += (is_still(cluster) & (is_parked[cluster] != 0)).to(i32)
        (still_before, still), (kept_before, kept) = scans[0](own_still), scans[1](own_kept)

        saving = cost(k - kept) - cost(k - still)
        price = cost(still) + overhead - saving
        repays = saving.to(f32) * (assigns - done - 1).to(f32) > price.to(f32)
        parks = cake.var(repays & (wasted + saving >= price))
        count_parked, parked = Counter(cake.where(parks, still_before, kept_before)), cake.where(parks, still, kept)
        for cluster in own_share(team, k):
            stays = is_still(cluster) & (parks | (is_parked[cluster] != 0))
            place, side = count_parked(stays), stays.to(i32)
            is_parked[cluster] = side
            members.store(cluster, at=(side, cake.where(stays, place, cluster - place)), mask=cluster < k)
        with cake.leader():
            for side, count in enumerate((k - parked, parked)):
                counts.store(cake.full(i32, cake.private(4), count), at=(side, 0))
            history[ASSIGNS], history[PARKS_NOW], listed[0, 0] = done + 1, parks.to(i32), 0
            history[WASTED] = cake.where(parks, 0, cake.minimum(wasted + saving, 1 << 30))
            if doubtful is not None:
                doubtful[0], doubtful[1] = 0, cake.where(parks, 0, MOST_SETTLED + 1)


@cake.schedule(target=EVERY_TARGET, name="kmeans-gather-sides", static=[D], dependent=True)
def gather_sides(
    centroids: Tensor[Centre, 1, K, D],
    members: Tensor[i32, 2, K],
    counts: Tensor[i32, 2, 4],
    sides: Out[Centre, 2, K, D],
) -> None:
    """A warp copies a row. Those past a side's count are zeros."""
    (_, k, d), team = centroids.shape, cake.role("gather", warps=8)
    block, side = cake.grid(cake.cdiv(k, team.warps), 2)
    with team:
        follow_previous_launch()
        cake.assume_written(members, "a side is read only up to its count")
        place, layout = block * team.warps + cake.warp(), cake.blocked(1, 256, run=8, across=32, warps=1)
        cluster = members.load(at=(side, place), mask=place < counts[side, 0], other=k)
        for col in cake.range(0, d, layout.cols):
            sides.store(centroids.load(layout, at=(0, cluster, col)), at=(side, place, col))


@cake.program(target=EVERY_TARGET, name="kmeans-choose-sides", static=[D], example=EXAMPLE)
def choose_sides(
    centroids: Tensor[Centre, 1, K, D],
    shifts: Tensor[f64, 1, K],
    is_parked: InOut[i32, K],
    history: InOut[i32, 3],
    members: Out[i32, 2, K],
    counts: Out[i32, 2, 4],
    sides: Out[Centre, 2, K, D],
    listed: InOut[i32, 1, "N + 1"],
    doubtful: Out[i32, 2] | None,
    assigns: i32,
    *,
    width: int = 128,
    overhead: int = 512,
) -> None:
    """Each side's centroids in `sides`, in order, so that ties still go to the lowest index."""
    park(shifts, is_parked, history, members, counts, listed, doubtful, assigns, width=width, overhead=overhead)
    gather_sides(centroids, members, counts, sides)


@cake.schedule(target=EVERY_TARGET, name="kmeans-list-undecided", example={"N": 1 << 20, "K": 4096}, dependent=True)
def list_undecided(
    shifts: Tensor[f64, 1, K],
    history: Tensor[i32, 3],
    counts: Tensor[i32, 2, 4],
    active_bounds: Tensor[f32, 1, 2, N],
    parked_bounds: Tensor[f32, 1, 2, N],
    held: InOut[i32, N],
    listed: InOut[i32, 1, "N + 1"],
    *,
    in_place: bool = False,
) -> None:
    """After the active side's search: the points that must search the parked side.

    When that is all of them, a search `in_place` has come before, and has listed those that it left in doubt.
    """
    n, team = held.shape[0], cake.role("list", warps=4)
    block = cake.grid(cake.cdiv(n, POINTS_A_THREAD * team.threads))
    with team:
        follow_previous_launch()
        with cake.when(counts[PARKED, 0] > 0):
            points = [(block * POINTS_A_THREAD + nth) * team.threads + cake.thread() for nth in range(POINTS_A_THREAD)]
            loaded = [(held[at], active_bounds[0, 1, at] < parked_bounds[0, 0, at]) for at in points]
            moved = [(cluster < 0) | (shifts[0, cluster] != 0) for cluster, _ in loaded]
            wanted = []
            for point, (_, is_decided), has_moved in zip(points, loaded, moved, strict=True):
                wanted.append((point < n) & ((history[PARKS_NOW] != 0) | (has_moved & ~is_decided)))
                held.store(cake.where(wanted[-1], LISTED, MOVED), at=point, mask=wanted[-1] | has_moved)
            with cake.when(history[PARKS_NOW] == 0 if in_place else True):
                Listed(listed).append(0, points, wanted)


def nearer_by_subtraction(
    x: Tensor, centroids: Tensor, point: Scalar, one: Scalar, other: Scalar, wanted: Scalar
) -> Scalar:
    """For each lane that wants it, the nearer of two centroids; else `one`. Eight lanes share each point."""
    first, chosen = cake.lane() & 24, cake.var(one)
    pending = cake.var(cake.ballot(wanted) >> first.bitcast(cake.u32) & 0xFF)
    for _ in cake.repeat_while(lambda: cake.ballot(pending != 0) != 0):
        owner = cake.where(pending != 0, first + 31 - cake.leading_zeros(pending), -1)
        row, a, b = (cake.shuffle(each, lane=owner & 31) for each in (point, one, other))
        to_a, to_b = (
            cake.minimum(distances(x, centroids, 0, [row], each, 1, "l2", lanes=8)[0].regs[0], math.inf)
            for each in (a, b)
        )
        chosen.set(cake.where((cake.lane() == owner) & ((to_b < to_a) | ((to_b == to_a) & (b < a))), b, chosen))
        pending.set(pending & ~(1 << (owner & 7)).bitcast(cake.u32))
    return chosen


@cake.schedule(target=EVERY_TARGET, name="kmeans-join-sides", static=[D], example=EXAMPLE, dependent=True)
def join_sides(
    x: Tensor[Point, 1, N, D],
    centroids: Tensor[Centre, 1, K, D],
    members: Tensor[i32, 2, K],
    counts: Tensor[i32, 2, 4],
    active_bounds: Tensor[f32, 1, 2, N],
    parked_bounds: Tensor[f32, 1, 2, N],
    nearest_parked: Tensor[i32, 1, N],
    held: InOut[i32, N],
    labels: InOut[i32, 1, N],
) -> None:
    """`labels` come as places on the active side, and `nearest_parked` has the listed points' on the other."""
    n, team = held.shape[0], cake.role("join", warps=8)
    block = cake.grid(cake.cdiv(n, team.threads))
    with team:
        follow_previous_launch()
        with cake.when(counts[PARKED, 0] > 0):
            point = block * team.threads + cake.thread()
            active, parked = members[ACTIVE, labels[0, point]], cake.var(held[point])
            active_wins = active_bounds[0, 1, point] < parked_bounds[0, 0, point]
            parked_wins = parked_bounds[0, 1, point] < active_bounds[0, 0, point]
            with cake.when(parked == LISTED):
                parked.set(members[PARKED, nearest_parked[0, point]])
                held[point] = parked
            in_doubt = (point < n) & ~active_wins & ~parked_wins
            label = cake.where(parked_wins, parked, active)
            labels[0, point] = nearer_by_subtraction(x, centroids, point, label, parked, in_doubt)
