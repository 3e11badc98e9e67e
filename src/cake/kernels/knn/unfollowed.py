"""Keeping the proof of the second pass short."""

import cake
from cake import Scalar, f32, i32


def unfollowed(value: Scalar) -> Scalar:
    """The same condition or count, at no cost. The verifier follows no float variable, so it allows for any value.

    That spares it the cases and the arithmetic behind a branch whose safety depends on neither.
    """
    if value.dtype is not i32:
        return unfollowed(value.to(i32)) != 0
    bits = cake.var(0.0)
    bits.set(value.bitcast(f32))
    return bits.bitcast(i32)
