"""Element types, and how their values are rounded, stored and computed with on the host."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int
    storage: np.dtype[Any]
    """The NumPy type of the bytes in memory."""

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_named, (self.name,)

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_narrow(self) -> bool:
        """Several elements of a tile share one 32-bit register."""
        return self.bits < 32 and self.kind != "bool"

    @property
    def compute(self) -> np.dtype[Any]:
        """The NumPy type that holds simulated registers. NumPy's narrow floats are too slow to compute in."""
        return np.dtype(np.float32) if self.is_float and self.bits < 32 else self.storage

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer or boolean type."""
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.bits) - 1

    def wrap(self, number: int) -> int:
        low, high = self.limits
        return number if low <= number <= high else (number - low) % (high - low + 1) + low

    def convert(self, values: Any) -> np.ndarray:
        """Convert as the GPU does: floats round to nearest; fp8 and float-to-integer conversions saturate."""
        array = np.asarray(values)
        if self.is_integer and array.dtype.kind == "f":
            low, high = self.limits
            wide = np.nan_to_num(array.astype(np.float64))
            inside = np.where((wide > low) & (wide < high), wide, 0).astype(self.storage)
            return np.where(
                wide >= high, self.storage.type(high), np.where(wide <= low, self.storage.type(low), inside)
            )
        if self is tf32:
            single = array.astype(np.float32)
            rounded = ((single.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(np.float32)
            return np.where(np.isfinite(single), rounded, single)
        if self.is_float and self.bits == 8:
            largest = float(ml_dtypes.finfo(self.storage).max)
            array = np.clip(array.astype(np.float32), -largest, largest)
        return array.astype(self.storage, copy=False).astype(self.compute, copy=False)


boolean = DType("bool", "bool", 8, np.dtype(np.bool_))
i8 = DType("i8", "int", 8, np.dtype(np.int8))
i16 = DType("i16", "int", 16, np.dtype(np.int16))
i32 = DType("i32", "int", 32, np.dtype(np.int32))
i64 = DType("i64", "int", 64, np.dtype(np.int64))
u8 = DType("u8", "uint", 8, np.dtype(np.uint8))
u16 = DType("u16", "uint", 16, np.dtype(np.uint16))
u32 = DType("u32", "uint", 32, np.dtype(np.uint32))
u64 = DType("u64", "uint", 64, np.dtype(np.uint64))
e4m3 = DType("e4m3", "float", 8, np.dtype(ml_dtypes.float8_e4m3fn))
e5m2 = DType("e5m2", "float", 8, np.dtype(ml_dtypes.float8_e5m2))
f16 = DType("f16", "float", 16, np.dtype(np.float16))
bf16 = DType("bf16", "float", 16, np.dtype(ml_dtypes.bfloat16))
f32 = DType("f32", "float", 32, np.dtype(np.float32))
f64 = DType("f64", "float", 64, np.dtype(np.float64))
tf32 = DType("tf32", "float", 32, np.dtype(np.float32))
"""float32 bits of which a tensor core reads only the top 19. A type of its own, so that the loss is never silent."""

DTYPES = {
    dtype.name: dtype
    for dtype in (boolean, i8, i16, i32, i64, u8, u16, u32, u64, e4m3, e5m2, f16, bf16, f32, f64, tf32)
}
_BY_STORAGE = {dtype.storage.name: dtype for dtype in DTYPES.values() if dtype is not tf32}


def dtype_named(name: str) -> DType:
    """The type with this name, ours (`bf16`) or NumPy's and torch's (`bfloat16`)."""
    found = DTYPES.get(name) or _BY_STORAGE.get(name.removeprefix("torch."))
    if found is None:
        raise TypeError(f"{name} is not a supported element type; the types are {', '.join(DTYPES)}")
    return found
