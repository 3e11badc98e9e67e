"""Attention's ops and routes."""

import math
from dataclasses import asdict
from functools import partial

from cake import Op, Route, Schedule, Workload
from cake.dispatch.table import Family, Shape, contains
from cake.kernels.attention import contract, hopper, mma, programs
from cake.kernels.attention.backward import programs as backward
from cake.kernels.attention.programs import Tiling
from cake.kernels.attention.tilings import tiling_for, wgmma_tilings
from cake.targets import Target, target_named

causal_attention = hopper.attention.with_parameters(causal=True)
causal_attention.name = "attention-causal"
KERNELS = {
    hopper.attention.name: "wgmma",
    causal_attention.name: "wgmma",
    mma.attention.name: "mma",
    programs.split.name: "split",
    programs.streamed.name: "decode",
    programs.short_cache.name: "short",
}


def route_of(tiling: Tiling, causal: bool) -> Route:
    schedule = {
        "wgmma": causal_attention if causal else hopper.attention,
        "mma": mma.attention,
        "split": programs.split,
        "decode": programs.streamed,
        "short": programs.short_cache,
    }[tiling.kernel]
    settings = {**asdict(tiling), "causal": causal}
    return Route(schedule.name, {name: settings[name] for name in schedule.parameters if name in settings})


def modelled(causal: bool, family: Family, route: Route, shape: Shape) -> Route:
    if family.table.evidence and contains(family.table.domain, shape):
        return route
    return route_of(tiling_for(target_named(family.target or "sm_90a"), shape, causal, may_pack=False), causal)


def admits(route: Route, shape: Shape) -> bool:
    rows = shape["T"] * shape["H"] // shape["G"]
    if route.schedule == programs.streamed.name:
        return rows <= 16 * route.parameters["strips"]
    if route.schedule == programs.short_cache.name:
        return rows <= route.parameters["rows"]
    return shape["D"] <= 64 or (route.parameters.get("warpgroups", 2) < 3 and route.parameters.get("keys", 0) <= 176)


def op(workload: Workload, schedule: Schedule) -> Op:
    causal = schedule.parameters["causal"]
    few_queries = [
        Tiling(kernel, 3, warps=4, key_warps=each, copies="cp.async") for kernel in ("mma", "split") for each in (4, 1)
    ]
    on_hopper = [Tiling("wgmma"), *wgmma_tilings(128, causal), *wgmma_tilings(64, causal), *few_queries]
    on_hopper += [Tiling("decode", few_rows=each) for each in (True, False)] * (not causal)
    on_hopper += [Tiling("short", keys=16, warps=4, rows=8, blocks=each) for each in (1, 4)] * (not causal)
    return Op(
        contract=workload,
        function="attention",
        keywords=lambda **given: {**given, "causal": causal},
        schedules=[schedule, mma.attention, programs.split, programs.streamed, programs.short_cache, programs.dense],
        routes={
            "wgmma": [route_of(tiling, causal) for tiling in dict.fromkeys(on_hopper)],
            "portable": [route_of(tiling, causal) for tiling in (Tiling("mma", 3), Tiling("mma", 2), *few_queries)],
        },
        domain={
            **{"B": (1, 16), "H": (1, 64), "G": (1, 64), "T": (1, 16384), "S": (64, 16384), "D": (64, 128)},
            **{"B*H*T": (1, 1 << 18), "B*H*S": (1, 1 << 18)},
        },
        quantities=("B*H*T", "T", "S", "D"),
        multiples={"D": 64},
        settle=lambda shape: {**shape, "G": math.gcd(shape["G"], shape["H"])},
        admits=admits,
        override=partial(modelled, causal),
    )


FULL, CAUSAL = op(contract.FULL, hopper.attention), op(contract.CAUSAL, causal_attention)
BACKWARD = Op(
    contract=contract.BACKWARD,
    function="attention_backward",
    keywords=lambda **given: {**given, "causal": True},
    schedules=[backward.causal, backward.varlen],
    routes=[Route(backward.causal.name)],
)
VARLEN = Op(
    contract=contract.VARLEN,
    function="varlen_attention",
    keywords=lambda **given: {**given, "causal": True},
    schedules=[programs.varlen],
    routes=[Route(programs.varlen.name)],
)
PAGED = Op(
    contract=contract.PAGED,
    function="paged_attention",
    schedules=[programs.paged, programs.scaled_paged],
    routes=[Route(programs.paged.name)],
)


def tiling_of(target: Target, shape: Shape, causal: bool | str, biased: bool) -> Tiling:
    """Tables are tuned for the contracts' options. The model chooses for all others."""
    family = (CAUSAL if causal else FULL).on(target)
    if isinstance(causal, str) or biased or shape["D"] != shape["DV"] or not family.table.evidence:
        return tiling_for(target, shape, causal, biased)
    route = family.route(shape)
    settings = {name: each for name, each in route.parameters.items() if name != "causal"}
    return Tiling(
        KERNELS[route.schedule],
        **settings,
        pack=shape["H"] // shape["G"] if KERNELS[route.schedule] in ("split", "decode", "short") else 1,
    )
