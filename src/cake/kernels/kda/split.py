"""Long sequences with few heads, cut into segments that blocks work on side by side. It is exact for any gates.

The delta rule is affine in the state: a segment takes S to `transition @ S + written`. So there are four launches.

1. `plan_segments` cuts each long sequence into *leading* segments of `span` tokens, and a tail.
2. `map_segments` finds each leading segment's two matrices. It goes from the last chunk to the first, since `written`
   is then a plain sum, and only `transition` is probed and decayed.
3. `scan_segments` applies the maps in turn, which gives the state before each segment.
4. `prefill_segments` is the ordinary prefill, with a block for each segment.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import cake
from cake import Index, Layout, Out, Scalar, Strided, Tensor, Tile, bf16, e4m3, f32, i32
from cake.kernels.kda import common
from cake.kernels.kda.common import (
    COLS,
    HV,
    ROWS,
    Activations,
    B,
    Gate,
    K,
    Sequences,
    StatePart,
    States,
    T,
    V,
)
from cake.kernels.kda.prefill import EXAMPLE, Segment, Tuning, prefill, recur_by_chunk
from cake.kernels.kda.ring import Cursor, Helpers, Inputs, Piece
from cake.kernels.kda.squares import split

G, CUTS, SEGMENTS, WIDE = cake.dims("G CUTS SEGMENTS WIDE")
"""G is K, or 1 for a scalar gate. A row of the batch has up to CUTS leading segments. WIDE is K with its padding."""
SEQUENCE, START, LENGTH, SKIPPED, ENTRY, LEADING = range(FIELDS := 6)
"""A segment's row in the plan. ENTRY is its first state's place in `carried`, or -1 if its sequence is whole. LEADING
is the same in every row: how many leading segments there are. Then come spare rows up to CUTS, then the tails."""
MOST_KEYS = 128
MOST_SEQUENCES = 4096
"""Every warp of the plan reads all the offsets."""
PRECISE_TOKENS = 64
"""A segment's last tokens weigh most in its map. What rounding took from them would add up over the segments."""
SCANNED = 16
"""The values of the state that one block of the scan holds."""


def segment_span(tokens: int, longest: int, lanes: int, sm_count: int, unit: int) -> int | None:
    """The segments' length, a multiple of `unit`, with which `lanes` blocks over each token fill the card once.

    None if a sequence of `longest` tokens would be quicker whole. Times are counted in tokens: a segment is visited
    twice, a step of the scan costs about 12, and the further launches about 600.
    """
    span = cake.cdiv(max(cake.cdiv(tokens, max(1, sm_count // lanes)), math.isqrt(6 * tokens)), unit) * unit
    return span if longest > 2.5 * span + 600 else None


@cake.schedule(target="sm_90a", name="delta-plan-segments", signature=prefill)
def plan_segments(offsets: Tensor | None, plan: Out[i32, SEGMENTS, FIELDS], tokens: i32, span: i32) -> None:
    """A warp finds each row. Nothing is cut unless the longest sequence gains by it, now that the launches are paid."""
    cake.require(span > 0, "a segment has tokens")
    sequences, team, row = Sequences(offsets, 1, tokens), cake.role("team", warps=1), cake.grid(plan.shape[0])
    cuts, groups = plan.shape[0] - sequences.count, cake.range(0, sequences.count, 32)

    def length_of(sequence: Index) -> Scalar:
        return cake.where(sequence < sequences.count, sequences.span(sequence)[2], 0)

    with team:
        longest = cake.var(0)
        for first in groups:
            longest.set(cake.maximum(longest, length_of(first + cake.lane())))
        cutting = cake.var(cake.warp_reduce("max", longest) - 256 > 2 * span)

        def leading_in(length: Index) -> Scalar:
            return cake.where(cutting, cake.maximum(length - 1, 0) // span, 0)

        turn = cake.maximum(row - cuts, 0)
        tail = cake.var(sequences.longest_first(turn, lambda length: length - span * leading_in(length)))
        leading, owner, owner_first = cake.var(0), cake.var(-1), cake.var(0)
        for first in groups:
            sequence = first + cake.lane()
            own = cake.var(leading_in(length_of(sequence)))
            through = leading + cake.warp_scan("add", own)
            with cake.when(cake.where(row < cuts, (through - own <= row) & (row < through), sequence == tail)):
                owner.set(sequence)
                owner_first.set(through - own)
            leading.set(cake.shuffle(through, lane=31))
        sequence, first_row = cake.warp_reduce("max", owner), cake.warp_reduce("max", owner_first)
        _, start, length = sequences.span(sequence)
        earlier = cake.where(row < cuts, row - first_row, leading_in(length))
        fields = {
            SEQUENCE: sequence,
            START: start + earlier * span,
            LENGTH: cake.where(row < cuts, span, length - earlier * span),
            SKIPPED: earlier * span,
            ENTRY: cake.where(row < cuts, 2 * row, cake.where(earlier == 0, -1, 2 * (first_row + earlier) - 1)),
        }
        with cake.leader():
            for field, value in fields.items():
                plan[row, field] = cake.where(sequence < 0, -1 if field == ENTRY else 0, value)
            plan[row, LEADING] = cake.minimum(leading, cuts)


@cake.schedule(target="sm_90a", name="delta-map-segments", static=[K, V, G, WIDE], signature=prefill)
def map_segments(
    k: Tensor,
    v: Tensor,
    g: Strided[Tensor[Gate, B, T, HV, G]],
    beta: Tensor,
    a_log: Tensor | None,
    dt_bias: Tensor[common.Bias, HV, G] | None,
    plan: Tensor[i32, SEGMENTS, FIELDS],
    transitions: Out[bf16, B, CUTS, HV, 2 * WIDE, WIDE],
    written: Out[f32, B, CUTS, HV, WIDE, V],
    *,
    gate: str = "sigmoid",
    lower_bound: float = -5.0,
    beta_ceiling: float | None = 1.0,
    normalize: bool = True,
) -> None:
    """A transition is stored as a high half above a low one. Warpgroups hold 64 rows of both matrices.

    That leaves preparers too few registers to unroll their loop.
    """
    (batches, cuts, heads, keys, values), inputs = written.shape, Inputs(None, k, v, g, beta, a_log, dt_bias)
    cake.require(keys == common.padded_keys(k.shape[3]) <= MOST_KEYS, "the maps have 64 or 128 keys, padding included")
    teams, held = keys // 64, 64 if values <= 64 else 128
    registers = (232, 136) if keys == 64 else (208, 72, 24) if inputs.has_scalar_gate else (192, 104, 24)
    recurrence = cake.role("recurrence", warps=4, copies=teams, registers=registers[0])
    helpers = Helpers(*registers[1:])
    activations = Activations(gate, lower_bound, beta_ceiling, normalize)
    ring = Tuning(stages=12, rolled=True).ring(inputs, activations, helpers, held, releases=128 * teams)
    parts = cake.cdiv(values, held)
    block = cake.grid(cuts * batches * heads * parts)
    for maps in (transitions, written):
        cake.assume_written(maps, "the plan's leading segments, and only they, have tokens and are scanned")

    cut, batch, head = block // (batches * heads * parts), block // (heads * parts) % batches, block // parts % heads
    start, length = (cake.shuffle(plan[cut, field], lane=0) for field in (START, LENGTH))
    piece = Piece(cake.var(batch), start, length, cake.var(head), block % parts * held)
    steps = cake.range(0, length, ring.tokens)

    with recurrence as me:
        layout, cursor = cake.fragment(64, keys), Cursor(ring.stages)
        transition = cake.where(
            cake.row_index(layout).broadcast_to(layout) + 64 * me == cake.col_index(layout), 1.0, 0.0
        )
        gained = cake.zeros(f32, (64, held))
        for done in steps:
            stage = cursor.wait(ring.prepared)
            ring.rule.chunks[stage].rewind(transition, gained, 64 * me, done < PRECISE_TOKENS)
            ring.advanced[stage].arrive()
        with cake.when(length > 0):
            written.store(gained, at=(batch, cut, head, 64 * me, piece.first_value))
            with cake.when(piece.first_value == 0):
                for number, half in enumerate(split(transition)):
                    transitions.store(half, at=(batch, cut, head, keys * number + 64 * me, 0))
    helpers.run(ring, piece, lambda: 1.0, lambda: ring.move(piece))


def swap_columns(tile: Tile, layout: Layout) -> Tile:
    """Between fragments whose threads hold runs of 2 and of 4 of their 16 columns. Every element keeps its row.

    The scan treats all columns alike, and its time goes with its requests to L2, which runs of 4 halve.
    """
    slots = [first + slot for first in range(0, layout.slots, 8) for slot in (0, 1, 4, 5, 2, 3, 6, 7)]
    return cake.from_regs(tile.dtype, layout, [tile.regs[slot] for slot in slots])


@cake.schedule(target="sm_90a", name="delta-scan-segments", static=[V, ROWS, COLS, WIDE], signature=prefill)
def scan_segments(
    plan: Tensor[i32, SEGMENTS, FIELDS],
    transitions: Tensor[bf16, B, CUTS, HV, 2 * WIDE, WIDE],
    written: Tensor[f32, B, CUTS, HV, WIDE, V],
    slots: Tensor | None,
    initial: Tensor | None,
    carried: Out[f32, B, 2 * CUTS, HV, WIDE, V],
    *,
    v_first: bool = True,
) -> None:
    """`carried[2 c]` gets the state before leading segment c and, before a tail, `carried[2 c + 1]` the one after.

    Only this launch reads a cut sequence's `initial`, which its tail may overwrite. Products keep 16 bits, or a slow
    decay's error would grow with every segment.
    """
    batches, _, heads, keys, values = written.shape
    team, loader = cake.role("team", warps=4), cake.role("loader", warps=1)
    ring = cake.pipeline("transitions", 3, producer=loader, consumer=team)
    matrices = ring.buffer(bf16, (2 * keys, keys), swizzle=128)
    halves = cake.shared(bf16, (2 * SCANNED, keys), swizzle=128)
    part, head, batch = cake.grid(cake.cdiv(values, SCANNED), heads, batches)
    cake.assume_written(carried, "the plan names only states of its leading segments")
    cake.assume_written(transitions, "the plan's leading segments have maps")
    leading = cake.shuffle(plan[0, LEADING], lane=0)
    cuts = cake.range(leading)

    with loader, cake.leader():
        for cut in cuts:
            ring.send(matrices, transitions, (batch, cut, head, 0, 0))

    with team:
        layout, first = cake.fragment(keys, SCANNED, e4m3), SCANNED * part
        state, opens = cake.zeros(f32, layout), cake.var(True)
        for cut in cuts:
            with cake.when(opens, rare=True):
                slot = common.state_slot(slots, initial, batch + plan[cut, SEQUENCE])
                state.set(StatePart(head, first, v_first).load(initial, layout.T, slot).T)
            for number, half in enumerate(split(swap_columns(state, cake.fragment(keys, SCANNED)))):
                halves.rows(SCANNED * number, SCANNED).T.stmatrix(half)
            cake.fence()
            team.sync()
            full, sums = ring.wait(), cake.empty(f32, (keys, 2 * SCANNED))
            cake.wgmma(sums, matrices[full].rows(keys, keys), halves.T, accumulate=False, commit=False)
            cake.wgmma(sums, matrices[full].rows(0, keys), halves.T)
            gained = written.load(layout, at=(batch, cut, head, 0, first))
            opens.set((plan[cut + 1, SKIPPED] == 0) | (cut + 1 == leading))
            carried.store(state, at=(batch, 2 * cut, head, 0, first))
            cake.wgmma_wait(0)
            ring.release(full)
            team.sync()
            state.set(swap_columns(sums[:, :SCANNED] + sums[:, SCANNED:], layout) + gained)
            with cake.when(opens, rare=True):
                carried.store(state, at=(batch, 2 * cut + 1, head, 0, first))


@dataclass(frozen=True, kw_only=True)
class PlannedSegment(Segment):
    carried: Tensor
    entry: Index
    is_tail: Scalar

    def first_state(self, part: StatePart, layout: Layout, initial: Tensor | None, slot: Index) -> Tile:
        state = cake.zeros(f32, layout)
        with cake.when(self.entry >= 0):
            state.set(StatePart(part.head, part.first_value, False).load(self.carried, layout, self.batch, self.entry))
        with cake.otherwise():
            state.set(part.load(initial, layout, self.final_slot(slot)))
        return state

    def final_slot(self, slot: Index) -> Index:
        return cake.where(self.is_tail, slot, -1)


@dataclass(frozen=True)
class PlannedSegments:
    """A block for each row of the plan, in each row of the batch."""

    sequences: Sequences
    plan: Tensor
    carried: Tensor

    @property
    def count(self) -> Index:
        return self.plan.shape[0] * self.sequences.batches

    def choose(self, turn: Index, helpers: Helpers) -> Callable[[], Segment]:
        row, batch = turn // self.sequences.batches, cake.var(turn % self.sequences.batches)
        sequence, start, length, skipped, entry = (
            cake.shuffle(self.plan[row, field], lane=0) for field in range(LEADING)
        )
        is_tail = 2 * row >= self.carried.shape[1]
        return lambda: PlannedSegment(
            batch + sequence, batch, start, length, skipped, carried=self.carried, entry=entry, is_tail=is_tail
        )


@cake.schedule(
    target="sm_90a",
    name="delta-prefill-segments",
    static=[K, V, G, ROWS, COLS, WIDE],
    in_place=common.IN_PLACE,
    signature=prefill,
)
def prefill_segments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Strided[Tensor[Gate, B, T, HV, G]],
    beta: Tensor,
    a_log: Tensor | None,
    dt_bias: Tensor[common.Bias, HV, G] | None,
    offsets: Tensor | None,
    slots: Tensor | None,
    initial: Tensor | None,
    final: Tensor | None,
    out: Tensor,
    pages: Tensor | None,
    scale: f32,
    plan: Tensor[i32, SEGMENTS, FIELDS],
    carried: Tensor[f32, B, 2 * CUTS, HV, WIDE, V],
    *,
    gate: str = "sigmoid",
    lower_bound: float = -5.0,
    beta_ceiling: float | None = 1.0,
    normalize: bool = True,
    v_first: bool = True,
    page: int = 64,
) -> None:
    cake.assume_written(out, "the plan's segments cover the sequences")
    for tensor in filter(None, (out, final, pages)):
        cake.assume_disjoint(tensor, "the plan's segments do not overlap, and a sequence has one tail")
    inputs = Inputs(q, k, v, g, beta, a_log, dt_bias)
    work = PlannedSegments(Sequences(offsets, *q.shape[:2]), plan, carried)
    states = States(slots, initial, final, pages, page, v_first)
    recur_by_chunk(inputs, work, states, out, scale, Activations(gate, lower_bound, beta_ceiling, normalize), Tuning())


@cake.program(
    target="sm_90a",
    name="delta-split-prefill",
    static=[K, V, G, ROWS, COLS],
    example={**EXAMPLE, "T": 16384, "H": 12, "HV": 12, "G": 128, "ROWS": 128, "COLS": 128, "span": 1504},
    in_place=common.IN_PLACE,
    signature=prefill_segments,
)
def split_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    offsets: Tensor | None,
    slots: Tensor | None,
    initial: Tensor | None,
    final: Tensor | None,
    out: Tensor,
    pages: Tensor | None,
    scale: f32,
    span: i32,
    *,
    gate: str = "sigmoid",
    lower_bound: float = -5.0,
    beta_ceiling: float | None = 1.0,
    normalize: bool = True,
    v_first: bool = True,
    page: int = 64,
) -> None:
    """`prefill`, or with G = 1 `gated_delta_prefill`, in segments of `span` tokens."""
    (batches, tokens, heads, values), keys = v.shape, common.padded_keys(k.shape[3])
    cake.require((span > 0) & (span < tokens), "a segment is shorter than a row of the batch")
    cake.require(span % (math.lcm(32, page) if pages else 32) == 0, "a segment is whole pages, and chunks of 32")
    cuts = (tokens - 1) // span
    plan = cake.scratch(i32, (cuts + Sequences(offsets, 1, tokens).count, FIELDS))
    transitions = cake.scratch(bf16, (batches, cuts, heads, 2 * keys, keys))
    written = cake.scratch(f32, (batches, cuts, heads, keys, values))
    carried = cake.scratch(f32, (batches, 2 * cuts, heads, keys, values))
    activations = {"gate": gate, "lower_bound": lower_bound, "beta_ceiling": beta_ceiling, "normalize": normalize}
    plan_segments(offsets, plan, tokens, span)
    map_segments(k, v, g, beta, a_log, dt_bias, plan, transitions, written, **activations)
    scan_segments(plan, transitions, written, slots, initial, carried, v_first=v_first)
    prefill_segments(
        *(q, k, v, g, beta, a_log, dt_bias, offsets, slots, initial, final, out, pages, scale, plan, carried),
        **activations,
        v_first=v_first,
        page=page,
    )
