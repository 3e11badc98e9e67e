"""A rough time for a route on Gaussian data and an H100, to choose a route where no table has been measured.

The second pass's work depends on the data, which `cake estimate` cannot follow. These rates are data-sheet figures.
"""

import math

from cake import cdiv
from cake.kernels.dispatch import Route, Shape
from cake.kernels.neighbors.search import count_splits

SMS, CYCLES_PER_US = 132, 1700
DRAM_BYTES_PER_US, L2_BYTES_PER_US = 2.8e6, 4.5e6
L2_BYTES_PER_CYCLE = 30
"""Into one multiprocessor."""
ROUND_TRIP_US = 0.7


def rough_us(route: Route, shape: Shape) -> float:
    b, q, m, d, k = (shape[dim] for dim in "BQMDK")
    names = "teams", "strips", "width", "group", "kept", "spread", "warps"
    teams, strips, width, group, kept, spread, warps = (route.parameters[name] for name in names)
    strips = strips if d <= 128 and d % 8 == 0 else 1
    points = 64 * teams * strips
    blocks = b * cdiv(q, points)
    splits = count_splits(blocks, m, k, SMS, width, group, spread)

    # Cycles for a strip and a tile. A scheduler starts a minimum or maximum every other cycle.
    selecting, multiplying = width * (1 + (2 * kept + 1) / group) + 100, width * cdiv(d, 16) / 2
    queries, rows = (count * 2 * d / L2_BYTES_PER_CYCLE for count in (min(points, q), width))
    tile = max(
        strips * (selecting + multiplying + 100),
        teams * strips * max(selecting + multiplying / 4, multiplying),
        rows + queries * (d > 256),
    )
    cycles = cdiv(blocks * splits, SMS) * (cdiv(cdiv(m, width), splits) * tile + queries + 500)
    first_pass = max(cycles / CYCLES_PER_US, 2 * b * m * d / DRAM_BYTES_PER_US)

    lists, groups, at_once = 4 * splits, 1.15 * k + 1, warps * min(128, cdiv(2048, d))
    spills = lists * _chance_of_at_least(kept, groups / lists) if m > lists * kept * group else 0
    read = (groups * group + spills * m / lists) * 2 * max(d, 32) + 12 * lists * kept
    throughput = b * q * (read / L2_BYTES_PER_US + 7e-4 * warps + 2.6e-7 * k * k)
    trips = math.ceil(groups * group / at_once) + min(1, b * q * spills) * m / lists / at_once + lists / warps / 75
    latency = 2.5 + ROUND_TRIP_US * trips + 4e-4 * k * k / warps
    return first_pass + max(throughput, latency) + 0.3 * min(throughput, latency)


def _chance_of_at_least(count: int, mean: float) -> float:
    """Poisson's."""
    return max(0.0, 1 - sum(math.exp(-mean) * mean**n / math.factorial(n) for n in range(count)))
