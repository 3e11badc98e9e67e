"""Writes a group as a schedule over `cake.helpers.rows`."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from cake.frontends import graph as g
from cake.frontends.accesses import (
    Access,
    Vector,
    accesses,
    coordinates,
    holds_through_runs,
    pattern,
    slab_tensors,
    staged_tensors,
    text_of,
    varying_data,
    vectors,
    view_for,
    width,
    windows,
)
from cake.frontends.formulas import Formulas, computed_as, converted, filled, widened
from cake.frontends.graph import Graph, Node
from cake.frontends.indexing import Index, Variable, unflatten
from cake.frontends.lowering import column, dependence, levels, nodes_of, online
from cake.frontends.partition import Group, Store
from cake.frontends.sizes import names_of
from cake.frontends.source import Body, Kernel, Operand, call_text, tuple_text, type_name
from cake.frontends.tilings import Tiling

_ACCUMULATORS = {
    **{"sum": ("Sum", "total"), "prod": ("Prod", "product"), "max": ("Max", "largest"), "min": ("Min", "least")},
    **{"argmax": ("ArgMax", "best"), "argmin": ("ArgMin", "best")},
    **{"sumexp": ("SumExp", "exps"), "moments": ("Moments", "moments")},
}
"""For each kind of reduction, its class and a name for an instance."""
LONGEST_EARLY_LOAD = 8192
"""Longer vectors that all rows share are loaded where they are used, to save registers."""


def row_kernel(graph: Graph, group: Group, tiling: Tiling, in_place: Mapping[Node, Node] | None = None) -> Kernel:
    """`in_place` gives, for results that take an argument's memory, the argument."""
    if tiling.online:
        values = online(group.values)
        group = replace(group, stores=tuple(replace(s, value=v) for s, v in zip(group.stores, values, strict=True)))
    return _Writer(graph, group, tiling, in_place or {}).kernel()


def can_overwrite(group: Group, tiling: Tiling, old: Node, new: Node) -> bool:
    """Whether each element of `old` is only read by the thread that writes its place in `new`, and before that."""
    stores = [store for store in group.stores if store.target is new]
    if len(stores) > 1 and not tiling.held:
        return False
    if group.transposed or tiling.slabs or not all(store.along and store.value.op != "accumulate" for store in stores):
        return False
    values = online(group.values) if tiling.online else group.values
    level = levels(values)
    is_last = all(
        level[x] == max(level.values()) for x, store in zip(values, group.stores, strict=True) if store in stores
    )
    read = {each.offset for each in accesses(group) if each.tensor is old}
    return (
        read <= {store.offset for store in stores}
        and len({store.along for store in stores}) == 1
        and (tiling.held or is_last)
    )


def _elements(vector: str, places: Sequence[int]) -> list[str]:
    """As arguments: one slice if they are evenly spaced."""
    steps = {after - before for before, after in itertools.pairwise(places)}
    if len(steps) != 1 or not (step := steps.pop()):
        return [f"{vector}[{place}]" for place in places]
    stop = places[-1] + (1 if step > 0 else -1)
    return [f"*{vector}[{places[0]}:{stop if stop >= 0 else ''}{f':{step}' * (step != 1)}]"]


class _Writer:
    def __init__(self, graph: Graph, group: Group, tiling: Tiling, in_place: Mapping[Node, Node]) -> None:
        self.graph, self.group, self.tiling = graph, group, tiling
        classes = [name for name, _ in _ACCUMULATORS.values()]
        self.body = Body(
            *graph.example,
            *tiling.tunables,
            *classes,
            "Rows",
            "Columns",
            "Staged",
            "Slab",
            "rows",
            "row",
            "columns",
            "col",
        )
        self.team = "columns" if group.transposed else "rows"
        self.depends, self.level = dependence(group.values, group.row), levels(group.values)
        self.widths = {each: width(graph, group, each) for each in ([group.row] if group.transposed else group.columns)}
        self.spans = {each: self.body.names.fresh("cols") for each in self.widths}
        self.operands: dict[Node, Operand] = {}
        for tensor in (each for each in (*group.reads, *group.writes) if each not in in_place.values()):
            old = in_place.get(tensor)
            shape = view_for(tensor, [each.offset for each in accesses(group) if each.tensor in (tensor, old)])
            name = self.body.names.fresh(self._name_of(tensor))
            self.operands[tensor] = Operand(name, tensor, shape, tensor in group.writes, in_place=bool(old))
        self.operands |= {old: self.operands[new] for new, old in in_place.items()}
        self.accumulators: dict[Node, str] = {}
        self.loaded: dict[Node, str] = {}
        self.formulas = Formulas(self.body, group.values, self._leaf, graph.is_coarse)
        self.widened: set[str] = set()
        self.staged: dict[Access, str] = {}
        self.slabs: dict[Node, str] = {}
        self.vectors: dict[Vector, str] = {}
        self.picks: dict[Access, list[tuple[Vector, int]]] = {}
        for along, how in self.widths.items():
            found = vectors(group, self._irregular(along), along, how.run)
            uses = Counter(vector for picks in found.values() for vector, _ in picks)
            self.picks |= {load: picks for load, picks in found.items() if any(uses[vector] > 1 for vector, _ in picks)}
        self._load_windows_whole()
        self.last_pass = True

    def _load_windows_whole(self) -> None:
        single = [load for along, how in self.widths.items() if how.run == 1 for load in self._irregular(along)]
        for tensor in self.group.reads:
            loads = [each for each in accesses(self.group) if each.tensor is tensor]
            if not self.operands[tensor].written and set(loads) <= set(single) and (found := windows(loads)):
                shape, picks = found
                # A single line is better loaded in the aligned vectors that it has.
                if picks[loads[0]][0][0].lines > 1 or self.picks.keys().isdisjoint(loads):
                    self.operands[tensor] = replace(self.operands[tensor], shape=shape)
                    self.picks |= picks

    def _irregular(self, along: Variable) -> list[Access]:
        """The loads that may share vectors: their runs are neither one vector of their own nor one repeated element."""
        how, found = self.widths[along], []
        for load in (Access(*node.detail) for node in nodes_of("load", self.group.values)):
            if along in load.offset.variables and how.aligned and not varying_data(self.group, load.offset, along):
                kind = pattern(load.offset, self.operands[load.tensor].shape, along, how)
                is_shifted = kind == "contiguous" and load.offset.aligned_run(along) % how.run
                found += [load] * bool(how.run == 1 or kind == "scattered" or is_shifted)
        return found

    def _name_of(self, tensor: Node) -> str:
        outputs = (
            name for name, node in self.graph.outputs.items() if tensor in (node, *node.inputs[: node.op == "reshape"])
        )
        return next(outputs, tensor.name or (tensor.detail[0] if tensor.op == "reduce" else "temporary"))

    def kernel(self) -> Kernel:
        group = self.group
        across_rows = [store for store in group.stores if store.value.op == "accumulate"]
        self.body.line(f"{self.team} = {self._team()}")
        entered = self.spans[group.row] if group.transposed else "" if group.blocks else "row"
        with self.body.block(f"with {self.team}" + f" as {entered}" * bool(entered)):
            for along in group.columns if self.tiling.held else ():
                self.body.line(f"{self.spans[along]} = rows.span({self._span_arguments(along)})")
            for store in across_rows:
                self._declare(store.value, store.along)
            with ExitStack() as loop:
                if across_rows:
                    loop.enter_context(self.body.block("for row in rows.each()"))
                self._passes([store for store in group.stores if store not in across_rows])
                for store in across_rows:
                    added = self.formulas.traced(store.value.inputs[0])
                    self.body.line(f"{self.accumulators[store.value]}.add_each({added}, row)")
            for store in across_rows:
                self._store(store, f"{self.accumulators[store.value]}.value")
            if written := [name for tensor, name in self.slabs.items() if tensor in group.writes]:
                self.body.line("\n".join(["rows.role.sync()", *(f"{name}.flush()" for name in written)]))
        used = sorted({_ACCUMULATORS[node.detail[0]][0] for node in self.accumulators})
        imports = [f"from cake.helpers.accumulators import {name}" for name in used]
        helpers = [self.team.title(), *["Staged"] * bool(self.staged), *["Slab"] * bool(self.slabs)]
        imports.append(f"from cake.helpers.rows import {', '.join(helpers)}")
        name = ("reduce_" if group.collectives else "map_") + self.team
        text = "\n".join(self.body.lines)
        tunables = {key: choices for key, choices in self.tiling.tunables.items() if key in text}
        options = {"blocks_per_sm": self.tiling.blocks_per_sm} if self.tiling.blocks_per_sm > 1 else {}
        summary = f"{self.tiling.title[0].upper()}{self.tiling.title[1:]}."
        return Kernel(name, summary, list(dict.fromkeys(self.operands.values())), self.body, tunables, options, imports)

    def _team(self) -> str:
        group, tiling = self.group, self.tiling
        parts = f", parts={group.parts}" * (group.parts > 1)
        if group.transposed:
            run = self.widths[group.row].run
            return f"Columns({group.row.extent}, run={run}, runs=runs, across=across, down=down{parts})"
        if group.share:
            parts += ", threads=32"
        elif tiling.cluster > 1:
            parts = f", parts={tiling.cluster}, clustered=True"
        elif tiling.held and "runs" in tiling.tunables:
            along = max(group.columns, key=lambda each: self.graph.size(each.extent))
            parts = f", parts=cake.cdiv({along.extent}, lanes * runs * {self.widths[along].run})"
        parts += ", threads=threads" * ("threads" in tiling.tunables)
        return f"Rows({group.row.extent}, lanes=lanes{parts}{f', blocks={group.blocks}' * bool(group.blocks)})"

    def _span_arguments(self, along: Variable) -> str:
        run, aligned = self.widths[along]
        counted = not self.tiling.held or bool(names_of(along.extent))
        share = f", {self.group.share}" * bool(self.group.share)
        return f"{along.extent}{share}, run={run}" + ", runs=runs" * counted + ", aligned=False" * (not aligned)

    def _passes(self, stores: Sequence[Store]) -> None:
        """Each pass stores what is known so far, and feeds the reductions that need no more than that."""
        states = [node for node in nodes_of("accumulate", self.group.values) if node.detail[1] != self.group.row]
        self._stage()
        self._fill_slabs()
        self._load_early(self.group.values)
        self._prefetch()
        if self.staged:
            self.body.line("rows.wait_for_staged()")
        last = (
            max(self.level[node] for node in (*states, *(store.value for store in stores))) if states or stores else 0
        )
        for level in range(last + 1):
            ready = [store for store in stores if self.level[store.value] == level]
            fed = [state for state in states if self.level[state] == level + 1]
            later = [store for store in stores if self.level[store.value] > level and store.along]
            self.last_pass = self.tiling.held or not (later or any(self.level[state] > level + 1 for state in states))
            for state in (*fed, *nodes_of("scan", (store.value for store in ready))):
                self._declare(state, self.group.row if self.group.transposed else None)
            for along in (None, *self.group.columns):
                written = [store for store in ready if store.along == along]
                adding = [state for state in fed if state.detail[1] == along]
                roots = [*(store.value for store in written), *(x for state in adding for x in state.inputs)]
                with self._pass(along, roots):
                    for state in adding:
                        self._add(state)
                    for store in written:
                        self._store(store, self._stored_text(store))
            if fed:
                self.body.line(f"{self.team}.combine({', '.join(self.accumulators[state] for state in fed)})")

    @contextmanager
    def _pass(self, along: Variable | None, roots: Sequence[Node]) -> Iterator[None]:
        if self.tiling.held or not along or not roots:
            yield
            return
        outer, loaded, fetched = self.formulas, dict(self.loaded), dict(self.vectors)
        fixed = {node for node in self.depends if along not in self.depends[node] and node.op != "constant"}
        for node in g.ordered(roots, fixed):
            if node in fixed:
                text = outer(node)
                outer.known[node] = (
                    text if text.replace(".", "").isidentifier() else self.body.let(node.name or "t", text)
                )
        share = self.group.share
        if self.group.transposed:
            header = f"for row in columns.{f'stretch({along.extent}, {share})' if share else f'each({along.extent})'}"
        else:
            header = f"for {self.spans[along]} in rows.{'stretch' if share else 'sweep'}({self._span_arguments(along)})"
        with self.body.block(header):
            self.formulas = Formulas(
                self.body, roots, lambda node: outer(node) if node in fixed else self._leaf(node), outer.coarse, fixed
            )
            for load in g.ordered(roots, fixed):
                if load.op == "load" and load not in fixed:
                    self._load(load)
            yield
        self.formulas, self.loaded, self.vectors = outer, loaded, fetched

    def _load_early(self, roots: Sequence[Node]) -> None:
        """Start every load that can be started, so that their latencies overlap."""
        for load in sorted(nodes_of("load", roots), key=lambda load: (bool(load.inputs), -len(self.depends[load]))):
            along = self.depends[load] - {self.group.row}
            is_shared = self.group.row not in self.depends[load] and self.group.row.extent != 1
            is_long = any(self.graph.size(each.extent) > LONGEST_EARLY_LOAD for each in along)
            if not self.level[load] and (not along or (self.tiling.held and not (is_shared and is_long))):
                self._load(load)

    def _stage(self) -> None:
        for tensor in staged_tensors(self.graph, self.group) if self.tiling.staged else ():
            name, along = self.operands[tensor].name, column(self.operands[tensor].shape[1])
            options = self._span_arguments(along).partition(", ")[2]
            whole_row = Access(tensor, self.group.row.index * along.extent + along.index)
            self.staged[whole_row] = self.body.let(f"{name}_row", f"Staged(rows, {name}, {options})")

    def _fill_slabs(self) -> None:
        for tensor in slab_tensors(self.graph, self.group) if self.tiling.slabs else ():
            name = self.operands[tensor].name
            self.operands[tensor] = replace(
                self.operands[tensor], shape=(self.group.row.extent, self.group.columns[0].extent)
            )
            self.slabs[tensor] = self.body.let(f"{name}_rows", f"Slab(rows, {name})")
        if read := [name for tensor, name in self.slabs.items() if tensor not in self.group.writes]:
            self.body.line("\n".join([*(f"{name}.fill()" for name in read), "rows.role.sync()"]))

    def _prefetch(self) -> None:
        rows = [(self.group.row.extent, along.extent) for along in self.group.columns]
        whole = [each.name for each in self.operands.values() if each.shape in rows and not each.written]
        if whole and "rows_ahead" in self.tiling.tunables:
            with self.body.block("if rows_ahead"):
                for name in whole:
                    self.body.line(f"rows.prefetch({name}, row + rows_ahead)")

    def _declare(self, state: Node, per_element_of: Variable | None) -> None:
        kind, hint = _ACCUMULATORS[state.detail[0]]
        arguments = [] if kind in ("SumExp", "Moments") else [type_name(computed_as(state.dtype))]
        arguments += [f"{self.spans[per_element_of]}.layout"] if per_element_of else []
        arguments += [f"weights={len(state.inputs) - 1}"] * (len(state.inputs) > 1)
        self.accumulators[state] = self.body.let(hint, f"{kind}({', '.join(arguments)})")

    def _add(self, state: Node) -> None:
        name, (value, *weights) = self.accumulators[state], map(self.formulas.traced, state.inputs)
        if self.group.transposed:
            self.body.line(f"{name}.add_each({', '.join([value, 'row', *weights])})")
        else:
            self.body.line(f"{name}.add({', '.join([value, self.spans[state.detail[1]], *weights])})")

    def _leaf(self, node: Node) -> str:
        if node.op == "load":
            name = self._load(node)
            return name if name in self.widened else widened(name, node.dtype)
        if node.op == "index":
            along = self._vector_variable(node.detail)
            return text_of(node.detail, self._namer(f"{self.spans[along]}.index" if along else None))
        if node.op == "result":
            name = self.accumulators[node.inputs[0]]
            return f"{name}.mean * {name}.count" if node.detail == "total" else f"{name}.{node.detail}"
        name = self.accumulators[node]
        if self.group.transposed:
            self._add(node)
            return f"{name}.value"
        return f"{name}.scan({self.formulas.traced(node.inputs[0])}, {self.spans[node.detail[1]]})"

    def _vector_variable(self, offset: Index) -> Variable | None:
        """The variable along which this is a tile, if it is one."""
        moving = {v for each in offset.variables for v in (self.depends[each.data] if each.data else [each])}
        return next((each for each in self.spans if each in moving), None)

    def _namer(self, vector: str | None, given: dict[Variable, str] | None = None) -> Callable[[Variable], str]:
        def name(variable: Variable) -> str:
            if variable.data:
                return (given or {}).get(variable) or self.formulas.traced(variable.data)
            if variable.name in ("part", "block"):
                return f"{self.team}.{variable.name}"
            return vector or "col" if variable in self.spans else "row"

        return name

    def _place(self, access: Access, along: Variable | None) -> tuple[str, list[str]]:
        """The access's pattern, and the arguments that say where it lies."""
        shape = self.operands[access.tensor].shape
        data = varying_data(self.group, access.offset, along) if along else []
        tiles = [self.formulas.traced(each.data) for each in data if each.data]
        given = {each: self.body.names.fresh("at") for each in data}
        at = [text_of(index, self._namer(None, given)) for index in unflatten(access.offset, shape)]
        reading = access.tensor not in self.group.writes
        if not along:
            return "scalar", [f"at={tuple_text(at)}"]
        how, (*leading, _) = self.widths[along], unflatten(access.offset, shape)
        by_element = not all(each.data and holds_through_runs(each.data, along, how) for each in data)
        kind = "scattered" if by_element or (how.run == 1 and reading) else pattern(access.offset, shape, along, how)
        if kind == "contiguous" and at[-1] == "col" and not (data or any(along in x.variables for x in leading)):
            return kind, at[:-1]
        function = f"lambda {', '.join(['col', *given.values()])}: {tuple_text(at)}"
        if kind == "contiguous":
            return kind, [f"at={function}", *[f"indices=[{', '.join(tiles)}]"] * bool(tiles)]
        return "scattered" if data else kind, [function, *tiles]

    def _arranged(self, access: Access, span: str) -> str:
        operand = self.operands[access.tensor]
        for vector, _ in self.picks[access]:
            if vector not in self.vectors:
                at = tuple_text(text_of(index, self._namer(None)) for index in coordinates(vector.start, operand.shape))
                lines = f", lines={vector.lines}" * (vector.lines > 1)
                text = f"{span}.vector({operand.name}, lambda col: {at}, {vector.width}{lines})"
                self.vectors[vector] = self.body.let(f"{operand.name}_near", text)
        elements = [
            text
            for vector, picks in itertools.groupby(self.picks[access], key=lambda pick: pick[0])
            for text in _elements(self.vectors[vector], [place for _, place in picks])
        ]
        return call_text(f"{span}.arrange", elements, indent=24)

    def _hint(self, access: Access, along: Variable) -> list[str]:
        """Data that is touched for the last time may leave the caches first."""
        across = self.group.columns[0] if self.group.transposed else along
        elements = self.graph.size((self.group.row.extent, across.extent))
        once = self.graph.size(access.tensor.shape) >= elements
        wanted = "streaming" in self.tiling.tunables and self.last_pass and once
        return ["streaming=streaming"] * wanted

    def _load(self, node: Node) -> str:
        if node not in self.loaded:
            access = Access(*node.detail)
            tensor, along = self.operands[access.tensor].name, self._vector_variable(access.offset)
            kind, place = self._place(access, along)
            if along and access in self.staged:
                text = f"{self.staged[access]}.load({self.spans[along]})"
            elif along and access.tensor in self.slabs:
                kind, text = "contiguous", f"{self.slabs[access.tensor]}.load({self.spans[along]})"
            elif along and access in self.picks:
                kind, text = "arranged", self._arranged(access, self.spans[along])
            elif along:
                method = {"contiguous": "load", "repeated": "repeat", "scattered": "gather"}[kind]
                hint = self._hint(access, along) if kind == "contiguous" else []
                text = f"{self.spans[along]}.{method}({', '.join([tensor, *place, *hint])})"
            else:
                text = f"{tensor}.load({place[0]})"
            self.loaded[node] = self.body.let(f"{tensor}_{'tile' if along else 'value'}", text)
            if kind not in ("scalar", "contiguous"):
                self.widened.add(self.loaded[node])
        return self.loaded[node]

    def _stored_text(self, store: Store) -> str:
        value, dtype = store.value, store.target.dtype
        if value.op == "load" and value.dtype is dtype and self.loaded.get(value) not in {None, *self.widened}:
            return self.loaded[value]
        if value.dtype is dtype:
            return self.formulas.stored(value)
        return converted(self.formulas.traced(value), computed_as(value.dtype), dtype)

    def _store(self, store: Store, text: str) -> None:
        access, tensor = Access(store.target, store.offset), self.operands[store.target].name
        along = self.group.row if self.group.transposed else store.along
        kind, place = self._place(access, along)
        leads = f"{self.team}.leads" + "_part" * (self.group.parts > 1 and not self.group.transposed)
        arguments = [filled("{0}", text), *place, *[f"mask={leads}"] * (not store.along)]
        if not along:
            self.body.line(f"{tensor}.store({', '.join(arguments)})")
        elif store.target in self.slabs:
            self.body.line(f"{self.slabs[store.target]}.store({arguments[0]}, {self.spans[along]})")
        elif kind == "contiguous":
            self.body.line(f"{self.spans[along]}.store({', '.join([tensor, *arguments, *self._hint(access, along)])})")
        else:
            self.body.line(f"{self.spans[along]}.scatter({', '.join([tensor, *arguments])})")
