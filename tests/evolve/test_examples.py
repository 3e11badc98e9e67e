import runpy
import shutil
from pathlib import Path

import pytest

from cake.evolve.contracts import read_seed

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_tutorial_goes_from_a_contract_to_exported_cuda(cli, tmp_path):
    best = cli("evolve", EXAMPLES / "rmsnorm/contract.py", "--budget", 1, "--run", tmp_path, "--json").json["best"]
    assert cli("export", best["file"], "-o", tmp_path / "cuda").status == 0
    assert any("add_rmsnorm" in path.read_text() for path in (tmp_path / "cuda").rglob("*.cu"))


def test_the_demo_labels_the_digits(tmp_path):
    pytest.importorskip("sklearn")
    (tmp_path / "best.py").write_text(read_seed("kmeans-assign")[0].source)
    assert runpy.run_path(str(EXAMPLES / "demo.py"))["label_digits"](tmp_path / "best.py")


@pytest.mark.parametrize("name", ["kmeans-ir", "kmeans-cuda", "rmsnorm-ir"])
def test_the_kept_clean_starts_open(cli, tmp_path, name):
    run = shutil.copytree(EXAMPLES.parent / "benchmarks/clean_starts" / name, tmp_path / name)
    assert cli("report", run, "-o", tmp_path / "run.html").status == 0
    assert (tmp_path / "run.html").read_text().count("__global__" if "cuda" in name else "cake.role") >= 1


def test_the_kept_clean_starts_give_the_published_study(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLES.parent / "benchmarks/clean_starts", tmp_path / "runs"))
    assert "1.86x" in (table := cli("study", "kmeans-ir", "kmeans-cuda").out) and "1.96x" in table
    assert "7.69x  7.25x  7.84x" in (table := cli("study", *sorted(Path("int4").iterdir())).out)
    assert "7.91x  7.69x  8.03x" in table


@pytest.mark.exhaustive
def test_the_kept_run_teaches_a_rule_a_calibration_and_tactics_that_save_compilations(cli, tmp_path):
    runs = shutil.copytree(EXAMPLES.parent / "benchmarks/learning", tmp_path / "runs")
    learned = cli("learn", runs / "first", "--reduce", 0, "--harness", tmp_path / "harness", "--json").json
    assert {each["kind"] for each in learned["proposals"] if each["passed"]} == {
        "rule",
        "calibration",
        "tactic",
    }
    first, second = (
        cli("submit", "--status", "--workspace", runs / name, "--json").json for name in ("first", "second")
    )
    assert (first["wasted_compilations"], second["wasted_compilations"]) == (9, 0)
