import linecache

import ml_dtypes
import numpy as np
import pytest

import cake
from cake import Out, Tensor, bf16, debug, f32, i32, i64
from cake.codegen.lower import lower
from cake.debug.build import debug_build
from cake.kernels.gemm.hopper import matmul
from cake.runtime.compiler import compile_program

on_both = pytest.mark.parametrize("device", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
X = np.arange(128 * 16, dtype=np.float32).reshape(128, 16)


def source(where):
    return linecache.getline(where.file, where.line)


@cake.schedule(target="sm_90a")
def doubling(x: Tensor[f32, 128, 16], out: Out[f32, 128, 16], *, limit=1e9, talks=True):
    team = cake.role("team", warps=4)
    block = cake.grid(2)
    with team:
        tile = x.load((64, 16), at=(64 * block, 0))
        if talks:
            cake.show("tile", tile)
            cake.show("sums", tile.sum(axis=1).to(bf16))
            for trip in cake.range(2):
                with cake.leader("warp"):
                    cake.show("id", (cake.thread() + trip).to(i64) - (1 << 40))
            cake.show("block", block)
            cake.ensure(tile < limit, "the input is small")
        out.store(2 * tile, at=(64 * block, 0))


def test_the_simulator_prints_tiles_and_scalars(capsys):
    doubling(X, np.zeros_like(X))
    printed = capsys.readouterr().out
    assert f"block (1, 0, 0) team[0]: tile =\n{X[64:]}" in printed
    assert "block (1, 0, 0) team[0]: block = 1\n" in printed


def test_the_simulator_stops_at_a_false_element():
    with pytest.raises(cake.ScheduleError, match=r"R011.*small: false at \[3, 5\], in team of block \(1") as caught:
        doubling(np.where(X == 67 * 16 + 5, 5e3, X), np.zeros_like(X), limit=4e3)
    assert "cake.ensure" in source(caught.value.diagnostics[0].where)


def test_an_ordinary_build_has_no_trace_of_them():
    assert "cake_debug" not in lower(doubling.trace()).source
    talking, silent = (compile_program(doubling.trace(parameters={"talks": talks})).ptx for talks in (True, False))
    assert talking.count("st.global") == silent.count("st.global") > 0


@on_both
def test_a_debug_build_dumps_through_a_buffer(device):
    out = np.zeros_like(X)
    shown = debug.run(doubling, X, out)
    np.testing.assert_array_equal(out, 2 * X)
    by_label = {label: [each for each in shown if each.label == label] for label in ("tile", "sums", "id")}
    assert [each.block for each in by_label["tile"]] == [(0, 0, 0), (1, 0, 0)]
    assert 'show("tile"' in source(by_label["tile"][0].where)
    np.testing.assert_array_equal(np.concatenate([each.value.filled(-1) for each in by_label["tile"]]), X)
    np.testing.assert_array_equal(by_label["sums"][1].value.filled(-1)[:, 0], bf16.convert(X[64:].sum(axis=1)))
    leaders = [(each.value.compressed() + (1 << 40)).tolist() for each in by_label["id"]]
    assert leaders == [[0, 32, 64, 96], [1, 33, 65, 97]] * 2


def test_a_full_log_says_how_large_it_must_be():
    with pytest.warns(UserWarning, match=r"log_bytes=\d+"):
        shown = debug.run(doubling, X, np.zeros_like(X), log_bytes=1000)
    assert 0 < shown[0].value.count() < 64 * 16
    assert (shown[0].value == X[:64]).all()


@on_both
def test_a_debug_build_reports_a_false_element_and_keeps_the_dumps(device):
    x = np.where(X == 67 * 16 + 5, 5e3, X)
    with pytest.raises(cake.ScheduleError, match=r"R011.*false at \[3, 5\], in team warp 0 of block \(1") as caught:
        debug.run(doubling.with_parameters(limit=4e3), x, np.zeros_like(X))
    assert max(each.value.max() for each in caught.value.shown if each.label == "tile") == 5e3


@cake.schedule(target="sm_90a")
def relay(out: Out[i32, 2], *, arrivals=2):
    first, second, third = (cake.role(name, warps=1) for name in ("first", "second", "third"))
    ready, baton = cake.barrier("ready", stages=2), cake.named_barrier("baton", 64)
    note = cake.shared(i32, 2)
    cake.grid(3)
    with first, cake.leader():
        for stage in range(arrivals):
            note[stage] = 40 + stage
            ready[stage].arrive()
    with second:
        for stage in cake.range(2):
            ready[stage].wait(0)
            baton.sync()
    with third:
        for stage in cake.range(2):
            baton.sync()  # third
            out[stage] = note[stage]
    cake.sync_block()


@on_both
def test_a_debug_build_of_a_correct_schedule_gives_the_same_result(device):
    out = np.zeros(2, np.int32)
    assert debug.run(relay, out) == []
    assert out.tolist() == [40, 41]
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(ml_dtypes.bfloat16) for shape in ((256, 320), (320, 256)))
    product = np.zeros((256, 256), a.dtype)
    debug.run(matmul, a, b, product)
    np.testing.assert_array_equal(product.astype("f4"), a.astype("f4") @ b.astype("f4"))


@on_both
def test_a_wait_that_times_out_names_its_role_barrier_and_line(device):
    with pytest.raises(cake.ScheduleError) as caught:
        debug.run(relay.with_parameters(arrivals=1), np.zeros(2, np.int32), timeout=0.1)
    (found,) = caught.value.diagnostics
    assert found.code.id == "R001"
    assert [found.details[key] for key in ("role", "resource", "stage")] == ["second", "ready", 1]
    assert "ready[stage].wait(0)" in source(found.where)
    ((label, where),) = found.related
    assert label.startswith("third") and "`baton[0]`" in label and "# third" in source(where)


def test_the_debug_build_neither_spills_nor_serializes_the_products():
    assert compile_program(debug_build(matmul.trace(), timeout=1, log_words=8).program).diagnostics == []


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="timeout"):
        debug.run(relay, np.zeros(2, np.int32), timeout=0)
    with pytest.raises(TypeError, match="not function"):
        debug.run(source)
    with pytest.raises(TypeError, match="takes 1 arguments"):
        debug.run(relay)
