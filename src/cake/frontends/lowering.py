"""From tensors to elements: what a node holds at an offset, as a graph without views whose nodes have no shape.

Besides constants and elementwise operations, such a graph has these.

| `op` | `inputs` | `detail` |
|---|---|---|
| `load` | The values in the offset that were read from tensors. | (tensor, offset) |
| `index` | The same. | An `Index`, as an i32. |
| `accumulate`, `scan` | The value, and any weights of a `sumexp`. | (kind, the variable that it runs along) |
| `result` | An `accumulate`. | The name of one of its fields. |
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence

from cake.frontends import graph as g
from cake.frontends.formulas import computed_as
from cake.frontends.graph import Node
from cake.frontends.indexing import Digit, Index, Variable, flatten, through_view, unflatten
from cake.frontends.intervals import as_i32, narrowed
from cake.frontends.sizes import Size, factor_of, numel
from cake.ir.dtypes import boolean, f32, i32

COLLECTIVE = ("reduce", "scan")


def column(extent: Size) -> Variable:
    """All work along rows of one length shares a variable, so that equal loads are one node."""
    return Variable("col", extent)


class Lowering:
    """`stored` nodes are loaded. So is a reduction, unless it has one result for each `row` and `fuses` accepts it.

    `equal` gives the node to compute in place of each.
    """

    def __init__(
        self,
        stored: Container[Node],
        equal: Callable[[Node], Node],
        row: Variable | None = None,
        fuses: Callable[[Node], bool] = lambda _: False,
    ) -> None:
        self.stored, self.equal, self.row, self.fuses = stored, equal, row, fuses
        self._known: dict[tuple[Node, Index], Node] = {}

    def __call__(self, node: Node, offset: Index) -> Node:
        if (node, offset) not in self._known:
            value = self._known[node, offset] = self._element(node, offset)
            value.name = value.name or node.name
        return self._known[node, offset]

    def given(self, node: Node, offset: Index, value: Node) -> None:
        """The kernel computes this element in its own way."""
        self._known[node, offset] = value

    def _element(self, node: Node, offset: Index) -> Node:
        if node in self.stored:
            return _load(node, offset)
        if (equal := self.equal(node)) is not node:
            return self(equal, offset)
        if node.op == "constant":
            return g.constant(node.detail, (), node.dtype)
        if node.op == "iota":
            return converted(_index(offset), node)
        if node.op in g.VIEWS:
            return self(node.inputs[0], through_view(node, offset))
        if node.op == "cat":
            return self._cat(node, offset)
        if node.op == "gather":
            source, *indices = node.inputs
            at = [_as_index(self(index, offset), extent) for index, extent in zip(indices, source.shape, strict=True)]
            return self(source, flatten(at, source.shape))
        if node.op == "reduce" and self._is_fused(node, offset):
            return self.reduction(node, offset)
        if node.op not in g.ELEMENTWISE:
            return _load(node, offset)
        operands = [self(operand, offset) for operand in node.inputs]
        return narrowed(
            converted(operands[0], node) if node.op == "cast" else g.make(node.op, operands, (), node.dtype)
        )

    def _is_fused(self, node: Node, offset: Index) -> bool:
        return bool(
            self.row and numel(node.shape) == self.row.extent and offset.variables <= {self.row} and self.fuses(node)
        )

    def reduction(self, node: Node, offset: Index, field: str = "value") -> Node:
        (source,), (kind, axes) = node.inputs, node.detail
        along = column(numel(source.shape[axis] for axis in axes))
        at = unflatten(offset, node.shape)
        for axis, index in zip(axes, unflatten(along.index, tuple(source.shape[axis] for axis in axes)), strict=True):
            at[axis] = index
        value = self(source, flatten(at, source.shape))
        state = accumulate(kind, value, along)
        if kind.startswith("arg") and field == "extreme":
            return _result(state)
        if kind.startswith("arg"):
            return converted(g.make("result", [state], (), i32, "position"), node)
        return converted(_result(state, field), node)

    def _cat(self, node: Node, offset: Index) -> Node:
        at, axis, start = unflatten(offset, node.shape), node.detail, 0
        position, pieces, is_padding = at[axis], [], sum(piece.op != "constant" for piece in node.inputs) == 1
        for piece in node.inputs:
            stop = start + factor_of(piece.shape[axis])
            if not (position.within(-1 << 40, start) or position.within(stop, 1 << 40)):
                # The remainder keeps the load inside the piece where another piece is chosen.
                at[axis] = divmod(position + -start, stop - start)[1]
                if is_padding and not at[axis].is_plain and not (position + -start).within(0, stop - start):
                    at[axis] = Index.of([(Digit(position + -start, 1, stop - start, is_padded=True), 1)])
                pieces.append((stop, self(piece, flatten(at, piece.shape))))
            start = stop
        value = pieces[-1][1] if pieces else g.constant(0, (), node.dtype)
        for stop, earlier in reversed(pieces[:-1]):
            value = g.make("where", [g.elementwise("lt", _index(position), stop), earlier, value], (), node.dtype)
        return value


def converted(value: Node, like: Node) -> Node:
    same = computed_as(value.dtype) is computed_as(like.dtype)
    return value if same else g.make("cast", [value], (), like.dtype)


def accumulate(kind: str, value: Node, along: Variable) -> Node:
    if value.dtype is boolean or (value.dtype.is_integer and value.dtype.bits < 32):
        value = g.cast(value, i32)
    return g.make("accumulate", [value], (), computed_as(value.dtype), (kind, along))


def _result(state: Node, field: str = "value") -> Node:
    return g.make("result", [state], (), state.dtype, field)


def data_in(offset: Index) -> list[Node]:
    return [each.data for each in sorted(offset.variables, key=repr) if each.data]


def _load(tensor: Node, offset: Index) -> Node:
    return g.make("load", data_in(offset), (), tensor.dtype, (tensor, offset))


def _index(offset: Index) -> Node:
    if not offset.variables and len(offset.terms) < 2 and offset.is_plain:
        return g.constant(offset.terms[0][1] if offset.terms else 0, (), i32)
    return g.make("index", data_in(offset), (), i32, offset)


def _as_index(value: Node, extent: Size) -> Index:
    inner = value.inputs[0] if value.op == "cast" else value
    if inner.op == "index":
        return inner.detail
    if inner.op == "constant" and inner.dtype.is_integer:
        return Index() + inner.detail
    return Variable("index", extent, as_i32(value)).index


def nodes_of(op: str, roots: Iterable[Node]) -> list[Node]:
    return [node for node in g.ordered(roots) if node.op == op]


def dependence(roots: Iterable[Node], row: Variable) -> dict[Node, frozenset[Variable]]:
    """The loop variables with which each value changes."""
    found: dict[Node, frozenset[Variable]] = {}
    for node in g.ordered(roots):
        offset = node.detail[1] if node.op == "load" else node.detail if node.op == "index" else Index()
        own = frozenset(each for each in offset.variables if not each.data)
        found[node] = own.union(*(found[operand] for operand in node.inputs))
        if node.op == "accumulate":
            found[node] = frozenset({row})
        elif node.op == "scan":
            found[node] |= {row, node.detail[1]}
    return found


def levels(roots: Iterable[Node]) -> dict[Node, int]:
    """How many reductions must finish, one after another, before each value is known."""
    found: dict[Node, int] = {}
    for node in g.ordered(roots):
        found[node] = max((found[operand] for operand in node.inputs), default=0) + (node.op == "accumulate")
    return found


def online(roots: Sequence[Node]) -> list[Node]:
    """The roots with one pass for max(x) and sums of exp(x - max(x)), and one for sum(x) and sum((x - mean(x))²)."""
    joint: dict[Node, tuple[str, Node, Variable, str]] = {}
    weights: dict[tuple[str, Node], list[Node]] = defaultdict(list)
    level = levels(roots)
    for second in nodes_of("accumulate", roots):
        term, (kind, along) = second.inputs[0], second.detail
        if kind != "sum" or second.dtype is not f32 or term.op not in ("exp", "mul"):
            continue
        if term.inputs[0].op == "sub" and len(set(term.inputs)) == 1 and term.op == "mul":
            x, centre = term.inputs[0].inputs
            if _is_mean(centre, total := accumulate("sum", x, along)):
                joint |= {total: ("moments", x, along, "total"), second: ("moments", x, along, "value")}
            continue
        power, *weight = term.inputs if term.op == "mul" else [term]
        if power.op == "exp" and power.inputs[0].op == "sub" and not any(level[each] for each in weight):
            x, centre = power.inputs[0].inputs
            if centre is _result(peak := accumulate("max", x, along)):
                field = f"weighted[{len(weights['sumexp', x])}]" if weight else "value"
                joint |= {peak: ("sumexp", x, along, "peak"), second: ("sumexp", x, along, field)}
                weights["sumexp", x] += weight
    new: dict[Node, Node] = {}
    for node in g.ordered(roots):
        if node.op == "result" and node.inputs[0] in joint:
            kind, x, along, field = joint[node.inputs[0]]
            new[node] = _result(g.make("accumulate", [new[x], *weights[kind, x]], (), f32, (kind, along)), field)
        elif node.op in ("load", "index"):
            new[node] = node
        else:
            new[node] = g.make(node.op, [new[operand] for operand in node.inputs], (), node.dtype, node.detail)
        new[node].name = new[node].name or node.name
    return [new[root] for root in roots]


def _is_mean(node: Node, total: Node) -> bool:
    if node.op != "div" or node.inputs[0] is not _result(total):
        return False
    return node.inputs[1].op == "constant" and node.inputs[1].detail == total.detail[1].extent
