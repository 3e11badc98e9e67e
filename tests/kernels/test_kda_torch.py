import copy

import pytest

from cake.kernels import chunk_kda, fused_recurrent_kda, patch_kimi_linear
from cake.kernels.kda import api
from cake.kernels.kda.contract import FUSED, PREFILL
from cake.kernels.kda.reference import recurrence, relative_l2

torch = pytest.importorskip("torch")
both = pytest.mark.parametrize("kda", [chunk_kda, fused_recurrent_kda], ids=["prefill", "decode"])
LOGIT_TOLERANCE = 2e-2


def draw(batch, tokens, heads, device, distribution="normal"):
    case = PREFILL.draw(distribution, {"B": batch, "T": tokens, "H": heads}, 0, device)
    case["A_log"], case["initial_state"] = case.pop("a_log"), case.pop("initial")
    return {**case, **FUSED}


def error(found, expected):
    return max(map(relative_l2, found, expected))


def test_decode_in_place_refuses_gradients():
    case = draw(1, 2, 1, "cpu")
    case["dt_bias"].requires_grad_()
    with pytest.raises(ValueError, match="no backward pass with `out`"):
        fused_recurrent_kda(**case, out=torch.empty_like(case["v"]))
    with torch.no_grad():
        assert error(fused_recurrent_kda(**case, output_final_state=True), recurrence(**case)) <= 1e-2


@pytest.fixture(scope="module")
def stock():
    transformers = pytest.importorskip("transformers", minversion="5.17")
    torch.manual_seed(0)
    config = transformers.KimiLinearConfig(
        **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 64),
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        **dict.fromkeys(("num_hidden_layers", "linear_num_heads", "num_attention_heads", "num_key_value_heads"), 2),
        layer_types=["linear_attention", "full_attention"],
        mlp_layer_types=["dense", "dense"],
        linear_head_dim=64,
        kv_lora_rank=16,
        initializer_range=0.1,
    )
    return transformers.KimiLinearForCausalLM(config).to(torch.bfloat16).eval()


@torch.no_grad()
def logits(model):
    """Of a batched prefill, and of the two decode steps after it."""
    tokens = torch.randint(1, 64, (2, 23), generator=torch.Generator().manual_seed(0))
    steps = [model(tokens[:, :21], use_cache=True)]
    for at in (21, 22):
        steps.append(model(tokens[:, at : at + 1], past_key_values=steps[-1].past_key_values, use_cache=True))
    return [step.logits for step in steps]


def test_kimi_linear_matches_the_stock_model(stock):
    expected = logits(stock)
    patched = patch_kimi_linear(patch_kimi_linear(copy.deepcopy(stock)))
    assert 0 < error(logits(patched), expected) <= LOGIT_TOLERANCE
    assert error(logits(stock), expected) == 0


@pytest.mark.parametrize("name", ["chunk_kda", "fused_recurrent_kda"])
def test_a_kernel_that_loses_its_state_fails_that_check(stock, name, monkeypatch):
    working = getattr(api, name)

    def broken(*arguments, **keywords):
        out, state = working(*arguments, **keywords)
        return out, state.transpose(-1, -2).contiguous()

    monkeypatch.setattr(api, name, broken)
    assert error(logits(patch_kimi_linear(copy.deepcopy(stock))), logits(stock)) > 5 * LOGIT_TOLERANCE


def test_other_models_are_refused():
    pytest.importorskip("transformers", minversion="5.17")
    with pytest.raises(TypeError, match="no Kimi Linear"):
        patch_kimi_linear(torch.nn.Linear(1, 1))


@pytest.mark.gpu
@both
def test_a_graph_follows_new_offsets_and_slots(kda):
    case = draw(1, 100, 4, "cuda")
    pool = torch.randn(5, 4, 128, 128, device="cuda")
    offsets, slots = torch.tensor([0, 30, 100], device="cuda"), torch.tensor([0, 1], device="cuda")
    case.update(initial_state=pool, cu_seqlens=offsets)
    kda(**case, ssm_state_indices=slots)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = kda(**case, ssm_state_indices=slots)
    offsets[1], slots[0] = 77, 4
    expected = recurrence(**{**case, "initial_state": pool[slots]})
    graph.replay()
    assert error((out, pool[slots]), expected) <= 1e-2


@pytest.mark.gpu
@both
def test_new_offsets_at_a_freed_address_without_a_sync(kda):
    case = {**draw(1, 60, 2, "cuda"), "initial_state": None}
    for cut in (10, 45, 31):
        case["cu_seqlens"] = None
        case["cu_seqlens"] = torch.tensor([0, cut, 60], device="cuda")
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = kda(**case, output_final_state=True)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert error(found, recurrence(**case)) <= 1e-2


@pytest.mark.gpu
@both
def test_bad_offsets_and_slots_on_the_device_write_nothing_outside(kda):
    case = draw(1, 40, 2, "cuda")
    outputs, pool = torch.ones(3, 40, 2, 128, device="cuda").bfloat16(), torch.ones(4, 2, 128, 128, device="cuda")
    offsets, slots = torch.tensor([-9, 2**40, 7], device="cuda"), torch.tensor([2, 2**32], device="cuda")
    kda(**{**case, "initial_state": pool[1:3]}, cu_seqlens=offsets, ssm_state_indices=slots, out=outputs[1:2])
    assert (outputs[::2] == 1).all() and (pool == 1).all()


@pytest.mark.gpu
@both
def test_more_than_two_to_the_31_elements(kda):
    piece = draw(1, 32, 64, "cuda")
    expected = kda(**piece, output_final_state=True)
    copies = 2**31 // piece["q"].numel() + 1
    large = {name: piece[name].repeat_interleave(copies, 0) for name in ("q", "k", "v", "g", "beta")}
    state = piece["initial_state"].repeat(2, 1, 1, 1)
    slots = torch.full((copies,), -1, device="cuda")
    slots[-1] = 1
    out, _ = kda(**{**piece, **large, "initial_state": state}, ssm_state_indices=slots)
    assert error((out[-1:], state[1:]), expected) <= 1e-3
