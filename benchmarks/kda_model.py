"""Kimi Linear end to end: `python benchmarks/kda_model.py [--fla-prefill]`. Needs an H100, transformers and fla-core.

The model has Kimi Linear's width, heads and vocabulary, but four layers (three of delta attention), dense MLPs and
RANDOM WEIGHTS. Times are wall clock, in eager mode. FLA's prefill autotunes for minutes, so it runs only on request.
"""

import argparse
import copy
import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from transformers import KimiLinearConfig, KimiLinearForCausalLM
from transformers.models.kimi_linear import modeling_kimi_linear as modeling

from cake.kernels import patch_kimi_linear
from cake.kernels.kda import api
from cake.kernels.kda.reference import relative_l2

BATCH, PROMPT, STEPS = 4, 2048, 24
MARGIN = 1.25
NAMES = ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention")
WITH_FLA = [getattr(modeling, name) for name in NAMES]
TORCH_ONLY = [inspect.unwrap(function) for function in WITH_FLA]


def using(*functions: Callable[..., Any]) -> Any:
    return patch.multiple(modeling, **dict(zip(NAMES, functions, strict=True)))


@contextmanager
def losing_its_state(name: str) -> Iterator[None]:
    working = getattr(api, name)

    def broken(*arguments: Any, **keywords: Any) -> Any:
        out, state = working(*arguments, **keywords)
        return out, state.transpose(-1, -2).contiguous()

    with patch.object(api, name, broken):
        yield


def generate(model: Any, tokens: Any) -> tuple[list[Any], list[float]]:
    """The logits and the seconds of a prefill and of each decode step after it. Every model is fed the same tokens."""
    logits, seconds, cache = [], [], {}
    for piece in (tokens[:, :PROMPT], *tokens[:, PROMPT:].split(1, dim=1)):
        torch.cuda.synchronize()
        began = time.perf_counter()
        result = model(piece, use_cache=True, logits_to_keep=1, **cache)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
        logits.append(result.logits)
        cache = {"past_key_values": result.past_key_values}
    return logits, seconds


@dataclass
class Expected:
    stock: list[Any]
    float32: list[Any]

    def verdict(self, logits: list[Any]) -> str:
        """Any change moves a bf16 model's logits by its own rounding noise, so that noise is the yardstick."""
        pairs = ((logits, self.stock), (logits, self.float32), (self.stock, self.float32))
        apart, error, noise = (max(map(relative_l2, *pair)) for pair in pairs)
        return (
            f"relative L2 of the logits from stock {apart:.1e}, from float32 {error:.1e} (stock's is {noise:.1e}): "
            + ("passes" if error <= MARGIN * noise else "FAILS")
        )


def report(name: str, model: Any, tokens: Any, expected: Expected, with_prefill: bool = True) -> None:
    logits, _ = generate(model, tokens)
    runs = [generate(model, tokens)[1] for _ in range(3)]
    first = f"{1e3 * median(run[0] for run in runs):.1f} ms" if with_prefill else "not timed"
    rate = BATCH / median(step for run in runs for step in run[1:])
    print(f"{name}: time to first token {first}; {rate:.0f} tokens a second; {expected.verdict(logits)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fla-prefill", action="store_true")
    fla_prefill = parser.parse_args().fla_prefill
    torch.manual_seed(0)
    layers = {"layer_types": ["linear_attention"] * 3 + ["full_attention"], "mlp_layer_types": ["dense"] * 4}
    with torch.device("cuda"):
        stock = KimiLinearForCausalLM(KimiLinearConfig(num_hidden_layers=4, **layers)).to(torch.bfloat16).eval()
        tokens = torch.randint(1000, 100000, (BATCH, PROMPT + STEPS))
    patched = patch_kimi_linear(copy.deepcopy(stock))
    print(f"{torch.cuda.get_device_name()}; random weights; batch {BATCH}, prompts of {PROMPT} tokens")
    with torch.no_grad():
        with using(*TORCH_ONLY):
            expected = Expected(*(generate(model, tokens)[0] for model in (stock, copy.deepcopy(stock).float())))
            report("stock", stock, tokens, expected)
        report("CAKE", patched, tokens, expected)
        for name in ("chunk_kda", "fused_recurrent_kda"):
            with losing_its_state(name):
                print(f"a broken {name}: {expected.verdict(generate(patched, tokens)[0])}")
        import fla.ops.kda  # noqa: F401  Without it, transformers would time its torch code again.

        with using(WITH_FLA[0] if fla_prefill else TORCH_ONLY[0], WITH_FLA[1]):
            report("FLA", stock, tokens, expected, fla_prefill)


if __name__ == "__main__":
    main()
