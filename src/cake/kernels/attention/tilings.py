"""Which tiling suits a shape, by a small model of the card. A table from `cake tune` takes its place."""

from __future__ import annotations

import math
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
FLOP_PER_US, SCORES_PER_US, BLOCK_US, STEP_US, WIDE_STEP_US = 5.6e6, 4.5e4, 1.2, 0.055, 0.3
"""One multiprocessor's rates, and what it spends besides on a block of queries, and on one of keys: with heads up to
128, and larger."""
UNMASKED_STEP_US = 0.15
"""With no mask and heads from 65 to 128, where long sequences gain by the widest blocks of keys."""
STORED_PER_US, UNSTAGED_PER_US = 1.8e4, 7e3
"""The results that it writes, through shared memory or not."""
MEMORY_PER_US, L2_BYTES = 3e6, 32 << 20
JOIN_BYTES, LONGEST_BYTES, SATURATING_SHARE = 150 << 10, 2 << 20, 3 / 8
"""A CTA reads so much in the time of a second launch. Beyond so much, uneven waves of CTAs cost more than that. This
share of the multiprocessors can use all of memory's bandwidth."""
_tiling = cache(Tiling)
"""A server chooses one at every step, and making it would take longer than choosing."""


def tiling_for(target: Target, shape: Shape, causal: bool | str, biased: bool = False, may_pack: bool = True) -> Tiling:
    """`shape` has B, H, G, T, S and D, and DV if it differs. Without `may_pack`, `hopper.py` takes one head a CTA."""
    rows, width = shape["T"] * shape["H"] // shape["G"], shape.get("DV", shape["D"])
    seen = min(shape["S"], shape["T"]) if causal is True else shape["S"]
    if tiling := _short_tiling(target, shape, seen, paged=False):
        return tiling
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
    choices = _priced_tilings(shape["D"], width, bool(causal), biased, may_pack and shape["H"] // shape["G"] % 2 == 0)
    heads, groups = shape["B"] * shape["H"], shape["B"] * shape["G"]
    return _quickest(choices, heads, groups, shape["T"], shape["S"], 2 * (shape["D"] + width), causal, target.sm_count)


def paged_tiling(target: Target, shape: Shape, page: int, window: int | None, in_fp8: bool) -> Tiling:
    """S is what the table can hold."""
    pack, tokens = shape["H"] // shape["G"], shape["T"]
    if _decodes(target, shape) and page % decode.KEYS == 0:
        # Only the device knows the lengths, and several sequences may be far from even.
        even = shape["B"] == 1 and not in_fp8
        return (even and _short_tiling(target, shape, shape["S"], paged=True)) or _decode_tiling(target, shape)
    split = min(shape["S"], window or shape["S"]) >= WORTH_SPLITTING and tokens * pack <= 4 * FEW_ROWS
    fills_card = 2 * shape["B"] * shape["H"] * cdiv(tokens, 128) >= target.sm_count
    if "wgmma" in target.features and not in_fp8 and page % 8 == 0 and tokens >= 48 and (fills_card or not split):
        keys = 128 if max(shape["D"], shape["DV"]) <= 128 else 64
        return _tiling("wgmma", keys=keys, warpgroups=2 if tokens > 64 else 1, staged=True)
    return _tiling("split" if split else "mma", 3, warps=4, key_warps=4 if tokens * pack <= 16 else 1, pack=pack)


def _short_tiling(target: Target, shape: Shape, keys: int, paged: bool) -> Tiling | None:
    """Few key heads each get a cluster, and many get CTAs so small that all are resident. None if it does not suit."""
    pack, units, sm_count = shape["H"] // shape["G"], shape["B"] * shape["G"], target.sm_count
    rows, size = shape["T"] * pack, max(shape["D"], shape.get("DV", 0))
    if rows > short.MOST_ROWS or shape["B"] > short.MOST_SEQUENCES or target.name not in short.TARGETS:
        return None
    key_bytes = 1024 if size > 128 else 512 if size > 64 else 256
    own_bytes, blocks = keys * key_bytes, 1
    if (paged or own_bytes > JOIN_BYTES) and 2 * units <= sm_count:
        # Large clusters cannot use every multiprocessor.
        blocks = 8 if 11 * units <= sm_count else 4 if 11 * units <= 2 * sm_count else 2
    unused = 1 - units * blocks / (SATURATING_SHARE * sm_count)
    if own_bytes > blocks * LONGEST_BYTES or own_bytes * unused > blocks * JOIN_BYTES:
        return None
    own_keys = 32 if size <= 64 and not paged else 16
    if blocks > 1:
        warps, stages = 4, 2 if size > 128 else 5 if blocks == 8 else 3
    else:
        small = units > 2 * sm_count and (units <= 6 * sm_count or own_bytes <= JOIN_BYTES // 2)
        warps, stages = (16 if small else 32) * 1024 // (own_keys * key_bytes), 3 if units <= sm_count else 2
    return _tiling("short", stages, own_keys, warps=min(warps, 4), pack=pack, rows=padded(rows, 8), blocks=blocks)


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
def wgmma_tilings(size: int, causal: bool, biased: bool = False, even_groups: bool = False) -> list[Tiling]:
    """Those whose accumulators fit in the registers, and whose tiles in shared memory.

    With `even_groups`, H / G is even, and two warpgroups may take two heads.
    """
    if size > 128:
        tiles = [*[(2, 80, False)] * (not causal and not biased), (2, 64, True), (1, 64, True)]
    elif causal or biased:
        tiles = [(2, 128, True), (1, 128, True), *[(3, 96, True)] * (size <= 64 and not biased)]
    elif size > 64:
        tiles = [(2, 176, False), (2, 128, True), (2, 80, True), (1, 128, True)]
    else:
        tiles = [(3, 128, True), (2, 208, True), (2, 128, True), (2, 80, True), (1, 128, True)]
    pack = 2 if causal and even_groups else 1
    tilings = [
        Tiling("wgmma", keys=keys, warpgroups=teams, staged=staged, paired=paired, pack=pack if teams == 2 else 1)
        for teams, keys, staged in tiles
        for paired in (True, False)[: 1 + causal]
    ]
    return tilings + [Tiling("wgmma", keys=64, staged=True, paired=False, pack=2)] * (pack == 2 and 64 < size <= 128)


@cache
def _priced_tilings(
    size: int, width: int, causal: bool, biased: bool, even_groups: bool
) -> list[tuple[Tiling, float, float]]:
    """Each with the microseconds that a block of queries takes by itself, and with each block of keys."""
    priced = []
    for tiling in wgmma_tilings(max(size, width), causal, biased, even_groups):
        rows = 64 * tiling.warpgroups
        scores = rows * tiling.keys
        products, softmax = 2 * (padded(size, 16) + padded(width, 16)) * scores / FLOP_PER_US, scores / SCORES_PER_US
        step_us = max(products, softmax) + min(products, softmax) / tiling.warpgroups**2
        step_us += WIDE_STEP_US if width > 128 else STEP_US if causal or width <= 64 else UNMASKED_STEP_US
        priced.append(
            (tiling, BLOCK_US + rows * width / (STORED_PER_US if tiling.staged else UNSTAGED_PER_US), step_us)
        )
    return priced


def _quickest(
    choices: list[tuple[Tiling, float, float]],
    heads: int,
    groups: int,
    tokens: int,
    keys: int,
    key_bytes: int,
    causal: bool | str,
    sm_count: int,
) -> Tiling:
    """`heads` and `groups` count those of every batch. It runs at every new shape, so its loop makes no calls."""
    earlier = 0 if causal is True else keys - tokens if causal else keys
    best, least_us = choices[0][0], math.inf
    for tiling, block_us, step_us in choices:
        rows, teams, step = 64 * tiling.warpgroups // tiling.pack, heads // tiling.pack, tiling.keys
        blocks = -(-tokens // rows)
        most = earlier + blocks * rows if earlier + blocks * rows < keys else keys
        longest = block_us + step_us * (-(-most // step) if most > 0 or not causal else 1)
        if not causal:
            time_us = -(-teams * blocks // sm_count) * longest
        elif tiling.paired:
            first = earlier + rows if earlier + rows < keys else keys
            shortest = block_us + step_us * (-(-first // step) if first > 0 else 1) if blocks > 1 else 0
            time_us = -(teams * (-blocks // 2) // sm_count) * (longest + shortest)
        else:
            # Blocks go out longest first, so the first CTA has the most work, and a head's blocks share no keys in L2.
            waves = -(-teams * blocks // sm_count)
            last = earlier + (blocks - (waves - 1) * sm_count // teams) * rows
            last = last if last < keys else keys
            time_us = 1.07 * waves * (longest + block_us + step_us * (-(-last // step) if last > 0 else 1)) / 2
            if groups * keys * key_bytes > L2_BYTES:
                loaded = key_bytes * (heads * tokens + groups * blocks * (most + last) / 2)
                time_us = max(time_us, loaded / MEMORY_PER_US)
        if time_us < least_us:
            best, least_us = tiling, time_us
    return best
