import itertools
import pickle
import re

import ml_dtypes
import numpy as np
import pytest

import cake
from cake.kernels import knn
from cake.kernels.knn import api, recheck, rerank
from cake.kernels.knn.contract import KNN as WORKLOAD
from cake.kernels.knn.op import KNN
from cake.kernels.knn.operands import sample_centre
from cake.kernels.knn.reference import nearest_rows, search_error
from cake.kernels.knn.search import search
from cake.kernels.knn.shortlist import shortlist
from cake.kernels.knn.sieve import Sieve
from cake.kernels.knn.spares import Share
from cake.runtime.arrays import dtype_of
from cake.runtime.compiler import compile_program
from cake.simulate.run import simulate

BF16 = ml_dtypes.bfloat16
DEFERRING = cake.program(target=search.targets, static=search.static)(search.function).with_parameters(
    spread=1, group=2, warps=1
)
SHARING = cake.program(target=search.targets, static=search.static)(search.function).with_parameters(
    defer=False, spares=True, warps=4, loads=4
)
"""Programs of their own, so that what is traced with a patched constant is not found by other tests."""


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def error_of(queries, database, found, metric="l2"):
    queries, database, *found = (each if each.ndim == 3 else each[None] for each in (queries, database, *found))
    wide = queries.astype(np.float64), database.astype(np.float64)
    return search_error(*wide, nearest_rows(*wide, found[1].shape[-1], metric), found, metric)


def assert_exact(queries, database, k, metric="l2"):
    before = queries.tobytes(), database.tobytes()
    distances, indices = found = knn(queries, database, k, metric=metric)
    assert distances.dtype == (np.float64 if queries.dtype == np.float64 else np.float32) and indices.dtype == np.int32
    assert error_of(queries, database, found, metric) < (1e-12 if queries.itemsize == 8 else 5e-6)
    assert before == (queries.tobytes(), database.tobytes())
    return found


@pytest.mark.parametrize(
    ("dtype", "d", "metric"),
    [
        (BF16, 128, "l2"),
        (BF16, 1, "l2"),
        (BF16, 17, "cosine"),
        (np.float16, 96, "dot"),
        (BF16, 768, "l2"),
        (np.float32, 192, "l2"),
        (np.float64, 17, "l2"),
        (np.float64, 6, "cosine"),
        (np.uint8, 136, "l2"),
        (np.int8, 19, "dot"),
    ],
)
@pytest.mark.sweep(every=2)
def test_types_widths_and_metrics(dtype, d, metric):
    queries, database = (normal(rows, d) for rows in (2, 300))
    if np.dtype(dtype).itemsize == 1:
        queries, database = ((each * 1000).astype(np.int64) for each in (queries, database))
    assert_exact(queries.astype(dtype), database.astype(dtype), 10, metric)


@pytest.mark.parametrize("route", KNN.on("sm_90a").routes[3::5], ids=str)
def test_routes(route):
    queries, database = normal(2, 2, 16).astype(BF16), normal(2, 700, 16).astype(BF16)
    found = np.empty((2, 2, 7), np.float32), np.empty((2, 2, 7), np.int32)
    KNN.on("sm_90a").schedule(route)(queries, database, *found, defer=False)
    assert error_of(queries, database, found) < 1e-6


@pytest.mark.parametrize(("target", "dtype", "d"), [("sm_80", BF16, 24), ("sm_120a", np.float32, 264)])
def test_other_targets(monkeypatch, target, dtype, d):
    monkeypatch.setenv("CAKE_TARGET", target)
    assert_exact(normal(2, d).astype(dtype), normal(100, d).astype(dtype), 3)


def test_every_shape_gets_a_route_that_can_run_it():
    for q, m, d, k in itertools.product((1, 10**6), (1024, 10**9), (1, 10**5), (1, 129, 1024)):
        shape = {"B": 1, "Q": q, "M": m, "D": d, "K": k}
        assert k <= rerank.K_PER_WARP * KNN.on("sm_90a").route(shape).parameters["warps"]


@pytest.mark.parametrize("distribution", ["clustered", "duplicated", "distant"])
def test_hard_distributions_with_long_lists(distribution):
    """One multiprocessor leaves four lists of four keys, which spill on adjacent neighbours (U13) and on copies."""
    inputs = WORKLOAD.draw(distribution, {"B": 1, "Q": 3, "M": 900, "D": 16, "K": 12}, seed=1)
    given = [*inputs.values(), np.empty((1, 3, 12), np.float32), np.empty((1, 3, 12), np.int32)]
    search.executable(*given, spread=1, group=2, warps=2, defer=False).simulate(*given, sm_count=1, timing=3)
    assert error_of(*given[:2], given[2:]) < 1e-6


@pytest.mark.parametrize(("dtype", "offset"), [(BF16, 0), (np.float32, 1e4), (np.float64, 1e9)])
def test_the_first_pass_rules_out_most_rows(dtype, offset):
    """Rows that the second pass must not read are changed between the passes into copies of the query."""
    query, database = (normal(1, 1, 32) + offset).astype(dtype), (normal(1, 2000, 32) + offset).astype(dtype)
    wanted = nearest_rows(query.astype(np.float64), database.astype(np.float64), 2000)[1][0, 0]
    frame = (None, None) if dtype is BF16 else (np.empty((1, 32), dtype), np.empty(1, dtype))
    if dtype is not BF16:
        sample_centre(database, *frame)
    keys, found = np.empty((1, 1, 64, 4), np.float32), np.empty((1, 1, 5), np.int32)
    shortlist(query, database, *frame, keys, None, None, group=1)
    database[0, wanted[20:]] = query[0, 0]
    distances = np.empty((1, 1, 5), np.float64 if dtype is np.float64 else np.float32)
    rerank.rerank(query, database, *frame, keys, None, distances, found, *[None] * 6, group=1, warps=1)
    assert found[0, 0].tolist() == wanted[:5].tolist()


def run_deferring(monkeypatch, queries, database, k, **parameters):
    """With four short lists, and every query that has a spilled one deferred. Gives the error."""
    monkeypatch.setattr(rerank, "TRIPS_BEFORE_DEFERRING", 0)
    real = np.float64 if queries.dtype == np.float64 else np.float32
    found = [np.full((*queries.shape[:2], k), -1, dtype) for dtype in (real, np.int32)]
    given = [np.ascontiguousarray(queries), np.ascontiguousarray(database), *found]
    DEFERRING.executable(*given, **parameters).simulate(*given, sm_count=1)
    return error_of(queries, database, found, parameters.get("metric", "l2"))


def hard_rows(kind, rows, d):
    values, sites = normal(1, rows, d), normal(1, 3, d)[:, np.arange(rows) % 3]
    outliers = np.where(np.arange(rows)[:, None] % 7 == 3, 1e9, 1)
    return {
        "tight": lambda: sites + 1e-4 * values,
        "copies": lambda: sites,
        "far": lambda: values + 100,
        "outliers": lambda: values * outliers,
        "scales": lambda: values * np.logspace(-12, 12, d),
        "huge": lambda: values * 1e17,
        "tiny": lambda: values * 1e-15,
        "not finite": lambda: np.where(outliers > 1, np.where(values > 0, np.inf, np.nan), values),
    }[kind]()


KINDS = ["tight", "copies", "far", "outliers", "scales", "huge", "tiny", "not finite"]


@pytest.mark.parametrize(
    ("kind", "dtype", "metric"),
    [
        *((kind, np.float32, "l2") for kind in ("outliers", "scales", "not finite")),
        ("tight", np.float32, "cosine"),
        ("tight", BF16, "dot"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in itertools.product(KINDS, (BF16, np.float32, np.float64), ("l2", "cosine", "dot"))
        ),
    ],
)
def test_deferred_queries(monkeypatch, kind, dtype, metric):
    rows = hard_rows(kind, 260, 12).astype(dtype)
    assert run_deferring(monkeypatch, rows[:, 2:5], rows, 5, metric=metric, copy=True) < 5e-6


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("target", "shape"),
    [("sm_90a", (2, 140, 300, 8, 3)), ("sm_90a", (1, 2, 500, 200, 70)), ("sm_86", (1, 3, 300, 256, 4))],
)
def test_deferred_queries_in_several_blocks_batches_and_steps(monkeypatch, target, shape):
    monkeypatch.setenv("CAKE_TARGET", target)
    batches, q, m, d, k = shape
    rows = (normal(batches, 1, d) + 1e-4 * normal(batches, m, d) + 5 * (np.arange(m)[:, None] % 50 == 0)).astype("f")
    assert run_deferring(monkeypatch, rows[:, :q], rows, k) < 5e-6


@pytest.mark.parametrize(("kind", "away"), [("tight", 1e-5), ("tight", 0.3), ("copies", 0.3)])
def test_the_third_pass_rules_out_most_of_a_cluster(monkeypatch, capsys, kind, away):
    """It counts the true distances taken. The first pass cannot tell the 400 rows of the query's cluster apart."""
    hits = recheck._hits

    def counted(masks):
        for count, *pair in hits(masks):
            cake.show("pairs", count)
            yield count, *pair

    monkeypatch.setattr(recheck, "_hits", counted)
    rows = hard_rows(kind, 1200, 13).astype(np.float32)
    assert run_deferring(monkeypatch, rows[:, :1] + away, rows, 3, loads=4) < 5e-6
    assert 0 < sum(map(int, re.findall(r"pairs =.*?(\d+)\n", capsys.readouterr().out))) < 130


@pytest.mark.parametrize(
    ("kind", "dtype", "d", "most"),
    [
        ("tight", BF16, 32, 400),
        pytest.param("copies", np.uint8, 35, 400, marks=pytest.mark.exhaustive),
        *(pytest.param(kind, BF16, 32, 1200, marks=pytest.mark.exhaustive) for kind in KINDS[2:]),
    ],
)
def test_a_search_with_no_third_pass_sieves_the_rows_in_doubt(monkeypatch, capsys, kind, dtype, d, most):
    """It counts the true distances taken. A third of the 1,200 rows are in the query's cluster."""
    step = Sieve.step

    def counted(*arguments):
        count = step(*arguments)
        with cake.leader():
            cake.show("kept", count)
        return count

    monkeypatch.setattr(Sieve, "step", counted)
    rows = hard_rows(kind, 1200, d)
    rows = (rows * 30 + 128 if dtype is np.uint8 else rows).astype(dtype)
    given = [rows[:, 1:2].copy(), rows, np.empty((1, 1, 3), np.float32), np.empty((1, 1, 3), np.int32)]
    simulate(
        search.trace({"D": d}, dtypes={"queries": dtype_of(rows)}, parameters={"defer": False, "warps": 4, "loads": 4}),
        given,
    )
    assert error_of(*given[:2], given[2:], "l2") < 5e-6
    kept = re.findall(r"kept =.*?(\d+)\n", capsys.readouterr().out)
    assert sum(map(int, kept)) <= most and (kept or most == 1200)


@pytest.mark.parametrize(
    ("kind", "dtype", "d", "metric", "k"),
    [
        ("copies", BF16, 3, "l2", 5),
        *(
            pytest.param(kind, *rest, marks=pytest.mark.exhaustive)
            for kind in ("tight", "not finite")
            for rest in [(BF16, 32, "l2", 5), (np.float16, 8, "cosine", 150), (np.float64, 5, "dot", 5)]
        ),
    ],
)
def test_spare_ctas_share_hard_queries(monkeypatch, capsys, kind, dtype, d, metric, k):
    """Five spares are enough for two of the four queries. The others are kept by their own CTAs."""
    join = Share.join

    def counted(share, *arguments):
        with cake.leader():
            cake.show("shares", share.count)
        return join(share, *arguments)

    monkeypatch.setattr(Share, "join", counted)
    monkeypatch.setattr(rerank, "TRIPS_BEFORE_HANDING_OVER", -(10**6))
    rows = hard_rows(kind, 1400, d).astype(dtype).reshape(2, 700, d)
    real = np.float64 if dtype is np.float64 else np.float32
    given = [rows[:, 2:4].copy(), rows, np.empty((2, 2, k), real), np.empty((2, 2, k), np.int32)]
    SHARING.executable(*given, metric=metric).simulate(*given, sm_count=5)
    assert error_of(*given[:2], given[2:], metric) < 5e-6
    assert sorted(re.findall(r"shares =.*?(\d+)\n", capsys.readouterr().out)) == [*"112222"]


def test_few_queries_get_spare_ctas_in_place_of_a_third_pass():
    def passes(q, m):
        parameters = KNN.on("sm_90a").route({"B": 1, "Q": q, "M": m, "D": 128, "K": 10}).parameters
        return [name for name in ("spares", "defer") if parameters[name]]

    assert passes(16, 10**5) == passes(1, 10**6) == ["spares"] and passes(16, 10**6) == ["defer"]
    assert passes(128, 10**5) == passes(16, 2000) == []


@pytest.mark.exhaustive
def test_the_wait_of_spare_ctas_is_proved():
    from cake.verify import check

    assert check(search.trace(parameters={"defer": False, "spares": True, "warps": 16})).verdict == "proved"


def test_only_many_queries_get_a_copy_and_only_if_it_fits():
    def copies(**changes):
        shape = {"B": 1, "Q": 4096, "M": 10**5, "D": 128, "K": 10, "size": 4, "room": True}
        return KNN.on("sm_90a").route({**shape, **changes}).parameters["copy"]

    assert copies() and copies(size=2, D=3)
    assert not any(copies(**changes) for changes in ({"room": False}, {"Q": 64}, {"size": 2}, {"size": 1, "D": 3}))


def test_far_from_the_origin():  # U15
    database = np.float32([[100, 100], [4, 6], [1, 2], [0, 0]]) + 10000
    distances, indices = knn(database[3:], database, 4)
    assert (indices.tolist(), distances.tolist()) == ([[3, 2, 1, 0]], [[0, 5, 52, 20000]])


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_self_search(metric):  # U17
    points = (normal(6, 17) + 50).astype(np.float32)
    points[4] = points[1]
    distances, indices = knn(points, points, 3, metric=metric)
    assert indices[:, 0].tolist() == [0, 1, 2, 3, 1, 5] and not distances[:, 0].any() and distances.min() == 0


def test_every_row_is_a_tie():
    distances, indices = knn(np.zeros((1, 16), BF16), np.ones((2200, 16), BF16), 20)
    assert indices.tolist() == [list(range(20))] and (distances == 16).all()


def test_the_greatest_k():
    assert_exact(normal(1, 16).astype(BF16), normal(1100, 16).astype(BF16), 1024)


def test_negative_similarities_never_lose_to_padding():  # U1
    assert_exact(abs(normal(2, 96)).astype(np.float16), -abs(normal(130, 96)).astype(np.float16), 3, "dot")


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_float64_beyond_the_range_of_the_first_pass(scale):
    assert_exact(normal(2, 17) * scale, normal(200, 17) * scale, 4)


def test_nan_and_infinity_come_last():
    database = normal(6, 16).astype(BF16)
    database[1, 3], database[4, 0] = np.nan, np.inf
    distances, indices = assert_exact(database[[0, 1]], database, 6)
    assert indices[0, 4:].tolist() == [1, 4] and indices[1].tolist() == [*range(6)] and np.isinf(distances[1]).all()


def test_views_and_pieces(monkeypatch):  # U5
    queries, database = normal(2, 16, 18).astype(BF16).swapaxes(1, 2)[:, ::2], normal(2, 40, 32).astype(BF16)[..., :16]
    monkeypatch.setattr(api, "NEIGHBOURS_AT_ONCE", 64)
    assert_exact(queries, database, 2)


def test_a_matrix_is_an_array_and_a_masked_array_is_refused():
    rows = normal(6, 17)
    with pytest.warns(PendingDeprecationWarning):
        matrix = np.matrix(rows)
    for ours, wanted in zip(knn(matrix[:2], matrix, 3), knn(rows[:2], rows, 3), strict=True):
        assert type(ours) is np.ndarray and np.array_equal(ours, wanted)
    with pytest.raises(TypeError, match="`database` is a masked array"):
        knn(rows, np.ma.masked_less(rows, 0), 3)


def test_no_queries():
    distances, indices = knn(np.zeros((0, 4)), np.zeros((3, 4)), 2)
    assert distances.shape == indices.shape == (0, 2)


@pytest.mark.parametrize(
    ("changes", "problem", "text"),
    [
        ({"database": np.zeros((0, 4))}, ValueError, "from 1 to"),  # U19
        ({"k": 6}, ValueError, "only 5 rows"),  # U19
        ({"k": 1025, "database": np.zeros((2000, 4))}, ValueError, "1024"),  # U20
        ({"k": 0}, ValueError, "from 1"),
        ({"k": 2.0}, TypeError, "integer"),
        ({"metric": "l1"}, ValueError, "cosine"),
        ({"database": np.zeros((5, 3))}, ValueError, "must be"),
        ({"database": np.zeros((1, 5, 4))}, ValueError, "must be"),
        ({"database": np.zeros((5, 4), np.float32)}, TypeError, "one type"),
        ({"queries": np.zeros((2, 4), np.int32)}, TypeError, "float32"),
        ({"queries": None}, TypeError, "None"),
    ],
)
def test_refusals(changes, problem, text):
    with pytest.raises(problem, match=text):
        knn(**{"queries": np.zeros((2, 4)), "database": np.zeros((5, 4)), "k": 1, **changes})


def test_the_error_measure_sees_wrong_answers():
    queries, database = normal(1, 1, 4), normal(1, 8, 4)[:, [0, 0, 1, 2, 3, 4]]
    distances, indices = right = nearest_rows(queries, database, 6)
    later_copy_first = np.choose(indices, [1, 0, 2, 3, 4, 5])
    assert search_error(queries, database, right, right) == 0
    for wrong in ((distances * 1.001, indices), (distances, indices[..., ::-1]), (distances, later_copy_first)):
        assert search_error(queries, database, right, wrong) > 1e-4


def test_it_is_proved_and_compiles_cleanly():
    from cake.verify import check

    program = KNN.on("sm_90a").schedule(KNN.on("sm_90a").fallback).trace({"D": 320}, dtypes={"queries": cake.f32})
    assert check(program).verdict == "proved"
    assert compile_program(program).diagnostics == []


def test_torch_operator_compiles():
    torch = pytest.importorskip("torch")
    import cake.torch_ops  # noqa: F401

    points = torch.randn(3, 16).bfloat16()
    compiled = torch.compile(lambda x: torch.ops.cake.knn(x, x, 2)[1] + 1, fullgraph=True, backend="aot_eager")
    assert compiled(points)[:, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])
def test_gradients_match_autograd(metric):
    torch = pytest.importorskip("torch")
    given = [torch.tensor(normal(2, rows, 6), requires_grad=True) for rows in (2, 5)]
    weights = torch.tensor(normal(2, 2, 3))
    distances, indices = knn(*given, 3, metric=metric)
    queries, database = given[0][:, :, None], given[1][:, None]
    every = {
        "l2": ((queries - database) ** 2).sum(-1),
        "cosine": 1 - torch.cosine_similarity(queries, database, dim=-1),
        "dot": -(queries * database).sum(-1),
    }[metric]
    ours, wanted = (torch.autograd.grad(each, given, weights) for each in (distances, every.gather(-1, indices.long())))
    torch.testing.assert_close(ours, wanted)


def test_compiled_training_on_the_indices_with_distances_for_a_log():
    torch = pytest.importorskip("torch")
    import cake.torch_ops  # noqa: F401

    def step(points):
        distances, indices = torch.ops.cake.knn(points, points, 2)
        return (points - points[indices[:, 1].long()]).square().sum(), distances

    points = torch.tensor(normal(4, 17), requires_grad=True)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    ours, wanted = (torch.autograd.grad(each(points)[0], points) for each in (compiled, step))
    torch.testing.assert_close(ours, wanted)
    assert wanted[0].any()


def test_estimator_matches_scikit_learn():
    theirs = pytest.importorskip("sklearn.neighbors").NearestNeighbors(n_neighbors=3).fit(rows := normal(5, 17))
    from cake.integrations.sklearn_neighbors import NearestNeighbors

    ours = pickle.loads(pickle.dumps(NearestNeighbors(n_neighbors=3).fit(rows)))
    for queries in (None, normal(2, 17).astype(np.float32)):
        np.testing.assert_allclose(ours.kneighbors(queries), theirs.kneighbors(queries), rtol=1e-6)
    graphs = (each.kneighbors_graph(rows[:2] + 1, mode="distance").toarray() for each in (ours, theirs))
    np.testing.assert_allclose(*graphs)
    with pytest.raises(ValueError, match="n_samples_fit = 5"):
        ours.kneighbors(n_neighbors=5)


def test_estimator_passes_the_common_checks():
    checks = pytest.importorskip("sklearn.utils.estimator_checks")
    from cake.integrations.sklearn_neighbors import NearestNeighbors

    results = checks.check_estimator(NearestNeighbors(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 30


def gpu_error(queries, database, k, metric="l2"):
    distances, indices = knn(queries, database, k, metric=metric)
    some = slice(None, None, max(1, queries.shape[1] // 24))
    wide = queries[:, some].double(), database.double()
    found = distances[:, some].double(), indices[:, some].long()
    return search_error(*wide, nearest_rows(*wide, k, metric), found, metric)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "metric", "shape"),
    [
        ("bfloat16", "l2", (2, 300, 70001, 128, 10)),
        ("bfloat16", "l2", (1, 4096, 20000, 128, 64)),
        ("bfloat16", "l2", (1, 5, 9000, 4096, 10)),
        ("bfloat16", "l2", (1, 129, 65537, 3, 10)),
        ("bfloat16", "l2", (1, 40, 50000, 64, 1024)),
        ("bfloat16", "cosine", (1, 100, 30000, 257, 10)),
        ("float16", "dot", (1, 100, 30000, 96, 33)),
        ("float32", "l2", (1, 500, 30000, 192, 10)),
        ("float32", "cosine", (1, 64, 9000, 1536, 5)),
        ("float32", "cosine", (2, 300, 20000, 100, 10)),
        ("float32", "dot", (1, 300, 20000, 100, 10)),
        ("uint8", "l2", (1, 300, 30000, 128, 10)),
        ("bfloat16", "l2", (2, 7, 40000, 128, 10)),
        ("float16", "cosine", (1, 3, 50000, 64, 200)),
        ("float64", "l2", (3, 100, 10000, 17, 100)),
    ],
)
def test_on_gpu(dtype, metric, shape):
    import torch

    for name, distribution in WORKLOAD.inputs.items():
        types = {"database": cake.u8} if dtype == "uint8" else None
        drawn = distribution(cake.Draw(dict(zip("BQMDK", shape, strict=True)), 0, "cuda", types))
        queries, database = (array.to(getattr(torch, dtype)) for array in drawn.values())
        assert gpu_error(queries, database, shape[-1], metric) < 1e-5, name


@pytest.mark.gpu
def test_over_two_billion_elements():  # U10
    import torch

    database = torch.randn((1 << 24) + 1000, 128, device="cuda", dtype=torch.bfloat16)
    rows = [5, 1 << 23, (1 << 24) + 999]
    whole = knn(database[rows], database, 4)
    halves = [knn(database[rows], half, 4)[0] for half in database.chunk(2)]
    assert whole[1][:, 0].tolist() == rows and whole[0].equal(torch.cat(halves, 1).sort().values[:, :4])


@pytest.mark.gpu
def test_in_a_cuda_graph():
    import torch

    import cake.torch_ops  # noqa: F401

    queries, database = (torch.randn(rows, 128, device="cuda", dtype=torch.bfloat16) for rows in (300, 70001))
    torch.ops.cake.knn(queries, database, 10)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        _, indices = torch.ops.cake.knn(queries, database, 10)
    queries.copy_(database[7:307])
    graph.replay()
    assert indices[:, 0].tolist() == list(range(7, 307))


@pytest.mark.parametrize("distribution", [*WORKLOAD.inputs, "all alike", "not finite"])
def test_the_oracle_is_the_same_in_torch_where_a_product_narrows_it(distribution):
    torch = pytest.importorskip("torch")
    drawn = WORKLOAD.draw(
        distribution if distribution in WORKLOAD.inputs else "normal", dict(B=2, Q=9, M=900, D=24, K=30), 0
    )
    queries, database = (drawn[name].astype(np.float64) for name in ("queries", "database"))
    if distribution == "all alike":
        database[:] = database[:, :1]
    if distribution == "not finite":
        database[0, 3, 0], database[1, 5, 0] = np.nan, np.inf
    distances, rows = nearest_rows(torch.from_numpy(queries), torch.from_numpy(database), 30)
    wanted = nearest_rows(queries, database, 30)
    np.testing.assert_array_equal(rows, wanted[1])
    np.testing.assert_allclose(distances, wanted[0], rtol=1e-13)


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("rows", "right"),
    [
        ([1, 3, 0, 2], True),
        ([0, 2, 4, 1], True),
        ([0, 1, 2, 3], True),
        ([3, 1, 0, 2], False),
        ([1, 3, 0, 4], False),
        ([1, 3, 2, 4], False),
    ],
)
def test_nearly_tied_rows_may_swap_but_copies_keep_their_order(library, rows, right):
    array = pytest.importorskip(library).asarray
    queries, database = (
        array(np.zeros((1, 1, 1))),
        array(np.array([1 + 1e-9, -1, 1 + 1e-9, -1, 1 + 1e-9])[None, :, None]),
    )
    found = array(np.ones((1, 1, 4))), array([[rows]])
    assert (search_error(queries, database, nearest_rows(queries, database, 4), found) < 1e-5) == right
