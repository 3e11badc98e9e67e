"""The CPU simulator: it runs the same IR as the GPU, on NumPy arrays."""
