"""The tilings of a product, ranked by a small model of an H100: tensor cores, L2, DRAM and the epilogue."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from cake.helpers.wgmma_loop import DEPTH, MAX_STAGES, Turns
from cake.kernels.gemm.choice import FEW_COLUMNS, Sizes, best_tiles
from cake.targets import Target

CYCLES_PER_US = 1650
"""Under the load of the tensor cores."""
DRAM_BYTES_PER_US = 3.0e6
LAUNCH_US = 2.5
_CLUSTER_US = 0.5
_L2_BYTES = 32e6
"""What stays there between uses."""
_LIGHT_EPILOGUE = 8
_L2_BYTES_PER_CYCLE = 7000
_SM_BYTES_PER_CYCLE = 64
_CYCLES_TO_FILL_A_ROW = 6
"""With zeros, where a tile overhangs its tensor."""
_CLUSTERED_SMS = {1: 1.0, 2: 1.0, 4: 0.9, 8: 0.85}
"""The share of the SMs that clusters of each size can fill."""


@dataclass(frozen=True)
class Problem:
    batch: int
    m: int
    n: int
    passes: tuple[tuple[int, int], ...]
    """For each pass over K, its length and how many products it serves."""
    bytes: int
    sums: int = 1
    precise: bool = False
    parts: tuple[int, int] = (1, 1)
    pairs: int = 1
    fixed_depth: bool = False
    along_n: bool = False
    """Whether a right operand has n along memory, so that its tiles are whole slabs of 64 columns."""
    row: int = 0
    """The columns that the epilogue needs together, or 0."""
    grouped: bool = False
    """Whether n holds several such rows."""
    reduces: bool = False
    staged: bool = True
    work: int = 1
    """The epilogue's issue slots for each element."""
    loads: int = 0
    """The whole tiles that it loads."""
    can_leave_parts: bool = True
    along_m: bool = False
    is_single: bool = False
    """Whether it is one 16-bit product with one result, and with no reduction."""


@dataclass(frozen=True)
class Tiling:
    rows: int
    cols: int
    warpgroups: int = 2
    turns: Turns = "cooperative"
    multicast: int = 1
    split_k: int = 1
    k_parts: int = 1
    width: int = 0
    """Of the epilogue's pieces, where it matters."""
    depth: int = 0
    stages: int = 0
    """These two only for `mma_tiles`."""
    stream_k: bool = False
    deep: bool = False
    """Whether a stage holds twice as much of K."""
    transposed: bool = False
    """Whether the tiles are those of the result's transpose."""
    bands: tuple[int, ...] = (8,)
    store_stages: int = 2

    @property
    def helper(self) -> str:
        return "mma_tiles" if self.depth else "wgmma_tiles"

    @property
    def structure(self) -> str:
        """What sets it apart from tilings that only differ in size."""
        name = "mma.sync" if self.depth else self.turns
        splits = ", split-K in a cluster" * (self.split_k > 1) + ", split-K through global memory" * (self.k_parts > 1)
        return name + ", multicast" * (self.multicast > 1) + splits + ", stream-K" * self.stream_k

    @property
    def title(self) -> str:
        parts = self.split_k * self.k_parts
        return f"{self.rows} x {self.cols} tiles, {self.structure}" + f" ({parts} parts)" * (parts > 1)

    @property
    def parameters(self) -> dict[str, tuple[Any, ...]]:
        """The helper's arguments, each with the values that tuning may try."""
        if self.depth:
            return {"tile": ((self.rows, self.cols),), "depth": (self.depth,), "stages": (self.stages,)}
        chosen = {"tile": (self.rows, self.cols), "warpgroups": self.warpgroups, "turns": self.turns}
        cluster = {"split_k": self.split_k} if self.split_k > 1 else {"multicast": self.multicast}
        chosen |= cluster | {"stream_k": True} if self.stream_k else cluster
        chosen |= {"depth": 2 * DEPTH} if self.deep else {}
        chosen |= {"store_stages": 1} if self.store_stages == 1 else {}
        return {**{name: (value,) for name, value in chosen.items()}, "band": self.bands}


def tilings(problem: Problem, target: Target) -> list[tuple[Tiling, float]]:
    """The best of each structure and its closest rival, with their times, best first."""
    options = _on_hopper(problem, target) if "wgmma" in target.features else _portable(problem, target)
    timed = [
        (tiling, _time_us(problem, tiling, target))
        for option in options
        for tiling in _with_parts_of_k(problem, replace(option, width=_width(problem, option)), target)
    ]
    by_structure: dict[str, list[tuple[Tiling, float]]] = {}
    for each in sorted(timed, key=lambda each: each[1]):
        by_structure.setdefault(each[0].structure, []).append(each)
    best = min((time for _, time in timed), default=0)
    kept = [each for group in by_structure.values() for each in group[: 2 if group[0][1] < 1.1 * best else 1]]
    kept = [each for each in kept if each[1] < 1.6 * best]
    if "wgmma" in target.features and problem.is_single:
        own = _as_in_the_library(problem, target)
        kept += [(own, best * (0.99 if problem.work <= _LIGHT_EPILOGUE else 1.02))] if own else []
        streamed = Tiling(128, 256, stream_k=True)
        waves = _tiles(problem, streamed) / target.sm_count
        is_ragged = waves > 0.5 and waves / math.ceil(waves) < 0.85 and problem.passes[0][0] >= 32 * DEPTH
        kept += [(streamed, 1.03 * best)] * (is_ragged and problem.n >= 256 and not (own and own.stream_k))
    return sorted(((_with_bands(problem, tiling, target), time) for tiling, time in kept), key=lambda each: each[1])


def _as_in_the_library(problem: Problem, target: Target) -> Tiling | None:
    """What `cake.kernels.matmul` takes for the product alone."""
    sizes = Sizes(problem.batch, problem.m, problem.n, problem.passes[0][0], problem.along_m, problem.along_n)
    tiles = best_tiles(sizes, target.sm_count)[1]
    if not (tiles.transposed or problem.along_n):
        tiles = tiles._replace(cols=min(tiles.cols, _round_up(problem.n, 16)))
    # A transposed epilogue would load one element at a time.
    if (tiles.k_parts > 1 and not problem.can_leave_parts) or (
        tiles.transposed and problem.loads and tiles.cols > FEW_COLUMNS
    ):
        return None
    turns: Turns = "deferred" if tiles.deferred and problem.staged and problem.loads < 2 else "cooperative"
    return Tiling(
        *(tiles.rows, tiles.cols, tiles.warpgroups, turns, tiles.multicast),
        k_parts=tiles.k_parts,
        stream_k=tiles.stream_k,
        deep=tiles.depth > DEPTH,
        transposed=tiles.transposed,
        store_stages=tiles.store_stages,
    )


def _with_bands(problem: Problem, tiling: Tiling, target: Target) -> Tiling:
    """The order of tiles only matters where several waves read again what L2 cannot keep."""
    operands = 2 * sum(depth * (problem.m + products * problem.n) for depth, products in problem.passes)
    is_wide = min(problem.m // tiling.rows, problem.n // tiling.cols) > 4
    matters = operands > _L2_BYTES and is_wide and _tiles(problem, tiling) > 2 * target.sm_count
    return replace(tiling, bands=(8, 4, 16)) if matters and not tiling.depth else tiling


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _width(problem: Problem, tiling: Tiling) -> int:
    if problem.grouped:
        return problem.row
    return tiling.cols // tiling.split_k if problem.row or problem.reduces else 0


def _columns(problem: Problem, most: int) -> list[int]:
    unit = 64 if problem.along_n else 16
    if problem.row and not problem.grouped:
        return [cols for cols in [_round_up(problem.row, unit)] if cols <= most]
    unit = math.lcm(unit, problem.row or 1)
    return list(range(unit, min(most, _round_up(problem.n, unit)) + 1, unit))


def _stages(problem: Problem, tiling: Tiling, target: Target) -> int:
    stacked = max(products for _, products in problem.passes)
    stage = 2 * (tiling.depth or DEPTH) * (problem.parts[0] * tiling.rows + problem.parts[1] * stacked * tiling.cols)
    exchanged = 4 * tiling.rows * (problem.sums * tiling.cols + 8 * tiling.split_k) * (tiling.split_k > 1)
    staging = 16384 * tiling.warpgroups * problem.staged * (not tiling.depth)
    return min(MAX_STAGES, (target.shared_bytes - 1024 - exchanged - staging) // stage)


def _on_hopper(problem: Problem, target: Target) -> Iterator[Tiling]:
    shapes: list[tuple[int, int, Turns]] = [(64, 1, "cooperative"), (64, 2, "ping-pong"), (128, 2, "ping-pong")]
    shapes += [(rows, 2, turns) for rows in (128, 256) for turns in ("cooperative", "staggered")]  # type: ignore[misc]
    steps = sum(-(-depth // DEPTH) for depth, _ in problem.passes)
    for rows, warpgroups, turns in shapes:
        strips = rows // 64 // (1 if turns == "ping-pong" else warpgroups)
        registers = 96 if problem.precise else 192 if strips > 1 and not problem.loads else 128
        for cols, cluster in itertools.product(
            _columns(problem, 2 * registers // strips // problem.sums), (1, 2, 4, 8)
        ):
            plain = Tiling(rows, cols, warpgroups, turns)
            options = [plain] if cluster == 1 else []
            options += [replace(plain, multicast=2)] * (cluster == 2 and problem.m > rows)
            shares_fit = cols % (cluster * (problem.row or 8)) == 0 and (problem.grouped or not problem.row)
            options += [replace(plain, split_k=cluster)] * (
                1 < cluster <= steps and turns == "cooperative" and shares_fit
            )
            for tiling in options:
                stages = _stages(problem, tiling, target)
                if stages >= (2 if problem.precise else 3) and (
                    turns != "staggered" or (problem.fixed_depth and steps <= stages)
                ):
                    yield tiling


def _portable(problem: Problem, target: Target) -> Iterator[Tiling]:
    for rows, depth in itertools.product((64, 128), (64, 32)):
        for cols in _columns(problem, (8192 if problem.precise else 16384) // rows // problem.sums):
            tiling = Tiling(rows, cols, warpgroups=1, depth=depth)
            copied_evenly = cols * depth % 1024 == 0 and (not problem.along_n or cols & (cols - 1) == 0)
            if copied_evenly and (stages := min(3, _stages(problem, tiling, target))) > 1:
                yield replace(tiling, stages=stages)


def _tiles(problem: Problem, tiling: Tiling) -> int:
    rows = _round_up(problem.m, tiling.rows * tiling.multicast) // tiling.rows
    return problem.batch * rows * -(-problem.n // tiling.cols)


def _most_parts_of_k(problem: Problem, tiling: Tiling, target: Target) -> int:
    return min(target.sm_count // _tiles(problem, tiling), min(depth for depth, _ in problem.passes) // (4 * DEPTH))


def _with_parts_of_k(problem: Problem, tiling: Tiling, target: Target) -> Iterator[Tiling]:
    yield tiling
    parts = _most_parts_of_k(problem, tiling, target)
    if problem.can_leave_parts and parts > 1 and tiling.split_k == 1 and tiling.turns == "cooperative":
        yield replace(tiling, k_parts=parts)


def _time_us(problem: Problem, tiling: Tiling, target: Target) -> float:
    rows, cols, parts = tiling.rows, tiling.cols, tiling.split_k * tiling.k_parts
    blocks = _tiles(problem, tiling) * parts
    active = min(blocks, int(target.sm_count * _CLUSTERED_SMS[tiling.split_k]))
    waves = -(-blocks // active)
    rate = min(_SM_BYTES_PER_CYCLE, _L2_BYTES_PER_CYCLE / active)
    shallow = tiling.depth == 32 or _stages(problem, tiling, target) < (3 if tiling.depth else 4)
    # In one wave, the last row of tiles sets the time. In several, it only has its share.
    down = -(-problem.m // (rows * tiling.multicast))
    missing_rows = min(rows, -problem.m % (rows * tiling.multicast)) / (down if waves > 1 else 1)
    main = 0.0
    for depth, products in problem.passes:
        wide = cols * products
        from_smem = (64 + wide) / (2 * wide)
        tensor = rows * wide / 32 * problem.pairs * max(1, from_smem)
        left, right = min(rows, problem.m) * problem.parts[0], wide * problem.parts[1]
        missing = missing_rows + max(0, cols - problem.n) * products
        copies = 2 * DEPTH * (left + right / tiling.multicast) / rate + _CYCLES_TO_FILL_A_ROW * missing
        # Moving operands costs power, and so clock speed, even where it is hidden.
        step = max(tensor, copies, 64) + 0.09 * copies + 0.08 * from_smem * tensor + 40 * (rows == 64)
        main += -(-depth // (DEPTH * parts)) * step * (1.04 if shallow else 1)
    narrow = 1.5 if problem.staged and cols // tiling.split_k % 64 else 1
    epilogue = rows * cols / tiling.split_k / 128 * (problem.work + 3 * narrow + 12 * problem.loads) + 300
    exchange = (1000 + rows * cols * problem.sums / 10) * (tiling.split_k > 1)
    if tiling.turns == "cooperative":
        cycles, tail = waves * (main + epilogue + exchange) - epilogue - exchange, epilogue + exchange
    else:
        cycles, tail = main + (waves - 1) * max(main + 100, epilogue, (main + 1.5 * epilogue) / 2), 1.5 * epilogue
    partials = 8 * tiling.k_parts * problem.batch * problem.m * problem.n * problem.sums
    memory = problem.bytes / DRAM_BYTES_PER_US * (waves * active / blocks) ** 0.3 * (target.sm_count / active) ** 0.1
    compute = cycles / CYCLES_PER_US
    total = max(compute, memory) + 0.05 * min(compute, memory) + tail / CYCLES_PER_US + LAUNCH_US
    total *= (
        1.03 if cols * problem.sums % 64 and waves > 2 and not problem.precise else 1
    )  # Part of a 128-byte line is wasted.
    total += _CLUSTER_US * (tiling.multicast * tiling.split_k > 1) + LAUNCH_US * (waves - 1) * (tiling.split_k > 1)
    return total + (LAUNCH_US + partials / (2 * DRAM_BYTES_PER_US)) * (tiling.k_parts > 1)
