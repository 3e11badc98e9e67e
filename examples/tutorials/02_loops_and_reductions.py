"""Tutorial 2: a run-time loop, state that it carries, and reductions. Each warp takes one row's log-sum-exp."""

import math

import numpy as np

import cake
from cake import Out, Tensor, f32

M, N = cake.dims("M N")


@cake.schedule(target="sm_90a", example={"M": 8192, "N": 4096})
def logsumexp(x: Tensor[f32, M, N], out: Out[f32, M]):
    team = cake.role("team", warps=4)
    first = 4 * cake.grid(cake.cdiv(x.shape[0], 4))

    with team:
        layout = cake.blocked(4, 256, across=32)
        top, total = cake.full(f32, layout.per_row, -math.inf), cake.zeros(f32, layout.per_row)
        # `cake.range` loops on the GPU. Its body is traced, not run, so what it carries is updated in place:
        # `top = new_top` would be refused, because the GPU would go on reading the first `top`.
        for start in cake.range(0, x.shape[1], 256):
            tile = x.load(layout, at=(first, start), other=-math.inf)
            new_top = cake.maximum(top, tile.max(axis=1))
            total.set(total * cake.exp(top - new_top) + cake.exp(tile - new_top).sum(axis=1))
            top.set(new_top)
        out.store(top + cake.log(total), at=first)


if __name__ == "__main__":
    x = 50 * np.random.default_rng(0).standard_normal((10, 1000), np.float32)
    out = np.empty(10, np.float32)
    logsumexp(x, out)
    np.testing.assert_allclose(out, np.logaddexp.reduce(x.astype(float), axis=1), rtol=1e-6)
    print("logsumexp matches float64")
