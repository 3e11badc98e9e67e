"""k-means assign for Hopper: the nearest centroid is the one with the greatest `x . c - |c|^2 / 2`."""

import math

import cake
from cake import Index, Out, Strided, Tensor, bf16, f16, f32, i32, tune
from cake.helpers.argmax import KeepingArgmax
from cake.helpers.ping_pong import PingPong
from cake.kernels.kmeans.doubts import (
    Handover,
    Listing,
    store_bounds,
    store_labels,
    unless_given_up_before,
)
from cake.kernels.kmeans.subsets import Among, searched
from cake.targets import targets_with

B, N, K, D, PADDED = cake.dims("B N K D P")
Half = cake.OneOf(bf16, f16)
EXAMPLE = {"B": 32, "N": 65536, "K": 1024, "D": 128}
LONGEST_LISTING = 224
"""Longer points leave no registers for shortlists of rivals."""


@cake.schedule(target=targets_with(), name="kmeans-bias", static=[D], example={"B": 32, "K": 1024, "D": 128, "P": 1024})
def centroid_bias(
    centroids: Strided[Tensor[Half, B, K, D]], bias: Out[f32, B, PADDED], *, count: Tensor | None = None
) -> None:
    """Minus half of each centroid's squared norm; past the last centroid, minus infinity."""
    batches, k, d = centroids.shape
    cake.require((centroids.strides[0] % 8 == 0) & (centroids.strides[1] % 8 == 0), "rows must be 16-byte aligned")
    team = cake.role("norms", warps=4)
    groups = cake.cdiv(bias.shape[1], 16)
    block = cake.grid(batches * groups)
    with team:
        if "dependent_launch" in cake.target().features:
            cake.launch_dependents()
        batch, first = block // groups, block % groups * 16
        layout = cake.blocked(16, 64 * min(4, cake.cdiv(d, 64)), run=8, across=8)
        squares = cake.zeros(f32, layout)
        for start in cake.range(0, d, layout.cols):
            part = centroids.load(layout, at=(batch, first, start)).to(f32)
            squares += part * part
        real = first + cake.row_index(layout) < searched(count, k)
        bias.store(cake.where(real, -0.5 * squares.sum(axis=1), -math.inf), at=(batch, first))


@cake.schedule(target="sm_90a", name="kmeans-assign-biased", static=[D], example={**EXAMPLE, "P": 1024}, dependent=True)
def assign_biased(
    x: Strided[Tensor[Half, B, N, D]],
    centroids: Strided[Tensor[Half, B, K, D]],
    bias: Tensor[f32, B, PADDED],
    labels: Out[i32, B, N],
    *,
    teams: int = 3,
    width: int = 128,
    stages: int = 4,
    blocks: int = 1,
    take_turns: bool = True,
    strips: int = 1,
    group: int = 8,
    doubtful: Handover | None = None,
    among: Among | None = None,
    squares: Tensor | None = None,
) -> None:
    """Each of `teams` warpgroups takes `strips` x 64 points, and `width` centroids at a time stream past them."""
    (batches, n, d), k = x.shape, centroids.shape[1]
    cake.require(bias.shape[1] == cake.cdiv(k, width) * width, "`bias` must be padded to a multiple of `width`")
    resident = d <= 256  # Such points stay in registers; longer ones stream past with the centroids, 64 columns a slot.
    strips, depth = strips if d <= 128 else 1 if resident else 2, cake.cdiv(d, 64) * 64 if resident else 64
    points, used = 64 * strips * teams, min(depth, cake.cdiv(d, 16) * 16)
    stages = min(stages, 512 // depth if resident else 3)
    group = min(group, width // 4) if d <= 128 else 4 if resident else 2  # Longer points leave fewer registers.
    # Lloyd gains more by leaving hard data to the screen, whose rounded copy it keeps.
    listing = d <= LONGEST_LISTING and not (doubtful and doubtful.given_up)
    rank = cake.cluster(blocks)
    loader = cake.role("loader", warps=4, registers=24)
    search = cake.role("search", warps=4, copies=teams, registers=min(240, 480 // teams))
    x_ring = cake.pipeline("points", 1 if resident else stages, producer=loader, consumer=search)
    c_ring = cake.pipeline("centroids", stages, producer=loader, consumer=search, multicast=True)
    x_tile = x_ring.buffer(x.dtype, (points, depth), swizzle=128)
    c_tile = c_ring.buffer(x.dtype, (width, depth), swizzle=128)
    c_bias = c_ring.buffer(f32, width)
    turns, per_batch = PingPong(search, take_turns and resident), cake.cdiv(n, points * blocks)
    tiles, chunks = cake.persistent(batches * per_batch), [0] if resident else cake.range(0, d, depth)
    cake.grid_wait()
    k = searched(among and among.centroids, k)
    groups = cake.range(0, k, width)
    if doubtful and doubtful.given_up:
        cake.assume_written(labels, "the screen labels every point once an earlier iteration has given up")

    def corner(tile: Index) -> tuple[Index, Index]:
        return tile // per_batch, (tile % per_batch * blocks + rank) * points

    with loader, unless_given_up_before(doubtful), cake.leader():
        for tile in tiles:
            batch, first = corner(tile)
            if resident:
                x_ring.send(x_tile, x, (batch, first, 0), evict="first")
            for base in groups:
                for start in chunks:
                    slot, share = c_ring.acquire(), width // blocks
                    mine = c_tile[slot].rows(rank * share, share)
                    mine.tma_load(centroids, (batch, base + rank * share, start), done=slot.full, multicast=True)
                    if resident:
                        c_bias[slot].tma_load(bias, (batch, base), done=slot.full)
                    c_ring.commit(slot)
                    if not resident:
                        x_ring.send(x_tile, x, (batch, first, start))

    with search as me, unless_given_up_before(doubtful), turns.taking_part(me):
        layout, rows = cake.fragment(64, width), [64 * (strips * me + strip) for strip in range(strips)]
        for tile in tiles:
            batch, first = corner(tile)
            nearest = [KeepingArgmax(layout, group, second=not listing) for _ in rows]
            if resident:
                held = x_ring.wait()
                operands = [x_tile[held].rows(row, 64).cols(0, used).ldmatrix() for row in rows]
                x_ring.release(held)
                listings = [Listing(layout, operand, d) for operand in operands if listing]
                for base in groups:
                    slot = c_ring.wait()
                    for nth, (operand, found) in enumerate(zip(operands, nearest, strict=True)):
                        # Starting the sums at the bias saves an addition for each score.
                        scores = c_bias[slot].load(layout.per_col).broadcast_to(layout)
                        with turns.mine(me):
                            cake.wgmma(scores, operand, c_tile[slot].cols(0, used).T)
                        cake.wgmma_wait(0)
                        if found is nearest[-1]:
                            c_ring.release(slot)
                        found.update(scores, base)
                        cake.pin(*found.state)
                        if listing:
                            listings[nth].update(scores, base, found)
            else:
                for base in groups:
                    offsets = bias.load(layout.per_col, at=(batch, base))
                    sums = [offsets.broadcast_to(layout) for _ in rows]
                    for _ in chunks:
                        held, slot = x_ring.wait(), c_ring.wait()
                        for row, scores in zip(rows, sums, strict=True):
                            cake.wgmma(scores, x_tile[held].rows(row, 64), c_tile[slot].T)
                        cake.wgmma_wait(0)
                        x_ring.release(held)
                        c_ring.release(slot)
                    for scores, found in zip(sums, nearest, strict=True):
                        found.update(scores, base)
            for nth, (row, found) in enumerate(zip(rows, nearest, strict=True)):
                if among and squares:
                    store_bounds(among, squares, operands[nth], batch, first + row, found)
                store = listings[nth].store_labels if listing else store_labels
                store(labels, x, centroids, batch, first + row, found, doubtful, k)


@cake.program(target="sm_90a", name="kmeans-assign", static=[D], example=EXAMPLE)
def assign(
    x: Strided[Tensor[Half, B, N, D]],
    centroids: Strided[Tensor[Half, B, K, D]],
    labels: Out[i32, B, N],
    *,
    teams: int = tune(3, 2, 1),
    width: int = tune(128, 64),
    stages: int = tune(4, 3, 2),
    blocks: int = tune(1, 2),
    take_turns: bool = tune(True, False),
    strips: int = tune(1, 2),
    group: int = tune(8, 16, 4),
    doubtful: Handover | None = None,
    among: Among | None = None,
    squares: Tensor | None = None,
) -> None:
    """The index of each point's nearest centroid. `among` needs `squares`, and points that stay in registers."""
    bias = cake.scratch(f32, (x.shape[0], cake.cdiv(centroids.shape[1], width) * width))
    centroid_bias(centroids, bias, count=among and among.centroids)
    tiling = dict(teams=teams, strips=strips, width=width, stages=stages, blocks=blocks)
    extras = dict(doubtful=doubtful, among=among, squares=squares)
    assign_biased(x, centroids, bias, labels, take_turns=take_turns, group=group, **tiling, **extras)
