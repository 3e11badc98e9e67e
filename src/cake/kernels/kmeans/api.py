"""`cake.kernels.kmeans_assign`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from cake.dispatch.functions import operator
from cake.ir.dtypes import i32
from cake.kernels.kmeans.exact import Point, centroid_type
from cake.kernels.kmeans.plan import plan_assign
from cake.runtime import arrays
from cake.runtime.arrays import Array
from cake.runtime.rows import like_host, needs_pieces, rows_of, stand_in
from cake.runtime.schedule import compile_together

METRICS = ("l2", "cosine", "dot")
MOST_ROWS = 2**31 - 2**24
"""Rows are counted in 32 bits, with room for a tile past the last. Their offsets are 64-bit."""


def _allocate(x: Array, centroids: Array, *, metric: str = "l2") -> Array:
    check_points(x, metric)
    arrays.check(x=x, centroids=centroids)
    check_centroids("centroids", x, centroids)
    if arrays.dtype_of(centroids) not in (dtype := arrays.dtype_of(x), centroid_type(dtype)):
        advice = "they must have one type" if dtype.is_float else f"`centroids` must be float32 or {x.dtype}"
        raise TypeError(f"`x` is {x.dtype} but `centroids` is {centroids.dtype}: {advice}")
    return arrays.empty(x, x.shape[:-1], i32)


@operator(_allocate)
def kmeans_assign(x: Array, centroids: Array, *, metric: str = "l2") -> Array:
    """The int32 index of each point's nearest centroid, for `x` of shape [(B,) N, D] and `centroids` [(B,) K, D].

    Both are bf16, f16, float32, float64, uint8 or int8; rows of bytes may also have float32 centroids. `metric` is
    `l2`, `cosine` or `dot` (the greatest product is nearest). Exact ties go to the lowest index. A distance that is NaN
    or infinite is never the least; a point with no other gets 0.
    """
    if needs_pieces(x):
        _allocate(stand_in(x), stand_in(centroids), metric=metric)
        return assign_in_pieces(partial(kmeans_assign, metric=metric), x, arrays.to_numpy(centroids))
    labels = _allocate(x, centroids, metric=metric)
    if 0 in labels.shape:
        return labels
    points, centres = (arrays.resident(_rows(batched(rows, 3))) for rows in (x, centroids))
    if arrays.on_gpu(points) == arrays.on_gpu(x):
        assign_into(points, centres, batched(labels, 2), metric)
        return labels
    assign_into(points, centres, found := arrays.empty(points, points.shape[:2], i32), metric)
    return arrays.convert(found, x).reshape(labels.shape)


def assign_in_pieces(assign: Callable[[Array, Array], Array], x: Array, centroids: np.ndarray) -> Array:
    if x.ndim == 3:
        return like_host(
            np.stack([arrays.to_numpy(assign_in_pieces(assign, *pair)) for pair in zip(x, centroids, strict=True)]), x
        )
    rows = rows_of(x)
    labels = np.empty(rows.shape[0], np.int32)
    for start, found in zip(rows.starts, rows.map(partial(_labels_of, assign, rows.shared(centroids))), strict=True):
        labels[start : start + len(found)] = found
    return like_host(labels, x)


def _labels_of(assign: Callable[[Array, Array], Array], centroids: Array, piece: Array, _: None) -> np.ndarray:
    return arrays.to_numpy(assign(piece, arrays.convert(centroids, piece)))


def assign_into(x: Array, centroids: Array, labels: Array, metric: str) -> None:
    """Launch the schedule that suits these batched arrays."""
    launches = plan_assign(x, centroids, labels, metric).each_time
    compile_together(launches)
    for launch in launches:
        launch()


def check_points(x: Array, metric: str) -> None:
    if x is None:
        raise TypeError("`x` must be an array, not None")
    arrays.check(x=x)
    if not isinstance(metric, str) or metric not in METRICS:
        raise ValueError(f"`metric` is one of {', '.join(METRICS)}, not {metric!r}")
    if arrays.dtype_of(x) not in Point.options:
        raise TypeError(f"`x` must be bfloat16, float16, float32, float64, uint8 or int8, not {x.dtype}")
    if x.ndim not in (2, 3) or x.shape[-1] == 0:
        raise ValueError(f"`x` must have shape [N, D] or [B, N, D] with D at least 1, not {tuple(x.shape)}")
    if max(x.shape) > MOST_ROWS:
        raise ValueError(f"no axis of `x` may be longer than {MOST_ROWS}")


def check_centroids(name: str, x: Array, centroids: Array) -> None:
    if centroids is None:
        raise TypeError(f"`{name}` must be an array, not None")
    shape, wanted = tuple(centroids.shape), (*x.shape[:-2], "K", x.shape[-1])
    if len(shape) != x.ndim or (*shape[:-2], "K", shape[-1]) != wanted or shape[-2] == 0:
        raise ValueError(
            f"for `x` of shape {tuple(x.shape)}, `{name}` must be [{', '.join(map(str, wanted))}] with K at least 1, "
            f"not {shape}"
        )


def batched(array: Array, axes: int) -> Array:
    return array if array is None or array.ndim == axes else array[None]


def _rows(array: Array) -> Array:
    """Schedules take any strides between rows, but a row's elements must be adjacent."""
    strides = arrays.strides(array)
    return array if strides[-1] == 1 and min(strides) > 0 else arrays.copy(array)
