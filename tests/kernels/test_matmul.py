import csv
import functools
import lzma
import math
import re
from collections import defaultdict
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from cake import Pipeline
from cake.kernels import matmul
from cake.kernels.gemm import routes
from cake.kernels.gemm.choice import Sizes, Tiles, best_tiles
from cake.kernels.gemm.op import MATMUL
from cake.kernels.gemm.tiles import tiled
from cake.runtime import arrays
from cake.runtime.compiler import compile_program
from cake.verify import check

BF16 = ml_dtypes.bfloat16


def operands(m, n, k, dtype=BF16):
    rng = np.random.default_rng(0)
    return rng.standard_normal((m, k)).astype(dtype), rng.standard_normal((k, n)).astype(dtype)


def assert_rounded_product(out, a, b):
    wanted = a.astype(np.float64) @ b.astype(np.float64)
    assert (out.shape, out.dtype) == (wanted.shape, a.dtype)
    np.testing.assert_allclose(out.astype(np.float64), wanted, rtol=float(ml_dtypes.finfo(a.dtype).eps), atol=1e-4)


@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize("shape", [(1, 1, 1), (300, 520, 200), (129, 257, 65), (7, 9, 511), (2400, 8, 8)])
def test_any_size_matches_float64(shape, dtype):
    a, b = operands(*shape, dtype)
    assert_rounded_product(matmul(a, b), a, b)


def test_views_equal_their_copies():
    a, b = operands(96, 80, 144)
    for left, right in [(a, np.asfortranarray(b)), (np.asfortranarray(a), b), (a[::2, 3:], b[3:, ::3]), (a[::-1], b)]:
        assert_rounded_product(matmul(left, right), left, right)


def test_leading_axes_of_a_are_kept():
    a, b = operands(24, 16, 32)
    assert_rounded_product(matmul(a.reshape(2, 3, 4, 32), b), a.reshape(2, 3, 4, 32), b)


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (3, 5, 0)])
def test_empty_products(shape):
    a, b = operands(*shape)
    assert_rounded_product(matmul(a, b), a, b)


def test_torch_in_torch_out():
    import torch

    a, b = torch.randn(33, 40).bfloat16(), torch.randn(40, 17).bfloat16()
    torch.testing.assert_close(matmul(a, b), (a.double() @ b.double()).bfloat16())


def test_bad_operands_are_refused():
    a, b = operands(8, 8, 16)
    with pytest.raises(ValueError, match=r"\(8, 16\) and \(8, 16\)"):
        matmul(a, a)
    with pytest.raises(TypeError, match="bf16, f16 or f32"):
        matmul(a.astype(np.float64), b.astype(np.float64))
    with pytest.raises(TypeError, match="one type"):
        matmul(a, b.astype(np.float16))


@pytest.mark.parametrize("schedule", MATMUL.schedules, ids=lambda schedule: schedule.name)
def test_no_spill_stack_frame_or_serialization(schedule):
    assert compile_program(schedule.trace()).diagnostics == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [(4096, 4096, 4096), (3000, 1001, 777), (1, 8, 20000), (700, 4096, 4096), (1183, 4096, 4096), (100, 4096, 4096)],
)
def test_large_products_on_the_gpu(shape):
    import torch

    m, n, k = shape
    a, b = torch.randn(m, k, device="cuda").bfloat16(), torch.randn(k, n, device="cuda").bfloat16()
    for right in (b, b.T.contiguous().T):
        torch.testing.assert_close(matmul(a, right).double(), a.double() @ b.double(), rtol=2**-7, atol=1e-2)


@pytest.mark.parametrize("shapes", [((3, 70, 40), (3, 40, 24)), ((20, 40), (2, 40, 9)), ((2, 1, 5, 16), (3, 16, 72))])
def test_leading_axes_broadcast(shapes):
    a, b = (np.random.default_rng(0).standard_normal(shape).astype(BF16) for shape in shapes)
    assert_rounded_product(matmul(a, b), a, b)
    flipped = [np.ascontiguousarray(x.swapaxes(-1, -2)).swapaxes(-1, -2) for x in (a, b)]
    assert_rounded_product(matmul(*flipped), a, b)


def test_leading_axes_that_differ_are_refused():
    with pytest.raises(ValueError, match="do not broadcast"):
        matmul(np.ones((2, 8, 8), BF16), np.ones((3, 8, 8), BF16))


@pytest.mark.parametrize(
    ("shape", "wanted"),
    [
        ((4096, 4096, 4096), Tiles(128, 256, deferred=True)),
        ((8192, 8192, 8192), Tiles(128, 256, deferred=True, multicast=2)),
        ((856, 7168, 5120), Tiles(256, 96, transposed=True, deferred=True)),
        ((1530, 1024, 4096), Tiles(128, 96, transposed=True, deferred=True, narrow_bands=True)),
        ((7930, 5120, 5120), Tiles(128, 256, deferred=True, multicast=2)),
        ((700, 4096, 14336), Tiles(128, 176, transposed=True, deferred=True)),
        ((768, 768, 65536), Tiles(128, 256, k_parts=7)),
        ((1, 14336, 4096), Tiles(64, 8, transposed=True, depth=128)),
    ],
)
def test_tiles_fill_the_card(shape, wanted):
    assert best_tiles(Sizes(1, *shape), 132)[1] == wanted


def test_the_choice_is_near_the_best_of_the_recorded_tilings():
    recorded = defaultdict(dict)
    with lzma.open(Path(__file__).parents[2] / "benchmarks/tilings.csv.xz", "rt") as file:
        for _, form, m, n, k, time, _, *tiles in (row for row in csv.reader(file) if row[0] == "H100"):
            recorded[form, int(m), int(n), int(k)][Tiles(*map(int, tiles))] = float(time)
    losses = []
    for (form, m, n, k), times in recorded.items():
        m_last, n_last = form == "a.T @ b", form != "linear"
        straddles = bool((m if m_last else k) % 64 or (n if n_last else k) % 64)
        chosen = best_tiles(Sizes(1, m, n, k, m_last, n_last, straddles), 132)[1]._replace(narrow_bands=False)
        losses += [times[chosen] / min(times.values())] if chosen in times else []
    assert len(losses) > 0.85 * len(recorded) and np.mean(losses) < 1.015 and np.percentile(losses, 99) < 1.15


def test_the_choice_is_told_whether_rows_straddle_lines(monkeypatch):
    seen = []
    monkeypatch.setattr(routes, "best_tiles", lambda sizes, _: seen.append(sizes.straddles) or (0, None))
    monkeypatch.setattr(routes, "tiled", lambda *_: lambda *_: None)
    a, b = operands(72, 128, 128)
    for left, right in [(a, b), (a[:, :72], b[:72]), (a, b[:, :72].copy()), (np.asfortranarray(a), b)]:
        matmul(left, right)
    assert seen == [False, False, True, True]


@pytest.mark.exhaustive
@pytest.mark.parametrize("tiles", [Tiles(64, 8, transposed=True, depth=128), Tiles(128, 256, stream_k=True)], ids=str)
def test_the_loader_does_not_divide_between_loads_and_then_lets_the_next_launch_start(tiles):
    compiled = compile_program(tiled("mk", "nk", "mn", tiles).trace())
    loops = [found[2] for found in re.finditer(r"(?=(\.L_x_\d+):(.*?)BRA `\(\1\))", compiled.sass, re.DOTALL)]
    step = min((loop for loop in loops if "UTMALDG" in loop and "TRYWAIT" in loop), key=len)
    assert "MUFU.RCP" not in step
    assert compiled.lowered.source.rindex("launch_dependents") > compiled.lowered.source.rindex("tma_load")


def test_a_multicast_has_no_fence_for_the_whole_card():
    sass = compile_program(tiled("mk", "nk", "mn", Tiles(64, 64, multicast=2)).trace()).sass
    assert "MULTICAST" in sass and "MEMBAR.ALL.GPU" not in sass


def test_a_multicast_that_neither_drains_nor_syncs_at_the_end_is_an_error(monkeypatch):
    monkeypatch.setattr(Pipeline, "drain", lambda ring: setattr(ring, "_is_drained", True))
    assert check(tiled.__wrapped__("mk", "nk", "mn", Tiles(64, 64, multicast=2)).trace()).verdict == "error"


@functools.cache
def verdict_of(program):
    return check(program.trace()).verdict


def assert_tiles_work(tiles, m, n, k, axes=("mk", "nk"), sm_count=4):
    rng = np.random.default_rng(0)
    a, b, bias = (rng.integers(-2, 3, shape).astype(BF16) for shape in ((m, k), (k, n), n))
    given = [
        arrays.aligned(each if letters in ("mk", "kn") else each.T) for each, letters in zip((a, b), axes, strict=True)
    ]
    program, out = tiled(*axes, "mn", tiles, n % 8 == 0), np.empty((m, n), BF16)
    program.executable(*given, bias, out).simulate(*given, bias, out, sm_count=sm_count)
    np.testing.assert_array_equal(out, (a.astype("f4") @ b.astype("f4") + bias.astype("f4")).astype(BF16))
    assert verdict_of(program) == "proved"
    return program


@pytest.mark.parametrize(
    ("tiles", "n"),
    [
        (Tiles(128, 40, transposed=True, deferred=True), 264),
        (Tiles(64, 8, transposed=True, narrow_bands=True), 136),
        (Tiles(64, 64, multicast=2), 73),
        (Tiles(64, 8, transposed=True, k_parts=2, depth=128), 75),
        (Tiles(64, 128, portable=True), 72),
    ],
    ids=str,
)
def test_each_kind_of_tiling_adds_the_bias_and_is_proved(tiles, n):
    assert_tiles_work(tiles, 100, n, 200)


@pytest.mark.exhaustive
@pytest.mark.parametrize("sm_count", [3, 4, 5, 7, 20])
def test_stream_k_shares_out_any_last_wave(sm_count):
    assert_tiles_work(Tiles(128, 128, stream_k=True), 200, 200, 1400, sm_count=sm_count)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "tiles", [Tiles(192, 184, True, True), Tiles(192, 192, True, True), Tiles(256, 144, True, True)], ids=str
)
def test_rows_of_odd_length_leave_the_fullest_tiles_without_spills(tiles):
    assert compile_program(assert_tiles_work(tiles, 250, 257, 70, sm_count=2).trace()).diagnostics == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("tile", [(256, 144), (192, 192)], ids=str)
def test_a_batch_of_the_largest_tiles_does_not_spill(tile, aligned):
    tiles = Tiles(*tile, transposed=True, deferred=True, narrow_bands=True)
    assert compile_program(tiled("bmk", "nk", "bmn", tiles, aligned).trace()).diagnostics == []


def kinds_of_tiles():
    """One choice for each structure, height, and remainder of the width; and narrow bands of each height."""
    rng, found = np.random.default_rng(0), {}
    for m, n, k in np.exp2(rng.uniform(0, 15, (6000, 3))).astype(int).tolist():
        for axes in [("km", "kn"), ("mk", "kn"), ("mk", "nk")]:
            tiles = best_tiles(Sizes(1, m, n, k, axes[0] == "km", axes[1] == "kn"), 132)[1]
            kind = tiles._replace(cols=math.gcd(tiles.cols, 64), k_parts=tiles.k_parts > 1)
            found.setdefault((tiles.rows, tiles.transposed) if tiles.narrow_bands else kind, (tiles, axes))
    return found.values()


@pytest.mark.exhaustive
def test_every_kind_of_choice_is_right_proved_and_compiles_cleanly():
    for number, (tiles, axes) in enumerate(kinds_of_tiles()):
        program = assert_tiles_work(tiles, 270, 280 - (number % 3 == 0), 330, axes, sm_count=2)
        assert compile_program(program.trace()).diagnostics == [], (tiles, axes)


@pytest.mark.gpu
def test_every_kind_of_choice_on_the_gpu():
    import torch

    m, n, k = 3000, 4104, 2104
    a, b, bias = (torch.randint(-2, 3, shape, device="cuda").bfloat16() for shape in ((m, k), (k, n), (n,)))
    wanted = (a.double() @ b.double() + bias).bfloat16()
    for tiles, axes in kinds_of_tiles():
        given = [
            each if letters in ("mk", "kn") else each.T.contiguous() for each, letters in zip((a, b), axes, strict=True)
        ]
        tiled(*axes, "mn", tiles)(*given, bias, out := torch.zeros_like(wanted))
        assert torch.equal(out, wanted), (tiles, axes)


def test_out_is_written_in_place_or_through_a_copy():
    (a, b), wide = operands(24, 16, 32), np.zeros((24, 32), BF16)
    for out in (np.empty((24, 16), BF16), wide[:, 16:]):
        assert matmul(a, b, out=out) is out
        assert_rounded_product(out, a, b)
    assert not wide[:, :16].any()
    with pytest.raises(ValueError, match=r"`out` must have shape \(24, 16\)"):
        matmul(a, b, out=wide)
    with pytest.raises(ValueError, match="shares memory"):
        matmul(b[:16], b[16:], out=b[:16])


def test_tf32_operands_are_rounded_as_an_h100_loads_them():
    given = [0x3F800FFF, 0x3F801000, 0x3F801001, 0x3F803000, 0x3F802FFF, 0x7F7FFFFF, 0x7F800001, 0x3000]
    wanted = [0x3F800000, 0x3F800000, 0x3F802000, 0x3F804000, 0x3F802000, 0x7F800000, 0x7FFFFFFF, 0x4000]
    a, out = np.zeros((8, 8), np.float32), np.empty((8, 8), np.float32)
    a.view(np.uint32)[:, 0] = given
    tiled("mk", "nk", "mn", Tiles(64, 64, depth=32), operands="tf32")(a, np.eye(8, dtype=np.float32), None, out)
    np.testing.assert_array_equal(out[:, 0], np.array(wanted, np.uint32).view(np.float32))


def float32_error(found, a, b):
    wanted = np.asarray(a, float) @ np.asarray(b, float)
    return np.linalg.norm(np.asarray(found) - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("target", "shape"),
    [
        ("sm_90a", (70, 33, 130)),
        ("sm_90a", (3, 40, 132)),
        pytest.param("sm_90a", (20, 24, 4100), marks=pytest.mark.exhaustive),
        pytest.param("sm_86", (70, 33, 130), marks=pytest.mark.exhaustive),
    ],
)
def test_float32_keeps_its_accuracy_and_its_extremes(target, shape, monkeypatch):
    monkeypatch.setenv("CAKE_TARGET", target)
    a, b = operands(*shape, np.float32)
    b = np.asfortranarray(b)
    assert float32_error(matmul(a, b), a, b) < 5e-7
    a[0, 0], a[1], b[0, :3] = np.inf, 0, (1, -3, 0)
    a[1, 1], b[1] = np.finfo(np.float32).max, 0.5
    found = matmul(a, b)
    np.testing.assert_array_equal(found[0, :3], [np.inf, -np.inf, np.nan])
    np.testing.assert_allclose(found[1], a[1, 1] / 2, rtol=1e-6)


@pytest.mark.parametrize("batch", [(), pytest.param((2, 3), marks=pytest.mark.exhaustive)])
def test_float32_follows_torchs_precision(batch, request):
    torch = pytest.importorskip("torch")
    a, b = torch.randn(*batch, 30, 70), torch.randn(*batch, 70, 9)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert 1e-5 < float32_error(matmul(a, b), a, b) < 6e-4
    torch.set_float32_matmul_precision("highest")
    assert float32_error(matmul(a, b), a, b) < 5e-7


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "tiles", [Tiles(128, 256, deferred=True), Tiles(128, 224), Tiles(128, 216, True, True)], ids=str
)
def test_wide_tiles_of_rows_of_odd_length_are_proved(tiles):
    assert_tiles_work(tiles, 270, 279, 130)
