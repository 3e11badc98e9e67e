"""One small call of every library function, against float64, through whichever route the target takes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from cake import kernels
from cake.kernels.kda.reference import recurrence, relative_l2
from cake.kernels.moe.workload import FUSED_MOE
from cake.kernels.softmax_attention.reference import attend
from cake.targets import Target


def _whole(*shape: int) -> np.ndarray:
    """Small whole numbers: their products and distances are exact in float32."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(ml_dtypes.bfloat16)


def _squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return ((a.astype(float)[:, None] - b.astype(float)) ** 2).sum(-1)


def _close(found: Any, wanted: Any, tolerance: float) -> None:
    np.testing.assert_array_less(relative_l2(found, wanted), tolerance)


def _matmul() -> None:
    a, b = _whole(130, 72), _whole(72, 136)
    for right in (b, np.asfortranarray(b)):
        np.testing.assert_array_equal(kernels.matmul(a, right), (a.astype(float) @ b.astype(float)).astype(a.dtype))


def _linear() -> None:
    x, weight, bias = _whole(5, 520), _whole(40, 520), _whole(40)
    wanted = x.astype(float) @ weight.astype(float).T + bias.astype(float)
    np.testing.assert_array_equal(kernels.linear(x, weight, bias), wanted.astype(x.dtype))


def _attention() -> None:
    q, k = _whole(1, 2, 130, 64), _whole(1, 1, 130, 64)
    _close(
        kernels.attention(q, k, k, causal=True),
        attend(q.astype(float), k.astype(float), k.astype(float), 0.125, causal=True),
        5e-3,
    )


def _fused_moe() -> None:
    shape = FUSED_MOE.small_shapes[0]
    inputs = FUSED_MOE.draw("spread", shape, 0)
    _close(kernels.fused_moe(**inputs), FUSED_MOE.expected(inputs, shape)["out"], FUSED_MOE.tolerance)


def _kmeans_assign() -> None:
    x, centroids = _whole(150, 64), _whole(70, 64)
    np.testing.assert_array_equal(kernels.kmeans_assign(x, centroids), _squared_distances(x, centroids).argmin(-1))


def _kmeans() -> None:
    x = np.array([[0], [1], [10], [11]], np.float32)
    np.testing.assert_array_equal(kernels.kmeans(x, 2, init=x[::2], max_iter=2).centroids, [[0.5], [10.5]])


def _knn() -> None:
    queries, database = _whole(9, 32), _whole(200, 32)
    wanted = _squared_distances(queries, database)
    distances, indices = kernels.knn(queries, database, 5)
    np.testing.assert_array_equal(indices, wanted.argsort(-1, kind="stable")[:, :5])
    np.testing.assert_array_equal(distances, np.sort(wanted)[:, :5])


def _kda(function: str, tokens: int) -> None:
    rng, shape = np.random.default_rng(0), (1, tokens, 1, 64)
    q, k, v = ((rng.standard_normal(shape) / 8).astype(ml_dtypes.bfloat16) for _ in range(3))
    g, beta = -rng.random(shape, np.float32), rng.random(shape[:3], np.float32)
    for found, wanted in zip(
        getattr(kernels, function)(q, k, v, g, beta, output_final_state=True), recurrence(q, k, v, g, beta), strict=True
    ):
        _close(found, wanted, 1e-2)


def function_checks(target: Target) -> dict[str, Callable[[], None]]:
    """For each function whose data type the target has, a check that raises `AssertionError` if it is wrong."""
    return {
        "kmeans_assign": _kmeans_assign,
        "kmeans": _kmeans,
        "knn": _knn,
        "chunk_kda": partial(_kda, "chunk_kda", 40),
        "fused_recurrent_kda": partial(_kda, "fused_recurrent_kda", 3),
        "matmul": _matmul,
        "linear": _linear,
        "attention": _attention,
        **({"fused_moe": _fused_moe} if "fp8" in target.features else {}),
    }
