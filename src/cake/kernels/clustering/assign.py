"""k-means assign for Hopper: the nearest centroid is the one with the greatest `x . c - |c|^2 / 2`."""

import math

import cake
from cake import Out, Strided, Tensor, bf16, f16, f32, i32, tune

B, N, K, D, PADDED = cake.dims("B N K D P")
Half = cake.OneOf(bf16, f16)
EXAMPLE = {"B": 32, "N": 65536, "K": 1024, "D": 128}


@cake.schedule(target="sm_90a", name="kmeans-bias", static=[D], example={"B": 32, "K": 1024, "D": 128, "P": 1024})
def centroid_bias(centroids: Strided[Tensor[Half, B, K, D]], bias: Out[f32, B, PADDED]) -> None:
    """Minus half of each centroid's squared norm; past the last centroid, minus infinity."""
    batches, k, d = centroids.shape
    cake.require((centroids.strides[0] % 8 == 0) & (centroids.strides[1] % 8 == 0), "rows must be 16-byte aligned")
    team = cake.role("norms", warps=4)
    groups = cake.cdiv(bias.shape[1], 16)
    block = cake.grid(batches * groups)
    with team:
        cake.launch_dependents()
        batch, first = block // groups, block % groups * 16
        layout = cake.blocked(16, 64 * min(4, cake.cdiv(d, 64)), run=8, across=8)
        squares = cake.zeros(f32, layout)
        for start in cake.range(0, d, layout.cols):
            part = centroids.load(layout, at=(batch, first, start)).to(f32)
            squares += part * part
        real = first + cake.row_index(layout) < k
        bias.store(cake.where(real, -0.5 * squares.sum(axis=1), -math.inf), at=(batch, first))


@cake.schedule(target="sm_90a", name="kmeans-assign-biased", static=[D], example={**EXAMPLE, "P": 1024}, dependent=True)
def assign_biased(
    x: Strided[Tensor[Half, B, N, D]],
    centroids: Strided[Tensor[Half, B, K, D]],
    bias: Tensor[f32, B, PADDED],
    labels: Out[i32, B, N],
    *,
    teams: int = tune(2, 3),
    strips: int = tune(2, 1),
    width: int = tune(128, 64, 256),
    stages: int = tune(4, 3, 2),
    overlap: bool = tune(True, False),
    take_turns: bool = tune(False, True),
    preload: bool = tune(False, True),
    chains: int = tune(1, 2),
    blocks: int = tune(1, 2),
) -> None:
    """Each team of four warps keeps `strips` x 64 points, and `width` centroids at a time stream past them."""
    (batches, n, d), k = x.shape, centroids.shape[1]
    cake.require(bias.shape[1] == cake.cdiv(k, width) * width, "`bias` must be padded to a multiple of `width`")
    points = 64 * strips * teams
    resident = strips * cake.cdiv(d, 64) <= 4  # the points fit in registers; otherwise they stream as well
    depth = cake.cdiv(d, 64) * 64 if resident else 64
    rank = cake.cluster(blocks)
    loader = cake.role("loader", warps=4, registers=24)
    search = cake.role("search", warps=4, copies=teams, registers=min(240, (504 - 24) // teams // 8 * 8))
    x_ring = cake.pipeline("points", 1 if resident else stages, producer=loader, consumer=search)
    ring = cake.pipeline("centroids", stages, producer=loader, consumer=search, multicast=True)
    x_tile = x_ring.buffer(x.dtype, (points, depth), swizzle=128)
    c_tile, c_bias = ring.buffer(x.dtype, (width, depth), swizzle=128), ring.buffer(f32, width)
    turn = cake.named_barrier("turn", 256, stages=teams)
    per_batch = cake.cdiv(n, points * blocks)
    tiles, groups = cake.persistent(batches * per_batch), cake.range(0, k, width)

    with loader, cake.leader():
        cake.grid_wait()
        for tile in tiles:
            batch, first = tile // per_batch, (tile % per_batch * blocks + rank) * points
            held = x_ring.acquire()
            x_tile[held].tma_load(x, (batch, first, 0), done=held.full, evict="first")
            x_ring.commit(held)
            for base in groups:
                slot, share = ring.acquire(), width // blocks
                c_tile[slot].rows(rank * share, share).tma_load(
                    centroids, (batch, base + rank * share, 0), done=slot.full, multicast=True
                )
                c_bias[slot].tma_load(bias, (batch, base), done=slot.full)
                ring.commit(slot)

    with search as me:
        layout = cake.fragment(64, width)
        if take_turns:
            with cake.when(me == teams - 1):
                turn[0].arrive()
        for tile in tiles:
            batch, first = tile // per_batch, (tile % per_batch * blocks + rank) * points
            rows = [64 * (strips * me + strip) for strip in range(strips)]
            held = x_ring.wait()
            operands = [x_tile[held].rows(row, 64).cols(0, cake.cdiv(d, 16) * 16).ldmatrix() for row in rows]
            x_ring.release(held)
            nearest = [cake.RunningArgmax(layout) for _ in rows]
            for base in groups:
                slot = ring.wait()
                right = c_tile[slot].cols(0, cake.cdiv(d, 16) * 16).T
                for together in [range(strips)] if overlap else [[strip] for strip in range(strips)]:
                    scores = [
                        c_bias[slot].load(layout.per_col).broadcast_to(layout) if preload else cake.empty(f32, layout)
                        for _ in together
                    ]
                    if take_turns:
                        turn[me].sync()
                    for strip, score in zip(together, scores):
                        cake.wgmma(score, operands[strip], right, accumulate=preload)
                    if take_turns:
                        turn[(me + 1) % teams].arrive()
                    if not preload:
                        offsets = c_bias[slot].load(layout.per_col)
                    for strip, score in zip(together, scores):
                        cake.wgmma_wait(together[-1] - strip)
                        if strip == strips - 1:
                            ring.release(slot)
                        nearest[strip].update(score if preload else score + offsets, base, chains=chains)
                        cake.pin(*nearest[strip].state)
            for row, found in zip(rows, nearest):
                labels.store(found.result()[1], at=(batch, first + row))
        if take_turns:
            with cake.when(me == 0):
                turn[0].sync()


@cake.program(target="sm_90a", name="kmeans-assign", static=[D], example=EXAMPLE)
def assign(
    x: Strided[Tensor[Half, B, N, D]],
    centroids: Strided[Tensor[Half, B, K, D]],
    labels: Out[i32, B, N],
    *,
    width: int = tune(128, 64, 256),
) -> None:
    """The index of each point's nearest centroid."""
    bias = cake.scratch(f32, (x.shape[0], cake.cdiv(centroids.shape[1], width) * width))
    centroid_bias(centroids, bias)
    assign_biased(x, centroids, bias, labels, width=width)
