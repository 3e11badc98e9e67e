"""The matrix-product schedules of the library."""

from cake.kernels.gemm import hopper, warp_mma

SCHEDULES = [hopper.matmul, hopper.matmul_nt, warp_mma.matmul, warp_mma.matmul_nt]
