"""The library's tiling for a plain product, by a model of an H100 that runs at every new shape.

A tile's width is what fills the waves best, along whichever side of the result does that better.
"""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from cake.helpers.operand_ring import DEFERRED_STEPS
from cake.helpers.stream_k import MOST_PARTS, STEPS_TO_PUBLISH
from cake.helpers.tile_order import BAND_ELEMENTS
from cake.helpers.wgmma_loop import DEPTH

# Times are in microseconds, and a step is 64 elements of K. They were fitted to `benchmarks/tilings.csv.xz`.
DRAM_RATE = 3.05e6
"""In bytes a microsecond."""
_START, _A_STRIP = 2.03, 0.21 / 64
"""Of any launch, and for each row of its tiles."""
_A_SUM, _A_ROW, _A_LINE = 1.94e-5, 0.00113, 0.00085
"""A step takes a block at least this for each of its sums, for each row, and for each line of 128 bytes loaded."""
_IDLE_SHARE, _BUSY_SHARE = 0.96, 0.04
"""That is less when other multiprocessors idle, and the clock is faster."""
_CROWDED_LINE = 0.00076
"""Loading a line, when every multiprocessor loads."""
_NEIGHBOURS, _DISTINCT_LINE = 15, 8.6e-5
"""So many consecutive blocks share a path to L2. Each line that any of them loads adds this."""
_EMPTY_LINE, _OVERHANG = 0.005, 0.00025
"""TMA is slow to fill in zeros: for each such line of the average tile, and of the last."""
_STRADDLING, _HALF_SLABS = 1.37, 1.87
"""TMA loads more lines for rows that do not start on one, and for an operand across K in slabs of 32."""
_STORE, _DEFERRED_STORE = 2 / (128 * 256), 0.71
"""For each element of a tile; and for a whole tile, if its stores leave during the next."""
_LAUNCH, _A_PART, _A_PARTIAL_SUM = 1.14, 0.05, 1.12e-6
"""Adding up the parts of K."""
_WORTH_SPLITTING = 4.8
"""What a product must take beyond DRAM's time."""
_STREAM_K = 5.4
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


Side = tuple[bool, int, int, int, bool]
"""One way to lay tiles over the result: whether transposed, its extents, the widths' unit, and whether in slabs."""
Option = tuple[Side, int, int, int, int]
"""A side, the tiles' rows, how many go down, how many may go across, and the parts of K; or 0 of them, for stream-K."""
Timed = tuple[float, Side, int, int, int, bool]
"""A time; the side, rows, columns and parts of K that take it; and whether loads are what it waits for."""
_UNTIMED: Timed = (math.inf, (False, 0, 0, False), 0, 0, 0, False)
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


@cache
def narrow_band(along_m: int, along_n: int) -> int:
    """The most tiles in a band, of these extents. Neighbours load the fewest lines at about two thirds of that."""
    return round(1.5 * math.sqrt(_NEIGHBOURS * along_n / along_m))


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
        found = _quickest([(side, 64, down, sm_count // down or 1, 1)], *problem)
    else:
        found = _quickest(_filling(sides, batch, share, sm_count), *problem)
    if share < 128 * 128 and steps >= 16 and found[0] > 1.2 * memory + _WORTH_SPLITTING:
        side = side if is_narrow else sides[-n % 128 * m < -m % 128 * n]
        found = _quickest(_splitting(side, batch, steps, sm_count, is_narrow), *problem, found)
    elif found[0] > _LONG and m >= 256 <= n:
        widest = _quickest([(sides[0], 128, batch * -(-m // 128), -(-n // 256), 1)], *problem)
        found = widest if widest[0] < _LONG_MARGIN * found[0] else found
    if 128 * 128 <= share < 1 << 18 and steps >= 128 and not is_narrow:
        streamed = [(side, 128, batch * -(-side[1] // 128), -(-side[2] // 256), 0) for side in sides]
        found = _quickest(streamed, *problem, found)

    time, (transposed, tall, _, _, in_slabs), rows, cols, parts, waits_for_loads = found
    deferred = parts == 1 and rows > 64 and cols > FEW_COLUMNS and steps >= DEFERRED_STEPS
    in_pairs = narrow_bands = False
    if deferred and rows == 128 and cols >= 208 and cols % 16 == 0 and -(-tall // rows) % 2 == 0:
        is_uneven = straddles or (m_last and n_last) or (in_slabs and cols % 64 > 0)
        in_pairs = time > _WORTH_MULTICAST[is_uneven]
    if waits_for_loads and parts and not in_pairs and (share <= rows * cols or n * steps * DEPTH <= _KEPT_IN_L2):
        along_m, along_n = (cols, rows) if transposed else (rows, cols)
        narrow_bands = m > along_m * narrow_band(along_m, along_n)
    # Small tiles go twice as deep, for half the barriers and runs of 256 bytes from DRAM.
    depth = 2 * DEPTH if rows + cols <= 128 and steps >= 8 else DEPTH
    return time, Tiles(rows, cols, transposed, deferred, 1 + in_pairs, parts or 1, not parts, depth, narrow_bands)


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


@cache
def step_time(rows: int, cols: int) -> float:
    """Of a block that never waits for L2."""
    return max(_A_SUM * rows * cols, _A_ROW * rows, _A_LINE * (rows + cols))


def _quickest(
    options: Iterable[Option],
    sm_count: int,
    batch: int,
    steps: int,
    memory: float,
    straddles: bool,
    found: Timed = _UNTIMED,
) -> Timed:
    """`memory` is the time that DRAM needs. Most options are ruled out before their loads are looked at."""
    for side, rows, down, across, parts in options:
        transposed, tall, wide, unit, in_slabs = side
        cols = -(-wide // across // unit) * unit
        across, store = -(-wide // cols), _STORE * rows * cols
        count = down * across * (parts or 1)
        waves = -(-count // sm_count)
        busy, own_steps, ends = count / waves / sm_count, waves * steps, _START + _A_STRIP * rows + store
        if parts > 1:
            own_steps = waves * -(-steps // parts)
            ends += store + _LAUNCH + parts * (_A_PART + _A_PARTIAL_SUM * batch * tall * wide)
        elif not parts:
            busy, (own_steps, helpers) = 1, _streamed(count, steps, sm_count)
            ends += _STREAM_K + helpers * (1 + store / 2) if cols > 128 else math.inf
        alone = step_time(rows, cols) * (_IDLE_SHARE + _BUSY_SHARE * busy)
        if own_steps * alone + ends >= found[0]:
            continue

        # Consecutive blocks go along M, to the end of a band.
        lines, along = cols * _HALF_SLABS if in_slabs and cols % 64 else cols, down // batch
        spare_rows, spare_cols = -tall % rows, -wide % cols
        empty = _EMPTY_LINE * (spare_rows / along + spare_cols / across) + _OVERHANG * (spare_rows + spare_cols)
        if transposed:
            along, band, m_lines, n_lines = across, BAND_ELEMENTS // cols, lines, rows
        else:
            band, m_lines, n_lines = BAND_ELEMENTS // rows, rows, lines
        along = min(along, band, _NEIGHBOURS)
        distinct = along * m_lines + (_NEIGHBOURS / along + 1) * n_lines
        loads = _DISTINCT_LINE * distinct + busy * (_CROWDED_LINE * (rows + lines) + empty)
        if straddles:
            loads *= _STRADDLING
        # Where two units take about as long, neither is kept busy.
        main = own_steps * (alone**8 + loads**8) ** 0.125
        main += (waves - 1) * (_DEFERRED_STORE if parts == 1 and rows > 64 and steps >= DEFERRED_STEPS else store)
        if (time := (main**5 + memory**5) ** 0.2 + ends) < found[0]:
            found = time, side, rows, cols, parts, loads > alone
    return found


def _streamed(count: int, steps: int, sm_count: int) -> tuple[float, int]:
    """A block's steps and a tile's helpers, as `StreamK` has them. It needs a helper for every two tiles."""
    waves, shared = divmod(count, sm_count)
    helpers = sm_count - shared
    if not 0 < shared <= 2 * helpers:
        return math.inf, 0
    parts = min(helpers // shared or 1, MOST_PARTS)
    turns = -(-shared * parts // helpers)
    return (waves + 1) * steps - parts * ((steps - turns * STEPS_TO_PUBLISH) // (parts + turns)), parts
