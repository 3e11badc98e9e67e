"""The kNN program of the library. It launches `sample_centre`, `shortlist` and `rerank`."""

from cake.kernels.neighbors.search import search

SCHEDULES = [search]
