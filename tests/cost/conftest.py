import runpy
from functools import cache
from pathlib import Path

import pytest

STUDY = Path(__file__).parents[2] / "benchmarks" / "cost"


@pytest.fixture(autouse=True)
def own_calibrations(tmp_path, monkeypatch):
    monkeypatch.setenv("CAKE_CALIBRATIONS", str(tmp_path / "calibrations"))
    return tmp_path / "calibrations"


@pytest.fixture(scope="session")
def study():
    return cache(lambda name: runpy.run_path(str(STUDY / name)))


@pytest.fixture(scope="session")
def slowed(study):
    return study("slowed.py")["slowed"]
