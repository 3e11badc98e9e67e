"""The routes of the search. `cake generalize knn` writes their table."""

from pathlib import Path

from cake.kernels.dispatch import Family, Route, Shape
from cake.kernels.neighbors.search import search

MAX_K = 1024


def route(teams: int, strips: int, width: int, group: int, kept: int, spread: int, warps: int) -> Route:
    return Route(search.name, dict(locals()))


FALLBACK = route(2, 1, 128, 4, 8, 8, 8)
ROUTES = [FALLBACK]


def admits(route: Route, shape: Shape) -> bool:
    """The second pass finds its cutoff among `kept` keys of each thread, which should be twice k."""
    return shape["K"] <= 16 * min(route.parameters["warps"], 8) * route.parameters["kept"]


KNN = Family(
    name="knn",
    schedules={search.name: search},
    routes=ROUTES,
    fallback=FALLBACK,
    domain={"B": (1, 1 << 16), "Q": (1, 1 << 24), "M": (1, 1 << 30), "D": (1, 1 << 16), "K": (1, MAX_K)},
    quantities=("Q", "B*Q", "M", "D", "K", "B*Q*K", "K*D"),
    admits=admits,
    table_path=Path(__file__).with_name("knn.sm_90a.json"),
)
