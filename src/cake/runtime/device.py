"""The GPUs of this machine, and the choice between them and the simulator."""

from __future__ import annotations

import ctypes
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache, cached_property
from typing import Literal

from cake.runtime import driver
from cake.runtime.driver import DeviceError
from cake.targets import TARGETS, Target, target_named

_SM_COUNT, _L2_BYTES, _MAJOR, _MINOR = 16, 38, 75, 76
_MAX_DYNAMIC_SHARED, _LARGE_CLUSTERS = 8, 14
_PORTABLE_CLUSTER = 8


class Device:
    """One GPU and its primary context, which torch and CuPy use too."""

    def __init__(self, index: int) -> None:
        self.index = index
        name = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), index)
        self.name = name.value.decode()
        self.sm_count, self.l2_bytes, major, minor = (
            driver.query(c_int, "cuDeviceGetAttribute", attribute, index)
            for attribute in (_SM_COUNT, _L2_BYTES, _MAJOR, _MINOR)
        )
        self.capability = (major, minor)
        self.architecture = f"sm_{major}{minor}"

    @cached_property
    def context(self) -> int:
        return driver.query(c_void_p, "cuDevicePrimaryCtxRetain", self.index)

    @contextmanager
    def current(self) -> Iterator[None]:
        driver.call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            driver.library().cuCtxPopCurrent_v2(byref(c_void_p()))

    def synchronize(self) -> None:
        with self.current():
            driver.call("cuCtxSynchronize")

    def choose_target(self, targets: Sequence[str], what: str) -> str:
        """The one of `targets` that this card runs."""
        if all(target.capability != self.capability for target in TARGETS.values()):
            why = "older than Ampere (sm_80)" if self.capability < (8, 0) else "newer than this release of CAKE"
            raise DeviceError(
                f"GPU {self.index} is {self.name} ({self.architecture}), which is {why}: choose another with "
                "CUDA_VISIBLE_DEVICES, or set CAKE_DEVICE=sim to run in the simulator"
            )
        for name in targets:
            if target_named(name).capability == self.capability:
                return name
        wanted = " or ".join(f"{name} (such as the {target_named(name).card})" for name in targets)
        raise DeviceError(
            f"`{what}` is written for {wanted}, but GPU {self.index} is {self.name} ({self.architecture}); "
            "CAKE_DEVICE=sim runs it in the simulator"
        )

    @cached_property
    def target(self) -> Target:
        return TARGETS[self.choose_target([*TARGETS], "cake")]

    def load(self, cubin: bytes) -> int:
        """A module, which stays loaded: a captured graph may hold its kernels for ever."""
        with self.current(), driver.outside_capture():
            return driver.query(c_void_p, "cuModuleLoadData", cubin)

    def function(self, module: int, name: str, shared_bytes: int = 0, cluster: int = 1) -> c_void_p:
        with self.current(), driver.outside_capture():
            function = driver.query(c_void_p, "cuModuleGetFunction", module, name.encode())
            driver.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, shared_bytes)
            if cluster > _PORTABLE_CLUSTER:
                driver.call("cuFuncSetAttribute", function, _LARGE_CLUSTERS, 1)
        return c_void_p(function)

    @cached_property
    def total_bytes(self) -> int:
        with self.current():
            driver.query(c_size_t, "cuMemGetInfo_v2", byref(total := c_size_t()))
        return total.value

    def free_bytes(self) -> int:
        with self.current():
            return driver.query(c_size_t, "cuMemGetInfo_v2", byref(c_size_t()))

    @cached_property
    def blank(self) -> int:
        """The address of 256 zero bytes. A tensor map cannot be empty, so one over an empty tensor points here."""
        from cake.runtime.compiler import compile_source

        module = self.load(
            compile_source('extern "C" { __device__ __align__(128) char blank[256]; }', self.architecture).cubin
        )
        with self.current(), driver.outside_capture():
            return driver.query(c_uint64, "cuModuleGetGlobal_v2", None, module, b"blank")


@cache
def device_at(index: int) -> Device:
    return Device(index)


def current_device() -> Device:
    """The GPU that this thread last selected, or the first. Raises `DeviceError` if there is none."""
    selected = driver.query(c_void_p, "cuCtxGetCurrent")
    return device_at(driver.query(c_int, "cuCtxGetDevice") if selected else 0)


@cache
def why_no_gpu() -> str | None:
    try:
        return None if driver.query(c_int, "cuDeviceGetCount") else "the NVIDIA driver sees no GPU"
    except DeviceError as problem:
        return str(problem)


def gpu_available() -> bool:
    return why_no_gpu() is None


def chosen_device() -> Literal["cuda", "sim"]:
    """What CAKE_DEVICE says; without it, the GPU if there is one."""
    asked = os.environ.get("CAKE_DEVICE", "").strip().lower()
    if asked not in ("", "cuda", "sim"):
        raise ValueError(f"CAKE_DEVICE must be `cuda` or `sim`, not {asked!r}")
    if asked == "sim":
        return "sim"
    if why_no_gpu() is None:
        return "cuda"
    if asked:
        raise DeviceError(f"CAKE_DEVICE is cuda, but {why_no_gpu()}")
    _announce_simulator()
    return "sim"


def simulated_target(targets: Sequence[str], what: str) -> str:
    """The one of `targets` that the simulator stands in for: what CAKE_TARGET says, or else the first."""
    asked = os.environ.get("CAKE_TARGET", "").strip().lower()
    if asked and target_named(asked).name not in targets:
        raise ValueError(f"`{what}` is written for {' or '.join(targets)}, but CAKE_TARGET is {asked}")
    return target_named(asked).name if asked else targets[0]


def present_target(default: str = "sm_90a") -> str:
    """The target of the card that schedules run on; in the simulator, what CAKE_TARGET says, or else `default`."""
    if chosen_device() == "sim":
        return simulated_target([default, *TARGETS], "cake")
    return current_device().target.name


@cache
def _announce_simulator() -> None:
    logging.getLogger("cake").warning(
        "cake: %s, so schedules run in the CPU simulator, which is slow. CAKE_DEVICE=sim silences this.", why_no_gpu()
    )
