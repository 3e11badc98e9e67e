"""The few calls of the CUDA driver that we need.

They go through ctypes: a launch then takes prebuilt structures by pointer, with no conversion of its arguments.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

OUT_OF_MEMORY, NO_DEVICE = 2, 100
_RELAXED_CAPTURE = 2
TOO_OLD = "install NVIDIA driver 580 or newer; or 525 or newer, with `pip install 'nvidia-cuda-nvrtc-cu12>=12.9'`"

_SIGNATURES: dict[str, list[Any] | None] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGetName": [c_void_p, c_int, c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxGetDevice": [POINTER(c_int)],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuCtxSynchronize": [],
    "cuThreadExchangeStreamCaptureMode": [POINTER(c_int)],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuModuleGetGlobal_v2": [POINTER(c_uint64), c_void_p, c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuMemAllocAsync": [POINTER(c_uint64), c_size_t, c_void_p],
    "cuDeviceGetMemPool": [POINTER(c_void_p), c_int],
    "cuMemPoolGetAttribute": [c_void_p, c_int, c_void_p],
    "cuMemPoolSetAttribute": [c_void_p, c_int, c_void_p],
    "cuMemFreeAsync": [c_uint64, c_void_p],
    "cuMemsetD8Async": [c_uint64, ctypes.c_ubyte, c_size_t, c_void_p],
    "cuMemcpyHtoD_v2": [c_uint64, c_void_p, c_size_t],
    "cuMemcpyDtoH_v2": [c_void_p, c_uint64, c_size_t],
    "cuMemcpyDtoDAsync_v2": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemGetInfo_v2": [POINTER(c_size_t), POINTER(c_size_t)],
    "cuMemHostAlloc": [POINTER(c_void_p), c_size_t, c_uint],
    "cuPointerGetAttribute": [POINTER(c_int), c_int, c_uint64],
    "cuStreamCreate": [POINTER(c_void_p), c_uint],
    "cuStreamSynchronize": [c_void_p],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuEventSynchronize": [c_void_p],
    "cuEventCreate": [POINTER(c_void_p), c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
    "cuEventDestroy_v2": [c_void_p],
    "cuTensorMapEncodeTiled": None,
    "cuLaunchKernelEx": None,
    "cuCtxGetCurrent": None,
}
"""Those on a launch's path are left undeclared, which is faster. They only get ctypes objects and small integers."""


class DeviceError(RuntimeError):
    """There is no usable GPU, or the driver reported a failure."""


class LaunchAttribute(ctypes.Structure):
    COOPERATIVE, PROGRAMMATIC_STREAM_SERIALIZATION = 2, 6
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint64 * 8))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


@cache
def library() -> Any:
    """The initialized driver. Raises `DeviceError`, saying why, where there is none."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError("no NVIDIA driver was found (libcuda.so.1 is missing)") from None
    for name, arguments in _SIGNATURES.items():
        if not hasattr(cuda, name):
            raise DeviceError(f"the NVIDIA driver is too old (it lacks {name}): {TOO_OLD}")
        getattr(cuda, name).argtypes = arguments
    status = cuda.cuInit(0)
    if status:
        raise DeviceError(
            "the NVIDIA driver sees no GPU"
            if status == NO_DEVICE
            else f"the NVIDIA driver did not start: {_describe(cuda, status)}"
        )
    return cuda


def version() -> int | None:
    """The newest CUDA that the driver supports, such as 13000. Asking does not start it, so forking stays safe."""
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(byref(found := c_int()))
    except OSError:
        return None
    return found.value


def call(name: str, *arguments: Any) -> None:
    status = getattr(library(), name)(*arguments)
    if status:
        raise failure(status, name)


def query(kind: Any, name: str, *arguments: Any) -> Any:
    """Call a function whose first parameter receives its result."""
    result = kind()
    call(name, byref(result), *arguments)
    return result.value


def failure(status: int, doing: str) -> Exception:
    kind = MemoryError if status == OUT_OF_MEMORY else DeviceError
    return kind(f"{doing} failed: {_describe(library(), status)}")


@contextmanager
def outside_capture() -> Iterator[None]:
    """Allow one-time set-up, such as loading a module, while a CUDA graph is being captured."""
    mode = c_int(_RELAXED_CAPTURE)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))


def _describe(cuda: Any, status: int) -> str:
    name, text = c_char_p(), c_char_p()
    cuda.cuGetErrorName(status, byref(name))
    cuda.cuGetErrorString(status, byref(text))
    return f"{(text.value or b'unknown error').decode()} ({name.value.decode() if name.value else status})"
