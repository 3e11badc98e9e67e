"""Importing this registers `torch.ops.cake.kmeans_assign` and `torch.ops.cake.lloyd`."""

import torch
from torch import Tensor

from cake.kernels.clustering import api
from cake.kernels.clustering.lloyd import kmeans


@torch.library.custom_op("cake::kmeans_assign", mutates_args=())
def kmeans_assign(x: Tensor, centroids: Tensor, metric: str = "l2") -> Tensor:
    """`cake.kernels.kmeans_assign` as one opaque step for `torch.compile`."""
    return api.kmeans_assign(x, centroids, metric=metric)


@kmeans_assign.register_fake
def _(x: Tensor, centroids: Tensor, metric: str = "l2") -> Tensor:
    return x.new_empty(x.shape[:-1], dtype=torch.int32)


@torch.library.custom_op("cake::lloyd", mutates_args=())
def lloyd(
    x: Tensor, centroids: Tensor, iterations: int, sample_weight: Tensor | None = None, metric: str = "l2"
) -> tuple[Tensor, Tensor, Tensor]:
    """The labels, centroids and inertia after this many iterations. It never waits for the GPU."""
    api.check_centroids("centroids", x, centroids)
    return kmeans(
        x, centroids.shape[-2], init=centroids, max_iter=iterations, tol=0, sample_weight=sample_weight, metric=metric
    )[:3]


@lloyd.register_fake
def _(
    x: Tensor, centroids: Tensor, iterations: int, sample_weight: Tensor | None = None, metric: str = "l2"
) -> tuple[Tensor, Tensor, Tensor]:
    labels, inertia = x.new_empty(x.shape[:-1], dtype=torch.int32), x.new_empty(x.shape[:-2], dtype=torch.float64)
    return labels, x.new_empty(centroids.shape), inertia
