"""Lloyd's assigns skip the centroids that stay still, and give the labels of a search among all."""

import gc

import ml_dtypes
import numpy as np
import pytest

from cake import Schedule
from cake.kernels import kmeans
from cake.kernels.kmeans import parking, plan
from cake.kernels.kmeans.op import ASSIGN
from cake.runtime.compiler import compile_program
from cake.verify import check

BF16, exhaustive = ml_dtypes.bfloat16, pytest.mark.exhaustive


@pytest.fixture
def small_fits_park(monkeypatch):
    for name in ("LEAST_PARKED", "LEAST_PARKED_FROM", "LEAST_TRIED_IN_PLACE", "CENTROIDS_A_BYTE"):
        monkeypatch.setattr(plan, name, 1)
    monkeypatch.setattr(plan, "_route_in_place", lambda *_: ASSIGN.on("sm_90a").routes[-1])


def planned(x, centroids):
    labels, shifts = np.empty(x.shape[:2], np.int32), np.zeros(centroids.shape[:2])
    return labels, shifts, plan.plan_assign(x, centroids, labels, "l2", plan.Iterations(50, shifts))


@pytest.mark.parametrize(
    ("kind", "dtype", "d", "target"),
    [
        ("whole numbers", BF16, 24, "sm_90a"),
        pytest.param("normal", np.float32, 24, "sm_90a", marks=exhaustive),
        pytest.param("normal", BF16, 264, "sm_90a", marks=exhaustive),
        pytest.param("whole numbers", np.float32, 19, "sm_80", marks=exhaustive),
        pytest.param("tight", np.float32, 24, "sm_90a", marks=exhaustive),
        pytest.param("far away", BF16, 24, "sm_90a", marks=exhaustive),
        pytest.param("outliers", np.float32, 24, "sm_90a", marks=exhaustive),
    ],
)
def test_labels_stay_exact_as_centroids_stop_and_move_again(kind, dtype, d, target, small_fits_park, monkeypatch):
    monkeypatch.setenv("CAKE_TARGET", target)
    random, n, k = np.random.default_rng(0), 150, 300
    sites = random.standard_normal((5, d))

    def drawn(rows):
        normal = random.standard_normal((rows, d))
        return {
            "normal": normal,
            "whole numbers": normal.round().clip(-1, 1),
            "tight": sites[random.integers(5, size=rows)] + 1e-4 * normal,
            "far away": normal + 100,
            "outliers": normal * np.where(random.random((rows, 1)) < 0.03, 1e9, 1),
        }[kind].astype(dtype)

    x, centroids = drawn(n)[None], drawn(k)[None]
    labels, shifts, (once, each_time) = planned(x, centroids)
    counts, listed = each_time[0].args[5], each_time[0].args[7]
    for launch in once:
        launch()
    seen = []
    for moving in ([], range(0, k, 5), range(0, k, 7), [3]):
        centroids[0, moving], shifts[:] = drawn(len(moving)), np.isin(range(k), moving)
        for launch in each_time:
            launch()
        distances = ((x[0, :, None].astype(float) - centroids[0].astype(float)) ** 2).sum(-1)
        if kind == "outliers":  # From so far, float32 tells no two centroids apart.
            np.testing.assert_allclose(distances[range(n), labels[0]], distances.min(1), rtol=1e-6)
        else:
            np.testing.assert_array_equal(labels[0], distances.argmin(1))
        seen.append((counts[parking.PARKED, 0], listed[0, 0]))
    parked, searching = zip(*seen, strict=True)
    assert parked[:3] == (0, 240, 206) and searching[0] == 0 and 0 < searching[2] < n // 3
    assert searching[1] < n if dtype is BF16 and d <= 256 else searching[1] == n  # In place, only the doubtful are.


@exhaustive
def test_a_fit_has_the_same_bits_with_and_without_parking(request):
    x = np.random.default_rng(0).standard_normal((400, 32)).astype(BF16)
    wanted = kmeans(x, 200, init=x[:200], max_iter=5, tol=0)
    request.getfixturevalue("small_fits_park")
    found = kmeans(x, 200, init=x[:200], max_iter=5, tol=0)
    assert found.centroids.tobytes() == wanted.centroids.tobytes() and (found.labels == wanted.labels).all()


@exhaustive
@pytest.mark.parametrize(("dtype", "d"), [(BF16, 256), (np.float32, 768)])
def test_every_launch_is_proved_and_neither_spills_nor_serializes(dtype, d, small_fits_park):
    x = np.zeros((1, 300, d), dtype)
    *_, (once, each_time) = planned(x, x)
    for executable in {launch.func.executable(*launch.args, **launch.keywords) for launch in once + each_time}:
        assert check(executable.program).verdict == "proved", executable.program.name
        assert compile_program(executable.program).diagnostics == []


@exhaustive
def test_a_fit_that_parks_queues_the_same_launches_again(small_fits_park, fake, monkeypatch):
    """The stand-in card checks their arguments: alignment, overlap and tensor maps."""
    for schedule in [each for each in gc.get_objects() if type(each) is Schedule]:
        for name in ("_runners", "_planners", "_executables"):
            monkeypatch.setattr(schedule, name, {})
    x, counts = np.zeros((301, 24), BF16), []
    for _ in range(2):
        kmeans(x, 35, init=x[:35], max_iter=3)
        counts.append([launch.name for launch in fake.launches])
        fake.launches.clear()
    assert counts[0] == counts[1] and counts[0].count("cake_kmeans_join_sides") == 2
    monkeypatch.setenv("CAKE_STREAM_MIB", "0.01")
    assert kmeans(x, 35, init=x[:35], max_iter=2).labels.shape == (301,) and fake.release_threshold == 0
