"""Derived contracts accept what is right and refuse what is nearly right."""

import dataclasses

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional

from cake.evolve.contracts import audit, find_contract  # noqa: E402
from cake.evolve.evaluate.cases import make_case  # noqa: E402
from cake.frontends.contract import oracle  # noqa: E402
from cake.frontends.optimize import Derivation  # noqa: E402


@pytest.fixture
def derive(tmp_path):
    return lambda function, *inputs: find_contract(str(Derivation(function, inputs).write(tmp_path))).workload


def passes(workload, kernel, distribution="typical"):
    case = make_case(workload, distribution, workload.small_shapes[-1], seed=1)
    results = kernel(*case.inputs.values())
    results = results if isinstance(results, tuple) else (results,)
    return case.error(dict(zip(workload.written, results, strict=True))) <= workload.tolerance


def test_the_tolerance_follows_eager_and_hard_inputs_catch_shortcuts(derive):
    def norm(x, epsilon=1e-5, one_pass=False):
        wide = x.float()
        mean = wide.mean(-1, keepdim=True)
        variance = (x * x).mean(-1, keepdim=True) - mean**2 if one_pass else wide.var(-1, False, keepdim=True)
        return ((wide - mean) * (variance + epsilon).rsqrt()).to(x.dtype)

    workload = derive(lambda x: F.layer_norm(x, (96,)), torch.randn(40, 96).bfloat16())
    assert workload.timed_inputs == ["example"] and list(workload.baselines) == ["torch.compile", "eager"]
    assert all(passes(workload, norm, name) for name in workload.inputs)
    assert not passes(workload, lambda x: norm(x) * 1.03)
    assert passes(workload, lambda x: norm(x, 0)) and not passes(workload, lambda x: norm(x, 0), "scaled")
    assert not passes(workload, lambda x: norm(x, one_pass=True), "shifted")
    assert not passes(workload, lambda x: norm(x).index_fill(0, torch.tensor([7]), torch.nan))


def test_a_float32_result_may_not_be_rounded_to_16_bits(derive):
    workload = derive(lambda x: torch.softmax(x, -1), torch.randn(40, 96))
    assert passes(workload, lambda x: (x - x.logsumexp(-1, True)).exp())
    assert not passes(workload, lambda x: torch.softmax(x, -1).half().float())


def test_few_bits_may_round_either_way_only_near_a_boundary(derive):
    def quantize(x, error=1.0, to_integer=torch.round):
        scaled = x / x.abs().amax(-1, keepdim=True) * error
        return (scaled * 400).to(torch.float8_e4m3fn), to_integer(scaled * 120).to(torch.int8)

    workload = derive(quantize, torch.randn(40, 128))
    assert passes(workload, lambda x: quantize(x, 1.0005))
    assert not passes(workload, lambda x: (quantize(x, 1.02)[0], quantize(x)[1]))
    assert not passes(workload, lambda x: quantize(x, to_integer=torch.trunc))


@pytest.mark.parametrize("find", [lambda x: x.argmax(-1), lambda x: (-x).min(1)[1], lambda x: x.T.argmax(dim=0)])
def test_a_position_may_be_a_rivals_only_if_rounding_could_make_it_win(derive, find):
    x = torch.tensor([[1, 0.5, 0.9995, 0], [1, 0.5, 0.99, 0], [1, 0.5, 1, 0]]).half()
    workload = derive(lambda x: find(x * 2), x)
    expected = workload.expected({"x": x}, workload.shape)
    errors = [workload.error_of({}, expected, {"out": 2 * row}) for row in torch.eye(3, dtype=torch.int64)]
    assert [error <= workload.tolerance for error in errors] == [True, False, False]


def test_an_argmax_that_is_zero_at_the_smallest_shape_passes_the_audit(derive):
    def falling_if_few(draw):
        return {"x": torch.arange(draw.N).float() * (-1 if draw.N < 8 else 1)}

    audit(dataclasses.replace(derive(lambda x: x.argmax(), torch.randn(1000)), inputs={"example": falling_if_few}))


def test_integers_stay_valid_at_every_shape(derive):
    def loss(logits, rows, target):
        return F.cross_entropy(logits[rows], target, reduction="none")

    target = torch.randint(50, (300,)).index_fill(0, torch.tensor([3]), -100)
    workload = derive(loss, torch.randn(300, 50), torch.randint(300, (300,)), target)
    for shape in workload.small_shapes:
        assert all(size % 2 or size < 8 for size in shape.values())
        for name in workload.inputs:
            make_case(workload, name, shape)
    assert (make_case(workload, "typical", workload.small_shapes[-1]).inputs["target"] == -100).any()


@pytest.mark.parametrize(
    ("function", "pieces"), [(lambda x: (x.softmax(1), x.sum(0), x.mean()), True), (lambda x: x.softmax(0), False)]
)
def test_a_large_oracle_is_computed_in_pieces_if_rows_are_independent(derive, monkeypatch, function, pieces):
    workload, rows = derive(function, x := torch.randn(50, 32)), []
    evaluate = oracle.TorchWorkload._evaluate
    monkeypatch.setattr(oracle, "PIECE", 256)
    monkeypatch.setattr(
        oracle.TorchWorkload, "_evaluate", lambda self, inputs: rows.append(len(inputs["x"])) or evaluate(self, inputs)
    )
    found, wanted = workload.expected({"x": x}, workload.shape), function(x.double())
    for ours, theirs in zip(found.values(), wanted if pieces else [wanted], strict=True):
        torch.testing.assert_close(ours.view(theirs.shape), theirs.float())
    assert (max(rows) <= 8) == pieces


def test_control_that_depends_on_data_still_has_a_contract(derive):
    def branch(x):
        return x * 2 if x.sum() > 0 else x - 1

    workload = derive(branch, torch.randn(8, 32))
    assert "if x.sum() > 0" in workload.description and workload.seed is None
    assert passes(workload, branch) and not passes(workload, lambda x: x - 1, "shifted")
