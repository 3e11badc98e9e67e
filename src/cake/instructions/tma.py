"""The tensor memory accelerator: one thread starts a copy of a whole view. Tensor maps and boxes are derived."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from cake.ctext.pieces import asm, placeholders, total
from cake.ctext.writer import Writer
from cake.instructions.global_memory import placement, placement_text
from cake.instructions.shared_memory import check_in_shared_memory
from cake.ir.diagnostics import ALIGNMENT, FORM, TYPE, require
from cake.ir.dtypes import f32, i32, i64, tf32
from cake.ir.effects import (
    Aligned,
    Commits,
    Delivers,
    Drains,
    Effect,
    GlobalAccess,
    Mode,
    Order,
    Precondition,
    SharedAccess,
)
from cake.ir.expr import TRUE, Const, Expr, apply
from cake.ir.program import Instruction
from cake.ir.resources import BarrierRef, Tensor, View, Window, check_index
from cake.machine.faults import OUT_OF_BOUNDS
from cake.simulate.threads import SimulatedThreads

QUEUE = "store"
MAX_BOX = 256
Eviction = Literal["normal", "first", "last"]
_POLICIES = {"first": "0x12F0000000000000ull", "last": "0x14F0000000000000ull"}


def _box(view: View) -> tuple[int, int]:
    """Swizzled buffers take one box a slab. A box is dense, so without a swizzle it spans whole rows."""
    rows = next(size for size in range(min(view.rows, MAX_BOX), 0, -1) if view.rows % size == 0)
    cols = min(view.cols, view.buffer.slab_cols)
    if view.rows == 1 and not view.buffer.swizzle and cols > MAX_BOX:
        aligned = range(MAX_BOX, 0, -128 // view.dtype.size)
        cols = next((size for size in aligned if cols % size == 0), cols)
    return rows, cols


def _check_copy(view: View, window: Window) -> None:
    check_in_shared_memory(view)
    tensor, buffer, (rows, cols) = window.tensor, view.buffer, _box(view)
    require(
        tensor.dtype is view.dtype or (tensor.dtype, view.dtype) == (f32, tf32),
        TYPE,
        f"`{tensor}` holds {tensor.dtype} but `{buffer}` holds {view.dtype}",
        "TMA does not convert: give them one type",
    )
    window.check_covers(view.shape)
    require(
        len(tensor.shape) <= 5 and window.axes[1] == len(tensor.shape) - 1 and not view.transposed,
        FORM,
        "TMA copies from tensors of up to 5 axes, with the view's columns along the last",
        "copy it as it lies, and read the view as `.T`",
    )
    require(all(at.dtype is i32 for at in window.start), TYPE, "TMA coordinates are i32")
    require(view.peer is None, FORM, "TMA copies use the block's own shared memory", "use `multicast=`")
    dense = (
        view.cols % buffer.slab_cols == 0 if buffer.swizzle else view.rows == 1 or view.cols == buffer.cols + buffer.pad
    )
    require(
        dense,
        FORM,
        f"this view of `{buffer}` is not whole rows, or whole swizzle slabs",
        "swizzle the buffer instead of padding it, and copy whole slabs",
    )
    require(
        cols <= MAX_BOX and cols * view.dtype.size % 16 == 0,
        FORM,
        f"TMA cannot copy rows of {cols} elements of `{buffer}`: at most {MAX_BOX}, and a multiple of 16 bytes",
        "swizzle the buffer; a single row may be longer, if it is a multiple of 128 bytes",
    )
    require(
        not (
            buffer.offset % 128
            or (buffer.stages > 1 and buffer.stage_bytes % 128)
            or (rows < view.rows and rows * buffer.pitch % 128)
        ),
        ALIGNMENT,
        f"TMA needs `{buffer}` on a 128-byte boundary",
    )
    for effect in _stride_preconditions(window):
        require(
            not isinstance(effect.condition, Const),
            ALIGNMENT,
            effect.text,
            "pad the rows, or use ordinary loads and stores",
        )


def _stride_preconditions(window: Window) -> Iterator[Precondition]:
    tensor = window.tensor
    unit = 16 // tensor.dtype.size
    for stride in placement(tensor):
        condition = apply("eq", apply("mod", stride, Const(unit, i64)), Const(0, i64))
        if condition != TRUE:
            yield Precondition(
                condition,
                f"TMA needs {placement_text(tensor)} to be multiples of 16 bytes ({unit} elements)",
            )


def _alignment_effects(view: View, window: Window) -> tuple[Effect, ...]:
    buffer, size = view.buffer, view.dtype.size
    rows = 8 if buffer.swizzle else 128 // int(np.gcd(128, buffer.pitch))
    return (
        *_stride_preconditions(window),
        Aligned(window.start[-1], 16 // size, f"the last coordinate in `{window.tensor}`"),
        Aligned(view.row, rows, f"the first row of `{buffer}`"),
        Aligned(view.col, (buffer.swizzle or 128) // size, f"the first column of `{buffer}`"),
    )


def _emit_boxes(
    out: Writer, view: View, window: Window, name: str, opcode: Callable[[str], str], more: list[tuple[str, str]]
) -> None:
    """One call a box.

    `opcode` gets the text of the tensor operand; `more` are further (type, text) arguments from %0.
    """
    (rows, cols), rank = _box(view), len(window.start)
    box = tuple({window.axes[0]: rows, window.axes[1]: cols}.get(axis, 1) for axis in range(rank))
    tensor_map = out.tensor_map(window.tensor, box, view.buffer.swizzle)
    parameters = [
        *((kind, f"extra{at}") for at, (kind, _) in enumerate(more)),
        ("u32", "at"),
        ("const TensorMap*", "map"),
        *(("int", f"c{axis}") for axis in range(rank)),
    ]
    kinds = {"u32": "r", "int": "r", "u16": "h"}
    inputs = [f'"{kinds.get(kind, "l")}"({parameter})' for kind, parameter in parameters]
    body = asm(opcode(f"[%{len(more) + 1}, {placeholders(len(more) + 2, rank)}]"), [], inputs)
    out.function(name, f"void {name}({', '.join(map(' '.join, parameters))}) {{ {body} }}")
    for row in range(0, view.rows, rows):
        for col in range(0, view.cols, cols):
            moved = {window.axes[0]: row, window.axes[1]: col}
            coordinates = [total(out.expr(at), moved.get(axis, 0)) for axis, at in enumerate(window.start)]
            address = out.corner(view, row, col)
            arguments = [*(text for _, text in more), address, f"&{tensor_map}", *reversed(coordinates)]
            out.line(f"{name}({', '.join(arguments)});")


def _overlap(
    memory: np.ndarray, start: list[int], window: Window, view: View
) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """The part of a copy that lies inside the tensor: as slices of the tensor, and of the view."""
    sizes = {window.axes[0]: view.rows, window.axes[1]: view.cols}
    inside = [
        slice(min(max(at, 0), extent), max(min(at + sizes.get(axis, 1), extent), 0))
        for axis, (at, extent) in enumerate(zip(start, memory.shape, strict=True))
    ]
    if any(part.start >= part.stop for part in inside):
        return (slice(0, 0),) * len(start), (slice(0, 0),) * 2
    return tuple(inside), tuple(
        slice(0, 1) if axis is None else slice(inside[axis].start - start[axis], inside[axis].stop - start[axis])
        for axis in window.axes
    )


def _rounded_to_tf32(values: np.ndarray) -> np.ndarray:
    """Ties go to even, unlike those of a conversion in registers."""
    bits = values.view(np.uint32)
    rounded = (bits + np.uint32(0xFFF) + (bits >> 13 & 1)) & np.uint32(0xFFFFE000)
    return np.where(np.isnan(values), np.float32("nan"), rounded.view(np.float32))


@dataclass(frozen=True)
class TmaLoad(Instruction):
    """Copy a box of a tensor into a view, with zeros for what lies outside, and count its bytes on `done`.

    With `multicast`, every block in that mask gets the data and the count, at the same offsets. `evict` says how soon
    L2 should give the lines up. Float32 values in a tensor that is declared as tf32 are rounded on their way.
    """

    view: View
    window: Window
    done: BarrierRef
    multicast: Expr | None = None
    evict: Eviction = "normal"

    def check(self) -> None:
        _check_copy(self.view, self.window)
        check_index("a multicast mask", self.multicast)
        require(self.done.peer is None, FORM, "a copy completes on a barrier of the block that receives it")

    @property
    def features(self) -> tuple[str, ...]:
        return ("tma",) + ("multicast",) * (self.multicast is not None)

    def describe(self) -> tuple[Effect, ...]:
        return (
            *_alignment_effects(self.view, self.window),
            GlobalAccess(self.window, self.view.shape, "read", "async", until=self.done),
            SharedAccess(self.view, "write", "async", until=self.done, multicast=self.multicast),
            Delivers(self.done, self.view.bytes, self.multicast),
        )

    def simulate(self, threads: SimulatedThreads) -> None:
        for thread in threads.each_active():
            self._start(threads, thread)

    def _start(self, threads: SimulatedThreads, thread: int) -> None:
        memory = threads.tensor(self.window.tensor)
        start = [threads.of_thread(at, thread) for at in self.window.start]
        targets = [threads.shared_matrix(self.view, thread, rank) for rank in threads.ranks(self.multicast, thread)]

        def copy() -> None:
            source, part = _overlap(memory, start, self.window, self.view)
            data = np.zeros(self.view.shape, memory.dtype)
            data[part] = memory[source].reshape(data[part].shape)
            if self.window.tensor.dtype is tf32:
                data = _rounded_to_tf32(data)
            for shared, index in targets:
                shared[index] = data

        threads.on_delivery(thread, copy)

    def emit(self, out: Writer) -> None:
        rank, wide, hinted = len(self.window.start), self.multicast is not None, self.evict != "normal"
        more = [("u32", out.barrier(self.done))]
        if self.multicast is not None:
            more.append(("u16", out.expr(self.multicast)))
        if hinted:
            more.append(("u64", _POLICIES[self.evict]))
        space = "cluster" if wide or out.target.capability < (12, 0) else "cta"
        head = (
            f"cp.async.bulk.tensor.{rank}d.shared::{space}.global.mbarrier::complete_tx::bytes"
            + ".multicast::cluster" * wide
            + ".L2::cache_hint" * hinted
        )
        tail = "".join(f", %{at}" for at in range(1, len(more)))
        _emit_boxes(
            out,
            self.view,
            self.window,
            f"tma_load_{rank}d{'_multicast' * wide}{'_hinted' * hinted}",
            lambda tensor: f"{head} [%{len(more)}], {tensor}, [%0]{tail};",
            more,
        )

    def cost(self) -> dict[str, float]:
        return _issue_cost(self.view)


def _issue_cost(view: View) -> dict[str, float]:
    rows, cols = _box(view)
    return {"memory": view.rows // rows * (view.cols // cols)}


@dataclass(frozen=True)
class TmaPrefetch(Instruction):
    """Ask L2 for the box that a `TmaLoad` into a view like `view` would read. The view itself is not touched."""

    feature = "tma"
    view: View
    window: Window

    def check(self) -> None:
        _check_copy(self.view, self.window)

    def describe(self) -> tuple[Effect, ...]:
        return _alignment_effects(self.view, self.window)

    def emit(self, out: Writer) -> None:
        rank = len(self.window.start)
        opcode = f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global"
        _emit_boxes(out, self.view, self.window, f"tma_prefetch_{rank}d", lambda tensor: f"{opcode} {tensor};", [])

    def cost(self) -> dict[str, float]:
        return _issue_cost(self.view)


def _whole_units(tensor: Tensor) -> tuple[Effect, ...]:
    unit, extent = 16 // tensor.dtype.size, tensor.shape[-1]
    what = f"the last extent of `{tensor}`, which a TMA store clips in 16-byte units,"
    if isinstance(extent, Const):
        return (Aligned(extent, unit, what),)
    return (
        Precondition(apply("eq", apply("mod", extent, Const(unit)), Const(0)), f"{what} must be a multiple of {unit}"),
    )


@dataclass(frozen=True)
class TmaStore(Instruction):
    """Copy a view to a box of a tensor, or with `reduce` combine it atomically. What lies outside is dropped.

    The hardware clips rows in 16-byte units, so the tensor's last extent must be a multiple of 16 bytes. The
    box may not start at a negative coordinate.
    """

    feature = "tma"
    window: Window
    view: View
    reduce: Literal["add", "min", "max"] | None = None
    evict: Eviction = "normal"

    def check(self) -> None:
        _check_copy(self.view, self.window)
        admitted = {"add": "i32 u32 u64 f16 bf16 f32", None: self.view.dtype.name}.get(
            self.reduce, "i32 u32 i64 u64 f16 bf16"
        )
        require(
            self.view.dtype.name in admitted.split(),
            TYPE,
            f"TMA cannot {self.reduce} {self.view.dtype}",
            f"use one of {admitted}",
        )

    def describe(self) -> tuple[Effect, ...]:
        mode: Mode = "update" if self.reduce else "write"
        order: Order = "relaxed" if self.reduce else "weak"
        return (
            *_alignment_effects(self.view, self.window),
            *_whole_units(self.window.tensor),
            SharedAccess(self.view, "read", "async", until=QUEUE),
            GlobalAccess(self.window, self.view.shape, mode, "async", until=QUEUE, order=order, op=self.reduce),
        )

    def simulate(self, threads: SimulatedThreads) -> None:
        for thread in threads.each_active():
            self._start(threads, thread)

    def _start(self, threads: SimulatedThreads, thread: int) -> None:
        memory = threads.tensor(self.window.tensor, row_bytes=16)
        start = [threads.of_thread(at, thread) for at in self.window.start]
        require(
            min(start) >= 0,
            OUT_OF_BOUNDS,
            f"a TMA store to `{self.window.tensor}` starts at {start}, and only a load's corner may be negative",
            "skip the store, or start it past the tensor's end",
        )
        shared, index = threads.shared_matrix(self.view, thread)
        combine: Any = {"add": np.add, "min": np.fmin, "max": np.fmax, None: None}[self.reduce]

        def read() -> Callable[[], None]:
            target, part = _overlap(memory, start, self.window, self.view)
            data = shared[index][part].reshape(memory[target].shape)

            def write() -> None:
                memory[target] = combine(memory[target], data) if combine else data
                threads.wrote(self.window.tensor, target, self)

            return write

        threads.enqueue(QUEUE, read, thread)

    def emit(self, out: Writer) -> None:
        rank, hinted = len(self.window.start), self.evict != "normal"
        head = (
            f"cp{'.reduce' * bool(self.reduce)}.async.bulk.tensor.{rank}d.global.shared::cta"
            f"{f'.{self.reduce}' * bool(self.reduce)}.bulk_group{'.L2::cache_hint' * hinted}"
        )
        _emit_boxes(
            out,
            self.view,
            self.window,
            f"tma_{self.reduce or 'store'}_{rank}d{'_hinted' * hinted}",
            lambda tensor: f"{head} {tensor}, {'[%1], %0' if hinted else '[%0]'};",
            [("u64", _POLICIES[self.evict])] if hinted else [],
        )

    def cost(self) -> dict[str, float]:
        return _issue_cost(self.view)


@dataclass(frozen=True)
class StoreCommit(Instruction):
    """Close this thread's group of TMA stores."""

    feature = "tma"

    def describe(self) -> tuple[Effect, ...]:
        return (Commits(QUEUE),)

    def emit(self, out: Writer) -> None:
        out.call("store_commit", "cp.async.bulk.commit_group;")


@dataclass(frozen=True)
class StoreWait(Instruction):
    """Block until at most `keep` of this thread's groups are unfinished or, with `reads_only`, still reading."""

    feature = "tma"
    keep: int
    reads_only: bool = False

    def check(self) -> None:
        require(0 <= self.keep < 8, FORM, f"a wait may leave 0 to 7 groups pending, not {self.keep}")

    def describe(self) -> tuple[Effect, ...]:
        return (Drains(QUEUE, self.keep, self.reads_only),)

    def emit(self, out: Writer) -> None:
        out.line(asm(f"cp.async.bulk.wait_group{'.read' * self.reads_only} {self.keep};"))
