"""The k-means schedules of the library."""

from cake.kernels.clustering import blackwell, warp_mma
from cake.kernels.clustering.assign import assign
from cake.kernels.clustering.exact import all_distances, assign_exact, total, unit_weights
from cake.kernels.clustering.fused import assign_fused
from cake.kernels.clustering.seeding import pick_rows, seeding_round
from cake.kernels.clustering.update import update

SCHEDULES = [
    assign,
    assign_fused,
    assign_exact,
    warp_mma.assign,
    blackwell.assign,
    update,
    seeding_round,
    all_distances,
    total,
    unit_weights,
    pick_rows,
]
