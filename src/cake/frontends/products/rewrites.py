"""Rewrites of a graph that let more of it join its products' kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cache

from cake.frontends import graph as g
from cake.frontends.graph import ELEMENTWISE, Graph, Node, descendants, with_change
from cake.frontends.products.axes import Mismatch, chunk_of
from cake.frontends.sizes import factor_of, numel
from cake.ir.dtypes import bf16, f16, f32

NARROWEST_PART = 64
FEWEST_TERMS = 9
"""A shorter sum leaves most of a tensor core's instruction empty."""


def prepared(graph: Graph) -> Graph:
    if not any(node.op == "product" for node in graph.nodes):
        return graph
    graph = without_tensor_cores(
        graph, lambda node: node.dtype not in (bf16, f16, f32) or node.inputs[0].shape[-1] == 1
    )
    graph = with_change(with_change(graph, _scaled_afterwards), _by_largest)
    return _with_gathers_first(_with_chunked_operands(graph, _is_chunk))


def _scaled_afterwards(node: Node) -> Node:
    """Scales a product rather than its operand, which would need a launch and, in float32, three parts."""

    def unscaled(x: Node) -> tuple[Node, float]:
        if x.op in g.VIEWS:
            source, scale = unscaled(x.inputs[0])
            return (x if scale == 1 else g.make(x.op, [source], x.shape, x.dtype, x.detail)), scale
        for source, factor in (x.inputs, x.inputs[::-1]) if x.op == "mul" else ():
            if factor.op == "constant" and isinstance(factor.detail, float) and 1e-3 < abs(factor.detail) < 1e3:
                return source, factor.detail
        return x, 1

    if node.op != "product" or node.dtype is f16:  # An unscaled product could overflow it.
        return node
    (a, of_a), (b, of_b) = map(unscaled, node.inputs)
    return node if of_a == of_b == 1 else g.elementwise("mul", g.product(a, b), of_a * of_b)


def _by_largest(node: Node) -> Node:
    """`(x != -inf).any()` as `x.max() != -inf`, which a softmax of x has at hand."""
    if node.op == "reduce" and node.detail[0] == "max" and node.inputs[0].op == "not":
        (test,) = node.inputs[0].inputs
        if test.op == "eq" and test.inputs[1].op == "constant" and test.inputs[1].detail == -math.inf:
            return g.elementwise("ne", g.reduce("max", test.inputs[0], node.detail[1]), -math.inf)
    return node


def thin_products_as_sums(graph: Graph) -> Graph | None:
    """Another form for any products with one row, one column or a few terms: memory limits them, not arithmetic."""

    def is_thin(node: Node) -> bool:
        return node.op == "product" and (1 in node.shape[-2:] or node.inputs[0].shape[-1] in range(FEWEST_TERMS))

    return without_tensor_cores(graph, is_thin) if any(map(is_thin, graph.nodes)) else None


def without_tensor_cores(graph: Graph, is_chosen: Callable[[Node], bool]) -> Graph:
    """The chosen products as sums of elementwise ones."""

    def change(node: Node) -> Node:
        if node.op != "product" or not is_chosen(node):
            return node
        dtype, last = f32 if node.dtype in (bf16, f16) else node.dtype, len(node.shape) - 1
        a, b = (g.cast(operand, dtype) for operand in node.inputs)
        b = g.permute(b, [*range(last - 1), last, last - 1])
        a, b = g.reshape(a, (*a.shape[:-1], 1, a.shape[-1])), g.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
        return g.cast(g.reshape(g.reduce("sum", g.elementwise("mul", a, b), [last + 1]), node.shape), node.dtype)

    return with_change(graph, change)


def split_products(graph: Graph) -> Graph | None:
    """Another form where a product is cut into a few unequal parts, as for q, k and v: it saves copying them out."""
    split = _with_chunked_operands(graph, _is_wide_part)
    return None if split is graph else split


def _is_chunk(node: Node) -> bool:
    try:
        return node.op == "slice" and node.detail[0] == len(node.shape) - 1 and chunk_of(node)[1] <= 4
    except Mismatch:
        return False


def _is_wide_part(node: Node) -> bool:
    is_plain = node.op == "slice" and node.detail[::2] == (len(node.shape) - 1, 1) and node.detail[1] % 8 == 0
    return is_plain and factor_of(node.shape[-1]) >= NARROWEST_PART


def _with_chunked_operands(graph: Graph, is_chunk: Callable[[Node], bool]) -> Graph:
    """Chunks of a product's columns become products of their own, which then share a tile and an epilogue."""
    users, after_product = g.users(graph.outputs.values()), descendants(graph.nodes, lambda node: node.op == "product")

    def only_chunked(node: Node, last: Node) -> bool:
        """Whether nothing but chunks of its last axis is wanted of a product and its elementwise work."""
        if node not in after_product or node.op == "product":
            return node.op != "product" or (len(users[node]) == 1 or node is last)
        passes = node.op in ELEMENTWISE or (node.op == "reshape" and node.shape[-1] == node.inputs[0].shape[-1])
        single = node is last or (len(users[node]) == 1 and node not in graph.outputs.values())
        return passes and single and all(only_chunked(operand, last) for operand in node.inputs)

    def columns(node: Node, start: int, count: int, step: int) -> Node:
        shape = (*node.shape[:-1], count)
        if node.op == "product":
            return g.product(node.inputs[0], _columns_in_memory(node.inputs[1], start, count, step))
        if node.op == "broadcast" and node.inputs[0].shape[-1] != 1:
            return g.broadcast(columns(node.inputs[0], start, count, step), shape)
        if node.op == "broadcast":
            return g.broadcast(node.inputs[0], shape)
        if node.op == "reshape" and node.shape[-1:] == node.inputs[0].shape[-1:]:
            return g.reshape(columns(node.inputs[0], start, count, step), shape)
        if node.op in ELEMENTWISE:
            return g.make(
                node.op, [columns(x, start, count, step) for x in node.inputs], shape, node.dtype, node.detail
            )
        return g.sliced(node, len(shape) - 1, start, count, step)

    for whole in graph.nodes:
        chunks = users[whole]
        wanted = (
            whole in after_product and chunks and all(map(is_chunk, chunks)) and whole not in graph.outputs.values()
        )
        if wanted and only_chunked(whole, whole):
            new = {
                chunk: columns(whole, chunk.detail[1], factor_of(chunk.shape[-1]), chunk.detail[2]) for chunk in chunks
            }
            for chunk, node in new.items():
                node.name = node.name or chunk.name
            return _with_chunked_operands(_substituted(graph, new), is_chunk)
    return graph


def _columns_in_memory(matrix: Node, start: int, count: int, step: int) -> Node:
    """Sliced below its transpose, where a kernel can take the slice as a view."""
    if matrix.op == "permute":
        return g.permute(g.sliced(matrix.inputs[0], matrix.detail[-1], start, count, step), matrix.detail)
    return g.sliced(matrix, len(matrix.shape) - 1, start, count, step)


def _substituted(graph: Graph, new: Mapping[Node, Node]) -> Graph:
    return with_change(graph, lambda node: new.get(node, node))


def _counts_along(index: Node) -> int | None:
    """The axis along which an index is 0, 1, 2 and so on, if it is."""
    while index.op == "broadcast":
        index = index.inputs[0]
    source = index.inputs[0] if index.op == "reshape" else index
    if source.op == "where" and source.inputs[0].op == "lt" and source.inputs[0].inputs[1].detail == 0:
        source = source.inputs[2] if source.inputs[0].inputs[0] is source.inputs[2] else source
    if source.op != "iota" or numel(index.shape) not in index.shape:
        return None
    return index.shape.index(numel(index.shape))


def picked_axis(node: Node) -> int | None:
    """For a gather of one element from each row along some axis, that axis."""
    if node.op != "gather":
        return None
    source, *indices = node.inputs
    spanned = [axis for axis, size in enumerate(node.shape) if size != 1]
    for picked in reversed(range(len(indices))):
        kept = [axis for axis, size in enumerate(source.shape) if size != 1 and axis != picked]
        same_sizes = [source.shape[axis] for axis in kept] == [node.shape[axis] for axis in spanned]
        if same_sizes and [_counts_along(indices[axis]) for axis in kept] == spanned and source.shape[picked] != 1:
            return picked
    return None


def _with_gathers_first(graph: Graph) -> Graph:
    """`(x - row_statistic)[target]` as `x[target] - row_statistic`, so that only the statistic needs all of x."""

    def change(gather: Node) -> Node:
        axis = picked_axis(gather)
        if axis is None:
            return gather
        nodes = g.ordered(gather.inputs[:1])
        after_product = descendants(nodes, lambda node: node.op == "product")
        late = descendants(nodes, lambda node: node.op == "reduce" and node in after_product)

        @cache
        def picked(node: Node) -> Node:
            if node.op == "constant":
                return g.constant(node.detail, gather.shape, node.dtype)
            if node.op == "broadcast" and node.inputs[0].shape[axis] == 1:
                return g.reshape(g.broadcast(node.inputs[0], g.resized(node.shape, axis, 1)), gather.shape)
            if node.op in ELEMENTWISE and node in late:
                return g.make(node.op, [picked(x) for x in node.inputs], gather.shape, node.dtype, node.detail)
            return g.gather(node, gather.inputs[1:])

        return picked(gather.inputs[0])

    return with_change(graph, change)
