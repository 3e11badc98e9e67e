"""What a library function needs in order to take NumPy, torch or CuPy arrays and return the same kind.

    @replayed
    def double(x):
        arrays.check(x=x)
        out = arrays.empty(x, x.shape)
        double_schedule(arrays.contiguous(x), out)
        return out

A function of many launches keeps host arrays on the GPU in between: `given = arrays.resident(x)`, allocate like
`given`, and end with `arrays.convert(result, x)`. `shape`, `ndim`, `reshape`, `.T` and slices work on every kind.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from cake.ir.dtypes import DType
from cake.runtime.device import chosen_device, current_device, device_at, simulated_target
from cake.runtime.executable import describe_place, refuse_gradient
from cake.runtime.kinds import KINDS, OWN, dtype_of, kind_of
from cake.runtime.memory import DeviceArray
from cake.runtime.replay import replayed
from cake.targets import TARGETS, Target

__all__ = [
    "Array",
    "aligned",
    "assign",
    "broadcast",
    "card_bytes",
    "check",
    "contiguous",
    "convert",
    "copy",
    "dtype_of",
    "empty",
    "empty_aligned",
    "expect",
    "is_aligned",
    "is_contiguous",
    "on_gpu",
    "replayed",
    "resident",
    "sm_count",
    "starts_aligned",
    "strides",
    "target",
    "to_numpy",
    "zeros",
]

Array = Any
"""A NumPy, torch or CuPy array."""
ALIGNMENT = 16
"""What TMA and vector loads need of an address and of strides, in bytes."""


def check(**named: Any) -> None:
    """Raise unless all that are not None are arrays of one kind, on one device, and need no gradient."""
    wanted = None
    for name, array in named.items():
        if array is None:
            continue
        kind = KINDS.get(type(array)) or kind_of(array, f"`{name}`")
        if getattr(array, "requires_grad", False) and kind.needs_gradient(array):
            refuse_gradient(name, array)
        if wanted is None:
            first, wanted, gpu = name, kind, kind.gpu(array)
        elif kind.gpu(array) != gpu or kind is not wanted:
            ours, theirs = describe_place(kind, kind.gpu(array)), describe_place(wanted, gpu)
            raise (ValueError if kind is wanted else TypeError)(f"`{name}` is {ours}, but `{first}` is {theirs}")


def expect(name: str, array: Any, shape: Sequence[int], *dtypes: DType) -> None:
    """Raise unless the array has this shape and one of these types."""
    if (found := dtype_of(array)) not in dtypes:
        raise TypeError(f"`{name}` must be {' or '.join(map(str, dtypes))}, not {found}")
    if array.shape != tuple(shape):
        raise ValueError(f"`{name}` must have shape {tuple(shape)}, not {tuple(array.shape)}")


def empty(like: Any, shape: Sequence[int], dtype: DType | None = None) -> Any:
    """A contiguous array of the kind and on the device of `like`, and of its type unless `dtype` is given."""
    return KINDS[type(like)].empty(like, tuple(shape), dtype or dtype_of(like))


def zeros(like: Any, shape: Sequence[int], dtype: DType | None = None) -> Any:
    array = empty(like, shape, dtype)
    KINDS[type(array)].zero(array)
    return array


def empty_aligned(like: Any, shape: Sequence[int], dtype: DType | None = None) -> Any:
    """Like `empty`, with rows padded to 16 bytes. Pass it to a tensor that is declared strided."""
    padding = -shape[-1] % (ALIGNMENT // (dtype or dtype_of(like)).size)
    padded = empty(like, (*shape[:-1], shape[-1] + padding), dtype)
    return padded[..., : shape[-1]] if padding else padded


def strides(array: Any) -> tuple[int, ...]:
    """In elements."""
    return KINDS[type(array)].strides(array)


def on_gpu(array: Any) -> bool:
    return KINDS[type(array)].gpu(array) is not None


def is_contiguous(array: Any) -> bool:
    return KINDS[type(array)].is_contiguous(array)


def is_aligned(array: Any) -> bool:
    """Whether TMA can address it: adjacent elements in each row, and every row at a multiple of 16 bytes."""
    kind = KINDS[type(array)]
    *outer, last = steps = kind.strides(array)
    unit = ALIGNMENT // array.dtype.itemsize
    if last != 1 or math.gcd(*outer) % unit or min(steps) <= 0:
        # An axis of one element may have any stride.
        *sizes, width = array.shape
        if (last != 1 and width > 1) or any(
            size > 1 and (step <= 0 or step % unit) for size, step in zip(sizes, outer, strict=True)
        ):
            return False
    return kind.address(array) % ALIGNMENT == 0 or kind.gpu(array) is None


def contiguous(array: Any) -> Any:
    """The array itself if it is contiguous and starts at a multiple of 16 bytes, and otherwise a copy that does."""
    return array if KINDS[type(array)].is_contiguous(array) and starts_aligned(array) else copy(array)


def aligned(array: Any) -> Any:
    """The array itself if `is_aligned`, and otherwise a copy with padded rows."""
    if is_aligned(array):
        return array
    if kind_of(array) is OWN:
        return convert(_padded_copy(array.numpy()), array)
    return _padded_copy(array)


def broadcast(array: Any, shape: Sequence[int]) -> Any:
    """A view that repeats axes of one element. It works while torch traces, too."""
    if tuple(array.shape) == tuple(shape):
        return array
    if any(size not in (1, wanted) for size, wanted in zip(array.shape, shape, strict=True)):
        raise ValueError(f"an array of shape {tuple(array.shape)} does not broadcast to {tuple(shape)}")
    return (
        array.expand(*shape) if hasattr(array, "expand") else array_namespace(array).broadcast_to(array, tuple(shape))
    )


def copy(array: Any) -> Any:
    """A contiguous copy."""
    result = empty(array, array.shape)
    assign(result, array)
    return result


def assign(array: Any, source: Any) -> None:
    """`array[...] = source`, for a source of any kind."""
    KINDS[type(array)].assign(array, convert(source, array))


def to_numpy(array: Any) -> np.ndarray:
    """A view of an array on the host. An array on a GPU is copied, which waits for the GPU."""
    return KINDS[type(array)].to_numpy(array)


def convert(array: Any, like: Any) -> Any:
    """The same values, of the kind and on the device of `like`. It copies only if it must."""
    kind, wanted = kind_of(array), kind_of(like)
    if kind is wanted and kind.gpu(array) == kind.gpu(like):
        return array
    return wanted.from_numpy(like, kind.to_numpy(array))


def resident(array: Any) -> Any:
    """A host array copied to the GPU, if schedules run there; anything else, None too, as it is."""
    if array is None or on_gpu(array) or chosen_device() == "sim":
        return array
    return DeviceArray.of(to_numpy(array))


def sm_count(like: Any) -> int:
    """The multiprocessors of the GPU that would compute on `like`; in the simulator, those of an H100."""
    gpu = KINDS[type(like)].gpu(like)
    if gpu is not None:
        return device_at(gpu).sm_count
    return current_device().sm_count if chosen_device() == "cuda" else TARGETS["sm_90a"].sm_count


def card_bytes(like: Any) -> int:
    """The memory of the GPU that would compute on `like`; in the simulator, that of an H100."""
    if chosen_device() == "sim":
        return 80 << 30
    gpu = KINDS[type(like)].gpu(like)
    return (current_device() if gpu is None else device_at(gpu)).total_bytes


def target(like: Any) -> Target:
    """The chip that would compute on `like`; in the simulator, the one that CAKE_TARGET names, or else Hopper."""
    if chosen_device() == "sim":
        return TARGETS[simulated_target([*TARGETS], "cake.kernels")]
    gpu = KINDS[type(like)].gpu(like)
    return (current_device() if gpu is None else device_at(gpu)).target


def starts_aligned(array: Any) -> bool:
    kind = KINDS[type(array)]
    return kind.address(array) % ALIGNMENT == 0 or kind.gpu(array) is None


def _padded_copy(array: Any) -> Any:
    result = empty_aligned(array, array.shape)
    assign(result, array)
    return result
