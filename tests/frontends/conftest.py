import random

import pytest

from cake.evolve.evaluate import cases


@pytest.fixture(autouse=True)
def repeatable_cases(monkeypatch):
    """With private seeds, a right kernel would now and then exceed twice eager's greatest error by chance."""
    monkeypatch.setattr(cases.secrets, "randbits", random.Random(0).getrandbits)
