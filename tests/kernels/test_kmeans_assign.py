import ml_dtypes
import numpy as np
import pytest

from cake.kernels import kmeans_assign
from cake.kernels.kmeans import blackwell, doubts, mma
from cake.kernels.kmeans.assign import assign
from cake.kernels.kmeans.fused import assign_fused
from cake.kernels.kmeans.op import ASSIGN
from cake.simulate.run import simulate

BF16, EXHAUSTIVE = ml_dtypes.bfloat16, pytest.mark.exhaustive
COSINE = {"split": True, "aligned": False, "metric": "cosine"}
TYPES = [BF16, np.float16, np.float32, np.float64]


def true_distances(x, centroids, metric="l2"):
    x, centroids = x.astype(np.float64), centroids.astype(np.float64)
    if metric == "cosine":
        x, centroids = (rows / np.linalg.norm(rows, axis=-1, keepdims=True) for rows in (x, centroids))
    if metric == "dot":
        return -x @ centroids.swapaxes(-1, -2)
    return ((x[..., None, :] - centroids[..., None, :, :]) ** 2).sum(-1)


def assert_nearest(labels, x, centroids, metric="l2"):
    distances = true_distances(x, centroids, metric)
    assert labels.dtype == np.int32 and labels.min() >= 0
    least, chosen = distances.min(-1), np.take_along_axis(distances, labels[..., None], -1)[..., 0]
    np.testing.assert_array_less(chosen - least, 1e-4 * abs(least) + 1e-14)


def drawn(n, k, d, dtype, offset=0):
    rng = np.random.default_rng(d)
    return ((rng.standard_normal((2, rows, d)) + offset).astype(dtype) for rows in (n, k))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "d", [1, 17, 96, 464, *(pytest.param(d, marks=pytest.mark.exhaustive) for d in (192, 768, 1536))]
)
def test_any_dimension_and_type_matches_float64(d, dtype):
    x, centroids = drawn(70, 7, d, dtype)
    assert_nearest(kmeans_assign(x, centroids), x, centroids)


@pytest.mark.parametrize("route", ASSIGN.on("sm_90a").table.routes, ids=str)
def test_every_shipped_route_gives_ties_to_the_lowest_index(route):
    rng = np.random.default_rng(0)
    x, centroids = (rng.integers(-1, 2, (1, rows, 80)).astype(BF16) for rows in (200, 400))
    centroids[:, 200:] = centroids[:, :200]
    labels = np.empty((1, 200), np.int32)
    simulate(ASSIGN.on("sm_90a").schedule(route).trace({"D": 80}), [x, centroids, labels], sm_count=16, timing=1)
    np.testing.assert_array_equal(labels, true_distances(x, centroids).argmin(-1))


@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize("dtype", TYPES)
def test_data_far_from_the_origin(dtype, metric):
    x, centroids = drawn(12, 40, 8, dtype, offset=[30000, *[0] * 7] if np.dtype(dtype).itemsize == 2 else 10000)
    assert_nearest(kmeans_assign(x, centroids, metric=metric), x, centroids, metric)


@pytest.mark.parametrize(
    ("schedule", "d", "parameters"),
    [
        *((assign_fused, 8, {"split": split}) for split in (False, True)),
        *((assign, d, {}) for d in (8, 136, 264)),
        (mma.assign, 8, {}),
        (blackwell.assign, 8, {}),
    ],
    ids=lambda given: getattr(given, "name", str(given)),
)
def test_a_close_rival_is_noticed_wherever_it_lies(schedule, d, parameters):
    """Rounding ties the scores of two centroids, of which the later is nearer."""
    pairs = {0: (0, 1), 9: (2, 10), 23: (3, 4), 40: (5, 133), 70: (6, 2054), 127: (16, 56)}
    centroids, x = np.zeros((1, 2100, d), BF16), np.ones((1, 128, d), BF16)
    for axis, (row, (farther, nearer)) in enumerate(pairs.items()):
        x[0, row] = 0
        x[0, row, axis] = centroids[0, [farther, nearer], axis] = 2.0**15
        centroids[0, [farther, nearer], 7] = 2, 1
    labels = np.empty(x.shape[:2], np.int32)
    simulate(schedule.trace({"D": d}, parameters=parameters), [x, centroids, labels], sm_count=8)
    assert labels[0].tolist() == [pairs[row][1] if row in pairs else 7 for row in range(128)]


@pytest.mark.parametrize("metric", ["cosine", "dot"])
@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_padding_never_beats_negative_similarities(dtype, metric):
    x, centroids = drawn(30, 5, 16, dtype)
    assert_nearest(kmeans_assign(abs(x), -abs(centroids), metric=metric), abs(x), -abs(centroids), metric)


def test_few_float32_points_with_many_centroids():
    x, centroids = drawn(5, 300, 8, np.float32)
    np.testing.assert_array_equal(kmeans_assign(x, centroids), true_distances(x, centroids).argmin(-1))


@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_views_are_like_their_copies_and_neighbouring_memory_is_not_read(dtype):
    wide, centroids = (array[0] for array in drawn(60, 9, 40, dtype))
    wide[:, 33:] = np.nan
    for view in (wide[::2, :16], wide[:, 17:33], wide[::-1, :32:2], wide[:16, :20].T):
        expected = true_distances(view, centroids[:, :16]).argmin(-1)
        np.testing.assert_array_equal(kmeans_assign(view, centroids[:, :16]), expected)


@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_nan_and_infinity_never_win_and_never_leave_the_range(dtype):
    x = np.array([[np.nan] * 8, [np.inf] * 8, [1] * 8], dtype)
    centroids = np.array([[np.nan] * 8, [np.inf] * 8, [5] * 8, [2] * 8], dtype)
    labels = kmeans_assign(x, centroids)
    assert labels[0] == 0 and 0 <= labels[1] < 4 and labels[2] == 3


def test_no_points_give_no_labels():
    assert kmeans_assign(np.ones((0, 4), np.float32), np.ones((2, 4), np.float32)).shape == (0,)


@pytest.mark.parametrize(
    ("x", "centroids", "metric", "problem"),
    [
        (np.ones((4, 3)), np.ones((2, 4)), "l2", ValueError),
        (np.ones((4, 3)), np.ones((0, 3)), "l2", ValueError),
        (np.ones((2, 4, 3)), np.ones((3, 2, 3)), "l2", ValueError),
        (np.ones(3), np.ones(3), "l2", ValueError),
        (np.ones((4, 3)), np.ones((2, 3)), "l1", ValueError),
        (np.ones((4, 3)), np.ones((2, 3), np.float32), "l2", TypeError),
        (np.ones((4, 3), int), np.ones((2, 3), int), "l2", TypeError),
        ([[1.0]], np.ones((1, 1)), "l2", TypeError),
    ],
)
def test_bad_arguments_are_refused(x, centroids, metric, problem):
    with pytest.raises(problem):
        kmeans_assign(x, centroids, metric=metric)


def near_copies(sites, d, *counts):
    """Rows whose scores round to one value for each site."""
    random = np.random.default_rng(0)
    centres = 1000 * random.standard_normal((sites, d))
    centres[:, :4] = 0
    for rows in counts:
        yield (centres[np.arange(rows) % sites] + random.standard_normal((rows, d)) * (np.arange(d) < 4)).astype(BF16)


@pytest.mark.parametrize(
    ("schedule", "d", "parameters", "sites", "unused"),
    [
        (assign_fused, 40, {}, 50, "search_again"),
        (assign_fused, 40, {"split": True, "width": 64}, 13, "search_again"),
        (assign, 40, {}, 13, "search_again"),
        (assign_fused, 40, {}, 8, "nearest_by_warp"),
        (assign_fused, 40, {"split": True}, 2, "nothing"),
        pytest.param(assign_fused, 19, COSINE, 50, "search_again", marks=EXHAUSTIVE),
        pytest.param(blackwell.assign, 40, {}, 50, "nearest_by_warp", marks=EXHAUSTIVE),
    ],
    ids=lambda given: getattr(given, "name", str(given)),
)
def test_rivals_are_settled_by_the_cheapest_search_that_fits(schedule, d, parameters, sites, unused, monkeypatch):
    """Eight sites put all of a point's rivals in one lane, whose shortlist they overflow."""
    wrong = {"search_again": lambda *given: (-7, given[4]), "nearest_by_warp": lambda *given: [-7] * len(given[4])}
    monkeypatch.setattr(doubts, unused, wrong.get(unused), raising=False)
    x, centroids = (rows[None] for rows in near_copies(sites, d, 37, 150))
    labels = np.empty((1, 37), np.int32)
    simulate(schedule.trace({"D": d}, parameters=parameters), [x, centroids, labels], sm_count=8)
    np.testing.assert_array_equal(labels, true_distances(x, centroids, parameters.get("metric", "l2")).argmin(-1))
