"""Which way each reduction runs through memory, and splitting those that have too few results to fill the GPU."""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from cake.frontends import graph as g
from cake.frontends.formulas import computed_as
from cake.frontends.graph import Graph, Node, descendants
from cake.frontends.indexing import Index, Variable
from cake.frontends.lowering import Lowering, column, nodes_of
from cake.frontends.sizes import Size, factor_of, names_of, numel
from cake.ir.dtypes import DType, f32, i32
from cake.targets import Target

LONGEST_IN_BLOCK = 16384
"""The longest row that one block holds in registers."""
COLUMNS_PER_BLOCK = 64
"""The fewest adjacent columns that a block reads efficiently."""
LARGEST_UNROLLED = 27
"""The largest window of a pool that is written out."""
LONGEST_ALWAYS_UNROLLED = 4
BYTES_IN_FLIGHT = 4 << 20
"""What DRAM needs to run at its full rate."""
SCAN_STEP = 2048
"""The most columns that a warp scans in one trip."""
ELEMENTWISE_OF = {"sum": "add", "prod": "mul"}
COSTLY = frozenset({"sqrt", "pow", "log", "log1p", "expm1", "erf", "sin", "cos", "tan", "atan2", "sinh", "cosh"})
"""Each takes ten instructions or more."""
SMALLEST_WITH_TABLES = 1 << 20
ELEMENTS_PER_SM = 8192
"""What the registers of the blocks on one multiprocessor hold of each matrix, beside their column sums."""


@dataclass(frozen=True)
class Partials:
    """Scratch for `count` partial results of each of a reduction's own."""

    reduction: Node
    count: int
    fields: tuple[str, ...] = ("value",)
    """Of the accumulator. They lie along the scratch's first axis."""
    across_rows: bool = False
    """They are made by a kernel over the rows that are reduced, so that other work on those rows shares its reads."""


def _length(reduction: Node) -> Size:
    return numel(reduction.inputs[0].shape[axis] for axis in reduction.detail[1])


def _centred(reduction: Node) -> tuple[Node, Node] | None:
    """x and c of sum((x - c)²) or sum(exp(x - c)) in f32, where c has one value for each result."""
    (term,), kind = reduction.inputs, reduction.detail[0]
    if (
        kind != "sum"
        or computed_as(term.dtype) is not f32
        or term.op not in ("mul", "exp")
        or len(set(term.inputs)) > 1
    ):
        return None
    if term.inputs[0].op != "sub":
        return None
    x, centre = term.inputs[0].inputs
    if centre.op != "broadcast" or centre.inputs[0].shape != reduction.shape:
        return None
    return g.cast(x, f32), g.cast(centre.inputs[0], f32)


def _unrolled(reduction: Node) -> Node:
    """As elementwise work, in which neighbouring results share their loads and their index arithmetic."""
    terms, (kind, axes) = list(reduction.inputs), reduction.detail
    for axis in axes:
        terms = [g.sliced(term, axis, at, 1) for term in terms for at in range(factor_of(term.shape[axis]))]
    return functools.reduce(functools.partial(g.elementwise, ELEMENTWISE_OF.get(kind, kind)), terms)


def _regrouped(reduction: Node, extents: Sequence[Size], order: Sequence[int]) -> Node:
    """As a reduction of [results, ...], whose other axes are the reduced ones split into `extents`, in this order."""
    (source,), (kind, axes), results = reduction.inputs, reduction.detail, numel(reduction.shape)

    def arranged(x: Node) -> Node:
        x = g.permute(x, [*(axis for axis in range(len(x.shape)) if axis not in axes), *axes])
        return g.permute(g.reshape(x, (results, *extents)), [0, *(1 + at for at in order)])

    if _centred(reduction):  # It keeps the form by which its parts are taken about their own centres.
        x, centre = source.inputs[0].inputs
        gap = g.elementwise("sub", arranged(x), g.reshape(centre.inputs[0], (results, *[1] * len(extents))))
        return g.reduce(kind, g.elementwise(source.op, *[gap] * len(source.inputs)), range(1, 1 + len(extents)))
    return g.reduce(kind, arranged(source), range(1, 1 + len(extents)))


def _squares_about(centre: Node, count: Node | Size, mean: Node, squares: Node) -> Node:
    """Of `count` values, from their sum of squares about their own mean."""
    gap = g.elementwise("sub", mean, centre)
    return g.elementwise("add", squares, g.elementwise("mul", g.elementwise("mul", gap, gap), count))


class Reductions:
    def __init__(
        self, graph: Graph, target: Target, stored: Container[Node], finished_by: Mapping[Node, Node], fuse: bool
    ) -> None:
        self.graph, self.target, self.stored, self.fuse = graph, target, stored, fuse
        self.partials: dict[Node, Partials] = {}
        self.kept: dict[Node, Node] = {}
        """Scratch, and the tensor that it holds."""
        self._equal = dict(finished_by)
        self._transposed: dict[Node, bool] = {}
        self._broadcast = {node.inputs[0] for node in graph.nodes if node.op == "broadcast"}

    def equal(self, node: Node) -> Node:
        """The node to compute in its place."""
        if node.op == "reduce" and node not in self._equal:
            self._equal[node] = self._split(node)
        elif node.op == "scan" and node not in self._equal and len(node.inputs) == 1:
            self._equal[node] = self._in_stretches(node)
        elif node.op == "broadcast" and node not in self._equal and not self.fuse:
            self._equal[node] = self._from_a_table(node)
        return self._equal.get(node, node)

    def _from_a_table(self, node: Node) -> Node:
        """For a broadcast of what is costly and differs from column to column, as the sines of a rotary embedding."""
        (source,), size = node.inputs, self.graph.size(node.shape)
        if size < max(SMALLEST_WITH_TABLES, 4 * self.graph.size(source.shape)) or source.shape[-1] == 1:
            return node
        at_hand = g.Matching(lambda each: each in self.stored or each.op in ("reduce", "scan", "product", "broadcast"))
        if not any(each.op in COSTLY and each not in at_hand for each in g.ordered([source], at_hand)):
            return node
        table = next((scratch for scratch, held in self.kept.items() if held is source), None)
        table = table or g.buffer("table", source.shape, computed_as(source.dtype))
        self.kept[table] = source
        return g.broadcast(g.cast(table, node.dtype), node.shape)

    def is_transposed(self, node: Node) -> bool:
        """Whether most of what it reads is contiguous along its results, rather than along the reduced axes."""
        if node not in self._transposed:
            row, along, loads = self._loads(node)
            votes = {row: 0, along: 0}
            for tensor, offset in loads:
                for variable in votes:
                    steps = (
                        stride for digit, stride in offset.digits(variable) if digit.divisor == 1 or variable == along
                    )
                    if {1, -1}.intersection(steps):
                        votes[variable] += self.graph.size(tensor.shape)
            self._transposed[node] = votes[row] > votes[along]
        return self._transposed[node]

    def _loads(self, node: Node) -> tuple[Variable, Variable, list[tuple[Node, Index]]]:
        """The variables that count its results and run along each, and the tensors and offsets that it reads."""
        row = Variable("row", numel(node.shape))
        loads = nodes_of("load", [Lowering(self.stored, self.equal).reduction(node, row.index)])
        return row, column(_length(node)), [load.detail for load in loads]

    def is_short(self, node: Node) -> bool:
        """Whether a block that loops over rows can hold it."""
        length, simple = _length(node), computed_as(node.dtype) is f32 and not node.detail[0].startswith("arg")
        return simple and isinstance(length, int) and length <= LONGEST_IN_BLOCK

    def suits(self, node: Node, length: Size) -> bool:
        """Whether the blocks that compute it are also enough to write `length` elements for each of its results."""
        is_long = bool(names_of(length)) or factor_of(length) > LONGEST_IN_BLOCK
        if is_long and self.graph.size(length) > 8 * self.graph.size(_length(node)):
            return False
        if self.is_transposed(node):
            return self._parts(node, length) == 1
        return self._parts(node, length) == 1 and not (names_of(length) and not names_of(numel(node.shape)))

    def _parts(self, node: Node, length: Size) -> int:
        """Into how many parts to cut each result's work, to occupy every multiprocessor."""
        results, length, sms = self.graph.size(node.shape), self.graph.size(length), self.target.sm_count
        if self.is_transposed(node):
            blocks = -(-results // COLUMNS_PER_BLOCK)
            wanted = 1 if blocks >= 2 * sms or length <= 2048 else 16 * sms // blocks
            return max(1, min(wanted, 4 * sms, length // 128))
        if not self.fuse and results < 4 * sms and length >= 2 * LONGEST_IN_BLOCK:
            return min(8 * sms // results, 2 * length // LONGEST_IN_BLOCK)
        if results * self.target.max_cluster >= 0.9 * sms or length <= 2 * LONGEST_IN_BLOCK * self.target.max_cluster:
            return 1
        return max(1, min(4 * sms // results, length // LONGEST_IN_BLOCK))

    def _split(self, node: Node) -> Node:
        (source,), (kind, axes) = node.inputs, node.detail
        if kind.startswith("arg"):
            return self._position_in_parts(node)
        if not names_of(_length(node)) and self.graph.size(_length(node)) <= self._longest_unrolled(node):
            return _unrolled(node)
        if source.op == "windows" and axes[1:] and self.graph.size(source.shape[axes[-1]]) <= LARGEST_UNROLLED:
            return g.reduce(kind, _unrolled(g.reduce(kind, source, axes[-1:])), axes[:-1])  # A line at a time.
        if self._gathers_beside_statistics(node):
            self.kept[scratch := g.buffer("terms", source.shape, computed_as(source.dtype))] = source
            return g.cast(g.reduce(kind, scratch, axes), node.dtype)
        if in_order := self._in_memory_order(node):
            return g.reshape(in_order, node.shape)
        if count := self._blocks_across_rows(node):
            return self._finished(node, *self._scratch(Partials(node, count, across_rows=True)))
        count = self._parts(node, _length(node))
        dynamic = names_of(_length(node)) and not self.is_transposed(node)
        if count > 1 or dynamic:
            for first in reversed(range(1, len(axes))):
                inner = numel(source.shape[axis] for axis in axes[first:])
                if not self.is_transposed(node) and not names_of(inner) and factor_of(inner) >= 512:
                    return self._in_stages(node, axes[first:], axes[:first])
        return self._in_parts(node, count) if count > 1 else node

    def _longest_unrolled(self, node: Node) -> int:
        """Results that are broadcast, as a softmax's are, would be computed again for each element."""
        (source,) = node.inputs
        if source.op == "windows":
            return LARGEST_UNROLLED
        users = descendants(self.graph.nodes, lambda each: each is node)
        is_broadcast = any(each in users and each.shape == node.shape for each in self._broadcast)
        return LONGEST_ALWAYS_UNROLLED if users and not is_broadcast and not self.is_transposed(node) else 0

    def _gathers_beside_statistics(self, node: Node) -> bool:
        """As a mean cross-entropy does. Its terms are best left to the kernel that reads those rows anyway."""
        (source,) = node.inputs
        loads = self._loads(node)[2] if self.fuse else []
        has_statistic = any(
            x.op == "reduce" and x not in self.stored and numel(x.shape) == numel(source.shape) for x, _ in loads
        )
        return has_statistic and any(each.data for _, offset in loads for each in offset.variables)

    def _in_memory_order(self, node: Node) -> Node | None:
        """For reduced axes that memory has in another order, or in short pieces between which other results lie.

        Such pieces, as of a group of channels in a channels-last image, are reduced last.
        """
        _, along, loads = self._loads(node)
        if not loads or self.graph.size(along.extent) < 512 or self.is_transposed(node):
            return None
        tensor, offset = max(loads, key=lambda load: self.graph.size(load[0].shape))
        strides = dict(offset.digits(along))
        digits = sorted(strides, key=lambda digit: -self.graph.size(digit.divisor))
        extents = [digit.extent or 0 for digit in digits]
        if any(digit.source != along for digit in digits) or numel(extents) != along.extent:
            return None
        order = sorted(range(len(digits)), key=lambda at: -abs(self.graph.size(strides[digits[at]])))
        piece = extents[order[-1]]
        if len(digits) < 2 or strides[digits[order[-1]]] != 1 or not isinstance(piece, int):
            return None
        is_interleaved = piece * tensor.dtype.size < 128 and any(
            stride == piece and digit not in strides for digit, stride in offset.terms
        )
        if not is_interleaved and order == sorted(order):
            return None
        regrouped = _regrouped(node, extents, order)
        return self._in_stages(regrouped, tuple(range(1, len(order))), (len(order),)) if is_interleaved else regrouped

    def _in_stretches(self, node: Node) -> Node:
        """With too few rows to fill the GPU, each stretch of a row starts from the scanned totals of those before."""
        (x,), (kind, axis) = node.inputs, node.detail
        length, down_columns = factor_of(x.shape[axis]), numel(x.shape[axis + 1 :]) != 1
        at_once = self.graph.size(x.shape) // length * x.dtype.size * (8 if down_columns else SCAN_STEP // 2)
        unit = 32 if down_columns else SCAN_STEP
        if 2 * at_once >= BYTES_IN_FLIGHT or length < 4 * unit:
            return node
        share = -(-length * at_once // (2 * BYTES_IN_FLIGHT * unit)) * unit
        before = (length - 1) // share
        wide = g.sliced(g.cast(x, computed_as(x.dtype)), axis, 0, before * share)
        totals = g.reduce(kind, g.reshape(wide, (*x.shape[:axis], before, share, *x.shape[axis + 1 :])), [axis + 1])
        start = g.constant(kind == "prod", g.resized(x.shape, axis, 1), wide.dtype)
        carried = g.scan(kind, g.cat([start, g.reshape(totals, g.resized(x.shape, axis, before))], axis), axis)
        self._equal[carried] = carried
        return g.make("scan", [x, carried], x.shape, x.dtype, (kind, axis, share))

    def _position_in_parts(self, node: Node) -> Node:
        """The first position among the parts that have the extreme, or a NaN."""
        count, (x,) = self._parts(node, _length(node)), node.inputs
        if count == 1 or not (x.dtype.is_float or x.dtype.bits >= 32):
            return node
        (values,) = self._scratch(Partials(node, count, ("extreme",)), computed_as(x.dtype))
        (positions,) = self._scratch(Partials(node, count))
        extreme = g.reduce(node.detail[0].removeprefix("arg"), values, [0])
        self._equal[extreme] = extreme
        wins = g.elementwise("or", g.elementwise("eq", values, extreme), g.elementwise("ne", values, values))
        return self._finished(node, g.elementwise("where", wins, positions, i32.limits[1]), kind="min")

    def _in_stages(self, node: Node, inner: tuple[int, ...], outer: tuple[int, ...]) -> Node:
        (source,), kind = node.inputs, node.detail[0]
        first = g.reduce(kind, g.cast(source, computed_as(node.dtype)), inner)
        if (centred := _centred(node)) and source.op == "mul":
            x, centre = centred
            count = numel(source.shape[axis] for axis in inner)
            mean = g.elementwise("div", g.reduce("sum", x, inner), count)
            near = g.elementwise("sub", x, mean)
            first = _squares_about(centre, count, mean, g.reduce("sum", g.elementwise("mul", near, near), inner))
        return g.cast(g.reduce(kind, first, outer), node.dtype)

    def _in_parts(self, node: Node, count: int) -> Node:
        """Each part of a variance or a softmax is taken about its own centre, so that it needs no earlier pass."""
        if not (centred := _centred(node)):
            # A part may be empty, and what it then stores only fits the accumulator's own type.
            wide = g.cast(node.inputs[0], i32) if node.dtype.bits < 32 and not node.dtype.is_float else node.inputs[0]
            return self._finished(node, *self._scratch(Partials(g.reduce(node.detail[0], wide, node.detail[1]), count)))
        x, axes = centred[0], node.detail[1]
        centre = g.reshape(centred[1], (1, numel(node.shape)))
        if node.inputs[0].op == "mul":
            fields = self._scratch(Partials(g.reduce("moments", x, axes), count, ("count", "mean", "value")))
            return self._finished(node, _squares_about(centre, *fields))
        peak, total = self._scratch(Partials(g.reduce("sumexp", x, axes), count, ("peak", "value")))
        return self._finished(
            node, g.elementwise("mul", total, g.elementwise("exp", g.elementwise("sub", peak, centre)))
        )

    def _scratch(self, partials: Partials, dtype: DType | None = None) -> list[Node]:
        """Each field, as [parts, results]."""
        node, fields = partials.reduction, len(partials.fields)
        order = (0, 1) if self.is_transposed(node) else (1, 0)
        shape = [(partials.count, numel(node.shape))[axis] for axis in order]
        scratch = g.buffer("partials", (fields, *shape), dtype or computed_as(node.dtype))
        self.partials[scratch] = partials
        return [g.permute(g.reshape(g.sliced(scratch, 0, at, 1), shape), order) for at in range(fields)]

    def _finished(self, node: Node, parts: Node, *, kind: str = "") -> Node:
        finished = g.reduce(kind or node.detail[0], parts, [0])
        self._equal[finished] = finished
        return g.reshape(g.cast(finished, node.dtype), node.shape)

    def _blocks_across_rows(self, node: Node) -> int:
        """For a reduction of leading axes beside other work on the same rows: the number of blocks. Else 0."""
        shape, axes, width = node.inputs[0].shape, node.detail[1], numel(node.shape)
        if not self.fuse or numel(shape[: axes[-1] + 1]) != _length(node) or computed_as(node.dtype) is not f32:
            return 0
        if not isinstance(width, int) or not 256 <= width <= LONGEST_IN_BLOCK or not self.is_transposed(node):
            return 0
        # Work that needs this reduction's results cannot share its launch.
        independent = dict.fromkeys(self.graph.nodes)
        for each in self.graph.nodes:
            if each is node or any(operand not in independent for operand in each.inputs):
                del independent[each]
        along_rows = any(each.op == "reduce" and numel(each.shape) == _length(node) for each in independent)
        written = (each for each in self.graph.outputs.values() if each in independent)
        if not along_rows and all(numel(each.shape) != numel(shape) for each in written):
            return 0
        blocks = self.target.sm_count * max(1, min(ELEMENTS_PER_SM // width, 8))
        count = min(blocks, self.graph.size(_length(node)) // 4)
        return count if count >= self.target.sm_count or (count > 1 and self.graph.size(shape) < 1 << 20) else 0
