"""Lloyd's iterations as a fixed set of launches, so that all of them can be compiled at once."""

from __future__ import annotations

from functools import partial

import numpy as np

from cake.ir.dtypes import f64, i32
from cake.kernels.kmeans.exact import own_distances, real_type, total, unit_weights
from cake.kernels.kmeans.plan import Iterations, plan_assign
from cake.kernels.kmeans.progress import progress_bar
from cake.kernels.kmeans.update import update
from cake.runtime import arrays
from cake.runtime.arrays import Array
from cake.runtime.kinds import kind_of
from cake.runtime.schedule import Repeated


class Fit:
    """Moves `centroids` in place. Only a `watched` fit reads from the GPU."""

    def __init__(
        self, x: Array, weights: Array | None, centroids: Array, metric: str, max_iter: int, watched: bool
    ) -> None:
        (batches, n, d), k = x.shape, centroids.shape[1]
        self._shape, self._metric, self._max_iter = (batches, n, d), metric, max_iter
        self.labels, self.inertia = arrays.empty(x, (batches, n), i32), arrays.empty(x, (batches,), f64)
        self._finished, self._moved = arrays.zeros(x, (batches,), i32), arrays.empty(x, (batches,), f64)
        distances, shifts = (
            arrays.empty(x, (batches, n), real_type(arrays.dtype_of(x))),
            arrays.empty(x, (batches, k), f64),
        )
        setup, assign = plan_assign(x, centroids, self.labels, metric, Iterations(min(max_iter + 1, 2**31 - 1), shifts))

        averaging = weights
        if metric == "cosine":
            averaging = arrays.empty(distances, distances.shape)
            setup.append(partial(unit_weights, x, weights, averaging))
        move = partial(update, x, self.labels, few_clusters=k <= 32 and batches >= 128, many_problems=batches >= 16)
        update_step = partial(move, averaging, self._finished, centroids, shifts, unit_length=metric == "cosine")
        add_shifts = [partial(total, shifts, None, self._moved)] * watched
        measure = [
            partial(own_distances, x, centroids, self.labels, None, distances, metric=metric),
            partial(total, distances, weights, self.inertia),
        ]
        one_cluster = []
        if watched:
            mean = arrays.zeros(centroids, (batches, 1, d))
            one_cluster = [
                partial(move, None, self._finished, mean, arrays.empty(x, (batches, 1), f64), unit_length=False),
                partial(own_distances, x, mean, self.labels, None, distances, metric="l2"),
                partial(total, distances, None, self.inertia),
            ]
        self._setup, self._assign, self._update, self._add_shifts, self._measure, self._one_cluster = (
            [*map(Repeated, launches)] for launches in (setup, assign, [update_step], add_shifts, measure, one_cluster)
        )

    @property
    def launches(self) -> list[Repeated]:
        """Those that take longest to compile come first."""
        return [*self._update, *self._assign, *self._setup, *self._measure, *self._add_shifts, *self._one_cluster]

    def variances(self) -> np.ndarray:
        """Each batch's mean variance of a feature, from the inertia of a single cluster. It waits for the GPU."""
        batches, n, d = self._shape
        kind_of(self.labels).zero(self.labels)
        _launch(self._one_cluster)
        variances = arrays.to_numpy(self.inertia) / (n * d)
        if not np.isfinite(variances).all():
            raise ValueError("`x` holds NaN or infinity, or values whose squares overflow")
        return np.full(batches, 1 / d) if self._metric == "cosine" else variances  # Directions have unit length.

    def run(self, limits: np.ndarray | None, progress: bool | None) -> int:
        """Iterate, then set `labels` and `inertia` for the last centroids. Gives the number of iterations."""
        _launch(self._setup)
        n_iter, settled = 0, False
        with progress_bar(self._max_iter, progress) as advance:
            while n_iter < self._max_iter and not settled:
                _launch([*self._assign, *self._update])
                n_iter, settled = n_iter + 1, limits is not None and self._all_settled(limits)
                advance()
        _launch([*self._assign, *self._measure])
        return n_iter

    def _all_settled(self, limits: np.ndarray) -> bool:
        _launch(self._add_shifts)
        settled = arrays.to_numpy(self._moved) <= limits
        if settled.any():  # Each problem of a batch stops where it would have stopped alone.
            arrays.assign(self._finished, settled.astype(np.int32))
        return bool(settled.all())


def _launch(launches: list[Repeated]) -> None:
    for launch in launches:
        launch()
