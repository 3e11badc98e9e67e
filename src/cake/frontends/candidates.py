"""Programs for a graph that differ in structure, as source files, with the most promising first."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cake.frontends import graph as g
from cake.frontends.accesses import is_out_of_step
from cake.frontends.algebra import in_one_pass
from cake.frontends.graph import Graph, Node
from cake.frontends.partition import Group, Partition, launch_order
from cake.frontends.products.plans import product_plans
from cake.frontends.products.rewrites import prepared, split_products, thin_products_as_sums
from cake.frontends.row_kernels import can_overwrite, row_kernel
from cake.frontends.source import Kernel, memory_of, program_source
from cake.frontends.tilings import Tiling, tilings
from cake.targets import Target, target_named


@dataclass(frozen=True)
class Candidate:
    title: str
    source: str
    """A Python file whose one `@cake.program` has the graph's name and arguments."""


def candidates(graph: Graph, target: str) -> Iterator[Candidate]:
    """Raises `NotCovered` if there is none."""
    if graph.uncovered:
        raise graph.uncovered[0]
    graph, seen = prepared(graph), set()
    forms = [in_one_pass(graph), split_products(graph), graph, thin_products_as_sums(graph)]
    for candidate in itertools.chain.from_iterable(
        itertools.zip_longest(*(_of(form, target) for form in forms if form))
    ):
        if candidate and candidate.source not in seen:
            seen.add(candidate.source)
            yield candidate


def _of(graph: Graph, target: str) -> Iterator[Candidate]:
    graph, chip = replace(graph, outputs=_with_own_memory(graph)), target_named(target)
    plans = [(title, _completions(graph, products, chip)) for title, products in product_plans(graph, chip)]
    # Each way to do the products comes first with the best guess for the rest.
    firsts = [(title, next(rest)) for title, rest in plans]
    for title, launches in itertools.chain(firsts, ((plans[0][0], each) for each in plans[0][1])):
        launches, outputs = _with_updates(graph, launches, chip)
        rows = ", then ".join(each.tiling.title for each in launches if each.tiling)
        source = program_source(graph, outputs, [each.kernel for each in launches], target)
        yield Candidate("; ".join(filter(None, [title, rows])), source)


@dataclass(frozen=True)
class _Launch:
    """One with products has no group and no tiling."""

    kernel: Kernel
    group: Group | None = None
    tiling: Tiling | None = None


def _completions(graph: Graph, products: Sequence[Kernel], target: Target) -> Iterator[list[_Launch]]:
    """Whole programs around these kernels, in launch order. There is at least one."""
    for fuse in (True, False):
        groups = Partition(graph, target, products, fuse).groups([*map(memory_of, graph.outputs.values())])
        for chosen in itertools.islice(_tiled(graph, groups, target), None if fuse else 1):
            launches = [*map(_Launch, products), *(_Launch(row_kernel(graph, *pair), *pair) for pair in chosen)]
            yield [launches[at] for at in launch_order([each.kernel for each in launches])]


def _tiled(graph: Graph, groups: Sequence[Group], target: Target) -> Iterator[list[tuple[Group, Tiling]]]:
    """Each group with its best tiling; then odd rows without vectors; then each with its second tiling, and so on."""

    def by_element(group: Group) -> tuple[Group, Tiling]:
        tiling = tilings(graph, single := replace(group, by_element=True), target)[0]
        return single, replace(tiling, title=f"{tiling.title}, an element at a time")

    options = [[(group, tiling) for tiling in tilings(graph, group, target)] for group in groups]
    yield (best := [each[0] for each in options])
    if odd := [group for group in groups if is_out_of_step(graph, group)]:
        yield [by_element(group) if group in odd else (group, tiling) for group, tiling in best]
    for rank in range(1, max(map(len, options), default=1)):
        yield [each[rank] if rank < len(each) else each[0] for each in options]


def _with_updates(graph: Graph, launches: list[_Launch], target: Target) -> tuple[list[_Launch], dict[str, Node]]:
    """An argument's new value goes straight to its memory once the old one is not needed, or else by a last copy."""
    outputs, copies = dict(graph.outputs), []
    in_place: list[dict[Node, Node]] = [{} for _ in launches]
    for name in (each.name for each in graph.arguments if each.updated):
        old, new = graph.inputs[name], memory_of(outputs[name])
        first, *others = (at for at, each in enumerate(launches) if new in each.kernel.writes)
        readers, writer = (
            [at for at in range(first, len(launches)) if old in launches[at].kernel.reads],
            launches[first],
        )
        if (
            readers == [first]
            and not others
            and writer.group
            and writer.tiling
            and can_overwrite(writer.group, writer.tiling, old, new)
        ):
            in_place[first][new] = old
        elif readers:
            outputs[name] = g.make("cast", [new], new.shape, new.dtype, name)
            copies.append(outputs[name])
    launches = [
        replace(each, kernel=row_kernel(graph, each.group, each.tiling, pairs))
        if pairs and each.group and each.tiling
        else each
        for each, pairs in zip(launches, in_place, strict=True)
    ]
    if copies:
        copying = replace(graph, outputs=outputs)
        for group in Partition(copying, target, [each.kernel for each in launches], True).groups(copies):
            tiling = tilings(copying, group, target)[0]
            launches.append(_Launch(row_kernel(copying, group, tiling), group, tiling))
    return launches, outputs


def _with_own_memory(graph: Graph) -> dict[str, Node]:
    """The outputs, with a copy for each that is an input or an earlier output."""
    taken, outputs = set(graph.inputs.values()), {}
    for name, node in graph.outputs.items():
        outputs[name] = g.make("cast", [node], node.shape, node.dtype, name) if memory_of(node) in taken else node
        taken.add(memory_of(outputs[name]))
    return outputs
