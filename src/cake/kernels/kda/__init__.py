"""Kimi Delta Attention: a gated delta rule whose state decays at its own rate in each key channel."""
