"""The vocabulary: one class an instruction, one file a family. Importing a family registers its classes."""

from cake.instructions import (
    cp_async,
    debug,
    global_memory,
    mma,
    scalar,
    shared_memory,
    sync,
    tcgen05,
    tile,
    tma,
    warp,
    wgmma,
)

__all__ = [
    "cp_async",
    "debug",
    "global_memory",
    "mma",
    "scalar",
    "shared_memory",
    "sync",
    "tcgen05",
    "tile",
    "tma",
    "warp",
    "wgmma",
]
