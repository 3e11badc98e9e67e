"""The tiles of fp8 and grouped products, and a model that chooses among them until a table has been measured."""

import math
from collections.abc import Sequence
from functools import cache

from cake import Route
from cake.dispatch.table import Family, Shape, contains
from cake.kernels.gemm.model import DRAM_RATE, step_time
from cake.targets import target_named

FP8_TILES = [(128, 128), (256, 128), (64, 128), (128, 64), (64, 64), (64, 32)]
HALF_TILES = [(128, 128), (128, 256), (256, 128), (64, 128), (128, 64), (64, 64)]
PORTABLE_TILES = [(128, 128), (64, 64)]
_CROWDED_LINE, _A_LINE = 0.0015, 0.0002
"""The microseconds of a step for each line loaded: the least that L2 takes, and what is added in any case."""
_SHARED_WEIGHTS = 1.05
"""How much more DRAM delivers when several tiles read a weight: blocks drift apart, and miss each other in L2."""


def routes_for(name: str, tiles: Sequence[tuple[int, int]]) -> list[Route]:
    return [Route(name, {"rows": rows, "cols": cols}) for rows, cols in tiles]


def modelled(family: Family, route: Route, shape: Shape) -> Route:
    if not (family.table.evidence and contains(family.table.domain, shape)):
        route = _quickest(family, shape)
    # TMA stores only rows of whole 16 bytes.
    changes: dict[str, int] = {"staged": False} if shape["N"] % 8 else {}
    if "E" not in shape and shape["M"] <= 48 and route.parameters["rows"] == 64:
        changes["loaded_rows"] = shape["M"] + -shape["M"] % 16
    return Route(route.schedule, {**route.parameters, **changes}) if changes else route


@cache
def _costs(family: Family) -> tuple[int, int, list[tuple[Route, int, int, float, float]]]:
    """The multiprocessors, an element's bytes, and each route with its tile and the times of a step and of a store."""
    tiles = [(route, route.parameters["rows"], route.parameters["cols"]) for route in family.routes]
    costs = [(route, rows, cols, _step(rows, cols), rows * cols / 30_000) for route, rows, cols in tiles]
    return target_named(family.target or "sm_90a").sm_count, 1 if "fp8" in family.name else 2, costs


def _step(rows: int, cols: int) -> float:
    """Listed tiles of 128 x 256 go in pairs, which keep pace. Others have to promise 2% more."""
    time = max(step_time(rows, cols), _CROWDED_LINE * (rows + cols)) + _A_LINE * (rows + cols)
    return time * (0.98 if (rows, cols) == (128, 256) else 1)


def _quickest(family: Family, shape: Shape) -> Route:
    """Only the device knows the groups' sizes, so their tiles are counted halfway between equal and random ones."""
    sm_count, size, costs = _costs(family)
    m, n, steps, groups = shape["M"], shape["N"], -(-shape["K"] * size // 128), min(shape.get("E", 1), shape["M"])
    once, shared = (128 * steps * (m + groups * n * reads) / DRAM_RATE for reads in (1, _SHARED_WEIGHTS))
    least, best = math.inf, costs[0][0]
    for route, rows, cols, step, store in costs:
        strips = m / (groups * rows)
        down = -(-strips // 1)
        if groups > 1 and strips > 0.5:
            down = (down + strips + 0.5) / 2
        waves = -(-groups * down * -(-n // cols) // sm_count)
        time = (waves * (steps + 1) * step + store) ** 4 + (shared if strips > 1 else once) ** 4
        if time < least:
            least, best = time, route
    return best
