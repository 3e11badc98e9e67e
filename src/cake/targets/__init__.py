"""What each chip admits. Targets match exactly: nothing steps down to another architecture."""

from __future__ import annotations

from dataclasses import dataclass

KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str
    capability: tuple[int, int]
    card: str
    """A typical card, whose multiprocessor count `sm_count` is."""
    sm_count: int
    shared_bytes: int
    """The most that one block may use."""
    features: frozenset[str]
    max_cluster: int = 1
    threads_per_sm: int = 2048
    registers_per_sm: int = 65536


ALTERNATIVES = {
    "wgmma": "use `cake.mma` on register tiles",
    "tma": "load tiles with `.load(...)` and store them to shared memory",
    "cluster": "use a cluster of 1",
    "multicast": "let each block load its own copy",
    "setmaxnreg": "leave `registers=` out of the roles",
    "stmatrix": "use `.store(tile)`",
    "dependent_launch": "leave `dependent=True` and the grid wait out",
    "fp8": "convert to bf16 or f16",
}
"""For each feature, what to write on a target that lacks it."""

TARGETS = {
    target.name: target
    for target in [
        Target("sm_90a", (9, 0), "H100", 132, 227 * KIB, frozenset(ALTERNATIVES), max_cluster=8),
    ]
}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise ValueError(f"unknown target {name!r}; the targets are {', '.join(TARGETS)}")
    return TARGETS[name]
