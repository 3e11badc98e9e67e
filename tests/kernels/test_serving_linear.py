import ml_dtypes
import numpy as np
import pytest

from cake.dispatch import catalog
from cake.kernels import fp8_linear, grouped_linear
from cake.kernels.fp8_linear.programs import scales_by_column
from cake.kernels.fp8_linear.reference import scaled_product
from cake.kernels.grouped_linear.programs import grouped_transposed
from cake.kernels.grouped_linear.reference import grouped_product
from cake.kernels.grouped_linear.weight_gradient import tiling, weight_gradient
from cake.measure.compare import relative_error
from cake.runtime import arrays
from cake.runtime.compiler import compile_program
from cake.verify import check

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
OPS = [catalog.op_named(name) for name in ("fp8-linear", "grouped-linear", "grouped-linear-fp8")]
ROUTES = [pytest.param(op, route, id=str(route)) for op in OPS for route in op.on("sm_90a").routes]
TARGETS = ["sm_90a", "sm_89"]


def operands(rows, weights, k, dtype=E4M3):
    rng, k_blocks = np.random.default_rng(0), -(-k // 128)
    given = {
        name: rng.standard_normal((*shape, k), np.float32).astype(dtype)
        for name, shape in [("x", rows), ("weight", weights)]
    }
    if dtype is E4M3:
        for name, shape in [("x_scale", rows), ("weight_scale", (*weights[:-1], -(-weights[-1] // 128)))]:
            given[name] = rng.uniform(0.5, 2, (*shape, k_blocks)).astype(np.float32)
    return given


def assert_matches(function, reference, given, **exact):
    wanted, found = (
        reference(**{name: each.astype(float) for name, each in given.items()}, **exact),
        function(**given, **exact),
    )
    assert found.shape == wanted.shape
    assert relative_error({}, {"": wanted}, {"": found.astype(float)}) < 2**-7


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 16), (130, 131, 261), (0, 8, 16), (3, 0, 16), (3, 8, 0)])
def test_fp8_linear_of_any_size(m, n, k, target, monkeypatch):
    monkeypatch.setenv("CAKE_TARGET", target)
    assert_matches(fp8_linear, scaled_product, operands((m,), (n,), k))


def test_leading_axes_and_scales_stored_by_column():
    given = operands((6,), (16,), 256)
    x, x_scale = given["x"].reshape(2, 3, -1), np.asfortranarray(given["x_scale"].reshape(2, 3, -1))
    found = fp8_linear(**{**given, "x": x, "x_scale": x_scale})
    assert np.array_equal(found, fp8_linear(**given).reshape(2, 3, 16))
    assert np.array_equal(found[0], fp8_linear(**{**given, "x_scale": np.asfortranarray(given["x_scale"])})[:3])


@pytest.mark.parametrize(
    ("target", "dtype"), [("sm_90a", BF16), ("sm_90a", E4M3), ("sm_86", np.float16), ("sm_89", E4M3)]
)
@pytest.mark.parametrize("rows", [(140,), (3, 70)], ids=["contiguous", "masked"])
@pytest.mark.parametrize("sizes", [[67, 0, 3], [0, 0, 0], [-5, 1 << 40, 1 << 31]], ids=str)
def test_groups_of_any_size(sizes, rows, dtype, target, monkeypatch):
    monkeypatch.setenv("CAKE_TARGET", target)
    given = operands(rows, (3, 24), 144, dtype)
    if sizes[1] == 0:
        given["x"][(slice(None), slice(67, None)) if len(rows) == 2 else slice(70, None)] = np.nan
    assert_matches(grouped_linear, grouped_product, given, sizes=np.array(sizes))


@pytest.mark.parametrize(
    ("target", "rows", "n", "k", "by_column"),
    [
        ("sm_90a", (140,), 24, 16, False),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("sm_90a", (3, 70), 24, 16, True),
                ("sm_90a", (140,), 131, 269, False),
                ("sm_90a", (0,), 8, 8, False),
                ("sm_86", (140,), 131, 24, True),
                ("sm_86", (3, 70), 24, 13, False),
            ]
        ),
    ],
    ids=str,
)
def test_gradients_pass_over_empty_groups_and_unused_rows(target, rows, n, k, by_column, monkeypatch):
    monkeypatch.setenv("CAKE_TARGET", target)
    assert_gradients(rows, n, k, [67, 0, 3], by_column)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("target", "rows", "k", "sizes"),
    [
        ("sm_90a", (9300,), 16, [9001, 0, 70]),
        ("sm_90a", (2, 2100), 13, [1, 2049]),
        ("sm_86", (2100,), 16, [2090]),
    ],
    ids=str,
)
def test_long_groups_with_small_weights_are_split(target, rows, k, sizes, monkeypatch):
    monkeypatch.setenv("CAKE_TARGET", target)
    assert tiling(np.prod(rows), len(sizes), 8, k, 132)["parts"] > 1
    assert_gradients(rows, 8, k, sizes)


def test_only_groups_that_leave_the_card_idle_are_split():
    assert tiling(65536, 2, 512, 512, 132) == {"cols": 128, "parts": 4}
    assert tiling(1024, 2, 512, 512, 132) == {"cols": 128, "parts": 1}
    assert tiling(65536, 8, 4096, 7168, 132) == {"cols": 256, "parts": 1}


def assert_gradients(rows, n, k, sizes, by_column=False, device="cpu", function=grouped_linear):
    """Operands are small whole numbers, so there is one right answer."""
    torch = pytest.importorskip("torch")
    shapes, sizes = [(*rows, k), (len(sizes), n, k), (*rows, n)], torch.tensor(sizes, device=device)
    x, weight, upstream = (torch.randint(-2, 3, shape, device=device).bfloat16() for shape in shapes)
    weight = weight.mT.contiguous().mT if by_column else weight
    exact = [each.double().requires_grad_() for each in (x, weight)]
    wanted = torch.autograd.grad(grouped_product(*exact, sizes), exact, upstream.double())
    unused = torch.arange(rows[-1], device=device) >= (sizes[:, None] if len(rows) == 2 else sizes.sum())
    x[unused] = upstream[unused] = float("nan")
    found = torch.autograd.grad(function(x.requires_grad_(), weight.requires_grad_(), sizes), (x, weight), upstream)
    torch.testing.assert_close(found, tuple(each.bfloat16() for each in wanted), rtol=0, atol=0)
    assert found[1].stride() == weight.stride()


@pytest.mark.exhaustive
def test_gradients_under_torch_compile_and_checkpointing():
    torch = pytest.importorskip("torch")
    from torch.utils.checkpoint import checkpoint

    def step(x, weight, sizes):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(grouped_linear, x.float(), weight.float(), sizes, use_reentrant=False)

    assert_gradients((20,), 8, 16, [7, 0, 3], function=torch.compile(step, fullgraph=True, backend="aot_eager"))


def test_fp8_has_no_gradients():
    torch = pytest.importorskip("torch")
    for function, weights, extra in [(fp8_linear, (8,), {}), (grouped_linear, (1, 8), {"sizes": torch.tensor([4])})]:
        given = {name: arrays.convert(each, torch.empty(0)) for name, each in operands((4,), weights, 16).items()}
        given["weight_scale"].requires_grad_()
        with pytest.raises(ValueError, match="no backward pass"):
            function(**given, **extra)


@pytest.mark.gpu
def test_gradients_at_real_sizes():
    assert_gradients((5000,), 4096, 1536, [2049, 0, 1, 1500, 64, 300], device="cuda")
    assert_gradients((4, 700), 1536, 2048, [700, 0, 129, 5], by_column=True, device="cuda")
    assert_gradients((30000,), 256, 520, [20001, 0, 9000], device="cuda")


@pytest.mark.exhaustive
def test_a_group_with_more_tiles_than_lanes():
    op, given = OPS[1], operands((330,), (2, 520), 8, BF16)
    sizes, out = np.array([325, 2], np.int32), np.empty((330, 520), BF16)
    op.schedules[0](*given.values(), sizes, out, rows=64, cols=64)
    wanted = grouped_product(*(each.astype(float) for each in given.values()), sizes)
    assert relative_error({}, {"": wanted}, {"": out.astype(float)}) < 2**-7


def test_blocks_in_pairs_take_an_odd_number_of_multiprocessors():
    given, sizes = operands((300,), (2, 264), 8, BF16), np.array([130, 170], np.int32)
    arguments = *given.values(), sizes, (out := np.empty((300, 264), BF16))
    OPS[1].schedules[0].executable(*arguments, rows=128, cols=256).simulate(*arguments, sm_count=3)
    wanted = grouped_product(*(each.astype(float) for each in given.values()), sizes)
    assert relative_error({}, {"": wanted}, {"": out.astype(float)}) < 2**-7


def test_more_groups_than_lanes_and_an_odd_width():
    assert_matches(grouped_linear, grouped_product, operands((45,), (35, 5), 8, BF16), sizes=np.arange(35) % 3)


@pytest.mark.parametrize(("op", "route"), ROUTES)
def test_every_route_is_right(op, route):
    shape = {**op.contract.shape, "M": 300, "N": 264, "K": 272, "E": 2}
    inputs, out = op.contract.draw(next(iter(op.contract.inputs)), shape, 0), np.full((300, 264), np.nan, BF16)
    op.on("sm_90a").schedule(route)(*inputs.values(), out)
    assert op.contract.error_of(inputs, op.contract.expected(inputs, shape), {"out": out}) < op.contract.tolerance


@pytest.mark.exhaustive
@pytest.mark.parametrize(("op", "route"), ROUTES)
def test_every_route_is_proved_and_compiles_cleanly(op, route):
    schedule = op.on("sm_90a").schedule(route)
    for changes in [{}, {"staged": False}, *[{"masked": True}] * ("masked" in schedule.parameters)]:
        program = schedule.trace(target="sm_90a", parameters=changes)
        assert check(program).verdict == "proved"
        assert compile_program(program).diagnostics == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("schedule", "changes"),
    [
        (scales_by_column, {"rows": 64, "cols": 32, "loaded_rows": 16}),
        (grouped_transposed, {}),
        (weight_gradient, {}),
        (weight_gradient, {"cols": 128, "parts": 3}),
        (weight_gradient, {"cols": 128, "masked": True, "staged": False}),
    ],
)
def test_the_other_programs_are_proved_and_compile_cleanly(schedule, changes, target):
    program = schedule.trace(target=target, parameters=changes)
    assert check(program).verdict == "proved"
    assert compile_program(program).diagnostics == []


def test_bad_arguments_are_named(monkeypatch):
    dense, groups, sizes = operands((4,), (8,), 256), operands((4,), (2, 8), 16), np.array([1, 3])
    with pytest.raises(ValueError, match=r"`x_scale` must have shape \(4, 2\), not \(2, 4\)"):
        fp8_linear(**{**dense, "x_scale": dense["x_scale"].T})
    with pytest.raises(TypeError, match="`x` must be e4m3, not bf16"):
        fp8_linear(**{**dense, "x": dense["x"].astype(BF16)})
    with pytest.raises(ValueError, match="need both"):
        grouped_linear(groups["x"], groups["weight"], sizes)
    with pytest.raises(ValueError, match=r"`sizes` must have shape \(2,\)"):
        grouped_linear(**groups, sizes=sizes[:1])
    monkeypatch.setenv("CAKE_DEVICE", "sim")
    monkeypatch.setenv("CAKE_TARGET", "sm_80")
    with pytest.raises(ValueError, match="needs fp8, which sm_80 lacks"):
        fp8_linear(**dense)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(4096, 7168, 4096), (64, 2048, 7168), (1001, 2113, 7168)])
def test_real_sizes(m, n, k):
    assert_matches(fp8_linear, scaled_product, operands((m,), (n,), k))
    for rows, dtype in [((m,), BF16), ((m,), E4M3), ((3, m // 2), E4M3)]:
        given = operands(rows, (3, n), k, dtype)
        assert_matches(grouped_linear, grouped_product, given, sizes=np.array([m // 3, 0, m // 2]))
