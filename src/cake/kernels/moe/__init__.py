"""A mixture of experts with 8-bit weights and activations."""
