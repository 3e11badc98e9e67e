import ml_dtypes
import numpy as np
import pytest
import sklearn.cluster
from sklearn.datasets import load_digits
from sklearn.utils.estimator_checks import parametrize_with_checks

from cake.kernels import kmeans
from cake.kernels.kmeans.lloyd import inertia_of
from cake.kernels.kmeans.relocate import relocate_empty
from cake.kernels.kmeans.step import lloyd_step
from cake.kernels.kmeans.update import update
from cake.simulate.run import simulate
from cake.sklearn import KMeans

DIGITS = np.ascontiguousarray(load_digits().data[:150, 16:32]) + np.random.default_rng(0).random((150, 16))
WEIGHTS = np.random.default_rng(1).integers(0, 4, 150) / 2


def column(*values):
    return np.array(values, np.float32)[:, None]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sample_weight": WEIGHTS},
        {"tol": 0.05},
        {"max_iter": 1},
        {"init": "random", "max_iter": 2},
        {"init": "random", "max_iter": 2, "sample_weight": WEIGHTS},
        {"init": np.vstack([DIGITS[:3], DIGITS[:1] + 1000])},
    ],
    ids=["defaults", "weights", "tol", "max_iter", "random", "random by weight", "empty cluster"],
)
def test_it_takes_the_same_steps_as_scikit_learn(options):
    found = kmeans(DIGITS, 4, seed=3, **options)
    settings = {name: value for name, value in options.items() if name != "sample_weight"}
    expected = sklearn.cluster.KMeans(4, n_init=1, random_state=3, **settings).fit(
        DIGITS, None, options.get("sample_weight")
    )
    np.testing.assert_array_equal(found.labels, expected.labels_)
    np.testing.assert_allclose(found.centroids, expected.cluster_centers_, rtol=1e-10)
    assert (found.inertia, found.n_iter) == (pytest.approx(expected.inertia_, rel=1e-10), expected.n_iter_)


def test_empty_clusters_take_the_farthest_points_in_turn():
    x = np.zeros((1100, 32), np.float32)
    x[[5, 517, 1029, 40, 41], 31] = 9, 8, 7, 6, 100
    weights, centroids = (np.arange(1100) != 41).astype(np.float32), np.zeros((1, 5, 32), np.float32)
    update(x[None], np.zeros((1, 1100), np.int32), weights[None], None, centroids, np.empty((1, 5)), few_clusters=True)
    assert centroids[0, :, 31].tolist() == [0, 9, 8, 7, 6]


@pytest.mark.parametrize(
    ("n", "k", "spread"),
    [
        (30, 40, True),
        *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in [(700, 600, True), (4000, 300, False)]),
    ],
    ids=["too few points", "several rounds", "far points in few threads"],
)
def test_many_empty_clusters_take_points_by_distance_and_then_by_index(n, k, spread):
    random = np.random.default_rng(0)
    x, labels = random.integers(-9, 9, (1, n, 2)).astype(np.float32), random.choice([3, 17], (1, n)).astype(np.int32)
    distances = random.integers(0, 40, (1, n)).astype(np.float32)
    if not spread:
        distances[0, np.arange(n) % 512 < 200] += 50
    starts = np.searchsorted(np.sort(labels[0]), np.arange(k + 1)).astype(np.int32)[None]
    farthest = np.argsort(-distances[0], kind="stable")[: min(k - 2, np.count_nonzero(distances))]
    moved = labels[0].copy()
    moved[farthest] = np.setdiff1d(range(k), labels)[: len(farthest)]

    def totals(labels):
        members = (labels == np.arange(k)[:, None]).astype(float)
        return members @ x, members.sum(1)[None]

    sums, masses = totals(labels)
    relocate_empty(x, labels, None, starts, np.ones(1, np.int32), distances, sums, masses)
    for found, wanted in zip((sums, masses), totals(moved), strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_the_inertia_of_long_rows(metric):
    x = np.random.default_rng(0).standard_normal((1, 45, 131))
    centre, lengths = x[:, :1], np.linalg.norm(x, axis=-1)
    expected = (x - centre) ** 2 if metric == "l2" else 1 - (x * centre).sum(-1) / lengths / lengths[0, 0]
    assert inertia_of(x, centre, np.zeros((1, 45), np.int32), None, metric)[0] == pytest.approx(expected.sum())


def test_steps_on_pieces_add_up_to_an_iteration():
    steps = [lloyd_step(DIGITS[rows], WEIGHTS[rows], DIGITS[:4]) for rows in (slice(0, 99), slice(99, 150))]
    sums, masses, inertia = (sum(getattr(step, part) for step in steps) for part in ("sums", "masses", "inertia"))
    expected = kmeans(DIGITS, 4, init=DIGITS[:4], max_iter=1, sample_weight=WEIGHTS).centroids
    np.testing.assert_allclose(sums / masses[:, None], expected, rtol=1e-12)
    assert inertia[0] == pytest.approx(((DIGITS[:, None] - DIGITS[:4]) ** 2).sum(-1).min(-1) @ WEIGHTS)


@pytest.mark.parametrize("progress", [True, None])
def test_progress_is_shown_if_asked_for_but_not_in_a_log(progress, capsys):
    kmeans(column(0, 1, 10, 11), 2, init=column(0, 1), max_iter=2, progress=progress)
    assert ("2/2" in capsys.readouterr().err) == bool(progress)


def test_one_dimension():
    assert kmeans(column(0, 1, 10, 11), 2, init=column(0, 10)).centroids.tolist() == [[0.5], [10.5]]


def test_weights_are_not_normalized():
    found = kmeans(column(0, 2), 1, sample_weight=np.array([3, 3]))
    assert (found.centroids.tolist(), found.inertia) == ([[1]], 6)


def test_fewer_distinct_points_than_clusters():
    found = kmeans(column(0.1, 0.1, 0.1, 7, 7), 4, seed=0)
    assert found.inertia == 0 and set(found.centroids[:, 0]) == {np.float32(0.1), 7}


def test_float32_far_from_the_origin_is_as_good_as_float64():
    x = (DIGITS + 1e5).astype(np.float32)
    single, double = (kmeans(x.astype(dtype), 4, init=x[:4], max_iter=2) for dtype in (np.float32, np.float64))
    np.testing.assert_array_equal(single.labels, double.labels)
    assert single.inertia == pytest.approx(double.inertia, rel=1e-4)


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_a_seed_repeats_and_each_problem_of_a_batch_is_as_if_alone(init):
    x = DIGITS.reshape(2, 75, 16).astype(ml_dtypes.bfloat16)
    before = x.copy()
    together = kmeans(x, 3, init=init, seed=5, tol=0.03)
    for at in range(2):
        alone = kmeans(x[at], 3, init=init, seed=5, tol=0.03)
        assert alone.centroids.tobytes() == together.centroids[at].tobytes()
        assert alone.inertia == together.inertia[at]
    assert x.tobytes() == before.tobytes()


def test_cosine_clusters_directions():
    x = np.array([[100, 0], [0.6, 0.8], [-3, 0], [0, 0]], np.float32)
    found = kmeans(x, 2, init=x[[0, 2]], metric="cosine")
    np.testing.assert_allclose(found.centroids, [np.array([2, 1]) / 5**0.5, [-1, 0]], rtol=1e-6)
    assert found.inertia == pytest.approx(2 * (1 - 2 / 5**0.5) + 1)


def test_dot_assigns_by_the_greatest_product():
    found = kmeans(column(1, 3, -2), 2, init=column(9, -1), metric="dot")
    assert (found.centroids.tolist(), found.inertia) == ([[2], [-2]], -12)


@pytest.mark.parametrize(
    ("n", "k", "d", "timing"),
    [(900, 3, 150, "late"), (600, 40, 3, 0), pytest.param(3300, 1100, 1, 0, marks=pytest.mark.exhaustive)],
)
def test_the_update_sums_across_chunks_runs_and_ranges(n, k, d, timing):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((1, n, d), np.float32), rng.random((1, n), np.float32)
    labels = np.maximum(rng.permutation(n) % (3 * k) - 2 * k, 0).astype(np.int32)[None]
    centroids, shifts = np.zeros((1, k, d), np.float32), np.empty((1, k))
    program = update.trace(
        {"D": d}, dtypes={"finished": None}, parameters={"few_clusters": k == 40, "many_problems": k == 3}
    )
    simulate(program, [x, labels, weights, centroids, shifts], timing=timing)
    means = [np.average(x[labels == c].astype(float), 0, weights[labels == c]) for c in range(k)]
    np.testing.assert_allclose(centroids[0], means, rtol=1e-6)
    np.testing.assert_allclose(shifts[0], np.square(means).sum(-1), rtol=1e-6)


@pytest.mark.parametrize(
    ("x", "n_clusters", "options", "words"),
    [
        (column(0, 1), 8, {}, "number of points"),
        (column(0, 1), 0, {}, "n_clusters"),
        (column(0, np.nan), 1, {}, "NaN"),
        (column(0, np.inf), 1, {"tol": 0}, "infinity"),
        (column(0, 1), 1, {"init": column(np.nan)}, "NaN"),
        (column(0, 1), 1, {"init": column(0, 1)}, "holds 2"),
        (column(0, 1), 1, {"init": "best"}, "init"),
        (column(0, 1), 1, {"sample_weight": np.array([1, -1])}, "negative"),
        (column(0, 1), 1, {"sample_weight": np.zeros(2)}, "zero"),
        (column(0, 1), 1, {"sample_weight": np.ones(3)}, "shape"),
        (column(0, 1), 1, {"tol": -1}, "tol"),
        (column(0, 1), 1, {"max_iter": 0}, "max_iter"),
        (column(), 1, {}, "nothing"),
    ],
)
def test_bad_arguments_are_refused(x, n_clusters, options, words):
    with pytest.raises(ValueError, match=words):
        kmeans(x, n_clusters, **options)


@parametrize_with_checks(
    [KMeans(2, max_iter=1)],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": "shuffled rows draw other seeds, as in scikit-learn's KMeans"
        for kind in ("dense", "sparse")
    },
)
@pytest.mark.sweep(every=5)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_a_tolerance_of_zero_still_stops_when_nothing_moves():
    points = np.repeat(np.eye(2, 8, dtype=np.float32), 5, axis=0)
    assert KMeans(2, tol=0, random_state=0).fit(points).n_iter_ <= 2


def test_the_estimator_answers_like_scikit_learns():
    ours, theirs = (
        cls(3, n_init=2, max_iter=2, random_state=0).fit(DIGITS) for cls in (KMeans, sklearn.cluster.KMeans)
    )
    for method in ("predict", "transform", "score"):
        np.testing.assert_allclose(getattr(ours, method)(DIGITS + 1), getattr(theirs, method)(DIGITS + 1))


def test_the_operators_compile_into_one_graph():
    torch = pytest.importorskip("torch")
    from cake import torch_ops

    def step(x):
        _, centroids, inertia = torch_ops.lloyd(x, x[:2], 1)
        return torch.ops.cake.kmeans_assign(x + 5, centroids), inertia * 2

    labels, doubled = torch.compile(step, fullgraph=True, backend="aot_eager")(torch.tensor(column(0, 10, 1, 11)))
    assert (labels.tolist(), doubled.item()) == ([0, 1, 1, 1], 2)


def test_kmeans_compiles_with_its_own_seeding_and_stopping():
    torch = pytest.importorskip("torch")
    x = torch.tensor(column(0, 10, 1, 11, 5))
    compiled = torch.compile(lambda x: kmeans(x, 2, init="random", seed=1), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), kmeans(x, 2, init="random", seed=1))


@pytest.mark.parametrize("target", ["sm_80"])
def test_other_targets_reach_the_same_clusters(target, monkeypatch):
    x = DIGITS[:60].astype(np.float16)
    expected = kmeans(x, 3, seed=0, max_iter=1)
    monkeypatch.setenv("CAKE_DEVICE", "sim")
    monkeypatch.setenv("CAKE_TARGET", target)
    np.testing.assert_array_equal(kmeans(x, 3, seed=0, max_iter=1).centroids, expected.centroids)
