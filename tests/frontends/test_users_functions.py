"""The functions of `benchmarks/functions.py`: right through their derived contracts, and proved at their real sizes."""

import runpy
from functools import partial
from pathlib import Path

import pytest

import cake
from cake.dispatch import loading
from cake.evolve.contracts import find_contract
from cake.evolve.evaluate.screening import simulate_cases
from cake.runtime.replay import HOT_CALLS
from cake.verify import check

torch = pytest.importorskip("torch")

from cake.frontends.optimize import Derivation  # noqa: E402

DEFINED = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/functions.py"))
FUNCTIONS = DEFINED["FUNCTIONS"]


def case(name, device, small):
    if name.startswith(("llama", "bert", "gpt2")):
        pytest.importorskip("transformers")
    torch.manual_seed(0)
    return FUNCTIONS[name](device, small)


def first_schedule(derivation, folder):
    workload = find_contract(str(derivation.write(folder))).workload
    return workload, loading.load(str(min(folder.glob("seeds/*.py")))).trace()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_first_schedule_is_right_and_proved(name, tmp_path):
    workload, program = first_schedule(Derivation(*case(name, "cpu", small=True)), tmp_path / "small")
    assert simulate_cases(workload, program, workload.shape) <= workload.tolerance
    _, program = first_schedule(Derivation(*case(name, "meta", small=False)), tmp_path / "real")
    assert check(program).verdict == "proved"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        *("causal_attention", "projection_residual", "global_pool", "stem_pool", "long_cumsum", "distillation_loss"),
        *("lion_step_in_place", "strided_head_norm", "complex_rotary", "channels_last_group_norm", "global_argmax"),
    ],
)
def test_the_drop_in_is_right_on_a_gpu(name, tmp_path):
    function, inputs = case(name, "cuda", small=False)
    fast = cake.optimize(function, *inputs, budget=1, run=tmp_path)
    workload = find_contract(str(tmp_path / "contract.py")).workload
    for _ in range(HOT_CALLS + 1):  # The last call is replayed.
        tensors = DEFINED["arguments_of"](workload.reference, function, inputs)
        assert DEFINED["error_of"](workload, tensors, partial(fast, *inputs)) <= 1
