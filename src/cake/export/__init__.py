"""A schedule, or a family with its dispatch table, as CUDA that builds with nvcc alone."""
