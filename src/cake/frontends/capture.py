"""A PyTorch function or module, and example inputs, as a graph. Nothing runs, so the inputs may be on any device."""

from __future__ import annotations

import contextlib
import inspect
import io
import linecache
import operator
import re
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.fx.traceback
from torch.export.graph_signature import InputKind, OutputKind
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from cake.frontends import graph as g
from cake.frontends.aten import RULES, NeedsFixedSize, Result
from cake.frontends.aten.complex import Complex, complex_operation
from cake.frontends.aten.decompositions import decompositions
from cake.frontends.graph import Argument, Graph, Node, NotCovered
from cake.frontends.layouts import layout_of
from cake.frontends.names import Names
from cake.frontends.sizes import Dynamic, Shape, Size, names_of, numel
from cake.ir.diagnostics import Location
from cake.ir.dtypes import DType, dtype_named, f32, f64

_ON_NUMBERS = {operator.add: "add", operator.sub: "sub", operator.mul: "mul", operator.truediv: "div"}
_DIMENSION_NAMES = "BTSUVWXYZ"
_ASSIGNMENT = re.compile(r"\s*([A-Za-z]\w*) = ")


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any) -> Any:
        with torch.fx.traceback.preserve_node_meta(), _NoteLines():
            return self.function(*inputs)


class _NoteLines(torch.overrides.TorchFunctionMode):
    """Export itself only records the lines of methods named `forward`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        where = _users_line(reversed(list(traceback.walk_stack(inspect.currentframe()))))
        with torch.fx.traceback.annotate({"line": where and (where.file, where.line)}):
            return function(*args, **(kwargs or {}))


def capture(function: Callable[..., Any], inputs: Sequence[Any]) -> Graph:
    """What the graph cannot express is listed in its `uncovered`, and its signature is still complete."""
    name = Names().fresh(getattr(getattr(function, "func", function), "__name__", type(function).__name__))
    leaves, input_spec = pytree.tree_flatten(tuple(inputs))
    names = _input_names(function, inputs)
    try:
        exported, decomposed = _export(function, tuple(inputs))
    except Exception as problem:
        graph = _from_one_run(name, function, inputs, names, problem)
    else:
        graph = _Importer(decomposed, name, names, _returns_arguments(exported)).graph()
        graph.exported = exported
    graph.input_spec = input_spec
    graph.fixed_inputs = {at: leaf for at, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}
    return graph


def _export(function: Callable[..., Any], inputs: tuple[Any, ...]) -> tuple[Any, Any]:
    def leading_axes(leaf: Any) -> dict[int, Any] | None:
        if not isinstance(leaf, torch.Tensor):
            return None
        sliced = [axis for axis, pair in enumerate((layout_of(leaf) or g.Layout()).margins) if any(pair)]
        axes = (axis for axis in range(leaf.ndim - (leaf.ndim > 1)) if leaf.shape[axis] > 1 and axis not in sliced)
        return dict.fromkeys(axes, torch.export.Dim.AUTO)

    dynamic = (pytree.tree_map(leading_axes, inputs),) if inputs else None
    # One tensor passed twice would be traced as one argument, and a strided one with other operations.
    # On a GPU, attention would be traced as one of PyTorch's fused kernels.
    unfused = sdpa_kernel(SDPBackend.MATH)
    with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings(action="ignore"), unfused:
        inputs = pytree.tree_map_only(
            torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device=x.device), inputs
        )
        with contextlib.redirect_stderr(io.StringIO()):  # A trace that fails prints its partial graph.
            exported = torch.export.export(_Function(function), inputs, dynamic_shapes=dynamic, strict=False)
        return exported, exported.run_decompositions(decompositions())


def _returns_arguments(exported: Any) -> list[bool]:
    """For each result, whether it is an argument itself. After `x.copy_(y)`, decomposition no longer tells x from y."""

    def is_argument(node: Any) -> bool:
        while getattr(getattr(getattr(node, "target", None), "_schema", None), "is_mutable", False):
            node = node.args[0]
        return getattr(node, "op", "") == "placeholder"

    return [*map(is_argument, exported.graph.output_node().args[0])]


def _type_of(x: torch.Tensor) -> DType:
    """Of a part, for a complex tensor."""
    return dtype_named(str(x.dtype.to_real()))


def _argument(name: str, kind: str, origin: int | str, example: torch.Tensor, shape: Shape) -> Argument:
    return Argument(name, kind, origin, _type_of(example), shape, is_complex=example.is_complex())


def _input_names(function: Callable[..., Any], inputs: Sequence[Any]) -> list[str]:
    """A name for each leaf, after the function's own parameter."""
    try:
        parameters = list(inspect.signature(getattr(function, "forward", function)).parameters)
    except ValueError:  # PyTorch's built-in functions have no signature.
        parameters = []
    names = [*parameters, *[parameters[-1] if parameters else "x"] * len(inputs)]
    return [name for name, given in zip(names, inputs, strict=False) for _ in pytree.tree_leaves(given)]


def _users_line(stack: Iterable[tuple[FrameType, int]]) -> Location | None:
    """The innermost line outside PyTorch, among the frames that the traced function started."""
    where, inside = None, False
    for frame, line in stack:
        file = frame.f_code.co_filename
        inside = inside or frame.f_code is _Function.forward.__code__
        if inside and not file.startswith((str(Path(torch.__file__).parent), __file__)):
            where = Location(file, line)
    return where


def _from_one_run(
    name: str, function: Callable[..., Any], inputs: Sequence[Any], input_names: Sequence[str], problem: Exception
) -> Graph:
    """The signature, with fixed sizes, of a function that cannot be traced. If it is simply wrong, this raises."""
    with torch.no_grad():
        results, output_spec = pytree.tree_flatten(function(*pytree.tree_map_only(torch.Tensor, torch.clone, inputs)))
    leaves = pytree.tree_leaves(tuple(inputs))
    tensors: list[tuple[str, str, int | str, Any]] = [(input_names[at], "input", at, x) for at, x in enumerate(leaves)]
    if isinstance(function, torch.nn.Module):
        tensors += [(key, "parameter", key, x) for key, x in function.named_parameters()]
        tensors += [(key, "buffer", key, x) for key, x in function.named_buffers()]
    tensors += [("out", "output", at, x) for at, x in enumerate(results)]
    names = Names()
    arguments = tuple(
        _argument(names.fresh(hint), kind, origin, x, tuple(x.shape))
        for hint, kind, origin, x in tensors
        if isinstance(x, torch.Tensor)
    )
    depends_on_data = "DataDependent" in type(problem).__name__
    what = (
        "control flow that depends on data"
        if depends_on_data
        else f"code that torch.export cannot trace ({str(problem).strip().splitlines()[0]})"
    )
    fixed = {at: x for at, x in enumerate(results) if not isinstance(x, torch.Tensor)}
    uncovered = (NotCovered(what, _users_line(traceback.walk_tb(problem.__traceback__))),)
    return Graph(name, arguments, {}, uncovered=uncovered, output_spec=output_spec, fixed_outputs=fixed)


def _in_compound_columns(graph: Graph) -> set[str]:
    """Dimensions that only together count a product's columns, which the prover cannot follow."""
    leading = set(names_of(numel(graph.arguments[0].shape))) if graph.arguments else set()
    columns = (set(names_of(node.shape[-1])) - leading for node in graph.nodes if node.op == "product")
    return {name for names in columns if len(names) > 1 for name in names}


class _Importer:
    """Turns an exported program into a graph, fixing the sizes that cannot stay dynamic."""

    def __init__(self, exported: Any, name: str, input_names: Sequence[str], returns_argument: Sequence[bool]) -> None:
        self.exported, self.name, self.input_names = exported, name, input_names
        self.returns_argument = returns_argument
        self.placeholders = [node for node in exported.graph.nodes if node.op == "placeholder"]
        self.hints: dict[Any, int] = {}
        guards: list[Any] = []
        for node in self.placeholders:
            shape = getattr(node.meta.get("val"), "shape", ())
            for size in shape:
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self.hints[size.node.expr], guards = int(size.node.hint), size.node.shape_env.guards
        # As the rows of a gather's index must be no more than its input's: if the example's are equal, all are.
        self.same: dict[Any, Any] = {}
        for guard in guards:
            sides = [side.xreplace(self.same) for side in guard.expr.args]
            if (
                len(set(sides)) == 2
                and all(side in self.hints for side in sides)
                and len({*map(self.hints.get, sides)}) == 1
            ):
                kept, other = sorted(sides, key=list(self.hints).index)
                self.same = {symbol: kept if to == other else to for symbol, to in self.same.items()} | {other: kept}
        conditions = [guard.expr.xreplace(self.same) for guard in guards]
        free = (symbol for symbol in self.hints if symbol not in self.same and self._is_free(symbol, conditions))
        self.dynamic = {symbol: f"size{at}" for at, symbol in enumerate(free)}

    def _is_free(self, symbol: Any, conditions: Sequence[Any]) -> bool:
        """Whether the trace holds for other values, as it does not after `if len(x) > 8`."""
        trials = [{**self.hints, symbol: value} for value in (2, 3, 7, self.hints[symbol] + 1, 1 << 20)]
        mentions = [each for each in conditions if symbol in each.free_symbols]
        return all(guard.xreplace(trial) != False for guard in mentions for trial in trials)  # noqa: E712

    def graph(self) -> Graph:
        while True:
            try:
                graph = self._import()
                unwanted = set(self._not_leading(graph)) or _in_compound_columns(graph)
            except NeedsFixedSize as needed:
                unwanted = set(needed.args)
            if not unwanted:
                names = ["N"] if len(self.dynamic) == 1 else [*_DIMENSION_NAMES, *self.dynamic.values()]
                self.dynamic = dict(zip(self.dynamic, names, strict=False))
                return self._import()
            self.dynamic = {symbol: name for symbol, name in self.dynamic.items() if name not in unwanted}

    def _not_leading(self, graph: Graph) -> Iterator[str]:
        """Dimensions that kernels are better for knowing: widths, inner axes that are reduced, and weights' rows."""
        shapes = [argument.shape for argument in graph.arguments if argument.kind == "input"]
        first = {name for shape in shapes if shape for name in names_of(shape[0])}
        if shapes and len(shapes[0]) > 3 and shapes[0][1:2] in shapes:  # An image's channels, and their gains.
            yield from names_of(shapes[0][1])
        for shape in (argument.shape for argument in graph.arguments):
            start = next((axis for axis, size in enumerate(shape) if isinstance(size, int) and size > 1), len(shape))
            yield from names_of(numel(shape[start:]))
        for node in graph.nodes:
            if node.op == "reduce":
                shape, axes = node.inputs[0].shape, node.detail[1]
                reduced = names_of(numel(shape[axis] for axis in axes))
                kept = min((axis for axis, size in enumerate(node.shape) if size != 1), default=len(shape))
                inner = set(names_of(numel(shape[axis] for axis in axes if axis > kept))) - first
                yield from inner if first.intersection(reduced) else reduced
            elif node.op == "scan":
                yield from names_of(node.shape[node.detail[1]])
            elif node.op == "product":
                yield from set(names_of(node.inputs[0].shape[-1])) - set(names_of(shapes[0][0] if shapes[0] else 1))
                if any(shape[:1] == node.shape[-1:] and len(shape) == 2 for shape in shapes):
                    yield from names_of(node.shape[-1])

    def _size(self, size: Any) -> Size:
        if isinstance(size, int):
            return size
        expr = size.node.expr.xreplace(self.same).xreplace(
            {s: hint for s, hint in self.hints.items() if s not in self.dynamic}
        )
        symbols: set[Any] = getattr(expr, "free_symbols", set())
        if not symbols:
            return int(expr)
        if symbols - set(self.dynamic):
            raise NotCovered("a size that depends on data")
        factor, rest = expr.as_coeff_Mul()
        powers = rest.as_powers_dict()
        if not (factor.is_Integer and all(base in symbols and power > 0 for base, power in powers.items())):
            raise NeedsFixedSize(*(self.dynamic[symbol] for symbol in symbols))
        return Dynamic(tuple(sorted(self.dynamic[base] for base, n in powers.items() for _ in range(n))), int(factor))

    def _shape(self, tensor: Any) -> Shape:
        return tuple(self._size(size) for size in tensor.shape)

    def _import(self) -> Graph:
        signature, names = self.exported.graph_signature, Names(*self.dynamic.values(), self.name)
        graph = Graph(self.name, (), {name: self.hints[symbol] for symbol, name in self.dynamic.items()})
        graph.output_spec = self.exported.call_spec.out_spec
        values: dict[Any, Any] = {}
        targets: dict[str, Argument] = {}
        arguments, positions = [], iter(range(len(self.input_names)))
        for node, spec in zip(self.placeholders, signature.input_specs, strict=True):
            example, given = node.meta.get("val"), spec.kind is InputKind.USER_INPUT
            origin = next(positions) if given else spec.target.removeprefix("function.")
            if not isinstance(example, torch.Tensor):
                values[node] = example
            elif given or node.users or any(each.target == spec.target for each in signature.output_specs):
                kind = {
                    InputKind.USER_INPUT: "input",
                    InputKind.PARAMETER: "parameter",
                    InputKind.BUFFER: "buffer",
                }.get(spec.kind, "constant")
                name = names.fresh(self.input_names[origin] if isinstance(origin, int) else origin)
                arguments.append(argument := _argument(name, kind, origin, example, self._shape(example)))
                memory = graph.inputs[name] = g.buffer(name, argument.stored, argument.dtype)
                values[node] = Complex.of_pairs(memory) if argument.is_complex else memory
                targets[node.name if given else spec.target] = argument
                if kind == "constant":
                    graph.constants[str(origin)] = self.exported.constants[spec.target]
        arguments.sort(key=lambda argument: argument.kind != "input")
        uncovered = self._operations(values)
        results = list(zip(self.exported.graph.output_node().args[0], signature.output_specs, strict=True))
        updated: dict[Any, str] = {}
        for result, spec in (pair for pair in results if pair[1].kind is not OutputKind.USER_OUTPUT):
            target = targets.get(spec.target)
            if not target or target.kind == "constant" or target.is_complex:
                what = f"updating `{spec.target.removeprefix('function.')}` in place"
                uncovered.append(NotCovered(what, self._line(result)))
            else:
                arguments[arguments.index(target)] = replace(target, updated=True)
                graph.outputs[target.name] = g.broadcast(g.cast(values[result], target.dtype), target.shape)
                updated[result] = target.name
        returned = [result for result, spec in results if spec.kind is OutputKind.USER_OUTPUT]
        for at, result in enumerate(returned):
            example = result.meta["val"] if isinstance(result, torch.fx.Node) else result
            if result in updated and self.returns_argument[at]:
                graph.returned[at] = updated[result]
            elif isinstance(example, torch.Tensor):
                value = values.get(result)
                name = names.fresh(getattr(value, "name", "") or "out")
                arguments.append(_argument(name, "output", at, example, self._shape(example)))
                graph.outputs[name] = value.pairs if isinstance(value, Complex) else value  # type: ignore[assignment]
            else:
                size = self._size(example) if isinstance(example, torch.SymInt) else example
                if isinstance(size, Dynamic):
                    raise NeedsFixedSize(*size.names)
                graph.fixed_outputs[at] = size
        uncovered += [NotCovered(f"the empty tensor `{each.name}`") for each in arguments if 0 in each.shape]
        graph.arguments, graph.uncovered = tuple(arguments), tuple({str(each): each for each in uncovered}.values())
        graph.outputs = {} if uncovered else graph.outputs
        return graph

    def _operations(self, values: dict[Any, Any]) -> list[NotCovered]:
        """Adds each operation's value. One that is not covered becomes a buffer, so that later ones are named too."""
        uncovered: list[NotCovered] = []
        last_of_line: dict[Location, Any] = {}
        for node in self.exported.graph.nodes:
            if node.op != "call_function" or not node.users:
                continue
            where = self._line(node)
            try:
                values[node] = self._operation(node, values)
            except NotCovered as problem:
                uncovered.append(NotCovered(problem.what, where))
                values[node] = pytree.tree_map_only(torch.Tensor, self._unknown, node.meta.get("val"))
            made = [value for value in pytree.tree_leaves(values[node]) if isinstance(value, Node)]
            for each in g.ordered(made, stop=g.Matching(lambda earlier: earlier.where is not None)):
                each.where = each.where or where
            if where and made:
                last_of_line[where] = made[-1]
        for where, value in last_of_line.items():
            if (assigned := _ASSIGNMENT.match(linecache.getline(where.file, where.line))) and value.op != "constant":
                value.name = value.name or assigned[1]
        return uncovered

    def _unknown(self, example: Any) -> Node | Complex:
        part = g.buffer("", self._shape(example), _type_of(example))
        return Complex(part, part) if example.is_complex() else part

    def _operation(self, node: Any, values: dict[Any, Any]) -> Any:
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt | int):
            return self._size(example)
        if isinstance(example, torch.SymFloat | torch.SymBool):
            symbols = example.node.expr.free_symbols
            if symbols - set(self.hints):
                raise NotCovered("a Python number that depends on data")
            varying = {self.same.get(symbol, symbol) for symbol in symbols} & set(self.dynamic)
            if varying and (node.target in _ON_NUMBERS or node.target is torch.sym_float):
                return self._number(node, values)
            if varying:
                raise NeedsFixedSize(*(self.dynamic[symbol] for symbol in varying))
            return example.node.hint
        arguments, options = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.target is operator.getitem:
            if arguments[0][arguments[1]] is None:
                raise NotCovered(f"result {arguments[1]} of `{_written_as(node)}`")
            return arguments[0][arguments[1]]
        name = str(node.target).split(".")[1] if str(node.target).startswith(("aten.", "prims.")) else ""
        first = example[0] if isinstance(example, list | tuple) else example
        is_complex = any(isinstance(leaf, Complex) for leaf in pytree.tree_leaves(arguments))
        if name and isinstance(first, torch.Tensor) and (is_complex or first.is_complex()):
            if is_complex and name == "_to_copy" and not first.is_complex():
                raise NotCovered("a cast of complex numbers to real ones")
            return complex_operation(name, Result(self._shape(first), _type_of(first)), *arguments, **options)
        if name not in RULES:
            inner = f" (through `{name}`)" * (name not in ("", _written_as(node)))
            raise NotCovered(f"`{_written_as(node)}`{inner}")
        written_as_cast = _written_as(node) in ("to", "_to_copy", "type_as")
        result = Result(self._shape(first), _type_of(first), written_as_cast)
        try:
            inspect.signature(RULES[name]).bind(result, *arguments, **options)
        except TypeError:
            raise NotCovered(f"`{_written_as(node)}` with these arguments") from None
        value = RULES[name](result, *arguments, **options)
        return g.broadcast(value, result.shape) if isinstance(value, Node) else value

    def _number(self, node: Any, values: dict[Any, Any]) -> Node:
        """A Python float that follows from dynamic sizes, such as a batch's count."""
        is_wide = any(getattr(each.meta.get("val"), "dtype", None) is torch.float64 for each in self.placeholders)
        out = Result((), f64 if is_wide else f32)
        operands = [*map(out.operand, torch.fx.node.map_arg(node.args, values.__getitem__))]
        return g.elementwise(_ON_NUMBERS[node.target], *operands) if len(operands) > 1 else operands[0]

    def _line(self, node: Any) -> Location | None:
        line = node.meta.get("custom", {}).get("line")
        return line and Location(*line)


def _written_as(node: Any) -> str:
    """The operation before decomposition."""
    origins = node.meta.get("from_node")
    target = str(origins[0].target if origins else node.target)
    return target.split(".")[1] if target.startswith("aten.") else target
