"""What differs between NumPy, torch, CuPy and our own arrays. We never import torch or CuPy first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from cake.ir.dtypes import DType, dtype_named
from cake.runtime import memory
from cake.runtime.device import device_at
from cake.runtime.memory import DeviceArray


class Streams(NamedTuple):
    """A library's current stream and stream-ordered allocator on one GPU."""

    selected: Callable[[], int]
    select: Callable[[int], AbstractContextManager[Any]]
    current: Callable[[int], int]
    allocate: Callable[[int, int], int]
    release: Callable[[int], None]


@lru_cache(1024)
def _in_elements(strides: tuple[int, ...], size: int) -> tuple[int, ...]:
    """A stride of no whole number of elements is reported as negative, which nothing accepts."""
    return tuple(-1 if stride % size else stride // size for stride in strides)


class Kind:
    """NumPy arrays, and the interface of the other kinds. Strides are in elements."""

    name = "a NumPy array"

    def strides(self, array: Any) -> tuple[int, ...]:
        return _in_elements(array.strides, array.dtype.itemsize)

    def address(self, array: Any) -> int:
        return array.ctypes.data

    def is_contiguous(self, array: Any) -> bool:
        return memory.is_dense(array.shape, self.strides(array))

    def gpu(self, array: Any) -> int | None:
        """The index of the GPU that holds it."""
        return None

    def writable(self, array: Any) -> bool:
        return array.flags.writeable

    def needs_gradient(self, array: Any) -> bool:
        return False

    def empty(self, like: Any, shape: Sequence[int], dtype: DType) -> Any:
        return np.empty(shape, dtype.storage)

    def zero(self, array: Any) -> None:
        array[...] = 0

    def assign(self, array: Any, source: Any) -> None:
        array[...] = source

    def to_numpy(self, array: Any) -> np.ndarray:
        """A view of an array on the host; a copy of one on a GPU."""
        return np.asarray(array)

    def from_numpy(self, like: Any, host: np.ndarray) -> Any:
        return host

    def streams(self, index: int) -> Streams:
        raise NotImplementedError


class OwnKind(Kind):
    name = "a NumPy array kept on the GPU"

    def strides(self, array: DeviceArray) -> tuple[int, ...]:
        return array.steps

    def address(self, array: DeviceArray) -> int:
        return array.address

    def gpu(self, array: DeviceArray) -> int:
        return array.memory.device.index

    def writable(self, array: DeviceArray) -> bool:
        return array.memory.writable

    def empty(self, like: DeviceArray, shape: Sequence[int], dtype: DType) -> DeviceArray:
        return DeviceArray.empty(shape, dtype.storage, like.memory.device)

    def zero(self, array: DeviceArray) -> None:
        array.zero()

    def assign(self, array: DeviceArray, source: Any) -> None:
        array.assign(source)

    def from_numpy(self, like: DeviceArray, host: np.ndarray) -> DeviceArray:
        return DeviceArray.of(host, like.memory.device)

    def streams(self, index: int) -> Streams:
        device = device_at(index)
        return Streams(
            lambda: index,
            nullcontext,
            lambda _: 0,
            lambda size, _: memory.allocate(device, size),
            partial(memory.release, device),
        )


class TorchKind(Kind):
    name = "a torch tensor"

    def __init__(self) -> None:
        import torch

        self.torch = torch
        self.types: dict[DType, Any] = {}
        tensor = torch.Tensor  # Its own methods, with no Python around them.
        vars(self).update(strides=tensor.stride, address=tensor.data_ptr, is_contiguous=tensor.is_contiguous)

    def gpu(self, array: Any) -> int | None:
        if array.is_cuda:
            return array.get_device()
        if not array.is_cpu:
            raise ValueError(f"a tensor must be on a CUDA device or the CPU, not on {array.device}")
        return None

    def writable(self, array: Any) -> bool:
        return True

    def needs_gradient(self, array: Any) -> bool:
        return array.requires_grad and self.torch.is_grad_enabled()

    def type_of(self, dtype: DType) -> Any:
        return self.types.get(dtype) or self.types.setdefault(dtype, getattr(self.torch, dtype.storage.name))

    def empty(self, like: Any, shape: Sequence[int], dtype: DType) -> Any:
        return like.new_empty(shape, dtype=self.types.get(dtype) or self.type_of(dtype))

    def zero(self, array: Any) -> None:
        array.zero_()

    def assign(self, array: Any, source: Any) -> None:
        array.copy_(source)

    def to_numpy(self, array: Any) -> np.ndarray:
        # torch cannot hand bf16 or fp8 to NumPy, so the bits travel as integers.
        dtype = dtype_of(array)
        bits = array.detach().view(getattr(self.torch, f"int{dtype.bits}"))
        if array.is_cuda:
            flat = bits.as_strided((memory.span(bits.shape, bits.stride()),), (1,))
            bits = flat.cpu().as_strided(bits.shape, bits.stride(), 0)
        return bits.numpy().view(dtype.storage)

    def from_numpy(self, like: Any, host: np.ndarray) -> Any:
        if not host.flags.writeable or any(stride < 0 for stride in host.strides):
            host = host.copy()
        return self.torch.from_numpy(host.view(f"i{host.itemsize}")).view(self.type_of(dtype_of(host))).to(like.device)

    def streams(self, index: int) -> Streams:
        # The private functions are what the public ones call, without several microseconds of Python around them.
        cuda, private = self.torch.cuda, partial(getattr, self.torch._C)
        return Streams(
            private("_cuda_getDevice", cuda.current_device),
            cuda.device,
            private("_cuda_getCurrentRawStream", lambda index: cuda.current_stream(index).cuda_stream),
            private(
                "_cuda_cudaCachingAllocator_raw_alloc",
                lambda size, stream: cuda.caching_allocator_alloc(size, index, stream),
            ),
            private("_cuda_cudaCachingAllocator_raw_delete", cuda.caching_allocator_delete),
        )


class CupyKind(Kind):
    name = "a CuPy array"

    def __init__(self) -> None:
        import cupy

        self.cupy = cupy

    def address(self, array: Any) -> int:
        return array.data.ptr

    def gpu(self, array: Any) -> int:
        return array.data.device_id

    def writable(self, array: Any) -> bool:
        return True

    def empty(self, like: Any, shape: Sequence[int], dtype: DType) -> Any:
        with like.device:
            return self.cupy.empty(shape, dtype.storage)

    def zero(self, array: Any) -> None:
        with array.device:
            array.data.memset_async(0, array.nbytes)

    def assign(self, array: Any, source: Any) -> None:
        with array.device:
            array[...] = source

    def to_numpy(self, array: Any) -> np.ndarray:
        return array.get()

    def from_numpy(self, like: Any, host: np.ndarray) -> Any:
        with like.device:
            return self.cupy.asarray(host.view(f"u{host.itemsize}")).view(host.dtype)

    def streams(self, index: int) -> Streams:
        cuda, held = self.cupy.cuda, {}

        def allocate(size: int, stream: int) -> int:
            pointer = cuda.alloc(size)
            held[pointer.ptr] = pointer
            return pointer.ptr

        return Streams(
            cuda.runtime.getDevice, cuda.Device, lambda _: cuda.get_current_stream().ptr, allocate, held.__delitem__
        )


class _Kinds(dict[type, Kind]):
    def __missing__(self, cls: type) -> Kind:
        return _learn(cls, "an argument")


NUMPY, OWN = Kind(), OwnKind()
KINDS = _Kinds({np.ndarray: NUMPY, DeviceArray: OWN})
"""Every class of array that has been seen. Indexing learns a new one, or raises `TypeError`."""
TORCH_CLASSES: set[type] = set()
_LIBRARIES: dict[tuple[str, str], Callable[[], Kind]] = {
    ("numpy", "ndarray"): lambda: NUMPY,
    ("torch", "Tensor"): cache(TorchKind),
    ("cupy", "ndarray"): cache(CupyKind),
}
_DTYPES: dict[Any, DType] = {}


def kind_of(array: Any, name: str = "an argument") -> Kind:
    return KINDS.get(type(array)) or _learn(type(array), name)


def _learn(cls: type, name: str) -> Kind:
    if any(base.__name__ in ("MaskedArray", "MaskedTensor") for base in cls.__mro__):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored: fill in or drop the masked values")
    if issubclass(cls, np.matrix):
        raise ForeignArray(f"{name} is an np.matrix, which only ever has two axes: pass `np.asarray` of it")
    for base in cls.__mro__:
        make = _LIBRARIES.get((base.__module__, base.__name__))
        if make:
            KINDS[cls] = kind = make()
            if isinstance(kind, TorchKind):
                TORCH_CLASSES.add(cls)
            return kind
    problem = ForeignArray if is_foreign(cls) else TypeError
    raise problem(f"{name} must be a NumPy array, a torch tensor, or a DLPack or CUDA array, not {cls.__name__}")


class ForeignArray(TypeError):
    """An array of no known kind was met, which `foreign` can view as one."""


def is_foreign(cls: type) -> bool:
    known = cls is DeviceArray or any((base.__module__, base.__name__) in _LIBRARIES for base in cls.__mro__)
    shares_memory = hasattr(cls, "__dlpack__") or hasattr(cls, "__cuda_array_interface__")
    return issubclass(cls, np.matrix) or (shares_memory and not known)


def mark_written(arguments: Sequence[Any], places: Sequence[int]) -> None:
    """Tell autograd of writes that it cannot see, so that it refuses a gradient that would use the old values."""
    for at in places:
        if type(item := arguments[at]) in TORCH_CLASSES:
            KINDS[type(item)].torch.autograd.graph.increment_version(item)  # type: ignore[attr-defined]


def dtype_of(array: Any) -> DType:
    """Raises `TypeError` for a type that the IR lacks, or the other byte order."""
    return _DTYPES.get(array.dtype) or _DTYPES.setdefault(array.dtype, dtype_named(str(array.dtype)))
