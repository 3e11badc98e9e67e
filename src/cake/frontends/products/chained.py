"""Back-to-back products whose middles stay in registers, over `ProductChain`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from cake.frontends import graph as g
from cake.frontends.formulas import Formulas, converted, widened
from cake.frontends.graph import Node, descendants
from cake.frontends.products.axes import Axes, extent
from cake.frontends.products.letters import Letters, Operands, one_run, runs_of, with_batches
from cake.frontends.products.region import WIDEST_ROW, Cut, Region, Result, Unsuitable, unrounded
from cake.frontends.products.scores import EVERY_DIAGONAL, Scores, scores_of
from cake.frontends.products.tilings import CYCLES_PER_US, DRAM_BYTES_PER_US, LAUNCH_US
from cake.frontends.products.writer import IDENTITIES, TMA_ELEMENTS, TMA_RANK, Variant, Writer, dict_text
from cake.frontends.sizes import factor_of
from cake.frontends.source import Kernel, call_text
from cake.helpers.chain import ROWS, padded_width
from cake.ir.dtypes import bf16, f16, f32
from cake.targets import Target

_COLUMN_LETTERS = "kpqrstuvw"
_USABLE_REGISTERS = {2: 216, 3: 144}
_REGISTERS_FOR_OVERLAP = 24


@dataclass(frozen=True)
class _Layout:
    chunk: int | None
    warpgroups: int
    row_stages: int
    streamed: dict[Node, int]
    """The stages of each product's matrix, unless it stays in smem."""
    spare_registers: int

    @property
    def title(self) -> str:
        kept = "streamed" if self.streamed else "resident"
        chunks = f", {self.chunk} middle columns at a time" * bool(self.chunk)
        return f"products chained in registers by {self.warpgroups} warpgroups, {kept} matrices{chunks}"


def chained_variants(region: Region, target: Target) -> Iterator[Variant]:
    letters, operands = _letters(region)
    looped = letters.size("n")
    must_loop = not isinstance(looped, int) or looped > WIDEST_ROW
    problems: list[Cut] = []
    variants = []
    for chunk, warpgroups in itertools.product((None, 128, 64), (2, 3)):
        useful = must_loop or not chunk or chunk < region.size(letters.runs["n"])
        if (
            useful
            and (chunk or not must_loop)
            and (layout := _fitted(region, letters, operands, chunk, warpgroups, target))
        ):
            try:
                kernel = _ChainWriter(region, letters, operands, layout).write()
            except Cut as cut:
                problems.append(cut)
            else:
                variants.append(Variant(layout.title, _time_us(region, letters, operands, layout, target), kernel))
    if not variants:
        raise problems[0] if problems else Cut(region.products[-1])
    yield from variants


def _letters(region: Region) -> tuple[Letters, Operands]:
    runs, products = runs_of(region), region.of_op("product")
    follows = descendants(region.values, lambda value: value.op == "product")
    chained = [product for product in products if not follows.isdisjoint(product.inputs)]
    # Rounding the middle of a float32 chain to 16 bits only goes unseen in results of 16 bits.
    if not chained or (any(product.dtype is f32 for product in products) and not region.graph.is_coarse):
        raise Unsuitable
    middle, matrix = sorted(chained[0].inputs, key=lambda x: x not in follows)
    summed = {axis for product in products for axis in product.detail}
    own = [run for run in runs if run[0] in region.axes_of[middle] - region.axes_of[matrix] - summed]
    shared = [run for run in own if all(sum(run[0] in region.axes_of[x] for x in p.inputs) == 1 for p in products)]
    if not shared:
        raise Cut(region.origin[chained[0]])
    m, operands, columns = max(shared, key=region.size), {}, dict[Axes, None]()
    for product in products:
        left, right = sorted(product.inputs, key=lambda x: m[0] not in region.axes_of[x])
        depth, new = one_run(runs, product.detail), one_run(runs, region.axes_of[right] - region.axes_of[left])
        if right.op != "load" or not (depth and new and region.axes_of[left] & region.axes_of[right] >= set(depth)):
            raise Cut(region.origin[product])
        if right.dtype not in (bf16, f16):
            raise Unsuitable
        operands[product], columns[depth], columns[new] = (left, right), None, None
    for value in region.values:
        across = sum(run[0] in region.axes_of[value] for run in columns)
        is_matrix = any(value is right for _, right in operands.values())
        if (across > 1 and not is_matrix) or (value.op == "reduce" and not one_run(columns, value.detail[1])):
            raise Cut(region.origin[value])

    def is_long(run: Axes) -> bool:
        return not isinstance(extent(run), int) or region.size(run) > WIDEST_ROW

    middles = [run for run in columns if any(set(run) == set(product.detail) for product in chained)]
    n = max(middles, key=lambda run: (is_long(run), region.size(run)))
    others = [run for run in columns if run != n]
    too_long = [
        product
        for product in products
        for run in others
        if is_long(run) and run[0] in region.axes_of[operands[product][1]]
    ]
    if too_long or len(others) > len(_COLUMN_LETTERS):
        raise Cut(region.origin[(too_long or products)[-1]])
    return Letters(with_batches({"m": m, "n": n, **dict(zip(_COLUMN_LETTERS, others, strict=False))}, runs)), operands


def _columns(letters: Letters) -> str:
    return "".join(letter for letter in letters.runs if letter in f"n{_COLUMN_LETTERS}")


def _width(region: Region, letters: Letters, value: Node, chunk: int | None) -> list[int]:
    """The padded extents of a value's column axes."""
    return [
        chunk if chunk and letter == "n" else padded_width(region.size(letters.runs[letter]))
        for letter in _columns(letters)
        if letters.runs[letter][0] in region.axes_of[value]
    ]


def _row_loads(region: Region, letters: Letters, chunk: int | None) -> dict[tuple[object, ...], list[Node]]:
    """The loads that TMA makes, for whole rows of 16 bits. Those of the same elements are listed together."""
    found: dict[tuple[object, ...], list[Node]] = {}
    columns = _columns(letters)
    for load in region.of_op("load"):
        own, shape = letters.spell(load.detail.axes)
        whole_rows = "m" in own and own[-1] in columns and not (chunk and "n" in own) and len(own) <= TMA_RANK
        if whole_rows and load.dtype in (bf16, f16) and factor_of(shape[-1]) % TMA_ELEMENTS == 0:
            found.setdefault((load.detail.node, own[:-1], shape), []).append(load)
    return found


def _fitted(
    region: Region, letters: Letters, operands: Operands, chunk: int | None, warpgroups: int, target: Target
) -> _Layout | None:
    """Matrices stay in smem if all else still fits."""

    def width(value: Node) -> int:
        return math.prod(_width(region, letters, value, chunk))

    n, row_loads = letters.runs["n"], [same[0] for same in _row_loads(region, letters, chunk).values()]
    side_by_side = max(sum(width(p) for p in operands if operands[p][0] is left) for left, _ in operands.values())
    carried = sum(width(product) for product in operands if chunk and product.detail == n)
    looped = sum(width(product) for product in operands if chunk and n[0] in region.axes_of[product])
    held = (carried + looped or side_by_side) // 2 + sum(map(width, row_loads)) // 4 + (chunk or 0) // 4
    if (spare := _USABLE_REGISTERS[warpgroups] - held) < 0:
        return None
    if not chunk and warpgroups == 3 and side_by_side > 128:
        return None
    batches = {run[0] for letter, run in letters.runs.items() if letter not in f"m{_columns(letters)}"}
    free = target.shared_bytes - 1024 - 16384 * warpgroups
    row_bytes = 2 * ROWS * warpgroups * sum(map(width, row_loads))
    chunks = -(-region.size(n) // (chunk or WIDEST_ROW))
    for streams_n, stages, row_stages in itertools.product((False, True), (3, 2, 1), (2, 1)):
        streamed, total = {}, row_stages * row_bytes
        for product, (_, matrix) in operands.items():
            chunked = bool(chunk) and n[0] in region.axes_of[matrix]
            if batches & region.axes_of[matrix] or (chunked and (streams_n or not isinstance(extent(n), int))):
                streamed[product] = max(stages, 2) if chunked else min(stages, 2)
            total += 2 * width(matrix) * streamed.get(product, chunks if chunked else 1)
        if total <= free:
            return _Layout(chunk, warpgroups, row_stages, streamed, spare)
    return None


def _time_us(region: Region, letters: Letters, operands: Operands, layout: _Layout, target: Target) -> float:
    n, rows = letters.runs["n"], ROWS * layout.warpgroups
    batch = math.prod(region.size(run) for letter, run in letters.runs.items() if letter not in f"m{_columns(letters)}")
    waves = -(-batch * -(-region.size(letters.runs["m"]) // rows) // target.sm_count)
    cycles = 0.0
    for product, (_, matrix) in operands.items():
        trips = -(-region.size(n) // layout.chunk) if layout.chunk and n[0] in region.axes_of[matrix] else 1
        elements = math.prod(_width(region, letters, matrix, layout.chunk))
        cycles += trips * (max(rows * elements / 2048, elements / 20 * (product in layout.streamed)) + 300)
    compute = waves * (cycles * (1 + 0.3 / layout.warpgroups) + 400) / CYCLES_PER_US
    memory = region.bytes_moved() / DRAM_BYTES_PER_US
    return max(compute, memory) + 0.1 * min(compute, memory) + LAUNCH_US


def _softmaxes(region: Region, letters: Letters, operands: Operands) -> dict[Node, Scores]:
    """For each product that a softmax along n weighs. Masked chunks are only skipped if nothing else needs them."""
    m, n = letters.runs["m"], letters.runs["n"]
    weights = {p: unrounded(left, matrix.dtype) for p, (left, matrix) in operands.items() if p.detail == n}
    found = {product: scores for product, x in weights.items() if (scores := scores_of(x, n, m))}
    rest = g.ordered((result.value for result in region.results), found)
    if len(found) == 1 and not any(n[0] in region.axes_of[x] for x in rest):
        return found
    return {product: scores for product, x in weights.items() if (scores := scores_of(x, n, None))}


class _ChainWriter(Writer):
    def __init__(self, region: Region, letters: Letters, operands: Operands, layout: _Layout) -> None:
        super().__init__(
            region, letters, "chain", "tile", "chunk", "ProductChain", "warpgroups", "take_turns", "width", "overlap"
        )
        self.columns, self._operands, self._layout = _columns(letters), operands, layout
        self._known: dict[Node, str] = {}
        self._narrow: dict[Node, str] = {}
        """Values that are at hand in 16 bits."""
        self._matrices: dict[Node, str] = {}
        self._softmax = _softmaxes(region, letters, operands) if layout.chunk else {}

    def write(self) -> Kernel:
        region, letters, body, layout = self.region, self.letters, self.body, self._layout
        parameters = {"warpgroups": (layout.warpgroups,), "take_turns": (False, True)}
        parameters |= {"overlap": (True, False)} if self._can_overlap() else {}
        options = [f"chunk={layout.chunk}"] * bool(layout.chunk) + [f"{name}={name}" for name in parameters]
        options += [f"staged=[{', '.join(staged)}]"] if (staged := self.staged(self.columns)) else []
        options += [f"diagonals={x.diagonals}" for x in self._softmax.values() if x.diagonals != EVERY_DIAGONAL]
        sizes = dict_text({letter: letters.size(letter) for letter in letters.runs})
        body.line(call_text("chain = ProductChain", [sizes, f'"{self.columns}"', *options], indent=4))
        rows = {}
        for same in _row_loads(region, letters, layout.chunk).values():
            own, shape = letters.spell(same[0].detail.axes)
            name = self.tensor(same[0].detail.node, shape)
            rows[body.let(f"{name}_rows", f'chain.rows({name}, "{own}", stages={layout.row_stages})')] = same
        for product, (_, matrix) in self._operands.items():
            over, new = self.letter_of(product.detail), self._column_of(product)
            (name,), own = self.for_copies(matrix, new, over)
            stages = f", stages={layout.streamed[product]}" if product in layout.streamed else ""
            text = f'chain.matrix({name}, "{own}", over="{over}"{stages})'
            self._matrices[product] = body.let(f"{name.partition('[')[0]}_tiles", text)
        with body.block("for tile in chain.tiles()"):
            for declared, same in rows.items():
                name = body.let(declared.removesuffix("_rows") + "_tile", f"chain.take({declared})")
                self._narrow |= dict.fromkeys(same, name)
                self._known |= dict.fromkeys(same, widened(name, same[0].dtype))
            results = self._loop() if layout.chunk else region.results
            formulas = self.formulas([result.value for result in results], "tile", self._known.get)
            for result in results:
                self.store(result, "tile", formulas)
        return self.kernel("chained_products", layout.title, parameters, "ProductChain")

    def _can_overlap(self) -> bool:
        """Whether the loop is one softmax of a product, whose values stream from their first chunk on."""
        if len(self._softmax) != 1 or self._layout.spare_registers < _REGISTERS_FOR_OVERLAP:
            return False
        ((product, scores),), n = self._softmax.items(), self.letters.runs["n"][0]
        multiplies = any(x.op == "product" and n in self.region.axes_of[x] for x in g.ordered([scores.value]))
        return multiplies and product in self._layout.streamed and scores.diagonals[0] is None

    def _column_of(self, value: Node) -> str:
        return next(letter for letter in self.columns if self.letters.runs[letter][0] in self.region.axes_of[value])

    def _left(self, product: Node) -> Node:
        left, matrix = self._operands[product]
        return unrounded(left, matrix.dtype)

    def _operand(self, product: Node, piece: str, formulas: Formulas) -> str:
        left, matrix = self._left(product), self._operands[product][1]
        if left not in self._narrow:
            letter, text = self.letter_of(product.detail), formulas(left)
            size = self.letters.size(letter)
            unit = self._layout.chunk if letter == "n" and self._layout.chunk else 16
            text = f'{piece}.masked({text}, "{letter}", 0.0)' if factor_of(size) % unit else text
            self._narrow[left] = self.body.let(left.name or "operand", converted(text, f32, matrix.dtype))
        return self._narrow[left]

    def product(self, value: Node, piece: str, formulas: Formulas) -> str:
        text = f"chain.product({self._operand(value, piece, formulas)}, {self._matrices[value]})"
        return self.body.let(value.name or "acc", text)

    def _loop(self) -> list[Result]:
        """Writes the loop along n, and what comes before it. Gives the results that are left for after it."""
        region, body, n = self.region, self.body, self.letters.runs["n"]
        softmax = {product: scores.value for product, scores in self._softmax.items()}
        stored = [result for result in region.results if n[0] in result.axes]
        needed = g.ordered([*softmax.values(), *(result.value for result in region.results)], softmax)
        carried = [
            x for x in needed if (x.op == "product" and x.detail == n) or (x.op == "reduce" and x.detail[1] == n)
        ]
        roots = [softmax.get(x) or (self._left(x) if x.op == "product" else x) for x in carried]
        roots += [result.value for result in stored]
        late = descendants(region.values, carried.__contains__)
        for value in carried:
            inputs = [softmax[value]] if value in softmax else value.inputs
            if not late.isdisjoint(inputs) or (value.op == "reduce" and value.detail[0] not in IDENTITIES):
                raise Cut(region.origin[value])
        if too_early := [result.node for result in stored if result.value in late]:
            raise Cut(*too_early)

        before = {x for x in needed if n[0] not in region.axes_of[x] and x not in late}
        inside = [x for x in g.ordered(roots, before) if x not in before]
        invariant = {x: user for user in inside for x in user.inputs if x in before and x.op != "constant"}
        formulas = self.formulas(invariant, "tile", self._known.get)
        for user in (user for user in inside if user.op == "product"):
            self._operand(user, "tile", formulas)
        for value in {x: None for user in inside if user.op != "product" for x in user.inputs if x in invariant}:
            text = formulas(value)
            self._known[value] = text if text.isidentifier() else body.let(value.name or "t", text)
        self._known |= {value: text for value, text in formulas.known.items() if value.op == "product"}

        names, running = {}, {}
        for value in carried:
            if value.op == "product":
                names[value] = body.let(value.name or "acc", f'chain.zeros("{self._column_of(value)}")')
            else:
                start = f"cake.full(f32, tile.layout.per_row, {IDENTITIES[value.detail[0]]})"
                names[value] = body.let(value.name or f"row_{value.detail[0]}", start)
            if value in softmax:
                options = str(self._softmax[value].scale) + ", finite_masks=True" * (softmax[value].op != "product")
                running[value] = body.let("softmax", f'cake.RunningSoftmax(tile.layouts["n"], {options})')
        with body.block("for chunk in chain.chunks(tile)"):
            formulas = self.formulas(roots, "chunk", self._known.get)
            for value, name in names.items():
                if value in softmax:
                    weights = body.let("weights", f'chunk.masked({formulas(softmax[value])}, "n", -math.inf).copy()')
                    if self._softmax[value].diagonals != EVERY_DIAGONAL:
                        body.line(f"chain.hide({weights}, chunk)")
                    body.line(f"chain.weigh({running[value]}, {weights}, {self._matrices[value]}, into={name})")
                elif value.op == "product":
                    left = self._operand(value, "chunk", formulas)
                    body.line(f"chain.product({left}, {self._matrices[value]}, into={name})")
                else:
                    self.accumulate(name, value, formulas)
            for result in stored:
                self.store(result, "chunk", formulas)
        for value in softmax:
            scale = body.let("normalizer", f"{running[value]}.normalizer()")
            guarded = self._left(value).op == "where"
            body.line(f"{names[value]} *= " + (scale if guarded else f"cake.where({scale} == 0, math.nan, {scale})"))
        self._known |= names
        return [result for result in region.results if result not in stored]
