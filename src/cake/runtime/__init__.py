"""Compiling programs, launching them on the caller's arrays, and timing them."""
