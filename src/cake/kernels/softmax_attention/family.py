"""The routes of attention on Hopper, among which `cake generalize attention` (or `attention-causal`) chooses."""

import math
from pathlib import Path

from cake.kernels.dispatch import Family, Route
from cake.kernels.softmax_attention.hopper import attention
from cake.kernels.softmax_attention.schedules import causal_attention
from cake.schedules import Schedule


def family(schedule: Schedule, tilings: list[tuple[int, int]]) -> Family:
    routes = [
        Route(schedule.name, {"keys": keys, "stages": stages, "take_turns": turns})
        for keys, stages in tilings
        for turns in (True, False)
    ]
    return Family(
        name=schedule.name,
        schedules={schedule.name: schedule},
        routes=routes,
        fallback=routes[0],
        domain={
            **{"B": (1, 16), "H": (1, 64), "G": (1, 64), "T": (64, 16384), "S": (64, 16384), "D": (64, 128)},
            **{"B*H*T": (1, 1 << 18), "B*H*S": (1, 1 << 18)},
        },
        quantities=("B*H*T", "S", "D"),
        multiples={"D": 64},
        settle=lambda shape: {**shape, "G": math.gcd(shape["G"], shape["H"])},
        table_path=Path(__file__).with_name(f"{schedule.name}.sm_90a.json"),
    )


FULL = family(attention, [(176, 2), (128, 2), (128, 3)])
CAUSAL = family(causal_attention, [(128, 2), (128, 3)])
