"""A plain schedule for the `matmul` workload, with tile sizes to choose from. Many of them spill."""

import cake
from cake import Out, Tensor, bf16, f32, tune

M, N, K = cake.dims("M N K")


@cake.schedule(target="sm_90a", name="tiles", example={"M": 4096, "N": 4096, "K": 4096})
def tiles(
    a: Tensor[bf16, M, K],
    b: Tensor[bf16, K, N],
    out: Out[bf16, M, N],
    *,
    teams=tune(2, 1, 3),
    strips=tune(2, 1, 3, 4),
    cols=tune(128, 64, 192, 256),
    stages=tune(2, 3),
):
    rows = 64 * strips * teams
    loader, math = cake.role("loader", warps=4), cake.role("math", warps=4, copies=teams)
    ring = cake.pipeline("operands", stages, producer=loader, consumer=math)
    a_tile, b_tile = ring.buffer(bf16, (rows, 64), swizzle=128), ring.buffer(bf16, (64, cols), swizzle=128)
    down, across = cake.grid(cake.cdiv(out.shape[0], rows), cake.cdiv(out.shape[1], cols))
    steps = cake.range(0, a.shape[1], 64)

    with loader, cake.leader():
        for k in steps:
            slot = ring.acquire()
            for row in range(0, rows, 64):
                a_tile[slot].rows(row, 64).tma_load(a, (rows * down + row, k), done=slot.full)
            b_tile[slot].tma_load(b, (k, cols * across), done=slot.full)
            ring.commit(slot)

    with math as me:
        sums = [(64 * (strips * me + strip), cake.zeros(f32, (64, cols))) for strip in range(strips)]
        for _ in steps:
            slot = ring.wait()
            for row, acc in sums:
                cake.wgmma(acc, a_tile[slot].rows(row, 64), b_tile[slot])
            cake.wgmma_wait(0)
            ring.release(slot)
        for row, acc in sums:
            out.store(acc.to(bf16), at=(rows * down + row, cols * across))
