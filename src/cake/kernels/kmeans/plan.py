"""Which launches label a set of points, and the memory that they share."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from cake import cdiv
from cake.dispatch.table import Route
from cake.ir.dtypes import f16, f32, f64, i32
from cake.kernels.kmeans.assign import LONGEST_LISTING, assign
from cake.kernels.kmeans.candidates import TILE
from cake.kernels.kmeans.exact import assign_exact, assign_narrow
from cake.kernels.kmeans.fused import assign_fused
from cake.kernels.kmeans.guarded import assign_guarded
from cake.kernels.kmeans.op import ASSIGN, fused
from cake.kernels.kmeans.parking import ACTIVE, PARKED, choose_sides, join_sides, list_undecided
from cake.kernels.kmeans.recheck import recheck_doubts
from cake.kernels.kmeans.rounding import GROUP
from cake.kernels.kmeans.screen import MOST_RESIDENT, prepare, screen, tiling_for
from cake.runtime import arrays
from cake.runtime.arrays import Array
from cake.runtime.device import device_at
from cake.runtime.kinds import kind_of

Launch = partial[None]
MOST_UNSCREENED = 256
"""Centroids with up to so many elements in all are subtracted faster than they can be screened."""
LEAST_GUARDED = 1 << 33
"""From so many multiplications, the screen's idle launches cost a 16-bit assign little."""
LEAST_TRIED_IN_PLACE = 1 << 36
"""And from so many, Lloyd gains by trying short 16-bit rows in place first: that kernel's epilogue is cheaper."""
LEAST_PARKED, LEAST_PARKED_FROM = 1 << 39, 1024
"""From so many multiplications and centroids, parking's launches cost Lloyd little where no centroid stays still."""
CENTROIDS_A_BYTE = 128
"""Reading or writing a byte of each column takes as long as multiplying so many centroids."""
PIECE_BYTES, PARKING_BYTES = 1 << 30, 32


class Plan(NamedTuple):
    """The launches hold their arrays, and see the centroids' present values."""

    once: list[Launch]
    each_time: list[Launch]


class Iterations(NamedTuple):
    """Of Lloyd's algorithm. Between two assigns, `shifts` [B, K] is set to zero for the centroids that did not move."""

    most_assigns: int
    shifts: Array


def plan_assign(x: Array, centroids: Array, labels: Array, metric: str, iterations: Iterations | None = None) -> Plan:
    """For batched arrays. Only a plan for `iterations` has launches that run `once`."""
    (batches, n, d), k = x.shape, centroids.shape[1]
    dtype, aligned = arrays.dtype_of(x), _is_aligned(x) and _is_aligned(centroids)
    route = _route_in_place(x, k, metric, aligned) if dtype.size == 2 else None
    # A few columns are subtracted faster than a tensor core's scores can be searched.
    is_narrow = d <= 4 or (d <= 16 and k * (2 * d + 3) <= 4096 and (iterations or not route))
    if is_narrow and dtype is not f64 and metric == "l2":
        return Plan([], [partial(assign_narrow, x, centroids, labels)])
    search = _Search(x, centroids, labels, {"metric": metric, "aligned": aligned})
    if route and not iterations:
        return Plan([], _in_place(route, search))
    fills_no_tile = batches >= 256 and n <= 64 and k * d <= 16 * MOST_UNSCREENED
    if dtype is f64 or k * d <= MOST_UNSCREENED or fills_no_tile:
        few_points = batches * n < 8192 and k >= 256
        return Plan([], [partial(assign_exact, x, centroids, labels, **search.options, few_points=few_points)])
    if not iterations:
        return Plan([], _screened_in_pieces(search))

    products = batches * n * k * d
    if not (route and route.schedule == assign.name and d <= MOST_RESIDENT and products >= LEAST_TRIED_IN_PLACE):
        route = None
    keeps_copy = dtype.size > 1 and _fits(x, batches * n * _bytes_a_row(k, d))
    pays = batches == 1 and metric == "l2" and k >= LEAST_PARKED_FROM and products >= LEAST_PARKED
    if keeps_copy and pays and _fits(x, n * (_bytes_a_row(k, d) + _bytes_a_row(0, d) + PARKING_BYTES)):
        return _parked(route, search, iterations)
    return _repeated(route, search, _Workspace.of(x, k) if keeps_copy else None)


def _is_aligned(rows: Array) -> bool:
    return rows.shape[2] * arrays.dtype_of(rows).size % 16 == 0 and arrays.is_aligned(rows)


def _route_in_place(x: Array, k: int, metric: str, aligned: bool) -> Route | None:
    """The route that multiplies 16-bit rows as they are, if the target has one for this call."""
    (batches, n, d), target = x.shape, arrays.target(x)
    family = ASSIGN.on(target)
    route = family.route({"B": batches, "N": n, "K": k, "D": d})
    if aligned and metric == "l2":
        return route
    if "wgmma" not in target.features:
        return None
    route = route if aligned and route.schedule == assign_fused.name else family.fallback
    return Route(route.schedule, {**route.parameters, "metric": metric, "aligned": aligned})


class _Search(NamedTuple):
    """What the launches of one assign share. `subsets.py` explains the last three."""

    x: Array
    centroids: Array
    labels: Array
    options: dict[str, Any]
    doubtful: Array | None = None
    listed: Array | None = None
    searched: Array | None = None
    bounds: Array | None = None


def _in_place(route: Route, search: _Search) -> list[Launch]:
    x, centroids, labels, options, *_ = search
    (batches, n, d), k = x.shape, centroids.shape[1]
    if batches * n * k * d < LEAST_GUARDED or options["metric"] == "dot":
        if route.schedule == assign.name and d > LONGEST_LISTING:  # It would be slow on hard data.
            route = fused(3, 128, 0, split=False)
        return [partial(ASSIGN.on(arrays.target(x)).schedule(route), x, centroids, labels)]
    listed = arrays.empty(x, (batches, n + 1), i32) if len(_pieces(x, k)) == 1 else None
    search = search._replace(doubtful=arrays.empty(x, (2,), i32), listed=listed)
    return [_guarded(route, search), *_screened_in_pieces(search)]


def _guarded(route: Route, search: _Search, squares: Array | None = None, **memory: bool) -> Launch:
    x, centroids, labels, _, *subsets = search
    schedule = ASSIGN.on(arrays.target(x)).schedule(route)
    return partial(assign_guarded, x, centroids, labels, *subsets, squares, schedule=schedule, **memory)


def _repeated(route: Route | None, search: _Search, space: _Workspace | None, squares: Array | None = None) -> Plan:
    """With a `route`, the points are tried in place first. With a `space`, their rounded copy is kept."""
    launches = []
    if route:
        search = search._replace(doubtful=arrays.zeros(search.x, (2,), i32))
        launches.append(_guarded(route, search, squares, remember=True, prepare_again=not space))
    if not space:
        return Plan([], launches + _screened_in_pieces(search))
    screened = _screened(search, space)
    # After a launch in place, the GPU itself decides in which iteration the points are prepared.
    return Plan([], launches + screened) if launches else Plan(screened[:1], screened[1:])


def _parked(route: Route | None, search: _Search, iterations: Iterations) -> Plan:
    """All points search the active centroids, the undecided ones search the parked, and the two are joined."""
    x, centroids, labels, options, *_ = search
    (_, n, d), k, size = x.shape, centroids.shape[1], arrays.dtype_of(x).size
    sides = arrays.empty(centroids, (2, k, d))
    members, counts, held, listed = (arrays.empty(x, shape, i32) for shape in ((2, k), (2, 4), (n,), (1, n + 1)))
    is_parked, history, nearest_parked = (arrays.zeros(x, shape, i32) for shape in ((k,), (3,), (1, n)))
    bounds = [arrays.empty(x, (1, 2, n), f32) for _ in (ACTIVE, PARKED)]
    active, parked = (
        _Search(x, sides[side][None], found, options, None, points, counts[side], bounds[side])
        for side, found, points in ((ACTIVE, labels, None), (PARKED, nearest_parked, listed))
    )
    space, squares = _Workspace.of(x, k), arrays.zeros(x, (1, n), f32) if route else None
    once, search_active = _repeated(route, active, space, squares)
    doubtful, search_in_place = None, []
    if route:
        doubtful = arrays.empty(x, (2,), i32)
        search_in_place = [_guarded(route, parked._replace(doubtful=doubtful), squares, remember=True)]
    state = (iterations.shifts, is_parked, history, members, counts, sides, listed, doubtful, iterations.most_assigns)
    return Plan(
        once,
        [
            partial(choose_sides, centroids, *state, **parking_prices(d, size)),
            *search_active,
            *search_in_place,
            partial(list_undecided, iterations.shifts, history, counts, *bounds, held, listed, in_place=bool(route)),
            *_screened(parked, _Workspace.of(x, k, space.masks)),
            partial(join_sides, x, centroids, members, counts, *bounds, nearest_parked, held, labels),
        ],
    )


def parking_prices(d: int, size: int) -> dict[str, int]:
    """In centroids, for elements of `size` bytes. Parking reads every point, and writes it in f16."""
    return {"width": TILE if d <= MOST_RESIDENT else GROUP, "overhead": CENTROIDS_A_BYTE * (size + 2)}


class _Workspace(NamedTuple):
    origin: Array
    scale: Array
    limits: Array
    rounded: Array
    norms: Array
    masks: Array
    groups_in_doubt: Array

    @staticmethod
    def of(x: Array, k: int, masks: Array | None = None) -> _Workspace:
        batches, n, d = x.shape
        return _Workspace(
            origin=arrays.empty(x, (batches, d), f32),
            scale=arrays.empty(x, (batches,), f32),
            limits=arrays.empty(x, (batches, 2), i32),
            rounded=arrays.empty(x, (batches, n, cdiv(d, 8) * 8), f16),
            norms=arrays.empty(x, (batches, 2, n), f32),
            masks=arrays.empty(x, (batches, cdiv(k, TILE), n, 4), i32) if masks is None else masks,
            groups_in_doubt=arrays.empty(x, (1,), i32),
        )


def _bytes_a_row(k: int, d: int) -> int:
    return 16 * cdiv(d, 8) + 16 * cdiv(k, TILE) + 16


def _fits(x: Array, size: int) -> bool:
    """Whether a workspace for all of the points leaves half of the free memory, and has 32-bit indices."""
    gpu = kind_of(x).gpu(x)
    if size <= PIECE_BYTES or gpu is None:
        return size <= PIECE_BYTES
    return x.shape[0] * (x.shape[1] + 8) < 2**30 and size <= device_at(gpu).free_bytes() // 2


def _screened(search: _Search, space: _Workspace) -> list[Launch]:
    x, centroids, labels, options, doubtful, listed, searched, bounds = search
    *prepared, masks, groups = space
    subsets, tiling = (doubtful, listed, searched, bounds), tiling_for(x.shape[2])
    return [
        partial(prepare, x, *prepared, doubtful, listed, **options),
        partial(screen, centroids, *prepared, masks, labels, groups, *subsets, **options, **tiling),
        partial(recheck_doubts, x, centroids, masks, groups, labels, doubtful, searched, **options),
    ]


def _screened_in_pieces(search: _Search) -> list[Launch]:
    x, centroids, labels, *_ = search
    pieces = _pieces(x, k := centroids.shape[1])
    if len(pieces) == 1:
        return _screened(search, _Workspace.of(x, k))
    space = _Workspace.of(x[pieces[0]], k)
    parts = (search._replace(x=x[piece], centroids=centroids[piece[0]], labels=labels[piece]) for piece in pieces)
    return [launch for part in parts for launch in _screened(part, space)]


def _pieces(x: Array, k: int) -> list[tuple[slice, slice]]:
    """Whole problems, or rows of one. All have one shape, so the last may overlap the one before."""
    batches, n, d = x.shape
    if arrays.dtype_of(x).size == 1:  # Bytes are chosen to save memory, so their pieces stay a small share of them.
        size = min(max(batches * n * d // 4, PIECE_BYTES >> 4), PIECE_BYTES)
    else:  # Points that need many pieces may have filled the card.
        size = PIECE_BYTES >> (batches * n * d > 4 * PIECE_BYTES)
    most_rows = max(size // _bytes_a_row(k, d), 1)

    def cover(count: int, most: int) -> list[slice]:
        length = cdiv(count, cdiv(count, most))
        return [slice(min(start + length, count) - length, start + length) for start in range(0, count, length)]

    return [(some, rows) for some in cover(batches, max(most_rows // n, 1)) for rows in cover(n, most_rows)]
