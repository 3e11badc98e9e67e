"""The matrix-product schedules of the library."""

from cake.kernels.gemm import blackwell, hopper, warp_mma

SCHEDULES = [schedule for module in (hopper, warp_mma, blackwell) for schedule in (module.matmul, module.matmul_nt)]
