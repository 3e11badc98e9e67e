"""scikit-learn estimators that compute with the library's schedules. They need the `sklearn` extra."""

from cake.kernels.clustering.estimator import KMeans
from cake.kernels.neighbors.estimator import NearestNeighbors

__all__ = ["KMeans", "NearestNeighbors"]
