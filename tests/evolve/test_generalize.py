import random
import runpy
from dataclasses import replace
from pathlib import Path

import pytest

from cake.dispatch.table import Family, Route, Rule, Table, contains
from cake.evolve.generalize.fit import fit
from cake.evolve.generalize.shapes import boundary_shapes, draw_shapes
from cake.evolve.generalize.tuning import recheck

ANY, SMALL, LARGE, TWIN = (Route(name) for name in ("any", "small", "large", "twin"))
FAMILY = Family("toy", {}, [SMALL, LARGE, TWIN], ANY, {"M": (1, 4096), "N": (8, 4096)}, multiples={"N": 8})
SHAPES = draw_shapes(FAMILY, 150, "tuning")

WORKLOAD = """
import cake
from cake import Out, Tensor, f32

@cake.schedule(target="sm_90a")
def double(x: Tensor[f32, "N"], out: Out[f32, "N"], *, blocks=cake.tune(1, 128), reach=cake.tune(1 << 30, 100)):
    team, block = cake.role("team", warps=4), cake.grid(blocks)
    with team:
        for at in cake.range(128 * block + cake.thread(), cake.minimum(x.shape[0], reach), 128 * blocks):
            out[at] = cake.where(at < {limit}, 2 * x[at], 0.0)

DOUBLE = cake.Workload(
    name="double", arguments={{"x": Tensor[f32, "N"], "out": Out[f32, "N"]}}, shape={{"N": 65536}},
    small=[{{"N": 300}}],
    inputs={{"normal": lambda draw: {{"x": draw.normal(draw.N)}}}}, reference=lambda x: 2 * x, tolerance=1e-6,
    seed="double.py",
)
"""


def timed(**routes):
    noise = random.Random(0)
    return [
        (shape, {Route(name): time(**shape) * noise.uniform(0.99, 1.01) for name, time in routes.items()})
        for shape in SHAPES
    ]


def test_it_finds_a_choice_that_no_single_cut_reveals():
    def small(M, N):
        return 5 if (M < 64) == (N < 200) else 20

    table = fit(FAMILY, timed(any=lambda M, N: 10, small=small, large=lambda M, N: 100 / small(M, N)))
    unseen = draw_shapes(FAMILY, 100, "unseen", unlike=SHAPES)
    assert sum((table.route(shape) == SMALL) == (small(**shape) == 5) for shape in unseen) >= 95
    assert len(table.rules) <= 6 and table.problems() == []


def test_noise_earns_no_route():
    assert fit(FAMILY, timed(any=lambda M, N: M + N, twin=lambda M, N: M + N)).rules == ()


def test_both_sides_of_each_bound_are_tested():
    table = fit(FAMILY, timed(any=lambda M, N: 10, small=lambda M, N: 5 if N < 200 else 20))
    limit = table.rules[0].guard["N"][1] // 8 * 8
    assert {limit, limit + 8} <= {shape["N"] for shape in boundary_shapes(FAMILY, table, SHAPES)}


def test_drawn_shapes_are_seeded_new_and_in_the_domain():
    drawn = draw_shapes(FAMILY, 50, "tuning", unlike=SHAPES)
    assert drawn == draw_shapes(FAMILY, 50, "tuning", unlike=SHAPES) and len(drawn) == 50
    assert all(shape not in SHAPES and contains(FAMILY.domain, shape) and shape["N"] % 8 == 0 for shape in drawn)


@pytest.fixture
def generalize(cli, tmp_path, monkeypatch):
    def run(*options, limit=1 << 30):
        monkeypatch.chdir(tmp_path)
        Path("double.py").write_text(WORKLOAD.format(limit=limit))
        return cli("generalize", "double.py", "--drawn", 4, "--unseen", 2, "--json", *options)

    return run


@pytest.mark.parametrize("device", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_users_workload_gets_a_table_without_the_fast_wrong_route(generalize, device):
    done = generalize("--domain", "N=10000:30000", "--device", device)
    assert (done.status, done.json["measured"], len(done.json["dropped"])) == (0, device == "cuda", 2)
    assert done.json["unseen"]["time_us"] < done.json["unseen"]["fallback_us"]
    assert Table.load(Path("double.dispatch.json")).route({"N": 20000}).parameters == {"blocks": 128, "reach": 1 << 30}


def test_no_table_is_written_for_a_route_that_fails_on_larger_shapes(generalize):
    done = generalize("--domain", "N=2000:3000", limit=1000)
    assert done.status == 1 and done.json["faults"] and not Path("double.dispatch.json").exists()
    assert done.json["table"]["fallback"] and [bool(row["routes_us"]) for row in done.json["times"]] == [True] * 4


def test_kept_guards_get_a_new_fingerprint_only_if_the_changed_schedule_is_right(generalize):
    options, path = ("--domain", "N=2000:3000"), Path("double.dispatch.json")
    assert generalize(*options, "--keep-guards").status == 2
    generalize(*options)
    before = Table.load(path)
    assert generalize(*options, "--keep-guards", limit=1000).status == 1 and Table.load(path) == before
    assert generalize(*options, "--keep-guards", limit=100_000).status == 0
    after = Table.load(path)
    assert after.rules == before.rules and after.evidence["fingerprint"] != before.evidence["fingerprint"]
    assert after.evidence["tuned"] == before.evidence["tuned"] and after.evidence["rechecked"]["unseen"]["shapes"] == 2
    replace(after, evidence={**after.evidence, "measured": True}).save(path)
    assert "only a GPU" in generalize(*options, "--keep-guards", "--device", "sim").out


def test_kept_guards_verify_a_route_that_no_unseen_shape_reaches(tmp_path):
    (file := tmp_path / "double.py").write_text(WORKLOAD.format(limit=1 << 30))
    defined, domain = runpy.run_path(str(file)), {"N": (100, 3000)}
    few, many = (Route("double", {"blocks": blocks}) for blocks in (1, 128))
    family = Family("double", {"double": defined["double"]}, [many], few, domain, admits=lambda _, at: at["N"] > 2998)
    table = Table("double", domain, (Rule({"N": (100, 2998)}, few), Rule({"N": (2999, 3000)}, many)), few)
    outcome = recheck(family, defined["DOUBLE"], table, [{"N": 200}, {"N": 3000}], gpu=False, unseen=1, seed=1)
    assert outcome.report["unseen"]["rows"][0]["route"] == str(few)
    assert [each["verdict"] is not None for each in outcome.report["verdicts"]] == [True, True]


@pytest.mark.parametrize(
    "options", [[], ["--domain", "N=9:1"], ["--domain", "Q=1:9"], ["--domain", "N=1:9", "-o", "no/t"]]
)
def test_wrong_usage(generalize, options):
    assert generalize(*options).status == 2
