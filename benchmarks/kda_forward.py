"""Gated DeltaNet, and KDA on long sequences: `python benchmarks/kda_forward.py [prefill] [decode] [long] [f16]`.

Needs an H100 and torch. Every timed call is checked against float64. cuDNN frontend's Gated DeltaNet is
timed in turn with ours where it is installed; recorded times are marked with *. `--dry-run` only checks, at small
sizes, and needs no GPU. Nor does the part `accuracy`, which runs only when it is named.
"""

import argparse
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from math import nan
from typing import Any
from unittest.mock import patch

import torch
from delta_reference import by_chunks

from cake.kernels import chunk_gated_delta_rule, chunk_kda, fused_recurrent_gated_delta_rule
from cake.kernels.kda.contract import FUSED, GATED_DELTA_DECODE, PREFILL, gated_delta_keywords, worst_relative_l2
from cake.kernels.kda.reference import recurrence, relative_l2
from cake.measure.timing import Timing, measure

GATED_DELTA_US = {
    (96, 1, 8192): 1245,
    (64, 8, 1024): 434,
    (32, 1, 8192): 1243,
    (12, 1, 16384): 2649,
    (4, 1, 65536): 9633,
}
KDA_US = {(32, 8192): (398, 2428), (12, 16384): (294, 4655), (4, 65536): (382, 18067)}
"""cuDNN frontend 1.35.1 on an NVIDIA H100 80GB HBM3, by the same method. KDA's gates forget, then remember."""
UNTIMED = Timing(nan, nan, nan, "events", "the simulator")
Call = Callable[[], Any]


def both_rules(case: dict[str, Any]) -> list[tuple[Callable[..., Any], dict[str, Any]]]:
    scalar = {**case, "g": case["g"][..., 0].contiguous(), "dt_bias": case["dt_bias"][:, 0].contiguous()}
    del scalar["lower_bound"]
    return [(chunk_gated_delta_rule, scalar), (chunk_kda, case)]


class Bench:
    def __init__(self, dry_run: bool) -> None:
        self.dry_run, self.device = dry_run, "cuda" if torch.cuda.is_available() and not dry_run else "cpu"

    def shape(self, batch: int, tokens: int, heads: int) -> tuple[int, int, int]:
        return (min(batch, 2), min(tokens, 20), 1) if self.dry_run else (batch, tokens, heads)

    def run(self, function: Callable[..., Any], case: dict[str, Any], **peers: Call) -> tuple[dict[str, float], str]:
        """The times, and a line on ours."""
        found = dict(zip(("out", "final"), function(**case, output_final_state=True), strict=True))
        expected = dict(zip(found, (by_chunks if case["q"].shape[1] > 1 else recurrence)(**case), strict=True))
        error = worst_relative_l2({}, expected, {name: each.double() for name, each in found.items()})
        if not error <= PREFILL.tolerance:
            raise SystemExit(f"{function.__name__} is off by {error:.1e} at {list(case['v'].shape)}")
        calls = {"CAKE": partial(function, **case, output_final_state=case.get("initial_state") is not None), **peers}
        timed = dict.fromkeys(calls, UNTIMED) if self.dry_run else measure(calls)
        launches = " + ".join(f"{us:.0f}" for us in timed["CAKE"].kernels_us.values())
        line = f"{timed['CAKE'].gpu_us:.0f} us ({launches}; wall clock {timed['CAKE'].wall_us:.0f}), error {error:.1e}"
        return {name: each.gpu_us for name, each in timed.items()}, line

    def prefill(self) -> None:
        """Unit queries and keys, log decays in (-0.05, 0), and packed sequences."""
        for (heads, count, length), recorded in GATED_DELTA_US.items():
            count, length, heads = self.shape(count, length, heads)
            q, k, v = torch.randn(3, 1, count * length, heads, 128, device=self.device).bfloat16()
            g, beta = torch.rand(2, 1, count * length, heads, device=self.device)
            q, k = (torch.nn.functional.normalize(each, dim=-1) for each in (q, k))
            tokens = {"q": q, "k": k, "v": v, "g": -0.05 * g, "beta": beta}
            offsets, peers = length * torch.arange(count + 1, device=self.device, dtype=torch.int32), {}
            if not self.dry_run and find_spec("cudnn"):
                theirs = import_module("cudnn.linear_attention.ops").gated_delta_net
                peers["cuDNN"] = partial(theirs, *(each[0] for each in tokens.values()), offsets)
            times, line = self.run(chunk_gated_delta_rule, {**tokens, "cu_seqlens": offsets}, **peers)
            peer = times.get("cuDNN", recorded)
            print(
                f"Gated DeltaNet, {heads} heads, {count} x {length}: {line}; "
                f"cuDNN frontend {peer:.0f}{'*' * (not peers)} ({peer / times['CAKE']:.2f}x)"
            )

    def decode(self) -> None:
        shape = dict(zip("BTH", self.shape(256, 1, 32), strict=True))
        case = gated_delta_keywords(**GATED_DELTA_DECODE.draw("normal", shape, 0, self.device))
        copy = partial(torch.empty_like(case["initial_state"]).copy_, case["initial_state"])
        for v_first in (False, True):
            times, line = self.run(fused_recurrent_gated_delta_rule, {**case, "state_v_first": v_first}, copy=copy)
            print(f"Gated DeltaNet decode, {v_first=}: {line}; {times['copy'] / times['CAKE']:.0%} of a copy's rate")

    def kda_case(self, batch: int, tokens: int, heads: int) -> dict[str, Any]:
        case = PREFILL.draw("normal", dict(zip("BTH", self.shape(batch, tokens, heads), strict=True)), 0, self.device)
        case["A_log"], case["initial_state"] = case.pop("a_log"), case.pop("initial")
        return {**case, **FUSED}

    def long(self) -> None:
        for (heads, tokens), recorded in KDA_US.items():
            case = self.kda_case(1, tokens, heads)
            # In the last, each head has channels that remember and channels that forget at once.
            spread = torch.linspace(-12, 12, 128, device=self.device).bfloat16()
            gates = {"N(0, 1)": (0, recorded[0]), "N(-9, 1)": (-9, recorded[1]), "N(-12 to 12, 1)": (spread, None)}
            for name, (mean, peer) in gates.items():
                for bound in (-5.0, None):
                    _, line = self.run(chunk_kda, {**case, "g": case["g"] + mean, "lower_bound": bound})
                    print(
                        f"KDA, {heads} x {tokens}, raw gate {name}, {bound=}: {line}"
                        + f"; cuDNN frontend {peer}*" * bool(peer)
                    )

    def f16(self) -> None:
        for shape in ((8, 1024, 64), (1, 16384, 12)):
            for function, wide in both_rules(self.kda_case(*shape)):
                narrow = {**wide, **{name: wide[name].half() for name in ("q", "k", "v", "g", "beta")}}
                times, line = self.run(function, narrow, bf16=partial(function, **wide, output_final_state=True))
                print(
                    f"{function.__name__} in f16, {shape}: {line}; {times['CAKE'] / times['bf16']:.2f} of bf16's time"
                )

    def accuracy(self, tokens: int = 2176) -> None:
        """Keys that repeat, with 64 values and a slow decay or none."""
        case = self.kda_case(1, tokens, 1)
        case.update(v=case["v"][..., :64], initial_state=case["initial_state"][:, :, :64], g=case["g"] - 8)
        k, beta = case["k"], case["beta"]
        one = {"k": k[:, :1] + 0 * k, "g": 0 * case["g"] - 14, "initial_state": None}
        hardships = {
            "correlated": {"k": k[:, :1] + 0.3 * k, "beta": beta + 2},
            "eight": {"k": k[:, torch.randint(8, k.shape[1:2], generator=torch.Generator().manual_seed(0))]},
            "one, beta near 1": {**one, "beta": 0 * beta + 8},
            "one, beta near 1, a slow decay": {**one, "beta": 0 * beta + 8, "g": 0 * case["g"] - 6},
            "one, random beta": one,
        }
        for name, changes in hardships.items():
            for function, hard in both_rules({**case, **changes}):
                expected, cut = by_chunks(**hard), function(**hard, output_final_state=True)
                # Another argument keeps this call from being replayed as the last.
                with patch("cake.kernels.kda.split.segment_span", return_value=None):
                    whole = function(**hard, output_final_state=True, chunk_size=32)
                errors = [f"{max(map(relative_l2, found, expected)):.1e}" for found in (whole, cut)]
                print(f"{function.__name__}, keys {name}: whole {errors[0]}, in segments {errors[1]}")


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), ["prefill", "decode", "long", "f16"]
    parser.add_argument("parts", nargs="*", default=parts)
    parser.add_argument("--dry-run", action="store_true")
    arguments = parser.parse_args()
    if not set(arguments.parts) <= {*parts, "accuracy"}:
        parser.error(f"the parts are {', '.join(parts)} and accuracy")
    bench = Bench(arguments.dry_run)
    print(torch.cuda.get_device_name() if bench.device == "cuda" else "the simulator")
    with torch.inference_mode():
        for part in arguments.parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
