"""The mixture-of-experts schedules of the library."""

from cake.kernels.moe.hopper import fused_moe

SCHEDULES = [fused_moe]
