"""One k-means assign with several epilogues, which a roofline cannot tell apart: their products are the same."""

import math

import cake
from cake import Out, Tensor, bf16, f32, i32

N, K = cake.dims("N K")


def compare_and_select(scores, _):
    top, at = cake.var(scores[0]), cake.var(0)
    for nth, score in enumerate(scores[1:], 1):
        better = cake.var(score > top)
        top, at = cake.where(better, score, top), cake.var(cake.where(better, nth, at))
    return top, at


def two_passes(scores, _):
    """The maximum, and then its place as the exponent of a weighted sum."""
    top, hits = scores[0], 0.0
    for score in scores[1:]:
        top = cake.maximum(top, score)
    for nth, score in enumerate(scores):
        hits = cake.fma(cake.indicator(score, top), 4.0**-nth, hits)
    return top, (127 - (hits.bitcast(i32) >> 23)) >> 1


def packed(scores, high_bits):
    """The place rides in the five lowest bits, which loses precision.
    A constant mask would take a second instruction."""
    top = -math.inf
    for nth, score in enumerate(scores):
        top = cake.maximum((score.bitcast(i32) & high_bits | nth).bitcast(f32), top)
    return top, top.bitcast(i32) & 31


EPILOGUES = {each.__name__: each for each in (packed, two_passes, compare_and_select)}


@cake.schedule(target="sm_90a", example={"N": 1 << 21, "K": 1024, "high_bits": ~31})
def nearest(
    x: Tensor[bf16, N, 128],
    centroids: Tensor[bf16, K, 128],
    bias: Tensor[f32, K],
    labels: Out[i32, N, 4],
    high_bits: i32,
    *,
    epilogue: str = "two_passes",
) -> None:
    """For each point, the best centroid of each of the four threads that share it."""
    loader = cake.role("loader", warps=4, registers=24)
    search = cake.role("search", warps=4, copies=2, registers=240)
    x_ring = cake.pipeline("points", 1, producer=loader, consumer=search)
    ring = cake.pipeline("centroids", 4, producer=loader, consumer=search)
    x_tile, c_tile = x_ring.buffer(bf16, (256, 128), swizzle=128), ring.buffer(bf16, (128, 128), swizzle=128)
    c_bias = ring.buffer(f32, 128)
    tiles, groups = cake.persistent(cake.cdiv(x.shape[0], 256)), cake.range(0, centroids.shape[0], 128)

    with loader, cake.leader():
        for tile in tiles:
            held = x_ring.acquire()
            x_tile[held].tma_load(x, (256 * tile, 0), done=held.full)
            x_ring.commit(held)
            for base in groups:
                slot = ring.acquire()
                c_tile[slot].tma_load(centroids, (base, 0), done=slot.full)
                c_bias[slot].tma_load(bias, base, done=slot.full)
                ring.commit(slot)

    with search as me:
        for tile in tiles:
            held = x_ring.wait()
            strips = [x_tile[held].rows(128 * me + top, 64).ldmatrix() for top in (0, 64)]
            x_ring.release(held)
            found = [(cake.var(-math.inf), cake.var(0)) for _ in range(4)]
            for base in groups:
                slot, products = ring.wait(), [cake.empty(f32, (64, 128)) for _ in strips]
                for product, strip in zip(products, strips, strict=True):
                    cake.wgmma(product, strip, c_tile[slot].T, accumulate=False)
                for nth, product in enumerate(products):
                    cake.wgmma_wait(1 - nth)
                    scores = product + c_bias[slot].load(product.layout.per_col)
                    for half, (best, label) in enumerate(found[2 * nth : 2 * nth + 2]):
                        row = [scores.regs[i // 2 * 4 + 2 * half + i % 2] for i in range(32)]
                        top, at = EPILOGUES[epilogue](row, high_bits)
                        label.set(cake.where(top > best, base + at // 2 * 8 + at % 2, label))
                        best.set(cake.maximum(top, best))
                        cake.pin(best, label)
                ring.release(slot)
            for nth, (_, label) in enumerate(found):
                row = 256 * tile + 128 * me + nth // 2 * 64 + 16 * cake.warp() + nth % 2 * 8 + cake.lane() // 4
                labels[row, cake.lane() % 4] = label + cake.lane() % 4 * 2
