"""The linear-layer schedules of the library."""

from cake.kernels.small_batch.direct import direct
from cake.kernels.small_batch.split import split

SCHEDULES = [direct, split]
