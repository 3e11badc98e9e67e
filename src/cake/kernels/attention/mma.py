"""Attention by `mma.sync`, in 99 KiB of shared memory: for every target, and for few queries or a paged cache.

The query heads that share a key head are packed into the rows of one tile, so that decoding reads each key once.
"""

import math
import operator
from dataclasses import dataclass
from functools import reduce

import cake
from cake import Index, Out, Strided, Tensor, Tile, View, f32, tune
from cake.helpers.portable import EVERY_TARGET, Copy, Stream, follow_previous_launch, multiply
from cake.kernels.attention.hopper import EXAMPLE, B, D, G, H, Half, S, T
from cake.kernels.attention.problem import Problem, Scores, Sequence, padded

SHARED_BYTES = 96 * 1024


@dataclass(frozen=True)
class Rows:
    """A warp's 16 packed rows. Row r is token `r // pack` of head `first_head + r % pack`."""

    sequence: Sequence
    first_head: Index
    first: Index
    pack: int
    count: int = 16
    """With 8, the lower rows are known to be empty."""

    def tokens(self, layout: cake.Layout) -> Tile:
        return (self.first + cake.row_index(layout)) // self.pack

    def load(self, tensor: Tensor, cols: int, first_col: Index = 0) -> Tile:
        layout = cake.fragment(16, cols, warps=1)
        halves = [
            tensor.load(
                layout.per_col, at=(self.sequence.batch, head, self.sequence.first_query + token, first_col)
            ).regs
            for head, token in self._own()
        ]
        halves.append(cake.zeros(tensor.dtype, layout.per_col).regs)
        columns = layout.per_col.slot_offsets[:, 1].tolist()
        return cake.from_regs(
            tensor.dtype, layout, [halves[row // 8][columns.index(col)] for row, col in layout.slot_offsets.tolist()]
        )

    def store(self, tensor: Tensor, outer: tuple[Index, ...], tile: Tile) -> None:
        slots, lane = tile.layout.slot_offsets.tolist(), 2 * (cake.lane() % 4)
        for half, (head, token) in enumerate(self._own()):
            at, own = (*outer, head, self.sequence.first_query + token), token < self.sequence.stored
            if tile.shape[1] == 1:
                tensor.store(tile.regs[half], at=at, mask=own & (lane == 0))
            for col in range(0, tile.shape[1] - 1, 8):
                pair = tile.relabel(cake.private(2), [slots.index([8 * half, col + step]) for step in (0, 1)])
                tensor.store(pair, at=(*at, col + lane), mask=own)

    def _own(self) -> list[tuple[Index, Index]]:
        """The head and token of this thread's rows."""
        rows = (self.first + cake.lane() // 4 + half for half in range(0, self.count, 8))
        return [(self.first_head + row % self.pack, row // self.pack) for row in rows]


def attend(
    problem: Problem,
    warps: int,
    key_warps: int,
    stages: int,
    copies: str | None,
    pack: int = 1,
    splits: Index | None = None,
) -> None:
    """Each warp takes 16 rows, from `pack` heads, and `key_warps` warps share each step's keys. With `splits`, that
    many CTAs share a sequence's keys, and `out` and `lse` have a first axis for them."""
    q, k, v, out = problem.q, problem.k, problem.v, problem.out
    (batches, heads, tokens, _), depth, width = q.shape, padded(q.shape[3], 16), padded(v.shape[3], 16)
    k_cols, v_cols = (padded(size, 128 // k.dtype.size) for size in (depth, width))
    # A warp that takes all of a step's keys has registers for no more of them in e4m3 than in 16 bits.
    key_bytes = (k_cols + v_cols) * (k.dtype.size if key_warps > 1 else 2)
    keys = next(n for n in (64, 32, 16) if stages * n * key_bytes <= SHARED_BYTES)
    key_warps = min(key_warps, keys // 16)
    warps = key_warps if key_warps > 1 else warps
    rows, own_keys, gathered = 16 * warps // key_warps, keys // key_warps, bool(problem.table or problem.q_offsets)
    team = cake.role("team", warps)
    stream = Stream(team, stages, "cp.async" if gathered else copies)
    k_tile, v_tile = stream.buffer(k.dtype, (keys, k_cols), "k_tile"), stream.buffer(v.dtype, (keys, v_cols), "v_tile")

    cake.require((heads % pack == 0) & (problem.group_size % pack == 0), "`pack` must divide H / G")
    tiles = problem.packed_tiles(rows) if problem.q_offsets else cake.cdiv(tokens * pack, rows)
    units, parts = heads // pack, 1 if splits is None else splits
    item = cake.grid(batches * parts * tiles * units)
    unit, tile = item % units, tiles - 1 - item // units % tiles
    split, batch = item // units // tiles % parts, item // units // tiles // parts

    with team:
        follow_previous_launch()
        problem.assume_rising_offsets()
        sequence, first = (
            problem.packed_tile(tile, rows) if problem.q_offsets else (problem.sequence(batch), tile * rows)
        )
        group, warp = unit * pack // problem.group_size, cake.warp()
        own = Rows(sequence, unit * pack, first + 16 * (warp // key_warps), pack)
        begin, end = sequence.begin(first // pack), sequence.end((first + rows - 1) // pack)
        if splits is not None:
            share = cake.cdiv(cake.cdiv(_longest(problem, rows), splits), keys) * keys
            begin, end = begin + split * share, cake.minimum(end, begin + (split + 1) * share)
        begin, end = cake.var(begin), cake.var(end)

        def tiles_of(step: Index) -> list[Copy]:
            key = begin + step * keys
            if gathered:
                return _gather(problem, sequence, group, team, {k_tile: k, v_tile: v}, key, end)
            at = (cake.where(key < end, sequence.batch, -1), group, key, 0)  # Steps past the end fetch nothing.
            return [(k_tile, k, at), (v_tile, v, at)]

        layout, rule = cake.fragment(16, own_keys, warps=1), Scores(problem)
        queries, own_tokens = own.load(q, depth), own.tokens(layout)
        queries = -queries if problem.negated else queries
        softmax, acc = (
            cake.RunningSoftmax(layout, rule.softmax_scale),
            cake.zeros(f32, cake.fragment(16, width, warps=1)),
        )
        for step, stage in stream.over(cake.cdiv(cake.maximum(end - begin, 0), keys), tiles_of):
            top, scores = own_keys * (warp % key_warps), cake.zeros(f32, layout)
            key = begin + step * keys + top
            multiply_cached(scores, queries, k_tile[stage].rows(top, own_keys).cols(0, depth).T)
            rule.adjust(scores, own.load(problem.bias, own_keys, key) if problem.bias else None)
            with cake.when(sequence.needs_mask(own.first // pack, (own.first + 15) // pack, key, own_keys)):
                sequence.mask(scores, own_tokens, key, from_start=True)
            acc *= softmax.update(scores)
            multiply_cached(acc, scores.to(q.dtype), v_tile[stage].rows(top, own_keys).cols(0, width))

        result, (most, total) = acc * softmax.normalizer(), softmax.top_and_sum()
        if key_warps > 1:
            result, most, total = _merge_warps(team, k_tile, result, most, total)
        if problem.scales_values:
            result *= problem.value_scale
        result = sequence.without_padding(result, own_tokens, 0.0)
        outer = (sequence.batch,) if splits is None else (split, sequence.batch)
        with cake.when(warp % key_warps == 0):
            own.store(out, outer, result.to(out.dtype))
            if problem.sums:
                own.store(problem.sums, outer, total)
            if problem.lse:
                lse = most if problem.sums else most + cake.log(total)
                own.store(problem.lse, outer, sequence.without_padding(lse, own_tokens, -math.inf))


def _longest(problem: Problem, rows: int) -> Index:
    """The most keys that any tile sees. All sequences are cut into parts of one size, so that CTAs have equal work."""
    longest = problem.capacity
    if problem.lengths:
        most = cake.var(0)
        for batch in cake.range(cake.lane(), problem.lengths.shape[0], 32):
            most.set(cake.maximum(most, problem.length_of(problem.lengths[batch])))
        longest = cake.shuffle(cake.warp_reduce("max", most), lane=0)
    return cake.minimum(longest, problem.window + rows) if problem.window else longest


def _gather(
    problem: Problem,
    sequence: Sequence,
    group: Index,
    team: cake.Role,
    tiles: dict[View, Tensor],
    first: Index,
    end: Index,
) -> list[Copy]:
    """Eight threads copy each row, 16 bytes at a time. Rows from `end` are zeros, whatever memory holds there."""
    copies: list[Copy] = []
    piece, page_size = 16 // problem.k.dtype.size, problem.k.shape[2]
    for top in range(0, next(iter(tiles)).shape[0], team.threads // 8):
        row = top + cake.thread() // 8
        key = first + row
        if problem.table:
            at = (problem.page_of(sequence.batch, key, key < end), group, key % page_size)
        else:
            at = (cake.where(key < end, 0, -1), group, sequence.first_key + key)
        for tile, tensor in tiles.items():
            for left in range(0, tile.shape[1], 8 * piece):
                col = left + cake.thread() % 8 * piece
                copies.append((tile, tensor, (*at, col), (row, col)))
    return copies


def multiply_cached(acc: Tile, left: Tile, right: View) -> None:
    """`acc += left @ right`, where `right` may be e4m3."""
    if right.dtype is left.dtype:
        return multiply(acc, left, right)
    for start in range(0, right.shape[0], 16):
        widened = right.rows(start, 16).load(cake.fragment(acc.shape[1], 16, left.dtype, warps=1).T)
        cake.mma(acc, left[:, start : start + 16], widened.to(f32).to(left.dtype))


def _merge_warps(team: cake.Role, spent: View, result: Tile, most: Tile, own_sum: Tile) -> tuple[Tile, Tile, Tile]:
    """The warps' results, greatest scores and sums for the same rows, as one. The keys' buffer carries the results."""
    tops, sums = cake.shared(f32, 16 * team.warps), cake.shared(f32, 16 * team.warps)
    tops.store(most, at=16 * cake.warp())
    sums.store(own_sum, at=16 * cake.warp())
    team.sync()
    parts = [[each.load(most.layout, at=16 * warp) for each in (tops, sums)] for warp in range(team.warps)]
    top = reduce(cake.maximum, [part_top for part_top, _ in parts], cake.maximum(most, -3e38))
    total = reduce(operator.add, [cake.exp(part_top - top) * part_sum for part_top, part_sum in parts])
    result = result * cake.where(total > 0, cake.exp(most - top) * own_sum / total, 0.0)
    cols = min(result.shape[1], 32 if result.shape[1] % 32 == 0 else 16)
    shares, merged = cake.shared(f32, (16 * team.warps, cols), pad=8, over=spent), []
    for left in range(0, result.shape[1], cols):
        piece = result[:, left : left + cols]
        shares.store(piece, at=(16 * cake.warp(), 0))
        team.sync()
        first, *others = (shares.load(piece.layout, at=(16 * warp, 0)) for warp in range(team.warps))
        merged.append(sum(others, first))
        team.sync()
    return cake.concatenate(merged, axis=1), top, total


@cake.schedule(target=EVERY_TARGET, name="attention-mma", static=[D], example=EXAMPLE, dependent=True)
def attention(
    q: Strided[Tensor[Half, B, H, T, D]],
    k: Strided[Tensor[Half, B, G, S, D]],
    v: Strided[Tensor[Half, B, G, S, D]],
    out: Out[Half, B, H, T, D],
    scale: f32,
    *,
    causal: bool = False,
    negated: bool = False,
    stages: int = tune(3, 2),
    copies: str | None = None,
    warps: int = 8,
    key_warps: int = 1,
) -> None:
    """`out = softmax(scale * q @ k.T) @ v`, with `-scale` if `negated`. Each warp takes 16 queries."""
    attend(Problem(q, k, v, out, scale, causal, negated), warps, key_warps, stages, copies)
