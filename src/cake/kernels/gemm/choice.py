"""The library's tiling for a plain product, by a model of an H100 that takes tens of microseconds.

A tile's width is what fills the waves best, along whichever side of the result does that better.
"""

from __future__ import annotations

import math
from bisect import bisect
from functools import cache, lru_cache
from typing import Any, NamedTuple

from cake.helpers.operand_ring import DEFERRED_STEPS
from cake.helpers.stream_k import MOST_PARTS, STEPS_TO_PUBLISH
from cake.helpers.wgmma_loop import DEPTH

# Times are in microseconds, and a step is 64 elements of K. They were fitted to `benchmarks/tilings.csv.xz`.
DRAM_RATE = 3.05e6
"""In bytes a microsecond."""
_START = 2.4
_STEP, _STEP_A_COLUMN, _LEAST_STEP = 0.027, 0.00206, 0.12
"""The tensor cores' time for 128 rows, with every multiprocessor at work."""
_CLOCK_GAIN = 0.2
"""How much faster they are when the others idle."""
_LINE, _CROWDED_LINE = 0.00054, 0.00025
"""Loading 128 bytes, and what that gains when every multiprocessor loads."""
_RAGGED_LINE, _RAGGED_ROWS = 0.0004, 80
"""What it gains again once the tiles overhang the result by this many rows and columns."""
_STRADDLING, _HALF_SLABS = 1.32, 1.8
"""TMA loads more lines for rows that do not start on one, and for an operand across K in slabs of 32."""
_LOADS_BESIDE = 0.14
"""The share of the loads' time that the products do not hide."""
_STORE, _DEFERRED_STORE = 2.1 / (128 * 256), 0.75
"""For each element of a tile; and for a whole tile, if its stores leave during the next."""
_LAUNCH, _A_PART, _A_PARTIAL_SUM = 2.4, 0.05, 1e-6
"""Adding up the parts of K."""
_WORTH_MULTICAST = {False: 400, True: 80}
"""It costs about 2 microseconds at the start and the end, and only saves power, unless rows straddle lines."""
_LONG, _LONG_MARGIN = 150, 1.03
"""Long products are bound by power, of which 128 x 256 tiles take least. Others must then gain this much."""
_STREAM_K_MARGIN = 1.05
"""Its time is the least certain."""
_K_PARTS = (1, 2, 3, 4, 5, 7, 8, 11, 16, 32, 64, 128)
_SPLIT_TILES = ((128, 256), (128, 128), (64, 128), (64, 64))
_HEIGHTS = ((64, 256, 0, 64 * 256), (128, 256, 64 * 64, math.inf), (192, 192, 128 * 112, 1 << 18))
"""For each height of a tile: its greatest width, and for what share of the result a multiprocessor may take it."""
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
    split_k: int = 1
    k_parts: int = 1
    stream_k: bool = False
    depth: int = DEPTH
    portable: bool = False
    """By `mma.sync`."""
    shares_left: bool = False
    store_stages: int = 2

    @property
    def warpgroups(self) -> int:
        return 2 if self.rows == 256 else self.rows // 64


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


def best_tiles(sizes: Sizes, sm_count: int) -> tuple[float, Tiles]:
    """With their time. Sizes that tile alike share one answer."""
    batch, m, n, k, *layout = sizes
    return _best(sm_count, batch, m + -m % 8, n, k + -k % DEPTH, *layout)


@lru_cache(maxsize=1 << 14)
def _best(sm_count: int, *sizes: Any) -> tuple[float, Tiles]:
    return _Model(sm_count, *sizes).best()


def parts_of_k(tiles: int, steps: int, sm_count: int, least_steps: int = 4) -> int:
    """The most that fit in one wave, and still have `least_steps` each."""
    return _K_PARTS[bisect(_K_PARTS, max(1, min(sm_count // tiles, steps // least_steps))) - 1]


@cache
def _tile_costs(rows: int, cols: int, in_slabs: bool) -> tuple[float, float, float, float]:
    """The tensor cores' time for a step, its least, the lines that it loads, and the time to store the tile."""
    tensor = (_STEP * max(rows, 128) + _STEP_A_COLUMN * cols * rows) / 128
    lines = rows + cols * (_HALF_SLABS if in_slabs and cols % 64 else 1)
    return tensor, _LEAST_STEP * rows / 128, lines, _STORE * rows * cols


Side = tuple[bool, int, int, bool]
"""One way to lay tiles over the result: whether transposed, the extents down and across, and whether in slabs."""
Timed = tuple[float, Side, int, int, int]
"""A time, and the side, rows, columns and parts of K that take it."""


def _width(side: Side, across: int) -> int:
    """Of the narrowest tiles of which this many go across. Wide ones come in sixteens, to be fewer to compile."""
    transposed, _, wide, in_slabs = side
    cols = -(-wide // across)
    return cols + -cols % (32 if in_slabs or not transposed else 8 if cols <= 128 else 16)


class _Model:
    """It runs at every new shape, so its inner steps avoid objects and calls."""

    def __init__(
        self, sm_count: int, batch: int, m: int, n: int, k: int, m_last: bool, n_last: bool, straddles: bool
    ) -> None:
        self.sm_count, self.batch, self.straddles = sm_count, batch, straddles
        self.steps, self.elements = -(-k // DEPTH), batch * m * n
        self.memory = (2 * batch * (m + n) * k + self.elements) / DRAM_RATE
        self.sides: list[Side] = [(False, m, n, n_last), (True, n, m, m_last)]
        if min(m, n) <= FEW_ROWS:
            del self.sides[m >= n]

    def best(self) -> tuple[float, Tiles]:
        share = self.elements / self.sm_count
        found = min(self.filling(share))
        if share < 128 * 128 and self.steps >= 16 and found[0] > 1.2 * self.memory + _START + _LAUNCH:
            found = min([found, *self.splitting()])
        elif found[0] > _LONG and min(self.sides[0][1:3]) >= 256:
            widest = self.timed(self.sides[0], 128, 256)
            found = widest if widest[0] < _LONG_MARGIN * found[0] else found
        if 128 * 128 <= share < 1 << 18 and self.steps >= 64:
            time, tiles = min(map(self.streamed, self.sides))
            if _STREAM_K_MARGIN * time < found[0]:
                return time, tiles
        return found[0], self.tiles(*found)

    def filling(self, share: float) -> list[Timed]:
        """The tiles that fill the fewest waves, and some that fill one more."""
        found, sm_count, is_narrow = [], self.sm_count, len(self.sides) == 1
        for rows, most, low, high in _HEIGHTS[:1] if is_narrow else _HEIGHTS:
            for side in self.sides if is_narrow or low <= share < high else ():
                _, tall, wide, in_slabs = side
                down, least = self.batch * -(-tall // rows), -(-wide // most)
                waves = -(-down * least // sm_count)
                across = least if is_narrow and waves > 1 else waves * sm_count // down
                found.append(self.timed(side, rows, cols := _width(side, across)))
                if in_slabs and cols % 64:
                    found.append(self.timed(side, rows, cols + 32))
                elif rows == 128 and waves > 1:
                    found.append(self.timed(side, rows, _width(side, (waves + 1) * sm_count // down)))
        return found

    def splitting(self) -> list[Timed]:
        """Tiles that leave room in a wave for several parts of K."""
        found = []
        _, tall, wide, _ = side = min(self.sides, key=lambda each: -each[1] % 128 / each[1])
        for rows, most in _SPLIT_TILES if len(self.sides) > 1 else _SPLIT_TILES[-1:]:
            across = -(-wide // most)
            if (parts := parts_of_k(self.batch * -(-tall // rows) * across, self.steps, self.sm_count)) == 1:
                break
            found.append(self.timed(side, rows, _width(side, across), parts))
        return found

    def timed(self, side: Side, rows: int, cols: int, parts: int = 1) -> Timed:
        count = parts * self.batch * -(-side[1] // rows) * -(-side[2] // cols)
        waves = -(-count // self.sm_count)
        step, store = self.step_and_store(side, rows, cols, count / waves)
        main = waves * -(-self.steps // parts) * step
        if waves > 1:
            main += (waves - 1) * (_DEFERRED_STORE if self.defers(rows, cols) else store)
        if parts > 1:
            store += store + _LAUNCH + parts * (_A_PART + _A_PARTIAL_SUM * self.elements)
        # Where the tensor cores and DRAM take about as long, neither is kept busy.
        return _START + (main**4 + self.memory**4) ** 0.25 + store, side, rows, cols, parts

    def step_and_store(self, side: Side, rows: int, cols: int, blocks: float) -> tuple[float, float]:
        tensor, least, lines, store = _tile_costs(rows, cols, side[3])
        busy, ragged = blocks / self.sm_count, (-side[1] % rows + -side[2] % cols) / _RAGGED_ROWS
        loads = lines * (_LINE + busy * busy * (_CROWDED_LINE + _RAGGED_LINE * (ragged if ragged < 1 else 1)))
        if self.straddles:
            loads *= _STRADDLING
        return max(tensor * (1 - _CLOCK_GAIN * (1 - busy)), least, loads) + _LOADS_BESIDE * loads, store

    def streamed(self, side: Side) -> tuple[float, Tiles]:
        """As `StreamK` shares the work out. It needs a helper for every two tiles of the last wave."""
        _, tall, wide, _ = side
        across = -(-wide // 256)
        waves, shared = divmod(self.batch * -(-tall // 128) * across, self.sm_count)
        helpers, cols = self.sm_count - shared, _width(side, across)
        tiles = Tiles(128, cols, side[0], stream_k=True)
        if not 0 < shared <= 2 * helpers or cols <= 128:
            return math.inf, tiles
        parts = min(max(helpers // shared, 1), MOST_PARTS)
        turns = -(-shared * parts // helpers)
        last = self.steps - parts * ((self.steps - turns * STEPS_TO_PUBLISH) // (parts + turns))
        step, store = self.step_and_store(side, 128, cols, self.sm_count)
        main = (waves * self.steps + last) * step + waves * store
        return _START + (main**4 + self.memory**4) ** 0.25 + store + _LAUNCH + parts * (1 + store / 2), tiles

    def defers(self, rows: int, cols: int) -> bool:
        return rows > 64 and cols > FEW_COLUMNS and self.steps >= DEFERRED_STEPS

    def tiles(self, time: float, side: Side, rows: int, cols: int, parts: int) -> Tiles:
        deferred = parts == 1 and self.defers(rows, cols)
        in_pairs = deferred and cols == 256 and -(-side[1] // rows) % 2 == 0 and time > _WORTH_MULTICAST[self.straddles]
        # Small tiles go twice as deep, for half the barriers and runs of 256 bytes from DRAM.
        depth = 2 * DEPTH if rows + cols <= 128 and self.steps >= 8 else DEPTH
        return Tiles(rows, cols, side[0], deferred, 2 if in_pairs else 1, k_parts=parts, depth=depth)
