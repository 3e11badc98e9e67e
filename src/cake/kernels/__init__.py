"""The kernel library. Its functions take NumPy, torch or CuPy arrays, and return the same kind."""

from __future__ import annotations

from importlib import import_module
from typing import Any

_HOMES = {
    "matmul": "gemm.api",
    "linear": "small_batch.api",
    "fused_moe": "moe.api",
    "attention": "softmax_attention.api",
    "chunk_kda": "kda.api",
    "fused_recurrent_kda": "kda.api",
    "flash_kda_fwd": "kda.api",
    "patch_kimi_linear": "kda.kimi",
    "kmeans_assign": "clustering.api",
    "kmeans": "clustering.lloyd",
    "knn": "neighbors.api",
}
"""The module that defines each public name. It is imported on first use, and the name is then an ordinary attribute."""

__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = found = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return sorted(__all__)
