"""A seeded slice of benchmarks/mutants.py."""

import runpy
from collections import Counter
from pathlib import Path

import pytest

from cake.debug.mutation import mutations, shuffled
from cake.kernels.gemm.hopper import matmul

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "mutants.py"))


@pytest.mark.parametrize(
    ("name", "parameters", "shape"),
    [
        ("matmul", {"stages": 2, "cols": 128}, {"M": 256, "N": 256, "K": 192}),
        ("kmeans-assign", {}, {"B": 1, "N": 512, "K": 384}),
    ],
)
@pytest.mark.sweep(every=2)
def test_no_mutant_that_the_simulator_shows_wrong_is_accepted(name, parameters, shape):
    subject = BENCHMARK["Subject"](name, parameters, shape)
    assert subject.prepare() == "proved"
    rows = list(BENCHMARK["judged"](subject, len(subject.program.kernels) - 1, count=10, seed=1))
    assert len(rows) == 10 and sum(row["simulator"] != "right" for row in rows) >= 3
    assert not BENCHMARK["missed"](rows), BENCHMARK["summary"](rows)


def test_mutants_are_of_every_kind_and_differ_from_their_program():
    program = matmul.trace()
    found = shuffled(mutations(program), seed=0)
    assert len({mutation.name for mutation in found}) == len(found) > 200
    kinds = Counter(each.kind for each in found[:40] if each.apply() not in (None, program))
    assert set(kinds) == {"drop", "move", "retarget", "count"} and kinds.total() > 30


def test_launch_mutants_are_faulty_in_every_kind():
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "launch_mutants.py"))
    (unchanged, _), *mutants = benchmark["mutants"](3, 40)
    faulty = {row["kind"] for mutant, row in mutants if benchmark["judge"](mutant)}
    assert benchmark["judge"](unchanged) == "" and faulty == {"grid", "index", "flag", "fence", "scratch"}
