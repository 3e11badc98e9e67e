"""Importing this registers the library's operators under `torch.ops.cake`, for `torch.compile` and CUDA graphs."""

from cake.kernels.clustering.torch_op import kmeans_assign, lloyd
from cake.kernels.neighbors.torch_op import knn

__all__ = ["kmeans_assign", "knn", "lloyd"]
