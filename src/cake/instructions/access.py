"""What ordinary loads, stores and atomics share, whichever memory they touch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from cake.instructions.ctext import asm, c_type, constraint, operands, per_word, placeholders, scaled, word_type
from cake.ir.diagnostics import LAYOUT, TYPE, require
from cake.ir.dtypes import DType
from cake.ir.expr import Expr, Value, is_scalar
from cake.ir.layout import Layout

if TYPE_CHECKING:
    from cake.codegen.writer import Writer

SCALAR = Layout("private", 1, 1)
AtomicOp = Literal["add", "min", "max", "and", "or", "xor", "exch"]
_ATOMIC_UFUNCS: dict[str, Any] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def moved_layout(data: Expr) -> Layout:
    return getattr(data, "layout", None) or SCALAR


def check_moved(data: Expr, dtype: DType, name: object) -> None:
    require(data.dtype is dtype, TYPE, f"`{name}` holds {dtype}, not {data.dtype}")
    require(isinstance(data, Value) or is_scalar(data), TYPE, "only a tile or a scalar can be moved")
    require(
        not moved_layout(data).is_partial,
        LAYOUT,
        "each lane still holds its own part of this reduction",
        "finish it with `.across_lanes(op)`, or store single registers with `.regs[i]`",
    )


def check_atomic(op: AtomicOp, data: Value, result: Value | None) -> None:
    alike = not result or (result.dtype, result.layout) == (data.dtype, data.layout)
    require(alike, TYPE, "an atomic's result is like its operand")
    admitted = data.dtype.bits >= 32 and (
        data.dtype.is_integer or (op in ("add", "exch") and data.dtype.name != "tf32")
    )
    require(
        admitted,
        TYPE,
        f"there is no atomic {op} on {data.dtype}",
        "use 32- or 64-bit integers, or add f32 or f64; order floats by their bits",
    )


def vector_length(
    dtype: DType, thread_offsets: np.ndarray, slot_offsets: np.ndarray, aligned: Callable[[int], bool]
) -> int:
    """How many consecutive slots one access can move. The tables' columns run along memory."""
    length = 16 // dtype.size
    while length > 1 and length * dtype.bits >= 32 and dtype.kind != "bool":
        if len(slot_offsets) % length == 0 and not (thread_offsets[:, 1] % length).any() and aligned(length):
            groups = slot_offsets.reshape(-1, length, 2)
            steps = groups - groups[:, :1]
            if (
                not steps[..., 0].any()
                and (steps[..., 1] == np.arange(length)).all()
                and not (groups[:, 0, 1] % length).any()
            ):
                return length
        length //= 2
    return 1


def _address(space: str) -> tuple[str, str]:
    """The parameter and the operand for an address in a state space."""
    return ("const void* at", '"l"(at)') if "global" in space else ("u32 at", '"r"(at)')


def mover(out: Writer, verb: str, space: str, dtype: DType, length: int) -> str:
    parameter, address = _address(space)
    stem = f"{verb}_{space}".replace("::", "_").replace(".", "_")
    if length * dtype.bits < 32:
        name, opcode = f"{stem}_b{dtype.bits}", f"{verb}.{space}.u{dtype.bits}"
        if verb == "ld":
            body = asm(f"{opcode} %0, [%1];", ['"=r"(x)'], [address])
            return out.function(name, f"u32 {name}({parameter}) {{ u32 x; {body} return x; }}")
        body = asm(f"{opcode} [%1], %0;", [], ['"r"(x)', address])
        return out.function(name, f"void {name}({parameter}, u32 x) {{ {body} }}")
    count, word = length // per_word(dtype), word_type(dtype)
    name, kind = f"{stem}_{word}x{count}", constraint(word)
    opcode = f"{verb}.{space}{f'.v{count}' * (count > 1)}.b{max(dtype.bits, 32)}"
    registers = placeholders(0, count) if count > 1 else "%0"
    if verb == "ld":
        body = asm(f"{opcode} {registers}, [%{count}];", operands("=" + kind, "x", count), [address])
    else:
        body = asm(f"{opcode} [%{count}], {registers};", [], [*operands(kind, "x", count), address])
    return out.function(name, f"void {name}({parameter}, {word}* x) {{ {body} }}")


def load_text(out: Writer, space: str, into: Value, length: int, group: str, address: str) -> str:
    """The statement that loads slots `group * length` onwards."""
    name = mover(out, "ld", space, into.dtype, length)
    if length * into.dtype.bits < 32:
        return out.set_element(into, group, f"({c_type(into.dtype)}){name}({address})")
    return f"{name}({address}, &{out.word(into, scaled(group, length // per_word(into.dtype)))});"


def store_text(out: Writer, space: str, source: Value, length: int, group: str, address: str) -> str:
    name = mover(out, "st", space, source.dtype, length)
    if length * source.dtype.bits < 32:
        return f"{name}({address}, {out.element(source, group)});"
    return f"{name}({address}, &{out.word(source, scaled(group, length // per_word(source.dtype)))});"


def atomic_text(
    out: Writer, space: str, op: AtomicOp, source: Value, result: Value | None, slot: str, address: str
) -> str:
    dtype, (parameter, at) = source.dtype, _address(space)
    letter = (
        "b"
        if op in ("and", "or", "xor", "exch")
        else "f"
        if dtype.is_float
        else "u"
        if op == "add" or dtype.kind == "uint"
        else "s"
    )
    scalar, returns = c_type(dtype), result is not None or op == "exch"
    opcode, kind = f"{'atom' if returns else 'red'}.{space}.{op}.{letter}{dtype.bits}", constraint(scalar)
    name = opcode.replace("::", "_").replace(".", "_") + "_" + scalar
    if returns:
        body = asm(f"{opcode} %0, [%1], %2;", [f'"={kind}"(old)'], [at, f'"{kind}"(x)'])
        out.function(name, f"{scalar} {name}({parameter}, {scalar} x) {{ {scalar} old; {body} return old; }}")
    else:
        body = asm(f"{opcode} [%0], %1;", [], [at, f'"{kind}"(x)'])
        out.function(name, f"void {name}({parameter}, {scalar} x) {{ {body} }}")
    call = f"{name}({address}, {out.element(source, slot)})"
    return out.set_element(result, slot, call) if result else f"{call};"


def apply_atomic(
    op: AtomicOp, memory: np.ndarray, index: tuple[np.ndarray, ...], data: np.ndarray, returns: bool
) -> np.ndarray:
    """Update `memory` one element after another, and give the old values if they are wanted."""
    old = np.zeros_like(data)
    if not returns and op != "exch":
        _ATOMIC_UFUNCS[op].at(memory, index, data)
        return old
    for order, at in enumerate(zip(*index, strict=True)):
        old[order] = memory[at]
        memory[at] = data[order] if op == "exch" else _ATOMIC_UFUNCS[op](old[order], data[order])
    return old
