"""How much of Lloyd's work parking spares, counted in NumPy beside Hamerly's bounds. It needs no GPU.

    python benchmarks/lloyd_work.py [--shrink 4]

The work is the pairs of a point and a centroid in eleven assigns, as a share of all pairs. Parking's is rounded up to
whole tiles, and includes its extra passes over the points. Sizes, tiles and those passes are divided by `--shrink`.
"""

import argparse
from collections.abc import Iterator

import ml_dtypes
import numpy as np
import scipy.sparse
from sklearn.datasets import load_digits, load_sample_image

from cake import cdiv
from cake.kernels.kmeans.plan import parking_prices

ASSIGNS = 11
LONG_SHAPES = [(262144, 4096, 512), (1 << 20, 4096, 256), (262144, 16384, 256)]


def data_sets(shrink: int) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    random = np.random.default_rng(0)
    for n, k, d in LONG_SHAPES:
        x, others = (random.standard_normal((rows // shrink, d), np.float32) for rows in (n, k))
        for start, centroids in (("rows", x[: len(others)]), ("random centroids", others)):
            yield f"N={n}, K={k}, D={d}, from {start}", *(each.astype(ml_dtypes.bfloat16) for each in (x, centroids))
    windows = np.lib.stride_tricks.sliding_window_view(load_sample_image("china.jpg"), (10, 10, 3))
    topics = random.standard_normal((2000 // shrink, 768), np.float32)
    embeddings = topics[random.integers(len(topics), size=(1 << 18) // shrink)]
    for name, x, k in (
        ("patches, K=4096", windows.reshape(-1, 300)[::shrink] / np.float32(255), 4096),
        ("digits, K=1024", load_digits().data.astype(np.float32), 1024),
        ("embeddings, K=1024", embeddings + 0.6 * random.standard_normal(embeddings.shape, np.float32), 1024),
    ):
        yield name, x, x[random.choice(len(x), k // shrink, replace=False)]


def nearest_two(x: np.ndarray, centroids: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each point's label, and its least two squared distances less its squared norm."""
    chosen, parts = centroids[among], []
    for first in range(0, len(x), 1024):
        scores = x[first : first + 1024] @ (-2 * chosen.T)
        scores += (chosen * chosen).sum(1)
        places = np.arange(len(scores)), scores.argmin(1)
        least, scores[places] = scores[places], np.inf
        parts.append((np.flatnonzero(among)[places[1]], least, scores.min(1)))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def means(x: np.ndarray, centroids: np.ndarray, labels: np.ndarray, distances: np.ndarray) -> np.ndarray:
    labels, empty = labels.copy(), np.setdiff1d(range(len(centroids)), labels)
    labels[np.argsort(-distances)[: len(empty)]] = empty
    members = scipy.sparse.csr_array((np.ones(len(x), np.float32), (labels, range(len(x)))), (len(centroids), len(x)))
    sizes = members.sum(1)[:, None]
    return np.where(sizes > 0, members @ x / np.maximum(sizes, 1), centroids)


def count(x: np.ndarray, start: np.ndarray, shrink: int) -> tuple[float, float]:
    """The shares of the work that Hamerly's bounds and parking leave."""
    (n, d), k, stored = x.shape, len(start), x.dtype
    width, overhead = (each // shrink for each in parking_prices(d, stored.itemsize).values())
    x, centroids = x.astype(np.float32), start.astype(np.float32)
    squares, shifts, parked = (x * x).sum(1), np.full(k, np.inf), np.zeros(k, bool)
    held, bound, labels, others = np.full(n, -1), np.full(n, np.inf), np.zeros(n, int), np.zeros(n)
    hamerly = parking = wasted = 0.0

    def cost(centroids: int) -> int:
        return cdiv(int(centroids), width) * width

    for done in range(ASSIGNS):
        still = (shifts == 0) & (np.arange(k) > 0)
        parked &= still
        saving = cost(k - parked.sum()) - cost(k - still.sum())
        price = cost(still.sum()) + overhead - saving
        parks = saving * (ASSIGNS - done - 1) > price and wasted + saving >= price
        parked, wasted = (still, 0) if parks else (parked, wasted + saving)

        unsettled = np.linalg.norm(x - centroids[labels], axis=1) >= others - shifts.max()
        labels, least, second = nearest_two(x, centroids, ~parked)
        held[shifts[held] != 0] = -1
        listed = (parks | ((held < 0) & (bound <= least))) & parked.any()
        if listed.any():
            held[listed], bound[listed], _ = nearest_two(x[listed], centroids, parked)
        if parked.any():
            labels, second = np.where(bound < least, held, labels), np.minimum(second, np.maximum(bound, least))
            least = np.minimum(bound, least)
        others = np.where(unsettled, np.sqrt(np.maximum(squares + second, 0)), others - shifts.max())
        hamerly += unsettled.mean()
        parking += (max(cost(k - parked.sum()), overhead / 2) + listed.mean() * (cost(parked.sum()) + overhead)) / k

        moved = means(x, centroids, labels, squares + least).astype(stored).astype(np.float32)
        shifts, centroids = np.linalg.norm(moved - centroids, axis=1), moved
    return hamerly / ASSIGNS, parking / ASSIGNS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=4)
    shrink = parser.parse_args().shrink
    for name, x, start in data_sets(shrink):
        print("{}: Hamerly's bounds {:.0%}, parking {:.0%}".format(name, *count(x, start, shrink)), flush=True)
