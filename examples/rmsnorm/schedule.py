"""A first schedule for `contract.py`: a block keeps one row in registers, so each byte is read once."""

import cake
from cake import Out, Tensor, bf16, f32, tune

T, H = cake.dims("T H")


@cake.schedule(target="sm_90a", name="add-rmsnorm", static=[H], example={"T": 16384, "H": 4096})
def add_rmsnorm(
    x: Tensor[bf16, T, H],
    residual: Tensor[bf16, T, H],
    weight: Tensor[bf16, H],
    total: Out[bf16, T, H],
    out: Out[bf16, T, H],
    eps: f32,
    *,
    warps=tune(1, 2, 4, 8, 16),
    run=tune(2, 4, 8),
    weight_first=tune(False, True),
):
    tokens, hidden = x.shape
    team = cake.role("team", warps=warps)
    sums = cake.shared(f32, warps)
    token = cake.grid(tokens)
    with team:
        sweep = 32 * warps * run
        row = cake.blocked(1, cake.cdiv(hidden, sweep) * sweep, run=run, across=32 * warps)
        gain = weight.load(row, at=0) if weight_first else None
        both = x.load(row, at=(token, 0)).to(f32) + residual.load(row, at=(token, 0)).to(f32)
        total.store(both.to(bf16), at=(token, 0))

        squares = cake.warp_reduce("add", (both * both).fold("add", 1).regs[0])
        with cake.leader("warp"):
            sums[cake.warp()] = squares
        team.sync()
        scale = cake.rsqrt(sum(sums[warp] for warp in range(warps)) / hidden + eps)

        gain = gain if weight_first else weight.load(row, at=0)
        out.store((both * scale * gain.to(f32)).to(bf16), at=(token, 0))
