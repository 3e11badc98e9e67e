"""Products with few rows or few columns, over `SkinnyGemm`. It takes any layout, so it is also the last resort."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from cake.frontends import graph as g
from cake.frontends.formulas import Formulas, converted
from cake.frontends.graph import Node
from cake.frontends.products.axes import extent
from cake.frontends.products.letters import Letters, Operands, tile_letters
from cake.frontends.products.region import Region, Unsuitable, free_axes, unrounded
from cake.frontends.products.tilings import DRAM_BYTES_PER_US, LAUNCH_US
from cake.frontends.products.writer import Variant, Writer, dict_text
from cake.frontends.source import Kernel, call_text
from cake.ir.dtypes import bf16, f16, f32
from cake.targets import Target

WIDEST_SKINNY_ROW = 64
_L2_BYTES_PER_US = 4.5e6
_FLOP_PER_US = 2e8
_BYTES_IN_FLIGHT = 4e6
"""What DRAM needs to run at its full rate."""


def _power_of_two(size: int, least: int, most: int) -> int:
    return max(least, min(most, 1 << (size - 1).bit_length()))


def _factors(value: Node) -> list[Node]:
    value = unrounded(value, bf16)
    if value.op == "div":
        one = Node("constant", (), (), value.dtype, 1.0)
        return [*_factors(value.inputs[0]), Node("div", (one, value.inputs[1]), (), value.dtype)]
    return [factor for x in value.inputs for factor in _factors(x)] if value.op == "mul" else [value]


def _has_reduction(*values: Node) -> bool:
    return any(value.op == "reduce" for value in g.ordered(values))


def _scale_rows_afterwards(region: Region) -> None:
    """`(x * f(sum(g(x)))) @ w` as `(x @ w) * f(...)`, so that a norm's sum is taken in the same pass as the product."""
    unscaled: dict[Node, tuple[Node, list[Node]]] = {}

    def times(a: Node, b: Node) -> Node:
        return Node("mul", (a, b), (), f32)

    for product in region.of_op("product"):
        left, right = product.inputs
        if not _has_reduction(left, right):
            continue
        if left not in unscaled:
            factors = _factors(left)
            scales, rest = ([x for x in factors if _has_reduction(x) == wanted] for wanted in (True, False))
            axes = free_axes(g.ordered(scales))
            sums = [value for value in axes if value.op == "reduce"]
            simple = all(value.detail[0] == "sum" and not _has_reduction(*value.inputs) for value in sums)
            # Without its scale, an operand could overflow f16.
            if product.dtype is f16 or _has_reduction(right) or not (rest and simple):
                raise Unsuitable
            if any(axes[scale] & set(product.detail) for scale in scales):
                raise Unsuitable
            unscaled[left] = reduce(times, rest), scales
        operand, scales = unscaled[left]
        plain = replace(product, inputs=(operand, right), name="")
        region.origin[plain] = region.origin[product]
        product.op, product.inputs, product.detail = "mul", (plain, reduce(times, scales)), None
    region.list_values()


def skinny_variants(region: Region, target: Target) -> Iterator[Variant]:
    _scale_rows_afterwards(region)
    letters, operands = tile_letters(region)
    sums = [value for value in region.of_op("reduce") if any(value.detail[1] == each.detail for each in operands)]
    if any(region.axes_of[value] & set(letters.runs["n"]) for value in sums):
        raise Unsuitable
    m, n = (region.size(letters.runs[letter]) for letter in "mn")
    row = region.size(letters.groups.get("n", letters.runs["n"])) if region.whole_row or "n" in letters.groups else 0
    if row > WIDEST_SKINNY_ROW or ("n" in letters.groups and row & (row - 1)):
        raise Unsuitable
    cols = _power_of_two(row or n, 8, WIDEST_SKINNY_ROW if row else 32 if n < m else 16)
    rows = 16 if n < m or cols == 8 else _power_of_two(m, 8, 16 if "m" in letters.groups else 32)
    yield _variant(region, letters, operands, sums, (rows, cols), target)
    # Each tile splits its float32 operands into parts. Where there are plenty of tiles, larger ones do less of that.
    large = 32, min(-(-n // 16) * 16, 64)
    is_plain = len(operands) == 1 and not (row or sums or letters.groups or region.partial)
    fills_the_gpu = _count(region, letters, large) >= 8 * target.sm_count
    if is_plain and fills_the_gpu and min(m, n) > 16 and all(product.dtype is f32 for product in operands):
        yield _variant(region, letters, operands, sums, large, target, by_one_warp=True)


def _count(region: Region, letters: Letters, tile: tuple[int, int]) -> int:
    extents = dict(zip("mn", tile, strict=True))
    return math.prod(-(-region.size(run) // extents.get(letter, 1)) for letter, run in letters.runs.items())


def _variant(
    region: Region,
    letters: Letters,
    operands: Operands,
    sums: list[Node],
    tile: tuple[int, int],
    target: Target,
    by_one_warp: bool = False,
) -> Variant:
    (rows, cols), tiles = tile, _count(region, letters, tile)
    k, precise = max(region.size(product.detail) for product in operands), any(x.dtype is f32 for x in operands)
    loads = {
        value: lines
        for pair in operands.values()
        for x, lines in zip(pair, (rows, cols), strict=True)
        for value in g.ordered([x])
        if value.op == "load" and len(region.axes_of[value]) > 1
    }
    step_bytes = sum(lines * load.dtype.size for load, lines in loads.items()) or 64
    along_k = {depth[-1] for depth in letters.depths}
    scattered = sum(lines * 8 for load, lines in loads.items() if load.detail.axes[-1] not in along_k)
    unaligned = any(region.size(depth) % 8 for depth in letters.depths)
    plain = all(x.op == "load" for pair in operands.values() for x in pair)
    depth = 128 if step_bytes <= 96 and plain and not precise else 64 if step_bytes * (1 + precise) <= 256 else 32
    depth = 32 if scattered or unaligned or by_one_warp else min(depth, _power_of_two(k, 32, 128))
    is_raw = all(result.value.op == "product" for result in region.results)
    k_parts = max(1, min(8 * target.sm_count // tiles, k // (64 * depth))) if is_raw else 1
    warps = _power_of_two(min(-(-k // depth), 8 if tiles * k_parts > target.sm_count else 16), 1, 16)
    warps = 1 if by_one_warp else warps
    while 4 * warps * rows * len(operands) * (cols + 8) > 48 * 1024:
        warps //= 2

    flop = 2 * tiles * rows * cols * k * len(operands) * (6 if precise else 1)
    traffic = tiles * k * (step_bytes + 4 * sum(loads.values()) * unaligned + scattered) / _L2_BYTES_PER_US
    starved = max(1.0, _BYTES_IN_FLIGHT / (tiles * k_parts * warps * depth * step_bytes))
    time_us = max(region.bytes_moved() / DRAM_BYTES_PER_US * starved, traffic, flop / _FLOP_PER_US)
    time_us += LAUNCH_US * (0.6 + (k_parts > 1))
    work = {value.op for pair in operands.values() for value in g.ordered(pair)} - {"load"}
    fused = ", with the work on its operands" * bool(work) + " and their row sums" * bool(sums)
    title = f"{rows} x {cols} tiles straight from global memory{fused}" + f", split-K ({k_parts} parts)" * (k_parts > 1)
    parameters = {
        "tile": (tile,),
        "warps": (1, 2) if by_one_warp else (warps, *[warps // 2] * (warps > 2)),
        "depth": (depth, *[other for other in (64, 128) if other != depth and depth > 32]),
    }
    return Variant(title, time_us, _write(region, letters, operands, sums, title, parameters, tile, k_parts))


def _write(
    region: Region,
    letters: Letters,
    operands: Operands,
    sums: list[Node],
    title: str,
    parameters: dict[str, tuple[object, ...]],
    tile: tuple[int, int],
    k_parts: int,
) -> Kernel:
    writer = Writer(region, letters, "gemm", "piece", "left", "right", "SkinnyGemm", *parameters)
    body, (first, *_) = writer.body, operands
    sides = [
        dict_text(
            {
                **letters.sizes({axis for pair in operands.values() for axis in region.axes_of[pair[side]]}, letter),
                "k": extent(first.detail),
            }
        )
        for side, letter in enumerate("mn")
    ]
    options = [f"{name}={name}" for name in parameters]
    body.line(call_text("gemm = SkinnyGemm", [*sides, *options, *[f"k_parts={k_parts}"] * (k_parts > 1)], indent=4))

    def operand(value: Node, product: Node, formulas: Formulas, piece: str, rows: str) -> str:
        if value.op == "load" and value.dtype in (product.dtype, bf16):
            own, shape = letters.spell(value.detail.axes, rows)
            if rows in own:
                return f'{piece}.load({writer.tensor(value.detail.node, shape)}, "{own}")'
        text = formulas(unrounded(value, product.dtype))
        text = text if region.axes_of[value] >= set(letters.runs[rows]) else f"{text}.broadcast_to({piece}.layout)"
        return converted(
            f'{piece}.masked({text}, "k", 0.0)', f32, product.dtype if product.dtype in (bf16, f16) else f32
        )

    with body.block("with gemm.team"):
        names = {product: body.let("acc", "gemm.accumulator()") for product in operands}
        names |= {value: body.let("row_sum", "gemm.row_sums()") for value in sums}
        for depth in dict.fromkeys(product.detail for product in operands):
            products = [product for product in operands if product.detail == depth]
            own_sums = [value for value in sums if value.detail[1] == depth]
            length = str(extent(depth)) * (extent(depth) != extent(first.detail))
            with body.block(f"for left, right in gemm.steps({length})"):
                texts: dict[tuple[Node, str], str] = {}
                for side, piece, rows in ((1, "right", "n"), (0, "left", "m")):
                    values = {operands[product][side]: product for product in products}
                    formulas = writer.formulas([*values, *own_sums * (1 - side)], piece, lambda _: None, rows)
                    for value, product in values.items():
                        texts[value, rows] = body.let("ab"[side], operand(value, product, formulas, piece, rows))
                for value in own_sums:
                    writer.accumulate(names[value], value, formulas)
                for product in products:
                    a, b = (texts[key] for key in zip(operands[product], "mn", strict=True))
                    body.line(f"gemm.multiply({names[product]}, {a}, {b}{', precise=True' * (product.dtype is f32)})")
        with body.block(f"for piece in gemm.pieces({', '.join(names.values())})"):
            names = {value: body.names.fresh("total") for value in names}
            body.line(f"{', '.join(names.values())} = piece.sums" + "[0]" * (len(names) == 1))
            if k_parts > 1:
                writer.store_parts_of_k("piece", names.get, k_parts)
            else:
                writer.store_results("piece", names.get, *tile)
    return writer.kernel("skinny_products", title, parameters, "SkinnyGemm")
