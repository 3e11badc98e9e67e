"""The delta rules' backward passes: `python benchmarks/delta_backward.py [speed] [accuracy] [estimate]`.

`speed` needs an H100 and torch. It times autograd in turn with cuDNN frontend's where that is installed; otherwise the
recorded times stand in, marked with *. It also prints the memory of each, and our error at the timed shape. `accuracy`
takes the contracts' hard inputs. `estimate` asks the cost model, and needs no GPU. `--dry-run` runs the first two in
the simulator at a small size, with no timing.
"""

import argparse
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from math import nan
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import torch
from delta_reference import LEAVES, gradients_by_chunks

from cake import f32
from cake.cost import estimate
from cake.kernels import chunk_gated_delta_rule, chunk_kda, delta_rule_backward
from cake.kernels.kda.backward import contract, programs
from cake.kernels.kda.backward.api import block_choices
from cake.kernels.kda.backward.reference import NAMES, worst_head_error
from cake.kernels.kda.reference import relative_l2
from cake.measure.timing import Timing, measure

SIZE, MIB = 128, 2**20
CHECKED = 2**17
"""Tokens times heads that are held in float64 at once."""
RULES = {"KDA": (chunk_kda, "kimi_delta_attention"), "GDN": (chunk_gated_delta_rule, "gated_delta_net")}
RECORDED_US = {
    (96, 1, 8192): {"KDA": 4404, "GDN": 3992},
    (64, 8, 1024): {"KDA": 3201, "GDN": 2773},
    (32, 1, 8192): {"KDA": 1461, "GDN": 1326},
    (12, 1, 16384): {"KDA": 1133, "GDN": 1039},
    (4, 1, 65536): {"KDA": 2308, "GDN": 2171},
}
"""By heads, sequences and length: nvidia-cudnn-frontend 1.35.1 on an NVIDIA H100 80GB HBM3, by the same method."""


def draw(rule: str, heads: int, tokens: int, device: str) -> list[torch.Tensor]:
    """Unit q and k, v, float32 log decays in (-0.05, 0) and betas in (0, 1), and the output's gradient."""
    q, k, v, d_out = torch.randn(4, tokens, heads, SIZE, device=device, dtype=torch.bfloat16)
    g = -0.05 * torch.rand(tokens, heads, *[SIZE] * (rule == "KDA"), device=device)
    unit = [torch.nn.functional.normalize(each, dim=-1) for each in (q, k)]
    inputs = [*unit, v.clone(), g, torch.rand(tokens, heads, device=device)]
    return [*(each.requires_grad_() for each in inputs), d_out.clone()]


def backward_of(
    forward: Callable[[], torch.Tensor], inputs: Sequence[torch.Tensor], d_out: torch.Tensor
) -> tuple[Callable[[], Any], str]:
    """The backward pass to time, and the memory that it takes beyond the inputs, the output and the gradients."""
    forward()
    before = torch.cuda.memory_allocated()
    out = forward()
    saved = torch.cuda.memory_allocated() - before - out.nbytes

    def backward() -> Any:
        return torch.autograd.grad(out, inputs, d_out.view_as(out), retain_graph=True)

    if not d_out.is_cuda:
        return backward, "memory not measured"
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    scratch = -sum(each.nbytes for each in backward()) + torch.cuda.max_memory_allocated() - before
    return backward, f"saves {saved / MIB:.0f} MiB, scratch {scratch / MIB:.0f} MiB"


def worst_error(found: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor], sequences: int) -> float:
    """Over every gradient and head."""
    (tokens, heads, _), errors = tensors[0].shape, []
    groups = (each.unflatten(0, (sequences, -1)).split(max(1, CHECKED // tokens), 2) for each in (*tensors, *found))
    for group in zip(*groups, strict=True):
        (*inputs, d_out), ours = group[: len(tensors)], group[len(tensors) :]
        exact = gradients_by_chunks(d_out, **dict(zip(LEAVES, inputs, strict=False)))
        errors += [worst_head_error(*each, heads) for each in zip(NAMES, ours, exact, strict=False)]
    return max(errors)


def time_shape(rule: str, shape: tuple[int, int, int], device: str) -> float:
    (heads, sequences, length), (ours, peer) = shape if device == "cuda" else (2, 2, 40), RULES[rule]
    *inputs, d_out = tensors = draw(rule, heads, sequences * length, device)
    offsets = torch.arange(sequences + 1, device=device, dtype=torch.int32) * length
    passes = {"CAKE": backward_of(lambda: ours(*(x[None] for x in inputs), cu_seqlens=offsets)[0], inputs, d_out)}
    error, label = (
        worst_error(passes["CAKE"][0](), tensors, sequences),
        f"{rule}, {heads} heads, {sequences} x {length}",
    )
    assert error < contract.KDA.tolerance, f"{label}: the error is {error:.3g}"
    if device == "cuda" and find_spec("cudnn"):
        theirs = getattr(import_module("cudnn.linear_attention.ops"), peer)
        passes["cuDNN"] = backward_of(lambda: theirs(*inputs, offsets)[0], inputs, d_out)
    calls = {name: call for name, (call, _) in passes.items()}
    timed = measure(calls) if device == "cuda" else {"CAKE": Timing(nan, nan, nan, "events", "the simulator")}
    own, other = timed["CAKE"], timed["cuDNN"].gpu_us if "cuDNN" in timed else RECORDED_US[shape][rule]
    print(
        f"{label}: {own.gpu_us:.0f} us (wall clock {own.wall_us:.0f}); cuDNN frontend {other:.0f}"
        f"{'*' * ('cuDNN' not in timed)} ({other / own.gpu_us:.2f}x); error {error:.1e}",
        *(f"{name} {memory}" for name, (_, memory) in passes.items()),
        ", ".join(f"{name} {us:.0f}" for name, us in own.kernels_us.items()),
        sep="\n    ",
    )
    return other / own.gpu_us


def speed(device: str) -> None:
    for rule in RULES:
        gains = [time_shape(rule, shape, device) for shape in list(RECORDED_US)[: None if device == "cuda" else 1]]
        print(f"{rule} against cuDNN frontend: geometric mean {geometric_mean(gains):.2f}x, worst {min(gains):.2f}x")


def accuracy(device: str) -> None:
    shape = {"B": 1, "T": 8192, "H": 32} if device == "cuda" else {"B": 1, "T": 5, "H": 1}
    for workload in (contract.KDA, contract.GATED_DELTA):
        for distribution in workload.inputs:
            case = contract.keywords(**workload.draw(distribution, shape, 0, device))
            compared = [*zip(NAMES, delta_rule_backward(**case), gradients_by_chunks(**case), strict=True)]
            print(
                workload.name,
                distribution,
                *(f"{each[0]} {worst_head_error(*each, shape['H']):.1e}" for each in compared),
            )
            for name, found, exact in compared:
                if exact.ndim == 1:
                    errors = [*map(relative_l2, found.cpu(), exact.cpu())]
                    missed = sum(error > workload.tolerance for error in errors)
                    print(f"    {name} by heads: median {median(errors):.1e}, worst {max(errors):.1e}; {missed} miss")


def estimates(device: str) -> None:
    absent = dict.fromkeys(("a_log", "dt_bias", "rate_sums", "bias_sums", "initial", "d_initial", "d_final"))
    for rule in RULES:
        for (heads, sequences, length), recorded in RECORDED_US.items():
            shape = {"H": heads, "HV": heads, "N": sequences, "BOUNDS": sequences + 1, "T": sequences * length}
            options = {"gate": "given", "beta_ceiling": None, "normalize": False}
            program = programs.chunked.trace(
                {**shape, "G": SIZE if rule == "KDA" else 1},
                dtypes={"g": f32, "beta": f32, **absent},
                parameters=options | block_choices(sequences * length, sequences, heads, 132),
            )
            found = estimate(program, data={"offsets": np.arange(sequences + 1) * length})
            parts = ", ".join(f"{kernel.name} {kernel.time_us:.0f}" for kernel in found.kernels)
            print(f"{rule}, {heads} heads, {sequences} x {length}: {found.time_us:.0f} us ({parts}); {recorded[rule]}*")


if __name__ == "__main__":
    parts = {"speed": speed, "accuracy": accuracy, "estimate": estimates}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "accuracy"], metavar="|".join(parts))
    parser.add_argument("--dry-run", action="store_true")
    chosen = parser.parse_args()
    for name in chosen.parts:
        parts[name]("cpu" if chosen.dry_run else "cuda")
