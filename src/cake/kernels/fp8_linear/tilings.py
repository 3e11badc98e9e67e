"""The tiles of fp8 and grouped products, and a model that chooses among them until a table has been measured."""

from collections.abc import Sequence
from functools import cache

from cake import Route
from cake.dispatch.table import Family, Shape, contains
from cake.kernels.gemm.choice import DRAM_RATE
from cake.targets import target_named

FP8_TILES = [(128, 128), (256, 128), (128, 64), (64, 128), (64, 64), (64, 32)]
HALF_TILES = [(128, 128), (128, 256), (256, 128), (128, 64), (64, 128), (64, 64)]
PORTABLE_TILES = [(128, 128), (64, 64)]
_STEP, _STEP_A_COLUMN, _LINE = 0.031, 0.00244, 0.00127
"""The microseconds of a step along K: the tensor cores' for 128 rows, and L2's for each row that is loaded."""
_A_ROW = 0.0002
"""The microseconds that loading a row of a tile adds to a step, in power and in waits for L2."""
_SHARED_WEIGHTS = 1.1
"""How much more DRAM delivers when several tiles read a weight: blocks drift apart, and miss each other in L2."""


def routes_for(name: str, tiles: Sequence[tuple[int, int]]) -> list[Route]:
    return [Route(name, {"rows": rows, "cols": cols}) for rows, cols in tiles]


def modelled(family: Family, route: Route, shape: Shape) -> Route:
    if not (family.table.evidence and contains(family.table.domain, shape)):
        sm_count, size = target_named(family.target or "sm_90a").sm_count, 1 if "fp8" in family.name else 2
        route = min(family.routes, key=lambda each: _time(shape, size, sm_count, **each.parameters))
    # TMA stores only rows of whole 16 bytes.
    changes: dict[str, int] = {"staged": False} if shape["N"] % 8 else {}
    if "E" not in shape and shape["M"] <= 48 and route.parameters["rows"] == 64:
        changes["loaded_rows"] = shape["M"] + -shape["M"] % 16
    return Route(route.schedule, {**route.parameters, **changes}) if changes else route


@cache
def _step_time(rows: int, cols: int) -> float:
    """The widest tiles take least power, so a narrower one has to promise 2% more."""
    tensor = (_STEP * max(rows, 128) + _STEP_A_COLUMN * max(cols, 48) * rows) / 128
    return max(tensor * (0.98 if (rows, cols) == (128, 256) else 1), _LINE * (rows + cols)) + _A_ROW * (rows + cols)


def _time(shape: Shape, size: int, sm_count: int, rows: int, cols: int) -> float:
    """Only the device knows the groups' sizes, so their tiles are counted halfway between equal and random ones."""
    m, n, steps = shape["M"], shape["N"], -(-shape["K"] * size // 128)
    groups = min(shape.get("E", 1), m)
    down: float = -(-m // (groups * rows))
    if groups > 1 and 2 * m > groups * rows:
        down = (down + m / (groups * rows) + 0.5) / 2
    waves = -(-groups * down * -(-n // cols) // sm_count)
    multiplying = waves * (steps + 1) * _step_time(rows, cols) + rows * cols / 30_000
    loading = 128 * steps * (m + groups * n * (_SHARED_WEIGHTS if m > groups * rows else 1)) / DRAM_RATE
    return (multiplying**4 + loading**4) ** 0.25
