from dataclasses import replace

import numpy as np
import pytest

from cake.cost import measurements
from cake.cost.calibration import Calibration, Rates
from cake.cost.fit import prepare, score, spearman
from cake.cost.model import total_us
from cake.microbenchmarks import arithmetic, warp_products


def test_spearman_ranks_ties_in_the_middle():
    assert spearman(np.array([1, 2, 2, 9]), np.array([1, 2, 3, 4])) == pytest.approx(0.9487, abs=1e-4)
    assert spearman(np.array([3, 3, 3]), np.array([1, 2, 3])) == 0


def test_a_fit_recovers_the_rates_that_made_the_times(cli, tmp_path):
    true = replace(Rates(), special=12.0, warp_product=2.2)
    programs = [arithmetic.trace(parameters={"pipe": pipe, "teams": 3}) for pipe in ("fma", "special")]
    planned = [measurements.Measurement("micro", "", "", each) for each in (*programs, warp_products.trace())]
    timed = [replace(each, time_us=total_us(prepare(each), true), card="A", driver="B", date="C") for each in planned]
    measurements.save(timed, tmp_path / "times.json.xz")
    done = cli("calibrate", "--from", tmp_path / "times.json.xz", "--rounds", 4, "--json")
    found = Calibration.load(tmp_path / "calibrations" / "sm_90a.json")
    assert (found.card, found.driver, found.date) == ("A", "B", "C") and done.json["median_error"] < 0.02
    assert found.rates.special == pytest.approx(12, rel=0.1) and found.rates.dram_gb_per_s == Rates().dram_gb_per_s


def test_damaged_times_are_refused(cli, tmp_path):
    (tmp_path / "times").write_text("no")
    done = cli("calibrate", "--from", tmp_path / "times")
    assert done.status == 2 and "cake-measurements" in done.err


def test_the_model_meets_its_figures_on_the_kept_measurements(study):
    accuracy = study("accuracy.py")
    if not accuracy["KEPT"].exists():
        pytest.skip("no times have been measured: run benchmarks/cost/measure.py on an H100")
    rows = [each for family in accuracy["FAMILIES"] for each in accuracy["kept"](family)]
    model, roofline = accuracy["scores"](rows, accuracy["predictions"](rows))
    assert model.count >= 200
    assert model.median_error <= min(0.15, roofline.median_error)
    assert np.median(list(model.spearman.values())) >= 0.85
    assert np.median(list(model.regret.values())) <= 0.03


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
