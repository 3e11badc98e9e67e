"""Small schedules that between them use every kind of argument."""

import cake
from cake import InOut, Out, Strided, Tensor, bf16, f16, f32, i32, i64, tune

M, N = cake.dims("M N")
Number = cake.OneOf(f32, bf16, f16)


@cake.schedule(target="sm_90a", example={"N": 1000})
def axpy(x: Tensor[Number, N], y: Tensor[Number, N] | None, out: Out[Number, N], alpha: f32, *, warps=tune(4, 1, 8)):
    team = cake.role("team", warps=warps)
    block = cake.grid(cake.cdiv(x.shape[0], 32 * warps))
    with team:
        at = block * 32 * warps + cake.thread()
        value = x[at].to(f32) * alpha
        out[at] = (value if y is None else value + y[at].to(f32)).to(out.dtype)


@cake.schedule(target="sm_90a", dependent=True)
def accumulate(x: Tensor[f32, N], total: InOut[f32, N]):
    team = cake.role("team", warps=4)
    block = cake.grid(cake.cdiv(x.shape[0], 128))
    with team:
        cake.grid_wait()
        at = block * 128 + cake.thread()
        total[at] = total[at] + x[at]


@cake.program(target="sm_90a")
def add_scaled(x: Tensor[f32, N], total: InOut[f32, N], alpha: f32):
    scaled = cake.scratch(f32, x.shape)
    axpy(x, None, scaled, alpha)
    accumulate(scaled, total)


@cake.schedule(target="sm_90a", static=[N], example={"M": 40, "N": 64})
def copy_rows(x: Strided[Tensor[bf16, M, N]], out: Strided[Out[bf16, M, N]]):
    """Through shared memory, by TMA. There is a block even for no rows."""
    team = cake.role("team", warps=1)
    tile = cake.shared(bf16, (32, cake.cdiv(x.shape[1], 64) * 64), swizzle=128)
    ring = cake.pipeline("rows", 1, producer=team, consumer=team)
    block = cake.grid(x.shape[0] // 32 + 1)
    with team:
        with cake.leader():
            slot = ring.acquire()
            tile.tma_load(x, (32 * block, 0), done=slot.full)
            ring.commit(slot)
        ring.wait()
        with cake.leader():
            tile.tma_store(out, (32 * block, 0))
            cake.store_wait(0)
        ring.release()


@cake.schedule(target="sm_90a")
def fill(out: Out[i64, N], count: i32, value: i64):
    """`count` decides the grid."""
    team = cake.role("team", warps=1)
    block = cake.grid(count)
    with team, cake.leader():
        out[block] = value
