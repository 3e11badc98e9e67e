"""Launching a compiled program. Its parameters have one home for all shapes, so a shape's plan is only some numbers."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import addressof, byref, c_uint64, c_void_p
from functools import lru_cache, partial
from typing import Any

from cake.codegen.abi import Lowered, TensorMap
from cake.ir.expr import Symbol
from cake.ir.launch import Symbols, scalar_value
from cake.ir.program import Kernel
from cake.ir.resources import Tensor
from cake.ir.tensor_views import contiguous_strides
from cake.runtime import driver
from cake.runtime.binding import write_binding
from cake.runtime.device import Device
from cake.runtime.driver import LaunchAttribute, LaunchConfig
from cake.runtime.host_code import HostCode, as_tuple
from cake.runtime.kinds import Streams
from cake.runtime.overlap import Overlaps
from cake.runtime.tensor_map import UNUSED_STRIDE, MapSlot

Runner = Callable[[list[Any]], None]
"""It takes an address for each tensor and a value for each scalar, in the program's order."""
SCRATCH_ALIGNMENT = 256
_SCALAR_FORMATS = {"f32": "f", "f64": "d", "i32": "i", "u32": "I", "i64": "q", "u64": "Q"}


class Loaded:
    """A program on a device. Two functions are written out for it: `sizes` for each shape, and `fill` for each call.

    There is a 64-bit word for each argument, then for each scratch tensor, then for each dimension or stride.
    """

    def __init__(
        self,
        lowered: Lowered,
        cubin: bytes,
        device: Device,
        overlaps: Overlaps | None = None,
        fixed: Symbols | None = None,
    ) -> None:
        """With `fixed` symbols it serves one shape, which is not checked."""
        self.lowered, self.program, self.device = lowered, lowered.program, device
        parameters = dict.fromkeys(each for entry in lowered.entries for each in entry.parameters)
        self._maps = {each: MapSlot(each, device) for each in parameters if isinstance(each, TensorMap)}
        self._dimensions = [
            each for each in parameters if isinstance(each, Symbol) and each not in self.program.arguments
        ]
        items = (*self.program.arguments, *self.program.scratch, *self._dimensions)
        self._places = {(isinstance(each, Symbol), each.name): place for place, each in enumerate(items)}
        self._words, self._configs = (c_uint64 * len(items))(), [_config(entry.kernel) for entry in lowered.entries]
        module = device.load(cubin)
        self._launches = [
            (
                entry.name,
                byref(config),
                device.function(module, entry.name, entry.kernel.shared_bytes, entry.kernel.cluster),
                byref((c_void_p * len(entry.parameters))(*map(self._address_of, entry.parameters))),
            )
            for entry, config in zip(lowered.entries, self._configs, strict=True)
        ]
        self._sizes, fill = self._write_out(overlaps, fixed)
        self._run = _launcher(device, fill)

    def plan(self, streams: Streams, geometry: Sequence[Any], values: Sequence[Any], bound: bool = False) -> Any:
        """The `Runner` for tensors with these shapes and strides, and scalars with these values.

        It is None for arguments that do not plainly fit, unless `bind` has accepted them and `bound` says so.
        """
        try:
            sized = self._sizes(geometry, values, bound)
        except ValueError:
            if bound:
                raise
            return None
        return sized and partial(self._run, streams, *sized)

    def _address_of(self, parameter: TensorMap | Tensor | Symbol) -> int:
        if isinstance(parameter, TensorMap):
            return addressof(self._maps[parameter].storage)
        return addressof(self._words) + 8 * self._places[isinstance(parameter, Symbol), parameter.name]

    def _write_out(
        self, overlaps: Overlaps | None, fixed: Symbols | None
    ) -> tuple[Callable[..., Any], Callable[..., None]]:
        """`sizes` gives the launches, the bytes of scratch, and the numbers that `fill` needs."""
        code = _Stages()
        if fixed is None:
            fits = write_binding(code.sizes, self.program, self.device.sm_count)
            code.sizes.lines.append(f"if not ({fits} or bound): return None")
        else:
            code.sizes.symbols = {name: code.sizes.constant(value) for name, value in fixed.items()}
        self._check_addresses(code, overlaps)
        scratch_bytes = self._fill_words(code)
        busy = self._fill_launches(code)
        launches = " + ".join(
            f"({code.sizes.constant((launch,))} if {condition} else ())"
            for launch, condition in zip(self._launches, busy, strict=True)
        )
        code.sizes.lines.append(f"return {launches or ()}, {scratch_bytes}, {as_tuple(code.kept)}")
        code.fill.lines.insert(0, f"{as_tuple(code.kept.values())} = sized")
        items = "".join(f", item{at}" for at in range(len(self.program.arguments)))
        return code.sizes.define("sizes(geometry, values, bound)"), code.fill.define(
            f"fill(sized, scratch, stream{items})"
        )

    def _check_addresses(self, code: _Stages, overlaps: Overlaps | None) -> None:
        fill, spans = code.fill, {}
        for at, tensor in enumerate(self.program.arguments):
            if isinstance(tensor, Tensor):
                spans[at] = span = code.keep(_span_bytes(code.sizes, tensor))
                if (alignment := self.lowered.alignment.get(tensor.name, 1)) > 1:
                    refuse = fill.constant(partial(_refuse_address, tensor, alignment))
                    fill.lines.append(f"if item{at} & {alignment - 1} and {span}: {refuse}(item{at})")
        for a, b in overlaps.pairs if overlaps else ():
            look = f"{fill.constant(overlaps)}.look_closely({a}, {b}, {code.keep('geometry')}, item{a}, item{b})"
            fill.lines.append(f"if -{spans[b]} < item{b} - item{a} < {spans[a]}: {look}")

    def _fill_words(self, code: _Stages) -> str:
        """Gives the bytes of scratch."""
        fill, sizes, words, end = code.fill, code.sizes, [], "0"
        for at, each in enumerate(self.program.arguments):
            is_tensor = isinstance(each, Tensor)
            words.append(("Q", f"item{at}") if is_tensor else ("8s", f"{fill.constant(_packer(each))}(item{at})"))
        for at, tensor in enumerate(self.program.scratch, len(words)):
            fill.lines.append(f"item{at} = scratch + {code.keep(end)}")
            words.append(("Q", f"item{at}"))
            size = f"max(1, {_span_bytes(sizes, tensor)}) + {SCRATCH_ALIGNMENT - 1} & {-SCRATCH_ALIGNMENT}"
            end = sizes.local(f"{end} + ({size})")
        words += [("q", code.keep(sizes.value(each))) for each in self._dimensions]
        write = struct.Struct("".join(form for form, _ in words)).pack_into
        fill.lines.append(f"{fill.constant(write)}({fill.constant(self._words)}, 0, {', '.join(w for _, w in words)})")
        return end

    def _fill_launches(self, code: _Stages) -> list[str]:
        """Gives each launch's condition. One with no blocks is left out, and so are its tensor maps."""
        fill, sizes, entries = code.fill, code.sizes, self.lowered.entries
        grids = [sizes.values(entry.kernel.grid) for entry in entries]
        busy = [sizes.local(f"0 not in {sizes.local(grid)}") for grid in grids]
        write = fill.constant(struct.Struct("3I").pack_into)
        for config, grid in zip(map(fill.constant, self._configs), grids, strict=True):
            fill.lines.append(f"{write}({config}, 0, *{code.keep(sizes.local(grid))}); {config}.stream = stream")
        for declared, slot in self._maps.items():
            tensor = declared.tensor
            needed = " or ".join(
                each for each, entry in zip(busy, entries, strict=True) if declared in entry.parameters
            )
            layout, offset = code.keep(f"({needed}) and {_layout(sizes, tensor)}"), sizes.value(tensor.offset)
            start = f"item{self._places[False, tensor.name]}"
            start += "" if offset == "(0)" else f" + {code.keep(f'{offset} * {tensor.dtype.size}')}"
            storage, known, encode = map(fill.constant, (slot.storage, slot.known.get, slot.encode))
            fill.lines.append(f"if {layout}: {storage}.raw = {known}(key := ({start}, {layout})) or {encode}(key)")
        return busy


class _Stages:
    def __init__(self) -> None:
        self.sizes, self.fill, self.kept = HostCode(), HostCode(), dict[str, str]()

    def keep(self, text: str) -> str:
        """The name in `fill` of what `sizes` computes."""
        return self.kept.setdefault(text, f"kept{len(self.kept)}")


def _launcher(device: Device, fill: Callable[..., None]) -> Callable[..., None]:
    """The hot path, as a closure: its names are the cheapest that Python has to look up."""
    index, context, lock, found = device.index, device.context, threading.Lock(), c_void_p()
    launch, get_context, found_at = driver.library().cuLaunchKernelEx, driver.library().cuCtxGetCurrent, byref(found)
    filled = None

    def run(streams: Streams, launches: Sequence[Any], scratch_bytes: int, sized: Any, values: list[Any]) -> None:
        # The allocator is stream-ordered, so the scratch memory can go back as soon as the launches are queued.
        nonlocal filled
        scratch = 0
        with lock:
            get_context(found_at)
            if found.value == context and (not scratch_bytes or streams.selected() == index):
                stream = streams.current(index)
                try:
                    if scratch_bytes:
                        scratch = streams.allocate(scratch_bytes, stream)
                    wanted = (sized, scratch, stream, *values)
                    if wanted != filled:
                        filled = None  # A value may be refused half-way.
                        fill(*wanted)
                        filled = wanted
                    for name, config, function, parameters in launches:
                        if status := launch(config, function, parameters, None):
                            raise driver.failure(status, f"launching `{name}`")
                    return None
                finally:
                    if scratch:
                        streams.release(scratch)
        with streams.select(index), device.current():
            return run(streams, launches, scratch_bytes, sized, values)

    return run


def _config(kernel: Kernel) -> LaunchConfig:
    config = LaunchConfig((0, 0, 0), (kernel.threads, 1, 1), kernel.shared_bytes)
    wanted = [LaunchAttribute.PROGRAMMATIC_STREAM_SERIALIZATION] * kernel.dependent
    wanted += [LaunchAttribute.COOPERATIVE] * kernel.cooperative
    if wanted:
        config.attributes = (LaunchAttribute * len(wanted))(*(LaunchAttribute(each, 0, (1,)) for each in wanted))
        config.attribute_count = len(wanted)
    return config


def _span_bytes(code: HostCode, tensor: Tensor) -> str:
    """From its first byte to its last; none if it is empty."""
    shape = [*map(code.value, tensor.shape)]
    if tensor.strides == contiguous_strides(tensor.shape):
        return code.local(" * ".join([str(tensor.dtype.size), *shape[::-1]]))
    steps = zip(shape, map(code.value, tensor.strides), strict=True)
    last = " + ".join(f"({size} - 1) * {stride}" for size, stride in steps)
    return code.local(f"{' and '.join(shape)} and ({last} + 1) * {tensor.dtype.size}")


def _layout(code: HostCode, tensor: Tensor) -> str:
    shape, strides = ([*map(code.value, part[::-1])] for part in (tensor.shape, tensor.strides))
    in_bytes = [
        f"{stride} * {tensor.dtype.size} if {size} > 1 else {UNUSED_STRIDE}"
        for size, stride in zip(shape, strides, strict=True)
    ]
    return as_tuple(shape + in_bytes[1:])


def _packer(symbol: Any) -> Callable[[Any], bytes]:
    """From a scalar's value to its bytes."""

    def converted(value: Any) -> bytes:
        return symbol.dtype.storage.type(scalar_value(symbol, value)).tobytes()

    if symbol.dtype.name not in _SCALAR_FORMATS:
        return lru_cache(64, typed=True)(converted)
    pack = struct.Struct(f"<{_SCALAR_FORMATS[symbol.dtype.name]}").pack

    def packed(value: Any) -> bytes:
        try:
            return pack(value)
        except (struct.error, OverflowError):
            return converted(value)

    return packed


def _refuse_address(tensor: Tensor, alignment: int, address: int) -> None:
    raise ValueError(f"`{tensor}` must start at a multiple of {alignment} bytes, not {address:#x}: pass a fresh copy")
