"""The routes of a linear layer, among which `cake generalize linear` chooses."""

from itertools import product
from pathlib import Path

from cake.kernels.dispatch import Family, Route
from cake.kernels.small_batch.schedules import SCHEDULES

DIRECT = [
    Route("linear-direct", {"batch": batch, "warps": warps, "depth": depth})
    for batch, (warps, depth) in product((8, 16), [(4, 128), (8, 128), (16, 64), (16, 128)])
]
SPLIT = [
    Route("linear-split", {"batch": batch, "blocks": blocks, "stages": stages})
    for batch, tilings in {
        16: [(1, 10), (2, 10), (2, 5), (4, 5), (8, 3)],
        32: [(4, 4), (8, 3)],
        64: [(1, 6), (2, 6), (4, 3), (8, 3)],
    }.items()
    for blocks, stages in tilings
]


LINEAR = Family(
    name="linear",
    schedules={schedule.name: schedule for schedule in SCHEDULES},
    routes=DIRECT + SPLIT,
    fallback=Route("linear-split", {"batch": 64, "blocks": 2, "stages": 6}),
    domain={"M": (1, 64), "N": (128, 8192), "K": (512, 8192)},
    quantities=("M", "N", "K"),
    multiples={"K": 8},
    table_path=Path(__file__).with_name("linear.sm_90a.json"),
)
