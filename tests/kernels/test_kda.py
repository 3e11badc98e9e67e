import math

import ml_dtypes
import numpy as np
import pytest

import cake
import cake.verify
from cake.dispatch import catalog
from cake.kernels import chunk_kda, flash_kda_fwd, fused_recurrent_kda
from cake.kernels.kda.contract import DECODE, FUSED, PREFILL
from cake.kernels.kda.prefill import prefill
from cake.kernels.kda.reference import recurrence, relative_l2
from cake.runtime.compiler import compile_program

BF16 = ml_dtypes.bfloat16
TOLERANCE = 1e-2
UNBOUNDED = {**FUSED, "lower_bound": None}
TOKENS = ("q", "k", "v", "g", "beta")
both = pytest.mark.parametrize("kda", [chunk_kda, fused_recurrent_kda], ids=["prefill", "decode"])
either_gate = pytest.mark.parametrize("options", [FUSED, UNBOUNDED], ids=["bounded", "unbounded"])


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def anywhere(request):
    """The test runs in the simulator, and again on a GPU."""


def draw(lengths, options=FUSED, *, batch=1, heads=1, value_heads=None, keys=128, values=128):
    normal = np.random.default_rng(0).standard_normal
    tokens, value_heads, packed = int(np.sum(lengths)), value_heads or heads, isinstance(lengths, list)
    sizes = {"q": (heads, keys), "k": (heads, keys), "v": (value_heads, values), "g": (value_heads, keys)}
    case = {
        name: normal((batch, tokens, *size)).astype(BF16) for name, size in {**sizes, "beta": (value_heads,)}.items()
    }
    state = (values, keys) if options.get("state_v_first") else (keys, values)
    case["initial_state"] = normal((len(lengths) if packed else batch, value_heads, *state), np.float32)
    if options.get("use_gate_in_kernel"):
        case["A_log"] = 0.3 * normal(value_heads, np.float32)
        case["dt_bias"] = normal(value_heads * keys, np.float32) - 2
    if packed:
        case["cu_seqlens"] = np.cumsum([0, *lengths])
    return {**case, **options}


def assert_close(found, expected, tolerance=TOLERANCE):
    for one, other in zip(found, expected, strict=True):
        assert one.shape == other.shape
        assert relative_l2(one, other) <= tolerance


def check(kda, case):
    found = kda(**case, output_final_state=True)
    assert_close(found, recurrence(**case))
    return found


def between(case, start, stop):
    return {**case, **{name: case[name][:, start:stop] for name in TOKENS}}


def test_reference_on_a_case_worked_by_hand():
    q, k = np.array([[1.0, 0], [1, 1]]), np.array([[1.0, 0], [1, 0]])
    v, g, beta = np.array([[4.0], [3]]), np.log([[1, 1], [0.5, 0.25]]), np.array([1, 0.5])
    initial = np.array([[[[7.0], [8]]]])
    out, final = recurrence(*(x[None, :, None] for x in (q, k, v, g, beta)), scale=1, initial_state=initial)
    np.testing.assert_allclose(out.ravel(), [4, 4.5])
    np.testing.assert_allclose(final.ravel(), [2.5, 2])


@both
@either_gate
def test_tails_single_tokens_and_empty_sequences(kda, options, anywhere):
    case = draw([63, 0, 16, 1], options)
    out, final = check(kda, case)
    assert out.dtype == BF16 and final.dtype == np.float32
    np.testing.assert_array_equal(final[1], case["initial_state"][1])
    assert_close(final, recurrence(**case)[1])


@either_gate
def test_the_ring_wraps_and_whole_heads_share_a_block(options, anywhere, monkeypatch):
    monkeypatch.setattr("cake.runtime.arrays.sm_count", lambda like: 1)
    check(chunk_kda, draw(421, options))


@both
@pytest.mark.parametrize(("keys", "values", "v_first"), [(64, 64, True), (64, 128, False), (128, 64, False)])
def test_head_sizes_grouped_values_and_layouts(kda, keys, values, v_first, anywhere):
    options = {**FUSED, "state_v_first": v_first, "scale": 0.3}
    check(kda, draw(19, options, batch=2, heads=2, value_heads=4, keys=keys, values=values))


@both
def test_twelve_heads(kda, anywhere):
    check(kda, draw(5, heads=12, keys=64, values=64))


def test_more_sequences_than_one_warp_sorts(anywhere):
    check(chunk_kda, draw([length * 7 % 19 for length in range(35)], keys=64, values=64))


@both
def test_activations_given_and_no_initial_state(kda, anywhere):
    case = draw(40, {})
    k = case["k"].astype(np.float32)
    case["k"] = (k / np.linalg.norm(k, axis=-1, keepdims=True)).astype(BF16)
    case["g"] = -np.exp(2 * case["g"].astype(np.float32) - 2)
    case["g"][0, 20] = -np.inf
    case["beta"] = np.abs(np.tanh(case["beta"].astype(np.float32)))
    check(kda, {**case, "initial_state": None})


@both
@pytest.mark.parametrize(
    "changes", [{"allow_neg_eigval": True, "A_log": None, "dt_bias": None}, {"lower_bound": -20.0}], ids=str
)
def test_other_activations(kda, changes, anywhere):
    check(kda, {**draw(35, keys=64, values=64), **changes})


@pytest.mark.parametrize(
    "options", [FUSED, pytest.param(UNBOUNDED, marks=pytest.mark.exhaustive)], ids=["bounded", "not"]
)
def test_f16_is_chunked_with_decays_and_a_state_beyond_its_range(options, anywhere, monkeypatch):
    monkeypatch.delattr("cake.kernels.kda.launch.decode")
    case = draw(35, {**options, "scale": 1e-6}, keys=64, values=64)
    case["g"][:, 16:32] = 30
    case.update({name: (case[name] * (1e4 if name in "qkv" else 1)).astype(np.float16) for name in TOKENS})
    case["initial_state"] *= 1e6
    *found, pages = chunk_kda(**case, output_final_state=True, return_intermediate_states=True)
    assert_close(found, recurrence(**case))
    assert found[0].dtype == np.float16 and pages.dtype == BF16


@both
@pytest.mark.exhaustive
@pytest.mark.parametrize(("keys", "values"), [(60, 100), (96, 192), (256, 64)])
def test_other_head_sizes(kda, keys, values, anywhere):
    check(kda, draw(19, keys=keys, values=values))


def test_float32_inputs_take_the_token_recurrence(anywhere):
    case = draw(9, keys=64, values=64)
    case.update({name: case[name].astype(np.float32) for name in TOKENS})
    assert_close(chunk_kda(**case, output_final_state=True), recurrence(**case), 1e-5)


@pytest.mark.parametrize("workload", [PREFILL, DECODE], ids=lambda workload: workload.name)
@pytest.mark.parametrize("distribution", list(PREFILL.inputs))
def test_seeds_meet_their_contracts(workload, distribution, anywhere):
    from cake.dispatch.catalog import schedule_named

    shape = {**workload.small_shapes[0], "H": 1}
    inputs = workload.draw(distribution, shape, seed=1)
    found = {name: np.zeros(workload.extents(name, shape), workload.dtype(name).storage) for name in workload.written}
    expected = workload.expected(inputs, shape)
    assert workload.error_of(inputs, expected, found) > workload.tolerance
    schedule_named(workload.seed)(*inputs.values(), *found.values())
    assert workload.error_of(inputs, expected, found) <= workload.tolerance


@either_gate
def test_one_key_repeated_from_an_empty_state(options, anywhere):
    case = draw(200, options)
    case["k"][:], case["g"][:], case["beta"][:], case["initial_state"][:] = case["k"][:, :1], -12, 8, 0
    check(chunk_kda, case)


@both
def test_unbounded_decay_for_whole_chunks(kda, anywhere):
    case = draw(50, UNBOUNDED)
    case["g"][:, :20] += BF16(12)
    case["g"][:, 20:40, :, ::2] = 3000
    check(kda, case)


def test_an_unbounded_gate_erases_a_huge_state_and_keeps_faint_writes(anywhere):
    case = draw(32, UNBOUNDED)
    case["g"][:, 0], case["g"][:, 1:], case["beta"][:] = 3000, -30, -14
    case["initial_state"] *= 1e3
    check(chunk_kda, case)


@either_gate
@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_magnitudes_at_both_ends_of_the_gate(options, size, anywhere):
    case = draw(40, options)
    case["g"][:, :16], case["g"][:, 16:] = 30, -30
    case.update({name: (case[name] * size).astype(case[name].dtype) for name in ("q", "k", "v", "initial_state")})
    check(chunk_kda, case)


@both
@pytest.mark.parametrize("poison", [math.nan, 1e30])
def test_what_lies_past_a_sequence_has_no_effect(kda, poison, anywhere):
    case = draw([21, 5])
    clean = kda(**case, output_final_state=True)
    for name in TOKENS:
        case[name][:, 21:] = poison
    out, final = kda(**case, output_final_state=True)
    np.testing.assert_array_equal(out[:, :21], clean[0][:, :21])
    np.testing.assert_array_equal(final[0], clean[1][0])


@either_gate
def test_a_prefill_split_in_two_equals_the_whole(options, anywhere):
    case = draw(90, options)
    whole = chunk_kda(**case, output_final_state=True)
    for cut, tolerance in ((48, 0), (37, TOLERANCE)):
        first, state = chunk_kda(**between(case, 0, cut), output_final_state=True)
        second, state = chunk_kda(**{**between(case, cut, 90), "initial_state": state}, output_final_state=True)
        assert_close((np.concatenate([first, second], axis=1), state), whole, tolerance)


@both
@pytest.mark.parametrize(("tokens", "dtype"), [(1, np.float32), (6, BF16)])
def test_only_the_chosen_slot_of_a_pool_changes(kda, tokens, dtype, anywhere):
    case = draw(tokens, batch=2)
    pool = np.random.default_rng(1).standard_normal((5, 1, 128, 128)).astype(dtype)
    before, given = pool.copy(), np.ones_like(case["v"])
    out, final = kda(**{**case, "initial_state": pool}, ssm_state_indices=np.array([-1, 3], np.int32), out=given)
    assert out is given and final is pool
    np.testing.assert_array_equal(np.delete(pool, 3, 0), np.delete(before, 3, 0))
    expected = recurrence(**{**case, "initial_state": before[[0, 3]]})
    assert_close((out[1], pool[3]), (expected[0][1], expected[1][1]))
    assert not out[0].any()


def test_states_at_page_boundaries(anywhere):
    case = draw([3, 130])
    *_, pages = chunk_kda(**case, return_intermediate_states=True)
    own = np.zeros((1, 4, 1, 128, 128), np.float32)
    chunk_kda(**case, intermediate_states=own)
    assert pages.shape == own.shape and pages.dtype == BF16
    np.testing.assert_array_equal(own[0, :2], case["initial_state"])
    second = {**case, "cu_seqlens": None, "initial_state": case["initial_state"][1:]}
    for page in (1, 2):
        expected = recurrence(**between(second, 3, 3 + 64 * page))[1]
        assert_close((pages[:, 1 + page], own[:, 1 + page]), (expected, expected))


@both
def test_views_and_no_tokens(kda, anywhere):
    case = draw(18, heads=2)
    expected = kda(**case)[0]
    fused = np.concatenate([case["q"], case["k"]], axis=2)
    views = {"q": fused[:, :, :2], "k": fused[:, :, 2:], **{name: np.asfortranarray(case[name]) for name in TOKENS[2:]}}
    out, final = kda(**{**case, **views})
    np.testing.assert_array_equal(out, expected)
    assert final is None
    out, final = kda(**between(case, 0, 0), output_final_state=True)
    assert out.shape == (1, 0, 2, 128)
    np.testing.assert_array_equal(final, case["initial_state"])


def test_flash_kda_adapter(anywhere):
    case = draw([20, 7])
    case["initial_state"] = case["initial_state"].astype(BF16)
    out, final = np.zeros_like(case["v"]), np.zeros_like(case["initial_state"])
    parameters = (case["A_log"], case["dt_bias"].reshape(1, 128), -5.0)
    flash_kda_fwd(*map(case.get, TOKENS), 128**-0.5, out, *parameters, case["initial_state"], final, case["cu_seqlens"])
    assert_close((out, final), recurrence(**case))


@both
@pytest.mark.parametrize(
    ("changes", "problem", "text"),
    [
        ({"g": np.zeros((1, 4, 1), BF16)}, ValueError, r"`g` must have shape \[B, T, HV, K\]"),
        ({"k": np.zeros((1, 4, 1, 128), np.float32)}, TypeError, "`k`"),
        (dict.fromkeys("qkg", np.zeros((1, 4, 1, 320), BF16)), ValueError, "from 1 to 256"),
        ({"cu_seqlens": np.array([0, 5])}, ValueError, "between 0 and T"),
        ({"cu_seqlens": np.array([0, 1, 4])}, ValueError, "`initial_state` must have shape"),
        ({"ssm_state_indices": np.array([1])}, ValueError, "distinct slots"),
        ({"use_gate_in_kernel": False}, ValueError, "`A_log` is only used"),
        ({"lower_bound": 1.0}, ValueError, "not positive"),
        ({"allow_neg_eigval": True, "use_beta_sigmoid_in_kernel": False}, ValueError, "allow_neg_eigval"),
        ({"out": np.zeros((1, 4, 1, 256), BF16)[..., ::2]}, ValueError, "written in place"),
        ({"head_first": True}, TypeError, "head_first"),
    ],
)
def test_bad_arguments_are_refused(kda, changes, problem, text):
    with pytest.raises(problem, match=text):
        kda(**{**draw(4), **changes})


@pytest.mark.parametrize(
    "changes",
    [{"cp_context": object()}, {"chunk_size": 24}, {"max_num_seqs": 2}],
    ids=lambda changes: next(iter(changes)),
)
def test_unsupported_prefill_arguments_are_refused(changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        chunk_kda(**draw(4), **changes)


@pytest.mark.parametrize("target", ["sm_80", "sm_120a"])
def test_other_targets_take_the_token_recurrence(target, monkeypatch):
    monkeypatch.setenv("CAKE_DEVICE", "sim")
    monkeypatch.setenv("CAKE_TARGET", target)
    case = draw([18, 3], keys=64, values=64)
    out, final, pages = chunk_kda(**case, output_final_state=True, return_intermediate_states=True, chunk_size=16)
    assert_close((out, final), recurrence(**case))
    first = {**between(case, 0, 16), "cu_seqlens": None, "initial_state": case["initial_state"][:1]}
    assert_close(pages[0], (case["initial_state"][0], recurrence(**first)[1][0], case["initial_state"][1]))


@pytest.mark.parametrize(
    ("parameters", "dtypes"),
    [({"teams": 1, "gate": "softplus"}, {"offsets": None}), ({"gate": "given"}, {"g": cake.f32})],
    ids=["split-unbounded", "given"],
)
def test_every_route_is_proved(parameters, dtypes):
    assert cake.verify.check(prefill.trace(dtypes=dtypes, parameters=parameters)).verdict == "proved"


@pytest.mark.parametrize("offsets", [cake.i32, None], ids=["packed", "batched"])
def test_prefill_neither_spills_nor_serializes(offsets):
    assert not compile_program(prefill.trace(dtypes={"pages": None, "slots": None, "offsets": offsets})).diagnostics


def test_each_tokens_state_goes_to_its_own_slot():
    rng = np.random.default_rng(0)
    q, k, v, g = rng.standard_normal((4, 1, 3, 1, 64), np.float32) / 8
    case = {"q": q, "k": k, "v": v, "g": g, "beta": rng.random((1, 3, 1), np.float32)}
    pool = rng.standard_normal((5, 1, 64, 64), np.float32)
    before = pool.copy()
    fused_recurrent_kda(**case, initial_state=pool, ssm_state_indices=np.array([[1, 4, 2]]), use_gate_in_kernel=True)
    for count, slot in enumerate((1, 4, 2), 1):
        first = {name: each[:, :count] for name, each in case.items()}
        wanted = recurrence(**first, initial_state=before[1:2], use_gate_in_kernel=True)[1]
        np.testing.assert_allclose(pool[slot], wanted[0], atol=1e-5)
    np.testing.assert_array_equal(pool[[0, 3]], before[[0, 3]])


def test_the_contract_fails_a_few_zeroed_rows():
    wanted = {"out": np.ones((1, 8192, 64, 2))}
    found = {"out": wanted["out"].copy()}
    found["out"][0, :40, 0] = 0
    assert PREFILL.error({}, wanted, found) > PREFILL.tolerance


@pytest.mark.parametrize("name", ["kda-prefill", "kda-decode"])
def test_a_misspelt_gate_is_refused(name):
    with pytest.raises(cake.ScheduleError, match="not 'sigmod'"):
        catalog.schedule_named(name).trace(parameters={"gate": "sigmod"})
