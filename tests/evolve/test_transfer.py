"""What is learned on some programs acts on others. The IR is real; the times are made up, since there may be no GPU."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from cake.cost import estimate, measurements
from cake.dispatch import loading
from cake.evolve.learn import harness as harnesses
from cake.evolve.learn import margins
from cake.evolve.learn.features import structure_of
from cake.evolve.learn.gate import Gate
from cake.evolve.learn.harness import Change, Harness, Versions
from cake.evolve.learn.timings import Timed
from cake.evolve.proposers import Search
from cake.evolve.records import GUESSED, Candidate, Finding, Measurement, Screening
from cake.evolve.shortlist import shortlist

EXAMPLES = Path(__file__).parents[2] / "examples"
LARGE = ("seed.py", "--shape", f"N={1 << 20}")


@pytest.fixture(autouse=True)
def _nothing_shipped(monkeypatch, contract_file):
    monkeypatch.setattr(harnesses, "shipped", Harness)


def kept(path, slowdown):
    """Six kernels that differ in name, with their one parameter renamed, and the model's time times `slowdown`."""
    schedule, rows = loading.load("seed.py"), []
    for warps in (1, 2, 4):
        program = schedule.trace({"N": 1 << 20}, parameters={"warps": warps})
        time_us = estimate(program, hints=False).time_us
        for number in range(6):
            own = replace(program, name=f"kernel{number}", parameters=((f"size{number}", str(warps)),))
            rows.append(
                measurements.Measurement("", own.name, str(warps), own, time_us=time_us * slowdown(number, warps))
            )
    measurements.save(rows, path := Path(path))
    return path


def test_what_several_kernels_agree_on_is_learned_and_steers_another(cli, new_run, seed):
    before = cli("estimate", *LARGE, "--json").json
    proposals = cli("learn", kept("times.json.xz", lambda *_: 1.3), "--json").json["proposals"]
    assert all(each["passed"] for each in proposals) and "kernel" not in json.dumps(
        [each["body"] for each in proposals]
    )
    factor = next(each for each in proposals if each["body"].get("terms"))
    for name in (factor["name"], "more_warps"):
        assert cli("learn", "--accept", name).status == 0
    after = cli("estimate", *LARGE, "--json").json
    assert after["time_us"] == pytest.approx(1.3 * before["time_us"], rel=1e-3) and after["tactics"] == ["more_warps"]
    assert cli("estimate", *LARGE, "--harness", "none", "--json").json == before

    run = new_run(harness=Versions().in_force())
    choices = {"run": ["1", "4"], "warps": ["1", "4", "64"]}
    run.screened(run.add(Candidate(seed)), Screening(choices=choices, bottleneck=after["bottleneck"]))
    assert next(Search().propose(run)).note == "tactic more_warps: warps=4"


def test_the_gate_stops_what_fails_on_the_kernels_that_were_held_out(cli):
    path = kept("times.json.xz", lambda number, warps: 0.7 * warps**2 if number % 3 == 2 else 1.3)
    proposals = {each["name"]: each for each in cli("learn", path, "--json").json["proposals"]}
    for name in ("more_warps", "margin_settings_sm_90a"):
        assert [each["name"] for each in proposals[name]["gate"] if not each["passed"]] == [
            "does not worsen what is held out"
        ]


def test_a_margin_spares_measurements_until_the_favourite_is_beaten(new_run, seed):
    run, guess = new_run(), [Finding("verify", GUESSED, "", "hint")]
    for at, estimate_us in enumerate([100, 108, 118, 150, 200]):
        id = run.add(Candidate(seed, parameters={"warps": at}))
        run.screened(id, Screening(estimate_us=estimate_us, findings=guess * (at == 4)))
    assert [each.id for each in shortlist(run.entries(), 5, {})] == [1, 2, 3, 4, 5]
    assert [each.id for each in shortlist(run.entries(), 5, {"settings": 1.1})] == [1, 2, 5]
    run.measured("search", {1: Measurement("measured", time_us=110), 2: Measurement("measured", time_us=105)})
    assert [each.id for each in shortlist(run.entries(), 5, {"settings": 1.1})] == [3, 5]


def test_a_programs_own_calibration_replaces_the_general_ones():
    program = loading.load("seed.py").trace()
    general = Change("calibration", "a", {"terms": [{"when": {"warps": [None, 2]}, "factor": 2, "general": True}]})
    scaled = Change("calibration", "c", {"terms": [{"when": {}, "per": "idle", "factor": 4}]})
    assert Harness(0, (scaled,)).calibrated(1, program, "", {"idle": 0.5}) == 2
    own = Change("calibration", "b", {"terms": [{"when": {"program": program.name}, "factor": 3}]})
    times = [
        Harness(0, each).calibrated(1, program, "", structure_of(program)) for each in [(general,), (general, own)]
    ]
    assert times == [2, 3]


def test_features_are_read_from_the_ir():
    tiles = loading.load(str(EXAMPLES / "learn/tiles.py")).trace(parameters={"teams": 3, "strips": 1, "stages": 3})
    wanted = {"stages": 3, "consumers": 3, "warps": 16, "accumulators": 64, "product_columns": 128, "multicast": 0}
    assert structure_of(tiles).items() >= wanted.items()


@pytest.mark.parametrize(
    ("kind", "body", "complaint"),
    [
        ("calibration", {"terms": [{"when": {"stagse": [1, 2]}, "factor": 2}]}, "not one of the features"),
        ("calibration", {"terms": [{"when": {"stages": 2}, "factor": 2}]}, r"\[least, most\]"),
        ("calibration", {"terms": [], "margin": {"target": "sm_90a", "among": "settings", "ratio": 0.5}}, "1 or more"),
        ("tactic", {"advice": "", "when": {"stages": [None, float("nan")]}}, "a number or null"),
        ("tactic", {"advice": "", "moves": {"dram_busy": 1}}, "not one of the features"),
        ("tactic", {"advice": "", "moves": {"stages": 2}}, "1 or -1"),
    ],
)
def test_a_condition_that_could_never_hold_is_refused(kind, body, complaint):
    with pytest.raises(ValueError, match=complaint):
        Change(kind, "mine", body).validate()


def test_settings_of_a_generated_schedule_are_spared_if_they_tie_or_cannot_catch_up(new_run, seed):
    run, behind = new_run(), seed + "# Another schedule.\n"
    for source, time_us in ((seed, 100), (behind, 110)):
        id = run.add(Candidate(source, proposer="generator"))
        run.screened(id, Screening(estimate_us=100))
        run.measured("search", {id: Measurement("measured", time_us=time_us)})
    for at, (source, estimate_us) in enumerate([(seed, 100.1), (seed, 104), (behind, 98), (behind, 90)]):
        run.screened(run.add(Candidate(source, parameters={"warps": at + 1})), Screening(estimate_us=estimate_us))
    every = [{}, {"ties": 1.0025}, {"times": 1.02}]
    chosen = [sorted(each.id for each in shortlist(run.entries(), 5, margin)) for margin in every]
    assert chosen == [[3, 4, 5, 6], [4, 5, 6], [3, 4, 6]]


@pytest.mark.parametrize(("tie_us", "passes"), [(101, True), (90, False)])
def test_ties_are_spared_only_if_none_won_in_the_workloads_that_were_held_out(tie_us, passes):
    program, timed = loading.load("seed.py").trace(), []
    for name in "abcdef":
        default = Timed(name, name, name, "01", program, 100, "H100", 100, "DRAM", {}, is_generated_default=True)
        time_us = tie_us if name == "c" else 101
        timed += [default, replace(default, name=f"{name} tie", time_us=time_us, is_generated_default=False)]
    (ties,) = [each for each in margins.derive(timed, Harness()) if each.change.name == "margin_ties_sm_90a"]
    assert [check.passed for check in Gate(Harness(), [], timed).judge(ties)] == [True, True, passes]
