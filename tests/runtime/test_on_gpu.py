import threading

import ml_dtypes
import numpy as np
import pytest

import cake
from cake.measure import timing
from cake.runtime import arrays
from cake.runtime.executable import Executable
from cake.runtime.replay import HOT_CALLS

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this torch is built without CUDA")
    return module


def counting(torch, count=100_000):
    return torch.arange(count, device="cuda", dtype=torch.float32)


def test_numpy_in_and_out(toys):
    x, total = np.arange(1000, dtype=np.float32), np.ones(1000, np.float32)
    toys.add_scaled(x, total, 2.0)
    np.testing.assert_array_equal(total, 2 * x + 1)


@pytest.mark.parametrize("rows", [0, 1, 70])
def test_tma_on_padded_numpy_rows_leaves_the_padding(toys, rows):
    x = np.random.default_rng(0).normal(size=(rows, 80)).astype(ml_dtypes.bfloat16)
    out = np.zeros_like(x)
    toys.copy_rows(x[:, 8:56], out[:, :48])
    assert (out[:, :48] == x[:, 8:56]).all() and not out[:, 48:].any()


def test_scalars_of_every_width(toys):
    out = np.zeros(5, np.int64)
    toys.fill(out, 3, -(2**40))
    assert out.tolist() == [-(2**40)] * 3 + [0, 0]


def test_torch_tensors_at_changing_addresses(torch, toys):
    inputs = [torch.randn(70, 64, device="cuda").bfloat16() for _ in range(3)] * 2
    outputs = [torch.empty_like(x) for x in inputs]
    for x, out in zip(inputs, outputs, strict=True):
        toys.copy_rows(x, out)
    assert all(map(torch.equal, inputs, outputs))


def test_work_goes_on_the_current_stream(torch, toys):
    x, total = counting(torch), torch.zeros(100_000, device="cuda")
    toys.add_scaled(x, total, 0.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.fill_(1)
        toys.add_scaled(x, total, 3.0)
        assert (total == 3).all()


def test_threads_on_their_own_streams_do_not_share_scratch(torch, toys):
    x, totals = counting(torch, 4096), torch.zeros(4, 4096, device="cuda")
    torch.cuda.synchronize()

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(200):
                toys.add_scaled(x, totals[index], float(index))

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert torch.equal(totals, 200 * torch.arange(4, device="cuda")[:, None] * x)


def test_even_a_first_call_can_be_captured_in_a_graph(torch, toys):
    x, total, graph = counting(torch), torch.zeros(100_000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        toys.add_scaled(x, total, 2.0)
    toys.add_scaled(x, torch.zeros_like(x), 7.0)
    x.fill_(1)
    for _ in range(3):
        graph.replay()
    assert (total == 6).all()


def test_wrong_tensors_are_refused_after_a_cached_call(torch, toys):
    x, out = counting(torch).requires_grad_(), counting(torch)
    with torch.no_grad():
        toys.axpy(x, None, out, 1.0)
    with pytest.raises(ValueError, match="`x` requires a gradient"):
        toys.axpy(x, None, out, 1.0)
    with pytest.raises(ValueError, match="one device"):
        toys.axpy(x.detach().cpu(), None, out, 1.0)


def test_cupy_arrays_on_their_stream(toys):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(np.arange(1000, dtype=np.float32))
        total = arrays.zeros(x, x.shape)
        for _ in range(2):
            toys.add_scaled(x, total, 2.0)
        np.testing.assert_array_equal(arrays.to_numpy(total), 4 * np.arange(1000))


def test_the_simulator_takes_cuda_tensors(torch, toys):
    x, total = counting(torch, 200), torch.ones(200, device="cuda")
    Executable(toys.add_scaled.trace()).simulate(x, total, 2.0)
    assert torch.equal(total, 2 * x + 1)


def test_a_replayed_function_stops_running_its_python(torch, toys):
    calls = []

    @arrays.replayed
    def scaled_sum(x, y, *, alpha):
        calls.append(alpha)
        arrays.check(x=x, y=y)
        out = arrays.empty(x, (x.shape[0] * x.shape[1],))
        toys.axpy(arrays.contiguous(x).reshape(-1), y[1], out, alpha)
        return out.reshape(x.shape)

    def agrees(x):
        y = torch.randn(2, 64, device="cuda")
        return torch.allclose(scaled_sum(x, y, alpha=2.0), 2 * x + y[1].reshape(8, 8))

    arrays.check(x=counting(torch))
    assert all(agrees(torch.randn(8, 8, device="cuda")) for _ in range(HOT_CALLS + 2)) and len(calls) == HOT_CALLS
    assert all(agrees(torch.randn(8, 8, device="cuda").T) for _ in range(HOT_CALLS + 1))
    assert len(calls) == 2 * HOT_CALLS + 1


def test_a_torch_op_under_compile_and_a_graph(torch, toys):
    operator = toys.add_scaled.torch_op("cake_test::add_scaled_cuda")

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(x):
        total = torch.ones_like(x)
        operator(x + 1, total, 2.0)
        return total

    x, graph = counting(torch), torch.cuda.CUDAGraph()
    assert torch.equal(step(x), 2 * x + 3)
    with torch.cuda.graph(graph):
        result = step(x)
    x.fill_(5)
    graph.replay()
    assert (result == 13).all()


@pytest.mark.parametrize("method", ["cupti", "events"])
def test_timing_finds_each_calls_kernels(torch, toys, method):
    x, total = counting(torch), counting(torch)
    timings = timing.measure(
        {"two": lambda: toys.add_scaled(x, total, 1.0), "one": lambda: toys.accumulate(x, total)}, method=method
    )
    assert all(len(each.samples_us) == 9 and each.gpu_us > 0 for each in timings.values())
    if method == "cupti":
        assert [list(each.kernels_us) for each in timings.values()] == [
            ["cake_axpy", "cake_accumulate"],
            ["cake_accumulate"],
        ]


def test_tuning_changes_nothing_but_the_output(torch, toys):
    x = counting(torch)
    cake.schedule(target="sm_90a", in_place=[("out", "x")])(toys.axpy.function).tuned()(x, None, x, 2.0)
    assert torch.equal(x, 2 * counting(torch))
