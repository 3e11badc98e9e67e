"""Host code for a variant: what `runtime.plan` does at run time, written out as C++ over an argument struct `a`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from itertools import combinations

from cake.codegen.abi import Lowered, TensorMap
from cake.dispatch.table import Box
from cake.export.admits import condition_of
from cake.export.bundle import Bundle, Case, Variant
from cake.ir.dtypes import DType
from cake.ir.expr import SMS, Apply, Cast, Const, Expr, Symbol
from cake.ir.launch import launch_requirements
from cake.ir.ops import OPS
from cake.ir.resources import Tensor
from cake.runtime.tensor_map import MAP_SWIZZLES, MAP_TYPES

_HOST_OPS = {
    "floordiv": "host::floor_div({0}, {1})",
    "mod": "host::floor_mod({0}, {1})",
    "min": "host::least({0}, {1})",
    "max": "host::greatest({0}, {1})",
    "abs": "std::abs({0})",
    "rcp": "(1 / {0})",
    "rsqrt": "(1 / std::sqrt({0}))",
    "exp2": "std::exp2({0})",
    "log2": "std::log2({0})",
    "popcount": "__builtin_popcount({0})",
    "leading_zeros": "({0} ? __builtin_clz({0}) : 32)",
}
_KEYWORDS = (
    "alignas alignof and_eq asm auto bitand bitor bool case catch char char8_t char16_t char32_t compl concept const "
    "const_cast consteval constexpr constinit decltype default delete do double dynamic_cast enum explicit export "
    "extern false float friend goto inline int long mutable namespace new noexcept not_eq nullptr operator or_eq "
    "private protected public register reinterpret_cast requires restrict short signed sizeof static static_assert "
    "static_cast struct switch template this thread_local throw true typedef typeid typename typeof union unsigned "
    "using virtual void volatile wchar_t xor xor_eq"
)
_MACROS = "linux unix errno EOF NULL NAN INFINITY BUFSIZ"
"""Those that any caller has. The exported sources undefine any other macro that has an argument's name."""
_RESERVED = frozenset(f"{_KEYWORDS} {_MACROS}".split())


def member(name: str) -> str:
    return name + "_" * (name in _RESERVED)


def scalar_type(dtype: DType) -> str:
    if dtype.is_float:
        if dtype.bits < 32:
            raise ValueError(f"a {dtype} scalar cannot be exported, because C has no such type: declare it f32")
        return "double" if dtype.bits == 64 else "float"
    return "bool" if dtype.kind == "bool" else f"{dtype.kind}{dtype.bits}_t"


def expression(expr: Expr) -> str:
    if isinstance(expr, Const):
        if not math.isfinite(expr.value):
            return str(expr.value).replace("inf", "__builtin_inff()").replace("nan", '__builtin_nanf("")')
        return str(expr.value) if expr.dtype.name == "i32" else f"{scalar_type(expr.dtype)}({str(expr.value).lower()})"
    if isinstance(expr, Symbol):
        return SMS.name if expr == SMS else f"a.{member(expr.name)}"
    if isinstance(expr, Cast) and not expr.bitwise:
        return f"{scalar_type(expr.dtype)}({expression(expr.arg)})"
    if isinstance(expr, Apply):
        forms, operand = OPS[expr.op].cuda, expr.args[-1].dtype
        form = _HOST_OPS.get(expr.op) or forms.get(operand.name) or forms.get(operand.kind) or forms["*"]
        if not form.startswith("ptx "):
            return form.format(*map(expression, expr.args))
    raise ValueError(f"`{expr}` decides a launch, but cannot be computed in exported host code")


def listed(exprs: tuple[Expr, ...]) -> str:
    return "{" + ", ".join(map(expression, exprs)) + "}"


def guard(box: Box) -> str:
    """Products are taken in double, which cannot overflow and is exact wherever the answer is close."""
    terms = []
    for quantity, (low, high) in box.items():
        first, *others = (f"a.{member(name)}" for name in quantity.split("*"))
        terms.append(f"host::within({' * '.join([f'double({first})', *others]) if others else first}, {low}, {high})")
    return " && ".join(terms) or "true"


def admitted(bundle: Bundle, case: Case) -> str:
    members = {name: f"a.{member(name)}" for name in bundle.dimensions}
    return condition_of(case.admits, bundle.variants[case.variant].static, members)


def conditions(bundle: Bundle, variant: Variant, lowered: Lowered) -> Iterator[tuple[str, str]]:
    """What must hold of the arguments, each with its reason."""
    program = variant.program
    for name, size in variant.static.items():
        yield f"a.{member(name)} == {size}", "this variant is compiled for it"
    for tensor in program.tensors:
        if tensor.usage == "scratch":
            continue
        if tensor.name in lowered.alignment:
            yield (
                f"host::aligned(a.{member(tensor.name)}, {lowered.alignment[tensor.name]})",
                f"the address of {tensor}",
            )
        for axis, stride in enumerate(tensor.strides):
            given = bundle.strides.get((tensor.name, axis), stride)
            if given != stride:
                yield f"{expression(given)} == {expression(stride)}", f"{tensor} must be contiguous"
    for requirement in launch_requirements(program):
        yield expression(requirement.condition), comment(requirement.text)


def shadowed(bundle: Bundle) -> list[str]:
    """The names that no macro may have, in the interface or in the kernels."""
    names = [*map(str, (*bundle.tensors, *bundle.scalars)), *bundle.dimensions]
    return [name for name in names if name not in (*_KEYWORDS.split(), "defined")]


def memory_conditions(variant: Variant) -> Iterator[tuple[str, str]]:
    """What only a launch needs: the size of the workspace may be asked before the tensors are allocated."""
    tensors = [tensor for tensor in variant.program.tensors if tensor.usage != "scratch"]
    for tensor in tensors:
        yield f"{_span(tensor)}.exists()", f"{tensor} must not be null"
    for first, second in combinations(tensors, 2):
        if (first.usage, second.usage) != ("in", "in"):
            same = any({first.name, second.name} <= set(group) for group in variant.in_place)
            yield (
                f"{_span(first)}.apart_from({_span(second)}, {str(same).lower()})",
                f"{first} and {second} must not overlap" + ", unless they are one array" * same,
            )


def _span(tensor: Tensor) -> str:
    return f"host::Span({address(tensor)}, {tensor.dtype.size}, {listed(tensor.shape)}, {listed(tensor.strides)})"


def address(tensor: Tensor) -> str:
    return f"scratch_{tensor}" if tensor.usage == "scratch" else f"a.{member(tensor.name)}"


def tensor_map(declared: TensorMap) -> str:
    tensor = declared.tensor
    box = "{" + ", ".join(map(str, declared.box)) + "}"
    start = address(tensor)
    if tensor is not tensor.root:
        start = f"(const char*){start} + {tensor.dtype.size} * ({expression(tensor.offset)})"
    return (
        f"{start}, CUtensorMapDataType({MAP_TYPES.get(tensor.dtype.name, 0)}), {tensor.dtype.size}, "
        f"{listed(tensor.shape)}, {listed(tensor.strides)}, {box}, CUtensorMapSwizzle({MAP_SWIZZLES[declared.swizzle]})"
    )


def comment(text: object) -> str:
    """Text that is safe on one line after `//`."""
    return re.sub(r"[^ -~]|\\", " ", str(text))


def device_code(lowered: Lowered) -> str:
    """The kernels, fit for a namespace and free of the paths of the machine that traced them."""
    lines = [line for line in lowered.source.splitlines()[1:] if not line.lstrip().startswith("#line")]
    return "\n".join(lines).replace('extern "C" __global__', "__global__")
