"""The routes of the mixture of experts on Hopper, among which `cake generalize fused-moe` chooses."""

from pathlib import Path

from cake.kernels.dispatch import Family, Route
from cake.kernels.moe.schedules import fused_moe, sizes

ROUTES = [
    Route(fused_moe.name, {"group": group, "crowd": crowd, "stages": stages})
    for group, crowd, stages in [(16, 2, 2), (16, 1, 5), (32, 1, 5)]
]
LEAST, MOST = sizes(1, 7168, 256, 257, 9), sizes(256, 7168, 512, 257, 9)

FUSED_MOE = Family(
    name=fused_moe.name,
    schedules={fused_moe.name: fused_moe},
    routes=ROUTES,
    fallback=ROUTES[0],
    domain={dim: (LEAST[dim], MOST[dim]) for dim in LEAST},
    quantities=("T", "F"),
    multiples={"F": 256},
    settle=lambda shape: sizes(shape["T"], 7168, shape["F"], 257, 9),
    table_path=Path(__file__).with_name("fused-moe.sm_90a.json"),
)
