"""Prefill for Hopper: one block for each sequence and head, with the float32 state in accumulator registers.

Chunks go round a ring (`ring.py`). Warpgroups that each hold 64 values of the state advance over them, and the mover
sends their outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import cake
from cake import Index, InOut, Layout, Out, Scalar, Strided, Tensor, Tile, bf16, f16, f32, tune
from cake.helpers import PingPong
from cake.kernels.kda import common
from cake.kernels.kda.chunks import ChannelRule
from cake.kernels.kda.common import (
    BOUNDS,
    COLS,
    HV,
    POOL,
    ROWS,
    Activations,
    B,
    Beta,
    Final,
    Gate,
    H,
    Initial,
    K,
    N,
    Offset,
    Sequences,
    Slot,
    StatePart,
    States,
    T,
    V,
)
from cake.kernels.kda.ring import TOKENS_BY_CHANNELS, Activators, Cursor, Helpers, Inputs, Piece, Ring, Stage
from cake.kernels.kda.scalar_chunks import ScalarRule

Half = cake.OneOf(bf16, f16)
EXAMPLE = {"B": 1, "T": 8192, "H": 96, "HV": 96, "K": 128, "V": 128, "N": 1, "BOUNDS": 2, "POOL": 1, "PAGES": 128}


@dataclass(frozen=True)
class Tuning:
    """`teams` warpgroups hold 64 values each. `width` and `rolled` are those of `ChannelRule`."""

    teams: int = 2
    preparers: int = 7
    stages: int = 10
    width: int = 32
    rolled: bool | None = None

    def ring(self, inputs: Inputs, activations: Activations, helpers: Helpers, held: int, releases: int) -> Ring:
        """Declare a ring for `held` values, with no more stages and preparers than fit."""
        cake.require(inputs.v.shape[2] % inputs.k.shape[2] == 0, "HV must be a multiple of H")
        keys = common.padded_keys(inputs.k.shape[3])
        preparers = min(self.preparers, 4 if keys > 128 else helpers.most_preparers)
        if inputs.has_scalar_gate:
            stages = min(self.stages, 4 if keys > 128 else 7 if inputs.q else 10)
            scalar_rule = ScalarRule(inputs, activations, keys, held, stages, preparers)
            return Ring(scalar_rule, inputs, stages, preparers, releases)
        wide = inputs.g.dtype is f32
        stages = min(self.stages, (4 if wide else 6) if keys > 128 else 8 if wide and keys == 128 else 12)
        spare = 0 if wide or activations.gate == "given" else helpers.spare
        rule = ChannelRule.declare(inputs, activations, keys, held, stages, preparers, spare, self.width, self.rolled)
        return Ring(rule, inputs, stages, preparers, releases, Activators(spare, rule.activator) if spare else None)


@dataclass(frozen=True)
class Segment:
    """Some tokens of a sequence, after `skipped` others."""

    sequence: Index
    batch: Index
    start: Index
    length: Index
    skipped: Index = 0

    def first_state(self, part: StatePart, layout: Layout, initial: Tensor | None, slot: Index) -> Tile:
        return part.load(initial, layout, slot)

    def final_slot(self, slot: Index) -> Index:
        return slot


class Work(Protocol):
    """The `count` segments that a launch shares out."""

    @property
    def sequences(self) -> Sequences: ...

    @property
    def count(self) -> Index: ...

    def choose(self, turn: Index, helpers: Helpers) -> Callable[[], Segment]: ...


@dataclass(frozen=True)
class WholeSequences:
    """A block for each sequence, the longest first."""

    sequences: Sequences

    @property
    def count(self) -> Index:
        return self.sequences.count

    def choose(self, turn: Index, helpers: Helpers) -> Callable[[], Segment]:
        sequence = turn
        if self.sequences.offsets:
            chosen = cake.shared(cake.i32, 1)
            # Only a role that gives registers up can run before a sync of the block.
            with helpers.roles[-1] as me, cake.when(me == 0):
                longest = self.sequences.longest_first(turn)
                with cake.leader():
                    chosen[0] = longest
            cake.sync_block()
            sequence = chosen[0]
        return lambda: Segment(sequence, *self.sequences.span(sequence))


def recur_by_chunk(
    inputs: Inputs,
    work: Work,
    states: States,
    out: Tensor,
    scale: Scalar,
    activations: Activations,
    tuning: Tuning,
) -> None:
    cake.require(0 < tuning.preparers <= 7, "there are 1 to 7 preparers")
    (value_heads, values), sequences = out.shape[2:], work.sequences
    states.require_shape(inputs.k.shape[3], values)
    common.require_aligned(out)
    keys = common.padded_keys(inputs.k.shape[3])
    teams = min(tuning.teams, cake.cdiv(values, 64), 1 if keys > 128 else 2)
    held, parts = 64 * teams, cake.cdiv(values, 64 * teams)
    registers: tuple[int | None, ...]
    if teams == 2:
        registers = (168, 136, 40) if inputs.has_scalar_gate else (144, 112)
    else:
        registers = (232, 136) if keys > 128 else (None, None)

    recurrence = cake.role("recurrence", warps=4, copies=teams, registers=registers[0])
    helpers = Helpers(*registers[1:])
    ring = tuning.ring(inputs, activations, helpers, held, releases=128 * teams)
    chunks, stages = ring.rule.chunks, ring.stages
    turns = PingPong(recurrence, wanted=inputs.has_scalar_gate)
    cake.require(not states.pages or states.page % ring.tokens == 0, f"a page is a multiple of {ring.tokens} tokens")

    block = cake.grid(work.count * value_heads * parts)
    common.assume_separate(out, sequences.offsets, states.slots, states.final, states.pages)
    locate = work.choose(block // (value_heads * parts), helpers)
    head, first_value = cake.var(block // parts % value_heads), block % parts * held
    segment = locate()
    # After a shuffle ptxas knows that a warp's lanes agree, which spares it registers.
    length = cake.shuffle(cake.var(segment.length), lane=0)
    slot = cake.shuffle(states.slot(segment.sequence), lane=0)
    piece, steps = Piece(segment.batch, segment.start, length, head, first_value), cake.range(0, length, ring.tokens)

    def recur(me: Index) -> None:
        part, pages, page = StatePart(head, first_value + 64 * me, states.v_first), states.pages, states.page
        first_page = cake.var(sequences.pages_before(segment.sequence, page) + segment.skipped // page) if pages else 0
        state = segment.first_state(part, cake.fragment(64, keys), states.initial, slot)
        cursor = Cursor(stages)
        with turns.taking_part(me):
            for token in steps:
                stored = token + ring.tokens >= length
                if pages:
                    stored |= (token + ring.tokens) % page == 0
                    with cake.when(token % page == 0):
                        part.store(pages, state, piece.batch, first_page + token // page)
                stage = cursor.wait(ring.prepared)
                chunks[stage].advance(state, 64 * me, turns.mine(me), stored)
                ring.advanced[stage].arrive()
        if states.final:
            part.store(states.final, state, segment.final_slot(slot))

    def store_rows(rows: cake.View, token: Index) -> None:
        # A mover with few registers takes a few rows at a time.
        layout = cake.blocked(4 if inputs.has_scalar_gate else ring.tokens, held, run=8)
        for first in cake.range(0, ring.tokens, layout.rows) if layout.rows < ring.tokens else [0]:
            at, inside = (piece.batch, piece.start + token + first, head, first_value), length - token - first
            tile = rows.rows(first, layout.rows).load(layout)
            out.store(tile, at=at, axes=TOKENS_BY_CHANNELS, mask=cake.row_index(layout) < inside)
        cake.fence()

    def store(chunk: Stage, token: Index) -> None:
        if not common.has_whole_vectors(out):
            return store_rows(chunk.values, token)
        with cake.when(length - token < ring.tokens):
            store_rows(chunk.values, token)
        with cake.otherwise(), cake.leader():
            chunk.values.tma_store(out, (piece.batch, piece.start + token, head, first_value), axes=TOKENS_BY_CHANNELS)
            cake.store_wait(reads_only=True)

    def move() -> None:
        ring.move(piece, store)
        with cake.leader():
            cake.store_wait()

    with recurrence as me:
        recur(me)
    helpers.run(ring, piece, lambda: cake.where(slot < 0, 0.0, scale), move)


@cake.schedule(
    target="sm_90a",
    name="kda-prefill",
    static=[K, V, ROWS, COLS],
    example={**EXAMPLE, "ROWS": 128, "COLS": 128},
    in_place=common.IN_PLACE,
)
def prefill(
    q: Strided[Tensor[Half, B, T, H, K]],
    k: Strided[Tensor[Half, B, T, H, K]],
    v: Strided[Tensor[Half, B, T, HV, V]],
    g: Strided[Tensor[Gate, B, T, HV, K]],
    beta: Strided[Tensor[Beta, B, T, HV]],
    a_log: Tensor[common.Rate, HV] | None,
    dt_bias: Tensor[common.Bias, HV, K] | None,
    offsets: Tensor[Offset, BOUNDS] | None,
    slots: Tensor[Slot, N] | None,
    initial: Strided[Tensor[Initial, POOL, HV, ROWS, COLS]] | None,
    final: Strided[InOut[Final, POOL, HV, ROWS, COLS]] | None,
    out: Strided[Out[Half, B, T, HV, V]],
    pages: InOut[common.Page, B, common.PAGES, HV, ROWS, COLS] | None,
    scale: f32,
    *,
    gate: str = "sigmoid",
    lower_bound: float = -5.0,
    beta_ceiling: float | None = 1.0,
    normalize: bool = True,
    v_first: bool = True,
    page: int = 64,
    teams: int = tune(2, 1),
    preparers: int = tune(7, 6, 4, 5),
    stages: int = tune(10, 8),
    width: int = tune(32, 64),
    rolled: bool | None = tune(None, False, True),
) -> None:
    """`gate` is `sigmoid`, `softplus` or `given`. Without `beta_ceiling`, beta is given too.

    `width` channels are prepared at a time, in a loop that by default is `rolled` only for an unbounded gate.
    """
    inputs, work = Inputs(q, k, v, g, beta, a_log, dt_bias), WholeSequences(Sequences(offsets, *q.shape[:2]))
    states = States(slots, initial, final, pages, page, v_first)
    activations = Activations(gate, lower_bound, beta_ceiling, normalize)
    recur_by_chunk(inputs, work, states, out, scale, activations, Tuning(teams, preparers, stages, width, rolled))


@cake.schedule(
    target="sm_90a",
    name="gated-delta-prefill",
    static=[K, V, ROWS, COLS],
    example={**EXAMPLE, "ROWS": 128, "COLS": 128},
    in_place=common.IN_PLACE,
    signature=prefill,
)
def gated_delta_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Strided[Tensor[Gate, B, T, HV, 1]],
    beta: Tensor,
    a_log: Tensor | None,
    dt_bias: Tensor[common.Bias, HV, 1] | None,
    offsets: Tensor | None,
    slots: Tensor | None,
    initial: Tensor | None,
    final: Tensor | None,
    out: Tensor,
    pages: Tensor | None,
    scale: f32,
    *,
    gate: str = "softplus",
    beta_ceiling: float | None = 1.0,
    normalize: bool = True,
    v_first: bool = False,
    page: int = 64,
    teams: int = tune(2, 1),
    preparers: int = tune(4, 3),
    stages: int = tune(7, 6),
) -> None:
    """As `prefill`, with one gate for each head."""
    inputs, work = Inputs(q, k, v, g, beta, a_log, dt_bias), WholeSequences(Sequences(offsets, *q.shape[:2]))
    states = States(slots, initial, final, pages, page, v_first)
    activations = Activations(gate, -5.0, beta_ceiling, normalize)
    recur_by_chunk(inputs, work, states, out, scale, activations, Tuning(teams, preparers, stages))
