"""Which tiling suits a shape, by a small model of the card. A table from `cake tune` takes its place."""

from __future__ import annotations

from functools import cache

from cake import cdiv
from cake.dispatch.table import Shape
from cake.kernels.attention import decode, short
from cake.kernels.attention.problem import padded
from cake.kernels.attention.programs import Tiling
from cake.targets import Target

FEW_ROWS, WORTH_SPLITTING, WORTH_STREAMING = 64, 768, 192
"""Up to so many packed rows, loading the keys takes longer than the products. So many keys pay for a second launch,
in `mma.py` and in `decode.py`."""
FLOP_PER_US, EXPS_PER_US, BLOCK_US = 5.6e6, 6e4, 1.5
"""One multiprocessor's rates, and what it spends on starting and finishing a block of queries."""
_tiling = cache(Tiling)
"""A server chooses one at every step, and making it would take longer than choosing."""


def tiling_for(target: Target, shape: Shape, causal: bool | str, biased: bool = False) -> Tiling:
    """`shape` has B, H, G, T, S and D, and DV if it differs."""
    rows, width = shape["T"] * shape["H"] // shape["G"], shape.get("DV", shape["D"])
    seen = min(shape["S"], shape["T"]) if causal is True else shape["S"]
    if rows <= short.MOST_ROWS and seen <= 512 and shape["B"] <= short.MOST_SEQUENCES and target.name in decode.TARGETS:
        size = max(shape["D"], width)
        warps, keys = (2, 16) if size > 128 else (4, 16) if size > 64 else (4, 32)
        return _tiling("short", keys=keys, warps=warps, pack=shape["H"] // shape["G"], rows=padded(rows, 8))
    if causal is not True and not biased and _decodes(target, shape) and seen >= max(WORTH_STREAMING, 16 * rows):
        return _decode_tiling(target, shape)
    if rows <= FEW_ROWS and (shape["T"] < FEW_ROWS // 2 or "wgmma" not in target.features):
        split = needs_split(target, shape["B"] * shape["G"], seen)
        return _tiling(
            "split" if split else "mma",
            stages=3,
            warps=4,
            key_warps=4 if rows <= 16 else 1,
            copies="cp.async",
            pack=shape["H"] // shape["G"],
        )
    if "wgmma" not in target.features:
        return _tiling("mma", stages=3, warps=8 if width <= 128 else 4)
    choices = _priced_tilings(shape["D"], width, bool(causal), biased)
    sizes = shape["B"] * shape["H"], shape["T"], shape["S"], causal, target.sm_count
    times = [_rough_us(tiling, step_us, *sizes) for tiling, step_us in choices]
    return choices[times.index(min(times))][0]


def paged_tiling(target: Target, shape: Shape, page: int, window: int | None, in_fp8: bool) -> Tiling:
    """S is what the table can hold."""
    pack, tokens = shape["H"] // shape["G"], shape["T"]
    if _decodes(target, shape) and page % decode.KEYS == 0:
        return _decode_tiling(target, shape)
    split = min(shape["S"], window or shape["S"]) >= WORTH_SPLITTING and tokens * pack <= 4 * FEW_ROWS
    fills_card = 2 * shape["B"] * shape["H"] * cdiv(tokens, 128) >= target.sm_count
    if "wgmma" in target.features and not in_fp8 and page % 8 == 0 and tokens >= 48 and (fills_card or not split):
        keys = 128 if max(shape["D"], shape["DV"]) <= 128 else 64
        return _tiling("wgmma", keys=keys, warpgroups=2 if tokens > 64 else 1, staged=keys == 128)
    return _tiling("split" if split else "mma", 3, warps=4, key_warps=4 if tokens * pack <= 16 else 1, pack=pack)


def _decodes(target: Target, shape: Shape) -> bool:
    most = 8 * decode.most_warps(shape["D"], shape.get("DV", shape["D"]))
    return shape["T"] * shape["H"] <= most * shape["G"] and shape["T"] < FEW_ROWS // 2 and target.name in decode.TARGETS


def _decode_tiling(target: Target, shape: Shape) -> Tiling:
    """With few rows, the join has a warp for every 16 columns, and they are still all resident."""
    pack, warps = shape["H"] // shape["G"], shape["B"] * shape["H"] * shape["T"] * cdiv(shape.get("DV", shape["D"]), 16)
    strips = 1 << (cdiv(shape["T"] * pack, 16) - 1).bit_length()
    return _tiling("decode", pack=pack, strips=strips, few_rows=warps <= 16 * target.sm_count)


def needs_split(target: Target, tiles: int, keys: int) -> bool:
    return keys >= WORTH_SPLITTING and tiles <= target.sm_count


@cache
def wgmma_tilings(size: int, causal: bool, biased: bool = False) -> list[Tiling]:
    """Those whose accumulators fit in the registers, and whose tiles in shared memory."""
    if size > 128:
        tiles = [(2, 64 if causal or biased else 80, False), (1, 64, False)]
    elif causal or biased:
        tiles = [(2, 128, True), (1, 128, True), *[(3, 96, True)] * (size <= 64 and not biased)]
    elif size > 64:
        tiles = [(2, 176, False), (2, 128, True), (2, 80, True), (1, 128, True)]
    else:
        tiles = [(3, 128, True), (2, 208, True), (2, 128, True), (2, 80, True), (1, 128, True)]
    return [
        Tiling("wgmma", keys=keys, warpgroups=warpgroups, staged=staged, paired=paired)
        for warpgroups, keys, staged in tiles
        for paired in (True, False)[: 1 + causal]
    ]


@cache
def _priced_tilings(size: int, width: int, causal: bool, biased: bool) -> list[tuple[Tiling, float]]:
    """Each with the microseconds of one block of queries and one of keys."""
    priced = []
    for tiling in wgmma_tilings(max(size, width), causal, biased):
        scores = 64 * tiling.warpgroups * tiling.keys
        products, softmax = 2 * (padded(size, 16) + padded(width, 16)) * scores / FLOP_PER_US, scores / EXPS_PER_US * 2
        priced.append((tiling, max(products, softmax) + min(products, softmax) / tiling.warpgroups**2))
    return priced


def _rough_us(
    tiling: Tiling, step_us: float, heads: int, tokens: int, keys: int, causal: bool | str, sm_count: int
) -> float:
    """`heads` counts those of every batch."""
    rows = 64 * tiling.warpgroups
    blocks = cdiv(tokens, rows)
    if not causal:
        return cdiv(heads * blocks, sm_count) * (BLOCK_US + step_us * max(1, cdiv(keys, tiling.keys)))
    earlier = 0 if causal is True else keys - tokens
    longest = BLOCK_US + step_us * max(1, cdiv(min(keys, earlier + blocks * rows), tiling.keys))
    shortest = BLOCK_US + step_us * max(1, cdiv(min(keys, earlier + rows), tiling.keys))
    if tiling.paired:
        return cdiv(heads * cdiv(blocks, 2), sm_count) * (longest + shortest * (blocks > 1))
    # Blocks go out longest first, so the first CTA has the most, and neighbours share no keys in L2.
    share = heads * blocks / sm_count * (longest + shortest) / 2
    return max(longest, 1.1 * share + (longest - shortest) / 2 + shortest / 2)
