"""Fit the shipped H100 rates to the kept measurements, and once more without each family, for `accuracy.py`.

python benchmarks/cost/refit.py    # needs no GPU, and over an hour of one core
"""

import json
import multiprocessing

from accuracy import FAMILIES, FOLDS, kept, rates_without

from cake.cost.calibration import SHIPPED, Rates
from cake.cost.fit import MISFITS, calibration_from, misfits

ROUNDS, PRIOR = 4, 0.25
"""Whole kernels mix many rates, so without a firm pull the fit trades one for another and predicts others worse."""


def refit(left_out):
    rows = [each for family in ("micro", *FAMILIES) if family != left_out for each in kept(family)]
    path = FOLDS / f"without_{left_out}.json" if left_out else SHIPPED / "sm_90a.json"
    calibration_from(rows, ROUNDS, Rates(), PRIOR).save(path)
    print(f"wrote {path}", flush=True)


def save_misfits():
    MISFITS.write_text(json.dumps(misfits(kept("micro"), rates_without(None)), indent=2) + "\n")


if __name__ == "__main__":
    with multiprocessing.Pool() as pool:
        pool.map(refit, [None, *FAMILIES], chunksize=1)
    save_misfits()
