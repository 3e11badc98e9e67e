"""Kimi Delta Attention: `python benchmarks/kda.py [host] [prefill] [decode] [accuracy]`. Needs an H100 and torch.

Decode is timed in turn with FLA's. Prefill is timed in turn with FlashKDA where that is installed, and with FLA under
`--fla-prefill`, whose first call autotunes for minutes; otherwise their recorded times stand in, marked with *.
"""

import argparse
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from statistics import geometric_mean
from typing import Any

import torch
from delta_reference import by_chunks

from cake.kernels import chunk_kda, flash_kda_fwd, fused_recurrent_kda
from cake.kernels.kda.contract import FUSED, INPUTS, PREFILL
from cake.kernels.kda.reference import recurrence, relative_l2
from cake.measure.timing import host_time, measure

LENGTHS = {"8192": [8192], "mixed": [1300, 547, 2048, 963, 271, 3063], "8 x 1024": [1024] * 8}
RECORDED_US = {
    (96, "8192"): {"FlashKDA": 1495, "FLA": 3138},
    (96, "mixed"): {"FlashKDA": 1532, "FLA": 3156},
    (96, "8 x 1024"): {"FlashKDA": 1354, "FLA": 3145},
    (64, "8192"): {"FlashKDA": 1240, "FLA": 2064},
    (64, "mixed"): {"FlashKDA": 1047},
    (64, "8 x 1024"): {"FlashKDA": 904},
}
"""FlashKDA 1ce47ea and fla-core 0.6.0 on an NVIDIA H100 80GB HBM3, by the same method, with the bounded gate."""


def draw(batch: int, tokens: int, heads: int, distribution: str = "normal") -> dict[str, Any]:
    case = PREFILL.draw(distribution, {"B": batch, "T": tokens, "H": heads}, 0, "cuda")
    case["A_log"], case["initial_state"] = case.pop("a_log"), case.pop("initial")
    return case


def prefill_calls(heads: int, lengths: list[int], with_fla: bool) -> dict[str, Callable[[], Any]]:
    case = draw(1, sum(lengths), heads)
    case["initial_state"] = state = torch.randn(len(lengths), heads, 128, 128, device="cuda").bfloat16()
    case["cu_seqlens"] = torch.tensor([0, *lengths], device="cuda").cumsum(0) if len(lengths) > 1 else None
    results = {"out": torch.empty_like(case["v"]), "final_state": torch.empty_like(state)}
    flash = {**case, **results, "scale": 128**-0.5, "lower_bound": -5.0}
    calls = {
        "CAKE": partial(flash_kda_fwd, **flash),
        "unbounded": partial(chunk_kda, **case, **results, **{**FUSED, "lower_bound": None}),
    }
    if find_spec("flash_kda"):
        calls["FlashKDA"] = partial(import_module("flash_kda").fwd, **flash)
    if with_fla:
        case.update(initial_state=state.float(), dt_bias=case["dt_bias"].flatten(), output_final_state=True)
        calls["FLA"] = partial(import_module("fla.ops.kda").chunk_kda, **case, **FUSED, safe_gate=True)
    return calls


def prefill(with_fla: bool) -> None:
    gains: dict[str, list[float]] = {"FlashKDA": [], "FLA": []}
    for (heads, name), recorded in RECORDED_US.items():
        timed = measure(prefill_calls(heads, LENGTHS[name], with_fla))
        ours, peers = timed["CAKE"], []
        for peer, found in gains.items():
            if us := timed[peer].gpu_us if peer in timed else recorded.get(peer):
                found.append(us / ours.gpu_us)
                peers.append(f"{peer} {us:.0f}{'*' * (peer not in timed)} ({found[-1]:.2f}x)")
        print(
            f"prefill, {heads} heads, {name}: {ours.gpu_us:.0f} us (wall clock {ours.wall_us:.0f}); "
            f"unbounded gate {timed['unbounded'].gpu_us:.0f}; {'; '.join(peers)}"
        )
    for peer, found in gains.items():
        print(f"prefill against {peer}: geometric mean {geometric_mean(found):.2f}x over {len(found)} shapes")


def decode_calls(batch: int, v_first: bool = True) -> tuple[dict[str, Any], dict[str, Callable[[], Any]]]:
    case = {**draw(batch, 1, 32), **FUSED, "state_v_first": v_first}
    case["dt_bias"] = case["dt_bias"].flatten()
    kernels = {"CAKE": fused_recurrent_kda, "FLA": import_module("fla.ops.kda").fused_recurrent_kda}
    return case, {name: partial(kernel, **case, output_final_state=True) for name, kernel in kernels.items()}


def host() -> None:
    """This must come first: once the profiler has run, every launch costs the host more."""
    for batch in (1, 32, 256):
        case, calls = decode_calls(batch)
        slots, out = torch.arange(batch, device="cuda", dtype=torch.int32), torch.empty_like(case["v"])
        calls["CAKE, in place"] = partial(fused_recurrent_kda, **case, ssm_state_indices=slots, out=out)
        for call in [*calls.values()] * 3:
            call()
        times = "; ".join(f"{name} {host_time(call, repeats=11):.1f}" for name, call in calls.items())
        print(f"decode on the host, batch {batch}, in us: {times}")


def decode() -> None:
    for v_first in (True, False):
        gains = []
        for batch in (1, 32, 256):
            case, calls = decode_calls(batch, v_first)
            error = max(map(relative_l2, calls["CAKE"](), recurrence(**case)))
            ours, peer = measure(calls, repeats=15).values()
            gains.append(peer.gpu_us / ours.gpu_us)
            print(
                f"decode, state_v_first={v_first}, batch {batch}: {ours.gpu_us:.1f} us against FLA's {peer.gpu_us:.1f} "
                f"({gains[-1]:.2f}x); error {error:.1e}"
            )
        print(f"decode against FLA, state_v_first={v_first}: geometric mean {geometric_mean(gains):.2f}x")


def accuracy(tokens: int = 32768, heads: int = 2) -> None:
    """Each distribution takes some heads of one call."""
    drawn = [draw(1, tokens, heads, name) for name in INPUTS]
    head_axis = {"A_log": 0, "dt_bias": 0, "initial_state": 1}
    case = {name: torch.cat([each[name] for each in drawn], head_axis.get(name, 2)) for name in drawn[0]}
    for bound in (-5.0, None):
        case.update(FUSED, lower_bound=bound)
        (out, state), (true_out, true_state) = chunk_kda(**case, output_final_state=True), by_chunks(**case)
        for index, name in enumerate(INPUTS):
            own = slice(index * heads, (index + 1) * heads)
            print(
                f"relative L2 error over {tokens} tokens, lower_bound={bound}, {name}: "
                f"output {relative_l2(out[:, :, own], true_out[:, :, own]):.1e}, "
                f"state {relative_l2(state[:, own], true_state[:, own]):.1e}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["host", "prefill", "decode", "accuracy"])
    parser.add_argument("--fla-prefill", action="store_true")
    arguments = parser.parse_args()
    parts = {"host": host, "prefill": partial(prefill, arguments.fla_prefill), "decode": decode, "accuracy": accuracy}
    if not set(arguments.parts) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    print(torch.cuda.get_device_name())
    with torch.inference_mode():
        for part in arguments.parts:
            parts[part]()


if __name__ == "__main__":
    main()
