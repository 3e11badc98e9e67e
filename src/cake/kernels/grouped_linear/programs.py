"""Grouped products as programs: one launch lists the groups' tiles of rows, and the next multiplies them."""

import cake
from cake import Out, Strided, Tensor, bf16, e4m3, f32, tune
from cake.helpers import Product, mma_tiles, wgmma_tiles
from cake.helpers.operands import Operand
from cake.helpers.portable import EVERY_TARGET, follow_previous_launch
from cake.kernels.fp8_linear.problem import Problem
from cake.kernels.fp8_linear.programs import launch
from cake.kernels.grouped_linear.listing import E, Half, M, N, Size, list_row_tiles

(K,) = cake.dims("K")
EXAMPLE = {"M": 16384, "N": 4096, "K": 7168, "E": 8}


def _multiply(
    x: Tensor, weight: Operand, sizes: Tensor, out: Tensor, masked: bool, tile: tuple[int, int], staged: bool
) -> None:
    # Neighbours read the same weights. Alone, they drift apart until both read them from DRAM.
    together = 2 if tile == (128, 256) else 1
    row_tiles = list_row_tiles(sizes, out, tile, masked, staged, together)

    @cake.schedule(target=EVERY_TARGET, dependent=True)
    def product() -> None:
        both = Product(f"mk,{weight.axes}", x, weight.tensor)
        if "wgmma" not in cake.target().features:
            follow_previous_launch()
            pieces = mma_tiles(both, tile=tile, order=row_tiles())
        else:
            cake.grid_wait()
            pieces = wgmma_tiles(
                both,
                tile=tile,
                warpgroups=min(tile[0] // 64, 2),
                turns="deferred" if tile[0] > 64 and staged else "cooperative",
                order=row_tiles(),
                staged=[out] * staged,
                unaligned=[out] * (not staged),
                launch_dependents=True,
                together=together,
            )
        for piece in pieces:
            piece.store(out, "mn", piece.sums[0])

    product()


@cake.program(target=EVERY_TARGET, name="grouped-linear", example=EXAMPLE)
def grouped(
    x: Strided[Tensor[Half, M, K]],
    weight: Strided[Tensor[Half, E, N, K]],
    sizes: Tensor[Size, E],
    out: Out[Half, M, N],
    *,
    masked: bool = False,
    rows: int = tune(128, 256, 64),
    cols: int = tune(128, 256, 64),
    staged: bool = True,
) -> None:
    """Each group's `sizes[e]` rows of `x` times `weight[e].T`. Other rows give zeros."""
    _multiply(x, Operand(weight, "enk"), sizes, out, masked, (rows, cols), staged)


@cake.program(target=EVERY_TARGET, name="grouped-linear-transposed", example=EXAMPLE, signature=grouped)
def grouped_transposed(
    x: Tensor,
    weight: Strided[Tensor[Half, E, K, N]],
    sizes: Tensor,
    out: Tensor,
    *,
    masked: bool = False,
    rows: int = 128,
    cols: int = 128,
    staged: bool = True,
) -> None:
    """The same times `weight[e]`, as in the gradient of `x`."""
    _multiply(x, Operand(weight, "ekn"), sizes, out, masked, (rows, cols), staged)


@cake.program(target=cake.targets_with("fp8"), name="grouped-linear-fp8", example=EXAMPLE)
def grouped_fp8(
    x: Strided[Tensor[e4m3, M, K]],
    weight: Strided[Tensor[e4m3, E, N, K]],
    sizes: Tensor[Size, E],
    x_scale: Tensor[f32, M, cake.cdiv(K, 128)],
    weight_scale: Tensor[f32, E, cake.cdiv(N, 128), cake.cdiv(K, 128)],
    out: Out[bf16, M, N],
    *,
    masked: bool = False,
    rows: int = tune(128, 256, 64),
    cols: int = tune(128, 64, 32),
    staged: bool = True,
) -> None:
    """`grouped-linear` with the scales of `fp8-linear`."""
    operands = Operand(x_scale, "mK"), Operand(weight, "enk"), Operand(weight_scale, "eNK")
    launch(Problem(x, *operands, out, list_row_tiles(sizes, out, (rows, cols), masked, staged)), rows, cols, staged)
