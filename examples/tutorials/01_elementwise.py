"""Tutorial 1: tensors, a grid, a role and a tile.

python examples/tutorials/01_elementwise.py
cake check examples/tutorials/01_elementwise.py
cake emit examples/tutorials/01_elementwise.py
"""

import numpy as np

import cake
from cake import Out, Tensor, f32

(N,) = cake.dims("N")


@cake.schedule(target="sm_90a", example={"N": 1 << 24})
def axpy(scale: f32, x: Tensor[f32, N], y: Tensor[f32, N], out: Out[f32, N], *, warps=cake.tune(4, 8)):
    # N is only known at launch. This promise is checked then, and lets each thread move 16 bytes at once.
    cake.require(x.shape[0] % 4 == 0, "N must be a multiple of 4")
    team = cake.role("team", warps)
    width = 4 * team.threads
    first = width * cake.grid(cake.cdiv(x.shape[0], width))

    with team:
        # A layout says who holds what: here, each thread has 4 neighbouring elements of one row.
        layout = cake.blocked(1, width, run=4)
        # Loads and stores stop at the tensor's end, so the last block needs no special case.
        out.store(scale * x.load(layout, at=first) + y.load(layout, at=first), at=first)


if __name__ == "__main__":
    x, y = np.random.default_rng(0).standard_normal((2, 1500), np.float32)
    out = np.empty_like(x)
    axpy(2.0, x, y, out)  # On the GPU if there is one, and otherwise in the simulator.
    np.testing.assert_allclose(out, 2 * x + y, rtol=1e-6)
    print("axpy matches NumPy")
