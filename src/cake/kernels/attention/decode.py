"""Decoding at the speed of memory: stream-K over the keys, by the sequences' real lengths.

All sequences' keys are laid end to end in steps of 16, and each worker takes an equal share. A worker has warps for
every key head, and a CTA reads neighbouring heads of a page together. It leaves a partial result for each sequence that
it touches, and a dependent launch joins them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import cast

import cake
from cake import Index, Scalar, Tensor, f32, i32
from cake.helpers.portable import follow_previous_launch
from cake.kernels.attention.mma import Rows, multiply_cached
from cake.kernels.attention.problem import Problem, Scores, padded

KEYS, SHORTEST_SHARE = 16, 2
RING_BYTES, MOST_STAGES = 192 * 1024, 8
ENOUGH_BYTES = 128 * 1024
"""With more in flight, memory is slower."""
TARGETS = cake.targets_with("tma", "dependent_launch")


@dataclass(frozen=True)
class Partials:
    """Worker w leaves its result for sequence b in slot w + b, which no other pair of them shares."""

    results: Tensor
    """[slots, G, rows, DV], not yet divided by the sums."""
    tops: Tensor
    sums: Tensor
    """[slots, G, rows]: each row's greatest score, and its sum of exponentials less that."""
    spans: Tensor
    """[B, 2]: each sequence's first slot, and the one after its last."""


def first_step(problem: Problem, length: Index) -> Index:
    """Among a sequence's steps, the first that a window lets any query see."""
    return cake.maximum(length - problem.q.shape[2] + 1 - problem.window, 0) // KEYS if problem.window else 0


class Steps:
    """The steps of all the sequences, end to end. Each lane of a warp counts those of some neighbouring sequences."""

    def __init__(self, problem: Problem) -> None:
        self._problem, batches = problem, problem.q.shape[0]
        if not problem.lengths:
            self.total = batches * self._steps_of(0)
            return
        self._each, own = cake.cdiv(batches, 32), cake.var(0)
        for place in cake.range(self._each):
            batch = self._each * cake.lane() + place
            own += cake.where(batch < batches, self._steps_of(batch), 0)
        self._through = cake.warp_scan("add", own)
        self._before, self.total = self._through - own, cake.shuffle(self._through, lane=31)

    def locate(self, step: Index) -> tuple[Index, Index]:
        """The sequence in which a step lies, and how many of its steps come before."""
        if not self._problem.lengths:
            return step // self._steps_of(0), step % self._steps_of(0)
        lane = cake.popcount(cake.ballot(self._through <= step)).to(i32)
        batch, done = cake.var(self._each * lane), cake.var(step - cake.shuffle(self._before, lane=lane % 32))
        for _ in cake.range(self._each - 1):
            steps = cake.var(self._steps_of(batch))
            with cake.when(done >= steps):
                batch += 1
                done -= steps
        return batch, done

    def _steps_of(self, batch: Index) -> Index:
        """An empty sequence has one, which writes its zeros."""
        length = self._problem.sequence(batch).keys
        return cake.maximum(cake.cdiv(length, KEYS), 1) - first_step(self._problem, length)


class Cursor:
    """Where a worker is in its share, for one key head. Tiles are numbered across the grid."""

    def __init__(self, problem: Problem, tile: Index, batch: Index, done: Index) -> None:
        """The share starts after `done` steps of sequence `batch`."""
        self._problem = problem
        self.worker, self.group = cake.var(tile // problem.k.shape[1]), cake.var(tile % problem.k.shape[1])
        self.batch, self._length = cake.var(batch), cake.var(problem.sequence(batch).keys)
        self.key = cake.var((first_step(self._problem, self._length) + done) * KEYS)
        self.sequence = replace(problem.sequence(0), batch=self.batch, keys=self._length)

    @property
    def slot(self) -> Scalar:
        return self.worker + self.batch

    @property
    def starts_sequence(self) -> Scalar:
        return self.key == first_step(self._problem, self._length) * KEYS

    @property
    def ends_sequence(self) -> Scalar:
        return self.key + KEYS >= self._length

    @property
    def shift(self) -> Scalar:
        """The last step's box is moved back to end at the last key, because unused rows may hold NaN."""
        return cake.maximum(self.key + KEYS - self._length, 0)

    def advance(self) -> None:
        with cake.when(self.ends_sequence, rare=True):
            self.batch += 1
            self._length.set(self._problem.sequence(self.batch).keys)
            self.key.set(first_step(self._problem, self._length) * KEYS)
        with cake.otherwise():
            self.key += KEYS


def launch(problem: Problem, pack: int, strips: int, few_rows: bool) -> None:
    """`pack` is H / G, and a key head's queries fill up to `strips` strips of 16 rows, each with a warp of its own.

    With `few_rows`, several warps join each row of the result.
    """
    (batches, heads, tokens, size), (_, groups, _, width) = problem.q.shape, problem.v.shape
    cake.require(
        (tokens * pack <= 16 * strips) & (heads == pack * groups), f"a key head has up to {16 * strips} queries"
    )
    tile_bytes = KEYS * sum(padded(each * problem.k.dtype.size, 128) for each in (size, width))
    ring_bytes = min(RING_BYTES, cake.target().shared_bytes - 1024)
    # Four warps keep up with memory, unless their tiles are small.
    most = min(8 if tile_bytes <= 4096 else 4, ring_bytes // 3 // tile_bytes, most_warps(size, width) // strips)
    tiles = next(count for count in (8, 4, 2, 1) if count <= most)
    stages = min(max(3, min(ring_bytes, ENOUGH_BYTES) // (tiles * tile_bytes)), MOST_STAGES)
    workers = cake.maximum(tiles * cake.sm_count() // groups, 1)
    rows = (workers + batches, groups, tokens * pack)
    results = cake.scratch(f32, (*rows, width), "results")
    tops, sums = cake.scratch(f32, rows, "tops"), cake.scratch(f32, rows, "sums")
    partials = Partials(results, tops, sums, cake.scratch(i32, (batches, 2), "spans"))

    @cake.schedule(target=TARGETS, name="attention-decode", dependent=True)
    def decode() -> None:
        _attend(problem, partials, workers, pack, strips, tiles, stages)

    @cake.schedule(target=TARGETS, name="attention-join", dependent=True)
    def join() -> None:
        _join(problem, partials, pack, *((96, 16) if few_rows else (8, 128)))

    decode()
    join()


def most_warps(size: int, width: int) -> int:
    """The math warps that have enough registers together."""
    return 8 if max(size, width) <= 128 else 4


def _attend(
    problem: Problem, partials: Partials, workers: Index, pack: int, strips: int, tiles: int, stages: int
) -> None:
    """A stage has `tiles` tiles of 16 keys. Each has a loader warp and `strips` math warps, for one key head."""
    q, k, v, table, groups = problem.q, problem.k, problem.v, problem.table, problem.k.shape[1]
    depth, width = padded(q.shape[3], 16), padded(v.shape[3], 16)
    team = cake.role("math", tiles * strips, registers=200 if tiles == 8 else None)
    loader = cake.role("loader", tiles, registers=56 if tiles == 8 else None)
    ring = cake.pipeline("keys", stages, producer=loader, consumer=team)
    k_tile = ring.buffer(k.dtype, (tiles * KEYS, padded(depth, 128 // k.dtype.size)), swizzle=128)
    v_tile = ring.buffer(k.dtype, (tiles * KEYS, padded(width, 128 // k.dtype.size)), swizzle=128)
    planned = cake.named_barrier("planned", team.threads + loader.threads)
    shared_count, shared_starts = cake.shared(i32, 1), cake.shared(i32, (tiles, 2))
    problem.require_aligned(q)
    cta = cake.grid(cake.cdiv(workers * groups, tiles))
    cake.grid_wait()

    with loader:
        me, steps = cake.warp(), Steps(problem)
        share = cake.var(cake.maximum(cake.cdiv(steps.total, workers), SHORTEST_SHARE * strips))
        start = steps.locate((tiles * cta + me) // groups * share)
        with cake.leader():
            shared_count[0] = cake.minimum(share, steps.total - tiles * cta // groups * share)
        with cake.leader("warp"):
            shared_starts[me, 0], shared_starts[me, 1] = start
        planned.sync()
        count, cursor = shared_count[0], Cursor(problem, tiles * cta + me, *start)
        with cake.leader("warp"):
            for _ in cake.range(count):
                page, row = cursor.batch, cursor.key
                if table:
                    page, row = problem.page_of(cursor.batch, row, row < cursor.sequence.keys), row % k.shape[2]
                slot, at = ring.acquire(), (page, cursor.group, row - cursor.shift, 0)
                for tile, tensor in ((k_tile, k), (v_tile, v)):
                    tile[slot].rows(KEYS * me, KEYS).tma_load(tensor, at, done=slot.full, evict="first")
                ring.commit(slot)
                cursor.advance()
            cake.launch_dependents()

    with team:
        if table:  # The first page numbers then come from L2, and not from memory after the lengths have.
            line, lines = cta + cake.sm_count() * cake.lane(), cake.maximum(cake.cdiv(table.shape[1], 16), 1)
            with cake.when(cake.warp() == 0):
                table.prefetch((line // lines, line % lines * 16))
        for tensor in (partials.results, partials.tops, partials.sums, partials.spans):
            cake.assume_disjoint(tensor, "workers take the sequences in order")
            cake.assume_written(tensor, "each sequence's workers are those that its steps fall to")
        planned.sync()
        me, top, count = cake.warp() // strips, cake.warp() % strips * 16, shared_count[0]
        cursor = Cursor(problem, tiles * cta + me, shared_starts[me, 0], shared_starts[me, 1])
        own, rule = Rows(cursor.sequence, cursor.group * pack, top, pack), Scores(problem)
        layout = cake.fragment(16, KEYS, warps=1)
        queries = cake.zeros(q.dtype, cake.fragment(16, depth, warps=1))
        acc = cake.zeros(f32, cake.fragment(16, width, warps=1))
        softmax, tokens = cake.RunningSoftmax(layout, rule.softmax_scale), own.tokens(layout)
        starts, writes_spans = cake.var(True), (cursor.group == 0) & (top == 0) & (cake.lane() == 0)
        for step in cake.range(count):
            with cake.when(starts, rare=True):
                queries.set(-own.load(q, depth) if problem.negated else own.load(q, depth))
                softmax.restart()
                acc.set(0.0)
                partials.spans.store(cursor.slot, at=(cursor.batch, 0), mask=writes_spans & cursor.starts_sequence)
            slot, scores = ring.wait(), cake.zeros(f32, layout)
            multiply_cached(scores, queries, k_tile[slot].rows(KEYS * me, KEYS).cols(0, depth).T)
            rule.cap(scores)
            cursor.sequence.mask(scores, tokens, cursor.key - cursor.shift, from_start=True)
            scores.set(cake.where(cake.col_index(layout) >= cursor.shift, scores, -math.inf))
            acc *= softmax.update(scores)
            multiply_cached(acc, scores.to(q.dtype), v_tile[slot].rows(KEYS * me, KEYS).cols(0, width))
            ring.release(slot)
            starts.set(cursor.ends_sequence)
            with cake.when((starts | (step == count - 1)) & (cursor.batch < q.shape[0]), rare=True):
                partials.results.store(acc, at=(cursor.slot, cursor.group, top, 0))
                for tensor, by_row in zip((partials.tops, partials.sums), softmax.top_and_sum(), strict=True):
                    tensor.store(by_row, at=(cursor.slot, cursor.group, top))
                partials.spans.store(cursor.slot + 1, at=(cursor.batch, 1), mask=writes_spans & starts)
            cursor.advance()


def _join(problem: Problem, partials: Partials, pack: int, parts: int, cols: int) -> None:
    """Each warp takes `cols` columns of one row, and `parts` of its partial results at a time."""
    (batches, heads, tokens, width), team = problem.out.shape, cake.role("team", 4)
    across = cake.cdiv(cast(int, width), cols)
    block = cake.grid(cake.cdiv(batches * heads * tokens * across, team.warps))
    with team:
        row, col = (block * team.warps + cake.warp()) // across, (block * team.warps + cake.warp()) % across * cols
        batch, head, token = row // tokens // heads, row // tokens % heads, row % tokens
        place, layout = (head // pack, token * pack + head % pack), cake.blocked(parts, cols, run=4, warps=1)
        top, total, acc = cake.var(-3e38), cake.var(0.0), cake.zeros(f32, layout.per_col)
        follow_previous_launch()
        stop = partials.spans[batch, 1]
        for part in cake.range(partials.spans[batch, 0], stop, parts):
            real = part + cake.row_index(layout) < stop
            values = partials.results.load(layout, at=(part, *place, col), axes=(0, 3), mask=real)
            found = partials.tops.load(layout.per_row, at=(part, *place), axes=(0, None), mask=real, other=-math.inf)
            sums = partials.sums.load(layout.per_row, at=(part, *place), axes=(0, None), mask=real)
            most = cake.maximum(top, found.max(0).regs[0])
            shrink, weights = (cake.exp2((each - most) * math.log2(math.e)) for each in (top, found))
            acc.set(acc * shrink + (weights * values).sum(0))
            total.set(total * shrink + (weights * sums).sum(0).regs[0])
            top.set(most)
        factor = cake.where(total == 0, 0.0, problem.value_scale * cake.rcp(total))
        problem.out.store((acc * factor).to(problem.out.dtype), at=(batch, head, token, col))
        if problem.lse:
            problem.lse.store(top + cake.log(total), at=(batch, head, token), mask=(cake.lane() == 0) & (col == 0))
