import gc
import json
import os
import shutil
import tempfile
from collections import Counter
from typing import Any, NamedTuple

import pytest

# Before NumPy is imported: the simulator's small products are slower on several threads.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
# Tracing and simulating make millions of small objects, and by default the collector walks them all again and again.
gc.set_threshold(200_000, 20, 20)
pytest_plugins = ["stand_in_driver", "stand_in_ncu"]


def pytest_configure(config):
    os.environ["CAKE_TABLES"] = os.devnull  # Tables that the developer has tuned would change the routes.
    os.environ.setdefault("CAKE_VERIFY", "off")  # Tests that want a verdict ask for it.
    if "CAKE_CACHE_DIR" not in os.environ:
        os.environ["CAKE_CACHE_DIR"] = directory = tempfile.mkdtemp(prefix="cake-tests-")
        config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if (sweep := item.get_closest_marker("sweep")) and not item.get_closest_marker("exhaustive"):
            if seen[item.function] % sweep.kwargs["every"]:
                item.add_marker("exhaustive")
            seen[item.function] += 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from cake.runtime.device import gpu_available, why_no_gpu

        if not gpu_available():
            pytest.skip(f"needs a GPU: {why_no_gpu()}")


@pytest.fixture(autouse=True)
def _device(request, monkeypatch):
    """A test marked `gpu` never falls back to the simulator. Others use it, unless CAKE_DEVICE says otherwise."""
    gpu = request.node.get_closest_marker("gpu")
    monkeypatch.setenv("CAKE_DEVICE", "cuda" if gpu else os.environ.get("CAKE_DEVICE", "sim"))


class Finished(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self) -> Any:
        return json.loads(self.out)


@pytest.fixture
def cli(capfd):
    """Runs `cake ARGUMENTS...` in this process."""
    from cake.cli import run

    def invoke(*arguments):
        capfd.readouterr()
        status = run([str(argument) for argument in arguments])
        return Finished(status, *capfd.readouterr())

    return invoke
