"""k-means on real and on hard data, checked and timed beside FlashLib as `cake bench` does it.

    python benchmarks/lloyd.py [real] [other] [hard] [small] [tight] [long] [cold] [--repeats N] [--save FOLDER]

`--save` writes the real sets as files for `cake bench kmeans-lloyd --inputs`, and times nothing.
Needs an H100 and `pip install -e '.[torch,bench,sklearn]' pillow`.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import real_data
import torch

from cake import Draw, Op, Workload, bf16, f32
from cake.dispatch.benchmark import benchmark
from cake.dispatch.inputs import specialize
from cake.kernels.kmeans.contract import around_sites, normal
from cake.kernels.kmeans.op import ASSIGN, LLOYD

OTHER_SETS = {
    "flower patches": (lambda: real_data.patches(6, "flower.jpg"), 1024),
    "large patches": (lambda: real_data.patches(16, "flower.jpg")[::2].contiguous(), 100),
    "small patches": (lambda: real_data.patches(2), 256),
}
CUTE_DSL_US = {(262144, 4096, 512): 24945, (1 << 20, 4096, 256): 38898, (262144, 16384, 256): 41555}
"""FlashLib's CuTe DSL kernels (nvidia-cutlass-dsl 4.6.3) on an H100, for random bf16, by N, K and D."""
SMALL_SHAPES = [(2048, 8192, 128), (16384, 1024, 128), (32768, 256, 512), (100000, 512, 128)]
"""By N, K and D. These 16-bit assigns settle all of their doubtful points themselves."""
COLD = """
import time, torch
from cake.kernels import kmeans
x = torch.randn(100000, 128, device="cuda")
torch.cuda.synchronize()
for n, k in ((100000, 256), (70001, 1000), (5000, 30)):
    began = time.perf_counter()
    kmeans(x[:n], k, seed=0, max_iter=10)
    print(f"N={n}, K={k}: {time.perf_counter() - began:.2f} s")
"""


def start(x: torch.Tensor, k: int) -> torch.Tensor:
    return x[torch.from_numpy(np.random.default_rng(0).choice(len(x), k, replace=False)).cuda()]


def rows(draw: Draw) -> dict:
    """Normal points, some of which are the first centroids."""
    x = draw.normal(draw.B, draw.N, draw.D)
    return {"x": x, "init": x[:, : draw.K]}


def on_sets(sets: dict) -> Iterator[Workload]:
    for name, (make, k) in sets.items():
        x = make()
        arrays, shape = {"x": x[None], "init": start(x, k)[None]}, {"N": len(x), "K": k, "D": x.shape[1]}
        for dtype in (f32, bf16):
            workload = specialize(LLOYD.contract, shape=shape, dtypes={"x": dtype})
            yield replace(workload, inputs={name: lambda draw, arrays=arrays: arrays}, timed=[name])


def compare(op: Op, workloads: Iterator[Workload], repeats: int, recorded_us: dict | None = None) -> None:
    gains = []
    for workload in workloads:
        calls = min(repeats, 3) if op is LLOYD and math.prod(map(workload.shape.get, "NKD")) >= 1 << 37 else repeats
        for point in benchmark(op, workload, repeats=calls, check=True, baselines=not recorded_us):
            if not point.timing:
                print(f"{point.label}: {point.error}", flush=True)
                continue
            peer = recorded_us[tuple(map(workload.shape.get, "NKD"))] if recorded_us else point.baseline_us or np.nan
            gains.append(peer / point.timing.gpu_us)
            times = f"{point.timing.gpu_us:.0f} us ({point.timing.wall_us:.0f} on the wall clock) against {peer:.0f}"
            print(f"{op.name}, {point.label}: {times}, {gains[-1]:.2f}x", flush=True)
    print(f"geometric mean {geometric_mean(gains):.2f}x, worst {min(gains):.2f}x, on {torch.cuda.get_device_name()}\n")


def on_tight_clusters(repeats: int) -> None:
    """The small shapes where hundreds of centroids are almost equal, beside the same on random data."""
    tight = {f"{count} tight clusters": partial(around_sites, count=count, spread=0.001) for count in (2, 8)}
    contract = replace(ASSIGN.contract, inputs={"normal": normal, **tight}, timed=["normal", *tight])
    for sizes in SMALL_SHAPES:
        workload, first = specialize(contract, None, {"B": 1, **dict(zip("NKD", sizes, strict=True))}, {"x": bf16}), 0.0
        for point in benchmark(ASSIGN, workload, repeats=repeats, check=True, baselines=False):
            us = point.timing.gpu_us if point.timing else np.nan
            first = first or us
            print(f"{point.label}: {point.error or f'{us:.0f} us, {us / first:.1f} times as long'}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["real", "other", "hard", "small", "tight", "long", "cold"])
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--save", type=Path)
    options = parser.parse_args()
    if options.save:
        for name, (make, k) in real_data.SETS.items():
            x = make()
            first = start(x, k).cpu().numpy()
            np.savez(options.save / name, x=x.cpu().numpy(), init=first, centroids=first)
        return
    for part, sets in (("real", real_data.SETS), ("other", OTHER_SETS)):
        if part in options.parts:
            compare(LLOYD, on_sets(sets), options.repeats)
    if "hard" in options.parts:
        shape = {"B": 1, "N": 1 << 20, "K": 1024, "D": 128}
        for op in (ASSIGN, LLOYD):
            compare(op, (specialize(op.contract, None, shape, {"x": t}) for t in (f32, bf16)), options.repeats)
    if "small" in options.parts:
        shapes = ({"B": 1, **dict(zip("NKD", sizes, strict=True))} for sizes in SMALL_SHAPES)
        compare(ASSIGN, (specialize(ASSIGN.contract, None, each, {"x": bf16}) for each in shapes), options.repeats)
    if "tight" in options.parts:
        on_tight_clusters(options.repeats)
    if "long" in options.parts:
        contract = replace(LLOYD.contract, inputs={**LLOYD.contract.inputs, "rows": rows}, timed=["rows", "normal"])
        shapes = (dict(zip("NKD", sizes, strict=True)) for sizes in CUTE_DSL_US)
        compare(LLOYD, (specialize(contract, None, each, {"x": bf16}) for each in shapes), options.repeats, CUTE_DSL_US)
    if "cold" in options.parts:
        with tempfile.TemporaryDirectory() as cache:
            print(f"first calls, with an empty cache and {len(os.sched_getaffinity(0))} cores:", flush=True)
            subprocess.run([sys.executable, "-c", COLD], env={**os.environ, "CAKE_CACHE_DIR": cache}, check=True)


if __name__ == "__main__":
    main()
