"""The whole search as one program."""

import cake
from cake import Index, Out, Tensor, f16, f32, i32, tune
from cake.helpers.portable import EVERY_TARGET
from cake.kernels.knn.deferred import Queue
from cake.kernels.knn.metrics import METRICS
from cake.kernels.knn.operands import B, D, M, Q, Real, copy_operands, operand_type, sample_centre
from cake.kernels.knn.recheck import count_heaps, ctas_per_sm, merge_heaps, recheck
from cake.kernels.knn.rerank import Distance, K, rerank
from cake.kernels.knn.shortlist import shortlist, takes_two_strips
from cake.kernels.knn.spares import Handover

MAX_GROUPS = 1024
"""In a list: their numbers take up to 10 of a key's bits."""
RESIDENT_WARPS = 24
"""Of the second pass, at 80 registers."""
F16_SPREAD, ROUNDED_SPREAD = 2, 3
"""Rounding float32 and float64 to f16, or to bf16, lets more rows through, so it needs this many times more lists."""


def count_splits(blocks: Index, m: Index, k: Index, sms: Index, width: int, group: int, spread: int) -> Index:
    """Enough for `spread` lists to every four neighbours, and then as many as the same waves of blocks can take."""
    tiles = cake.cdiv(m, width)
    needed = cake.maximum(cake.cdiv(k * spread, 16), cake.cdiv(tiles, MAX_GROUPS * 4 * group // width))
    return cake.minimum(tiles, cake.cdiv(blocks * needed, sms) * sms // blocks)


@cake.program(target=EVERY_TARGET, name="knn", static=[D], example={"B": 1, "Q": 128, "M": 131072, "D": 128, "K": 10})
def search(
    queries: Tensor[Real, B, Q, D],
    database: Tensor[Real, B, M, D],
    distances: Out[Distance, B, Q, K],
    indices: Out[i32, B, Q, K],
    *,
    metric: str = "l2",
    teams: int = tune(2, 1),
    strips: int = tune(1, 2),
    width: int = tune(128, 64),
    group: int = tune(4, 1, 2, 8, 16),
    kept: int = tune(4, 8),
    spread: int = tune(16, 4, 8, 32),
    warps: int = tune(8, 1, 2, 4, 16),
    loads: int = tune(8, 4),
    copy: bool = False,
    defer: bool = True,
    spares: bool = False,
) -> None:
    """The K rows nearest to each query, nearest first, and their distances. Parameters change only the speed.

    With `copy`, the first pass reads a 16-bit copy of the data. With `defer`, there is a third pass for hard queries.
    Without it, `spares` gives the second pass a spare CTA on each multiprocessor to share them.
    """
    (batches, q, d), m, k, dtype = queries.shape, database.shape[1], indices.shape[2], queries.dtype
    if "wgmma" not in cake.target().features:
        teams, strips, width = 1, 1, 64
    scaled, normalized = dtype.size > 2 and metric == "l2", copy and dtype is f32 and metric == "cosine"
    if dtype.size > 2:
        spread *= F16_SPREAD if scaled or normalized else ROUNDED_SPREAD

    centre = cake.scratch(dtype, (batches, d), "centre") if scaled else None
    scale = cake.scratch(dtype, (batches,), "scale") if scaled else None
    if scaled:
        sample_centre(database, centre, scale)
    sources = queries, database, centre, scale
    if copy:
        operand, padded = f16 if normalized else operand_type(dtype, scaled), cake.cdiv(d, 8) * 8
        copies = [cake.scratch(operand, (batches, rows, padded), "operands") for rows in (q, m)]
        copy_operands(*sources, *copies, normalize=normalized)
        sources = copies[0], copies[1], None, None

    strips = strips if takes_two_strips(sources[0]) else 1
    blocks = batches * cake.cdiv(q, 64 * teams * strips)
    lists = 4 * count_splits(blocks, m, k, cake.sm_count(), width, group, spread)
    keys = cake.scratch(f32, (batches, q, lists, kept), "keys")
    needs_longest = METRICS[metric].needs_longest and not normalized
    longest = cake.scratch(f32, (batches, lists), "longest") if needs_longest else None
    queue = Queue.allocate(batches, q) if defer else None
    hard_queries: tuple[Tensor | None, ...] = (*queue, None, None) if queue else (None,) * 6
    if spares and not defer:
        handover = Handover.allocate(batches * q, cake.sm_count(), k, distances.dtype)
        hard_queries = (*handover[:2], None, None, *handover[2:])
    layout = {"width": width, "group": group}
    first_metric = "dot" if normalized else metric
    shortlist(*sources, keys, longest, hard_queries[0], metric=first_metric, teams=teams, strips=strips, **layout)
    # Code for hard queries would otherwise cost a few registers, and with them a sixth of the resident warps.
    fits = dtype.size == 2 and metric == "l2" and d <= 256 and d % 8 == 0 and ctas_per_sm() > 1
    lean = fits and (defer or warps == 1)
    occupancy = RESIDENT_WARPS // warps if lean else 1
    options = {"metric": metric, "normalized": normalized, "warps": warps, "loads": loads, "occupancy": occupancy}
    rerank(
        queries,
        database,
        centre,
        scale,
        keys,
        longest,
        distances,
        indices,
        *hard_queries,
        **options,
        **layout,
    )
    if queue:
        heaps = [cake.scratch(each, (count_heaps(batches * q, k), k), "heaps") for each in (distances.dtype, i32)]
        recheck(queries, database, distances, indices, *queue, *heaps, metric=metric, occupancy=ctas_per_sm())
        merge_heaps(database, queue.counters, queue.queries, *heaps, distances, indices)
