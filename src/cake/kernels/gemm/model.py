"""The time of a tiled product on an H100. It runs at every new shape, so its loop avoids objects and calls."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache

from cake.helpers.operand_ring import DEFERRED_STEPS
from cake.helpers.stream_k import MOST_PARTS, STEPS_TO_PUBLISH
from cake.helpers.tile_order import BAND_ELEMENTS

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
_STREAM_K = 5.4

Side = tuple[bool, int, int, int, bool]
"""One way to lay tiles over the result: whether transposed, its extents, the widths' unit, and whether in slabs."""
Option = tuple[Side, int, int, int, int]
"""A side, the tiles' rows, how many go down, how many may go across, and the parts of K; or 0 of them, for stream-K."""
Timed = tuple[float, Side, int, int, int, bool]
"""A time; the side, rows, columns and parts of K that take it; and whether loads are what it waits for."""
_UNTIMED: Timed = (math.inf, (False, 0, 0, 0, False), 0, 0, 0, False)


@cache
def narrow_band(along_m: int, along_n: int) -> int:
    """The most tiles in a band, of these extents. Neighbours load the fewest lines at about two thirds of that."""
    return round(1.5 * math.sqrt(_NEIGHBOURS * along_n / along_m))


@cache
def step_time(rows: int, cols: int) -> float:
    """Of a block that never waits for L2."""
    return max(_A_SUM * rows * cols, _A_ROW * rows, _A_LINE * (rows + cols))


def quickest(
    options: Iterable[Option],
    sm_count: int,
    batch: int,
    steps: int,
    memory: float,
    straddles: bool,
    found: Timed = _UNTIMED,
) -> Timed:
    """`memory` is the time that DRAM needs. Most options are ruled out before their loads are looked at."""
    own_steps: float
    m_lines: float
    n_lines: float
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

        lines, along = cols * _HALF_SLABS if in_slabs and cols % 64 else cols, down // batch
        spare_rows, spare_cols = -tall % rows, -wide % cols
        empty = _EMPTY_LINE * (spare_rows / along + spare_cols / across) + _OVERHANG * (spare_rows + spare_cols)
        # Consecutive blocks go along M, to the end of a band.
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
