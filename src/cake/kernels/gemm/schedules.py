"""The matrix-product schedules of the library."""

from cake.kernels.gemm import hopper

SCHEDULES = [hopper.matmul, hopper.matmul_nt]
