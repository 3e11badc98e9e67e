"""k-means a piece at a time, for rows that are larger than the card, sparse, or held by Dask's workers.

The GPU labels each piece and sums it by cluster. The host adds those sums up in the order of the pieces.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from cake.kernels.kmeans.exact import centroid_type
from cake.kernels.kmeans.progress import progress_bar
from cake.kernels.kmeans.starts import PlusPlus, random_rows
from cake.kernels.kmeans.step import Step, lloyd_step
from cake.runtime import arrays
from cake.runtime.arrays import Array
from cake.runtime.rows import Rows, room_bytes

SAMPLED_A_CLUSTER, LEAST_SAMPLE = 256, 1 << 16


class Totals(NamedTuple):
    sums: np.ndarray
    masses: np.ndarray
    inertia: np.ndarray


def first_centroids(
    rows: Rows, k: int, method: str, weights: np.ndarray | None, random: np.random.RandomState, metric: str
) -> np.ndarray:
    """k-means++ reads every row k times, so it is given a random sample that fits on the card."""
    (n, d), dtype = rows.shape, centroid_type(arrays.dtype_of(rows))
    if method == "random":
        return rows.take(random_rows(n, k, weights, random)).astype(dtype.storage)
    size = min(max(SAMPLED_A_CLUSTER * k, LEAST_SAMPLE), max(k, room_bytes() // (2 * d * rows.dtype.itemsize)))
    chosen = np.arange(n) if weights is None or size >= n else np.flatnonzero(weights)
    if size < len(chosen):
        chosen = np.sort(np.random.default_rng(random.randint(2**32)).choice(chosen, size, replace=False))
    sample = arrays.resident(rows.take(chosen)[None])
    centroids = arrays.empty(sample, (1, k, d), dtype)
    PlusPlus(
        sample, None if weights is None else arrays.convert(weights[chosen][None], sample), centroids, random, metric
    ).run(True, None)
    return arrays.to_numpy(centroids)[0]


def lloyd_in_pieces(
    rows: Rows,
    weights: np.ndarray | None,
    centroids: np.ndarray,
    max_iter: int,
    tol: float,
    metric: str,
    progress: bool | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """The labels, centroids, inertia and number of iterations."""
    limit, n_iter = tol * (_variance(rows, centroids.dtype) if tol and metric != "cosine" else 1 / rows.shape[1]), 0
    with progress_bar(max_iter, progress) as advance:
        while n_iter < max_iter:
            before, centroids = centroids, _moved(rows, weights, centroids, metric)
            n_iter += 1
            advance()
            if ((centroids.astype(float) - before.astype(float)) ** 2).sum() <= limit:
                break
    labels, inertia = np.empty(rows.shape[0], np.int32), np.zeros(1)
    last_pass = _of_pieces(rows, ("labels", "inertia"), centroids, metric, weights)
    for start, (found, part) in zip(rows.starts, last_pass, strict=True):
        labels[start : start + len(found)] = found
        inertia += part
    return labels, centroids, inertia[0], n_iter


def _moved(rows: Rows, weights: np.ndarray | None, centroids: np.ndarray, metric: str) -> np.ndarray:
    sums, masses, _ = _totals(rows, weights, centroids, metric)
    if len(empty := np.flatnonzero(masses == 0)):
        for cluster, (point, weight, label) in zip(
            empty, _farthest(rows, weights, centroids, metric, len(empty)), strict=False
        ):
            sums[label] -= weight * point
            masses[label] -= weight
            sums[cluster], masses[cluster] = weight * point, weight
    divisors = np.linalg.norm(sums, axis=1) if metric == "cosine" else masses
    moved, filled = centroids.copy(), (masses > 0) & (divisors > 0)
    moved[filled] = sums[filled] / divisors[filled, None]
    return moved


def _totals(rows: Rows, weights: np.ndarray | None, centroids: np.ndarray, metric: str) -> Totals:
    totals = Totals(np.zeros(centroids.shape), np.zeros(len(centroids)), np.zeros(1))
    for parts in _of_pieces(rows, Totals._fields, centroids, metric, weights):
        for total, part in zip(totals, parts, strict=True):
            total += part
    if not np.isfinite(totals.inertia).all():
        raise ValueError("`x` holds NaN or infinity, or values whose squares overflow")
    return totals


def _farthest(
    rows: Rows, weights: np.ndarray | None, centroids: np.ndarray, metric: str, count: int
) -> list[tuple[np.ndarray, float, int]]:
    """The points that empty clusters take, each with its weight in the sums and its label. It costs another pass."""
    parts = _of_pieces(rows, ("distances", "labels"), centroids, "l2" if metric == "dot" else metric, weights)
    distances, labels = map(np.concatenate, zip(*parts, strict=True))
    distances = distances if weights is None else np.where(weights > 0, distances, 0)
    candidates = np.argpartition(-distances, count - 1)[:count]
    chosen = np.array(
        sorted((row for row in candidates if distances[row] > 0), key=lambda row: (-distances[row], row)), int
    )
    points, shares = rows.take(chosen).astype(float), np.ones(len(chosen)) if weights is None else weights[chosen]
    if metric == "cosine":
        shares = shares / np.maximum(np.linalg.norm(points, axis=1), 1e-12)
    elif metric == "dot" and len(chosen):
        labels[chosen] = _parts(("labels",), centroids, metric, arrays.resident(rows.take(chosen)), None)[0]
    return list(zip(points, shares, labels[chosen], strict=True))


def _variance(rows: Rows, dtype: np.dtype) -> float:
    """The mean variance of a feature, from one pass of distances to the first row."""
    first = rows.take(slice(0, 1)).astype(dtype)
    sums, _, inertia = _totals(rows, None, first, "l2")
    return float(inertia[0] / rows.shape[0] - ((sums / rows.shape[0] - first.astype(float)) ** 2).sum()) / rows.shape[1]


def _of_pieces(
    rows: Rows, names: tuple[str, ...], centroids: np.ndarray, metric: str, weights: np.ndarray | None
) -> Iterator[list[np.ndarray]]:
    """A pass, which gives these fields of each piece's `Step`."""
    return rows.map(partial(_parts, names, rows.shared(centroids), metric), weights)


def _parts(
    names: tuple[str, ...], centroids: Array, metric: str, piece: Array, weights: Array | None
) -> list[np.ndarray]:
    step: Step = lloyd_step(
        piece, None if weights is None else arrays.convert(weights, piece), arrays.convert(centroids, piece), metric
    )
    return [arrays.to_numpy(getattr(step, name)) for name in names]
