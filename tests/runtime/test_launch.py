"""What reaches the driver, seen through a fake one."""

import ctypes
import struct
import threading
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from stand_in_driver import forget_plans

from cake import kernels
from cake.codegen.abi import TensorMap
from cake.measure import timing
from cake.runtime import arrays, replay, tensor_map
from cake.runtime.compiler import compile_program
from cake.runtime.driver import DeviceError
from cake.runtime.executable import RECORDING, Executable
from cake.runtime.forking import map_forked
from cake.runtime.memory import DeviceArray
from cake.runtime.schedule import Repeated

BF16 = ml_dtypes.bfloat16


def passed(fake, launch):
    """The first eight bytes of each parameter by name; the fake starts a tensor map with its address."""
    parameters = fake.entries[launch.name].parameters
    names = [(item.tensor if isinstance(item, TensorMap) else item).name for item in parameters]
    return dict(zip(names, launch.words, strict=True))


def floats(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


def as_float(word):
    return struct.unpack("f4x", struct.pack("Q", word))[0]


def empty(*shape, dtype=np.float32):
    return DeviceArray.empty(shape, dtype)


def test_a_launch_carries_its_grid_addresses_and_scalars(fake, toys):
    x, out = empty(1000), empty(1000)
    toys.axpy(x, None, out, 1.5, warps=8)
    (launch,) = fake.launches
    assert (launch.grid, launch.block, launch.attributes) == ((4, 1, 1), (256, 1, 1), [])
    given = passed(fake, launch)
    assert (given["x"], given["out"], given["N"], as_float(given["alpha"])) == (x.address, out.address, 1000, 1.5)
    assert launch.context and not fake.contexts


def test_later_calls_reuse_the_plan_with_their_own_values(fake, toys):
    for alpha in (1.0, 2.0, 1.0):
        x, out = empty(100), empty(100)
        toys.axpy(x, None, out, alpha)
        given = passed(fake, fake.launches[-1])
        assert (given["x"], given["out"], as_float(given["alpha"])) == (x.address, out.address, alpha)
    assert len(toys.axpy._runners) == len(fake.names) == 1


def test_only_a_static_dimension_loads_another_kernel(fake, toys):
    kernels_loaded = []
    for shape in [(8, 64), (100, 64), (8, 128), (9, 64)]:
        toys.copy_rows(empty(*shape, dtype=BF16), empty(*shape, dtype=BF16))
        kernels_loaded.append(len(fake.names))
    assert kernels_loaded == [1, 1, 2, 2] and len(toys.copy_rows._planners) == 2
    with pytest.raises(ValueError, match=r"`x` must have shape \[M, N\]"):
        toys.copy_rows(empty(64, dtype=BF16), empty(64, dtype=BF16))


def test_a_scalar_that_sizes_the_grid_gets_a_plan_for_each_value(fake, toys):
    out = empty(9, dtype=np.int64)
    for count in (3, 0, 7, 3):
        toys.fill(out, count, -(2**40))
    assert [launch.grid[0] for launch in fake.launches] == [3, 7, 3]
    assert passed(fake, fake.launches[-1])["value"] == 2**64 - 2**40
    with pytest.raises(ValueError, match="does not fit in i64"):
        toys.fill(out, 3, 2**63)


def test_a_program_shares_scratch_and_frees_it(fake, toys):
    x, total = empty(300), empty(300)
    toys.add_scaled(x, total, 2.0)
    first, second = fake.launches
    assert passed(fake, first)["scaled0"] == passed(fake, second)["scaled0"] not in (0, x.address, total.address)
    assert (first.attributes, second.attributes) == ([], [(6, 1)])
    assert set(fake.memory) == {x.address, total.address}


def test_numpy_arrays_go_to_the_gpu_and_outputs_come_back(fake, toys):
    def compute(launch):
        given = passed(fake, launch)
        floats(given["out"], 5)[:] = floats(given["x"], 5) * 3
        floats(given["x"], 5)[:] = -1

    fake.on_launch = compute
    x, out = np.arange(5, dtype=np.float32), np.zeros(5, np.float32)
    toys.axpy(x, None, out, 3.0)
    assert (x.tolist(), out.tolist()) == ([0, 1, 2, 3, 4], [0, 3, 6, 9, 12])
    assert not fake.memory


def test_tensor_maps_list_axes_innermost_first_and_are_kept_by_address(fake, toys):
    wide, outs = empty(40, 128, dtype=BF16), [empty(40, 56, dtype=BF16)[:, :48] for _ in range(2)]
    for out in outs * 3:
        toys.copy_rows(wide[:, 8:56], out)
        assert passed(fake, fake.launches[-1])["out"] == out.address
    assert len(fake.encoded) == 3
    assert fake.encoded[0] == {
        "kind": 9,
        "address": wide.address + 16,
        "shape": (48, 40),
        "strides": (256,),
        "box": (64, 32),
        "swizzle": 3,
    }


def test_the_tensor_maps_kept_are_bounded(fake, toys, monkeypatch):
    monkeypatch.setattr(tensor_map, "MAPS_KEPT", 4)
    x, out = empty(20, 64, dtype=BF16), empty(2, 64, dtype=BF16)
    for row in [*range(10)] * 2:
        toys.copy_rows(x[row : row + 2], out)
        assert passed(fake, fake.launches[-1])["x"] == x.address + 128 * row
    assert len(fake.encoded) == 21


@pytest.mark.parametrize("rows", [0, 1])
def test_no_row_or_one_row_needs_no_aligned_stride(fake, toys, rows):
    x = DeviceArray.empty((rows, 8), BF16, steps=(1, 1))
    toys.copy_rows(x, empty(rows, 8, dtype=BF16))
    assert len(fake.launches) == 1


def test_a_misaligned_address_is_refused_and_leaves_the_plan_sound(fake, toys):
    x, out = empty(8, 128, dtype=BF16), empty(8, 64, dtype=BF16)
    toys.copy_rows(x[:, :64], out)
    with pytest.raises(ValueError, match="`x` must start at a multiple of 16 bytes"):
        toys.copy_rows(x[:, 1:65], out)
    toys.copy_rows(x[:, :64], out)
    assert [passed(fake, launch)["x"] for launch in fake.launches] == [x.address] * 2


def test_shapes_that_take_turns_each_launch_with_their_own_grid_and_maps(fake, toys):
    x, out, seen = empty(100, 64, dtype=BF16), empty(100, 64, dtype=BF16), []
    fake.on_launch = lambda launch: seen.append(launch.grid[0])
    for rows in (10, 70, 10, 100, 70):
        toys.copy_rows(x[:rows], out[:rows])
    assert seen == [1, 3, 1, 4, 3]
    assert [each["shape"][1] for each in fake.encoded] == [10, 10, 70, 70, 100, 100]


def test_a_weights_tensor_map_is_shared_by_shapes(fake, torch_on_fake):
    forget_plans()
    x, weight = (torch_on_fake.empty(256, 256, dtype=torch_on_fake.bfloat16) for _ in range(2))
    for rows in (201, 202, 203):
        kernels.linear(x[:rows], weight)
    assert [each["address"] for each in fake.encoded].count(weight.data_ptr()) == 1


@pytest.mark.parametrize("alpha", [3, np.float32(0.1), -0.0, float("inf"), 1e300])
@np.errstate(over="ignore")
def test_a_scalar_is_rounded_to_its_type(fake, toys, alpha):
    toys.axpy(empty(4), None, empty(4), alpha)
    assert passed(fake, fake.launches[0])["alpha"] == np.float32(alpha).view(np.uint32)


def test_threads_never_launch_with_each_others_arguments(fake, toys):
    pairs = [(empty(64), empty(64)) for _ in range(4)]
    toys.axpy(pairs[0][0], None, pairs[0][1], 1.0)
    fake.contexts.append(fake.launches[0].context)
    threads = [
        threading.Thread(target=lambda x=x, out=out: [toys.axpy(x, None, out, 1.0) for _ in range(200)])
        for x, out in pairs
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    seen = [(given["x"], given["out"]) for given in (passed(fake, launch) for launch in fake.launches[1:])]
    assert [seen.count((x.address, out.address)) for x, out in pairs] == [200] * 4


def test_the_first_call_with_a_new_class_of_tensor_passes_its_address(fake, torch_on_fake, toys):
    class Unseen(torch_on_fake.Tensor):
        pass

    x, out = (torch_on_fake.ones(8).as_subclass(Unseen) for _ in range(2))
    toys.axpy(x, None, out, 1.0)
    assert (passed(fake, fake.launches[0])["x"], fake.launches[0].stream) == (x.data_ptr(), 77)


def test_a_replayed_function_launches_on_each_calls_own_tensors(fake, torch_on_fake, toys, monkeypatch):
    monkeypatch.setattr(replay, "HOT_CALLS", 2)
    ran = []

    @arrays.replayed
    def doubled(x, y):
        ran.append(x is y)
        out = arrays.empty(x, x.shape)
        toys.axpy(arrays.contiguous(x)[0], y[1], out[0], 2.0)
        return out

    tensors = [torch_on_fake.ones(2, 16) for _ in range(3)]
    arrays.check(x=tensors[0])
    for first, second in [(0, 0), (0, 1), (1, 2), (2, 2), (2, 0), (1, 1), (1, 0)]:
        x, y = tensors[first], tensors[second]
        out = doubled(x, y)
        given = passed(fake, fake.launches[-1])
        assert (given["x"], given["y"], given["out"]) == (x.data_ptr(), y[1].data_ptr(), out.data_ptr())
    assert ran == [True, False, False, True] and len(fake.launches) == 7
    with pytest.raises(ValueError, match="requires a gradient"):
        doubled(tensors[0].requires_grad_(), tensors[1])


def test_replays_survive_changes_of_shape_and_of_mode(fake, torch_on_fake, toys, monkeypatch):
    monkeypatch.setattr(replay, "HOT_CALLS", 2)
    torch, ran = torch_on_fake, []

    @arrays.replayed
    def scaled(x, *, alpha=2.0):
        ran.append(len(x))
        out = arrays.empty(x, x.shape)
        toys.axpy(x, None, out, alpha)
        return out

    weight = torch.ones(32, requires_grad=True)
    arrays.check(x=torch.ones(1))
    for mode in (torch.no_grad, torch.inference_mode, torch.no_grad):
        for x, alpha in [(torch.ones(8), 2.0), (weight, 2.0), (torch.ones(8), 3.0), (weight, 2.0)] * 2:
            with mode():
                out = scaled(x, alpha=alpha)
            given = passed(fake, fake.launches[-1])
            assert (given["x"], given["out"], given["N"]) == (x.data_ptr(), out.data_ptr(), len(x))
            assert as_float(given["alpha"]) == alpha
    assert ran == [8, 32, 8, 32, 8, 8]
    with pytest.raises(ValueError, match="requires a gradient"):
        scaled(weight)
    with pytest.raises(TypeError, match=r"scaled\(\) got an unexpected keyword argument 'beta'"):
        scaled(weight, beta=1)


def test_a_shape_is_recorded_only_once_it_is_hot(fake, torch_on_fake, toys):
    recorded = []

    @arrays.replayed
    def doubled(x, out):
        recorded.append(RECORDING.get() is not None)
        toys.axpy(x, None, out, 2.0)

    x, out = torch_on_fake.ones(2, 8)
    arrays.check(x=x)
    for _ in range(replay.HOT_CALLS + 2):
        doubled(x, out)
    assert recorded == [False] * (replay.HOT_CALLS - 1) + [True] and len(fake.launches) == replay.HOT_CALLS + 2


def test_a_failed_launch_raises(fake, toys):
    fake.launch_status = 701
    with pytest.raises(DeviceError, match="launching `cake_axpy` failed"):
        toys.axpy(empty(4), None, empty(4), 1.0)


def test_without_a_driver_the_simulator_runs_and_says_so_once(use_driver, toys, monkeypatch, caplog):
    def missing():
        raise OSError

    use_driver(missing)
    x, out = np.ones(4, np.float32), np.zeros(4, np.float32)
    with pytest.raises(DeviceError, match="CAKE_DEVICE is cuda, but no NVIDIA driver"):
        monkeypatch.setenv("CAKE_DEVICE", "cuda")
        toys.axpy(x, None, out, 2.0)
    monkeypatch.delenv("CAKE_DEVICE")
    for _ in range(2):
        toys.axpy(x, None, out, 2.0)
    assert out.tolist() == [2] * 4
    assert caplog.text.count("CPU simulator") == 1


@pytest.mark.parametrize("index", [1, (slice(None), 2), (..., slice(1, None, 2)), (None, slice(1, 3), -1), slice(2, 2)])
def test_views_of_a_device_array_match_numpy(fake, index):
    host = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
    np.testing.assert_array_equal(DeviceArray.of(host)[index].numpy(), host[index], strict=True)
    np.testing.assert_array_equal(arrays.contiguous(DeviceArray.of(host).T[index]).numpy(), host.T[index], strict=True)


def test_a_strided_device_array_is_reshaped_where_its_strides_allow(fake):
    host = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
    padded = DeviceArray.of(host)[..., :3]
    np.testing.assert_array_equal(padded.reshape(12, 3).swapaxes(0, 1).numpy(), host[..., :3].reshape(12, 3).T)
    with pytest.raises(ValueError, match="copy"):
        padded.reshape(-1)


def test_resident_arrays_return_as_the_callers_kind(fake):
    torch = pytest.importorskip("torch")
    x = torch.arange(15).reshape(3, 5).bfloat16()
    kept = arrays.aligned(arrays.resident(x))
    assert isinstance(kept, DeviceArray) and arrays.strides(kept) == (8, 1)
    assert torch.equal(arrays.convert(kept, x), x)
    assert torch.equal(arrays.convert(arrays.zeros(kept, (2,)), x), torch.zeros(2).bfloat16())


def test_timing_flushes_before_every_call_and_takes_turns(fake, monkeypatch):
    monkeypatch.setattr(timing, "_benches", {})
    order = []
    fake.on_launch = lambda launch: order.append("flush")
    timings = timing.measure(
        {name: lambda name=name: order.append(name) for name in "ab"}, repeats=2, warmup=1, method="events"
    )
    assert order == ["a", "b", *["flush", "a", "flush", "b"] * 4]
    assert (timings["b"].gpu_us, timings["b"].method, timings["b"].card) == (250, "events", "Fake GPU")


def test_gpu_time_leaves_out_gaps_and_counts_overlap_once():
    mark = timing._MARK
    trace = [
        (0, 9, "flush"),
        (9, 10, mark),
        (11, 15, "a"),
        (13, 20, "b"),
        (30, 31, "c"),
        (32, 33, mark),
        (40, 50, "flush"),
    ]
    assert [timing.busy_time(call) for call in timing.between_marks(trace)] == [10]


def test_tuning_keeps_the_fastest_and_remembers_it_on_disk(fake, toys, monkeypatch):
    from cake.measure import tuning

    def by_block_size(calls, **_):
        sizes = {key: (call(), fake.launches[-1].block[0])[1] for key, call in calls.items()}
        return {key: timing.Timing(1000 / size, 0, 0, "events", "") for key, size in sizes.items()}

    monkeypatch.setattr(tuning, "measure", by_block_size)
    x, out = empty(777), empty(777)
    toys.axpy.tuned()(x, None, out, 1.0)
    assert fake.launches[-1].block[0] == 256
    assert [passed(fake, launch)["out"] for launch in fake.launches].count(out.address) == 1
    fake.launches.clear()
    toys.axpy.tuned()(x, None, out, 1.0)
    assert [launch.block[0] for launch in fake.launches] == [256]


def test_programs_built_in_forked_processes_launch_here(fake, toys):
    def build(warps):
        executable = Executable(toys.axpy.trace(dtypes={"y": None}, parameters={"warps": warps}))
        executable.compiled = compile_program(executable.program)
        return executable

    x, out = empty(1000), empty(1000)
    toys.axpy(x, None, out, 1.5, warps=8)
    for executable in map_forked(build, [2, 8]):
        executable(x, out, 1.5)
    direct, narrow, wide = fake.launches
    assert (narrow.block, wide.block) == ((64, 1, 1), direct.block) and wide.words == direct.words


def test_a_repeated_call_keeps_its_arrays_and_takes_new_scalars(fake, toys):
    x, out = empty(300), empty(300)
    again = Repeated(partial(toys.axpy, x, None, out, 1.0))
    assert again.runner is None
    for scalars in ((2.0,), (), (3.0,)):
        again(*scalars)
        toys.axpy(out, None, x, 9.0)
    assert again.runner is not None
    found = [passed(fake, launch) for launch in fake.launches[::2]]
    assert [(each["x"], as_float(each["alpha"])) for each in found] == [(x.address, alpha) for alpha in (2, 1, 3)]
