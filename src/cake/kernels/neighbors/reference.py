"""The float64 oracle, for NumPy arrays or torch tensors of shape [B, rows, D], and how far an answer is from it."""

from __future__ import annotations

import math
from importlib import import_module
from typing import Any

import numpy as np

from cake.kernels.neighbors.metrics import SHORTEST

PAIRS_AT_ONCE = 1 << 24
TINY = {"l2": 1e-300, "dot": 1e-300, "cosine": 1e-9}
"""What a distance of zero is taken to be when errors are made relative. One minus a cosine cancels even in float64."""


def _library(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else import_module("torch")


def paired_distances(one: Any, other: Any, metric: str) -> Any:
    """Along the last axis of two arrays that broadcast. NaN becomes infinity."""
    with np.errstate(all="ignore"):
        if metric == "l2":
            distances = ((one - other) ** 2).sum(-1)
        elif metric == "dot":
            distances = -(one * other).sum(-1)
        else:
            squares = [(each * each).sum(-1).clip(min=SHORTEST**2) for each in (one, other)]
            distances = (1 - (one * other).sum(-1) / (squares[0] * squares[1]) ** 0.5).clip(min=0)
    distances[distances != distances] = math.inf
    return distances


def nearest_rows(queries: Any, database: Any, k: int, metric: str = "l2") -> tuple[Any, Any]:
    """The distances and indices of the k nearest rows, ties going to the lowest index."""
    library, (batches, m, d) = _library(queries), database.shape
    pairs = PAIRS_AT_ONCE * (16 if getattr(database, "is_cuda", False) else 1)
    step, columns = max(1, pairs // (batches * m * d)), max(1, pairs // (batches * d))
    distances, indices = [], []
    for top in range(0, queries.shape[1], step):
        some = queries[:, top : top + step, None]
        parts = [paired_distances(some, database[:, None, at : at + columns], metric) for at in range(0, m, columns)]
        matrix = library.concatenate(parts, axis=2)
        order = library.argsort(matrix, stable=True)[..., :k]
        distances.append(_take(matrix, order))
        indices.append(order)
    return library.concatenate(distances, axis=1), library.concatenate(indices, axis=1)


def _take(array: Any, index: Any) -> Any:
    return np.take_along_axis(array, index, -1) if isinstance(array, np.ndarray) else array.gather(-1, index)


def search_error(
    queries: Any, database: Any, expected: tuple[Any, Any], found: tuple[Any, Any], metric: str = "l2"
) -> float:
    """The worst relative error of a returned distance, or of the true distance to a returned row.

    It is infinite if an index is out of range or repeated, or if a copy of a row takes the place of an earlier copy.
    """
    (wanted, wanted_rows), (distances, rows), library = expected, found, _library(queries)
    ordered = _take(rows, library.argsort(rows))
    if (rows < 0).any() or (rows >= database.shape[1]).any() or (ordered[..., 1:] == ordered[..., :-1]).any():
        return math.inf
    worst, step = 0.0, max(1, PAIRS_AT_ONCE // (rows.shape[2] * database.shape[2]))
    for batch, base in enumerate(database):
        for top in range(0, rows.shape[1], step):
            some = batch, slice(top, top + step)
            ours, theirs, least = base[rows[some]], base[wanted_rows[some]], wanted[some]
            if ((rows[some] > wanted_rows[some]) & (ours == theirs).all(-1)).any():
                return math.inf
            for given in (paired_distances(queries[some][:, None], ours, metric), distances[some]):
                with np.errstate(all="ignore"):
                    errors = abs(given - least) / (abs(least) + TINY[metric])
                errors[given == least] = 0
                error = float(errors.max())
                worst = math.inf if math.isnan(error) else max(worst, error)
    return worst
