"""Tensor maps, the descriptors by which TMA addresses a tensor."""

from __future__ import annotations

import ctypes
import struct
from ctypes import addressof, c_uint32, c_uint64, c_void_p

from cake.codegen.abi import TensorMap
from cake.runtime import driver
from cake.runtime.device import Device
from cake.runtime.memory import span

MAP_BYTES, MAP_ALIGNMENT = 128, 64
MAPS_KEPT = 2048
MAP_TYPES = {
    "u16": 1,
    "i16": 1,
    "u32": 2,
    "i32": 3,
    "u64": 4,
    "i64": 5,
    "f16": 6,
    "f32": 7,
    "tf32": 7,
    "f64": 8,
    "bf16": 9,
}
"""`CUtensorMapDataType`; the one-byte types are all 0."""
MAP_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
PROMOTE_128_BYTES = 2
UNUSED_STRIDE = 16
"""For an axis of one element, whose own stride the driver might refuse."""
SMALL_TENSOR_BYTES, LAST_FAULTY_DRIVER = 128 << 10, 13010
"""On Blackwell, drivers up to this one set bit 85 of a smaller tensor's map wrongly. CUTLASS clears it too."""

Layout = tuple[int, ...]
"""Extents, then the byte strides of all axes but the innermost. Both go outwards, as the driver takes them."""


class MapSlot:
    """A tensor map among a kernel's parameters. Its bytes are kept by address and layout, which often recur."""

    def __init__(self, declared: TensorMap, device: Device) -> None:
        self.tensor, self.box, self.rank, self.device = declared.tensor, declared.box, len(declared.box), device
        room, rank = ctypes.create_string_buffer(MAP_BYTES + MAP_ALIGNMENT), self.rank
        self.storage = (ctypes.c_char * MAP_BYTES).from_buffer(room, -addressof(room) % MAP_ALIGNMENT)
        self.known: dict[tuple[int, Layout], bytes] = {}
        self._may_need_mending = device.capability >= (10, 0) and (driver.version() or 0) <= LAST_FAULTY_DRIVER
        self._start, self._axes = c_void_p(), (c_uint64 * (2 * rank))()
        self._write_axes, self._encode = (
            struct.Struct(f"{2 * rank - 1}Q").pack_into,
            driver.library().cuTensorMapEncodeTiled,
        )
        self._arguments = (
            *(self.storage, MAP_TYPES.get(self.tensor.dtype.name, 0), rank, self._start),
            *(self._axes, c_void_p(addressof(self._axes) + 8 * rank)),
            *((c_uint32 * rank)(*self.box[::-1]), (c_uint32 * rank)(*[1] * rank)),
            *(0, MAP_SWIZZLES[declared.swizzle], PROMOTE_128_BYTES, 0),
        )

    def encode(self, key: tuple[int, Layout]) -> bytes:
        """For an address and a layout. Raises `ValueError` if TMA cannot address such a tensor."""
        (address, layout), rank = key, self.rank
        if 0 in layout and 0 in layout[:rank]:
            layout = (1,) * rank + (UNUSED_STRIDE,) * (rank - 1)
            address = self.device.blank + MAP_BYTES * (self.tensor.usage != "in")
        self._start.value = address
        try:
            self._write_axes(self._axes, 0, *layout)
        except struct.error:
            raise self._refusal(layout) from None
        if self._encode(*self._arguments):
            raise self._refusal(layout)
        if (
            self._may_need_mending
            and span(layout[:rank], (self.tensor.dtype.size, *layout[rank:])) < SMALL_TENSOR_BYTES
        ):
            (c_uint64 * 2).from_buffer(self.storage)[1] &= ~(1 << 21)
        if len(self.known) >= MAPS_KEPT:
            self.known.clear()
        self.known[key] = encoded = self.storage.raw
        return encoded

    def _refusal(self, layout: Layout) -> ValueError:
        shape, strides = layout[: self.rank][::-1], layout[self.rank :][::-1]
        return ValueError(
            f"TMA cannot address `{self.tensor}` (shape {shape}, byte strides {strides}, box {tuple(self.box)}): "
            "its address and strides must be multiples of 16 bytes"
        )
