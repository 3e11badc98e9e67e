"""The attention schedules of the library."""

from cake.kernels.softmax_attention import hopper, warp_mma

causal_attention = hopper.attention.with_parameters(causal=True)
causal_attention.name = "attention-causal"

SCHEDULES = [hopper.attention, causal_attention, warp_mma.attention]
