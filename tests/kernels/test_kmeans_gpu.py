import numpy as np
import pytest

from cake.kernels import kmeans, kmeans_assign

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
    found = kmeans(x, 2, init=x[[0, -1]], max_iter=2)
    assert torch.cuda.max_memory_allocated() < 1.1 * x.nbytes
    assert found.labels[-1000:].all() and not found.labels[:-1000].any()
    torch.testing.assert_close(found.centroids[1], x[-1000:].double().mean(0).bfloat16())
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
