"""Tutorial 3: two roles, a pipeline between them, and a race that the verifier finds.

cake check examples/tutorials/03_pipelines_and_proofs.py --set hasty=True
cake estimate examples/tutorials/03_pipelines_and_proofs.py --set stages=1
"""

import ml_dtypes
import numpy as np

import cake
from cake import Out, Tensor, bf16, f32
from cake.verify import check

M, K = cake.dims("M K")


@cake.schedule(target="sm_90a", example={"M": 1 << 16, "K": 4096})
def gram_blocks(x: Tensor[bf16, M, K], out: Out[f32, M, 64], *, stages=cake.tune(4, 2, 8), hasty=False):
    """For each block of 64 rows, its product with its own transpose."""
    math, loader = cake.role("math", warps=4), cake.role("loader", warps=1)
    ring = cake.pipeline("rows", stages, producer=loader, consumer=math)
    tile = ring.buffer(bf16, (64, 64), swizzle=128)
    # Both roles loop over the same ranges. The ring's position carries on from one block of rows to the next.
    blocks, steps = cake.persistent(cake.cdiv(x.shape[0], 64)), cake.range(0, x.shape[1], 64)

    with loader, cake.leader():
        for block in blocks:
            for start in steps:
                ring.send(tile, x, (64 * block, start))

    with math:
        for block in blocks:
            acc = cake.zeros(f32, (64, 64))
            for _ in steps:
                slot = ring.wait()
                cake.wgmma(acc, tile[slot], tile[slot].T)
                if hasty:
                    ring.release(slot)  # Too early: the product is still reading the slot. Most runs would pass.
                cake.wgmma_wait(0)
                if not hasty:
                    ring.release(slot)
            out.store(acc, at=(64 * block, 0))


if __name__ == "__main__":
    x = np.random.default_rng(0).integers(-3, 4, (128, 400)).astype(ml_dtypes.bfloat16)
    out = np.empty((128, 64), np.float32)
    gram_blocks(x, out)
    blocks = x.astype(float).reshape(2, 64, -1)
    np.testing.assert_array_equal(out.reshape(2, 64, 64), blocks @ blocks.transpose(0, 2, 1))

    assert check(gram_blocks.trace()).verdict == "proved"
    report = check(gram_blocks.trace(parameters={"hasty": True}))
    assert report.verdict == "error"
    print(f"The schedule is right, and proved. Released early, it is refused:\n{report.diagnostics[0]}")
