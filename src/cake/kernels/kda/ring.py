"""The ring that chunks of tokens go round on Hopper: a mover fetches them, and warps take turns to prepare them.

What a chunk holds, and how it is prepared and applied, is a `Rule`: `chunks.py` for KDA, `scalar_chunks.py` for Gated
DeltaNet.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, Self

import cake
from cake import Index, Scalar, Tensor, Tile, View, bf16, f32
from cake.kernels.kda.squares import split

TOKENS_BY_CHANNELS = (1, 3)


@dataclass(frozen=True)
class Inputs:
    """A call's tokens and the gate's parameters. Without `q`, chunks are only prepared for `Stage.rewind`."""

    q: Tensor | None
    k: Tensor
    v: Tensor
    g: Tensor
    """[B, T, HV, K], or [B, T, HV, 1] for a scalar gate. `dt_bias` has the same last axis."""
    beta: Tensor
    a_log: Tensor | None
    dt_bias: Tensor | None

    @property
    def has_scalar_gate(self) -> bool:
        return bool(self.g.shape[3] == 1)

    def rate(self, head: Index) -> float | Scalar:
        return cake.var(cake.exp(self.a_log[head].to(f32))) if self.a_log else 1.0


@dataclass(frozen=True)
class Piece:
    """What one block works on: a run of one sequence's tokens, and one head's values from `first_value` on."""

    batch: Index
    start: Index
    length: Index
    head: Index
    first_value: Index


class Stage(ABC):
    """A chunk's shared memory, as a dataclass of views. The inputs are overwritten by what is made of them."""

    probes: View
    """Keys above queries, in bf16: what the state is multiplied by."""
    values: View
    """V; then O."""
    norms: View
    """For each key, then for each query: the factor on its product with the state."""
    f16_probes: View | None
    bf16_values: View | None
    """With f16 inputs, the same memory as `probes` and `values` in the other type."""

    def __getitem__(self, stage: Index) -> Self:
        return type(self)(*(None if view is None else view[stage] for view in vars(self).values()))

    @property
    def given(self) -> View:
        """The probes as they are loaded."""
        return self.probes if self.f16_probes is None else self.f16_probes

    @property
    def rounded_values(self) -> View:
        return self.values if self.bf16_values is None else self.bf16_values

    @property
    def tokens(self) -> int:
        return self.values.shape[0]

    @property
    def has_queries(self) -> bool:
        return self.probes.shape[0] > self.tokens

    @property
    def keys(self) -> View:
        return self.probes.rows(0, self.tokens)

    @property
    def queries(self) -> View:
        return self.probes.rows(self.tokens, self.tokens)

    def inputs(self) -> dict[str, View]:
        """Where TMA puts each of `Inputs`' tensors."""
        queries = {"q": self.given.rows(self.tokens, self.tokens)} if self.has_queries else {}
        return {"k": self.given.rows(0, self.tokens), **queries, "v": self.values}

    @abstractmethod
    def clear_tail(self, valid: Index) -> None:
        """Rows past the sequence's end are another's, and might be NaN."""

    @abstractmethod
    def advance(self, state: Tile, own: Index, turn: AbstractContextManager[None], stored: Scalar) -> None:
        """Take the [value, key] state over the chunk, and leave the outputs of the 64 values from `own` on.

        The state is probed in this warpgroup's `turn`. `stored` says whether it is about to leave the kernel.
        """

    @abstractmethod
    def rewind(self, transition: Tile, written: Tile, own: Index, precise: Scalar) -> None:
        """Put the chunk in front of the tokens that take a [key, value] state S to `transition @ S + written`.

        These are the matrices' 64 rows from `own` on. A probe of `transition` must keep more than bf16's bits: where
        keys repeat it should give nothing, and no later token corrects what it adds to `written` instead.
        """

    def absorb(self, transition: Tile, written: Tile, reach: Tile) -> None:
        """End a `rewind`. Column t of `reach` is what the last state gains for each unit that token t finds missing."""
        erased, kept = (reach * -self.norms.load(reach.layout.per_col, at=0)).to(bf16), reach.to(bf16)
        cake.wgmma(transition, erased, self.keys, commit=False)
        cake.wgmma(written, kept, self.rounded_values)
        cake.wgmma_wait(0)

    def absorb_precisely(self, transition: Tile, written: Tile, reach: Tile) -> None:
        """The same, to 16 bits."""
        norms = self.norms.load(reach.layout.per_col, at=0)
        for total, operand, factor in ((written, self.rounded_values, 1.0), (transition, self.keys, -norms)):
            high, low = split(reach * factor)
            cake.wgmma(total, low, operand, commit=False)
            cake.wgmma(total, high, operand)
            cake.wgmma_wait(0)


class Preparer(Protocol):
    """One warp's settings and its own shared memory."""

    def prepare(self, chunk: Any, fetched: Any, valid: Index) -> None:
        """Turn the inputs of a chunk, of which `valid` tokens count, into its operands."""


class Rule(Protocol):
    @property
    def chunks(self) -> Stage:
        """With one stage for each place in the ring."""

    def fetch(self, batch: Index, token: Index, head: Index) -> Any:
        """Start loading what is too narrow for TMA."""

    def preparer(self, me: Index, head: Index, scale: Callable[[], float | Scalar]) -> Preparer: ...


@dataclass(frozen=True)
class Activators:
    """Spare warps that take turns to apply the gate's activation, ahead of the preparers."""

    count: int
    start: Callable[[Index, Index], Callable[[Any], None]]
    """For a warp and a head, gives what to do to each chunk."""


def declare_tokens(inputs: Inputs, tokens: int, channels: int, rows: int, stages: int) -> tuple[View, View]:
    """A buffer for `rows` inputs of a chunk, and the same memory in bf16."""
    given = cake.shared(inputs.k.dtype, (rows * tokens, channels), stages=stages, swizzle=128)
    if given.dtype is bf16:
        return given, given
    return given, cake.shared(bf16, (rows * tokens, channels), stages=stages, swizzle=128, over=given)


def round_in_place(given: View, rounded: View) -> None:
    """The state needs bf16's range, and both operands of a product have one type."""
    if given.dtype is not bf16:
        layout = cake.blocked(16, given.shape[1], run=8, warps=1)
        for row in cake.range(0, given.shape[0], 16):
            rounded.rows(row, 16).store(given.rows(row, 16).load(layout).to(f32).to(bf16))
        cake.sync_warp()


def probe_and_decay(state: Tile, probes: View, decay: Callable[[int, Tile], Tile], span: int) -> Tile:
    """`state @ probes.T`, and decay the state. `decay` takes 16 of its columns and the first one's number.

    Only `span` columns are copied to bf16 at a time, to spare registers. They decay before the product starts: were
    they to change while it runs, ptxas would add a wait, and in some kernels serialize every product.
    """
    probed, span = cake.empty(f32, (64, probes.shape[0])), min(span, state.shape[1])
    for start in range(0, state.shape[1], span):
        rounded = state[:, start : start + span].to(bf16)
        for first in range(start, start + span, 16):
            state[:, first : first + 16] = decay(first, state[:, first : first + 16])
        cake.pin(state)
        cake.wgmma(probed, rounded, probes.cols(start, span).T, accumulate=start > 0)
        cake.wgmma_wait(0)
    return probed


class Cursor:
    """A place in the ring."""

    def __init__(self, stages: int, stage: Index = 0, phase: int = 0) -> None:
        self._stages, self._stage, self._phase = stages, cake.var(stage), cake.var(phase)

    def wait(self, barriers: cake.Barrier, step: int = 1) -> Index:
        """Wait here, move on, and give the stage that was waited for."""
        barriers[self._stage].wait(self._phase)
        return self.move(step)

    def move(self, step: int = 1) -> Index:
        stage = self._stage + 0
        wraps = stage + step >= self._stages
        self._stage.set(cake.where(wraps, stage + step - self._stages, stage + step))
        self._phase.set(cake.where(wraps, self._phase ^ 1, self._phase))
        return stage


class Helpers:
    """Eight warps, of which the last moves chunks in and out. Only whole warpgroups can trade registers.

    With one budget, they are one role with up to seven preparers. With two, the first warpgroup prepares, and the
    second has `spare` warps.
    """

    def __init__(self, *registers: int | None) -> None:
        names = ["helper"] if len(registers) == 1 else ["preparer", "mover"]
        self.roles = [
            cake.role(name, warps=1, copies=8 // len(names), registers=budget)
            for name, budget in zip(names, registers, strict=True)
        ]
        self.most_preparers, self.spare = (7, 0) if len(registers) == 1 else (4, 3)

    def run(self, ring: Ring, piece: Piece, scale: Callable[[], float | Scalar], move: Callable[[], None]) -> None:
        for role in self.roles:
            with role as me:
                if role is self.roles[0]:
                    with cake.when(me < ring.preparers):
                        ring.prepare(me, piece, scale)
                if role is self.roles[-1]:
                    ring.activate(me, piece)
                    with cake.when(me == role.copies - 1):
                        move()


class Ring:
    """Its user waits for `prepared`, and hands a stage back by `releases` arrivals on `advanced`.

    Chunks without queries come last to first, and must be whole.
    """

    def __init__(
        self,
        rule: Rule,
        inputs: Inputs,
        stages: int,
        preparers: int,
        releases: int,
        activators: Activators | None = None,
    ) -> None:
        cake.require(0 < preparers <= stages, "there are at least as many stages as preparers")
        self.rule, self.inputs, self.stages, self.preparers = rule, inputs, stages, preparers
        self.tokens, self._activators = rule.chunks[0].tokens, activators
        # A barrier on the way to a preparer always has the same waiter, which so sees each of its phases.
        turns = math.lcm(preparers, activators.count if activators else 1)
        self._arrivals = cake.cdiv(stages, turns) * turns
        self._loaded = cake.barrier("loaded", stages=self._arrivals)
        self._ready = cake.barrier("activated", 32, stages=self._arrivals) if activators else self._loaded
        self.prepared = cake.barrier("prepared", 32, stages=stages)
        self.advanced = cake.barrier("advanced", releases, stages=stages)

    def _first_token(self, piece: Piece, done: Index) -> Index:
        return piece.start + (done if self.inputs.q else piece.length - self.tokens - done)

    def move(self, piece: Piece, store: Callable[[Stage, Index], None] | None = None) -> None:
        """Once a stage has been advanced over, `store` its outputs and load the chunk that is one lap ahead."""
        cursor, arrival, lap = Cursor(self.stages, phase=1), Cursor(self._arrivals), self.stages * self.tokens
        key_head = cake.var(piece.head // (self.inputs.v.shape[2] // self.inputs.k.shape[2]))
        places = {"g": (piece.head, 0), "k": (key_head, 0), "q": (key_head, 0), "v": (piece.head, piece.first_value)}
        for token in cake.range(0, piece.length + (lap if store else 0), self.tokens):
            chunk, done = self.rule.chunks[cursor.wait(self.advanced)], self._loaded[arrival.move()]
            if store:
                with cake.when(token >= lap):
                    store(chunk, token - lap)
            cake.sync_warp()
            with cake.when(token < piece.length), cake.leader():
                views = chunk.inputs()
                done.arrive(bytes=sum(view.bytes for view in views.values()))
                for name in filter(views.__contains__, places):
                    at = (piece.batch, self._first_token(piece, token), *places[name])
                    views[name].tma_load(getattr(self.inputs, name), at, axes=TOKENS_BY_CHANNELS, done=done)

    def activate(self, me: Index, piece: Piece) -> None:
        if self._activators is None:
            return
        with cake.when(me < (step := self._activators.count)):
            own = self._activators.start(me, piece.head)
            cursor, arrival = Cursor(self.stages, me), Cursor(self._arrivals, me)
            for _ in cake.range(me * self.tokens, piece.length, step * self.tokens):
                turn = arrival.wait(self._loaded, step)
                own(self.rule.chunks[cursor.move(step)])
                self._ready[turn].arrive()

    def prepare(self, me: Index, piece: Piece, scale: Callable[[], float | Scalar]) -> None:
        own, chunks = self.rule.preparer(me, piece.head, scale), self.rule.chunks
        cursor, arrival = Cursor(self.stages, me), Cursor(self._arrivals, me)
        for token in cake.range(me * self.tokens, piece.length, self.preparers * self.tokens):
            fetched = self.rule.fetch(piece.batch, self._first_token(piece, token), piece.head)
            arrival.wait(self._ready, self.preparers)
            stage, valid = cursor.move(self.preparers), piece.length - token if self.inputs.q else self.tokens
            if self.inputs.q:
                with cake.when(valid < self.tokens):
                    chunks[stage].clear_tail(valid)
            else:
                round_in_place(chunks[stage].values, chunks[stage].rounded_values)
            own.prepare(chunks[stage], fetched, valid)
            cake.fence()
            self.prepared[stage].arrive()
