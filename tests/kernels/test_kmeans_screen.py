"""The path through the tensor cores: labels are exact for any data, and few candidates are left to recheck."""

import ml_dtypes
import numpy as np
import pytest

from cake.kernels import kmeans, kmeans_assign
from cake.kernels.kmeans import plan, recheck
from cake.kernels.kmeans.doubts import MOST_SETTLED
from cake.kernels.kmeans.op import ASSIGN
from cake.kernels.kmeans.screen import assign_screened
from cake.runtime.compiler import compile_program
from cake.simulate.run import simulate
from cake.verify import check

N, K, D = 130, 140, 24


def normal(rows, d=D):
    return np.random.default_rng(rows).standard_normal((rows, d))


def around(sites, spread, rows):
    return normal(sites)[np.arange(rows) ** 2 % sites] + spread * normal(rows)


def with_outliers(rows):
    values = normal(rows)
    values[:3] = 1e9 + 1e3 * values[:3]
    return values


KINDS = {
    "normal": normal,
    "offset": lambda rows: normal(rows) + 1e5,
    "beyond f16": lambda rows: normal(rows) * 1e12,
    "below f16": lambda rows: normal(rows) * 1e-12,
    "scales": lambda rows: normal(rows) * np.logspace(-4, 6, D),
    "outliers": with_outliers,
    "tight": lambda rows: around(7, 1e-4, rows),
    "duplicates": lambda rows: around(7, 0, rows),
}


def drawn(kind, dtype=np.float32):
    return (KINDS[kind](rows).astype(dtype) for rows in (N, K))


def nearest(x, centroids):
    distances = ((x[..., None, :].astype(float) - centroids[..., None, :, :].astype(float)) ** 2).sum(-1)
    return np.nan_to_num(distances, nan=np.inf, posinf=np.inf).argmin(-1)


def names(launches):
    return [launch.func.name for launch in launches]


@pytest.mark.parametrize("kind", KINDS)
def test_labels_are_those_of_float64_and_easy_data_leaves_little_doubt(kind):
    x, centroids = drawn(kind)
    labels = np.empty((1, N), np.int32)
    prepare, screen, decide = plan.plan_assign(x[None], centroids[None], labels, "l2").each_time
    prepare(), screen()
    assert (labels < 0).mean() > 0.9 if kind in ("tight", "duplicates") else (labels < 0).mean() < 0.15
    decide()
    np.testing.assert_array_equal(labels[0], nearest(x, centroids))


@pytest.mark.parametrize("target", ["sm_80", pytest.param("sm_120a", marks=pytest.mark.exhaustive)])
def test_other_targets_screen_on_tensor_cores_too(target, monkeypatch):
    monkeypatch.setenv("CAKE_DEVICE", "sim")
    monkeypatch.setenv("CAKE_TARGET", target)
    x, centroids = drawn("tight")
    assert "kmeans-screen" in names(plan.plan_assign(x[None], centroids[None], x[None], "l2").each_time)
    np.testing.assert_array_equal(kmeans_assign(x[:40], centroids), nearest(x[:40], centroids))


def test_rounding_to_f16_never_decides_a_near_tie():
    """Each point is a hair nearer to one of two centroids, which lie in different tiles and words of the masks."""
    centroids = normal(1200, 8).astype(np.float32)
    others = np.argsort(((centroids[:48, None] - centroids) ** 2).sum(-1))[:, 1]
    share = 0.5 + 2e-5 * (-1) ** np.arange(48)[:, None]
    x = (share * centroids[:48] + (1 - share) * centroids[others]).astype(np.float32)
    np.testing.assert_array_equal(kmeans_assign(x, centroids), nearest(x, centroids))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_what_is_not_finite_never_wins():
    x, centroids = drawn("normal")
    x[3], x[4, 0], centroids[0, 1], centroids[130] = np.nan, np.inf, np.nan, np.inf
    np.testing.assert_array_equal(kmeans_assign(x[:8], centroids), nearest(x[:8], centroids))


def test_a_zero_centroid_is_perpendicular_to_everything():
    x, centroids = abs(normal(20)).astype(np.float32), -abs(normal(30)).astype(np.float32)
    x[5], centroids[[7, 9]], centroids[20] = 0, 0, -x[2] * 1e-3
    assert kmeans_assign(x, centroids, metric="cosine").tolist() == [0 if row == 5 else 7 for row in range(20)]


@pytest.mark.parametrize(
    ("dtype", "d"), [(np.uint8, 32), pytest.param(np.int8, 19, marks=pytest.mark.exhaustive), (np.int8, 3)]
)
def test_rows_of_bytes_are_like_their_float32_copies(dtype, d):
    x = np.random.default_rng(d).integers(0, 256, (60, d)).astype(dtype)
    np.testing.assert_array_equal(kmeans_assign(x, x[:20]), nearest(x, x[:20]))
    found, expected = (kmeans(rows, 15, init="random", seed=0, max_iter=1) for rows in (x, x.astype(np.float32)))
    assert found.centroids.dtype == np.float32
    np.testing.assert_array_equal(found.centroids, expected.centroids)
    np.testing.assert_array_equal(found.labels, expected.labels)


@pytest.mark.parametrize("shape", [(1, 101), (5, 20)])
def test_what_does_not_fit_is_labelled_in_pieces(shape, monkeypatch):
    monkeypatch.setattr(plan, "PIECE_BYTES", 4500)
    x = normal(shape[0] * shape[1]).astype(np.float32).reshape(*shape, D)
    centroids, labels = x[:, :15] + np.float32(0.5), np.full(shape, -1, np.int32)
    once, each_time = plan.plan_assign(x, centroids, labels, "l2", plan.Iterations(3, None))
    assert not once and names(each_time).count("kmeans-prepare") > 1
    for launch in each_time:
        launch()
    np.testing.assert_array_equal(labels, nearest(x, centroids))


@pytest.mark.parametrize(
    ("crowded", "route"), [(0, 0), (20, -1), pytest.param(20, 0, marks=pytest.mark.exhaustive)], ids=str
)
def test_a_large_16_bit_assign_hands_only_its_crowded_points_to_the_screen(crowded, route, monkeypatch):
    monkeypatch.setattr(plan, "LEAST_GUARDED", 1)
    monkeypatch.setattr(plan, "_route_in_place", lambda *_: ASSIGN.on("sm_90a").routes[route])
    x, centroids = (
        (normal(2 * rows, 16) / 3 + 100).astype(ml_dtypes.bfloat16).reshape(2, rows, 16) for rows in (100, 80)
    )
    x[:, :crowded] = centroids[:, 40:] = -100
    labels = np.empty((2, 100), np.int32)
    guarded, *screened = plan.plan_assign(x, centroids, labels, "l2").each_time
    guarded()
    doubtful, listed = guarded.args[3:5]
    assert (doubtful[0] > MOST_SETTLED) == bool(crowded) and (listed[:, 0] == crowded).all()
    for launch in screened:
        launch()
    np.testing.assert_array_equal(labels, nearest(x, centroids))


@pytest.mark.parametrize("d", [pytest.param(128, marks=pytest.mark.exhaustive), 784])
def test_it_is_proved_and_neither_spills_nor_serializes(d):
    program = assign_screened.trace({"D": d})
    assert check(program).verdict == "proved" and compile_program(program).diagnostics == []


@pytest.mark.parametrize("kind", ["tight", "duplicates"])
def test_crowded_groups_are_decided_without_subtraction(kind, monkeypatch):
    monkeypatch.setattr(recheck, "nearest_by_subtraction", lambda *_: -7)
    x, centroids = (rows[None] for rows in drawn(kind))
    labels = np.empty((1, N), np.int32)
    simulate(assign_screened.trace({"D": D}), [x, centroids, labels])
    assert (labels == nearest(x, centroids)).mean() > 0.9


@pytest.mark.parametrize("fits", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_lloyd_stays_with_the_screen_once_the_16_bit_kernel_gives_up(fits, monkeypatch):
    monkeypatch.setattr(plan, "PIECE_BYTES", 1 << 20 if fits else 9000)
    monkeypatch.setattr(plan, "LEAST_TRIED_IN_PLACE", 1)
    monkeypatch.setattr(plan, "_route_in_place", lambda *_: ASSIGN.on("sm_90a").routes[-1])
    x = (normal(200) / 3 + 100).astype(ml_dtypes.bfloat16)[None]
    centroids, labels, counts = x[:, :40].copy(), np.empty((1, 200), np.int32), []
    launches = plan.plan_assign(x, centroids, labels, "l2", plan.Iterations(3, None)).each_time
    for start in (normal(40), x[:, :40], x[:, 40:80]):
        centroids[...] = start
        for launch in launches:
            launch()
        counts.append((launches[0].args[3] > MOST_SETTLED).tolist())
        np.testing.assert_array_equal(labels, nearest(x, centroids))
    assert counts == [[False, False], [True, False], [not fits, True]]
