"""Cutting a graph into launches: which tensors go through memory, and which are written by the same kernel.

A kernel runs over rows. Each reduction that it contains has one result for each row, and each tensor that it writes has
one element, or one stretch of columns, for each. Any other reduction is stored by an earlier kernel.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter

from cake.frontends import graph as g
from cake.frontends.graph import Graph, Node
from cake.frontends.indexing import Digit, Index, Variable, flatten, through_view, unflatten
from cake.frontends.lowering import Lowering, accumulate, column, nodes_of
from cake.frontends.reductions import ELEMENTWISE_OF, LONGEST_IN_BLOCK, Partials, Reductions
from cake.frontends.sizes import Size, factor_of, names_of, numel, quotient
from cake.frontends.source import Kernel
from cake.helpers.rows import LOOP_FIELDS
from cake.ir.dtypes import f32
from cake.targets import Target

NARROWEST_ROW, NARROWEST_DYNAMIC_ROW, WIDEST_ROW = 32, 1024, 1 << 20
"""For a kernel without reductions, whose rows are only a way to count."""
INTERLEAVED = 8
"""Pieces that alternate within this many elements are computed together, and stored as one vector."""


@dataclass(frozen=True)
class Store:
    """`target[offset] = value` for each row, and each column of `along` if there is one."""

    target: Node
    offset: Index
    value: Node
    along: Variable | None
    piece: Node | None = None
    """What is stored, before lowering, if it has no reduction and so may move to another kernel's rows."""


@dataclass(frozen=True)
class Group:
    """The work of one kernel."""

    row: Variable
    stores: tuple[Store, ...]
    transposed: bool = False
    """Memory runs along the rows' numbers, so the reductions go down its columns."""
    parts: int = 1
    """Blocks that each store their own partial results for a row."""
    blocks: int | None = None
    """The number of blocks, if they each reduce across the rows that they take."""
    share: int = 0
    """The consecutive columns that each part scans."""
    by_element: bool = False
    """Neighbouring threads take neighbouring elements, even where vectors would fit."""

    @property
    def values(self) -> list[Node]:
        return [store.value for store in self.stores]

    @property
    def reads(self) -> list[Node]:
        return list(dict.fromkeys(load.detail[0] for load in nodes_of("load", self.values)))

    @property
    def writes(self) -> list[Node]:
        return list(dict.fromkeys(store.target for store in self.stores))

    @property
    def collectives(self) -> list[Node]:
        return [node for node in g.ordered(self.values) if node.op in ("accumulate", "scan")]

    @property
    def columns(self) -> list[Variable]:
        along = [*(node.detail[1] for node in self.collectives), *(store.along for store in self.stores)]
        return [each for each in dict.fromkeys(along) if each and each != self.row]


def launch_order(launches: Sequence[Group | Kernel]) -> list[int]:
    """Raises `CycleError` if there is none."""
    writes = [set(launch.writes) for launch in launches]
    reads = [set(launch.reads) for launch in launches]
    before = {
        at: [
            other
            for other, written in enumerate(writes)
            if written & read and (other != at or isinstance(launches[at], Group))
        ]
        for at, read in enumerate(reads)
    }
    return list(TopologicalSorter(before).static_order())


class Partition:
    """Finds the groups that fill `wanted`, around `kernels` that are already written.

    Without `fuse`, reductions are kept apart from the elementwise work that follows them, and spread over more blocks;
    and costly work on a small tensor is stored, rather than done again wherever that is broadcast.
    """

    def __init__(self, graph: Graph, target: Target, kernels: Sequence[Kernel], fuse: bool) -> None:
        self.graph, self.kernels, self.fuse = graph, kernels, fuse
        self.stored = {*graph.inputs.values(), *(node for kernel in kernels for node in kernel.writes)}
        finished_by = {node: equal for kernel in kernels for node, equal in kernel.finished_by.items()}
        self.reductions = Reductions(graph, target, self.stored, finished_by, fuse)
        self._loaded: set[Node] = set()
        """Reductions that only their own kernel computes."""

    def groups(self, wanted: Sequence[Node]) -> list[Group]:
        """A reduction that one kernel stores is not computed again by another, unless that costs no traffic."""
        best = self._groups(wanted)
        for node in [node for group in best for node in group.writes if node.op == "reduce" and node not in wanted]:
            self._loaded.add(node)
            if self._bytes(trial := self._groups(wanted)) < 0.9 * self._bytes(best):
                best = trial
            else:
                self._loaded.remove(node)
        return best

    def _bytes(self, groups: Iterable[Group]) -> int:
        def reads(group: Group) -> list[Node]:
            """Strips of columns are not held between a reduction and the work that follows it."""
            return group.reads * (1 + (group.transposed and any(store.along for store in group.stores)))

        moved = (node for group in groups for node in (*reads(group), *group.writes))
        return sum(self.graph.size(node.shape) * node.dtype.size for node in moved)

    def _groups(self, wanted: Iterable[Node]) -> list[Group]:
        alone: list[Group] = []
        todo, seen = [*wanted, *(node for kernel in self.kernels for node in kernel.reads)], set(self.stored)
        while todo:
            node = todo.pop(0)
            if node not in seen:
                seen.add(node)
                new = list(self._groups_of(node))
                alone += new
                todo += [read for group in new for read in group.reads]
        return self._merged(sorted(alone, key=lambda group: not group.collectives))

    def _lowering(
        self, row: Variable | None = None, transposed: bool = False, short: bool = False, own: Node | None = None
    ) -> Lowering:
        def fuses(node: Node) -> bool:
            if node in self._loaded and node is not own:
                return False
            return self.reductions.is_transposed(node) == transposed and (not short or self.reductions.is_short(node))

        return Lowering(self.stored, self.reductions.equal, row, fuses)

    def _groups_of(self, target: Node) -> Iterator[Group]:
        if target in self.reductions.partials:
            yield self._partial_results(target, self.reductions.partials[target])
        elif source := self.reductions.kept.get(target):
            for group in self._groups_of(g.make("cast", [source], source.shape, target.dtype, "kept")):
                yield replace(group, stores=tuple(replace(each, target=target, piece=None) for each in group.stores))
        elif target.op in ("product", "buffer") and self.reductions.equal(target) is target:
            raise AssertionError(f"no kernel writes {target}")
        else:
            for piece in self._pieces(target):
                yield (
                    self._with_reductions(target, piece)
                    or self._with_scan(target, piece)
                    or self._elementwise(target, piece)
                )

    def _partial_results(self, target: Node, partials: Partials) -> Group:
        node, count = partials.reduction, partials.count
        if partials.across_rows:
            along = column(numel(node.shape))
            row = Variable("row", _whole(numel(node.inputs[0].shape), along.extent))
            value = self._lowering(row, short=True)(node.inputs[0], row.index * along.extent + along.index)
            offset = Variable("block", count).index * along.extent + along.index
            return Group(row, (Store(target, offset, accumulate(node.detail[0], value, row), along),), blocks=count)
        row, transposed = Variable("row", numel(node.shape)), self.reductions.is_transposed(node)
        part = Variable("part", count).index
        offset = part * row.extent + row.index if transposed else row.index * count + part
        stores = [
            Store(target, offset + row.extent * (count * at), self._lowering().reduction(node, row.index, field), None)
            for at, field in enumerate(partials.fields)
        ]
        return Group(row, tuple(stores), transposed, count)

    def _with_scan(self, target: Node, piece: Node) -> Group | None:
        """A scan, and the elementwise work that follows it."""
        element, loads = self._first_loads(piece)
        scans = (
            node for node, offset in loads if node.op == "scan" and node not in self.stored and offset == element.index
        )
        node = next((each for each in scans if numel(each.shape) == element.extent), None)
        if not node:
            return None
        (kind, axis), share = node.detail[:2], sum(node.detail[2:])
        others = g.resized(node.shape, axis, 1)
        row, along, lowering = Variable("row", numel(others)), column(node.shape[axis]), self._lowering()
        at = unflatten(row.index, others)
        offset = flatten([*at[:axis], along.index, *at[axis + 1 :]], node.shape)
        value = lowering(node.inputs[0], offset)
        value, parts = g.make("scan", [value], (), value.dtype, (kind, along)), 1
        if share:
            before, parts = node.inputs[1], factor_of(node.inputs[1].shape[axis])
            place = flatten([*at[:axis], Variable("part", parts).index, *at[axis + 1 :]], before.shape)
            value = g.make(ELEMENTWISE_OF[kind], [lowering(before, place), value], (), value.dtype)
        lowering.given(node, offset, value)
        stores = (replace(self._group(target, piece, row, offset, lowering).stores[0], piece=None),)
        return Group(row, stores, numel(node.shape[axis + 1 :]) != 1, parts, share=share)

    def _pieces(self, target: Node) -> list[Node]:
        """Slices that make up the target, within each of which a concatenation on the way to it picks one input."""
        moves = g.Matching(lambda node: node in self.stored or (node.op not in g.ELEMENTWISE and node.op != "reshape"))
        for node in g.ordered([target], moves):
            if node.op == "cat" and node not in self.stored:
                axis = node.detail
                whole = g.reshape(target, (numel(node.shape[:axis]), node.shape[axis], numel(node.shape[axis + 1 :])))
                counts = [factor_of(piece.shape[axis]) for piece in node.inputs]
                if self.graph.size(node.shape[axis:]) <= INTERLEAVED:
                    continue
                return [g.sliced(whole, 1, sum(counts[:at]), count) for at, count in enumerate(counts)]
        return [target]

    def _group(self, target: Node, piece: Node, row: Variable, offset: Index, lowering: Lowering) -> Group:
        along = next((each for each in offset.variables if each != row), None)
        place = offset if piece is target else through_view(piece, offset)
        return Group(row, (Store(target, place, lowering(piece, offset), along, None if lowering.row else piece),))

    def _first_loads(self, piece: Node) -> tuple[Variable, list[tuple[Node, Index]]]:
        """What the piece reads, as a function of its own offset, if no reduction is fused."""
        element = Variable("element", numel(piece.shape))
        return element, [load.detail for load in nodes_of("load", [self._lowering()(piece, element.index)])]

    def _with_reductions(self, target: Node, piece: Node) -> Group | None:
        element, loads = self._first_loads(piece)
        apart = {*self.stored, *self._loaded} - {target}
        found = [(node, offset) for node, offset in loads if node.op == "reduce" and node not in apart]
        for node, offset in sorted(found, key=lambda pair: -self.graph.size(pair[0].inputs[0].shape)):
            row = Variable("row", numel(node.shape))
            length = quotient(element.extent, row.extent)
            if length is None or (length != 1 and not (self.fuse and self.reductions.suits(node, length))):
                continue
            if (position := _by_row_and_column(element, offset, row, column(length))) is not None:
                transposed = self.reductions.is_transposed(node)
                group = self._group(target, piece, row, position, self._lowering(row, transposed, own=target))
                return replace(group, transposed=transposed)
        return None

    def _elementwise(self, target: Node, piece: Node, rows: Size | None = None) -> Group:
        element, loads = self._first_loads(piece)
        if rows is None and piece is not target and self.graph.size(piece.shape[1:]) < NARROWEST_ROW:
            rows = piece.shape[0]
        if rows is None:
            place = element.index if piece is target else through_view(piece, element.index)
            counters = [node.detail for node in nodes_of("index", [self._lowering()(piece, element.index)])]
            offsets = [place, *(offset for _, offset in loads), *counters]
            rows = _whole(element.extent, _row_length(self.graph, element, offsets))
        row, along = Variable("row", rows), column(_whole(element.extent, rows))
        return self._group(target, piece, row, row.index * along.extent + along.index, self._lowering())

    def _merged(self, alone: list[Group]) -> list[Group]:
        groups: list[Group] = []
        for at, group in enumerate(alone):
            for place, earlier in enumerate(groups):
                if joined := self._joined(earlier, group):
                    trial = [*groups[:place], joined, *groups[place + 1 :]]
                    try:
                        launch_order([*trial, *alone[at + 1 :], *self.kernels])
                    except CycleError:
                        continue
                    groups = trial
                    break
            else:
                groups.append(group)
        return groups

    def _joined(self, host: Group, guest: Group) -> Group | None:
        """One group for both, if they can share their rows and it saves a read or a launch."""
        store = guest.stores[0]
        largest = max(guest.reads, key=lambda node: self.graph.size(node.shape), default=None)
        is_small = self.graph.size(host.row.extent) * self._longest(host) <= LONGEST_IN_BLOCK
        alike = host.columns == guest.columns and (host.transposed or is_small or host.row.extent == 1)
        if largest not in host.reads and store.target not in host.writes and not alike:
            return None
        if store.piece and host.row != guest.row and quotient(numel(store.piece.shape), host.row.extent):
            guest = self._elementwise(store.target, store.piece, host.row.extent)
        if (host.row, host.transposed, host.parts) != (guest.row, guest.transposed, guest.parts):
            return None
        if store.piece and self._transposes(guest) != self._transposes(host):
            return None
        if host.blocks and guest.blocks and host.blocks != guest.blocks:
            return None
        joined = replace(host, stores=host.stores + guest.stores, blocks=host.blocks or guest.blocks)
        lengths = [each.extent for each in joined.columns]
        if any(node.op == "scan" for node in joined.collectives) or (len(lengths) > 1 and names_of(numel(lengths))):
            return None
        if store.piece and host.collectives and not (self.fuse and self._longest(guest) <= 4 * self._longest(host)):
            return None
        return joined if not joined.blocks or _fits_a_loop_over_rows(joined) else None

    def _transposes(self, group: Group) -> bool:
        """Whether it reads a whole tensor across its rows, which takes another tiling than any other work."""
        size = self.graph.size(group.row.extent) * self._longest(group)
        return not group.transposed and any(
            digit.divisor == 1 and self.graph.size(stride) >= NARROWEST_ROW
            for tensor, offset in (load.detail for load in nodes_of("load", group.values))
            for along in group.columns
            for digit, stride in offset.digits(along)
            if self.graph.size(tensor.shape) >= size
        )

    def _longest(self, group: Group) -> int:
        return max((self.graph.size(each.extent) for each in group.columns), default=1)


def _fits_a_loop_over_rows(group: Group) -> bool:
    within = [node for node in group.collectives if node.detail[1] != group.row]
    simple = all(node.dtype is f32 and not node.detail[0].startswith("arg") for node in within)
    short = all(isinstance(each.extent, int) and each.extent <= LONGEST_IN_BLOCK for each in group.columns)
    return simple and short and len(within) <= LOOP_FIELDS


def _whole(size: Size, by: Size) -> Size:
    result = quotient(size, by)
    assert result is not None
    return result


def _by_row_and_column(element: Variable, offset: Index, row: Variable, along: Variable) -> Index | None:
    """The element in terms of a row and a column, such that `offset` is the row. None if `offset` is not some of the
    element's digits in any order."""
    digits = [digit for digit, _ in offset.terms if digit and digit.source == element and digit.extent]
    extents = tuple(digit.extent or 1 for digit in digits)
    if numel(extents) != row.extent or offset != flatten([Index.of([(digit, 1)]) for digit in digits], extents):
        return None
    position = Index()
    for digit, index in zip(digits, unflatten(row.index, extents), strict=True):
        position += index * digit.divisor
    digits.sort(key=lambda digit: (len(names_of(digit.divisor)), factor_of(digit.divisor)))
    starts: list[Size] = [1, *(digit.divisor * (digit.extent or 1) for digit in digits)]
    gaps = [
        quotient(stop, start)
        for start, stop in zip(starts, [*(d.divisor for d in digits), element.extent], strict=True)
    ]
    if None in gaps:
        return None
    for start, index in zip(starts[::-1], unflatten(along.index, tuple(gap or 1 for gap in gaps[::-1])), strict=True):
        position += index * start
    return position


def _row_length(graph: Graph, element: Variable, offsets: Sequence[Index]) -> Size:
    """The shortest useful length at which a broadcast or a slice starts again, so that columns need no division."""
    digits = itertools.chain.from_iterable(_plain_digits(offset) for offset in offsets)
    breaks = {
        size
        for digit in digits
        if digit.source == element
        for size in (digit.divisor, digit.divisor * (digit.extent or 1))
    }
    breaks |= {
        digit.divisor for offset in offsets for digit, _ in offset.digits(element) if digit.source == element.index
    }
    total = factor_of(element.extent)
    useful = [
        size for size in breaks if isinstance(size, int) and NARROWEST_ROW <= size <= WIDEST_ROW and total % size == 0
    ]
    if useful:
        return min(useful)
    dynamic = [size for size in breaks if names_of(size) and quotient(element.extent, size)]
    if long := [size for size in dynamic if graph.size(size) >= NARROWEST_DYNAMIC_ROW]:
        return min(long, key=lambda size: (graph.size(size), str(size)))
    if total < (64 if total % 8 else 8) * NARROWEST_ROW:
        return element.extent
    divisors = (size for size in range(min(total, WIDEST_ROW), NARROWEST_ROW, -1) if total % size == 0)
    return (
        total
        if total <= WIDEST_ROW
        else max(itertools.islice(divisors, 8), key=lambda size: min(size & -size, 1024), default=total)
    )


def _plain_digits(offset: Index) -> Iterator[Digit]:
    for digit, _ in offset.terms:
        if digit and isinstance(digit.source, Index):
            yield from _plain_digits(digit.source)
        elif digit:
            yield digit
