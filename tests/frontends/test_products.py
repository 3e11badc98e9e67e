"""Generated kernels with matrix products, in the simulator at ragged sizes."""

import re
import runpy
from dataclasses import replace
from functools import cache

import pytest
import torch
from frontends.product_functions import CASES, inputs_for
from torch.overrides import TorchFunctionMode

from cake.frontends.candidates import candidates
from cake.frontends.capture import capture
from cake.frontends.products import plans, tilings
from cake.frontends.sizes import concrete
from cake.kernels.gemm.choice import Tiles
from cake.runtime.compiler import compile_program
from cake.verify import check

MANY_ROWS = 300
"""Candidates are chosen for this many times the rows that they then run on, so that they have large tiles."""
FORMS = re.compile(
    r"straight[^;]*|chained|streamed|middle|mma.sync|split-K \w+|no epilogue|ping-pong|staggered|transposed"
)


class InFloat64(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return args[0] if function is torch.Tensor.float else function(*args, **(kwargs or {}))


@cache
def captured(name):
    function, shapes, dtype = CASES[name]
    torch.manual_seed(0)
    inputs = inputs_for(shapes, dtype)
    return capture(function, inputs), inputs


def candidates_for(name, times_the_rows=1, target="sm_90a"):
    graph, _ = captured(name)
    example = {dim: size * (times_the_rows if at == 0 else 1) for at, (dim, size) in enumerate(graph.example.items())}
    return candidates(replace(graph, example=example), target)


def run(name, candidate, folder, inputs=None):
    graph, example = captured(name)
    path = folder / f"candidate{len(list(folder.iterdir()))}.py"
    path.write_text(candidate.source)
    program, inputs = runpy.run_path(str(path))[graph.name], inputs or example
    outputs = [torch.full_like(each, 7).contiguous() for each in several(CASES[name][0](*inputs))]
    shapes = [[concrete(size, graph.example) for size in argument.declared] for argument in graph.arguments]
    program(*(tensor.view(shape) for tensor, shape in zip([*inputs, *outputs], shapes, strict=True)))
    return program, outputs


def several(result):
    return result if isinstance(result, tuple) else (result,)


def assert_as_accurate_as_eager(name, candidate, folder):
    program, outputs = run(name, candidate, folder)
    function, (_, inputs) = CASES[name][0], captured(name)
    with InFloat64():
        exact = several(function(*(x.double() if x.is_floating_point() else x for x in inputs)))
    for ours, eager, wanted in zip(outputs, several(function(*inputs)), exact, strict=True):
        ours, eager, wanted = (each.double() for each in (ours, eager, wanted))
        assert (ours - wanted).norm() <= 1.5 * (eager - wanted).norm(), candidate.title
    return program


@pytest.mark.parametrize(
    ("name", "times_the_rows", "form", "launches"),
    [
        ("gated", MANY_ROWS, "multicast", 1),
        ("norm_then_gated", 1, "row sums", 1),
        ("linear_cross_entropy", MANY_ROWS, "ping-pong", 2),
        ("low_rank_update", MANY_ROWS, "tiles", 2),
        ("router", MANY_ROWS, "tiles", 1),
        ("residual_mlp", MANY_ROWS, "chained", 1),
        ("late_interaction", MANY_ROWS, "tiles", 2),
        ("attention_by_hand", MANY_ROWS, "chained", 1),
        ("chunked_gate", MANY_ROWS, "tiles", 1),
        ("unequal_parts", MANY_ROWS, "tiles", 2),
        ("weight_gradient", MANY_ROWS, "split-K through global memory", 2),
        ("unaligned", MANY_ROWS, "tiles", 3),
        ("float32_linear", MANY_ROWS, "tiles", 3),
        ("small_float32_products", MANY_ROWS, "32 x 48 tiles straight from global memory", 1),
    ],
)
@pytest.mark.sweep(every=2)
def test_the_first_candidate_is_fused_and_right(name, times_the_rows, form, launches, tmp_path):
    first = next(candidates_for(name, times_the_rows))
    program = assert_as_accurate_as_eager(name, first, tmp_path)
    assert form in first.title and len(program.trace().kernels) == launches


@pytest.mark.parametrize("name", ["router", "residual_mlp"])
def test_the_first_candidate_is_proved(name, tmp_path):
    program, _ = run(name, next(candidates_for(name, MANY_ROWS)), tmp_path)
    assert check(program.trace()).verdict == "proved"


@pytest.mark.parametrize(
    "tiles",
    [
        Tiles(128, 256, deferred=True),
        *(
            pytest.param(tiles, marks=pytest.mark.exhaustive)
            for tiles in [
                Tiles(128, 256),
                Tiles(128, 208, transposed=True, deferred=True),
                Tiles(128, 160, stream_k=True),
                Tiles(128, 224, transposed=True, stream_k=True),
                Tiles(64, 32, transposed=True, depth=128),
                Tiles(256, 144, transposed=True, deferred=True),
            ]
        ),
    ],
)
def test_the_librarys_tiles_take_an_epilogue(tiles, tmp_path, monkeypatch):
    shapes = [(300, 520), (264, 520), (264,) if tiles.transposed else (300, 264)]
    monkeypatch.setitem(CASES, name := str(tiles), (lambda x, w, c: (x @ w.T + c).relu(), shapes, torch.bfloat16))
    monkeypatch.setattr(tilings, "best_tiles", lambda *_: (0, tiles))
    first = next(candidates_for(name, MANY_ROWS))
    assert first.title.startswith(f"{tiles.rows} x {tiles.cols}")
    assert check(assert_as_accurate_as_eager(name, first, tmp_path).trace()).verdict == "proved"


def test_other_targets_get_mma_sync(tmp_path):
    first = next(candidates_for("gated", MANY_ROWS, "sm_80"))
    assert "mma.sync" in first.title
    assert assert_as_accurate_as_eager("gated", first, tmp_path).trace().target == "sm_80"


def test_candidates_differ_in_structure():
    inputs = [torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta") for _ in range(3)]
    titles = " ".join(candidate.title for candidate in candidates(capture(CASES["gated"][0], inputs), "sm_90a"))
    assert all(structure in titles for structure in ("cooperative", "ping-pong", "multicast", "no epilogue"))


def attend(q, k, v, mask):
    return mask(q @ k.mT / 4, torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None]).softmax(-1) @ v


@pytest.mark.parametrize(
    ("mask", "diagonals"),
    [
        (lambda x, ahead: x.masked_fill(ahead > 0, -torch.inf), (None, 0)),
        (lambda x, ahead: x + torch.where(ahead[:, :1] < -290, 0, (ahead > 9) * torch.finfo(x.dtype).min).to(x), None),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                (lambda x, ahead: x.where((ahead <= 3) & (ahead > -140), -torch.inf), (-139, 3)),
                (lambda x, ahead: x.masked_fill(torch.ones_like(x[0]).tril() == 0, -1e9), (None, 0)),
                (lambda x, ahead: x + torch.full_like(x[0], -torch.inf).tril(-2), (-1, None)),
                (lambda x, ahead: x.masked_fill((ahead < 5) & (ahead > 0), -torch.inf), None),
            ]
        ),
        (lambda x, ahead: x.masked_fill(ahead >= -3, torch.finfo(x.dtype).min), None),
    ],
)
def test_chunks_that_a_mask_hides_are_skipped(mask, diagonals, tmp_path, monkeypatch):
    name = f"masked {id(mask)}"
    case = (lambda q, k, v: attend(q, k, v, mask), [(1, 300, 16)] * 3, torch.bfloat16)
    monkeypatch.setitem(CASES, name, case)
    first = next(each for each in candidates_for(name) if "middle columns" in each.title)
    assert (f"diagonals={diagonals}" in first.source) if diagonals else "diagonals" not in first.source
    program, (ours,) = run(name, first, tmp_path)
    torch.testing.assert_close(ours, case[0](*captured(name)[1]), atol=3e-2, rtol=3e-2)
    assert not diagonals or check(program.trace()).verdict == "proved"


def test_a_nan_stays_in_its_row(tmp_path):
    x, w, target = (each.clone() for each in captured("linear_cross_entropy")[1])
    x[3, 5], target[4] = torch.nan, -100
    first = next(candidates_for("linear_cross_entropy", MANY_ROWS))
    _, (losses,) = run("linear_cross_entropy", first, tmp_path, [x, w, target])
    assert losses.isnan().nonzero().tolist() == [[3]] and losses[4] == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("name", CASES)
def test_every_form_is_right_and_proved(name, target, tmp_path, monkeypatch):
    for limit in ("SLOWEST_KEPT", "SLOWEST_FORM", "MOST_PLANS"):
        monkeypatch.setattr(plans, limit, 1000)
    seen = None
    for candidate in (*candidates_for(name, MANY_ROWS, target), *candidates_for(name, 1, target)):
        forms = set(FORMS.findall(candidate.title))
        if seen is None or not forms <= seen:
            seen = forms | (seen or set())
            program = assert_as_accurate_as_eager(name, candidate, tmp_path)
            report = check(program.trace())
            open_coverage = (name, target) == ("grouped_queries", "sm_80") and "transposed" in candidate.title
            allowed = ("proved", "bounded") if open_coverage else ("proved",)  # A known limit: see frontends.md.
            assert report.verdict in allowed, (candidate.title, [each.message for each in report.diagnostics])
    assert seen is not None


@pytest.mark.parametrize("overlap", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_ptxas_keeps_an_operand_that_a_loop_only_reads(overlap, tmp_path):
    q, k, v = (torch.empty(4, 16, 2048, 128, dtype=torch.bfloat16, device="meta") for _ in range(3))
    graph = capture(CASES["fused_attention"][0], [q, k, v])
    (tmp_path / "attention.py").write_text(next(candidates(graph, "sm_90a")).source)
    program = runpy.run_path(str(tmp_path / "attention.py"))[graph.name]
    compiled = compile_program(program.trace(parameters={"overlap": overlap}))
    operands = re.findall(r"HGMMA\S+ R\d+, (R\d+)", compiled.sass)
    in_the_loop = operands[8:-8] if overlap else operands
    assert len(in_the_loop) == len(set(in_the_loop)) == 16 and compiled.diagnostics == []
