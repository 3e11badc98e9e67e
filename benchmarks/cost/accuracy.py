"""Score the current model, and a plain roofline, on the kept measurements. Needs no GPU.

python benchmarks/cost/accuracy.py [--rows] [FAMILY ...]

Each of the four families is predicted with rates that `refit.py` fitted without it. No fit sees the other kept times,
of which `sixteen`, `families`, `functions` and `serving` are only scored if they are named.
"""

import sys
from functools import cache
from pathlib import Path
from statistics import median

from cake.cli.output import table
from cake.cost import measurements
from cake.cost.calibration import SHIPPED, Calibration
from cake.cost.fit import prepare, score
from cake.cost.model import counts_of, total_us

KEPT, FOLDS = Path(__file__).with_name("measurements"), Path(__file__).with_name("folds")
FAMILIES = ("assign", "gemm", "knn", "kda")
PEAK_OPERATIONS, PEAK_BYTES = 790e6, 3.05e6
"""In a microsecond: cuBLAS's best product and a device copy on this card."""


@cache
def kept(family):
    return measurements.load(KEPT / f"{family}.json.xz")


@cache
def rates_without(family):
    return Calibration.load(FOLDS / f"without_{family}.json" if family in FAMILIES else SHIPPED / "sm_90a.json").rates


def predictions(rows):
    """By each measurement's identity, the model's time and the roofline's."""
    found = {}
    for each in rows:
        launches, rates = prepare(each), rates_without(each.family)
        time = total_us(launches, rates)
        counts = [counts_of(launch) for launch in launches]
        roofline = sum(
            rates.launch_us + max(count["tensor_operations"] / PEAK_OPERATIONS, count["dram_bytes"] / PEAK_BYTES)
            for count in counts
        )
        found[id(each)] = time, roofline
    return found


def scores(rows, predicted):
    return [score(rows, lambda each, which=which: predicted[id(each)][which]) for which in (0, 1)]


def summary(found):
    ranks, regrets = found.spearman.values(), found.regret.values()
    return [
        f"{found.median_error:.1%}",
        f"{found.worst_tenth:.1%}",
        f"{median(ranks):.2f} ({min(ranks):.2f})" if ranks else "",
        f"{sum(regret <= 0.03 for regret in regrets)}/{len(regrets)} ({max(regrets):.1%})" if regrets else "",
    ]


def main(*arguments):
    groups = {family: kept(family) for family in [name for name in arguments if name != "--rows"] or FAMILIES}
    groups["together"] = [each for rows in groups.values() for each in rows]
    groups["others"] = kept("others")
    scored, lines = groups["together"] + groups["others"], []
    predicted = predictions(scored)
    if "--rows" in arguments:
        for each in scored:
            time = predicted[id(each)][0]
            print(f"{each.time_us:8.1f} {time:8.1f} {time / each.time_us - 1:+5.0%} {each.workload} {each.variant}")
        found = scores(scored, predicted)[0]
        for name, rank in found.spearman.items():
            print(f"{name}: Spearman {rank:.2f}, best tenth {found.regret[name]:.1%} from the best")
    for name, rows in groups.items():
        for model, found in zip(("model", "roofline"), scores(rows, predicted), strict=True):
            lines.append([name, model, len(rows), *summary(found)])
    header = ["", "", "times", "median error", "90% below", "Spearman (least)", "best tenth within 3% (worst)"]
    print(f"measured on {', '.join(sorted({each.card for each in scored}))}")
    print(table(header, lines, left=2), end="\n\n")
    faults = predictions(kept("faults"))
    rows = [[each.workload, each.variant, each.time_us, f"{faults[id(each)][0]:.1f}"] for each in kept("faults")]
    print(table(["slowed on purpose", "", "measured us", "predicted us"], rows, left=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
