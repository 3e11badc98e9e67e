"""The routes of k-means assign for 16-bit points on Hopper. `cake generalize kmeans-assign` writes their table."""

from pathlib import Path

from cake.kernels.clustering.assign import assign
from cake.kernels.clustering.fused import assign_fused
from cake.kernels.dispatch import Family, Route, Shape

MANY_POINTS = 1 << 16
"""`assign` is compiled for each D, and searches doubtful points more slowly, so it is kept for large shapes."""


def fused(teams: int, width: int, room: int, *, split: bool) -> Route:
    return Route(assign_fused.name, {"teams": teams, "width": width, "room": room, "split": split})


ROUTES = [
    *(fused(*tile, split=True) for tile in ((1, 64, 512), (2, 128, 512), (3, 128, 384))),
    *(fused(*tile, split=False) for tile in ((1, 128, 512), (2, 128, 512), (3, 128, 0))),
    Route(assign.name),
]


def admits(route: Route, shape: Shape) -> bool:
    if route.schedule == assign.name:
        return shape["B"] * shape["N"] >= MANY_POINTS
    return shape["D"] <= (route.parameters["room"] or shape["D"])


ASSIGN = Family(
    name="kmeans-assign",
    schedules={schedule.name: schedule for schedule in (assign, assign_fused)},
    routes=ROUTES,
    fallback=fused(2, 128, 0, split=True),
    domain={
        "B": (1, 64),
        "N": (64, 1 << 23),
        "K": (8, 1 << 14),
        "D": (16, 512),
        "B*N*D": (1, 1 << 30),
        "B*N*K*D": (1, 1 << 40),
    },
    quantities=("B*N", "K", "D", "B*N*K", "K*D"),
    multiples={"D": 16},
    admits=admits,
    table_path=Path(__file__).with_name("assign.sm_90a.json"),
)
