"""What the host pays: `cake --help`, tracing a schedule down to a cubin, and a library call at an old and a new shape.

python benchmarks/overheads.py     (the last part needs a GPU and torch)
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import product
from unittest import mock

import cake
from cake import kernels
from cake.dispatch import catalog
from cake.kernels.gemm import choice
from cake.measure.timing import host_time, torch_has_gpu
from cake.runtime.compiler import compile_program
from cake.runtime.device import current_device

SIZES, LAYERS = range(1001, 1400, 13), 32


def seconds(work, repeats):
    samples = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        samples.append(time.perf_counter() - began)
    return statistics.median(samples)


def compile_afresh(schedule):
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, CAKE_CACHE_DIR=folder):
        compile_program(schedule.trace())


def library_calls():
    import torch

    def random(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    x, centroids, a, b = random(4096, 128), random(256, 128), random(256, 256), random(256, 256)
    return {
        "kmeans_assign, 4096 x 256 x 128": lambda: kernels.kmeans_assign(x, centroids),
        "matmul, 256 cubed": lambda: kernels.matmul(a, b),
        "torch.matmul, 256 cubed, for scale": lambda: torch.matmul(a, b),
    }


def serving_calls(device="cuda"):
    """From a number of tokens, or of cached keys, to a call with an 8B model's other sizes."""
    import torch

    def zeros(*shape, dtype=torch.bfloat16):
        return torch.zeros(shape, device=device, dtype=dtype)

    def whole(*numbers):
        return torch.tensor(numbers, device=device, dtype=torch.int32)

    x, weight, experts, cache = zeros(4096, 4096), zeros(4096, 4096), zeros(4, 1024, 4096), zeros(256, 16, 8, 128)
    x8, weight8 = (zeros(4096, 4096, dtype=torch.float8_e4m3fn) for _ in range(2))
    packed, scales = x.view(4096, 32, 128), zeros(4096, 32, dtype=torch.float32)
    q, table = packed[None].swapaxes(1, 2), zeros(8, 4096, dtype=torch.int32)
    return {
        "linear": lambda n: partial(kernels.linear, x[:n], weight),
        "linear, up to 32 rows": lambda n: partial(kernels.linear, x[: 1 + n % 32], weight),
        "linear, three axes": lambda n: partial(kernels.linear, x[None, :n], weight),
        "matmul": lambda n: partial(kernels.matmul, x[:n], weight),
        "attention, prefill": lambda n: partial(
            kernels.attention, q[:, :, :n], q[:, :8, :n], q[:, 8:16, :n], causal=True
        ),
        "attention, one query": lambda n: partial(kernels.attention, q[:, :, :1], q[:, :8, :n], q[:, 8:16, :n]),
        "paged_attention": lambda n: partial(
            kernels.paged_attention, packed[:8, None], cache, cache, table[:, :n], whole(*[n] * 8)
        ),
        "varlen_attention": lambda n: partial(
            kernels.varlen_attention, packed[:n], packed[:n, :8], packed[:n, 8:16], *[whole(0, 50, n)] * 2, causal=True
        ),
        "fp8_linear": lambda n: partial(kernels.fp8_linear, x8[:n], scales[:n], weight8, scales[:32]),
        "grouped_linear": lambda n: partial(kernels.grouped_linear, x[:n], experts, whole(*[n // 4] * 4)),
        "chunk_kda": lambda n: partial(kernels.chunk_kda, *(packed[None, :n] for _ in "qkvg"), scales[None, :n]),
        "torch.matmul, for scale": lambda n: partial(torch.matmul, x[:n], weight),
    }


def compile_for(calls):
    """torch's calls would really run, and cuBLAS would remember their shapes."""
    ours = [call_at for name, call_at in calls.items() if not name.startswith("torch")]
    cake.compile_ahead(lambda pair: pair[0](pair[1])(), product(ours, SIZES))


def forget_tilings():
    """Compiling ahead has already chosen them, which a caller who does not compile ahead pays for at each size."""
    for each in vars(choice).values():
        getattr(each, "cache_clear", tuple)()


def step_times(call_at, synchronize):
    """For each of a step's calls, one a layer, its median microseconds over sizes that were never seen before."""
    forget_tilings()
    samples = []
    for size in SIZES:
        call = call_at(size)
        synchronize()
        samples.append([1e6 * seconds(call, 1) for _ in range(LAYERS)])
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def report_steps(calls, synchronize):
    print(f"host time at a new shape, in us: calls 1, 2 and 3; the slowest, the mean and the last of {LAYERS}")
    for name, call_at in calls.items():
        times = step_times(call_at, synchronize)
        figures = (*times[:3], max(times), statistics.mean(times), times[-1])
        print(f"  {name:24}" + "".join(f"{each:6.0f}" for each in figures), flush=True)


def main():
    show_help = [sys.executable, "-m", "cake", "--help"]
    print(f"cake --help: {seconds(lambda: subprocess.run(show_help, check=True, capture_output=True), 5):.2f} s")
    if torch_has_gpu():
        for name, call in library_calls().items():
            call()
            print(f"host time of {name}: {host_time(call):.1f} us ({current_device().name})")
        compile_for(calls := serving_calls())
        report_steps(calls, current_device().synchronize)
    else:
        print("host time of a call: not measured, for want of torch with a GPU")
    for name in ("kmeans-assign", "matmul"):
        schedule = catalog.schedule_named(name)
        print(f"trace to cubin, {name}, empty cache: {seconds(lambda each=schedule: compile_afresh(each), 3):.2f} s")


if __name__ == "__main__":
    main()
