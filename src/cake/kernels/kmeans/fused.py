"""k-means assign for any shape, with the centroids' norms found in the same launch."""

import math

import cake
from cake import Index, Out, Pipeline, Registers, Scalar, Slot, Strided, Tensor, Tile, View, bf16, f16, f32, i32, tune
from cake.kernels.kmeans.doubts import Contest, Handover, dealt_to_lanes, uncertainty
from cake.kernels.kmeans.exact import require_whole_vectors
from cake.kernels.kmeans.rivals import Rivals, Shortlist
from cake.kernels.kmeans.second_search import norm_term

B, N, K, D, PARTS = cake.dims("B N K D S")
Half = cake.OneOf(bf16, f16)
EXAMPLE = {"B": 3, "N": 2816, "K": 768, "D": 352}
DEPTH = 64
REGISTERS = {1: (None, None, None), 2: (160, 80, 112), 3: (128, 64, 32)}
"""For each number of search warpgroups: their budget, that of the norms, and the loader's."""


def fill(view: View, tensor: Tensor, at: tuple[Index, Index, Index], slot: Slot, aligned: bool) -> None:
    """By TMA if the rows are aligned, and otherwise through the loader's registers."""
    if aligned:
        view.tma_load(tensor, at, done=slot.full)
        return
    layout = cake.blocked(64, DEPTH, run=2)
    for row in cake.range(0, view.shape[0], 64):
        view.store(tensor.load(layout, at=(at[0], at[1] + row, at[2])), at=(row, 0))


class PointTiles:
    """A CTA's points in smem, 64 columns a stage. They stay there if they have `room`, and otherwise use the ring."""

    def __init__(self, x: Tensor, ring: Pipeline, points: int, room: int) -> None:
        self._x, self._ring, self._stages = x, ring, room // DEPTH
        if room:
            self._tile = cake.shared(x.dtype, (points, DEPTH), stages=self._stages, swizzle=128, name="x_tile")
            self._full = cake.barrier("x_full", stages=self._stages)
        else:
            self._tile = ring.buffer(x.dtype, (points, DEPTH), swizzle=128, name="x_tile")

    def load(self, at: tuple[Index, Index, Index], slot: Slot, is_first_group: Scalar, aligned: bool) -> None:
        """Points that stay are sent beside the first centroids, and all before the loader can find the ring full."""
        if not self._stages:
            fill(self._tile[slot], self._x, at, slot, aligned)
            return
        batch, first, col = at
        with cake.when(is_first_group):
            for stage in range(self._stages):
                is_due = col == min(stage, 4, self._ring.stages - 1) * DEPTH
                with cake.when(is_due & (stage * DEPTH < self._x.shape[2])):
                    self._full[stage].arrive(bytes=self._tile.bytes)
                    self._tile[stage].tma_load(self._x, (batch, first, stage * DEPTH), done=self._full[stage])

    def wait(self, col: Scalar, slot: Slot) -> View:
        if self._stages:
            self._full[col // DEPTH].wait(0)
        return self._tile[col // DEPTH if self._stages else slot]


def multiply_columns(scores: Tile, points: View, centroids: View, col: Scalar, d: Index) -> None:
    """Start the products of the 64 columns from `col`. In a row's last stage, skip the 16s that are only padding."""
    with cake.when(col + DEPTH <= d):
        cake.wgmma(scores, points, centroids.T, accumulate=col > 0)
    with cake.otherwise():
        for step in cake.range(0, d - col, 16):
            cake.wgmma(scores, points.cols(step, 16), centroids.cols(step, 16).T, accumulate=col + step > 0)


@cake.schedule(target="sm_90a", name="kmeans-search", example={**EXAMPLE, "S": 2})
def search_centroids(
    x: Strided[Tensor[Half, B, N, D]],
    centroids: Strided[Tensor[Half, B, K, D]],
    labels: Out[i32, B, N] | None,
    partial: Out[f32, B, PARTS, N, 4] | None,
    *,
    teams: int = 2,
    width: int = 128,
    room: int = 0,
    metric: str = "l2",
    aligned: bool = True,
    doubtful: Handover | None = None,
) -> None:
    """Each of `teams` warpgroups scores 64 points against `width` centroids at a time, 64 columns a step.

    Another warpgroup finds the centroids' norms from the same stages. Given `partial`, a CTA sees only a part of the
    centroids, and leaves there each point's best score, its label, whether it is crowded, and its squared norm.
    """
    (batches, n, d), k = x.shape, centroids.shape[1]
    cake.require((d > 0) & (k > 0), "D and K must be at least 1")
    if room:
        cake.require(d <= room, "D must be at most `room`")
        cake.require(aligned, "only aligned points can stay in shared memory")
    if aligned:
        require_whole_vectors(x, centroids)
    points, parts = 64 * teams, 1 if partial is None else partial.shape[1]
    free = cake.target().shared_bytes - 3072 - 2 * points * room
    stages = min(8, free // (2 * DEPTH * (width if room else width + points)))
    budgets = REGISTERS[teams]
    search = cake.role("search", warps=4, copies=teams, registers=budgets[0])
    norms = cake.role("norms", warps=4, registers=budgets[1])
    loader = cake.role("loader", warps=4, registers=budgets[2])
    ring = cake.pipeline("columns", stages, producer=loader, consumer=[search, norms])
    c_tile = ring.buffer(x.dtype, (width, DEPTH), swizzle=128)
    x_tiles = PointTiles(x, ring, points, room)
    terms = cake.pipeline("terms", 4, producer=norms, consumer=search)
    c_term = terms.buffer(f32, width)
    tile, part = cake.grid(batches * cake.cdiv(n, points), parts)
    batch, first = tile // cake.cdiv(n, points), tile % cake.cdiv(n, points) * points
    share = cake.cdiv(cake.cdiv(k, width), parts) * width
    start, stop = part * share, cake.minimum(part * share + share, k)
    groups, columns = cake.range(start, stop, width), cake.range(0, d, DEPTH)

    with loader, cake.leader() if aligned else cake.when(True):
        cake.launch_dependents()
        for base in groups:
            for col in columns:
                slot = ring.acquire()
                fill(c_tile[slot], centroids, (batch, base, col), slot, aligned)
                x_tiles.load((batch, first, col), slot, base == start, aligned)
                ring.commit(slot)

    with norms:
        rows = cake.blocked(width, DEPTH, run=8, across=norms.threads // width)
        for base in groups:
            squares = cake.zeros(f32, rows.with_extent(1, "partial"))
            for _ in columns:
                slot = ring.wait()
                values = c_tile[slot].load(rows).to(f32)
                ring.release(slot)
                squares += (values * values).fold("add", 1, chains=4)
            term = norm_term(squares.across_lanes("add"), metric)
            slot = terms.acquire()
            c_term[slot].store(cake.where(base + cake.row_index(rows) < k, term, math.nan))  # NaN never wins.
            terms.commit(slot)

    with search as me:
        layout = cake.fragment(64, width)
        found, rivals, square = cake.RunningArgmax(layout), Rivals(layout), cake.zeros(f32, layout.per_row)
        scores = cake.zeros(f32, layout)
        for base in groups:
            for col in columns:
                slot = ring.wait()
                own = x_tiles.wait(col, slot).rows(64 * me, 64)
                multiply_columns(scores, own, c_tile[slot], col, d)
                with cake.when(base == start):  # The points' own norms, while the products run.
                    values = own.ldmatrix().to(f32)
                    square += (values * values).sum(axis=1).relabel(layout.per_row)
                cake.wgmma_wait(1)
                with cake.when(col > 0):
                    ring.release(slot.previous)
            held = terms.wait()
            cake.wgmma_wait(0)
            ring.release()
            term = c_term[held].load(layout.per_col)
            terms.release(held)
            scores.set(scores * term if metric == "cosine" else scores + term)
            found.update(scores, base, chains=2)
            rivals.update(scores, base, scores.fold("max", 1, chains=2), *uncertainty(square, d, metric))

        contest = Contest(x, centroids, batch, metric, dealt_to_lanes(first + 64 * me, n, *found.result(), square))
        with rivals.when_any():
            contest.subtract_rivals(rivals.shortlists)
            if labels is not None or (aligned and not doubtful):  # Else the merge does, or hands the point over once.
                contest.settle_crowded(doubtful, (start, stop))
        if labels is not None:
            labels[batch, contest.row] = contest.label
        if partial is not None:
            fields = [contest.best, contest.label.bitcast(f32), contest.is_crowded.to(f32), contest.square]
            partial.store(cake.from_regs(f32, cake.private(4), fields), at=(batch, part, contest.row, 0))


@cake.schedule(
    target="sm_90a", name="kmeans-merge", example={**EXAMPLE, "S": 2}, dependent=True, blocks_per_sm="occupancy"
)
def merge_parts(
    x: Strided[Tensor[Half, B, N, D]],
    centroids: Strided[Tensor[Half, B, K, D]],
    partial: Tensor[f32, B, PARTS, N, 4],
    labels: Out[i32, B, N],
    *,
    metric: str = "l2",
    aligned: bool = True,
    doubtful: Handover | None = None,
    occupancy: int = 1,
) -> None:
    """Four lanes merge the results that the parts left for a point."""
    batches, n, d = x.shape
    if aligned:
        require_whole_vectors(x, centroids)
    team = cake.role("merge", warps=4)
    block = cake.grid(batches * cake.cdiv(n, 32))
    with team:
        batch, row = block // cake.cdiv(n, 32), block % cake.cdiv(n, 32) * 32 + cake.thread() // 4
        best, second, label, crowded_best = cake.var(-math.inf), cake.var(-math.inf), cake.var(0), cake.var(-math.inf)
        cake.grid_wait()
        square = partial[batch, 0, row, 3]

        def result_of(part: Index) -> Registers:
            return partial.load(cake.private(4), at=(batch, part + cake.lane() % 4, row, 0), other=-math.inf).regs

        def merge(score: Scalar, col: Scalar) -> None:
            label.set(cake.where((score > best) | ((score == best) & (col < label)), col, label))
            second.set(cake.maximum(second, cake.minimum(score, best)))
            best.set(cake.maximum(score, best))

        for first in cake.range(0, partial.shape[1], 32):
            for score, col, is_crowded, _ in [result_of(first + 4 * nth) for nth in range(8)]:
                merge(score, cake.maximum(col.bitcast(i32), 0))
                crowded_best.set(cake.maximum(crowded_best, cake.where(is_crowded > 0, score, -math.inf)))
        for bit in (1, 2):
            for each in (second, crowded_best):
                each.set(cake.maximum(each, cake.shuffle(each, xor=bit)))
            merge(*(cake.shuffle(value, xor=bit) for value in (best, label)))

        margin, matters_from = uncertainty(square, d, metric)
        floor = cake.where(best > matters_from, best - margin, math.nan)
        contest = Contest(x, centroids, batch, metric, (cake.where(cake.lane() % 4 == 0, row, n), best, label, square))
        with cake.when(cake.ballot(cake.maximum(second, crowded_best) >= floor) != 0, rare=True):
            contest.is_crowded.set(crowded_best >= floor)
            shortlist = Shortlist()
            for first in cake.range(0, partial.shape[1], 4):
                score, col, *_ = result_of(first)
                shortlist.push(col.bitcast(i32), score >= floor)
            contest.subtract_rivals([shortlist])
            contest.settle_crowded(doubtful, (0, centroids.shape[1]))
        labels[batch, contest.row] = contest.label


@cake.program(target="sm_90a", name="kmeans-assign-fused", example=EXAMPLE)
def assign_fused(
    x: Strided[Tensor[Half, B, N, D]],
    centroids: Strided[Tensor[Half, B, K, D]],
    labels: Out[i32, B, N],
    *,
    teams: int = tune(2, 1, 3),
    width: int = tune(128, 64),
    room: int = tune(0, 256, 512),
    split: bool = tune(False, True),
    metric: str = "l2",
    aligned: bool = True,
    doubtful: Handover | None = None,
) -> None:
    """The index of each point's nearest centroid. With `split`, idle multiprocessors each take a part of them."""
    (batches, n, _), shared = x.shape, {"metric": metric, "aligned": aligned, "doubtful": doubtful}
    if not split:
        search_centroids(x, centroids, labels, None, teams=teams, width=width, room=room, **shared)
        return
    groups, tiles = cake.cdiv(centroids.shape[1], width), batches * cake.cdiv(n, 64 * teams)
    groups_each = cake.cdiv(groups, cake.maximum(cake.sm_count() // cake.maximum(tiles, 1), 1))
    partial = cake.scratch(f32, (batches, cake.cdiv(groups, cake.maximum(groups_each, 1)), n, 4))
    search_centroids(x, centroids, None, partial, teams=teams, width=width, room=room, **shared)
    merge_parts(x, centroids, partial, labels, **shared, occupancy=4 if aligned else 2)
