"""A persistent matrix product for Hopper: one thread feeds two warpgroups, and pairs of blocks share B by multicast."""

from typing import Any

import cake
from cake import Out, Strided, Tensor, bf16, f16, f32, tune

M, N, K = cake.dims("M N K")
Half = cake.OneOf(bf16, f16)
EXAMPLE = {"M": 4096, "N": 4096, "K": 4096}
DEPTH = 64


def banded(tile: Any, down: Any, across: Any, band: int) -> tuple[Any, Any]:
    """A tile's place when bands of rows are walked column by column, so that tiles in flight share operands in L2."""
    first, inside = tile // (band * across) * band, tile % (band * across)
    height = cake.minimum(band, down - first)
    return first + inside % height, inside // height


def send(acc: cake.Tile, outbox: cake.View, own_rows: Any, out: Tensor, row: Any, col: Any) -> None:
    """Store through shared memory by TMA. Each warp sends its own 16 rows, so the warps never wait for each other."""
    cake.require(
        out.shape[1] % 8 == 0, "TMA stores rows in 16-byte units: make N a multiple of 8, or set `staged=False`"
    )
    for piece in range(acc.shape[1] // 64):
        parcel = outbox[piece % 2].rows(own_rows, 16)
        with cake.leader("warp"):
            cake.store_wait(1, reads_only=True)
        cake.sync_warp()
        parcel.stmatrix(acc[:, 64 * piece : 64 * piece + 64].to(out.dtype).relabel(cake.fragment(16, 64)))
        cake.fence()
        cake.sync_warp()
        with cake.leader("warp"):
            parcel.tma_store(out, (row + own_rows, col + 64 * piece))


def product(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    b_is_transposed: bool,
    cols: int,
    stages: int,
    blocks: int,
    band: int,
    staged: bool,
) -> None:
    (m, k), n = a.shape, out.shape[1]
    cake.require(k > 0, "K must be at least 1")
    rank = cake.cluster(blocks)
    loader = cake.role("loader", warps=4, registers=40)
    math = cake.role("math", warps=4, copies=2, registers=232)
    ring = cake.pipeline("operands", stages, producer=loader, consumer=math, multicast=True)
    a_tile = ring.buffer(a.dtype, (128, DEPTH), swizzle=128)
    b_tile = ring.buffer(b.dtype, (cols, DEPTH) if b_is_transposed else (DEPTH, cols), swizzle=128)
    outbox = cake.shared(out.dtype, (128, 64), stages=2, swizzle=128)
    down, across = cake.cdiv(m, 128 * blocks), cake.cdiv(n, cols)
    tiles, steps = cake.persistent(down * across), cake.range(0, k, DEPTH)

    def corner(tile: Any) -> tuple[Any, Any]:
        row, col = banded(tile, down, across, band)
        return (row * blocks + rank) * 128, col * cols

    with loader, cake.leader():
        share = cols // blocks
        for tile in tiles:
            row, col = corner(tile)
            for depth in steps:
                slot = ring.acquire()
                a_tile[slot].tma_load(a, (row, depth), done=slot.full)
                if b_is_transposed:
                    part, at = b_tile[slot].rows(rank * share, share), (col + rank * share, depth)
                else:
                    part, at = b_tile[slot].cols(rank * share, share), (depth, col + rank * share)
                part.tma_load(b, at, done=slot.full, multicast=True)
                ring.commit(slot)

    with math as me:
        for tile in tiles:
            acc = cake.empty(f32, (64, cols))
            for depth in steps:
                slot = ring.wait()
                right = b_tile[slot].T if b_is_transposed else b_tile[slot]
                cake.wgmma(acc, a_tile[slot].rows(64 * me, 64), right, accumulate=depth > 0)
                cake.wgmma_wait(1)
                with cake.when(depth > 0):
                    ring.release(slot.previous)
            row, col = corner(tile)
            cake.wgmma_wait(0)
            ring.release()
            if staged:
                send(acc, outbox, 64 * me + 16 * cake.warp(), out, row, col)
            else:
                out.store(acc.to(out.dtype), at=(row + 64 * me, col))
        with cake.leader("warp"):
            cake.store_wait(0)


@cake.schedule(target="sm_90a", name="matmul", example=EXAMPLE)
def matmul(
    a: Strided[Tensor[Half, M, K]],
    b: Strided[Tensor[Half, K, N]],
    out: Strided[Out[Half, M, N]],
    *,
    cols: int = tune(256, 128),
    stages: int = tune(4, 3),
    blocks: int = tune(2, 1),
    band: int = tune(8, 4, 16),
    staged: bool = True,
) -> None:
    """`out = a @ b`."""
    product(a, b, out, False, cols, stages, blocks, band, staged)


@cake.schedule(target="sm_90a", name="matmul-nt", example=EXAMPLE)
def matmul_nt(
    a: Strided[Tensor[Half, M, K]],
    b: Strided[Tensor[Half, N, K]],
    out: Strided[Out[Half, M, N]],
    *,
    cols: int = tune(256, 128),
    stages: int = tune(4, 3),
    blocks: int = tune(2, 1),
    band: int = tune(8, 4, 16),
    staged: bool = True,
) -> None:
    """`out = a @ b.T`."""
    product(a, b, out, True, cols, stages, blocks, band, staged)
