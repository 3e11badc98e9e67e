"""Float32 products on the tensor cores: in tf32 where torch's settings allow it, and otherwise in three bf16 parts."""

import sys

import cake
from cake import Out, Strided, Tensor, Tile, bf16, f32, tf32
from cake.helpers import math
from cake.helpers.portable import EVERY_TARGET
from cake.kernels.gemm.axes import Labelled
from cake.kernels.gemm.choice import Sizes, Tiles, parts_of_k
from cake.kernels.gemm.tiles import tiled
from cake.runtime import arrays
from cake.runtime.arrays import Array

B, M, N, K = cake.dims("B M N K")
_LARGEST_BF16 = 3.3895313892515355e38
_FEW_ROWS = 16
_SIDE = 64


def allows_tf32(array: Array) -> bool:
    """For a torch tensor, what `torch.set_float32_matmul_precision` or its newer spelling has asked for."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and getattr(array, "dtype", None) is torch.float32
        and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )


def multiply(
    a: Labelled, b: Labelled, bias: Array | None, out: Labelled, sizes: Sizes, on_hopper: bool, tf32: bool
) -> None:
    if (a.axes, b.axes) == ("mk", "nk") and sizes.m <= _FEW_ROWS and sizes.k % 4 == 0:
        return few_rows(a.array, b.array, bias, out.array, rows=1 << (sizes.m - 1).bit_length())
    sm_count, in_tf32 = arrays.sm_count(out.array), tf32 and on_hopper
    options = [(128, 256)] * in_tf32 + [(128, 128)] * on_hopper + [(64, 64)]
    counts = {tile: sizes.batch * -(-sizes.m // tile[0]) * -(-sizes.n // tile[1]) for tile in options}
    tile = next((tile for tile in options if 2 * counts[tile] > sm_count and sizes.m > 64), options[-1])
    depth = 64 if on_hopper and not in_tf32 else 32
    tiles = Tiles(
        *tile, k_parts=parts_of_k(counts[tile], sizes.k // depth, sm_count), depth=depth, portable=not on_hopper
    )
    if in_tf32:
        a, b = _for_tf32(a), _for_tf32(b)
    else:
        a, b = _in_parts(a), _in_parts(b)
    program = tiled(a.axes, b.axes, out.axes, tiles, sizes.n % 8 == 0, "tf32" if in_tf32 else "split")
    return program(a.array, b.array, bias, out.array)


def _as_batch(array: Array) -> Array:
    return (
        array[None]
        if array.ndim == 2
        else array
        if array.ndim == 3
        else arrays.contiguous(array).reshape(-1, *array.shape[-2:])
    )


def _in_parts(operand: Labelled) -> Labelled:
    batch = _as_batch(operand.array)
    parts = arrays.empty_aligned(batch, (3, *batch.shape), bf16)
    split(batch, parts, run=1 if batch.shape[-1] % 4 else 4)
    return Labelled(parts.reshape(3, *operand.array.shape), operand.axes)


def _for_tf32(operand: Labelled) -> Labelled:
    """tf32 needs K along memory. TMA rounds an operand that is left in place."""
    array, axes = operand
    if axes[-1] == "k":
        return operand
    batch, (rows, cols) = _as_batch(array), array.shape[-2:]
    flipped = arrays.empty_aligned(batch, (len(batch), cols, rows))
    round_transposed(batch, flipped)
    return Labelled(flipped.reshape(*array.shape[:-2], cols, rows), axes[:-2] + axes[-1] + axes[-2])


def _parts(tile: Tile) -> list[Tile]:
    """Three bf16 tiles that add up to it. An infinity goes into the last, which only meets the other operand's first:
    anywhere else it would meet zeros, and make NaN."""
    infinite = math.isinf(tile)
    finite = cake.where(infinite, math.copysign(cake.full(f32, tile.layout, 1.0), tile), tile)
    high = math.clamp(finite, -_LARGEST_BF16, _LARGEST_BF16).to(bf16)
    middle = (rest := finite - high.to(f32)).to(bf16)
    return [high, middle, cake.where(infinite, tile, rest - middle.to(f32)).to(bf16)]


def _corner(x: Tensor) -> tuple[cake.Index, cake.Index, cake.Index]:
    """Declares a block for each square of each matrix."""
    down, across = cake.cdiv(x.shape[1], _SIDE), cake.cdiv(x.shape[2], _SIDE)
    block = cake.grid(x.shape[0] * down * across)
    return block // (down * across), block % (down * across) // across * _SIDE, block % (down * across) % across * _SIDE


@cake.schedule(target=EVERY_TARGET)
def split(x: Strided[Tensor[f32, B, M, N]], parts: Strided[Out[bf16, 3, B, M, N]], *, run: int = 4) -> None:
    for each in (x.shape[2], *x.strides[:2], *parts.strides[:3]):
        cake.require(each % run == 0, "rows hold whole runs")
    team, at = cake.role("team", warps=8), _corner(x)
    with team:
        for number, part in enumerate(_parts(x.load(cake.blocked(_SIDE, _SIDE, run=run), at=at))):
            parts.store(part, at=(number, *at))


@cake.schedule(target=EVERY_TARGET)
def round_transposed(x: Strided[Tensor[f32, B, M, N]], out: Strided[Out[tf32, B, N, M]]) -> None:
    team, square, (batch, row, col) = cake.role("team", warps=8), cake.shared(f32, (_SIDE, _SIDE), pad=1), _corner(x)
    with team:
        layout = cake.blocked(_SIDE, _SIDE)
        square.store(x.load(layout, at=(batch, row, col)))
        team.sync()
        out.store(square.T.load(layout).to(tf32), at=(batch, col, row))


@cake.schedule(target=EVERY_TARGET, example={"M": 8, "N": 4096, "K": 4096})
def few_rows(
    x: Strided[Tensor[f32, M, K]],
    weight: Strided[Tensor[f32, N, K]],
    bias: Tensor[f32, N] | None,
    out: Out[f32, M, N],
    *,
    rows: int = 8,
    outputs: int = 2,
    warps: int = 4,
) -> None:
    """Plain multiply-adds, which keep up with DRAM. A warp takes `outputs` columns, and its lanes share out K."""
    for each in (x.shape[1], x.strides[0], weight.strides[0]):
        cake.require(each % 4 == 0, "rows are multiples of 16 bytes")
    cake.require(x.shape[0] <= rows, "`x` has at most `rows` rows")
    layout = cake.blocked(outputs, 512, run=4, across=32, warps=1)
    block = cake.grid(cake.cdiv(weight.shape[0], warps * outputs))
    with cake.role("team", warps):
        first = (block * warps + cake.warp()) * outputs
        sums = [cake.zeros(f32, layout).fold("add", axis=1) for _ in range(rows)]
        for start in cake.range(0, x.shape[1], layout.shape[1]):
            weights = weight.load(layout, at=(first, start), streaming=True)
            for row, total in enumerate(sums):
                total += (weights * x.load(layout.per_col, at=(row, start))).fold("add", axis=1)
        for row, total in enumerate(sums):
            result = total.across_lanes("add")
            out.store(result if bias is None else result + bias.load(result.layout, at=first), at=(row, first))
