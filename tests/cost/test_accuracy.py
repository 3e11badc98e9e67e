import json
import re
from dataclasses import replace
from functools import cache
from itertools import islice, pairwise
from pathlib import Path
from statistics import median

import numpy as np
import pytest

from cake.cost import estimate, measurements
from cake.cost.calibration import Calibration, calibration_for
from cake.cost.fit import MISFITS, calibrate, misfits, prepare, score, spearman
from cake.cost.model import total_us
from cake.measure.microbenchmarks import arithmetic, microbenchmarks, warp_products


def test_spearman_ranks_ties_in_the_middle():
    assert spearman(np.array([1, 2, 2, 9]), np.array([1, 2, 3, 4])) == pytest.approx(0.9487, abs=1e-4)
    assert spearman(np.array([3, 3, 3]), np.array([1, 2, 3])) == 0


@pytest.mark.exhaustive
def test_a_fit_recovers_the_rates_that_made_the_times(cli, tmp_path):
    true = replace(shipped := calibration_for("sm_90a").rates, special=12.0, warp_product=2.2)
    programs = [arithmetic.trace(parameters={"pipe": pipe, "teams": 3}) for pipe in ("fma", "special")]
    planned = [measurements.Measurement("micro", "", "", each) for each in (*programs, warp_products.trace())]
    timed = [replace(each, time_us=total_us(prepare(each), true), card="A", driver="B", date="C") for each in planned]
    measurements.save(timed, tmp_path / "times.json.xz")
    done = cli("calibrate", "--from", tmp_path / "times.json.xz", "--rounds", 4, "--json")
    found = Calibration.load(tmp_path / "calibrations" / "sm_90a.json")
    assert (found.card, found.driver, found.date) == ("A", "B", "C") and done.json["median_error"] < 0.02
    assert found.rates.special == pytest.approx(12, rel=0.1) and found.rates.dram_gb_per_s == shipped.dram_gb_per_s


@pytest.mark.exhaustive
def test_calibrating_on_the_shipped_rates_own_card_leaves_them(study):
    shipped, rows = calibration_for("sm_90a").rates, study("accuracy.py")["kept"]("micro")
    known = json.loads(MISFITS.read_text())
    assert known == pytest.approx(misfits(rows, shipped), rel=0.005) and set(known) == set(microbenchmarks("sm_90a"))
    overrated = [each for each in rows if "pipe=special" in each.workload]
    assert min(known[each.workload] for each in overrated) > 1.1
    assert vars(calibrate(overrated, 1).rates) == pytest.approx(vars(shipped), rel=0.02)


def test_damaged_times_are_refused(cli, tmp_path):
    (tmp_path / "times").write_text("no")
    done = cli("calibrate", "--from", tmp_path / "times")
    assert done.status == 2 and "cake-measurements" in done.err


@pytest.fixture(scope="module")
def held_out(study):
    """The model's score and the roofline's on a family's kept times, with rates that were fitted without it."""
    accuracy = study("accuracy.py")

    @cache
    def scores(family):
        assert family not in Calibration.load(accuracy["FOLDS"] / f"without_{family}.json").source
        return accuracy["scores"](rows := accuracy["kept"](family), accuracy["predictions"](rows))

    return scores


def families(*names):
    return [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "gemm")) for name in names]


@pytest.mark.parametrize("family", families("assign", "gemm", "knn", "kda"))
def test_times_are_within_15_percent_and_better_than_a_rooflines_in_error_and_order(held_out, family):
    model, roofline = held_out(family)
    assert model.median_error <= min(0.15, roofline.median_error)
    assert median(model.spearman.values()) > max(0, median(roofline.spearman.values()))


@pytest.mark.parametrize("family", families("assign", "gemm", "knn"))
def test_variants_are_ranked_as_well_as_the_aims_ask(held_out, family):
    """KDA does not meet these aims, as the manual says."""
    model, _ = held_out(family)
    assert median(model.spearman.values()) >= 0.85 and median(model.regret.values()) <= 0.03


@pytest.mark.parametrize("family", families("assign", "gemm", "knn", "kda"))
def test_the_manual_gives_the_models_true_figures(held_out, family):
    manual, (model, _) = (Path(__file__).parents[2] / "docs/performance.md").read_text(), held_out(family)
    row = re.search(rf"(?mi)^\| {family} \| \d+ \| ([\d.]+)% .*?\| ([\d.]+) .*?\| (\d+) of", manual)
    assert float(row[1]) == pytest.approx(100 * model.median_error, abs=0.5)
    assert float(row[2]) == pytest.approx(median(model.spearman.values()), abs=0.02)
    assert int(row[3]) == sum(regret <= 0.03 for regret in model.regret.values())


def test_it_tells_the_packed_epilogue_from_the_two_that_are_slower_on_the_card(study):
    accuracy = study("accuracy.py")
    packed, *others = rows = [each for each in accuracy["kept"]("assign") if each.workload.startswith("nearest")]
    predicted = accuracy["predictions"](rows)
    assert packed.variant == "epilogue=packed" and len(others) == 2
    for other in others:
        assert other.time_us > 1.05 * packed.time_us and predicted[id(other)][0] > 1.05 * predicted[id(packed)][0]
        assert predicted[id(other)][1] == pytest.approx(predicted[id(packed)][1], rel=0.01)


def test_multicast_is_advised_only_where_the_card_gained_by_it(study):
    deep = [each for each in study("accuracy.py")["kept"]("gemm") if "stages=6" in each.variant]
    for alone, paired in zip(deep[::2], deep[1::2], strict=True):
        advised = "no multicast" in [hint.cause for hint in estimate(alone.program, alone.shape).hints]
        assert advised == (paired.time_us < alone.time_us), alone.workload


def test_it_names_the_causes_that_were_measured_to_slow_a_schedule(study):
    kept = study("accuracy.py")["kept"]
    faults = {(each.workload, each.variant): each for each in kept("faults")}
    straddling = [each for each in kept("gemm") if "K=2000" in each.workload and "stages=6" in each.variant]
    pairs = {cause: (faults[cause, "slowed"], faults[cause, "healthy"]) for cause, _ in faults}
    # With aligned rows the card was no slower without multicast, and the model must not say that it is.
    assert "no multicast" not in [hint.cause for hint in estimate(pairs["no multicast"][0].program).hints]
    for cause, (slow, healthy) in {**pairs, "no multicast": straddling}.items():
        assert slow.time_us > 1.1 * healthy.time_us
        assert estimate(slow.program, slow.shape).hints[0].cause == cause


def test_it_orders_measured_epilogues_of_the_same_products(study):
    accuracy = study("accuracy.py")
    rows = [
        each for each in accuracy["kept"]("knn") if "Q=4096" in each.workload and "teams=2 strips=2" in each.variant
    ]
    predicted = accuracy["predictions"](rows)
    times = [predicted[id(each)][0] for each in sorted(rows, key=lambda each: each.time_us)]
    assert len(times) == 3 and all(1.03 * faster < slower for faster, slower in pairwise(times))


def test_scores_are_by_workload():
    times = {"a": [(10, 11), (20, 19), (30, 33)], "b": [(10, 30), (20, 20), (30, 10)]}
    rows = [
        measurements.Measurement("", name, str(predicted), None, time_us=measured)
        for name, pairs in times.items()
        for predicted, measured in pairs
    ]
    found = score(rows, lambda each: float(each.variant))
    assert found.spearman == pytest.approx({"a": 1, "b": -1}) and found.regret == {"a": 0, "b": 2}
    assert found.median_error == pytest.approx(1 / 11)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["sixteen", "sixteen-searched", "families", "functions"])
def test_the_manual_gives_the_true_scores_of_the_frozen_predictions(study, name):
    manual = (Path(__file__).parents[2] / "docs/performance.md").read_text()
    rows, frozen, _ = study("unseen.py")["recorded"](study("accuracy.py")["KEPT"] / f"{name}.json.xz")
    found = score(rows, lambda each: frozen[each.workload][each.variant]["model"])
    row = re.search(rf"(?m)^\| `{name}`.*? \| (\d+) \| \**([\d.]+)%\** \| \**([\d.]+)", manual)
    true = [len(rows), round(100 * found.median_error, 1), round(median(found.spearman.values()), 2)]
    assert [*map(float, row.groups())] == true


@pytest.mark.exhaustive
def test_predictions_are_frozen_and_then_timed_and_scored(study, fake, tmp_path, capsys, monkeypatch):
    from cake.measure import timing

    monkeypatch.setattr(timing, "_benches", {})
    monkeypatch.setattr(timing, "torch_has_gpu", lambda: False)
    unseen = study("unseen.py")
    planned = unseen["freeze"]("linear", list(unseen["routes"]("linear"))[:3], tmp_path)
    frozen = (tmp_path / "linear.predicted.json").read_text()
    unseen["time"]("linear", planned, tmp_path)
    assert not unseen["report"](tmp_path), "the stand-in's times are all alike"
    assert re.search(r"together +3 ", capsys.readouterr().out)
    assert (tmp_path / "linear.predicted.json").read_text() == frozen


@pytest.mark.exhaustive
def test_a_generated_operators_predictions_freeze_without_a_gpu(study, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    script = study("../schedules.py")
    script["Derivation"](*script["case"]("swiglu_to_fp8", "meta")).write(tmp_path)
    script["freeze"]("swiglu_to_fp8", islice(script["candidates"](tmp_path), 5), tmp_path)
    frozen = json.loads((tmp_path / "swiglu_to_fp8.predicted.json").read_text())["predicted_us"]["swiglu_to_fp8"]
    assert len(frozen) == 5 and min(each["model"] for each in frozen.values()) == pytest.approx(103.8, rel=0.1)
