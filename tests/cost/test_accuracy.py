from dataclasses import replace

import numpy as np
import pytest

from cake.cost import measurements
from cake.cost.calibration import Calibration, Rates
from cake.cost.fit import prepare, spearman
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
