"""A product in any tiling: with leading axes, with either operand transposed, and with a bias."""

from functools import cache
from typing import Literal

import cake
from cake import Index, Out, Schedule, Strided, Tensor, bf16, f32, tf32
from cake.helpers import Product, mma_tiles, wgmma_tiles
from cake.helpers.operands import sides_of
from cake.helpers.portable import EVERY_TARGET, follow_previous_launch
from cake.helpers.tile_order import BAND_ELEMENTS, TileGrid
from cake.kernels.gemm.choice import FEW_COLUMNS, Tiles
from cake.kernels.gemm.hopper import EXAMPLE, Half, N
from cake.kernels.gemm.model import narrow_band
from cake.kernels.gemm.sums import P, add_parts

Operands = Literal["half", "tf32", "split"]
"""16-bit, or float32 as tf32, or float32 as three bf16 parts along a first axis."""
SQUARE = Tiles(128, 128)


def _order(product: Product, tiles: Tiles) -> TileGrid:
    """Bands run along the result's M, which is the product's `n` if the tiles are transposed."""
    (left, right), shared = sides_of([product]), (tiles.rows * tiles.multicast, tiles.cols)
    (along_m, along_n), m = (shared[::-1], right["n"]) if tiles.transposed else (shared, left["m"])
    band: Index = BAND_ELEMENTS // along_m
    if tiles.narrow_bands:
        count = cake.maximum(cake.cdiv(m, along_m), 1)
        band = cake.maximum(cake.cdiv(count, cake.cdiv(count, narrow_band(along_m, along_n))), 1)
    return TileGrid(left, right, shared, band, tiles.k_parts, raster="n" if tiles.transposed else "m")


def _store_tiles(product: Product, axes: str, bias: Tensor | None, out: Tensor, tiles: Tiles, aligned: bool) -> None:
    """`axes` are those of `out`, whose last is that of the bias."""
    if aligned:
        cake.require(out.shape[-1] % 8 == 0, "N must be a multiple of 8, unless `aligned=False`")
    (rows, cols), transposed = tiles[:2], tiles.transposed
    if tiles.portable:
        follow_previous_launch()
        pieces = mma_tiles(product, tile=(rows, cols), depth=tiles.depth, k_parts=tiles.k_parts)
    else:
        cake.grid_wait()
        is_staged = out.dtype.size == 2 and not (transposed and cols <= FEW_COLUMNS)
        pieces = wgmma_tiles(
            product,
            tile=(rows, cols),
            warpgroups=tiles.warpgroups,
            turns="deferred" if tiles.deferred else "cooperative",
            multicast=tiles.multicast,
            k_parts=tiles.k_parts,
            stream_k=tiles.stream_k,
            depth=tiles.depth,
            order=_order(product, tiles),
            width=64 if transposed and is_staged else None,
            prefetch=[] if bias is None else [(bias, axes[-1])],
            staged=[out] * (is_staged and aligned),
            unaligned=[out] * (is_staged and not aligned),
            launch_dependents=True,
            store_stages=tiles.store_stages,
        )
    for piece in pieces:
        total = piece.sums[0]
        piece.store(out, axes, total if bias is None else total + piece.load(bias, axes[-1]).to(f32))


def _for_odd_rows(tiles: Tiles) -> Tiles:
    """Such rows leave by ordinary stores. Deferred, or in many narrow pieces, those are not proved to cover a tile."""
    is_wide = tiles.cols > 128 and not tiles.transposed
    return tiles._replace(deferred=False, cols=tiles.cols // 64 * 64 if is_wide else tiles.cols)


@cache
def tiled(
    a_axes: str,
    b_axes: str,
    out_axes: str = "mn",
    tiles: Tiles = SQUARE,
    aligned: bool = True,
    operands: Operands = "half",
) -> Schedule:
    """The program for axes such as `"bkm"`, `"nk"` and `"bmn"`. Those that the result lacks are summed over.

    `aligned` promises that N is a multiple of 8.
    """
    tiles = tiles if aligned else _for_odd_rows(tiles)
    batch, result = out_axes[:-2], out_axes.upper()
    summed = "".join(letter for letter in a_axes[:-2] if letter not in batch)
    given, written = {"half": ((Half,), Half), "tf32": ((tf32,), f32), "split": ((bf16, 3), f32)}[operands]
    declared = {
        "a": Strided[Tensor[*given, *a_axes.upper()]],
        "b": Strided[Tensor[*given, *b_axes.upper()]],
        "bias": Tensor[written, N] | None,
        "out": Out[written, *result],
        "parts": Out[f32, P, *result],
    }

    def oriented(a: Tensor, b: Tensor) -> tuple[Product, str]:
        left, right = ([each[part, ...] for part in range(3)] if operands == "split" else each for each in (a, b))
        if not tiles.transposed:
            return Product(f"{a_axes},{b_axes}", left, right, summed), out_axes
        return Product(f"{b_axes.replace('n', 'm')},{a_axes.replace('m', 'n')}", right, left, summed), f"{batch}nm"

    @cake.schedule(target=EVERY_TARGET, signature=declared, dependent=True)
    def product(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
        _store_tiles(*oriented(a, b), bias, out, tiles, aligned)

    @cake.schedule(target=EVERY_TARGET, signature=declared, dependent=True)
    def product_parts(a: Tensor, b: Tensor, parts: Tensor) -> None:
        both, axes = oriented(a, b)
        _store_tiles(both, f"K{axes}", None, parts, tiles, aligned)

    example = {**EXAMPLE, **dict.fromkeys((batch + summed).upper(), 2)}

    @cake.program(target=EVERY_TARGET, name="matmul-tiles", signature=declared, example=example)
    def program(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
        if tiles.k_parts == 1:
            product(a, b, bias, out)
        else:
            parts, n = cake.scratch(f32, (tiles.k_parts, *out.shape)), out.shape[-1]
            product_parts(a, b, parts)
            add_parts(parts.reshape((tiles.k_parts, -1, n)), bias, out.reshape((-1, n)), aligned=aligned)

    return program
