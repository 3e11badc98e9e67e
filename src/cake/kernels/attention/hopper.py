"""Attention for Hopper. Warpgroups take turns on the tensor cores, and each hides its softmax behind a product."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import gcd, inf
from typing import cast

import cake
from cake import Index, Out, Strided, Tensor, Tile, View, bf16, f16, f32, tune
from cake.helpers import PingPong
from cake.helpers.epilogue import StagedStores
from cake.helpers.operands import Operand
from cake.kernels.attention.problem import LOWER_RIGHT, Problem, Scores, Sequence, padded

B, H, G, T, S, D = cake.dims("B H G T S D")
Half = cake.OneOf(bf16, f16)
EXAMPLE = {"B": 2, "H": 16, "G": 16, "T": 8192, "S": 8192, "D": 128, "scale": 128**-0.5}
QUERIES = 128
REGISTERS = {1: (None, None), 2: (24, 240), 3: (24, 160)}
"""The budgets of the loader and of the warpgroups that multiply, by the number of the latter."""


@dataclass(frozen=True)
class Work:
    """One block of queries, and the blocks of keys that it sees. They are taken from the last to the first."""

    sequence: Sequence
    head: Index
    first: Index
    last_key: Index
    """The first key of the last block."""
    span: Index
    """The keys in the blocks before the last."""


class Scheduler:
    """Shares blocks of queries, of `rows` tokens in `pack` heads, out among CTAs. Every role iterates over it."""

    def __init__(self, problem: Problem, rows: int, keys: int, paired: bool, pack: int) -> None:
        self._problem, self._rows, self._keys, self._paired, self._pack = problem, rows, keys, paired, pack
        batches, self._heads, tokens = problem.q.shape[0], problem.q.shape[1] // pack, problem.q.shape[2]
        self._blocks = cake.cdiv(tokens, rows)
        self._per_head = cake.cdiv(self._blocks, 2) if paired else self._blocks
        if problem.q_offsets:
            # Packed sequences differ in work, so the hardware hands them out, the last tiles first.
            tiles = problem.packed_tiles(rows)
            self._item = cake.grid(tiles * self._heads)
            self._packed = problem.packed_tile(tiles - 1 - self._item // self._heads, rows)
        elif problem.table:
            self._item = cake.grid(batches * self._blocks * self._heads)
        else:
            self._items = cake.persistent(batches * self._heads * self._per_head)

    def __iter__(self) -> Iterator[Work]:
        if self._problem.q_offsets:
            yield self._work(self._packed[0], self._item % self._heads, self._packed[1])
            return
        if self._problem.table:
            batch, block = self._item // self._heads // self._blocks, self._item // self._heads % self._blocks
            yield self._work(
                self._problem.sequence(batch), self._item % self._heads, (self._blocks - 1 - block) * self._rows
            )
            return
        for item in self._items:
            for head, block in self._blocks_of(item):
                yield self._work(self._problem.sequence(head // self._heads), head % self._heads, block * self._rows)

    def _blocks_of(self, item: Index) -> Iterable[tuple[Index, Index]]:
        """Under a causal mask, late blocks are the most work: either each goes with an early one, or they go first."""
        blocks, heads = self._blocks, self._problem.q.shape[0] * self._heads
        if self._paired:
            early = item % self._per_head
            for half in cake.range(cake.where(2 * early + 1 == blocks, 1, 2)):
                yield item // self._per_head, cake.where(half == 0, blocks - 1 - early, early)
        elif self._problem.causal:
            yield item % heads, blocks - 1 - item // heads
        else:
            yield item // blocks, item % blocks

    def _work(self, sequence: Sequence, head: Index, first: Index) -> Work:
        begin, end = sequence.begin(first), sequence.end(first + self._rows - 1)
        begin = begin // self._keys * self._keys if self._problem.table else begin
        span = cake.maximum(end - begin - 1, 0) // self._keys * self._keys
        # A packed sequence's blocks end with it: the rows after the last one may hold anything.
        last_key = end - self._keys if self._problem.q_offsets else begin + span
        return Work(sequence, head * self._pack, first, last_key, span)


class Pages:
    """Blocks of keys from a paged cache. Each of the loader's four warps fetches a quarter, in boxes within a page.

    Unused rows may hold NaN, so the box with the last key is moved back to end there.
    """

    def __init__(self, problem: Problem, keys: int) -> None:
        self._problem, self._quarter = problem, keys // 4
        self._box = gcd(cast(int, problem.k.shape[2]), self._quarter)

    def send(self, ring: cake.Pipeline, tile: View, cache: Tensor, work: Work, group: Index, first_key: Index) -> None:
        problem, sequence, box = self._problem, work.sequence, self._box
        places = []
        for top in (self._quarter * cake.warp() + each for each in range(0, self._quarter, box)):
            key = first_key + top
            page = problem.page_of(
                sequence.batch, key, (key < sequence.keys) & (key + box > sequence.begin(work.first))
            )
            row = key % cache.shape[2] - cake.minimum(cake.maximum(key + box - sequence.keys, 0), box)
            places.append((top, (page, group, row, 0)))
        slot = ring.acquire()
        for top, at in places:
            tile[slot].rows(top, box).tma_load(cache, at, done=slot.full)
        ring.commit(slot)

    def last_keys(self, work: Work, layout: cake.Layout) -> Tile:
        """The key in each column of the last block, counted from its first. Repeated rows get one past the end."""
        length, columns = work.sequence.keys, cake.col_index(layout)
        whole, moved = length // self._box * self._box - work.last_key, columns - -length % self._box
        return cake.where(columns < whole, columns, cake.where(moved >= whole, moved, length))


def attend(
    problem: Problem,
    keys: int,
    stages: int,
    take_turns: bool,
    warpgroups: int,
    paired: bool,
    staged: bool,
    pack: int = 1,
) -> None:
    """A CTA takes 64 queries for each warpgroup, and `keys` keys at a time. `staged` stores through smem and TMA.

    With `pack=warpgroups`, they take the same tokens of neighbouring heads, which wastes less on a short sequence.
    """
    q, k, v, out, packed = problem.q, problem.k, problem.v, problem.out, bool(problem.q_offsets)
    rows, depth, width = 64 * warpgroups, padded(q.shape[3], 16), padded(v.shape[3], 16)
    loader = cake.role("loader", warps=4, registers=REGISTERS[warpgroups][0])
    math = cake.role("math", warps=4, copies=warpgroups, registers=REGISTERS[warpgroups][1])
    stores = StagedStores([out] if staged and not packed else [], 4 * warpgroups, width)
    q_bytes, k_bytes, v_bytes = (2 * n * padded(size, 64) for n, size in ((rows, depth), (keys, depth), (keys, width)))
    free = cake.target().shared_bytes - 1024 - stores.bytes - stages * k_bytes - 2 * v_bytes
    q_ring = cake.pipeline(
        "queries", 2 if free >= 2 * q_bytes and not (packed or problem.table) else 1, producer=loader, consumer=math
    )
    k_ring = cake.pipeline("keys", stages, producer=loader, consumer=math)
    v_ring = cake.pipeline("values", 2, producer=loader, consumer=math)
    q_tile = q_ring.buffer(q.dtype, (rows, padded(depth, 64)), swizzle=128)
    k_tile = k_ring.buffer(q.dtype, (keys, padded(depth, 64)), swizzle=128)
    v_tile = v_ring.buffer(q.dtype, (keys, padded(width, 64)), swizzle=128)
    turns = PingPong(math, take_turns)
    cake.require(pack == 1 or (pack == warpgroups and not problem.table), "`pack` is 1 or, without pages, `warpgroups`")
    cake.require(pack == 1 or (q.shape[1] % pack == 0) & (problem.group_size % pack == 0), "`pack` must divide H / G")
    scheduler = Scheduler(problem, rows // pack, keys, paired and bool(problem.causal) and not problem.window, pack)
    on_diagonal = problem.causal == LOWER_RIGHT or (problem.causal and keys % (rows // pack) != 0)
    pages = Pages(problem, keys) if problem.table else None
    masks_inner_blocks = packed or problem.window or on_diagonal

    def send(ring: cake.Pipeline, tile: View, tensor: Tensor, work: Work, group: Index, key: Index) -> None:
        if pages:
            return pages.send(ring, tile, tensor, work, group, key)
        ring.send(tile, tensor, (work.sequence.batch, group, key, 0))

    with loader, cake.leader("warp" if pages else "role"):
        for work in scheduler:
            group = work.head // problem.group_size
            last = work.sequence.first_key + work.last_key
            send(k_ring, k_tile, k, work, group, last)
            # Where four warps load, each takes a quarter of the queries too.
            own, slot = rows // (4 if pages else pack), q_ring.acquire()
            top = own * cake.warp() if pages else 0
            for head in range(pack):
                at = (work.sequence.batch, work.head + head, work.sequence.first_query + work.first + top, 0)
                q_tile[slot].rows(top + head * own, own).tma_load(q, at, done=slot.full)
            q_ring.commit(slot)
            for back in cake.range(0, work.span, keys):
                send(k_ring, k_tile, k, work, group, last - back - keys)
                send(v_ring, v_tile, v, work, group, last - back)
            send(v_ring, v_tile, v, work, group, last - work.span)

    with math as me, turns.taking_part(me), stores.storing(4 * me + cake.warp()):
        layout, rule = cake.fragment(64, keys), Scores(problem)
        problem.assume_rising_offsets()

        def start_scores(queries: cake.View, slot: cake.Slot) -> Tile:
            scores = cake.empty(f32, layout)
            cake.wgmma(scores, queries, k_tile[slot].cols(0, depth).T, accumulate=False, negate=problem.negated)
            return scores

        def adjust(scores: Tile, work: Work, key: Index) -> None:
            at = (work.sequence.batch, work.head, work.first, key)
            rule.adjust(scores, problem.bias.load(layout, at=at) if problem.bias else None)

        for block in scheduler:
            work = replace(block, head=block.head + me) if pack > 1 else replace(block, first=block.first + 64 * me)
            sequence, first = work.sequence, work.first
            queries, tokens = q_tile[q_ring.wait()].rows(64 * me, 64).cols(0, depth), first + cake.row_index(layout)
            softmax, acc = cake.RunningSoftmax(layout, rule.softmax_scale), cake.zeros(f32, (64, width))

            scores = start_scores(queries, k_ring.wait())
            cake.wgmma_wait(0)
            k_ring.release()
            adjust(scores, work, work.last_key)
            order = pages.last_keys(work, layout) if pages else None
            sequence.mask(scores, tokens, work.last_key, from_start=not packed, keys=order)
            softmax.update(scores)
            weights = scores.to(q.dtype)
            v_ring.wait()

            for back in cake.range(0, work.span, keys):
                slot, key = k_ring.wait(), work.last_key - back - keys
                with turns.mine(me):
                    scores = start_scores(queries, slot)
                    cake.wgmma(acc, weights, v_tile[v_ring.latest].cols(0, width))
                cake.wgmma_wait(1)
                k_ring.release(slot)
                adjust(scores, work, key)
                if masks_inner_blocks:
                    with cake.when(sequence.needs_mask(first, first + 63, key, keys), rare=True):
                        sequence.mask(scores, tokens, key, from_start=not packed)
                shrink = softmax.update(scores)
                cake.pin(scores)
                # ptxas would move the wait for the product above the softmax, were this wait not between them.
                following = v_ring.wait()
                cake.wgmma_wait(0)
                v_ring.release(following.previous)
                weights.set(scores.to(q.dtype))
                acc *= shrink

            q_ring.release()
            cake.wgmma(acc, weights, v_tile[v_ring.latest].cols(0, width))
            normalizer = softmax.normalizer()
            if problem.scales_values:
                normalizer *= problem.value_scale
            cake.wgmma_wait(0)
            v_ring.release()
            _store(problem, stores, work, tokens, acc * normalizer, softmax)


def _store(
    problem: Problem,
    stores: StagedStores,
    work: Work,
    tokens: Tile,
    result: Tile,
    softmax: cake.RunningSoftmax,
) -> None:
    sequence, out = work.sequence, problem.out
    at, own = (sequence.batch, work.head, sequence.first_query + work.first), True
    if sequence.padding is not None:
        result, own = sequence.without_padding(result, tokens, 0.0), tokens < sequence.stored
    if stores.tensors:
        place = dict(zip("bhmn", (*at[:2], at[2] + 16 * cake.warp(), 0), strict=True))
        stores.store(
            result.to(out.dtype).relabel(cake.fragment(16, result.shape[1], warps=1)), Operand(out, "bhmn"), place
        )
        stores.restart()
    else:
        out.store(result.to(out.dtype), at=(*at, 0), mask=own)
    if problem.lse:
        problem.lse.store(sequence.without_padding(softmax.log_sum_exp(), tokens, -inf), at=at, mask=own)


@cake.schedule(target="sm_90a", name="attention", static=[D], example=EXAMPLE)
def attention(
    q: Strided[Tensor[Half, B, H, T, D]],
    k: Strided[Tensor[Half, B, G, S, D]],
    v: Strided[Tensor[Half, B, G, S, D]],
    out: Out[Half, B, H, T, D],
    scale: f32,
    *,
    causal: bool = False,
    negated: bool = False,
    keys: int = tune(176, 128, 160),
    take_turns: bool = tune(True, False),
    stages: int = tune(2, 3),
    warpgroups: int = 2,
    paired: bool = True,
    staged: bool = False,
) -> None:
    """`out = softmax(scale * q @ k.T) @ v`, with `-scale` if `negated`. With `causal`, query t sees keys 0 to t."""
    keys = min(keys, QUERIES) if causal else keys  # The mask then lies within one block of keys.
    attend(Problem(q, k, v, out, scale, causal, negated), keys, stages, take_turns, warpgroups, paired, staged)
