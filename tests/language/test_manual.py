import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from cake import Schedule
from cake.verify import check

ROOT = Path(__file__).parents[2]


def test_the_language_manuals_schedule_is_proved_and_right(tmp_path):
    page = ROOT.joinpath("docs/language.md").read_text()
    source = tmp_path / "manual.py"
    source.write_text(page.split("```python\n")[1].split("```")[0])
    matmul = runpy.run_path(str(source))["matmul"]
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, (rows, 72)).astype(ml_dtypes.bfloat16) for rows in (130, 150))
    out = np.empty((130, 150), ml_dtypes.bfloat16)
    matmul(a, b, out)
    np.testing.assert_array_equal(out.astype(float), a.astype(float) @ b.astype(float).T)
    assert check(matmul.trace()).verdict == "proved"


@pytest.mark.parametrize("tutorial", sorted(ROOT.glob("examples/tutorials/*.py")), ids=lambda path: path.stem)
def test_each_tutorial_runs_and_its_schedules_are_proved(tutorial):
    defined = runpy.run_path(str(tutorial), run_name="__main__").values()
    assert {check(each.trace()).verdict for each in defined if isinstance(each, Schedule)} == {"proved"}
