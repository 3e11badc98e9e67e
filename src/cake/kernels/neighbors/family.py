"""The routes of the search. `cake generalize knn` writes their table; where there is none, an estimate chooses."""

from pathlib import Path

from cake.kernels.dispatch import Family, Route, Shape, Table, contains
from cake.kernels.neighbors.estimate import rough_us
from cake.kernels.neighbors.search import search

MAX_K = 1024


def route(teams: int, strips: int, width: int, group: int, kept: int, spread: int, warps: int) -> Route:
    return Route(search.name, dict(locals()))


FALLBACK = route(2, 1, 128, 4, 8, 8, 8)
ROUTES = [
    FALLBACK,
    # Few tiles in all: small blocks, to occupy every multiprocessor.
    route(1, 1, 64, 1, 4, 16, 4),
    route(1, 1, 64, 1, 4, 16, 16),
    route(1, 1, 64, 1, 8, 4, 1),
    # Few queries: the database is split among all blocks, so lists are many and short.
    route(1, 1, 128, 4, 4, 16, 16),
    route(2, 1, 128, 2, 4, 16, 16),
    route(2, 1, 128, 4, 4, 16, 4),
    route(2, 1, 128, 4, 4, 16, 8),
    route(2, 1, 128, 16, 4, 32, 16),
    # Many queries: a warp finishes each. The longer the database, the larger the groups.
    route(2, 1, 128, 2, 8, 4, 1),
    route(2, 2, 128, 1, 4, 16, 1),
    route(2, 2, 128, 1, 8, 4, 4),
    route(2, 2, 128, 2, 4, 16, 1),
    route(2, 2, 128, 4, 4, 16, 4),
    route(2, 2, 128, 4, 4, 32, 1),
    route(2, 2, 128, 16, 8, 4, 1),
]


def admits(route: Route, shape: Shape) -> bool:
    """The second pass finds its cutoff among `kept` keys of each thread, which should be twice k."""
    return shape["K"] <= 16 * min(route.parameters["warps"], 8) * route.parameters["kept"]


class EstimatedFamily(Family):
    """A table holds for the 16-bit data that it was measured on, inside its domain."""

    def route(self, shape: Shape, table: Table | None = None) -> Route:
        if table or (self.table.rules and contains(self.table.domain, shape) and not shape.get("wide")):
            return super().route(shape, table)
        return min((each for each in self.routes if self.admits(each, shape)), key=lambda each: rough_us(each, shape))


KNN = EstimatedFamily(
    name="knn",
    schedules={search.name: search},
    routes=ROUTES,
    fallback=FALLBACK,
    domain={
        "B": (1, 64),
        "Q": (1, 1 << 17),
        "M": (MAX_K, 1 << 20),
        "D": (1, 4096),
        "K": (1, MAX_K),
        "B*M*D": (1, 1 << 28),
        "B*Q*K": (1, 1 << 21),
        "B*Q*M": (1, 1 << 32),
        "B*Q*M*D": (1, 1 << 39),
    },
    quantities=("Q", "B*Q", "M", "D", "K", "B*Q*K", "K*D", "B*Q*M"),
    admits=admits,
    table_path=Path(__file__).with_name("knn.sm_90a.json"),
)
