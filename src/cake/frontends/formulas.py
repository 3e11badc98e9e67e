"""Elementwise nodes as Python expressions, which work on scalars and on tiles of any layout."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Container, Iterable

from cake.frontends.graph import COMPARISONS, ELEMENTWISE, Node, users
from cake.frontends.sizes import Dynamic
from cake.frontends.source import Body, type_name
from cake.ir.dtypes import DType, boolean, f32, f64

LONGEST_INLINE = 56
"""A longer expression gets a line and a name of its own."""

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "and": "&", "or": "|"}
_INFIX |= {"xor": "^", "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_EXACT = {op: f"{{0}} {symbol} {{1}}" for op, symbol in _INFIX.items()} | {
    "neg": "-{0}",
    "not": "~{0}",
    "abs": "abs({0})",
    "min": "cake.minimum({0}, {1}, propagate_nan=True)",
    "max": "cake.maximum({0}, {1}, propagate_nan=True)",
    "where": "cake.where({0}, {1}, {2})",
    "rsqrt": "1 / cake.sqrt({0})",
    "sigmoid": "1 / (1 + cake.exp(-{0}))",
    "exp2": "cake.exp({0} * math.log(2))",
}
_EXACT |= {op: f"cake.{op}({{0}})" for op in ("exp", "log", "log1p", "sqrt", "floor", "ceil", "rint")}
_FAST = {
    "div": "{0} * cake.rcp({1})",
    "exp": "cake.exp2({0} * math.log2(math.e))",
    "exp2": "cake.exp2({0})",
    "rsqrt": "cake.rsqrt({0})",
    "sigmoid": "cake.rcp(1 + cake.exp2({0} * -math.log2(math.e)))",
}
"""For f32, within a few ulp."""
_COARSE = {
    "tanh": "cake.tanh({0})",
    "log": "cake.log2({0}) * math.log(2)",
    "erf": "libm.fast_erf({0})",
    "expm1": "cake.where(abs({0}) < 2**-7, {0} * (1 + 0.5 * {0}), cake.exp2({0} * math.log2(math.e)) - 1)",
    "log1p": "cake.where(abs({0}) < 2**-7, {0} * (1 - 0.5 * {0}), cake.log2(1 + {0}) * math.log(2))",
}
"""For f32 that ends in 16 bits. None has a branch, so neighbouring elements' instructions interleave."""
_STEPS = COMPARISONS | {"floor", "ceil", "trunc", "rint"}
"""These turn the last bit of a quotient into a whole step, so what they read is divided exactly."""


def computed_as(dtype: DType) -> DType:
    """The type of the registers in which a value is worked on."""
    return f32 if dtype.is_float and dtype.bits < 32 else dtype


def filled(template: str, *operands: str) -> str:
    """The template with its operands, and only the parentheses that are needed."""
    return ast.unparse(ast.parse(template.format(*(f"({operand})" for operand in operands)), mode="eval"))


def converted(text: str, source: DType, target: DType) -> str:
    if source is target:
        return text
    return filled("{0} != 0" if target is boolean else f"{{0}}.to({type_name(target)})", text)


def widened(text: str, dtype: DType) -> str:
    """What was loaded as `dtype`, ready to be worked on."""
    return converted(text, dtype, computed_as(dtype))


def literal(value: float | Dynamic, dtype: DType) -> str:
    if isinstance(value, Dynamic):
        factors = [f"{name}.to({type_name(computed_as(dtype))})" for name in value.names]
        return " * ".join([*factors, *[str(value.factor)] * (value.factor != 1)])
    return repr(value).replace("inf", "math.inf").replace("nan", "math.nan")


class Formulas:
    """Writes the elementwise nodes under `roots`. One that is used twice, or that the user named, gets a line.

    `leaf(node)` gives the text, in the type `computed_as(node.dtype)`, of every other node and of those in `stop`.
    Each node is written once, so use another `Formulas` for another loop or another part of a tile.
    """

    def __init__(
        self, body: Body, roots: Iterable[Node], leaf: Callable[[Node], str], coarse: bool, stop: Container[Node] = ()
    ) -> None:
        self.body, self.leaf, self.coarse, self.stop = body, leaf, coarse, stop
        self.roots = list(roots)
        self.users = users(self.roots, stop)
        self.known: dict[Node, str] = {}

    def __call__(self, node: Node) -> str:
        """Its text, in the type `computed_as(node.dtype)`. Only that of a constant is a Python number."""
        if node not in self.known:
            if node.op == "constant":
                return literal(node.detail, node.dtype)
            text = self.leaf(node) if node in self.stop or node.op not in ELEMENTWISE else self._operation(node)
            shared = len(self.users.get(node, ())) + self.roots.count(node) > 1
            named = node.name and node.op in ELEMENTWISE and node not in self.roots
            if (shared or named or len(text) > LONGEST_INLINE) and not text.isidentifier():
                text = self.body.let(node.name or "t", text)
            self.known[node] = text
        return self.known[node]

    def traced(self, node: Node) -> str:
        """Like a call, but never a Python number."""
        is_number = node.op == "constant" and not isinstance(node.detail, Dynamic)
        return f"cake.var({self(node)}, {type_name(computed_as(node.dtype))})" if is_number else self(node)

    def stored(self, node: Node) -> str:
        """Its text in its own type, ready to be stored."""
        if node.op == "quantize" and node not in self.known and node not in self.stop:
            (source,) = node.inputs
            return converted(self.traced(source), computed_as(source.dtype), node.dtype)
        return converted(self.traced(node), computed_as(node.dtype), node.dtype)

    def _operation(self, node: Node) -> str:
        op, last = node.op, node.inputs[-1]
        if op == "cast":
            return converted(self.traced(last), computed_as(last.dtype), computed_as(node.dtype))
        if op == "bitcast":
            return widened(filled(f"{{0}}.bitcast({type_name(node.dtype)})", self.stored(last)), node.dtype)
        if op == "quantize":
            return widened(converted(self.traced(last), computed_as(last.dtype), node.dtype), node.dtype)
        values = node.inputs[op == "where" :]
        texts = [self(operand) for operand in node.inputs[:-1]]
        texts.append(self.traced(last) if all(value.op == "constant" for value in values) else self(last))
        if node.dtype is boolean and op in ("min", "max"):
            op = "and" if op == "min" else "or"
        template = _EXACT.get(op) or f"libm.{op}({', '.join(['{0}', '{1}'][: len(texts)])})"
        if last.dtype.is_float and last.dtype is not f64 and not self._feeds_a_step(node):
            template = (self.coarse and _COARSE.get(op)) or _FAST.get(op, template)
            if op == "div" and last.op == "constant":
                template = "{0} * (1 / {1})" if last.detail else "{0} / {1}"
            elif op == "div" and texts[0] == "1.0":
                template = "cake.rcp({1})"
        if template.count("{0}") > 1 and not texts[0].isidentifier():
            texts[0] = self.body.let("t", texts[0])
        return filled(template, *texts)

    def _feeds_a_step(self, node: Node) -> bool:
        return any(
            (user.op in _STEPS and not _tests_special_value(user)) or (user.op == "cast" and user.dtype.is_integer)
            for user in self.users.get(node, ())
        )


def _tests_special_value(node: Node) -> bool:
    """No rounding changes whether a quotient is zero, infinite or NaN."""
    first, last = node.inputs[0], node.inputs[-1]
    return node.op in ("eq", "ne") and (
        first is last or (last.op == "constant" and last.detail in (0, math.inf, -math.inf))
    )
