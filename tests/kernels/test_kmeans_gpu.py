import numpy as np
import pytest

from cake.kernels import kmeans, kmeans_assign
from cake.kernels.kmeans import plan

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype, generator=torch.Generator("cuda").manual_seed(sum(shape)))


def assert_nearest(labels, x, centroids, metric="l2"):
    x, centroids = x.double(), centroids.double()
    if metric == "cosine":
        x, centroids = (rows / rows.norm(dim=-1, keepdim=True) for rows in (x, centroids))
    origin = centroids[..., :1, :]
    distances = torch.cdist(x - origin, centroids - origin).square()
    chosen = distances.gather(-1, labels.long()[..., None])[..., 0]
    assert (chosen <= distances.amin(-1) * (1 + 1e-4) + 1e-12 * distances.amax(-1)).all()


@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize("d", [17, 96, 1536])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_near_and_far_from_the_origin(dtype, d, metric):
    x, centroids = normal(2, 1000, d, dtype=dtype), normal(2, 200, d, dtype=dtype)
    for offset in (0, 30, 10000):
        x[..., ::4] += offset
        centroids[..., ::4] += offset
        assert_nearest(kmeans_assign(x, centroids, metric=metric), x, centroids, metric)


@pytest.mark.parametrize(("n", "k"), [(60000, 512), (500, 8000)])
def test_a_few_doubtful_points_among_many(n, k):
    x, centroids = normal(n, 128), normal(k, 128)
    x[::64, 0] = centroids[::8, 0] = 10000
    assert_nearest(kmeans_assign(x, centroids), x, centroids)


def test_a_batch_of_65536_small_problems():
    x = normal(65536, 16, 8, dtype=torch.float32)
    x[:, 8:] += 100
    found = kmeans(x, 2, seed=0)
    assert (found.labels[:, :8] != found.labels[:, 8:9]).all()
    assert (found.labels[:, 8:] == found.labels[:, 8:9]).all()


def test_data_that_fills_most_of_the_card():
    """It also has more than 2^31 elements."""
    torch.cuda.empty_cache()
    x = normal(int(0.6 * torch.cuda.mem_get_info()[0]) // 256, 128)
    x[-1000:] += 50
    torch.cuda.reset_peak_memory_stats()
    found = kmeans(x, 4, init=x[[0, 1, 2, -1]], max_iter=2)
    assert torch.cuda.max_memory_allocated() < 1.1 * x.nbytes
    assert (found.labels[-1000:] == 3).all() and (found.labels[:-1000] < 3).all()
    torch.testing.assert_close(found.centroids[3], x[-1000:].double().mean(0).bfloat16())
    del x, found
    torch.cuda.empty_cache()


def test_the_same_seed_gives_the_same_bits_and_numpy_agrees():
    x = normal(200000, 24, dtype=torch.float32)
    first, again, on_host = (
        kmeans(given, 1500, init="random", seed=1, max_iter=4) for given in (x, x, x.cpu().numpy())
    )
    assert torch.equal(first.centroids, again.centroids) and first.inertia == again.inertia
    np.testing.assert_array_equal(first.centroids.cpu().numpy(), on_host.centroids)


def test_lloyd_runs_in_a_cuda_graph_so_it_never_waits():
    from cake.torch_ops import lloyd

    x, graph = normal(2, 5000, 128), torch.cuda.CUDAGraph()
    compiled = torch.compile(lambda x: lloyd(x, x[:, :50], 3), fullgraph=True, backend="aot_eager")
    compiled(x)
    with torch.cuda.graph(graph):
        found = compiled(x)
    x.copy_(x.flip(1))
    graph.replay()
    expected = kmeans(x, 50, init=x[:, :50], max_iter=3, tol=0)
    assert all(map(torch.equal, found, expected[:3]))


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_seeding_runs_in_a_cuda_graph_too(init):
    x, graph = normal(5000, 24, dtype=torch.float32), torch.cuda.CUDAGraph()
    kmeans(x, 50, init=init, seed=0, max_iter=3, tol=0)
    with torch.cuda.graph(graph):
        found = kmeans(x, 50, init=init, seed=0, max_iter=3, tol=0)
    x.copy_(x.flip(0))
    graph.replay()
    expected = kmeans(x, 50, init=init, seed=0, max_iter=3, tol=1e-30)
    assert all(map(torch.equal, found[:3], expected[:3]))


@pytest.mark.parametrize("d", [2, 24, 100, 784, 4096])
@pytest.mark.parametrize("kind", ["tight", "duplicates", "scales", "outliers"])
def test_hard_float32_data_gets_the_labels_of_plain_subtraction(kind, d):
    x = normal(20000, d, dtype=torch.float32)
    sites = x[torch.arange(len(x)) % 9]
    scales = torch.logspace(-4, 8, d, device="cuda")
    x = {"tight": sites + 1e-4 * x, "duplicates": sites, "scales": (x + 20) * scales, "outliers": x}[kind]
    if kind == "outliers":
        x[::500] *= 1e12
    centroids = x[::57].contiguous()
    labels = kmeans_assign(x, centroids).long()
    distances = torch.cdist(x[:2000].double(), centroids.double(), compute_mode="donot_use_mm_for_euclid_dist")
    least, first = distances.min(-1)
    assert (distances.gather(-1, labels[:2000, None])[:, 0] <= least * (1 + 1e-6)).all()
    assert kind != "duplicates" or torch.equal(labels[:2000], first)


@pytest.mark.parametrize("offset", [0, 100])
@pytest.mark.parametrize(("n", "k", "d"), [(140000, 512, 128), (8192, 4096, 512)])
def test_a_large_16_bit_assign_is_exact_whichever_kernel_finishes_it(n, k, d, offset):
    x, centroids = normal(n, d) + offset, normal(k, d) + offset
    assert_nearest(kmeans_assign(x, centroids), x, centroids)


def test_bytes_are_never_copied_whole():
    x = torch.randint(256, (1 << 22, 128), dtype=torch.uint8, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = kmeans(x, 256, init=x[:256], max_iter=2, tol=0)
    assert torch.cuda.max_memory_allocated() - before < 0.5 * x.nbytes
    assert_nearest(found.labels[-50000:], x[-50000:], found.centroids)


@pytest.mark.parametrize(
    ("n", "k", "d", "dtype", "offset"),
    [
        (131072, 16384, 256, torch.bfloat16, 0),
        (131072, 16384, 256, torch.bfloat16, 30),
        (262144, 4096, 512, torch.bfloat16, 0),
        (300001, 5000, 387, torch.float32, 30),
    ],
    ids=str,
)
def test_a_long_fit_from_random_centroids_is_the_same_with_and_without_parking(n, k, d, dtype, offset, monkeypatch):
    x, start = normal(n, d, dtype=dtype) + offset, normal(k, d, dtype=dtype) + offset
    found, again = (kmeans(x, k, init=start, max_iter=8, tol=0) for _ in range(2))
    assert torch.equal(found.centroids, again.centroids) and torch.equal(found.labels, again.labels)
    assert_nearest(found.labels[::16], x[::16], found.centroids)
    monkeypatch.setattr(plan, "LEAST_PARKED", 1 << 60)
    torch.testing.assert_close(found.inertia, kmeans(x, k, init=start, max_iter=8, tol=0).inertia, rtol=1e-4, atol=0)


@pytest.mark.parametrize(("n", "k"), [(2048, 4096), (16384, 1024), (70000, 512), (300000, 1024)])
@pytest.mark.parametrize(("sites", "spread"), [(24, 0.02), (300, 0.002), (2, 0.001), (7, 0), (3, 0.005)])
def test_16_bit_points_with_few_or_many_rivals(n, k, sites, spread):
    x, centroids = (normal(sites, 128)[torch.arange(rows) % sites] + spread * normal(rows, 128) for rows in (n, k))
    assert_nearest(kmeans_assign(x, centroids), x, centroids)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_streamed_fit_is_the_resident_one(pinned, monkeypatch):
    x = normal(1 << 22, 128, dtype=torch.float32).round()
    wanted, host = kmeans(x, 32, init=x[:32], max_iter=3, tol=0), x.cpu()
    monkeypatch.setenv("CAKE_STREAM_MIB", "1024")
    found = kmeans(host.pin_memory() if pinned else host, 32, init=host[:32], max_iter=3, tol=0)
    assert torch.equal(found.centroids, wanted.centroids.cpu()) and torch.equal(found.labels, wanted.labels.cpu())
