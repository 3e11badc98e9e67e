"""The harness that comes with the package."""

import json
import runpy
from pathlib import Path

import pytest

import cake
from cake.dispatch import loading
from cake.evolve.contracts import find_contract
from cake.evolve.evaluate.screening import screen
from cake.evolve.learn.harness import Change, Versions, shipped
from cake.evolve.records import Candidate
from cake.evolve.store import Run, Setup
from cake.ir.serialize import to_json

ROOT = Path(__file__).parents[2]
TILES = ROOT / "examples/learn/tiles.py"
GELU = ROOT / "examples/learn/gelu.py"
RULE = "L-product_registers_sm_90a_w301"

pytestmark = pytest.mark.usefixtures("contract_file")


def test_its_rule_warns_an_author_and_spares_the_search_a_compilation(cli):
    spilling = ("check", TILES, "--set", "cols=256", "--no-compile")
    assert (checked := cli(*spilling)).status == 0 and f"warning[{RULE}]" in checked.out
    assert RULE not in cli(*spilling, "--harness", "none").out
    setup = Setup(find_contract("matmul"), harness=Versions().in_force())
    searched = screen(setup, Candidate(TILES.read_text(), parameters={"cols": 3}, proposer="search"))
    assert (searched.status, searched.compiled, searched.findings[0].code) == ("refused", False, RULE)


def test_an_estimate_is_corrected_and_names_the_tactics_that_suit(cli):
    alone, learned = (cli("estimate", "seed.py", "--json", *options).json for options in (["--harness", "none"], []))
    assert 1.1 < learned["time_us"] / alone["time_us"] < 1.25 and "learned calibration" in learned["assumptions"][-1]
    assert "more_consumers" in cli("estimate", TILES, "--set", "teams=1", "--json").json["tactics"]


def test_its_primitive_is_a_name_of_the_language_unless_the_harness_is_none(cli, monkeypatch):
    monkeypatch.setattr(cake, "_primitives", None)
    assert "Erf" in to_json(loading.load(str(GELU)).trace()), "plain Python has it too"
    assert cli("check", GELU, "--no-compile").status == 0 and cli("estimate", GELU, "--json").json["time_us"]
    refused = cli("check", GELU, "--no-compile", "--harness", "none")
    assert refused.status and "no attribute 'erf'" in refused.out + refused.err


def test_a_run_begins_with_it_under_the_users_own_changes(cli):
    Versions().commit((Change("tactic", "more_stages", {"advice": "Mine."}),))
    assert cli("evolve", "contract.py", "--budget", 1, "--run", "run").status == 0
    harness = Run(Path("run")).setup.harness
    assert {change.name for change in harness.changes} == {change.name for change in shipped().changes}
    assert harness.margins("sm_90a") == shipped().margins("sm_90a") and harness.changes[-1].body == {"advice": "Mine."}
    assert "more_stages" not in cli("learn", "--json").json["shipped"]
    assert cli("learn", "--rollback", 0, "--harness", "none").status == 2


def test_a_stored_version_1_is_laid_over_it():
    term = {"when": {"program": "times_four", "parameter run": "4"}, "factor": 2}
    change = {"kind": "calibration", "name": "old", "body": {"terms": [term]}, "reason": ""}
    (path := Path("cake-harness/versions/1.json")).parent.mkdir(parents=True)
    path.write_text(json.dumps({"format": "cake-harness", "version": 1, "harness": 1, "changes": [change]}))
    assert Versions().in_force().changes == (*shipped().changes, Change(**change))


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_it_still_passes_the_gate(tmp_path):
    learned = runpy.run_path(str(ROOT / "benchmarks/learning/ship.py"))["learn"](tmp_path / "harness")
    assert {change.name for change in learned.changes} == {change.name for change in shipped().changes}
