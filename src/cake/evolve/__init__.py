"""Evolving kernels for a workload, and the harness with them."""
