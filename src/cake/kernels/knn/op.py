"""The op of the search. `cake generalize knn` writes its table."""

from pathlib import Path

from cake import Op, Route
from cake.dispatch.table import Family, Shape
from cake.kernels.knn import contract
from cake.kernels.knn.estimate import rough_us
from cake.kernels.knn.recheck import MAX_K
from cake.kernels.knn.search import search

MANY_ROWS = 1 << 13
"""In a smaller database, reading every row costs a few queries little more than further launches would."""
LONG_US = 40
"""The third pass costs 3 us when it has nothing to do, which short searches of 16-bit rows are spared."""
SHARING_QUERIES, SHARING_ELEMENTS = 64, 1 << 19
"""Spare CTAs pay if the queries leave half of the card idle, and the database is too large for one CTA to read soon."""
VERY_FEW_QUERIES = 4
"""For these, spare CTAs are about as quick as the third pass on any data, however long the search."""
MANY_QUERIES = 256
"""With more, rows would be converted so many times over that it pays to keep a copy."""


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
    route(1, 1, 128, 1, 4, 16, 16),
    route(1, 1, 128, 4, 4, 16, 16),
    route(2, 1, 128, 4, 4, 16, 4),
    route(2, 1, 128, 4, 4, 16, 16),
    route(2, 1, 128, 16, 4, 32, 16),
    # Many queries: few warps finish each. The longer the database, the larger the groups.
    route(2, 1, 128, 1, 8, 4, 1),
    route(2, 1, 128, 2, 4, 16, 1),
    route(2, 1, 128, 2, 8, 4, 1),
    route(2, 2, 128, 1, 4, 16, 1),
    route(2, 2, 128, 2, 4, 16, 1),
    route(2, 2, 128, 8, 4, 32, 4),
    route(2, 2, 128, 8, 8, 4, 1),
    route(2, 2, 128, 16, 8, 4, 1),
]


def admits(route: Route, shape: Shape) -> bool:
    group, kept, warps, strips = (route.parameters[name] for name in ("group", "kept", "warps", "strips"))
    # The second pass finds its cutoff among `kept` keys of each thread, which should be twice k.
    has_keys = shape["K"] <= 16 * min(warps, 8) * kept
    row_bytes = shape["D"] * shape.get("size", 2)
    # Large groups of long rows cost the second pass more than they save the first.
    return has_keys and (group <= 4 or group * row_bytes <= 8192) and (strips == 1 or shape["Q"] > 128)


def adapted(family: Family, route: Route, shape: Shape) -> Route:
    """The table was measured on 16-bit data. For other data, or where it has no route, an estimate chooses.

    Besides the dimensions, `shape` may give the `size` of an element, and say that there is `room` for a copy.
    """
    size, large = shape.get("size", 2), shape["M"] >= MANY_ROWS
    converts = size > 2 or (size == 2 and shape["D"] % 8 != 0)
    copy = bool(converts and large and shape["Q"] > MANY_QUERIES and shape.get("room"))
    if route == family.fallback or not (size == 2 or copy):
        usable = (each for each in family.routes if admits(each, shape))
        route = min(usable, key=lambda each: rough_us(each, shape, copy))
    queries, is_long = shape["B"] * shape["Q"], rough_us(route, shape, copy) > LONG_US
    can_share = route.parameters["warps"] == 16 and queries <= SHARING_QUERIES
    can_share &= shape["M"] * shape["D"] >= SHARING_ELEMENTS
    defer = (large and size != 2) or (is_long and not (can_share and queries <= VERY_FEW_QUERIES))
    return Route(route.schedule, {**route.parameters, "copy": copy, "defer": defer, "spares": can_share and not defer})


KNN = Op(
    contract=contract.KNN,
    function="knn",
    keywords=lambda K, **arrays: {**arrays, "k": K},
    schedules=[search],
    routes=ROUTES,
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
    override=adapted,
    tables=Path(__file__).parent,
)
