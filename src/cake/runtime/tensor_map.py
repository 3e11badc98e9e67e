"""Tensor maps, the descriptors by which TMA addresses a tensor."""

from __future__ import annotations

import ctypes
import struct
from ctypes import addressof, byref, c_uint32, c_uint64, c_void_p
from functools import partial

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
    "f64": 8,
    "bf16": 9,
    "tf32": 11,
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
        words = (c_uint64 * (2 * rank + 1))()  # The address, and then the layout.
        self._write = partial(struct.Struct(f"{2 * rank}Q").pack_into, words, 0)
        self._encode = partial(
            driver.library().cuTensorMapEncodeTiled,
            *(byref(self.storage), MAP_TYPES.get(self.tensor.dtype.name, 0), rank),
            *(c_void_p.from_buffer(words), byref(words, 8), byref(words, 8 + 8 * rank)),
            *(byref((c_uint32 * rank)(*self.box[::-1])), byref((c_uint32 * rank)(*[1] * rank))),
            *(0, MAP_SWIZZLES[declared.swizzle], PROMOTE_128_BYTES, 0),
        )

    def encode(self, key: tuple[int, Layout]) -> bytes:
        """For an address and a layout. Raises `ValueError` if TMA cannot address such a tensor."""
        address, layout = key
        if 0 in layout and 0 in layout[: self.rank]:
            layout = (1,) * self.rank + (UNUSED_STRIDE,) * (self.rank - 1)
            address = self.device.blank + MAP_BYTES * (self.tensor.usage != "in")
        try:
            self._write(address, *layout)
        except struct.error:
            raise self._refusal(layout) from None
        if self._encode():
            raise self._refusal(layout)
        if self._may_need_mending and self._bytes(layout) < SMALL_TENSOR_BYTES:
            (c_uint64 * 2).from_buffer(self.storage)[1] &= ~(1 << 21)
        if len(self.known) >= MAPS_KEPT:
            self.known.clear()
        self.known[key] = encoded = self.storage.raw
        return encoded

    def _bytes(self, layout: Layout) -> int:
        return span(layout[: self.rank], (self.tensor.dtype.size, *layout[self.rank :]))

    def _refusal(self, layout: Layout) -> ValueError:
        shape, strides = layout[: self.rank][::-1], layout[self.rank :][::-1]
        return ValueError(
            f"TMA cannot address `{self.tensor}` (shape {shape}, byte strides {strides}, box {tuple(self.box)}): "
            "its address and strides must be multiples of 16 bytes"
        )
