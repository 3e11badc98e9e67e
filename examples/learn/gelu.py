"""GELU as a NumPy user would write it. `cake.erf` is learned: with `--harness none` the language lacks it."""

import cake
from cake import Out, Tensor, f32

(N,) = cake.dims("N")


@cake.schedule(target="sm_90a", example={"N": 1 << 20})
def gelu(x: Tensor[f32, N], out: Out[f32, N], *, warps=cake.tune(4, 8), run=cake.tune(4, 1)):
    team, width = cake.role("team", warps=warps), 32 * warps * run
    first = cake.grid(cake.cdiv(x.shape[0], width)) * width
    with team:
        values = x.load(cake.blocked(1, width, run=run), at=first)
        out.store(0.5 * values * (1.0 + cake.erf(values * 0.5**0.5)), at=first)
