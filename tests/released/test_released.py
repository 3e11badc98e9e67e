"""What users wrote against release 31e5def, and what it wrote for them (`files.tar.xz`), still works."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

from cake.kernels import catalog

HERE = Path(__file__).parent
SURFACE = set((HERE / "surface.txt").read_text().splitlines())


def recorded(kind):
    return sorted({line.split()[1] for line in SURFACE if line.startswith(kind + " ")})


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    shutil.unpack_archive(HERE / "files.tar.xz", folder := tmp_path_factory.mktemp("released"), filter="data")
    return folder


@pytest.fixture
def files(unpacked, tmp_path):
    return shutil.copytree(unpacked, tmp_path / "files")


def test_no_name_argument_flag_key_or_tuning_parameter_is_gone():
    assert sorted(SURFACE - runpy.run_path(str(HERE / "surface.py"))["surface"]()) == []


def test_ir_opens_and_is_proved(cli, files):
    assert cli("check", files / "matmul.json", "--json").json["verdict"] == "proved"


def test_a_run_resumes_and_its_winner_is_proved(cli, files):
    assert cli("check", files / "run/best.py", "--json").json["verdict"] == "proved"
    resumed = cli("evolve", "kmeans-assign", "--run", files / "run", "--resume", "--budget", 3, "--json").json
    assert [each["status"] for each in resumed["candidates"]] == ["passed"] * 3
    assert [round(each["estimate_us"], 1) for each in resumed["candidates"][:2]] == [820.9, 893.5]


def test_a_measured_run_keeps_its_times(cli, files):
    from cake.evolve.store import Run, winner

    entries = Run(files / "measured-run").entries()
    assert len(entries) == 30 and round(winner(entries).time_us) == 198
    assert cli("report", files / "measured-run", "-o", files / "run.html").status == 0


@pytest.mark.parametrize("name", recorded("schedule"))
def test_a_stored_copy_of_each_library_schedule_traces(unpacked, name):
    """A run's `best.py` is its seed's source, private imports and all."""
    stored = stored_copy(unpacked, name)
    assert stored.trace().kernels and stored.name == catalog.schedule_named(name).name


def stored_copy(unpacked, name):
    from cake import loading

    return loading.load(f"{unpacked}/seeds/{name}.py:{json.loads((unpacked / 'seeds/entries.json').read_text())[name]}")


def test_a_stored_fused_assign_is_right_on_hard_data(unpacked):
    from cake.evolve.contracts import find_contract
    from cake.evolve.evaluate.screening import simulate_cases

    workload = find_contract(f"{unpacked}/contracts/kmeans-assign.py:kmeans-assign").workload
    stored, shape = stored_copy(unpacked, "kmeans-assign-fused"), workload.small_shapes[0]
    program = stored.trace({dim: shape[dim] for dim in stored.static})
    assert simulate_cases(workload, program, shape) <= workload.tolerance


@pytest.mark.parametrize(("gate", "bound"), [("sigmoid", -5.0), ("softplus", None)])
def test_a_stored_kda_prefill_is_right(unpacked, gate, bound):
    from cake.kernels.kda.contract import FUSED, PREFILL
    from cake.kernels.kda.reference import recurrence, relative_l2

    case = PREFILL.draw("normal", {"B": 1, "T": 40, "H": 1}, 0)
    *tokens, a_log, dt_bias = (case[name] for name in ("q", "k", "v", "g", "beta", "a_log", "dt_bias"))
    out = np.empty_like(case["v"])
    stored_copy(unpacked, "kda-prefill")(*tokens, a_log, dt_bias, *[None] * 4, out, None, 128**-0.5, gate=gate)
    expected, _ = recurrence(*tokens, A_log=a_log, dt_bias=dt_bias, **{**FUSED, "lower_bound": bound})
    assert relative_l2(out, expected) < 1e-2


@pytest.mark.parametrize("name", recorded("workload"))
def test_a_stored_contract_still_judges(unpacked, name):
    from cake.evolve.contracts import find_contract

    workload = find_contract(f"{unpacked}/contracts/{name}.py:{name}").workload
    inputs = workload.draw(next(iter(workload.inputs)), shape := workload.small_shapes[0], 0)
    expected = workload.expected(inputs, shape)
    assert workload.error_of(inputs, expected, expected) <= workload.tolerance


def test_learned_changes_open_and_act(files):
    from cake.evolve.harness import Versions

    from cake import loading

    harness = Versions(files / "harness").load()
    assert [change.kind for change in harness.changes] == ["rule", "calibration", "tactic", "primitive"]
    tiles = loading.load(str(HERE.parents[1] / "examples/learn/tiles.py"))
    assert not list(harness.check(tiles.trace()))
    assert list(harness.check(tiles.trace(parameters={"strips": 2, "cols": 256})))
    assert harness.calibrated(100, tiles.trace(), "") != 100
    assert harness.tactics[0].parameters


def test_a_calibration_and_measurements_open(files):
    from cake.cost import Calibration, estimate, measurements

    first = measurements.load(files / "measurements.json.xz")[0]
    calibration = Calibration.load(files / "calibration.json")
    stored = json.loads((files / "calibration.json").read_text())["rates"]
    assert first.time_us == 37.6 and stored.items() <= calibration.to_json()["rates"].items()
    assert estimate(first.program, first.shape, calibration=calibration).time_us > 0


def test_a_table_opens_and_its_routes_trace(files):
    from cake.kernels.dispatch import Table

    table = Table.load(files / "table.json")
    assert table.route({"M": 8, "N": 4096, "K": 4096}).parameters == {"batch": 8, "warps": 8, "depth": 128}
    for route in table.routes:
        assert catalog.schedule_named(route.schedule).trace(parameters=route.parameters).kernels


def test_a_conformance_record_keeps_its_meaning(files):
    from cake.conformance import all_examples

    record = json.loads((files / "conformance.json").read_text())
    assert (record["format"], record["version"]) == ("cake-conformance", 1)
    assert set(record["passed"]["examples"]) <= {example.name for example in all_examples()}
    assert set(record["passed"]["functions"]) <= {line.split(":")[1] for line in recorded("name")}
