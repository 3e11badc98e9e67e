"""`cake.kernels.kmeans_assign`."""

from __future__ import annotations

from typing import Any

from cake.ir.dtypes import i32
from cake.kernels.clustering.assign import assign
from cake.runtime import arrays


@arrays.replayed
def kmeans_assign(x: Any, centroids: Any) -> Any:
    """The int32 index of each point's nearest centroid, for `x` of shape [(B,) N, D] and `centroids` [(B,) K, D]."""
    arrays.check(x=x, centroids=centroids)
    if (
        x.ndim not in (2, 3)
        or centroids.ndim != x.ndim
        or x.shape[:-2] != centroids.shape[:-2]
        or x.shape[-1] != centroids.shape[-1]
    ):
        raise ValueError(
            f"points [(B,) N, D] and centroids [(B,) K, D] are needed, not {tuple(x.shape)} and {tuple(centroids.shape)}"
        )
    if 0 in centroids.shape[-2:]:
        raise ValueError("there must be at least one centroid, with at least one feature")
    labels = arrays.empty(x, x.shape[:-1], i32)
    batched = (slice(None),) if x.ndim == 3 else (None,)
    assign(arrays.aligned(x[batched]), arrays.aligned(centroids[batched]), labels[batched])
    return labels
