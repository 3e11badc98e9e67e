"""Activations in e4m3, with a scale for each token and group of features."""

import cake
from cake import e4m3

BLOCK, LARGEST = 128, 448.0


def quantize(values: cake.Tile, peak: cake.Tile) -> tuple[cake.Tile, cake.Tile]:
    """Values in e4m3, and the scale that restores them.

    Dividing last keeps exact ties, which 16-bit inputs often hit.
    """
    peak = cake.maximum(peak, 1e-30)
    return (values * LARGEST / peak).to(e4m3), peak * (1 / LARGEST)
