"""The second pass: a CTA for each query takes true distances to the rows that the first pass cannot rule out.

It finds a key that k rows reach, and lowers it by the first pass's worst error to a cutoff. The candidates are the
groups whose keys reach the cutoff, and all rows of any *spilled* list: one whose last key reaches it, so that it may
have dropped such a group. Where the keys prove nothing, as after an overflow, every row is a candidate.

A query with too many candidates gets a provisional answer from its best groups, and is deferred to `recheck`. Where
that pass is left out, its rows go through a `Sieve`, and spare CTAs may share them (`spares.py`).
"""

import math
from contextlib import nullcontext
from functools import reduce
from operator import add

import cake
from cake import InOut, Out, Scalar, Tensor, f32, f64, i32, tune
from cake.helpers.portable import EVERY_TARGET, follow_previous_launch
from cake.kernels.knn.candidates import Candidates, Reducer, over_warp, reached_by_k
from cake.kernels.knn.deferred import ANCHORS, Queue, nearest_anchor
from cake.kernels.knn.distances import TrueDistances
from cake.kernels.knn.lists import Doubts, Lists, merged
from cake.kernels.knn.metrics import EMPTY, HUGE, METRICS, Errors, Metric, NormalizedCosine
from cake.kernels.knn.operands import B, D, Frame, M, Q, Real, operand_type
from cake.kernels.knn.scan import Scan
from cake.kernels.knn.shortlist import COUNTERS, KEPT, LISTS
from cake.kernels.knn.sieve import Sieve, can_sieve
from cake.kernels.knn.spares import Handover, Share
from cake.kernels.knn.unfollowed import unfollowed

K, ALL_QUERIES, BUCKETS, BLOCKS, SPARES = cake.dims("K N U V S")
Distance = cake.OneOf(f32, f64)
K_PER_WARP = 128
TRIPS_BEFORE_DEFERRING = 24
"""A CTA reads spilled lists itself if that takes about as long as the launches of `recheck` would."""
TRIPS_BEFORE_HANDING_OVER = 6
"""For its spilled lists, beyond the few that random rows give: one, and one more for every 16 neighbours."""
EXAMPLE = {"B": 1, "Q": 128, "M": 131072, "D": 128, "L": 528, "T": 4, "K": 10, "C": 34, "N": 128, "U": 32, "V": 33}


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
    example={**EXAMPLE, "S": 132},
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
    reducer, candidates = Reducer(team), Candidates(team, keys, max_k)
    scan = Scan(team, true, m, distances, max_k, can_be_negative=metric == "dot")
    nearest, has_sieve = scan.nearest, can_sieve(queries, metric, warps) and not members
    sieve = Sieve(team, queries, database, candidates.first_rows) if has_sieve else None
    queue = Queue(counters, deferred, members, blocks) if counters and deferred and members and blocks else None
    share = None
    if counters and deferred and share_distances and share_rows:
        share = Share(team, Handover(counters, deferred, share_distances, share_rows), batches * q)
    block = cake.grid(batches * q + (share.spares if share else 0))
    for result in (distances, indices):
        cake.assume_disjoint(result, "one CTA finishes a query, and its rows' ranks are distinct")
        cake.assume_written(result, "at least k rows are offered")
    for queued in filter(None, (deferred, members, blocks, share_distances, share_rows)):
        cake.assume_disjoint(queued, "places in the queue are drawn from its counters")
        cake.assume_written(queued, "only the places that the counters have given out are read")

    with team:
        lists, me = Lists(m, cake.var(count // 4), width, group), cake.thread()
        reducer.start()
        nearest.start()
        candidates.clear()
        if sieve:
            sieve.start()
        batch, query = cake.var(block // q), cake.var(block % q)
        follow_previous_launch()
        with cake.when(share.start(block)) if share else nullcontext():
            if share:
                with cake.when(share.is_spare, rare=True):
                    batch.set(share.index // q)
                    query.set(share.index % q)

            # The first lists load while the query does. A route of 16 warps can have a few more than threads.
            layout, ahead = cake.private(kept), range(0, team.threads * (2 if warps == 16 else 1), team.threads)
            early = [keys.load(layout, at=(batch, query, me + first, 0), other=EMPTY) for first in ahead]
            held, frame = true.hold(batch, query), Frame(centre, scale, batch)
            square = _operand_square(queries, frame, batch, query)

            # A key that k rows reach bounds the k-th distance, which gives the least key that a neighbour can have.
            best, greatest = reduce(merged, early), cake.var(0.0)
            for which in cake.range(me + ahead.stop, count, team.threads, unroll=2):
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
                budget = TRIPS_BEFORE_DEFERRING * scan.trip_rows + m.to(f32) / 1024
                of_warp = candidates.capacity_needed(batch, query, cutoff, list_rows.to(f32) / budget)
                (need,) = reducer.combine((add, of_warp))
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
            if share:
                with cake.when(share.is_spare & ~by_groups, rare=True):
                    in_doubt.set(cake.cdiv(count - share.nth, share.count))
                unusual_rows = (in_doubt - 1 - k // 16).to(f32) * list_rows.to(f32)
                goes_on = share.decide(unusual_rows > TRIPS_BEFORE_HANDING_OVER * scan.trip_rows)

            def member(place: Scalar) -> Scalar:
                row = candidates.member(lists, place)
                return cake.where(by_groups, row, place) if queue else row

            def list_in_doubt(nth: Scalar) -> Scalar:
                of_all = share.nth + nth * share.count if share else nth
                return cake.where(by_groups, candidates.spilled[unfollowed(nth) % max_k], of_all)

            with cake.when(goes_on) if share else nullcontext():
                scan.run((batch, query), held, square, total, member, Doubts(lists, in_doubt, list_in_doubt), sieve)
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
