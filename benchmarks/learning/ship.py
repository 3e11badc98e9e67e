"""Take the package's harness through the gate again, and write it. Needs no GPU, and about eight minutes.

python benchmarks/learning/ship.py

It runs `cake learn` from nothing on the kept runs and measurements, and accepts those of its proposals that are named
here. Left out are those for one program, and a factor for one bottleneck, which would reorder candidates across it.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from cake.evolve.learn.harness import SHIPPED, Harness, Versions
from cake.evolve.learn.learning import Learner, describe_proposal

BENCHMARKS = Path(__file__).parents[1]
TIMES = BENCHMARKS / "cost/measurements"
KEPT = ("assign", "gemm", "knn", "kda", "others", "serving", "families", "sixteen", "sixteen-searched", "functions")
EVIDENCE = [
    BENCHMARKS / "learning/first",
    BENCHMARKS / "learning/gelu",
    *sorted(BENCHMARKS.glob("learning/families/*")),
    *sorted(BENCHMARKS.glob("clean_starts/*-ir")),
    *(TIMES / f"{name}.json.xz" for name in KEPT),
]
PRIMITIVE = BENCHMARKS.parent / "examples/learn/erf.py"
WHY_PRIMITIVE = "The candidates for an exact GELU called `cake.erf`, which the language lacked."
ACCEPTED = (
    "erf",
    "product_registers_sm_90a_w301",
    "brief_sm_90a",
    "fp8_smem_busy_sm_90a",
    "margin_settings_sm_90a",
    "margin_times_sm_90a",
    "more_stages",
    "more_consumers",
    "more_accumulators",
    "more_product_columns",
)


def learn(folder):
    learner = Learner(Versions(folder), EVIDENCE)
    learner.gate.harness = Harness()
    for group in learner.groups:
        print(f"{len(group.samples):3} {group.signature}")
    for proposal in learner.proposals():
        print(describe_proposal((learner.accept if proposal.change.name in ACCEPTED else learner.file)(proposal)))
    primitive = learner.written("primitive", PRIMITIVE.stem, PRIMITIVE.read_text(), None, WHY_PRIMITIVE)
    print(describe_proposal(learner.accept(primitive)))
    return replace(learner.gate.harness, version=0)


def main():
    with tempfile.TemporaryDirectory() as folder:
        harness = learn(Path(folder))
    if missing := set(ACCEPTED) - {change.name for change in harness.changes}:
        sys.exit(f"nothing was written: {', '.join(sorted(missing))} was not proposed, or did not pass")
    SHIPPED.write_text(json.dumps(harness.to_json(), indent=2) + "\n")
    print(f"wrote {SHIPPED}")


if __name__ == "__main__":
    main()
