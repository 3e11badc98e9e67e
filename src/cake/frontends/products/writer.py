"""Writes a region's values as lines of a schedule, over the `Piece` of the helpers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cake.frontends import graph as g
from cake.frontends.formulas import Formulas, widened
from cake.frontends.graph import ELEMENTWISE, Node
from cake.frontends.products.axes import Axes, Axis, extent, leaves
from cake.frontends.products.letters import Letters
from cake.frontends.products.region import Cut, Region, Result, Unsuitable, shifted_exp
from cake.frontends.sizes import Shape, factor_of, names_of, numel, quotient
from cake.frontends.source import Body, Kernel, Operand, memory_of
from cake.ir.dtypes import bf16, f16, f32, i32

TMA_RANK = 5
TMA_ELEMENTS = 8
"""Of 16 bits, in the 16 bytes at which TMA wants its rows."""
FOLDS = {"sum": "add", "max": "max", "min": "min"}
IDENTITIES = {"sum": "0.0", "max": "-math.inf", "min": "math.inf"}


@dataclass(frozen=True)
class Variant:
    """One way to compute a region."""

    title: str
    time_us: float
    """A rough estimate, which only orders the candidates."""
    kernel: Kernel


def dict_text(sizes: Mapping[str, Any]) -> str:
    return "{" + ", ".join(f'"{letter}": {size}' for letter, size in sizes.items()) + "}"


class Writer:
    """One kernel's arguments and body."""

    columns = "nk"
    """The letters that may run along a piece's columns."""

    def __init__(self, region: Region, letters: Letters, *taken: str) -> None:
        self.region, self.letters, self.graph = region, letters, region.graph
        self.body = Body(*self.graph.example, *taken)
        self.operands: dict[tuple[Node, Shape], Operand] = {}
        self.finished_by: dict[Node, Node] = {}
        self._output_names = {memory_of(node): name for name, node in self.graph.outputs.items()}

    def tensor(self, node: Node, shape: Shape, hint: str = "", written: bool = False) -> str:
        if not written and (part := _as_part_of_an_argument(node, shape)):
            whole, axis, start = part
            stop = start + factor_of(shape[axis])
            return f"{self.tensor(node.inputs[0], whole, hint)}[{':, ' * axis}{start}:{stop}]"
        if (node, shape) not in self.operands:
            name = self.body.names.fresh(self._output_names.get(node) or node.name or hint or "operand")
            self.operands[node, shape] = Operand(name, node, shape, written)
        return self.operands[node, shape].name

    def kernel(
        self, name: str, title: str, tunables: Mapping[str, Sequence[Any]], helpers: str, **options: Any
    ) -> Kernel:
        operands = sorted(self.operands.values(), key=lambda operand: operand.written)
        self.body.lines = [line.replace("'", '"') for line in self.body.lines]
        imports = [f"from cake.helpers import {helpers}"]
        return Kernel(
            name, f"{title[0].upper()}{title[1:]}.", operands, self.body, tunables, options, imports, self.finished_by
        )

    def for_copies(self, load: Node, rows: str, cols: str, split: bool = False) -> tuple[list[str], str]:
        """An operand that TMA or `cp.async` can read tiles of, and its letters. With `split`, its bf16 parts.

        Another kernel first copies it if neither tiled axis lies along memory, or if its rows are not aligned.
        """
        node, (letters, shape) = load.detail.node, self.letters.spell(load.detail.axes, rows)
        hint = node.name or "operand"
        if letters[-1] not in (rows, cols):
            order = sorted(range(len(shape)), key=lambda axis: (letters[axis] == cols, letters[axis] == rows))
            node = g.permute(g.reshape(node, shape), order)
            letters, shape = "".join(letters[axis] for axis in order), tuple(shape[axis] for axis in order)
        if len(shape) > TMA_RANK or (factor_of(shape[-1]) % TMA_ELEMENTS and not isinstance(shape[-1], int)):
            raise Unsuitable
        view = ""
        if padding := -factor_of(shape[-1]) % TMA_ELEMENTS:
            node = g.cat([g.reshape(node, shape), g.constant(0, (*shape[:-1], padding), node.dtype)], len(shape) - 1)
            shape, view = node.shape, f"[..., :{shape[-1]}]"
        if not split:
            return [self.tensor(node, shape, hint) + view], letters
        parts, rest = [], g.cast(node, f32)
        for suffix in ("high", "middle", "low")[: 2 if node.dtype is f16 else 3]:
            part = g.cast(rest, bf16, rounds=True)
            parts.append(self.tensor(part, shape, f"{hint}_{suffix}") + view)
            rest = g.elementwise("sub", rest, g.cast(part, f32))
        return parts, letters

    def staged(self, cols: str = "n", aligned: bool = True) -> list[str]:
        """The results of one 16-bit type whose columns lie along memory, and whose rows TMA can or cannot store."""
        found: list[tuple[Result, bool]] = []
        for result in self.region.results:
            if not result.is_partial and result.node.dtype in (bf16, f16):
                letters, shape = self.letters.spell(result.axes, "m")
                if letters[-1] in cols and "m" in letters:
                    found.append((result, factor_of(shape[-1]) % TMA_ELEMENTS == 0 and len(shape) <= TMA_RANK))
        alike = [
            result for result, by_tma in found if by_tma == aligned and result.node.dtype is found[0][0].node.dtype
        ]
        return [self._destination(result)[0] for result in alike]

    def _destination(self, result: Result) -> tuple[str, str]:
        letters, shape = self.letters.spell(result.axes, "nm")
        return self.tensor(result.node, shape, "result", written=True), letters

    def formulas(
        self, roots: Iterable[Node], piece: str, given: Callable[[Node], str | None], rows: str = "m"
    ) -> Formulas:
        """`given` has the text of the values that the kernel's form provides, such as products."""
        roots = list(roots)
        provided = _Provided(given)
        values = g.ordered(roots, provided)
        spread = self._mixes_rows_and_columns(values, rows)
        narrow_indices = not any(value.op in ("mul", "shl") and value.dtype.is_integer for value in values)

        def leaf(value: Node) -> str:
            if text := given(value):
                return text
            if value.op in ("reduce", "product"):
                return (self.reduction if value.op == "reduce" else self.product)(value, piece, formulas)
            letters, shape = self.letters.spell(value.detail.axes if value.op == "load" else value.detail, rows)
            if value.op == "load":
                text = widened(f'{piece}.load({self.tensor(value.detail.node, shape)}, "{letters}")', value.dtype)
            else:
                text = _index(piece, letters, shape, narrow_indices)
            column = next((letter for letter in letters if letter in self.columns.replace(rows, "")), "")
            return (
                f'{text}.broadcast_to({piece}.layouts["{column}"])'
                if spread and column and rows not in letters
                else text
            )

        formulas = Formulas(self.body, roots, leaf, self.graph.is_coarse, provided)
        return formulas

    def product(self, value: Node, piece: str, formulas: Formulas) -> str:
        """Only chains compute products among their other values."""
        raise NotImplementedError

    def _mixes_rows_and_columns(self, values: Sequence[Node], rows: str) -> bool:
        """A vector down the rows and one along the columns only combine once one of them is a whole tile."""
        down = set(self.letters.runs[rows])
        columns = self.columns.replace(rows, "")
        along = set(
            leaves(*(run for letter, run in self.letters.runs.items() if letter in columns), *self.letters.depths)
        )

        def is_whole(value: Node) -> bool:
            axes = self.region.axes_of.get(value, down | along)
            return bool(axes & along and (axes & down or not down))

        return any(
            value.op in ELEMENTWISE and is_whole(value) and not any(map(is_whole, value.inputs)) for value in values
        )

    def letter_of(self, axes: Axes) -> str:
        """The letter along which a piece reduces these axes."""
        if any(depth[-1] in axes for depth in self.letters.depths):
            return "k"
        letters = [letter for letter in reversed(self.letters.runs) if letter in self.columns + "m"]
        return next((letter for letter in letters if set(self.letters.runs[letter][-1:]) & set(axes)), "")

    def reduction(self, value: Node, piece: str, formulas: Formulas) -> str:
        (kind, axes), texts = value.detail, [formulas(x) for x in value.inputs]
        letter = self.letter_of(axes)
        where = f', "{letter}"' * (letter != "n")
        if kind in FOLDS:
            return f'{piece}.reduce("{FOLDS[kind]}", {texts[0]}{where})'
        # `find` and `pick` deal in column numbers, so the columns must be just the reduced axes.
        if letter in ("m", "") or (kind != "sum_exp" and self.letters.runs[letter] != axes):
            raise Cut(self.region.origin[value])
        return f"{piece}.{kind}({', '.join(texts)}{where})"

    def accumulate(self, name: str, reduction: Node, formulas: Formulas) -> None:
        """One trip of a loop that reduces into the variable `name`."""
        kind, text = reduction.detail[0], formulas(reduction)
        extreme = f"{name}.set(cake.{kind}imum({name}, {text}, propagate_nan=True))"
        self.body.line(f"{name} += {text}" if kind == "sum" else extreme)

    def store(self, result: Result, piece: str, formulas: Formulas) -> None:
        name, letters = self._destination(result)
        self.body.line(f'{piece}.store({name}, "{letters}", {formulas.stored(result.value)})')

    def store_parts_of_k(self, piece: str, given: Callable[[Node], str | None], k_parts: int) -> None:
        """For split-K through global memory: the results are the products themselves, which a later kernel adds up."""
        for result in self.region.results:
            node, (letters, shape) = result.node, self.letters.spell(result.axes, "nm")
            parts = g.buffer("partial_sum", (k_parts, *node.shape), f32)
            name = self.tensor(parts, (k_parts, *shape), written=True)
            self.body.line(f'{piece}.store({name}, "K{letters}", {given(result.value)})')
            self.finished_by[node] = g.cast(g.reshape(g.reduce("sum", parts, [0]), node.shape), node.dtype)

    def store_results(self, piece: str, given: Callable[[Node], str | None], rows: int, width: int) -> None:
        """The epilogue of pieces of this many rows and columns."""
        results = self.region.results
        starts = {
            value: None for result in results if result.is_partial for value in (*_best(result.value), result.value)
        }
        formulas = self.formulas(
            [*(result.value for result in results if not result.is_partial), *starts], piece, given
        )
        partials = {value: self._store_partial(value, piece, formulas, rows, width) for value in starts}
        for result in results:
            if result.is_partial:
                self.finished_by[result.node] = _finished(result, partials)
            else:
                self.store(result, piece, formulas)

    def _store_partial(self, value: Node, piece: str, formulas: Formulas, rows: int, width: int) -> tuple[Node, Axes]:
        """Each piece's part of a reduction goes to scratch. Gives that, with one dimension for each of its axes."""
        letters, reduced = self.letters, self.letter_of(value.detail[1])
        whole = extent(letters.groups.get(reduced, letters.runs.get(reduced, ())))
        unit = rows if reduced == "m" else width
        count = -(-whole // unit) if isinstance(whole, int) else quotient(whole, unit)
        if not reduced or count is None:
            raise Cut(self.region.origin[value])
        present = self.region.axes_of[value.inputs[0]]
        parts = {letter: run for letter, run in letters.runs.items() if run and present.issuperset(run)}
        parts |= {"N": letters.outer("n")} if "n" not in parts and present & set(letters.outer("n")) else {}
        parts.pop(reduced)
        along = "m" if reduced == "n" else "n" if "n" in parts or not letters.runs["n"] else ""
        parts[reduced.upper()] = (*letters.outer(reduced), Axis(count))
        if along:
            parts[along] = parts.pop(along, ())
        axes = leaves(*parts.values())
        dtype = i32 if value.detail[0] == "find" else f32
        buffer = g.buffer(f"partial_{value.detail[0]}", [axis.size for axis in axes], dtype)
        name = self.tensor(buffer, tuple(map(extent, parts.values())), written=True)
        self.body.line(f'{piece}.store({name}, "{"".join(parts)}", {formulas(value)})')
        return buffer, axes


def _as_part_of_an_argument(node: Node, shape: Shape) -> tuple[Shape, int, int] | None:
    """For a slice that can be read where it lies with this shape: the argument's shape, the axis and the start."""
    if node.op != "slice" or node.inputs[0].op != "buffer" or node.detail[2] != 1:
        return None
    (source,), (axis, start, _) = node.inputs, node.detail
    step = numel(source.shape[axis + 1 :])
    if shape[:axis] != source.shape[:axis] or len(shape) <= axis or names_of(numel(source.shape[axis:])):
        return None
    before, length = (factor_of(step) * count for count in (start, factor_of(source.shape[axis])))
    inner = factor_of(numel(shape[axis + 1 :]))
    unit = math.lcm(inner, 16 // node.dtype.size)
    return None if before % unit or length % unit else (g.resized(shape, axis, length // inner), axis, before // inner)


class _Provided:
    def __init__(self, given: Callable[[Node], str | None]) -> None:
        self._given = given

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Node) and self._given(value) is not None


def _index(piece: str, letters: str, shape: Shape, narrow: bool) -> str:
    text = ""
    for letter, size in zip(letters, shape, strict=True):
        own = f'{piece}.index("{letter}")' + ".to(i64)" * (not narrow)
        text = f"({text} * {size} + {own})" if text else own
    return text


def _best(value: Node) -> Sequence[Node]:
    """The largest or least element of each piece, for a reduction that is relative to it."""
    return value.inputs[1:] if value.detail[0] in ("sum_exp", "find") else ()


def _finished(result: Result, partials: Mapping[Node, tuple[Node, Axes]]) -> Node:
    """The reduction, from its pieces' parts."""
    node, kind = result.node, result.value.detail[0]
    parts, axes = partials[result.value]
    along = [at for at, axis in enumerate(axes) if axis not in result.axes]
    kept = [axes.index(axis) for axis in result.axes]
    if kind == "sum_exp":
        _, shift = shifted_exp(node) or (node, node)
        shift = g.permute(
            g.reshape(g.cast(shift, f32), [axis.size for axis in result.axes]),
            sorted(range(len(kept)), key=kept.__getitem__),
        )
        shift = g.reshape(shift, [1 if at in along else axis.size for at, axis in enumerate(axes)])
        top = partials[result.value.inputs[1]][0]
        parts = g.elementwise("mul", parts, g.elementwise("exp", g.elementwise("sub", top, shift)))
    elif kind == "find":
        best = partials[result.value.inputs[1]][0]
        overall = g.reduce(result.value.inputs[1].detail[0], best, along)
        wins = g.elementwise("or", g.elementwise("eq", best, overall), g.elementwise("ne", best, best))
        parts = g.elementwise("where", wins, parts, i32.limits[1])
    total = g.reduce({"sum_exp": "sum", "pick": "sum", "find": "min"}.get(kind, kind), parts, along)
    return g.cast(g.reshape(g.permute(total, [*kept, *along]), node.shape), node.dtype)
