"""Rows as the tensor cores get them: centred, scaled by a power of two, and rounded to f16.

Rounding moves a row by a distance that is measured here, and so changes a distance between rows by at most that much.
Neither the origin nor the scale affects a label: a poor choice only leaves more points in doubt.
"""

import math
from collections.abc import Sequence

import cake
from cake import Index, InOut, Out, Scalar, Strided, Tensor, Tile, f16, f32, i32
from cake.helpers.portable import EVERY_TARGET, follow_previous_launch
from cake.kernels.kmeans.doubts import skipped_together, when_given_up
from cake.kernels.kmeans.exact import Centre, Point, require_whole_vectors
from cake.kernels.kmeans.subsets import Listed, searched, up_to_last_listed, when_listed

B, N, K, D, P, PADDED = cake.dims("B N K D P Q")
SAMPLES = 27
LONGEST = 2.0**15
"""A scaled row that is longer, or not finite, becomes zeros. Whatever it may concern is searched exactly."""
GROUP = 256
"""Biases are padded to a multiple of this many centroids."""


def median(values: Sequence[Scalar]) -> Scalar:
    """Of medians of three. An outlier does not move it, and it lies on the data's own grid."""
    if len(values) == 1:
        return values[0]
    a, b, c = (median(values[third::3]) for third in range(3))
    return cake.maximum(cake.minimum(a, b), cake.minimum(cake.maximum(a, b), c))


@cake.schedule(target=EVERY_TARGET, name="kmeans-frame", dependent=True)
def choose_frame(
    x: Strided[Tensor[Point, B, N, D]],
    origin: Out[f32, B, D],
    scale: Out[f32, B],
    limits: Out[i32, B, 2],
    doubtful: Tensor[i32, 2] | None,
    *,
    metric: str = "l2",
) -> None:
    """From a few rows, an origin among them and a scale that brings them to about 8. It also clears `limits`."""
    (batches, n, d), layout = x.shape, cake.private(SAMPLES)
    team, by_warp = cake.role("frame", warps=8), cake.shared(f32, (8, 32))
    batch = cake.grid(batches)
    follow_previous_launch()
    skipped_together(doubtful, origin, scale, limits)
    with team, when_given_up(doubtful, just_now=True):
        # Multiples of the golden ratio are spread evenly, and miss any period in the rows.
        rows = [(n.to(f32) * (nth * 0.618034 % 1)).to(i32) for nth in range(SAMPLES)]
        spread = cake.zeros(f32, layout)
        for col in cake.range(cake.thread(), d, team.threads):
            samples = cake.from_regs(f32, layout, [x[batch, row, col].to(f32) for row in rows])
            middle = median([*samples.regs])
            wanted = (abs(middle) < math.inf) & (metric == "l2")
            if x.dtype.bits == 16:  # Left where they are, such values are exact in f16.
                wanted = wanted & (samples.min(axis=1).regs[0] * samples.max(axis=1).regs[0] > 0)
            origin[batch, col] = centre = cake.where(wanted, middle, 0)
            spread.set(cake.maximum(spread, abs(samples - centre)))
        spread = cake.warp_reduce("max", spread)
        with cake.leader("warp"):
            by_warp.store(spread, at=(cake.warp(), 0))
        team.sync()
        # Each lane takes a sample. The two widest may be outliers.
        mine = by_warp.load(cake.private(1, 8), at=(0, cake.lane() % SAMPLES)).max(axis=0).regs[0]
        typical = cake.warp_reduce("max", mine)
        for _ in range(2):
            narrower = cake.warp_reduce("max", cake.where(mine < typical, mine, 0))
            typical = cake.where(narrower > 0, narrower, typical)
        exponent = cake.where(typical > 0, typical.bitcast(i32) >> 23, 130)
        factor = (cake.minimum(257 - exponent, 250) << 23).bitcast(f32)
        with cake.leader():
            scale[batch] = 128.0 if metric == "cosine" else factor
            limits.store(cake.zeros(i32, cake.private(2)), at=(batch, 0))


def round_row(
    rows: Tensor, origin: Tensor, scale: Tensor, out: Tensor, at: tuple[Index, Index, Index], lanes: int, metric: str
) -> tuple[Scalar, Scalar]:
    """`lanes` lanes write one row, `at` a batch, a row and its place in `out`.

    Gives its squared length after rounding, or infinity, and the distance that it moved.
    """
    (batch, row, place), layout = at, cake.private(8)
    columns, own = cake.range(0, out.shape[2], 8 * lanes, unroll=2), cake.lane() % lanes * 8

    def summed(parts: Tile) -> Scalar:
        whole = parts.sum(axis=1).regs[0]
        for bit in (1, 2, 4, 8, 16)[: lanes.bit_length() - 1]:
            whole = whole + cake.shuffle(whole, xor=bit)
        return whole

    factor = scale[batch]
    squares, errors = cake.zeros(f32, layout), cake.zeros(f32, layout)
    if metric == "cosine":
        for col in columns:
            values = rows.load(layout, at=(batch, row, col + own)).to(f32)
            squares += values * values
            errors += abs(values)
        square, is_zero = summed(squares), summed(errors) == 0
        factor = cake.where((square > 1e-30) & (square < math.inf), factor * cake.rsqrt(square), math.nan)
        factor = cake.where(is_zero, 0, factor)
        squares.set(0)
        errors.set(0)
    for col in columns:
        values = rows.load(layout, at=(batch, row, col + own)).to(f32) - origin.load(layout, at=(batch, col + own))
        rounded = (values * factor).to(f16)
        out.store(rounded, at=(batch, place, col + own))
        kept = rounded.to(f32)
        lost = values * factor - kept
        squares += kept * kept
        errors += lost * lost
    square, error = summed(squares), summed(errors)
    if metric == "cosine":  # A zero row is as far from every other as a perpendicular one.
        square = cake.where(is_zero, scale[batch] * scale[batch], square)
    fits = square < LONGEST**2
    with cake.when(~fits, rare=True):
        for col in columns:
            out.store(cake.zeros(f16, layout), at=(batch, place, col + own))
    # The subtraction, or the division by the length, was itself rounded.
    slack = (out.shape[2] // (8 * lanes) + 16).to(f32) * 2.0**-24 if metric == "cosine" else 2.0**-23
    return cake.where(fits, square, math.inf), cake.sqrt(error) + slack * cake.sqrt(square)


@cake.schedule(target=EVERY_TARGET, name="kmeans-round-points", dependent=True, blocks_per_sm=4)
def round_points(
    x: Strided[Tensor[Point, B, N, D]],
    origin: Tensor[f32, B, D],
    scale: Tensor[f32, B],
    rounded: Out[f16, B, N, P],
    norms: Out[f32, B, 2, N],
    doubtful: Tensor[i32, 2] | None,
    *,
    metric: str = "l2",
    aligned: bool = True,
    listed: Listed | None = None,
) -> None:
    """`norms` gets each row's squared length, and the distance that rounding moved it. Listed rows come first."""
    (batches, n, _), team = x.shape, cake.role("round", warps=8)
    cake.require(rounded.shape[2] % 8 == 0, "rounded rows are padded to a multiple of 8")
    if aligned:
        require_whole_vectors(x)
    for tensor in (rounded, norms) if listed else ():
        cake.assume_written(tensor, "what lies past the listed rows decides nothing")
    skipped_together(doubtful, origin, scale, rounded, norms)
    per_batch = cake.cdiv(n, 32)
    tiles = cake.persistent(batches * per_batch)
    follow_previous_launch()
    with team, when_given_up(doubtful, just_now=True):
        for tile in up_to_last_listed(tiles, listed, 32):
            batch, place = tile // per_batch, tile % per_batch * 32 + cake.thread() // 8
            with when_listed(listed, batch, tile % per_batch * 32):
                row = listed.point(batch, place) if listed else place
                square, moved = round_row(x, origin, scale, rounded, (batch, row, place), 8, metric)
                with cake.when(cake.lane() % 8 == 0):
                    norms[batch, 0, place], norms[batch, 1, place] = square, moved


def underflow(d: Index) -> Scalar:
    """The farthest that rounding moves a row whose elements are all subnormal in f16."""
    return cake.sqrt(cake.var(d).to(f32)) * 2.0**-25


@cake.schedule(target=EVERY_TARGET, name="kmeans-round-centroids", dependent=True, blocks_per_sm=4)
def round_centroids(
    centroids: Strided[Tensor[Centre, B, K, D]],
    origin: Tensor[f32, B, D],
    scale: Tensor[f32, B],
    rounded: Out[f16, B, K, P],
    bias: Out[f32, B, PADDED],
    limits: InOut[i32, B, 2],
    doubtful: Tensor[i32, 2] | None,
    *,
    metric: str = "l2",
    aligned: bool = True,
    count: Tensor | None = None,
) -> None:
    """`bias` is minus half of each squared length, or minus infinity for what must never win.

    `limits` rises to the bits of the greatest length, and of the greatest share of its length that a centroid moved.
    """
    (batches, k, _), team = centroids.shape, cake.role("round", warps=8)
    cake.require((rounded.shape[2] % 8 == 0) & (bias.shape[1] % GROUP == 0), "rows and biases must be padded")
    if aligned:
        require_whole_vectors(centroids)
    per_batch = bias.shape[1] // 8
    tiles = cake.persistent(batches * per_batch)
    follow_previous_launch()
    with team, when_given_up(doubtful):
        k = searched(count, k)
        for tile in tiles:
            batch, row = tile // per_batch, tile % per_batch * 8 + cake.warp()
            square, moved = round_row(centroids, origin, scale, rounded, (batch, row, row), 32, metric)
            usable, length = (row < k) & (square < math.inf), cake.sqrt(square)
            moved = cake.maximum(moved - underflow(rounded.shape[2]), 0)
            share = cake.where(usable & (square > 0), moved / length, 0)
            with cake.leader("warp"):
                bias[batch, row] = cake.where(usable, 0.0 if metric == "dot" else -0.5 * square, -math.inf)
                for nth, value in enumerate((length.bitcast(i32), share.bitcast(i32))):
                    # Few centroids raise a limit, and atomics on one address would queue.
                    rises = value > limits.load(at=(batch, nth), order="relaxed")
                    limits.atomic("max", value, at=(batch, nth), mask=rises & (row < k))
