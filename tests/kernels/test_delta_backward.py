import numpy as np
import pytest

from cake import f16, f32
from cake.kernels import (
    chunk_gated_delta_rule,
    chunk_kda,
    delta_rule_backward,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from cake.kernels.kda.backward import api, contract, programs, sums
from cake.kernels.kda.backward.reference import NAMES, gradients, worst_head_error
from cake.kernels.kda.reference import relative_l2
from cake.runtime.compiler import compile_program
from cake.runtime.ptxas import is_slow
from cake.runtime.replay import HOT_CALLS
from cake.verify import check
from cake.verify.render import render_report

torch = pytest.importorskip("torch")
TOLERANCE, FLOAT32_TOLERANCE = 2e-2, 1e-3
INSIDE = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)
slow = pytest.mark.exhaustive
RULES = [pytest.param(False, id="kda"), pytest.param(True, id="gdn")]
SLOW_RULES = [RULES[0], pytest.param(True, id="gdn", marks=slow)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def draw(lengths, shared_gate=False, *, inside=True, batch=1, heads=(1, 1), sizes=(64, 64), device="cpu", **options):
    """A call's keywords. A list of `lengths` is packed."""
    generator, packed = torch.Generator().manual_seed(0), isinstance(lengths, list)
    tokens, dtype, gate = int(np.sum(lengths)), options.pop("dtype", torch.bfloat16), () if shared_gate else sizes[:1]

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device)

    q, k = normal(2, batch, tokens, heads[0], sizes[0])
    g, beta = normal(batch, tokens, heads[1], *gate), normal(batch, tokens, heads[1])
    state = sizes[::-1] if options.get("state_v_first") else sizes
    case = {"initial_state": normal(len(lengths) if packed else batch, heads[1], *state)}
    if inside:
        g, beta = g.to(dtype), beta.to(dtype)
        case |= {"A_log": 0.3 * normal(heads[1]), "dt_bias": normal(heads[1], *gate).flatten() - 3, **INSIDE}
    else:
        q, k = (torch.nn.functional.normalize(each, dim=-1) for each in (q, k))
        g, beta = -0.05 * g.sigmoid(), beta.sigmoid()
    if packed:
        case["cu_seqlens"] = torch.tensor(np.cumsum([0, *lengths]), device=device)
    v = normal(batch, tokens, heads[1], sizes[1])
    return {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype), "g": g, "beta": beta, **case, **options}


def upstream(case):
    generator, state = torch.Generator().manual_seed(1), case["initial_state"]
    d_out = torch.randn(case["v"].shape, generator=generator).to(case["v"])
    return d_out, None if state is None else 0.02 * torch.randn(state.shape, generator=generator).to(state.device)


def assert_right(found, expected, case, tolerance=TOLERANCE):
    for name, one, other in zip(NAMES, found, expected, strict=True):
        if other is not None:
            assert one.shape == other.shape
            assert worst_head_error(name, one, other, case["v"].shape[2]) <= tolerance, name


def check_backward(case, tolerance=TOLERANCE):
    found = delta_rule_backward(*upstream(case), **case)
    assert_right(found, gradients(*upstream(case), **case), case, tolerance)
    return found


def leaves(case, convert=lambda tensor: tensor):
    found = {name: convert(case[name]).detach().requires_grad_() for name in api.DIFFERENTIABLE if name in case}
    return {**case, **found}, list(found.values())


def prefill(**case):
    return (chunk_kda if case["g"].ndim == 4 else chunk_gated_delta_rule)(**case, output_final_state=True)


def plain_recurrence(q, k, v, g, beta, initial_state, A_log, dt_bias, lower_bound=None, **flags):
    """With every activation inside, and with nothing in place, for autograd."""
    group, state, outs = v.shape[2] // q.shape[2], initial_state, []
    q, k = ((x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(group, 2) for x in (q, k))
    rate, x = A_log.exp()[:, None], g.reshape(*beta.shape, -1) + dt_bias.reshape(v.shape[2], -1)
    g = -rate * torch.nn.functional.softplus(x) if lower_bound is None else lower_bound * (rate * x).sigmoid()
    for t in range(q.shape[1]):
        state = state * g[:, t, ..., None].exp()
        write = beta[:, t, :, None].sigmoid() * (v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + k[:, t, ..., None] * write[:, :, None]
        outs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) * q.shape[3] ** -0.5)
    return torch.stack(outs, 1), state


@pytest.mark.parametrize(("shared_gate", "lower_bound"), [(False, None), (False, -5.0), (True, None)])
def test_the_reference_is_float64_autograd(shared_gate, lower_bound):
    case = draw(70, shared_gate, batch=2, heads=(1, 2), sizes=(6, 4), lower_bound=lower_bound)
    wide, wanted = leaves(case, torch.Tensor.double)
    expected = torch.autograd.grad(plain_recurrence(**wide), wanted, [each.double() for each in upstream(case)])
    assert_right(gradients(*upstream(case), **case), expected, case, 1e-9)


CASES = {
    "bounded": dict(lengths=150, sizes=(128, 128), lower_bound=-5.0, state_v_first=True),
    "packed": dict(lengths=[70, 0, 131], shared_gate=True, heads=(1, 2)),
    "f16, in parts": dict(lengths=[70, 0, 5], shared_gate=True, sizes=(96, 192), heads=(2, 4), dtype=torch.float16),
    "narrow keys": dict(lengths=140, sizes=(24, 136), batch=2),
    "twice the values": dict(lengths=70, inside=False, sizes=(128, 256), state_v_first=True),
    "widest keys": dict(lengths=19, shared_gate=True, sizes=(256, 512)),
    "widest keys, few values": dict(lengths=[9, 20], sizes=(200, 40)),
    "given": dict(lengths=[5, 64], inside=False, sizes=(128, 64)),
    "given, shared": dict(lengths=129, shared_gate=True, inside=False, sizes=(64, 128), batch=2),
    "negative eigenvalues": dict(lengths=100, allow_neg_eigval=True, heads=(2, 4), scale=0.5),
    "no state": dict(lengths=65, initial_state=None, heads=(4, 4)),
    "one token": dict(lengths=1),
}


@pytest.mark.parametrize("name", [*list(CASES)[:2], *(pytest.param(name, marks=slow) for name in list(CASES)[2:])])
def test_every_gradient_is_right(name, device):
    check_backward(draw(**CASES[name], device=device))


@pytest.mark.parametrize("shared_gate", SLOW_RULES)
def test_float32_keeps_its_precision_at_any_head_size(shared_gate, device):
    check_backward(draw([3, 18], shared_gate, sizes=(20, 132), dtype=torch.float32, device=device), FLOAT32_TOLERANCE)


@slow
@pytest.mark.parametrize("workload", [contract.KDA, contract.GATED_DELTA], ids=["kda", "gdn"])
@pytest.mark.parametrize("distribution", contract.KDA.inputs)
def test_the_contracts_inputs(workload, distribution, device):
    shape = workload.small_shapes[1] if device == "cpu" else {"B": 1, "T": 4096, "H": 16}
    drawn = workload.draw(distribution, shape, 0, device)
    found = dict(zip(NAMES, delta_rule_backward(**contract.keywords(**drawn)), strict=True))
    assert workload.error_of(drawn, workload.expected(drawn, shape), found) <= TOLERANCE


@pytest.fixture
def redone(monkeypatch):
    """Gets each call's marks of the heads that are done again in float32, or None if it took no chunks."""
    marks = []

    def watched(*tensors, **options):
        marks.append(None if tensors[-2] is None else tensors[-2].tolist())
        programs.recurrent(*tensors, **options)

    monkeypatch.setattr(api, "recurrent", watched)
    return marks


@pytest.mark.parametrize("shared_gate", [pytest.param(False, id="kda", marks=slow), RULES[1]])
def test_only_heads_whose_terms_cancel_are_done_again_in_float32(shared_gate, device, redone):
    case = draw(70, shared_gate, heads=(3, 3), initial_state=None, device=device)
    case["k"][:, :, 1], case["beta"], case["g"] = case["k"][:, :1, 1], case["beta"] + 4, case["g"] - 3
    case["q"][:, :, 2] = case["k"][:, :, 2]
    check_backward(case)
    assert redone == [[[0, 1, 1]]]


@slow
@pytest.mark.parametrize("shared_gate", RULES)
def test_padding_only_counts_where_it_has_a_gradient(shared_gate, device, redone):
    case = draw(400, shared_gate, heads=(2, 2), inside=False, initial_state=None, device=device)
    for name in api.DIFFERENTIABLE[:5]:
        case[name][:, 120:] = case[name][:, 120:121]
    case["g"] *= 0.1
    d_out, _ = upstream(case)
    d_out[:, 120:, 0] = d_out[..., :8] = 0
    assert_right(delta_rule_backward(d_out, None, **case), gradients(d_out, None, **case), case)
    assert redone == [[[0, 1]]]


@slow
def test_empty_sequences_leave_a_long_one_its_chunks(device, redone):
    check_backward(draw([70, 0, 0, 0, 0], inside=False, device=device))
    assert redone == [[[0]] * 5]


@slow
@pytest.mark.parametrize("keys", [torch.float32, torch.float16], ids=str)
def test_values_may_have_their_own_type(keys, device):
    case = draw(40, inside=False, device=device)
    check_backward({**case, "q": case["q"].to(keys), "k": case["k"].to(keys)})


@pytest.mark.parametrize("shared_gate", SLOW_RULES)
def test_decays_far_below_the_floor_keep_their_gradients(shared_gate, device, monkeypatch):
    monkeypatch.setattr(api, "SHORT", 0)
    case = draw([1, 20], shared_gate, inside=False, device=device)
    case["initial_state"] *= 8
    case["g"] = case["g"] * 100 - 25
    check_backward(case)


@slow
@pytest.mark.parametrize("shared_gate", RULES)
def test_resets_and_tokens_that_write_nothing(shared_gate, device):
    case = draw(100, shared_gate, inside=False, device=device)
    case["g"][:, 30], case["beta"][:, ::3] = -torch.inf, 0.0
    check_backward(case)


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_padding_gets_zeros_and_its_nans_reach_no_sequence(dtype, device):
    case = draw([3, 70, 5, 9], dtype=dtype, device=device)
    case |= {"cu_seqlens": case["cu_seqlens"][1:-1], "initial_state": case["initial_state"][1:-1]}
    d_out, d_final = upstream(case)
    expected = gradients(d_out, d_final, **case)
    for tensor in (d_out, *(case[name] for name in api.DIFFERENTIABLE[:5])):
        tensor[:, :3] = tensor[:, -9:] = torch.nan
    assert_right(delta_rule_backward(d_out, d_final, **case), expected, case)


@slow
def test_without_tokens_the_states_gradient_passes_through(device):
    case = draw(0, device=device)
    d_out, d_final = upstream(case)
    *_, d_initial, d_a_log, d_dt_bias = delta_rule_backward(d_out, d_final, **case)
    assert torch.equal(d_initial, d_final)
    assert not d_a_log.any()
    assert not d_dt_bias.any()


@slow
def test_strided_inputs_and_numpy_arrays():
    case = draw(20, True, heads=(2, 2), dtype=torch.float32)
    strided = {name: case[name].transpose(1, 2).contiguous().transpose(1, 2) for name in api.DIFFERENTIABLE[:5]}
    found = check_backward({**case, **strided}, FLOAT32_TOLERANCE)
    host = {name: each.numpy() if torch.is_tensor(each) else each for name, each in case.items()}
    again = delta_rule_backward(*(each.numpy() for each in upstream(case)), **host)
    assert all(map(np.array_equal, again, found))


@slow
@pytest.mark.parametrize("choices", [(512, 2, 1), (128, 1, 1)], ids=["many heads", "some heads"])
def test_the_routes_for_more_heads(choices, device, monkeypatch):
    chosen = dict(zip(("segment", "teams", "keepers"), choices, strict=True))
    monkeypatch.setattr(api, "block_choices", lambda *sizes: chosen)
    check_backward(draw([600, 30], inside=False, sizes=(128, 128), device=device))


@slow
def test_a_repeated_call_replays_its_launches(fake, torch_on_fake, monkeypatch):
    case = draw([70, 30], True, heads=(1, 2))
    for _ in range(HOT_CALLS + 1):
        delta_rule_backward(*upstream(case), **case)
    monkeypatch.delattr(api, "_launch")
    found = delta_rule_backward(*upstream(case), **case)
    assert len(fake.launches) == (HOT_CALLS + 2) * 11
    assert [each.shape for each in found] == [case[name].shape for name in api.DIFFERENTIABLE]


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="inductor" if torch.cuda.is_available() else "aot_eager")


def checkpointed(function):
    return lambda **case: torch.utils.checkpoint.checkpoint(function, use_reentrant=False, **case)


@pytest.mark.parametrize("shared_gate", SLOW_RULES)
@pytest.mark.parametrize("wrap", [lambda function: function, compiled, pytest.param(checkpointed, marks=slow)])
def test_autograd(wrap, shared_gate, device):
    case, wanted = leaves(draw([3, 18], shared_gate, sizes=(20, 36), dtype=torch.float32, device=device))
    found = torch.autograd.grad(wrap(prefill)(**case), wanted, upstream(case))
    with torch.no_grad():
        assert_right(found, gradients(*upstream(case), **case), case, FLOAT32_TOLERANCE)


@pytest.mark.parametrize("shared_gate", SLOW_RULES)
@pytest.mark.parametrize("wrap", [lambda function: function, pytest.param(compiled, marks=slow)])
def test_decoding_has_the_gradients_of_prefill(wrap, shared_gate, device):
    decode = fused_recurrent_gated_delta_rule if shared_gate else fused_recurrent_kda
    case, wanted = leaves(draw(2, shared_gate, sizes=(20, 36), dtype=torch.float32, device=device))
    found = torch.autograd.grad(wrap(decode)(**case, output_final_state=True), wanted, upstream(case))
    with torch.no_grad():
        assert_right(found, gradients(*upstream(case), **case), case, FLOAT32_TOLERANCE)


@slow
@pytest.mark.parametrize("used", [0, 1], ids=["out", "final"])
@pytest.mark.parametrize("wrap", [lambda function: function, compiled])
def test_autocast_with_one_result_unused(wrap, used, device):
    case = draw(20, heads=(3, 3), device=device)
    given, wanted = leaves(case, torch.Tensor.float)
    with torch.autocast(device, torch.bfloat16):
        results = wrap(prefill)(**given)
    assert results[0].dtype is torch.bfloat16
    results[used].sum().backward()
    expected = gradients(*(torch.full_like(each, at == used) for at, each in enumerate(results)), **case)
    assert_right([each.grad for each in wanted], expected, case)


def test_autocast_leaves_a_call_with_its_own_output_alone():
    case = draw(2, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        out, _ = chunk_kda(**case, out=torch.empty_like(case["v"]))
    assert torch.equal(out, chunk_kda(**case)[0])


def test_only_the_inputs_are_saved():
    (case, wanted), saved = leaves(draw(2, dtype=torch.float32)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        out, final = chunk_kda(**case)
    assert out.requires_grad
    assert final is None
    assert sorted(saved) == sorted(each.data_ptr() for each in wanted)


def test_what_has_no_backward_pass_is_refused():
    case, wanted = leaves(draw([3, 18], True, sizes=(20, 36), dtype=torch.float32))
    for name, value in (
        ("ssm_state_indices", torch.tensor([0, 1])),
        ("out", torch.empty_like(case["v"])),
        ("return_intermediate_states", True),
    ):
        with pytest.raises(ValueError, match=f"no backward pass with `{name}`"):
            prefill(**case, **{name: value})
    with pytest.raises(ValueError, match="no backward pass"):
        fused_recurrent_gated_delta_rule(**case, gk=torch.zeros_like(case["k"]))
    with pytest.raises(ValueError, match="second derivative"):
        torch.autograd.grad(prefill(**case)[0].sum(), wanted, create_graph=True)


VARIANTS = {
    "packed": ({}, {}, {}),
    "given": (
        {},
        {"g": f32, "beta": f32}
        | dict.fromkeys(("a_log", "dt_bias", "rate_sums", "bias_sums", "initial", "d_initial", "d_final")),
        {"gate": "given", "beta_ceiling": None, "normalize": False},
    ),
    "shared gate": ({"G": 1, "V": 64, "ROWS": 64}, {"offsets": None}, {"gate": "softplus"}),
    "f16, in parts": ({"K": 96, "G": 96, "COLS": 96, "V": 192, "ROWS": 192}, {"q": f16, "v": f16}, {}),
    "narrow keys": ({"K": 64, "G": 64, "COLS": 64}, {"offsets": None, "g": f16}, {"gate": "softplus", "segment": 128}),
}


@slow
@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("program", [programs.chunked, programs.recurrent], ids=["chunked", "recurrent"])
def test_variants_are_proved_and_compile_cleanly(program, name):
    shape, dtypes, parameters = VARIANTS[name]
    traced = program.trace(shape, dtypes=dtypes, parameters=parameters)
    report = check(traced)
    assert report.verdict == "proved", render_report(report)
    assert not [each for each in compile_program(traced).diagnostics if is_slow(each.code.id, each.details)]


@slow
@pytest.mark.parametrize("target", ["sm_90a", "sm_86"])
def test_the_widest_keys_are_proved_and_fit(target):
    shape = {"K": 256, "G": 256, "COLS": 256, "V": 512, "ROWS": 512}
    report = check(programs.recurrent.trace(shape, target=target))
    assert report.verdict == "proved", render_report(report)


@pytest.mark.parametrize("schedule", [sums.sum_groups, sums.convert, sums.clear_padding], ids=lambda each: each.name)
def test_the_small_launches_are_proved(schedule):
    assert check(schedule.trace()).verdict == "proved"


@pytest.mark.gpu
@pytest.mark.parametrize("shared_gate", RULES)
def test_long_sequences_repeat_bit_for_bit(shared_gate):
    case = draw([3000, 1, 1500], shared_gate, heads=(16, 32), sizes=(128, 128), device="cuda")
    first = check_backward(case)
    for _ in range(3):
        assert not any(map(relative_l2, delta_rule_backward(*upstream(case), **case), first))
