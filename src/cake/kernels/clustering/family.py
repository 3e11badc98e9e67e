"""The routes of k-means assign for 16-bit points. `cake generalize kmeans-assign` writes their table."""

from pathlib import Path

from cake.kernels.clustering.assign import assign
from cake.kernels.clustering.fused import assign_fused
from cake.kernels.dispatch import Family, Route, Shape

ROUTES = [
    *(
        Route(assign_fused.name, {"teams": teams, "width": width, "room": room, "split": split})
        for teams, width, room in ((1, 64, 512), (1, 128, 512), (2, 64, 512), (2, 128, 512), (3, 128, 384), (3, 128, 0))
        for split in (False, True)
    ),
    Route(assign.name),
]


def admits(route: Route, shape: Shape) -> bool:
    if route.schedule == assign.name:
        return shape["B"] * shape["N"] >= 16384
    return shape["D"] <= (route.parameters.get("room") or shape["D"])


ASSIGN = Family(
    name="kmeans-assign",
    schedules={schedule.name: schedule for schedule in (assign, assign_fused)},
    routes=ROUTES,
    fallback=Route(assign_fused.name, {"teams": 2, "width": 128, "room": 0, "split": True}),
    domain={
        "B": (1, 64),
        "N": (64, 1 << 21),
        "K": (8, 1 << 14),
        "D": (16, 512),
        "B*N*D": (1, 1 << 28),
        "B*N*K": (1, 1 << 31),
    },
    quantities=("B*N", "K", "D", "B*N*K", "K*D", "B*N*K*D"),
    multiples={"D": 16},
    admits=admits,
    table_path=Path(__file__).with_name("assign.sm_90a.json"),
)
