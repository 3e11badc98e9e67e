"""The library's tiling for a plain product, as the quickest of a few that `model` times.

A tile's width is what fills the waves best, along whichever side of the result does that better.
"""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from cake.helpers.operand_ring import DEFERRED_STEPS
from cake.helpers.wgmma_loop import DEPTH
from cake.kernels.gemm.model import DRAM_RATE, Option, Side, Timed, narrow_band, quickest

# Times are in microseconds.
_WORTH_SPLITTING = 4.8
"""What a product must take beyond DRAM's time, for K to be split."""
_WORTH_MULTICAST = {False: 400, True: 25}
"""It only saves power, unless loads are uneven: rows that straddle lines, half slabs, or both operands across K."""
_LONG, _LONG_MARGIN = 150, 1.03
"""Long products are bound by power, of which 128 x 256 tiles take least. Others must then gain this much."""
_KEPT_IN_L2 = 1 << 23
"""The elements of an operand that can be read again for free."""
_K_PARTS = (1, 2, 3, 4, 5, 7, 8, 11, 16, 32, 64, 128)
_SPLIT_TILES = ((128, 256), (128, 128), (64, 128), (64, 64))
FEW_ROWS = 64
FEW_COLUMNS = 32
"""A transposed tile up to this width is stored straight from registers."""


class Tiles(NamedTuple):
    """If `transposed`, the tiles' rows are the result's columns. That lets a tile take any multiple of 8 tokens."""

    rows: int
    cols: int
    transposed: bool = False
    deferred: bool = False
    multicast: int = 1
    k_parts: int = 1
    stream_k: bool = False
    depth: int = DEPTH
    narrow_bands: bool = False
    """Of at most `narrow_band` tiles, so that neighbouring blocks share both operands."""
    portable: bool = False
    """By `mma.sync`."""

    @property
    def warpgroups(self) -> int:
        return 2 if self.rows == 256 else self.rows // 64

    @property
    def store_stages(self) -> int:
        """One, where a second would leave the operands only three."""
        return 1 if self.rows + self.cols + 32 * self.warpgroups > 448 else 2


def portable_tiles(m: int) -> Tiles:
    return Tiles(128 if m > 64 else 64, 128, portable=True)


class Sizes(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    m_last: bool = False
    n_last: bool = False
    """Whether these lie along their operands' memory. Tiles then take them in slabs of 64 or 32."""
    straddles: bool = False
    """Whether an operand's rows lie apart by other than a multiple of 128 bytes."""


_KINDS = [
    # Transposed or not, rows, the most columns, and the shares of the result that a multiprocessor may take in them.
    (True, 128, 256, 3000, math.inf),
    (False, 128, 256, 4000, math.inf),
    (True, 192, 192, 10_000, 1 << 18),
    (True, 256, 144, 16_000, 1 << 18),
    (False, 64, 256, 0, 40_000),
    (True, 64, 192, 0, 20_000),
]
_SHARES = sorted({bound for kind in _KINDS for bound in kind[3:]})
_KINDS_BY_SHARE = [[kind[:3] for kind in _KINDS if kind[3] < bound <= kind[4]] for bound in _SHARES]


def best_tiles(sizes: Sizes, sm_count: int) -> tuple[float, Tiles]:
    """With their time. Sizes that tile alike share one answer."""
    batch, m, n, k, m_last, n_last, straddles = sizes
    return _best(sm_count, batch, m + -m % 8, n, -(-k // DEPTH), m_last, n_last, straddles)


def parts_of_k(tiles: int, steps: int, sm_count: int, least_steps: int = 4) -> int:
    """The most that fit in one wave, and still have `least_steps` each."""
    return _K_PARTS[bisect(_K_PARTS, max(1, min(sm_count // tiles, steps // least_steps))) - 1]


@lru_cache(maxsize=1 << 14)
def _best(
    sm_count: int, batch: int, m: int, n: int, steps: int, m_last: bool, n_last: bool, straddles: bool
) -> tuple[float, Tiles]:
    sides = (False, m, n, 32, n_last), (True, n, m, 32 if m_last else 8, m_last)
    share, memory = batch * m * n / sm_count, batch * (2 * DEPTH * (m + n) * steps + m * n) / DRAM_RATE
    problem, is_narrow = (sm_count, batch, steps, memory, straddles), m <= FEW_ROWS or n <= FEW_ROWS
    if is_narrow:
        side = sides[m < n]
        down = batch * -(-side[1] // 64)
        found = quickest([(side, 64, down, sm_count // down or 1, 1)], *problem)
    else:
        found = quickest(_filling(sides, batch, share, sm_count), *problem)
    if share < 128 * 128 and steps >= 16 and found[0] > 1.2 * memory + _WORTH_SPLITTING:
        side = side if is_narrow else sides[-n % 128 * m < -m % 128 * n]
        found = quickest(_splitting(side, batch, steps, sm_count, is_narrow), *problem, found)
    elif found[0] > _LONG and m >= 256 and n >= 256:
        widest = quickest([(sides[0], 128, batch * -(-m // 128), -(-n // 256), 1)], *problem)
        found = widest if widest[0] < _LONG_MARGIN * found[0] else found
    if 128 * 128 <= share < 1 << 18 and steps >= 128 and not is_narrow:
        streamed = [(side, 128, batch * -(-side[1] // 128), -(-side[2] // 256), 0) for side in sides]
        found = quickest(streamed, *problem, found)
    has_free_bands = not is_narrow and (share <= found[2] * found[3] or n * steps * DEPTH <= _KEPT_IN_L2)
    return found[0], _tiles(found, m, steps, straddles or (m_last and n_last), has_free_bands)


def _tiles(found: Timed, m: int, steps: int, is_uneven: bool, has_free_bands: bool) -> Tiles:
    """Adds what the model leaves out. Each band reads all of B, which is free in one wave or if L2 keeps it."""
    time, (transposed, tall, _, _, in_slabs), rows, cols, parts, waits_for_loads = found
    deferred = parts == 1 and rows > 64 and cols > FEW_COLUMNS and steps >= DEFERRED_STEPS
    in_pairs = narrow_bands = False
    if deferred and rows == 128 and cols >= 208 and cols % 16 == 0 and -(-tall // rows) % 2 == 0:
        in_pairs = time > _WORTH_MULTICAST[is_uneven or (in_slabs and cols % 64 > 0)]
    if waits_for_loads and has_free_bands and parts and not in_pairs:
        along_m, along_n = (cols, rows) if transposed else (rows, cols)
        narrow_bands = m > along_m * narrow_band(along_m, along_n)
    # Small tiles go twice as deep, for half the barriers and runs of 256 bytes from DRAM.
    depth = 2 * DEPTH if rows + cols <= 128 and steps >= 8 else DEPTH
    return Tiles(rows, cols, transposed, deferred, 1 + in_pairs, parts or 1, not parts, depth, narrow_bands)


def _filling(sides: tuple[Side, Side], batch: int, share: float, sm_count: int) -> Iterator[Option]:
    """The narrowest tiles of each kind that take the fewest waves. Half slabs compete with whole ones."""
    for transposed, rows, most in _KINDS_BY_SHARE[bisect(_SHARES, share)]:
        _, tall, wide, unit, in_slabs = side = sides[transposed]
        down = batch * -(-tall // rows)
        across = -(down * (-wide // (most - most % unit)) // sm_count) * sm_count // down
        yield side, rows, down, across, 1
        if in_slabs and (-wide // across // unit) % 2 and rows < 256:
            yield (transposed, tall, wide, 2 * unit, True), rows, down, across, 1


def _splitting(side: Side, batch: int, steps: int, sm_count: int, is_narrow: bool) -> Iterator[Option]:
    """Tiles that leave room in a wave for several parts of K."""
    for rows, most in _SPLIT_TILES[-1:] if is_narrow else _SPLIT_TILES:
        down, across = batch * -(-side[1] // rows), -(-side[2] // most)
        if 2 * down * across > sm_count:
            break
        yield side, rows, down, across, parts_of_k(down * across, steps, sm_count)
