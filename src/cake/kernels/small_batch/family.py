"""The routes of a linear layer, among which `cake generalize linear` chooses."""

from itertools import product
from pathlib import Path

from cake.kernels.dispatch import Family, Route, Shape
from cake.kernels.small_batch.schedules import SCHEDULES

DIRECT = [
    Route("linear-direct", {"batch": batch, "warps": warps, "depth": depth})
    for batch, (warps, depth) in product((8, 16), [(4, 128), (8, 128), (16, 64), (16, 128)])
]
SPLIT = [
    Route("linear-split", {"blocks": blocks, "stages": stages}) for blocks, stages in [(1, 6), (2, 6), (4, 3), (8, 3)]
]


def admits(route: Route, shape: Shape) -> bool:
    return route.parameters.get("batch") != 8 or shape["M"] <= 64


LINEAR = Family(
    name="linear",
    schedules={schedule.name: schedule for schedule in SCHEDULES},
    routes=DIRECT + SPLIT,
    fallback=Route("linear-split", {"blocks": 2, "stages": 6}),
    domain={"M": (1, 64), "N": (128, 8192), "K": (512, 8192)},
    quantities=("M", "N", "K"),
    multiples={"K": 8},
    admits=admits,
    table_path=Path(__file__).with_name("linear.json"),
)
