"""Sixteen PyTorch functions through `cake.optimize`, with no model and the default budget. Needs a GPU.

    python benchmarks/operators.py [NAME...] [--others] [--max-autotune] [--at-once N] [--runs DIR]
    python benchmarks/operators.py [NAME...] [--others] --estimate     # needs no GPU

`--others` takes the functions of `functions.py` instead, which NAME may also name.

Searches run in other processes. Afterwards each drop-in is loaded, checked against the float64 oracle, and timed
in turn with eager PyTorch and torch.compile.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
from fresh import FUNCTIONS as FRESH
from functions import FUNCTIONS as OTHERS
from functions import arguments_of, error_of, labels, values, weights
from torch.nn import functional as F

import cake
from cake.cost import estimate
from cake.dispatch import loading
from cake.evolve.contracts import find_contract
from cake.evolve.floor import floor_of
from cake.evolve.store import Run
from cake.frontends.optimize import Derivation
from cake.measure.lock import gpu_lock
from cake.measure.timing import measure
from cake.runtime.compiler import compile_program
from cake.verify import check

FUNCTIONS = {}


def on(*makers):
    """Registers a function, with a maker for each of its inputs."""
    return lambda function: FUNCTIONS.setdefault(function.__name__, (function, makers))[0]


@on(values(16384, 4096), values(16384, 4096), values(4096))
def add_rms_norm(x, residual, gain):
    total = x + residual
    return F.rms_norm(total, gain.shape, gain, 1e-6), total


@on(values(8, 4096, 3072), values(8, 1, 3072), values(8, 1, 3072))
def adaptive_layer_norm(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


@on(values(2048, 128256, spread=3))
def vocabulary_softmax(logits):
    return torch.softmax(logits / 0.7, -1)


@on(values(4096, 50257, spread=3), labels(4096, below=50257))
def cross_entropy(logits, target):
    return F.cross_entropy(logits.float(), target, reduction="none")


@on(values(16, 512, 64, 64), values(512), values(512))
def group_norm_silu(x, gain, bias):
    return F.silu(F.group_norm(x, 32, gain, bias))


@on(values(8192, 32, 128), values(128), *[values(8192, 1, 64, dtype=torch.float32)] * 2)
def norm_and_rotate(q, gain, cos, sin):
    low, high = F.rms_norm(q, gain.shape, gain, 1e-6).float().chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(q.dtype)


@on(values(16384, 8192))
def swiglu_to_fp8(x):
    gate, up = x.float().chunk(2, -1)
    groups = (F.silu(gate) * up).unflatten(-1, (-1, 128))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (groups / scale).flatten(-2).to(torch.float8_e4m3fn), scale.squeeze(-1)


@on(values(16384, 4096), values(16384, 4096), values(4096))
def rms_norm_gradients(upstream, x, gain):
    inverse = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
    unit, scaled = x * inverse, upstream.float() * gain
    to_x = inverse * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
    return to_x.to(x.dtype), (upstream * unit).sum(0)


@on(values(8192, 4096), weights(14336, 4096), weights(14336, 4096))
def gated_projection(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


@on(values(8, 4096), values(4096), weights(14336, 4096), weights(14336, 4096))
def norm_gated_projection_decode(x, gain, gate, up):
    x = F.rms_norm(x, gain.shape, gain, 1e-6)
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


@on(values(32768, 768), weights(3072, 768), values(3072))
def linear_gelu(x, w, bias):
    return F.gelu(F.linear(x, w, bias))


@on(values(8192, 2048), weights(32768, 2048), labels(8192, below=32768))
def linear_cross_entropy(x, w, target):
    return F.cross_entropy(F.linear(x, w).float(), target, reduction="none")


@on(values(4096, 4096), weights(4096, 4096), weights(16, 4096), weights(4096, 16))
def lora_linear(x, w, down, up):
    return F.linear(x, w) + 2 * F.linear(F.linear(x, down), up)


@on(values(16384, 4096), weights(128, 4096))
def router(x, w):
    return torch.softmax(F.linear(x, w).float(), -1)


@on(values(1 << 20, 128), weights(256, 128), values(256), weights(128, 256), values(128))
def narrow_mlp(x, w1, b1, w2, b2):
    return x + F.linear(F.relu(F.linear(x, w1, b1)), w2, b2)


@on(values(64, 32, 128), values(1000, 256, 128))
def late_interaction(queries, documents):
    return torch.einsum("qtd,nsd->qnts", queries, documents).amax(-1).float().sum(-1)


def case(name, device):
    """The function, and new inputs."""
    if name in OTHERS:
        return OTHERS[name](device)
    function, makers = (FUNCTIONS | FRESH)[name]
    with torch.device(device):
        return function, [make(False) for make in makers]


def estimate_seeds(name, folder):
    """The cost model's favourite among the generated schedules."""
    workload = find_contract(str(Derivation(*case(name, "meta")).write(folder))).workload
    programs = [loading.load(str(seed)).trace() for seed in sorted(folder.glob("seeds/*.py"))]
    time_us, best = min(((estimate(program).time_us, program) for program in programs), key=lambda pair: pair[0])
    spilled = sum(used.spill_store_bytes for used in compile_program(best, check=False).usage.values())
    return (
        f"{name}: estimated {time_us:.1f} us, floor {floor_of(workload).time_us:.1f}; "
        f"launches {len(best.kernels)}, {check(best).verdict}, {spilled} bytes spilled"
    )


def search(name, runs, cores):
    """The seconds that `cake.optimize` took on a share of the cores. Its progress goes to a file beside its run."""
    os.sched_setaffinity(0, share := cores.get())
    try:
        function, inputs = case(name, "cuda")
        with (runs / f"{name}.log").open("w") as log, redirect_stderr(log):
            began = time.monotonic()
            cake.optimize(function, *inputs, run=runs / name)
            return time.monotonic() - began
    finally:
        cores.put(share)


@torch.no_grad()
def compare(name, run, max_autotune):
    """Times on new inputs, and the error as a share of the tolerance."""
    function, inputs = case(name, "cuda")
    fast = cake.load(run, function if isinstance(function, torch.nn.Module) else None)
    sides = {"cake": fast, "eager": function, "compile": torch.compile(function)}
    if max_autotune:
        sides["autotune"] = torch.compile(lambda *xs: function(*xs), mode="max-autotune-no-cudagraphs")
    for side in sides.values():  # Each compiles before the lock is taken.
        side(*inputs)
    workload = Run(run).setup.contract.workload
    with gpu_lock():
        error = error_of(workload, arguments_of(workload.reference, function, inputs), partial(fast, *inputs))
        timings = measure({side: partial(call, *inputs) for side, call in sides.items()})
        torch.cuda.empty_cache()
    return timings, error, floor_of(workload)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(FUNCTIONS))
    parser.add_argument("--others", action="store_true", help="all the functions of functions.py")
    parser.add_argument("--estimate", action="store_true", help="only estimate, prove and compile")
    parser.add_argument("--max-autotune", action="store_true", help="time that mode too: about 20 s a function")
    parser.add_argument("--at-once", type=int, default=1, metavar="N", help="searches that share the cores")
    parser.add_argument("--runs", type=Path, metavar="DIR", help="keep the runs here")
    options = parser.parse_args()
    if unknown := set(options.names) - {*FUNCTIONS, *OTHERS}:
        parser.error(f"there is no function {', '.join(unknown)}")
    names = options.names or list(OTHERS if options.others else FUNCTIONS)
    if options.estimate:
        for name in names:
            with tempfile.TemporaryDirectory() as temporary:
                print(estimate_seeds(name, Path(temporary)), flush=True)
        return
    spawn, speedups = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as temporary, spawn.Manager() as manager:
        runs, cores, every = options.runs or Path(temporary), manager.Queue(), sorted(os.sched_getaffinity(0))
        runs.mkdir(parents=True, exist_ok=True)
        for first in range(options.at_once):
            cores.put(every[first :: options.at_once])
        with ProcessPoolExecutor(options.at_once, spawn) as pool:
            searches = {pool.submit(search, name, runs, cores): name for name in names}
            for searched in as_completed(searches):
                name = searches[searched]
                if problem := searched.exception():
                    print(f"{name}: {problem}", flush=True)
                    continue
                timings, error, floor = compare(name, runs / name, options.max_autotune)
                times = {side: timing.gpu_us for side, timing in timings.items()}
                speedups[name] = min(times["compile"], times.get("autotune", times["compile"])) / times["cake"]
                print(
                    f"{name}: {', '.join(f'{side} {time_us:.1f}' for side, time_us in times.items())}, "
                    f"floor {floor.time_us if floor else 0:.0f} us on {timings['cake'].card}; {speedups[name]:.2f}x; "
                    f"wall clock {timings['cake'].wall_us:.0f} against {timings['compile'].wall_us:.0f}; "
                    f"error {error:.2f} of the tolerance; "
                    f"{len(Run(runs / name))} candidates in {searched.result():.0f} s",
                    flush=True,
                )
    if speedups:
        mean, worst = geometric_mean(speedups.values()), min(speedups, key=speedups.get)
        print(f"{len(speedups)} functions: {mean:.2f}x; worst {worst}, {speedups[worst]:.2f}x")


if __name__ == "__main__":
    main()
