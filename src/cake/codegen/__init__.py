"""Lowering to readable, header-free CUDA."""
