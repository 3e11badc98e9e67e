import ml_dtypes
import numpy as np
import pytest

import cake.kernels
from cake.debug import stress
from cake.dispatch import catalog
from cake.kernels import attention, paged_attention, register_attention, scaled_dot_product_attention, varlen_attention
from cake.kernels.attention import programs
from cake.kernels.attention.arguments import along_keys
from cake.kernels.attention.contract import PAGED
from cake.kernels.attention.programs import Tiling
from cake.kernels.attention.reference import attend, attend_packed, attend_paged, scores_of
from cake.kernels.attention.tilings import tiling_for
from cake.runtime.compiler import compile_program
from cake.targets import target_named
from cake.verify import check
from cake.verify.render import render_report

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
TARGETS = ["sm_90a", pytest.param("sm_86", marks=pytest.mark.exhaustive)]


def inputs(t, s, d=64, heads=2, groups=1, dtype=BF16):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((1, *shape, d)).astype(dtype) for shape in ((heads, t), (groups, s), (groups, s))]


def assert_rows_close(found, wanted):
    errors = np.linalg.norm(found.astype(float) - wanted, axis=-1)
    assert found.shape == wanted.shape and (errors <= 6e-3 * np.linalg.norm(wanted, axis=-1)).all()


def assert_attends(q, k, v, causal=False, scale=None, **options):
    wanted = attend(
        *(x.astype(float) for x in (q, k, v)), q.shape[-1] ** -0.5 if scale is None else scale, causal, **options
    )
    assert_rows_close(attention(q, k, v, causal=causal, scale=scale, **options), wanted)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 1), (300, 300, 128, 4, 2), (130, 400), (520, 129, 64, 1, 1, np.float16)], ids=str
)
def test_any_length_and_grouping(shape, causal):
    assert_attends(*inputs(*shape), causal)


def test_the_reference_agrees_with_torch():
    import torch

    q, k, v = (torch.tensor(x.astype(float)) for x in inputs(9, 14, heads=4, groups=2))
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(attend(q, k, v, 0.125, causal=True), wanted)


@pytest.mark.parametrize("scale", [0.0, -0.3, 5.0])
def test_any_scale(scale):
    assert_attends(*inputs(70, 200), causal=True, scale=scale)


def test_nan_in_the_unused_rows_of_a_cache_has_no_effect():
    q, k, v = inputs(5, 256)
    k[:, :, 100:], v[:, :, 100:] = np.nan, np.nan
    assert_attends(q, k[:, :, :100], v[:, :, :100])


def test_a_hugely_negative_score_still_beats_the_mask():
    q, k, v = inputs(3, 3)
    q[...], k[...] = 64, -128
    assert_attends(q, k, v, causal=True, scale=1.0)


def test_heads_may_lie_inside_tokens():
    assert_attends(*(np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2) for x in inputs(40, 50, heads=4, groups=2)))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 8), {"causal": "lower_right"}),
        ((150, 333), {"causal": "lower_right"}),
        ((200, 70), {"causal": "lower_right"}),
        ((300, 300, 64, 1), {"causal": True, "window": 150}),
        ((70, 400, 64, 1), {"causal": "lower_right", "window": 1}),
        ((70, 150), {"softcap": 2.0, "scale": -0.5}),
        ((1, 800, 128, 8, 2), {}),
        ((5, 800, 64, 7, 1), {"causal": "lower_right", "window": 530, "softcap": 30.0}),
        ((2, 333, 64, 4, 2), {"causal": "lower_right", "window": 130, "softcap": 30.0, "scale": -0.2}),
        ((70, 0), {}),
        ((1, 0), {}),
    ],
    ids=str,
)
def test_masks_windows_caps_and_few_queries(shape, options, target, monkeypatch):
    monkeypatch.setenv("CAKE_TARGET", target)
    assert_attends(*inputs(*shape), **options)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("tokens", "size", "value_size"), [(70, 8, 24), (70, 96, 96), (70, 192, 128), (70, 256, 256), (1, 256, 72)]
)
def test_any_head_sizes(tokens, size, value_size, target, monkeypatch):
    monkeypatch.setenv("CAKE_TARGET", target)
    assert_attends(*inputs(tokens, 100, size)[:2], inputs(tokens, 100, value_size)[2])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("tokens", "keys"), [(3, 3), (70, 3), (3, 20), (1, 777), (9, 333)])
@pytest.mark.parametrize("value", [30000, 150000])
def test_huge_equal_scores_give_the_mean(tokens, keys, value, target, monkeypatch):
    """Warps and CTAs that share out the keys get unequal numbers of them."""
    monkeypatch.setenv("CAKE_TARGET", target)
    q, k, v = inputs(tokens, keys)
    q[...], k[...] = value, value
    assert_attends(q, k, v)


@pytest.mark.parametrize(("t", "s"), [(70, 50), (1, 800), (9, 333)])
def test_the_log_sum_exp(t, s):
    q, k, v = inputs(t, s)
    _, lse = attention(q, k, v, causal="lower_right", return_lse=True)
    scores = [scores_of(head.astype(float), k[0, 0].astype(float), 0.125, "lower_right", None, None) for head in q[0]]
    np.testing.assert_allclose(lse[0], np.logaddexp.reduce(scores, axis=-1), atol=1e-4)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("options", [{"causal": False}, {"causal": True, "window": 140}], ids=str)
def test_packed_sequences_ignore_the_rows_after_them(options, target, monkeypatch):
    monkeypatch.setenv("CAKE_TARGET", target)
    q, k, v = (x[0].swapaxes(0, 1) for x in inputs(300, 400, heads=1))
    k[350:], v[350:] = np.nan, np.nan
    offsets = np.int32([0, 5, 5, 150, 160]), np.int64([0, 0, 20, 320, 350])
    wanted = attend_packed(*(x.astype(float) for x in (q, k, v)), *offsets, 0.125, **options)
    q[160:] = np.nan
    out, lse = varlen_attention(q, k, v, *offsets, return_lse=True, **options)
    assert_rows_close(out, wanted)
    assert (lse[:, :5] == -np.inf).all() and np.isfinite(lse[:, 5:160]).all() and (lse[:, 160:] == -np.inf).all()


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_packed_sequences_give_zeros(tokens):
    out, lse = varlen_attention(*[np.ones((tokens, 2, 8), BF16)] * 3, *[np.array([0])] * 2, return_lse=True)
    assert out.shape == (tokens, 2, 8) and not out.any() and (lse == -np.inf).all()


@pytest.mark.parametrize(
    ("tokens", "page", "cached", "options"),
    [
        (1, 16, BF16, {}),
        (3, 5, BF16, {"window": 40, "softcap": 5.0}),
        (40, 64, BF16, {}),
        (1, 16, E4M3, {}),
        pytest.param(3, 32, BF16, {"window": 40, "softcap": 5.0}, marks=pytest.mark.exhaustive),
        (140, 16, BF16, {}),
        pytest.param(27, 16, BF16, {"window": 300}, marks=pytest.mark.exhaustive),
        pytest.param(140, 24, BF16, {"window": 150, "softcap": 5.0}, marks=pytest.mark.exhaustive),
        pytest.param(300, 256, BF16, {}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_pages_ignore_what_no_sequence_owns(tokens, page, cached, options):
    rng, lengths = np.random.default_rng(0), np.array([771, 0, 2, 64])
    table = rng.permutation(4 * (width := -(-771 // page))).reshape(4, width)
    q, (k, v) = (
        rng.standard_normal((4, tokens, 2, 64)).astype(BF16),
        np.full((2, table.size, page, 1, 64), np.nan, cached),
    )
    for row, length in zip(table, lengths, strict=True):
        at = row[np.arange(length) // page], np.arange(length) % page
        k[at], v[at] = rng.standard_normal((2, length, 1, 64))
        row[-(-length // page) :] = 2**40
    wanted = attend_paged(q.astype(float), k.astype(float) / 2, 3 * v.astype(float), table, lengths, 0.125, **options)
    scales = (
        {"k_scale": 0.5, "v_scale": np.float32([3])} if tokens == 1 else {"k_scale": np.float32([0.5]), "v_scale": 3}
    )
    assert_rows_close(paged_attention(q, k, v, table, lengths, **scales, **options), wanted)


@pytest.mark.parametrize(
    ("heads", "groups", "size", "most"),
    [
        (3, 3, 128, 20),
        *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in [(16, 1, 256, 90), (10, 5, 24, 40)]),
    ],
)
def test_decoding_shares_out_many_ragged_sequences(heads, groups, size, most):
    rng = np.random.default_rng(0)
    lengths, table = rng.integers(most, size=131), rng.integers(9, size=(131, 40))
    lengths[[5, 129]] = 640, 333
    q, (k, v) = rng.standard_normal((131, 1, heads, size)), rng.standard_normal((2, 9, 16, groups, size))
    q, k, v = (each.astype(BF16) for each in (q, k, v))
    wanted = attend_paged(*(each.astype(float) for each in (q, k, v)), table, lengths, size**-0.5)
    assert_rows_close(paged_attention(q, k, v, table, lengths), wanted)


@pytest.mark.parametrize(("tokens", "length", "window"), [(1, 0, None), (1, 531, None), (5, 77, 40)])
def test_one_sequence_ignores_the_rest_of_its_pages(tokens, length, window):
    rng, table = np.random.default_rng(0), np.arange(18)[None, ::-1].copy()
    q, (k, v) = rng.standard_normal((1, tokens, 2, 64)).astype(BF16), np.full((2, 18, 32, 1, 64), np.nan, BF16)
    at, lengths = (table[0, np.arange(length) // 32], np.arange(length) % 32), np.array([length])
    k[at], v[at] = rng.standard_normal((2, length, 1, 64))
    wanted = attend_paged(q.astype(float), k.astype(float), 3 * v.astype(float), table, lengths, 0.125, window=window)
    assert_rows_close(paged_attention(q, k, v, table, lengths, window=window, v_scale=3), wanted)


def test_a_bad_page_or_length_stays_in_bounds():
    q, cache = np.ones((2, 1, 1, 64), BF16), np.ones((2, 16, 1, 64), BF16)
    found = paged_attention(0 * q, cache, cache, np.array([[1, 7], [-3, 0]]), np.array([2**40, -5]))
    np.testing.assert_array_equal(found[:, 0, 0, 0], [0.5, 0])


@pytest.mark.parametrize("tokens", [2, 70])
@pytest.mark.parametrize("mask", ["none", "boolean", "additive"])
def test_sdpa_has_torchs_meanings(mask, tokens):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(2, 1, 2, tokens, 16).bfloat16(),
        torch.randn(1, 90, 16).bfloat16(),
        torch.randn(90, 8).bfloat16(),
    )
    given = {"none": None, "boolean": torch.rand(2, 1, 1, 1, 90) > 0.5, "additive": torch.randn(tokens, 90).bfloat16()}[
        mask
    ]
    wide = given.double() if mask == "additive" else given
    wanted = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), wide)
    assert_rows_close(scaled_dot_product_attention(q, k, v, given).double().numpy(), wanted.numpy())


@pytest.mark.parametrize(
    "variant", [pytest.param("causal_upper_left", marks=pytest.mark.exhaustive), "causal_lower_right"]
)
def test_sdpa_takes_torchs_causal_biases(variant):
    torch, biases = pytest.importorskip("torch"), pytest.importorskip("torch.nn.attention.bias")
    given, mask = [torch.tensor(each.astype(float)) for each in inputs(3, 8, heads=1)], getattr(biases, variant)
    wanted = torch.nn.functional.scaled_dot_product_attention(*given, mask(3, 8))
    given = [each.bfloat16() for each in given]
    assert_rows_close(scaled_dot_product_attention(*given, mask(3, 8)).double().numpy(), wanted.numpy())
    with pytest.raises(ValueError, match="is for 3 queries and 9 keys"):
        scaled_dot_product_attention(*given, mask(3, 9))


def test_a_transposed_mask_is_copied_once_for_all_heads():
    mask = np.broadcast_to(np.random.default_rng(0).random((7, 5), np.float32).T, (2, 3, 5, 7))
    copied = along_keys(mask)
    assert copied.strides == (0, 0, 28, 4) and (copied == mask).all()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["attention", "varlen_attention", "paged_attention", "sparse_attention", "mla_decode"])
def test_torch_compile_may_make_sizes_and_numbers_symbolic(name):
    torch, function = pytest.importorskip("torch"), getattr(cake.kernels, name)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *given, **named: function(*given, **named), dynamic=True, fullgraph=True, backend="aot_eager"
    )
    for count in (5, 7):
        x, offsets = torch.randn(2, count, count, 16).bfloat16(), torch.tensor([0, 2, count])
        latent, pages = torch.randn(2, count, 1, 576).bfloat16(), (torch.tensor([[1], [0]]), offsets[1:])
        given, named = {
            "attention": ((x, x, x), {"causal": True, "window": 3, "softcap": 30.0}),
            "varlen_attention": ((x[0], x[0], x[1], offsets, offsets), {"causal": True, "window": 3}),
            "paged_attention": ((x, x, x, *pages), {"window": 3, "k_scale": 0.5, "v_scale": 2.0}),
            "sparse_attention": (
                (x[:1, :2], *[x[:1, :1]] * 2, (x[:1, :1, :, :2] > 0).int()),
                {"block_size": 4, "scale": 0.3},
            ),
            "mla_decode": ((latent, latent[:, :, 0], *pages), {"scale": 0.05, "cache_scale": 0.5}),
        }[name]
        assert compiled(*given, **named).equal(function(*given, **named))


def test_a_transformers_model_runs_on_it_with_padding():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    register_attention()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config, logits = transformers.LlamaConfig(**sizes, num_key_value_heads=1, vocab_size=20, initializer_range=0.3), []
    model, mask = transformers.LlamaForCausalLM(config).half().eval(), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    for implementation in ("sdpa", "cake"):
        model.set_attn_implementation(implementation)
        options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        logits.append(
            model.generate(torch.arange(3, 15).view(2, 6), attention_mask=mask, pad_token_id=0, **options).logits
        )
    torch.testing.assert_close(*logits, atol=3e-2, rtol=0)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 4, 100), {}, "multiples of 8"),
        ((4, 4, 64, 3, 2), {}, "divide"),
        ((4, 4), {"window": 2}, "with `causal`"),
        ((4, 4), {"causal": "upper"}, "lower_right"),
        ((4, 4), {"causal": True, "window": (3, 0)}, "positive integer"),
        ((4, 4), {"causal": True, "window": True}, "positive integer"),
        ((4, 4), {"softcap": 0}, "positive"),
        ((4, 4), {"softcap": 1e9}, "at most 10000"),
    ],
)
def test_bad_arguments_are_refused(shape, options, message):
    with pytest.raises(ValueError, match=message):
        attention(*inputs(*shape), **options)


@pytest.mark.parametrize(
    "name",
    ["attention", "attention-causal", "attention-mma", "paged-attention", "varlen-attention"],
)
def test_no_spill_stack_frame_or_serialization(name):
    assert compile_program(catalog.schedule_named(name).trace()).diagnostics == []


@pytest.mark.parametrize(
    ("size", "tiling"),
    [
        (128, None),
        (128, Tiling("wgmma", staged=True)),
        (64, Tiling("decode", pack=4, few_rows=True)),
        (128, Tiling("short", 5, 16, warps=4, pack=4, rows=8, blocks=8)),
        (256, Tiling("wgmma", keys=64, staged=True)),
    ],
    ids=str,
)
def test_paged_routes_are_proved(size, tiling):
    report = check(
        programs.paged.trace({"D": size, "DV": size}, target="sm_90a", parameters={"tiling": tiling, "window": 99})
    )
    assert report.verdict == "proved", render_report(report)


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [64, 128, 256])
def test_every_dense_tiling_that_is_chosen_is_proved(size):
    lengths = [(1, 90), (1, 900), (7, 900), (90, 90), (400, 400), (4000, 4000)]
    shapes = [{"B": b, "H": 16, "G": 8, "T": t, "S": s, "D": size} for b in (1, 3, 8, 24, 60) for t, s in lengths]
    for tiling in {tiling_for(target_named("sm_90a"), shape, "lower_right") for shape in shapes}:
        options = {"parameters": {"causal": "lower_right", "tiling": tiling}, "dtypes": {"bias": None}}
        report = check(programs.dense.trace({"D": size, "DV": size}, target="sm_90a", **options))
        assert report.verdict == "proved", render_report(report)


@pytest.mark.parametrize(("tokens", "keys"), [(1024, 128), (3000, 128), (8192, 176), (16384, 176)])
def test_only_long_unmasked_sequences_take_the_widest_blocks_of_keys(tokens, keys):
    shape = {"B": 4, "H": 16, "G": 16, "T": tokens, "S": tokens, "D": 128}
    assert tiling_for(target_named("sm_90a"), shape, False).keys == keys


@pytest.mark.exhaustive
@pytest.mark.parametrize(("tokens", "tiling"), [(2, None), (70, Tiling("wgmma", staged=True))], ids=str)
def test_any_timing_gives_the_right_result_over_pages(tokens, tiling):
    shape = PAGED.small_shapes[0] | {"B": 3, "T": tokens, "G": 2, "WIDTH": 20}
    given = PAGED.draw("ragged", shape, 0)
    wanted = PAGED.expected(given, shape)["out"].astype(BF16, order="C")
    arguments = *given.values(), None, None, 0 * wanted, shape["scale"]
    schedule = programs.paged.with_parameters(tiling=tiling)
    stress(schedule, *arguments, expected={"out": wanted}, tolerance=0.05, seeds=2, races=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "heads", "size"), [(1, 32, 128), (1, 8, 64), (4, 64, 128), (1, 16, 256), (300, 32, 128)]
)
def test_long_ragged_sequences_on_a_card(tokens, heads, size):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    q, (k, v) = torch.randn(5, tokens, heads, size, device="cuda"), torch.randn(2, 3000, 16, 8, size, device="cuda")
    table, lengths = (
        torch.randperm(3000, device="cuda").view(5, -1),
        torch.tensor([9600, 0, 333, 1, 4097], device="cuda"),
    )
    q, k, v = (each.bfloat16() for each in (q, k, v))
    wanted = attend_paged(q.double(), k.double(), v.double(), table, lengths, size**-0.5)
    assert_rows_close(paged_attention(q, k, v, table, lengths).double().cpu().numpy(), wanted.cpu().numpy())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batches", "tokens", "keys", "size"),
    [(1, 1, 2999, 128), (3, 7, 900, 256), (60, 1, 131, 64), (9, 333, 333, 256), (9, 150, 401, 128)],
)
def test_short_sequences_on_a_card(batches, tokens, keys, size):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    q = torch.randn(batches, 16, tokens, size, device="cuda").bfloat16()
    k, v = torch.randn(2, batches, 8, keys, size, device="cuda").bfloat16()
    seen = torch.ones(tokens, keys, dtype=torch.bool, device="cuda").tril(keys - tokens)
    wanted = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), seen, enable_gqa=True)
    assert_rows_close(attention(q, k, v, causal="lower_right").double().cpu().numpy(), wanted.cpu().numpy())
