"""Importing this registers `torch.ops.cake.knn(queries, database, k, metric="l2")`."""

import torch

from cake.kernels.neighbors import api


@torch.library.custom_op("cake::knn", mutates_args=())
def knn(queries: torch.Tensor, database: torch.Tensor, k: int, metric: str = "l2") -> tuple[torch.Tensor, torch.Tensor]:
    """`cake.kernels.knn` as one opaque step for `torch.compile`."""
    return api.knn(queries, database, k, metric=metric)


@knn.register_fake
def _(queries: torch.Tensor, database: torch.Tensor, k: int, metric: str = "l2") -> tuple[torch.Tensor, torch.Tensor]:
    shape, dtype = (*queries.shape[:-1], k), torch.promote_types(queries.dtype, torch.float32)
    return queries.new_empty(shape, dtype=dtype), queries.new_empty(shape, dtype=torch.int32)
