"""The second pass: a CTA for each query takes true distances to the rows that the first pass cannot rule out.

It finds a key that k rows reach, and lowers it by the first pass's worst error to a cutoff. The candidates are the
groups whose keys reach the cutoff, and all rows of any *spilled* list: one whose last key reaches it, so that it may
have dropped such a group. Where the keys prove nothing, as after an overflow, every row is a candidate.

A query with too many candidates gets a provisional answer from its best groups, and is deferred to `recheck`. Where
that pass is left out, it is handed over to spare CTAs (`spares.py`), and its rows go through a `Sieve`.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import reduce
from operator import add

import cake
from cake import InOut, Out, Scalar, Tensor, Tile, f32, f64, i32, tune
from cake.helpers.portable import EVERY_TARGET, follow_previous_launch
from cake.kernels.knn.candidates import Candidates, Reducer, over_warp, reached_by_k
from cake.kernels.knn.deferred import ANCHORS, Queue, nearest_anchor
from cake.kernels.knn.distances import TrueDistances
from cake.kernels.knn.lists import Doubts, Lists, merged
from cake.kernels.knn.metrics import EMPTY, HUGE, METRICS, Errors, Metric, NormalizedCosine
from cake.kernels.knn.operands import B, D, Frame, M, Q, Real, operand_type
from cake.kernels.knn.shortlist import COUNTERS, KEPT, LISTS
from cake.kernels.knn.sieve import Sieve, can_sieve
from cake.kernels.knn.spares import Handover, Share
from cake.kernels.knn.top_k import Nearest, unfollowed

K, ALL_QUERIES, BUCKETS, BLOCKS, SPARES = cake.dims("K N U V S")
Distance = cake.OneOf(f32, f64)
K_PER_WARP = 128
TRIPS_BEFORE_DEFERRING = 24
"""A CTA reads spilled lists itself if that takes about as long as the launches of `recheck` would."""
TRIPS_BEFORE_HANDING_OVER = 6


def _operand_square(queries: Tensor, frame: Frame, batch: Scalar, query: Scalar) -> Scalar:
    """The squared norm of the query as the tensor cores saw it."""
    total, run = cake.var(0.0), cake.private(4)
    for start in cake.range(0, queries.shape[2], 128, unroll=4):
        column = start + 4 * cake.lane()
        seen = frame.rounded(queries.load(run, at=(batch, query, column)), column).to(f32)
        total += (seen * seen).fold("add", 1).regs[0]
    return over_warp("add", total)


@cake.schedule(
    target=EVERY_TARGET,
    name="knn-rerank",
    static=[D, KEPT],
    example={
        "B": 1,
        "Q": 128,
        "M": 131072,
        "D": 128,
        "L": 528,
        "T": 4,
        "K": 10,
        "C": 34,
        "N": 128,
        "U": 32,
        "V": 33,
        "S": 132,
    },
    dependent=True,
    blocks_per_sm="occupancy",
)
def rerank(
    queries: Tensor[Real, B, Q, D],
    database: Tensor[Real, B, M, D],
    centre: Tensor[Real, B, D] | None,
    scale: Tensor[Real, B] | None,
    keys: Tensor[f32, B, Q, LISTS, KEPT],
    longest: Tensor[f32, B, LISTS] | None,
    distances: Out[Distance, B, Q, K],
    indices: Out[i32, B, Q, K],
    counters: InOut[i32, COUNTERS] | None,
    deferred: Out[i32, ALL_QUERIES] | None,
    members: Out[i32, BUCKETS, Q] | None,
    blocks: Out[i32, BLOCKS, 2] | None,
    share_distances: Out[Distance, SPARES, K] | None,
    share_rows: Out[i32, SPARES, K] | None,
    *,
    metric: str = "l2",
    normalized: bool = False,
    width: int = 128,
    group: int = 4,
    warps: int = tune(8, 1, 2, 4, 16),
    loads: int = tune(8, 4),
    occupancy: int = 1,
    ahead: int = 0,
) -> None:
    """The parameters up to `group` say how the keys were made. It takes a `Queue`, a `Handover` or neither."""
    (batches, q, d), m, (count, kept), k = queries.shape, database.shape[1], keys.shape[2:], indices.shape[2]
    max_k = K_PER_WARP * min(warps, 8)
    cake.require((k >= 1) & (k <= max_k) & (k <= m), f"k is from 1 to {max_k}, and at most the number of rows")
    cake.require(count >= 4, "there are four lists for each split")
    rule: Metric = NormalizedCosine() if normalized else METRICS[metric]
    rounded_to = operand_type(queries.dtype, normalized or scale is not None) if queries.dtype.size > 2 else None
    team = cake.role("rerank", warps=warps)
    true = TrueDistances(rule, queries, database, distances.dtype, loads)
    side_by_side = team.threads // true.lanes
    rows_per_trip = side_by_side * true.rows
    reducer, candidates = Reducer(team), Candidates(team, keys, max_k)
    nearest = Nearest(team, distances.dtype, max_k, max(rows_per_trip, team.threads))
    queue = Queue(counters, deferred, members, blocks) if counters and deferred and members and blocks else None
    share = None
    if counters and deferred and share_distances and share_rows:
        share = Share(team, Handover(counters, deferred, share_distances, share_rows), batches * q)
    sieve = (
        Sieve(team, queries, database, candidates.first_rows)
        if can_sieve(queries, metric, warps) and not queue
        else None
    )
    block = cake.grid(batches * q + (share.spares if share else 0))
    for result in (distances, indices):
        cake.assume_disjoint(result, "one CTA finishes a query, and its rows' ranks are distinct")
        cake.assume_written(result, "at least k rows are offered")
    for queued in filter(None, (deferred, members, blocks, share_distances, share_rows)):
        cake.assume_disjoint(queued, "places in the queue are drawn from its counters")
        cake.assume_written(queued, "only the places that the counters have given out are read")

    def measure(
        at: tuple[Scalar, Scalar],
        held: Tile | None,
        total: Scalar,
        in_groups: Callable[[Scalar], Scalar],
        doubts: Doubts,
        is_promising: Scalar,
    ) -> None:
        """Offer `total` rows of groups, and then those in doubt: a trip's worth at a time, or what the sieve keeps."""
        me, dealt, total = cake.thread(), cake.var(0), cake.var(total)
        sieves = cake.var(is_promising & (doubts.count > 2 * rows_per_trip)) if sieve else False
        for _ in cake.repeat_while(lambda: unfollowed((total > 0) | (dealt < doubts.count))):
            for first in cake.range(0, unfollowed(total), rows_per_trip):
                places = [cake.var(first + nth * side_by_side + me // true.lanes) for nth in range(true.rows)]
                rows = [cake.var(in_groups(place)) for place in places]
                with cake.when(unfollowed(dealt > 0), rare=True):
                    for row, place in zip(rows, places, strict=True):
                        row.set(doubts.row(dealt - rows_per_trip + place))
                        if sieve:
                            row.set(cake.where(sieves, sieve.row(place), row))
                rows = [cake.var(cake.where(place < total, row, m)) for row, place in zip(rows, places, strict=True)]
                for row, distance in zip(rows, true.from_query(*at, held, rows), strict=True):
                    nearest.offer(distance, row, (row < m) & (me % true.lanes == 0))
                nearest.make_room(k)
            total.set(0)
            with cake.when(unfollowed(dealt < doubts.count), rare=True):
                if metric != "dot":
                    with cake.when(nearest.limit == 0):
                        doubts.end_at(cake.minimum(nearest.limit_row, m))
                total.set(cake.minimum(doubts.count - dealt, rows_per_trip))
                if sieve:
                    with cake.when(unfollowed(sieves)):
                        total.set(sieve.step(at, dealt, doubts.count, doubts.row, nearest))
                dealt.set(dealt + (cake.where(sieves, sieve.step_rows, rows_per_trip) if sieve else rows_per_trip))

    with team:
        lists, me = Lists(m, cake.var(count // 4), width, group), cake.thread()
        reducer.start()
        nearest.start()
        candidates.clear()
        if sieve:
            sieve.start()
        own = cake.var(block // q), cake.var(block % q)
        follow_previous_launch()
        with cake.when(share.start(block)) if share else nullcontext():
            batch, query = own
            if share:
                with cake.when(share.is_spare, rare=True):
                    batch.set(share.index // q)
                    query.set(share.index % q)
            layout = cake.private(kept)
            early = [
                keys.load(layout, at=(batch, query, me + nth * team.threads, 0), other=EMPTY) for nth in range(ahead)
            ]
            held, frame = true.hold(batch, query), Frame(centre, scale, batch)
            square = _operand_square(queries, frame, batch, query)

            # A key that k rows reach bounds the k-th distance, which gives the least key that a neighbour can have.
            best, greatest = reduce(merged, early) if early else cake.full(f32, layout, EMPTY), cake.var(0.0)
            for which in cake.range(me + ahead * team.threads, count, team.threads, unroll=2):
                best.set(merged(best, keys.load(layout, at=(batch, query, which, 0))))
            if longest:
                for which in cake.range(me, count, team.threads, unroll=2):
                    greatest.set(cake.maximum(greatest, longest[batch, which]))
            reach = reducer.combine((cake.maximum, over_warp("max", greatest)))[0] if longest else 0.0
            key, errors = reached_by_k(reducer, best, k), Errors.of(d, rounded_to, lists.number_mask)
            limit, cutoff = map(cake.var, rule.bounds(key, square, reach, errors))
            in_range = (square + reach < HUGE) if scale is None else (square + limit < errors.greatest_square)
            by_groups = cake.var(in_range & (abs(key) < HUGE) & (abs(cutoff) < HUGE))
            nearest.limit.set(cake.where(by_groups, frame.unscaled(limit.to(distances.dtype)), math.inf))

            list_rows = lists.groups * group
            if queue:
                budget = TRIPS_BEFORE_DEFERRING * rows_per_trip + m.to(f32) / 1024
                (need,) = reducer.combine(
                    (add, candidates.capacity_needed(batch, query, cutoff, list_rows.to(f32) / budget))
                )
                defers = cake.var(cake.where(by_groups, need, m.to(f32) / budget) > 1)
                groups, spills = candidates.collect(lists, batch, query, cake.where(defers, key, cutoff), ~defers, None)
                groups = cake.where(defers, cake.minimum(groups, 2 * k), groups)
                nearest.limit.set(cake.where(defers, math.inf, nearest.limit))
            else:
                groups, spills = candidates.collect(lists, batch, query, cutoff, True, share)
            by_groups &= (groups <= 4 * max_k) & (spills <= max_k)

            # Where the candidates prove nothing, every list is in doubt; but any k rows make a provisional answer.
            total = cake.var(cake.where(by_groups, groups * group, cake.where(defers, k, 0) if queue else 0))
            in_doubt = cake.var(cake.where(by_groups, spills, cake.where(defers, 0, count) if queue else count))
            goes_on = None
            if share:
                with cake.when(share.is_spare & ~by_groups, rare=True):
                    in_doubt.set(cake.cdiv(count - share.nth, share.count))
                usual = k // 16 + 1
                goes_on = share.decide(
                    (in_doubt - usual).to(f32) * list_rows.to(f32) > TRIPS_BEFORE_HANDING_OVER * rows_per_trip
                )

            def in_groups(place: Scalar) -> Scalar:
                return (
                    cake.where(by_groups, candidates.member(lists, place), place)
                    if queue
                    else candidates.member(lists, place)
                )

            def list_in_doubt(nth: Scalar) -> Scalar:
                return cake.where(
                    by_groups,
                    candidates.spilled[unfollowed(nth) % max_k],
                    share.nth + nth * share.count if share else nth,
                )

            with cake.when(goes_on) if share else nullcontext():
                is_promising = sieve.is_promising(square, nearest.limit) if sieve else False
                measure((batch, query), held, total, in_groups, Doubts(lists, in_doubt, list_in_doubt), is_promising)
                with cake.when(share.join(nearest, k)) if share else nullcontext():
                    nearest.store(distances, indices, batch, query)

            if queue:
                team.sync()
                with cake.when(defers & (cake.warp() == 0), rare=True):
                    spatial = METRICS["l2" if metric == "dot" else metric]
                    between_rows = TrueDistances(spatial, database, database, distances.dtype, loads=2)
                    anchor = nearest_anchor(between_rows, batch, indices[batch, query, k - 1], m)
                    with cake.leader():
                        queue.add(block, batch * ANCHORS + anchor)
