"""The k-means schedules of the library."""

from cake.kernels.clustering.assign import assign

SCHEDULES = [assign]
