"""How a kernel sees each tensor, how wide its accesses can be, and their coordinates as text."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cake.frontends.formulas import filled
from cake.frontends.graph import Graph, Node
from cake.frontends.indexing import Digit, Index, Variable, unflatten
from cake.frontends.lowering import column, dependence, nodes_of
from cake.frontends.partition import Group
from cake.frontends.sizes import Shape, Size, factor_of, names_of, numel, quotient

SHORTEST_UNALIGNED = 128
"""A shorter row of odd length is moved element by element."""
SHORTEST_LAST_AXIS = 8
"""A shorter axis is merged with the one before, so that one vector covers several of its rows."""
FEWEST_IN_WINDOW = 4


class Access(NamedTuple):
    tensor: Node
    offset: Index


class Width(NamedTuple):
    run: int
    aligned: bool = True


class Vector(NamedTuple):
    """Consecutive elements that a thread loads for each of its runs, from one line of the tensor or several."""

    tensor: Node
    start: Index
    width: int
    lines: int = 1


def accesses(group: Group) -> list[Access]:
    loads = [Access(*load.detail) for load in nodes_of("load", group.values)]
    return loads + [Access(store.target, store.offset) for store in group.stores]


def heavy(graph: Graph, group: Group, along: Variable) -> list[Access]:
    """The accesses that make up most of the traffic along a variable."""
    found = [each for each in accesses(group) if along in each.offset.variables]
    most = max((graph.size(each.tensor.shape) for each in found), default=0)
    return [each for each in found if 4 * graph.size(each.tensor.shape) >= most]


def width(graph: Graph, group: Group, along: Variable) -> Width:
    """How many consecutive elements a thread takes: 16 bytes of the narrowest type, if alignment allows."""
    if group.by_element:
        return Width(1)
    plain, moved = _plain_width(graph, group, along), heavy(graph, group, along)
    loads = [each for each in moved if each.tensor not in group.writes]
    if not plain.aligned or not loads or any(varying_data(group, each.offset, along) for each in accesses(group)):
        return plain
    # Strided, shifted and reversed loads can still be a few vectors, from which each thread picks its elements.
    stores = [each.offset.aligned_run(along) for each in moved if each not in loads]
    run = math.gcd(16 // max(2, min(each.tensor.dtype.size for each in moved)), factor_of(along.extent), *stores)
    if run <= plain.run:
        return plain
    needed = {vector for picks in vectors(group, loads, along, run).values() for vector, _ in picks}
    return Width(run) if 2 * len(needed) * plain.run <= len(loads) * run else plain


def _plain_width(graph: Graph, group: Group, along: Variable) -> Width:
    contiguous = [each for each in heavy(graph, group, along) if each.offset.run(along, 1) != 1]
    irregular = any(not each.offset.is_plain and each.offset.run(along, 1) == 1 for each in heavy(graph, group, along))
    if not contiguous or (irregular and len(heavy(graph, group, along)) > 2 * len(contiguous)):
        return Width(1)
    sizes = [each.tensor.dtype.size for each in contiguous]
    best = 16 // max(min(sizes), min(max(sizes), 2))
    run = math.gcd(best, factor_of(along.extent), *(each.offset.aligned_run(along) for each in contiguous))
    whole_rows = all(each.offset == group.row.index * along.extent + along.index for each in contiguous)
    is_long = bool(names_of(along.extent)) or factor_of(along.extent) >= SHORTEST_UNALIGNED
    is_odd = run < best and whole_rows and is_long and not (group.blocks or nodes_of("scan", group.values))
    how = Width(min(best, 8), aligned=False) if is_odd else Width(run)
    # Where most loads go element by element, neighbouring threads should have neighbouring elements.
    gathers = sum(_is_gathered(group, each.offset, along, how) for each in accesses(group))
    return Width(1) if gathers >= 2 * len(contiguous) and gathers > 2 else how


def is_out_of_step(graph: Graph, group: Group) -> bool:
    """Whether its odd rows go in vectors, whose columns are then not aligned in another tensor, such as a gain."""
    return not group.transposed and any(
        each.offset.run(along, 1) != 1 and each.offset != group.row.index * along.extent + along.index
        for along in group.columns
        if not width(graph, group, along).aligned
        for each in accesses(group)
    )


def _is_gathered(group: Group, offset: Index, along: Variable, how: Width) -> bool:
    if any(each.data and not holds_through_runs(each.data, along, how) for each in varying_data(group, offset, along)):
        return True
    return not how.aligned and offset.run(along, 0) == offset.run(along, 1) == 1


def varying_data(group: Group, offset: Index, along: Variable) -> list[Variable]:
    """The indices in the offset that are read from tensors, or computed, anew for each column."""
    data = {each: each.data for each in sorted(offset.variables, key=repr) if each.data}
    depends = dependence(data.values(), group.row)
    return [each for each, node in data.items() if along in depends[node]]


def holds_through_runs(value: Node, along: Variable, how: Width) -> bool:
    """Whether it is the same for all the columns of a run."""
    offsets = [*(load.detail[1] for load in nodes_of("load", [value])), *(x.detail for x in nodes_of("index", [value]))]
    return how.aligned and all(offset.run(along, 0) % how.run == 0 for offset in offsets)


def slab_tensors(graph: Graph, group: Group) -> list[Node]:
    """Where rows are short and too odd for vectors: the tensors of which the kernel only touches its own whole row."""
    if len(group.columns) != 1 or group.transposed or group.blocks or group.parts > 1 or group.row.extent == 1:
        return []
    (along,) = group.columns
    how, whole_row = width(graph, group, along), group.row.index * along.extent + along.index
    if not (isinstance(along.extent, int) and along.extent < SHORTEST_UNALIGNED and how.aligned):
        return []
    others = {each.tensor for each in accesses(group) if each.offset != whole_row}
    return [
        each.tensor
        for each in heavy(graph, group, along)
        if each.tensor not in others
        and how.run * each.tensor.dtype.size < 8
        and numel(each.tensor.shape) == group.row.extent * along.extent
    ]


def staged_tensors(graph: Graph, group: Group) -> list[Node]:
    """Those of which the kernel reads one whole row for each of its own, in pieces that `cp.async` can copy."""
    found, longest = [], max(graph.size(each.extent) for each in group.columns)
    for tensor in group.reads:
        offsets = [each.offset for each in accesses(group) if each.tensor is tensor]
        for along in (each for each in group.columns if 4 * graph.size(each.extent) >= longest):
            is_whole = group.row.index * along.extent + along.index in offsets and not names_of(along.extent)
            fits = view_for(tensor, offsets) == (group.row.extent, along.extent)
            found += [tensor] * (is_whole and fits and width(graph, group, along).run * tensor.dtype.size % 16 == 0)
    return found


def view_for(tensor: Node, offsets: Sequence[Index], *more: int) -> Shape:
    """A shape with an axis for each stride in the offsets, and `more`, as far as that needs no further division."""
    total = numel(tensor.shape)
    steps = {stride * (-1) ** (factor_of(stride) < 0) for offset in offsets for digit, stride in offset.terms if digit}
    steps |= set(more)
    digits = {digit for offset in offsets for digit, stride in offset.terms if stride == 1}
    shape: list[Size] = []
    for step in sorted(steps, key=lambda step: (len(names_of(step)), factor_of(step), str(step))):
        extent, rest = quotient(step, numel(shape)), quotient(total, step)
        if isinstance(step, int) and step < SHORTEST_LAST_AXIS and Digit(column(step), 1, step) not in digits:
            continue
        if extent not in (None, 1) and rest not in (None, 1) and all(_divides_simply(each, step) for each in offsets):
            shape.insert(0, extent or 1)
    return (quotient(total, numel(shape)) or 1, *shape)


def _divides_simply(offset: Index, step: Size) -> bool:
    before = {digit for digit, _ in offset.terms}
    low = [digit for digit, stride in divmod(offset, step)[1].terms if digit not in before]
    return all(
        not digit or (isinstance(digit.source, Variable) and factor_of(digit.extent or 1) % 16 == 0) for digit in low
    )


def text_of(index: Index, name: Callable[[Variable], str]) -> str:
    def digit_text(digit: Digit) -> str:
        text = name(digit.source) if isinstance(digit.source, Variable) else text_of(digit.source, name)
        text = text if digit.divisor == 1 else filled("{0} // {1}", text, str(digit.divisor))
        return filled("{0} % {1}", text, str(digit.extent)) if digit.wraps else text

    total = ""
    for digit, stride in index.terms:
        negative = bool(total) and factor_of(stride) < 0
        size = str(stride * -1 if negative else stride)
        term = size if not digit else digit_text(digit) if size == "1" else filled("{0} * {1}", digit_text(digit), size)
        total = filled("{0} - {1}" if negative else "{0} + {1}", total, term) if total else term
    return total or "0"


def pattern(offset: Index, shape: Shape, along: Variable, how: Width) -> str:
    """`contiguous` or `repeated` within each run, or else `scattered`."""
    *leading, last = unflatten(offset, shape)

    def holds(index: Index, stride: int) -> bool:
        length = index.run(along, stride)
        return length == 0 or how.run == 1 or (how.aligned and length % how.run == 0)

    if not all(holds(index, 0) for index in leading):
        return "scattered"
    return "contiguous" if holds(last, 1) else "repeated" if holds(last, 0) else "scattered"


def _constant(offset: Index) -> int:
    return sum(n for digit, n in offset.terms if not digit and isinstance(n, int))


def windows(loads: Sequence[Access]) -> tuple[Shape, dict[Access, list[tuple[Vector, int]]]] | None:
    """If a tensor's loads fill rectangles, as a pool's do: a view in which each is one tile, and their places in those.

    A tile's elements share their address and most of their bounds check, which are most of the cost of a gather.
    """
    tensor, at = loads[0].tensor, {_constant(load.offset.into_padding()): load.offset for load in loads}
    starts = sorted(each for each in at if each - 1 not in at)
    shape, found = view_for(tensor, [*at.values()], *(start - starts[0] for start in starts[1:2])), {}
    pitch = shape[-1]
    if not (FEWEST_IN_WINDOW <= len(at) == len(loads) and len(shape) > 1 and isinstance(pitch, int)):
        return None
    for first in (each for each in starts if each - pitch not in at):
        across = next(n for n in itertools.count() if first + n not in at)
        down = next(n for n in itertools.count() if first + n * pitch not in at)
        *leading, line, col = coordinates(at[first], shape)
        for place, (i, j) in enumerate(itertools.product(range(down), range(across))):
            offset = at.get(first + i * pitch + j)
            if offset is None or coordinates(offset, shape) != [*leading, line + i, col + j]:
                return None
            found[Access(tensor, offset)] = [(Vector(tensor, at[first], across, down), place)]
    return (shape, found) if len(found) == len(loads) else None


def coordinates(offset: Index, shape: Shape) -> list[Index]:
    """Of a load. In padding they may lie outside the tensor, where nothing is read."""
    return [index.into_padding() for index in unflatten(offset, shape)]


def vectors(group: Group, loads: Iterable[Access], along: Variable, run: int) -> dict[Access, list[tuple[Vector, int]]]:
    """For each step of a run, the aligned vector that has the load's element and its place there. Loads share them."""
    first = Index.of([(Digit(along, run, quotient(along.extent, run)), run)])
    found: dict[Access, list[tuple[Vector, int]]] = {}
    places: dict[Vector, set[int]] = defaultdict(set)
    for load in loads:
        tensor, found[load] = load.tensor, []
        row = view_for(tensor, [each.offset for each in accesses(group) if each.tensor is tensor])[-1]
        for step in range(run):
            offset = load.offset.substituted(along, first + step)
            constant = _constant(offset)
            strides = (factor_of(stride) for _, stride in (offset + -constant).terms)
            widest = math.gcd(16 // tensor.dtype.size, factor_of(row), *strides)
            found[load].append((Vector(tensor, offset + -(constant % widest), widest), constant % widest))
            places[found[load][-1][0]].add(constant % widest)

    def narrowest(vector: Vector, place: int) -> tuple[Vector, int]:
        count = 1 << (min(places[vector]) ^ max(places[vector])).bit_length()
        return Vector(vector.tensor, vector.start + (place - place % count), count), place % count

    return {load: [narrowest(*pick) for pick in picks] for load, picks in found.items()}
