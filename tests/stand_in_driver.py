"""A driver for any card, with no card. Every test can ask for it as `fake`."""

import ctypes
import gc
import struct
from ctypes import CFUNCTYPE, c_int, c_uint64
from types import SimpleNamespace

import pytest

from cake.runtime import device, driver, kinds, nvrtc, replay
from cake.runtime.executable import Executable
from cake.runtime.schedule import Schedule

CONTEXT = 0xC000
SHARED_KIB = {(8, 0): 163, (8, 7): 163} | dict.fromkeys([(9, 0), (10, 0), (10, 3), (11, 0)], 227)
SHARED_KIB |= dict.fromkeys([(8, 6), (8, 9), (12, 0), (12, 1)], 99)
"""The most for one block, from the CUDA programming guide."""
UNDECLARED = {
    "cuTensorMapEncodeTiled": [c_uint64, c_int, c_int, *[c_uint64] * 5, *[c_int] * 4],
    "cuLaunchKernelEx": [c_uint64] * 4,
    "cuCtxGetCurrent": [c_uint64],
}
MAP_ELEMENT_BYTES = {0: 1, 1: 2, 2: 4, 3: 4, 4: 8, 5: 8, 6: 2, 7: 4, 8: 8, 9: 2, 11: 4}


def put(address, form, *values):
    data = struct.pack(form, *values)
    ctypes.memmove(address, data, len(data))


def get(address, form):
    return struct.unpack(form, ctypes.string_at(address, struct.calcsize(form)))


class FakeDriver:
    """Stands in for libcuda behind real C function pointers. Its memory is the host's, and it records launches.

    It decodes structures by the offsets in cuda.h, not by the runtime's own declarations.
    """

    def __init__(self):
        self.version, self.capability, self.launch_status = 13000, (9, 0), 0
        self.contexts, self.memory, self.names, self.launches, self.encoded = [], {}, [], [], []
        self.parameter_count, self.shared_allowed = {}, {}
        self.on_launch = lambda launch: None
        self.ordering, self.events, self.free_bytes = [], {}, 1 << 32
        self.release_threshold = 0

    def library(self):
        functions = {}
        for name, declared in (driver._SIGNATURES | UNDECLARED).items():
            kinds = [kind if kind in (c_int, ctypes.c_uint, ctypes.c_ubyte) else ctypes.c_void_p for kind in declared]
            body = getattr(self, name, lambda *_: None)
            functions[name] = CFUNCTYPE(c_int, *kinds)(lambda *arguments, body=body: body(*arguments) or 0)
        return SimpleNamespace(**functions)

    def cuDriverGetVersion(self, result):
        put(result, "i", self.version)

    def cuDeviceGetCount(self, result):
        put(result, "i", 1)

    def cuDeviceGetName(self, result, size, index):
        put(result, "9s", b"Fake GPU")

    def cuDeviceGetAttribute(self, result, attribute, index):
        put(result, "i", {16: 132, 38: 1 << 20, 75: self.capability[0], 76: self.capability[1]}[attribute])

    def cuDevicePrimaryCtxRetain(self, result, index):
        put(result, "Q", CONTEXT)

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent_v2(self, result):
        self.contexts.pop()

    def cuCtxGetCurrent(self, result):
        put(result, "Q", self.contexts[-1] if self.contexts else 0)

    def cuModuleLoadData(self, result, image):
        put(result, "Q", 1)
        built_for = get(image + 48, "I")[0] >> 8 * (get(image + 8, "B")[0] >= 8) & 0xFF  # From the ELF header's flags.
        return ctypes.string_at(image, 4) != b"\x7fELF" or divmod(built_for, 10) != self.capability

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute == 8:
            self.shared_allowed[function] = value
        return attribute == 8 and value > SHARED_KIB[self.capability] << 10

    def cuModuleGetFunction(self, result, module, name):
        self.names.append(ctypes.string_at(name).decode())
        put(result, "Q", len(self.names))

    def cuModuleGetGlobal_v2(self, result, size, module, name):
        self.cuMemAllocAsync(result, 256, None)

    def cuMemAllocAsync(self, result, size, stream):
        room = ctypes.create_string_buffer(size + 256)
        address = ctypes.addressof(room) + -ctypes.addressof(room) % 256
        self.memory[address] = room
        put(result, "Q", address)

    def cuMemFreeAsync(self, address, stream):
        self.memory.pop(address, None)

    def cuMemPoolGetAttribute(self, pool, attribute, result):
        put(result, "Q", self.release_threshold)

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        (self.release_threshold,) = get(value, "Q")
        return attribute != 4

    def cuMemsetD8Async(self, address, byte, size, stream):
        ctypes.memset(address, byte, size)

    def cuMemcpyHtoD_v2(self, target, source, size, stream=None):
        ctypes.memmove(target, source, size)

    cuMemcpyDtoH_v2 = cuMemcpyDtoDAsync_v2 = cuMemcpyHtoDAsync_v2 = cuMemcpyHtoD_v2
    cuMemHostAlloc = cuMemAllocAsync

    def cuMemGetInfo_v2(self, free, total):
        put(free, "Q", self.free_bytes)

    def cuEventCreate(self, result, flags):
        put(result, "Q", id(result))

    cuStreamCreate = cuEventCreate

    def cuEventRecord(self, event, stream):
        self.events[event] = stream

    def cuStreamWaitEvent(self, stream, event, flags):
        self.ordering.append((self.events[event], "before", stream))

    def cuStreamSynchronize(self, stream):
        self.ordering.append(("finished", len(self.launches)))

    def cuEventElapsedTime(self, result, start, end):
        put(result, "f", 0.25)

    def cuTensorMapEncodeTiled(self, result, kind, rank, address, shape, strides, box, steps, interleave, swizzle, *_):
        shape, strides, box = get(shape, f"{rank}Q"), get(strides, f"{rank - 1}Q"), get(box, f"{rank}I")
        self.encoded.append(
            {"kind": kind, "address": address, "shape": shape, "strides": strides, "box": box, "swizzle": swizzle}
        )
        put(result, "QQ", address, 1 << 21)
        row_bytes = box[0] * MAP_ELEMENT_BYTES[kind]
        documented_limits = [
            self.capability >= (9, 0) and 1 <= rank <= 5,
            result % 64 == address % 16 == row_bytes % 16 == 0,
            all(0 < extent <= 2**32 for extent in shape),
            all(stride % 16 == 0 and stride < 2**40 for stride in strides),
            all(0 < extent <= 256 for extent in box),
            not swizzle or row_bytes <= 16 << swizzle,
        ]
        return not all(documented_limits)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        *sizes, shared, stream, attributes, count = get(config, "7IQQI")
        name = self.names[function - 1]
        words = [get(at, "Q")[0] for at in get(parameters, f"{self.parameter_count.get(name, 0)}Q")]
        launch = SimpleNamespace(
            name=name,
            grid=tuple(sizes[:3]),
            block=tuple(sizes[3:]),
            shared=shared,
            stream=stream,
            words=words,
            attributes=[get(attributes + 72 * at, "i4xi") for at in range(count)],
            context=self.contexts[-1],
        )
        self.launches.append(launch)
        self.on_launch(launch)
        too_new = launch.attributes and self.capability < (9, 0)
        too_large = sizes[0] >= 2**31 or max(sizes[1:3]) > 65535 or sizes[3] > 1024
        lacks_smem = shared > self.shared_allowed.get(function, 48 << 10)
        return self.launch_status or bool(too_new or too_large or lacks_smem or 0 in sizes)


def forget_devices():
    for remembered in (driver.library, nvrtc.library, device.device_at, device.why_no_gpu, device._announce_simulator):
        remembered.cache_clear()


def forget_plans():
    """The library's schedules outlive a test, and keep the kernels and plans of the driver that they met."""
    for each in gc.get_objects():
        if type(each) is Schedule:
            each._runners.clear()
            each._planners.clear()
        elif type(each) is Executable:
            each._runners.clear()
            each._loaded.clear()
            vars(each).pop("compiled", None)
        elif type(each) is replay._Calls:
            each.sightings, each.replays, each.last = {}, {}, replay._Replay(None)


@pytest.fixture
def use_driver(monkeypatch):
    """Puts a function's result, or its exception, in the place of libcuda."""
    real = ctypes.CDLL

    def use(load):
        monkeypatch.setattr(
            ctypes,
            "CDLL",
            lambda name, *rest, **options: load() if name == "libcuda.so.1" else real(name, *rest, **options),
        )
        forget_devices()

    yield use
    forget_devices()


@pytest.fixture
def torch_on_fake(fake, monkeypatch):
    """torch, with its CPU tensors passing for tensors on the fake GPU, whose current stream is 77."""
    torch = pytest.importorskip("torch")
    streams = kinds.OWN.streams(0)._replace(current=lambda index: 77)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda self: 0)  # Or CPU tensors would find its plans later.
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(kinds.TorchKind, "gpu", lambda self, array: 0)
    monkeypatch.setattr(kinds.TorchKind, "streams", lambda self, index: streams)
    return torch


@pytest.fixture
def fake(use_driver, monkeypatch):
    from cake.runtime import executable, memory

    stand_in, compile_program = FakeDriver(), executable.compile_program

    def compile_and_note(program, **options):
        compiled = compile_program(program, **options)
        stand_in.parameter_count |= {entry.name: len(entry.parameters) for entry in compiled.lowered.entries}
        stand_in.entries = {entry.name: entry for entry in compiled.lowered.entries}
        return compiled

    use_driver(stand_in.library)
    monkeypatch.setenv("CAKE_DEVICE", "cuda")
    monkeypatch.setattr(executable, "compile_program", compile_and_note)
    # An array that outlives the test must not hand its address to a real driver.
    monkeypatch.setattr(memory, "release", lambda device, address: stand_in.memory.pop(address, None))
    return stand_in
