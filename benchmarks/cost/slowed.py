"""A plain matrix product with switches that each slow it in one known way. The marked lines are the ones to blame."""

import cake
from cake import Out, Tensor, bf16, f32

M, N, K = cake.dims("M N K")


@cake.schedule(target="sm_90a", example={"M": 4224, "N": 4096, "K": 2048})
def slowed(
    a: Tensor[bf16, M, K],
    b: Tensor[bf16, N, K],
    out: Out[bf16, M, N],
    *,
    stages: int = 4,
    pad: int = 8,
    rounds: int = 0,
    blocks: int = 1,
    teams: int = 2,
    cols: int = 256,
) -> None:
    """`out = a @ b.T`, put through `rounds` of tanh."""
    (m, k), n, rows = a.shape, out.shape[1], 64 * teams
    cake.require((k > 0) & (n % 8 == 0), "K must be positive, and N a multiple of 8")
    rank = cake.cluster(blocks)
    loader = cake.role("loader", warps=4, registers=40)
    math = cake.role("math", warps=4, copies=teams, registers=232)
    ring = cake.pipeline("operands", stages, producer=loader, consumer=math, multicast=True)
    a_tile, b_tile = ring.buffer(bf16, (rows, 64), swizzle=128), ring.buffer(bf16, (cols, 64), swizzle=128)
    outbox = cake.shared(bf16, (rows, 64), pad=pad)
    down, steps = cake.cdiv(m, rows * blocks), cake.range(0, k, 64)
    tiles = cake.persistent(down * cake.cdiv(n, cols))

    with loader, cake.leader():
        share = cols // blocks
        for tile in tiles:  # blame: ragged last wave
            for depth in steps:
                slot = ring.acquire()
                a_tile[slot].tma_load(a, ((tile % down * blocks + rank) * rows, depth), done=slot.full)
                mine, at = b_tile[slot].rows(rank * share, share), (tile // down * cols + rank * share, depth)
                mine.tma_load(b, at, done=slot.full, multicast=True)  # blame: no multicast
                ring.commit(slot)

    with math as me:
        parcel = outbox.rows(64 * me + 16 * cake.warp(), 16)
        for tile in tiles:
            acc = cake.empty(f32, (64, cols))
            for depth in steps:
                slot = ring.wait()  # blame: shallow pipeline
                cake.wgmma(acc, a_tile[slot].rows(64 * me, 64), b_tile[slot].T, accumulate=depth > 0)
                cake.wgmma_wait(0)
                ring.release(slot)
            row = (tile % down * blocks + rank) * rows + 64 * me + 16 * cake.warp()
            for piece in range(0, cols, 64):
                values = acc[:, piece : piece + 64]
                for _ in range(rounds):
                    values = cake.tanh(values)  # blame: exposed epilogue
                parcel.store(values.to(bf16).relabel(cake.fragment(16, 64)))  # blame: bank conflicts
                cake.sync_warp()
                whole_rows = parcel.load(cake.blocked(16, 64, run=8, warps=1))
                cake.sync_warp()
                out.store(whole_rows, at=(row, tile // down * cols + piece))


FAULTS = {
    "shallow pipeline": ({}, {}, {}, {"stages": 1}),
    "bank conflicts": ({"K": 128}, {}, {"K": 128}, {"pad": 0}),
    "exposed epilogue": ({}, {}, {}, {"rounds": 6}),
    # An H100's L2 keeps up without multicast, unless rows straddle its lines as they do at this K.
    "no multicast": ({"K": 2008}, {"teams": 1, "blocks": 2, "stages": 5}, {"K": 2008}, {"teams": 1, "stages": 5}),
    "ragged last wave": ({"N": 1024, "K": 8192}, {}, {"M": 4352, "N": 1024, "K": 8192}, {}),
}
"""For each cause, the shape and parameters of a healthy schedule, then those of the slowed one."""
