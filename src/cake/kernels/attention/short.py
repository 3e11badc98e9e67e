"""Decoding over a short cache in one launch: a cluster of CTAs for each sequence and key head.

Its warps take the keys in turn, and join their results through shared memory. Most of such a call's time is latency,
so the loader divides nothing and waits for nothing before it asks for the keys.
"""

from __future__ import annotations

import math

import cake
from cake import Index, Tile, View, f32
from cake.helpers.portable import follow_previous_launch, multiply
from cake.kernels.attention.mma import Rows
from cake.kernels.attention.problem import Problem, Scores, padded

MOST_ROWS, MOST_SEQUENCES = 16, 65535
TARGETS = cake.targets_with("cluster", "multicast", "dependent_launch")
"""Those with 227 KiB of shared memory."""


def attend(problem: Problem, pack: int, rows: int, blocks: int, warps: int, keys: int, stages: int) -> None:
    """`pack` is H / G, and a key head has up to `rows` queries, 8 or 16. A warp takes `keys` keys at a time."""
    q, k, v, table = problem.q, problem.k, problem.v, problem.table
    (batches, heads, tokens, _), groups = q.shape, k.shape[1]
    depth, width = padded(q.shape[3], 16), max(64, 1 << (padded(v.shape[3], 16) - 1).bit_length())
    cake.require((tokens * pack <= rows) & (heads == pack * groups), f"a key head has up to {rows} queries")
    cake.require(k.dtype is q.dtype, "the cache is of the queries' type")
    rank, team, loader = cake.cluster(blocks), cake.role("team", warps), cake.role("loader", warps if table else 1)
    ring = cake.pipeline("keys", stages, producer=loader, consumer=team)
    k_tile = ring.buffer(q.dtype, (warps * keys, padded(depth, 64)), swizzle=128)
    v_tile = ring.buffer(q.dtype, (warps * keys, width), swizzle=128)
    exchange = _Exchange(rows, width, blocks, warps, k_tile)
    cta, batch = cake.grid(blocks * groups, batches)
    follow_previous_launch()
    group, sequence, box = cta // blocks, problem.sequence(batch), warps * keys // loader.warps
    first = sequence.begin(0) // keys * keys + rank * warps * keys
    starts = cake.range(first, sequence.end(tokens - 1), blocks * warps * keys)

    def shift(key: Index) -> Index:
        """A page's unused rows may hold NaN, so the box with the last key is moved back to end there."""
        return cake.maximum(key + keys - sequence.keys, 0) if table else 0

    with loader, cake.leader("warp"):
        top = cake.warp() * box
        for start in starts:
            page, row = batch, start + top
            if table:
                page, row = problem.page_of(batch, row), row % k.shape[2] - shift(row)
            slot = ring.acquire()
            for tile, tensor in ((k_tile, k), (v_tile, v)):
                tile[slot].rows(top, box).tma_load(tensor, (page, group, row, 0), done=slot.full, evict="first")
            ring.commit(slot)

    with team:
        if table:  # The first page numbers then come from L2, and not from memory after the lengths have.
            table.prefetch((batch, 16 * cake.thread()))
        own, rule, top = Rows(sequence, group * pack, 0, pack, rows), Scores(problem), cake.warp() * keys
        layout, queries = cake.fragment(16, keys, warps=1), own.load(q, depth)
        queries = -queries if problem.negated else queries
        softmax = cake.RunningSoftmax(layout, rule.softmax_scale)
        # Transposed, so that 8 queries need half as many registers and products as 16.
        acc = cake.zeros(f32, cake.fragment(width, rows, warps=1))
        for start in starts:
            key = start + top
            bias = own.load(problem.bias, keys, key) if problem.bias else None
            slot, scores = ring.wait(), cake.zeros(f32, layout)
            multiply(scores, queries, k_tile[slot].rows(top, keys).cols(0, depth).T)
            rule.adjust(scores, bias)
            sequence.mask(scores, own.tokens(layout), key - shift(key), from_start=True)
            if table:
                scores.set(cake.where(cake.col_index(layout) >= shift(key), scores, -math.inf))
            acc *= _along_columns(softmax.update(scores), acc.layout)
            for part in range(0, keys, 16):
                values = v_tile[slot].rows(top + part, 16).cols(0, width).T.ldmatrix(cake.fragment(width, 16, warps=1))
                cake.mma(acc, values, scores[:rows, part : part + 16].to(q.dtype).T)
            ring.release(slot)
        exchange.send(team, rank * warps + cake.warp(), acc, *softmax.top_and_sum())

    cake.sync_cluster()
    with team:
        for row in cake.range(cake.warp(), tokens * pack, warps):
            at, (result, top, total) = (batch, group * pack + row % pack, row // pack), exchange.receive(row)
            result *= cake.where(total == 0, 0.0, problem.value_scale * cake.rcp(total))
            problem.out.store(result.to(problem.out.dtype), at=(*at, rank * exchange.cols))
            if problem.lse:
                problem.lse.store(top + cake.log(total), at=at, mask=(cake.lane() == 0) & (rank == 0))


def _along_columns(by_row: Tile, layout: cake.Layout) -> Tile:
    """A value for each of a fragment's rows, as one for each column of `layout`."""
    columns = layout.per_col.slot_offsets[:, 1].tolist()
    moved = [cake.shuffle(by_row.regs[col // 8], lane=8 * (cake.lane() % 4) + 4 * (col % 8)) for col in columns]
    return cake.from_regs(f32, layout.per_col, moved)


class _Exchange:
    """Each CTA of the cluster receives every warp's result for its share of the columns."""

    def __init__(self, rows: int, width: int, blocks: int, warps: int, spent: View) -> None:
        """A lone CTA reuses the `spent` keys' memory, so that more fit on a multiprocessor."""
        self._rows, self._blocks, self._parts, self.cols = rows, blocks, blocks * warps, width // blocks
        self._pitch = self.cols + 4
        shape = self._parts, rows * self._pitch
        self._results = cake.shared(f32, shape, over=spent if blocks == 1 else None, name="results")
        self._tops, self._sums = (cake.shared(f32, rows * self._parts, name=name) for name in ("tops", "sums"))

    def send(self, team: cake.Role, part: Index, result: Tile, top: Tile, total: Tile) -> None:
        if self._blocks == 1:
            team.sync()
        for peer in range(self._blocks):
            results, tops, sums = (
                each.on(peer) if self._blocks > 1 else each for each in (self._results, self._tops, self._sums)
            )
            for value, (col, row) in zip(result.regs, result.layout.slot_offsets.tolist(), strict=True):
                if col // self.cols == peer:
                    own_row, own_col = row + 2 * (cake.lane() % 4), col % self.cols + cake.lane() // 4
                    results[part, own_row * self._pitch + own_col] = value
            with cake.when(cake.lane() % 4 == 0):
                for half in range(self._rows // 8):
                    at = (8 * half + cake.lane() // 4) * self._parts + part
                    tops[at], sums[at] = top.regs[half], total.regs[half]

    def receive(self, row: Index) -> tuple[Tile, cake.Scalar, cake.Scalar]:
        """A row's result, not yet divided by its sum; its greatest score; and that sum."""
        layout = cake.blocked(self._parts, self.cols, run=4, warps=1)
        tops, sums = (each.load(layout.per_row, at=row * self._parts) for each in (self._tops, self._sums))
        top = cake.maximum(tops.max(0).regs[0], -3e38)
        weights = cake.exp2((tops - top) * math.log2(math.e))
        results = self._results.load(layout, at=(0, row * self._pitch))
        return (weights * results).sum(0), top, (weights * sums).sum(0).regs[0]
