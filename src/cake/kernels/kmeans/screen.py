"""Exact labels by way of the tensor cores, for any data: round to f16, screen, and recheck the points left in doubt."""

from contextlib import AbstractContextManager

import cake
from cake import Index, InOut, Out, Strided, Tensor, f16, f32, i32, tune
from cake.helpers import PingPong
from cake.helpers.portable import EVERY_TARGET, Copy, Stream, follow_previous_launch, multiply
from cake.kernels.kmeans.candidates import TILE, Candidates, Screen
from cake.kernels.kmeans.doubts import skipped_together, when_given_up
from cake.kernels.kmeans.exact import Centre, Point
from cake.kernels.kmeans.recheck import recheck_doubts
from cake.kernels.kmeans.rounding import GROUP, choose_frame, round_centroids, round_points
from cake.kernels.kmeans.subsets import Among, Listed, searched, up_to_last_listed, when_listed

B, N, K, D, P, PADDED, TILES = cake.dims("B N K D P Q T")
EXAMPLE = {"B": 1, "N": 1 << 20, "K": 1024, "D": 128}
DEPTH, MOST_RESIDENT = 64, 256


def _written_for(listed: Listed | None, among: Among | None, *results: Tensor) -> None:
    for tensor in (*results, *([among.bounds] if among else [])) if listed or among else ():
        cake.assume_written(tensor, "only what concerns the chosen points and centroids is read")
        if listed:
            cake.assume_disjoint(tensor, "a point is listed once")


@cake.schedule(target="sm_90a", name="kmeans-screen-wgmma", dependent=True)
def screen_wgmma(
    x: Tensor[f16, B, N, P],
    centroids: Tensor[f16, B, K, P],
    bias: Tensor[f32, B, PADDED],
    scale: Tensor[f32, B],
    norms: Tensor[f32, B, 2, N],
    limits: Tensor[i32, B, 2],
    masks: Out[i32, B, TILES, N, 4],
    labels: Out[i32, B, N],
    groups_in_doubt: Out[i32, 1],
    doubtful: Tensor[i32, 2] | None,
    *,
    metric: str = "l2",
    listed: Listed | None = None,
    among: Among | None = None,
    resident: int = 0,
    teams: int = 3,
    stages: int = 4,
    blocks: int = 1,
    take_turns: bool = True,
) -> None:
    """Each warpgroup scores 64 points against the centroids as they stream past.

    Points of up to `resident` columns stay in registers. With none, they stream too, and two warpgroups take 256
    centroids at a time.
    """
    (batches, n, d), k = x.shape, centroids.shape[1]
    cake.require((d > 0) & (d <= (resident or d)), "rows must fit in `resident` columns")
    cake.require(bias.shape[1] == cake.cdiv(k, GROUP) * GROUP, "`bias` must be padded")
    teams, width, depth = (teams, TILE, cake.cdiv(resident, DEPTH) * DEPTH) if resident else (2, GROUP, DEPTH)
    points, room = 64 * teams, (cake.target().shared_bytes - 3072) // (2 * depth)
    stages = min(stages, (room - points) // width if resident else room // (points + width))
    rank = cake.cluster(blocks)
    loader = cake.role("loader", warps=4, registers=24)
    search = cake.role("search", warps=4, copies=teams, registers=min(240, 480 // teams))
    ring = cake.pipeline("centroids", stages, producer=loader, consumer=search, multicast=True)
    x_ring = cake.pipeline("points", 1, producer=loader, consumer=search) if resident else ring
    x_tile, c_tile = (each.buffer(f16, (rows, depth), swizzle=128) for each, rows in ((x_ring, points), (ring, width)))
    c_bias = ring.buffer(f32, width) if resident else None
    turns, per_batch = PingPong(search, take_turns and resident > 0), cake.cdiv(n, points * blocks)
    tiles, chunks = cake.persistent(batches * per_batch), [0] if resident else cake.range(0, d, depth)
    follow_previous_launch()
    tiles = up_to_last_listed(tiles, listed, points * blocks)
    groups = cake.range(0, searched(among and among.centroids, k), width)
    skipped_together(doubtful, centroids, bias, masks, labels, groups_in_doubt)
    _written_for(listed, among, masks, labels)

    def corner(tile: Index) -> tuple[Index, Index]:
        return tile // per_batch, (tile % per_batch * blocks + rank) * points

    def is_wanted(tile: Index) -> AbstractContextManager[None]:
        return when_listed(listed, tile // per_batch, tile % per_batch * blocks * points)

    with loader, when_given_up(doubtful), cake.leader():
        for tile in tiles:
            batch, first = corner(tile)
            groups_in_doubt.store(0, at=0, mask=(tile == 0) & (rank == 0))
            with is_wanted(tile):
                if resident:
                    x_ring.send(x_tile, x, (batch, first, 0), evict="first")
                for base in groups:
                    for col in chunks:
                        slot, share = ring.acquire(), width // blocks
                        mine = c_tile[slot].rows(rank * share, share)
                        mine.tma_load(centroids, (batch, base + rank * share, col), done=slot.full, multicast=True)
                        if c_bias:
                            c_bias[slot].tma_load(bias, (batch, base), done=slot.full)
                        else:
                            x_tile[slot].tma_load(x, (batch, first, col), done=slot.full)
                        ring.commit(slot)

    with search as me, when_given_up(doubtful), turns.taking_part(me):
        layout, screen = cake.fragment(64, width), Screen(scale, norms, limits, masks, labels, d, metric, listed, among)
        for tile in tiles:
            batch, first = corner(tile)
            with is_wanted(tile):
                found = Candidates(screen, layout, batch, first + 64 * me)
                if c_bias:
                    own = x_tile[x_ring.wait()].rows(64 * me, 64).cols(0, resident).ldmatrix()
                    x_ring.release()
                    for base in groups:
                        slot = ring.wait()
                        scores = c_bias[slot].load(layout.per_col).broadcast_to(layout)
                        with turns.mine(me):
                            cake.wgmma(scores, own, c_tile[slot].cols(0, resident).T)
                        cake.wgmma_wait(0)
                        ring.release(slot)
                        found.update(scores, base)
                        cake.pin(*found.state)
                else:
                    for base in groups:
                        scores = bias.load(layout.per_col, at=(batch, base)).broadcast_to(layout)
                        for col in chunks:
                            slot = ring.wait()
                            cake.wgmma(scores, x_tile[slot].rows(64 * me, 64), c_tile[slot].T)
                            cake.wgmma_wait(1)
                            with cake.when(col > 0):
                                ring.release(slot.previous)
                        cake.wgmma_wait(0)
                        ring.release()
                        found.update(scores, base)
                found.store_labels()


@cake.schedule(target=EVERY_TARGET, name="kmeans-screen-mma", signature=screen_wgmma, dependent=True)
def screen_mma(
    x: Tensor,
    centroids: Tensor,
    bias: Tensor,
    scale: Tensor,
    norms: Tensor,
    limits: Tensor,
    masks: Tensor,
    labels: Tensor,
    groups_in_doubt: Tensor,
    doubtful: Tensor | None,
    *,
    metric: str = "l2",
    listed: Listed | None = None,
    among: Among | None = None,
) -> None:
    """Eight warps score 128 points by `mma.sync`, in 96 KiB of smem."""
    (batches, n, d), k = x.shape, centroids.shape[1]
    cake.require((d > 0) & (bias.shape[1] % GROUP == 0), "rows cannot be empty, and `bias` must be padded")
    team, chunks = cake.role("search", warps=8), cake.cdiv(d, DEPTH)
    stream = Stream(team, 3)
    x_tile, c_tile = (stream.buffer(f16, (TILE, DEPTH), name) for name in ("x_tile", "c_tile"))
    tile = cake.grid(batches * cake.cdiv(n, TILE))
    batch, first = tile // cake.cdiv(n, TILE), tile % cake.cdiv(n, TILE) * TILE
    follow_previous_launch()
    skipped_together(doubtful, centroids, bias, masks, labels, groups_in_doubt)
    _written_for(listed, among, masks, labels)

    def tiles_of(step: Index) -> list[Copy]:
        base, col = step // chunks * TILE, step % chunks * DEPTH
        return [(c_tile, centroids, (batch, base, col)), (x_tile, x, (batch, first, col))]

    with team, when_given_up(doubtful):
        groups_in_doubt.store(0, at=0, mask=(tile == 0) & (cake.thread() == 0))
        with when_listed(listed, batch, first):
            layout = cake.fragment(TILE, TILE)
            found = Candidates(
                Screen(scale, norms, limits, masks, labels, d, metric, listed, among), layout, batch, first
            )
            scores = cake.zeros(f32, layout)
            for step, stage in stream.over(cake.cdiv(searched(among and among.centroids, k), TILE) * chunks, tiles_of):
                with cake.when(step % chunks == 0):
                    scores.set(bias.load(layout.per_col, at=(batch, step // chunks * TILE)))
                multiply(scores, x_tile[stage], c_tile[stage].T)
                with cake.when(step % chunks == chunks - 1):
                    found.update(scores, step // chunks * TILE)
            found.store_labels()


def tiling_for(d: int) -> dict[str, int]:
    """Short rows stay in registers. Long ones stream, and two CTAs then share each load of centroids."""
    return {"resident": cake.cdiv(d, 32) * 32, "blocks": 1} if d <= MOST_RESIDENT else {"resident": 0, "blocks": 2}


@cake.program(target=EVERY_TARGET, name="kmeans-prepare", example={"B": 1, "N": 1 << 20, "D": 128, "P": 128})
def prepare(
    x: Strided[Tensor[Point, B, N, D]],
    origin: Out[f32, B, D],
    scale: Out[f32, B],
    limits: Out[i32, B, 2],
    rounded: Out[f16, B, N, P],
    norms: Out[f32, B, 2, N],
    doubtful: Tensor[i32, 2] | None,
    listed: Tensor[i32, B, "N + 1"] | None,
    *,
    metric: str = "l2",
    aligned: bool = True,
) -> None:
    """The part of an assign that depends on the points alone."""
    choose_frame(x, origin, scale, limits, doubtful, metric=metric)
    round_points(
        x, origin, scale, rounded, norms, doubtful, metric=metric, aligned=aligned, listed=listed and Listed(listed)
    )


@cake.program(target=EVERY_TARGET, name="kmeans-screen", example={**EXAMPLE, "P": 128, "T": 8})
def screen(
    centroids: Strided[Tensor[Centre, B, K, D]],
    origin: Tensor[f32, B, D],
    scale: Tensor[f32, B],
    limits: InOut[i32, B, 2],
    rounded: Tensor[f16, B, N, P],
    norms: Tensor[f32, B, 2, N],
    masks: Out[i32, B, TILES, N, 4],
    labels: Out[i32, B, N],
    groups_in_doubt: Out[i32, 1],
    doubtful: Tensor[i32, 2] | None,
    listed: Tensor[i32, B, "N + 1"] | None,
    count: Tensor[i32, 4] | None,
    bounds: InOut[f32, B, 2, N] | None,
    *,
    metric: str = "l2",
    aligned: bool = True,
    resident: int = 0,
    teams: int = 3,
    stages: int = 4,
    blocks: int = 1,
    take_turns: bool = True,
) -> None:
    """Labels for the prepared points that have one candidate, and masks of candidates for the others.

    With `listed`, the other points' labels are left alone. `count` and `bounds` come together, as an `Among`.
    """
    batches, k, _ = centroids.shape
    cake.require((batches > 0) & (labels.shape[1] > 0), "B and N must be at least 1")
    cake.require(masks.shape[1] == cake.cdiv(k, TILE), "`masks` must have a row for each tile of centroids")
    narrow = cake.scratch(f16, (batches, k, rounded.shape[2]))
    bias = cake.scratch(f32, (batches, cake.cdiv(k, GROUP) * GROUP))
    round_centroids(
        centroids, origin, scale, narrow, bias, limits, doubtful, metric=metric, aligned=aligned, count=count
    )
    tensors = (rounded, narrow, bias, scale, norms, limits, masks, labels, groups_in_doubt, doubtful)
    subsets = {"listed": listed and Listed(listed), "among": Among(count, bounds) if count and bounds else None}
    if "wgmma" in cake.target().features:
        tiling = dict(resident=resident, teams=teams, stages=stages, blocks=blocks, take_turns=take_turns)
        screen_wgmma(*tensors, metric=metric, **subsets, **tiling)
    else:
        screen_mma(*tensors, metric=metric, **subsets)


@cake.program(target=EVERY_TARGET, name="kmeans-assign-screened", static=[D], example=EXAMPLE)
def assign_screened(
    x: Strided[Tensor[Point, B, N, D]],
    centroids: Strided[Tensor[Centre, B, K, D]],
    labels: Out[i32, B, N],
    *,
    teams: int = tune(3, 2),
    stages: int = tune(4, 3, 2),
    blocks: int = tune(0, 1, 2),
    take_turns: bool = tune(True, False),
) -> None:
    """The index of each point's nearest centroid. `blocks=0` chooses the size of a cluster by D."""
    (batches, n, d), k = x.shape, centroids.shape[1]
    cake.require(n > 0, "N must be at least 1")
    origin, scale = cake.scratch(f32, (batches, d)), cake.scratch(f32, (batches,))
    rounded, norms = cake.scratch(f16, (batches, n, cake.cdiv(d, 8) * 8)), cake.scratch(f32, (batches, 2, n))
    limits, masks = cake.scratch(i32, (batches, 2)), cake.scratch(i32, (batches, cake.cdiv(k, TILE), n, 4))
    groups_in_doubt, aligned = cake.scratch(i32, (1,)), d * min(x.dtype.size, centroids.dtype.size) % 16 == 0
    prepared = (origin, scale, limits, rounded, norms)
    prepare(x, *prepared, None, None, aligned=aligned)
    tiling = tiling_for(d) | dict(teams=teams, stages=stages, take_turns=take_turns)
    tiling["blocks"] = blocks or tiling["blocks"]
    screen(centroids, *prepared, masks, labels, groups_in_doubt, None, None, None, None, aligned=aligned, **tiling)
    recheck_doubts(x, centroids, masks, groups_in_doubt, labels, None, None, aligned=aligned)
