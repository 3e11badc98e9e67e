"""Gated DeltaNet's chunks of 32 tokens. A scalar gate only scales rows and pairs, so keys and queries stay as they are.

With G the running sum of log decays, r and s the reciprocal norms of keys and queries, and S the state before a chunk:

    R = V - r e^G K S                  what S fails to recall
    O = s e^G Q S + A T R              A = s tril(Q K') D, where D[t, u] = e^(G[t] - G[u])
    S = e^G[-1] S + K' W R             T = (I + r^2 beta tril(K K', -1) D)^-1 r beta,  W = e^(G[-1] - G) T

No exponent is positive, so any gate is exact. Repeated keys cancel in T, which therefore keeps 16 bits. Rounding W and
W R only errs along the chunk's keys, where later tokens correct it; a state that is stored gets the remainder too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import cake
from cake import Index, Scalar, Tile, View, bf16, f32
from cake.kernels.kda import ring
from cake.kernels.kda.common import NORM_EPSILON, Activations, write_strength
from cake.kernels.kda.squares import (
    SIDE,
    coordinates,
    diagonal,
    precise_product,
    split,
    square,
    substitute,
)

CHUNK = 2 * SIDE
LOWER_BLOCKS, DIAGONAL_BLOCKS = ((0, 0), (1, 0), (1, 1)), ((0, 0), (1, 1))
WRITER, WRITER_REMAINDER, MIXER = range(3)
UNDERFLOW = -128.0
"""A token's log decay in bits at which nothing is left. Lower ones would only cost the running sum its precision."""
Block = tuple[int, int]
Halves = tuple[Tile, Tile]


@dataclass(frozen=True)
class ScalarChunk(ring.Stage):
    probes: View
    values: View
    norms: View
    matrices: View
    """W and, with queries, what rounding took from it and A T."""
    decay: View
    """e^G[-1]."""
    f16_probes: View | None
    bf16_values: View | None

    def matrix(self, number: int) -> View:
        return self.matrices.rows(CHUNK * number, CHUNK)

    def clear_tail(self, valid: Index) -> None:
        # Row by row, or ptxas would keep every address in a register.
        for row in cake.range(valid, CHUNK):
            for view in self.inputs().values():
                width = view.shape[1]
                view.store(cake.zeros(view.dtype, cake.blocked(1, width, run=width // 32)), at=(row, 0))
        cake.sync_warp()

    def advance(self, state: Tile, own: Index, turn: AbstractContextManager[None], stored: Scalar) -> None:
        tokens, values = cake.fragment(64, CHUNK), self.values.cols(own, 64).T
        wanted, decay = values.ldmatrix(tokens), self.decay[0]
        with turn:
            probed = ring.probe_and_decay(state, self.probes, lambda _, part: part * decay, span=128)
        missed = cake.fma(probed[:, :CHUNK], -self.norms.load(tokens.per_col, at=0), wanted.to(f32)).to(bf16)
        change = cake.empty(f32, tokens)
        cake.wgmma(change, missed, self.matrix(WRITER).T, accumulate=False)
        out = probed[:, CHUNK:] * self.norms.load(tokens.per_col, at=CHUNK)
        cake.wgmma(out, missed, self.matrix(MIXER).T)
        cake.wgmma_wait(1)
        cake.wgmma(state, change.to(bf16), self.keys)
        cake.wgmma_wait(1)
        cake.sync_warp()
        values.stmatrix(out.to(values.dtype))
        cake.fence()
        cake.wgmma_wait(0)
        with cake.when(stored, rare=True):
            lost = change - change.to(bf16).to(f32)
            cake.wgmma(lost, missed, self.matrix(WRITER_REMAINDER).T)
            cake.wgmma_wait(0)
            cake.wgmma(state, lost.to(bf16), self.keys)
            cake.wgmma_wait(0)

    def rewind(self, transition: Tile, written: Tile, own: Index, precise: Scalar) -> None:
        probed = cake.empty(f32, (64, CHUNK))
        for first in range(0, transition.shape[1], 32):
            (high, low), keys = split(transition[:, first : first + 32]), self.keys.cols(first, 32).T
            cake.wgmma(probed, low, keys, accumulate=first > 0, commit=False)
            cake.wgmma(probed, high, keys)
            cake.wgmma_wait(0)
        transition *= self.decay[0]
        cake.pin(transition)
        with cake.when(precise, rare=True):
            self.absorb_precisely(transition, written, self._reach(split(probed)))
        with cake.otherwise():
            self.absorb(transition, written, self._reach([probed.to(bf16)]))

    def _reach(self, probed: Sequence[Tile]) -> Tile:
        reach = cake.empty(f32, probed[0].layout)
        for number, part in enumerate(probed):
            cake.wgmma(reach, part, self.matrix(WRITER), accumulate=number > 0, commit=part is probed[-1])
        cake.wgmma_wait(0)
        return reach


class ScalarRule:
    def __init__(
        self, inputs: ring.Inputs, activations: Activations, keys: int, values: int, stages: int, preparers: int
    ) -> None:
        rows = 2 if inputs.q else 1
        self.inputs, self.activations = inputs, activations
        given, probes = ring.declare_tokens(inputs, CHUNK, keys, rows, stages)
        given_values, rounded_values = ring.declare_tokens(inputs, CHUNK, values, 1, stages)
        matrices = cake.shared(bf16, ((3 if inputs.q else 1) * CHUNK, CHUNK), stages=stages, swizzle=64)
        norms = cake.shared(f32, rows * CHUNK, stages=stages)
        decay = cake.shared(f32, 4, stages=stages)
        self.chunks = ScalarChunk(probes, given_values, norms, matrices, decay, given, rounded_values)
        self.systems = cake.shared(f32, (CHUNK, SIDE), stages=preparers, pad=4)
        self.vectors = cake.shared(f32, 3 * CHUNK, stages=preparers)

    def fetch(self, batch: Index, token: Index, head: Index) -> tuple[Scalar, Scalar]:
        return self.inputs.g[batch, token + cake.lane(), head, 0], self.inputs.beta[batch, token + cake.lane(), head]

    def preparer(self, me: Index, head: Index, scale: Callable[[], float | Scalar]) -> ScalarPreparer:
        inputs = self.inputs
        bias = inputs.dt_bias[head, 0].to(f32) if inputs.dt_bias else cake.var(0.0)
        rate = cake.var(inputs.rate(head))
        self.vectors[me][2 * CHUNK + cake.lane()] = cake.where(cake.lane() == SIDE, 1.0, 0.0)
        return ScalarPreparer(self.activations, rate, bias, scale(), self.systems[me], self.vectors[me])


@dataclass(frozen=True)
class ScalarPreparer:
    """It works on the three lower 16 x 16 blocks of a chunk's matrices."""

    activations: Activations
    rate: Scalar
    bias: Scalar
    scale: float | Scalar
    systems: View
    """The two diagonal blocks of the triangular system; then their inverses."""
    vectors: View
    """G in bits; beta; and a one amid zeros, whose windows are the rows of the identity."""

    def prepare(self, chunk: ScalarChunk, fetched: tuple[Scalar, Scalar], valid: Index) -> None:
        ring.round_in_place(chunk.given, chunk.probes)
        query_norms = self._norms(lambda: dot_products(chunk.queries, DIAGONAL_BLOCKS)) if chunk.has_queries else []
        # The queries are strips 2 and 3 of the probes.
        query_blocks = [(2 + down, across) for down, across in LOWER_BLOCKS if chunk.has_queries]
        pairs = dot_products(chunk.probes, [*LOWER_BLOCKS, *query_blocks])
        last, key_norms = self._sum_gates(*fetched, valid), self._norms(lambda: pairs)
        query_norms = [norm * self.scale for norm in query_norms]
        with cake.leader():
            chunk.decay[0] = cake.exp2(last)
        for strip, norm in enumerate(key_norms + query_norms):
            chunk.norms.store(norm * cake.exp2(self._by_row(strip % 2 * SIDE)), at=strip * SIDE)
        decays = {block: self._decays(*block) for block in LOWER_BLOCKS}
        reads = {
            (strip - 2, across): split(pairs[strip, across] * decays[strip - 2, across])
            for strip, across in query_blocks
        }
        inverse = self._invert({block: pairs[block] * decays[block] for block in LOWER_BLOCKS}, key_norms)
        remaining = [cake.exp2(last - self.vectors.load(square().per_col, at=SIDE * down)) for down in range(2)]
        writer = {(across, down): split(each * remaining[down]) for (down, across), each in inverse.items()}
        for half in (WRITER, WRITER_REMAINDER) if chunk.has_queries else (WRITER,):
            chunk.matrix(half).T.stmatrix(join({block: halves[half] for block, halves in writer.items()}))
        if chunk.has_queries:
            mixer = lower_product(reads, {block: split(each) for block, each in inverse.items()})
            chunk.matrix(MIXER).stmatrix(join({at: (each * query_norms[at[0]]).to(bf16) for at, each in mixer.items()}))

    def _sum_gates(self, raw_gate: Scalar, raw_beta: Scalar, valid: Index) -> Scalar:
        """Fill `vectors`, with a token in each lane, and give G[-1]."""
        lane, activations = cake.lane(), self.activations
        bits = activations.log_decay_in_bits(raw_gate.to(f32), self.bias, self.rate)
        sums = cake.warp_scan("add", cake.where(lane < valid, cake.maximum(bits, UNDERFLOW, propagate_nan=True), 0.0))
        cake.sync_warp()
        self.vectors[lane] = sums
        self.vectors[CHUNK + lane] = cake.where(lane < valid, write_strength(raw_beta, activations.beta_ceiling), 0.0)
        cake.sync_warp()
        return cake.shuffle(sums, lane=CHUNK - 1)

    def _by_row(self, first: int) -> Tile:
        return self.vectors.load(square().per_row, at=first)

    def _norms(self, gram: Callable[[], dict[Block, Tile]]) -> list[Tile]:
        """The reciprocal norms of both strips of rows."""
        if not self.activations.normalize:
            return [cake.full(f32, square().per_row, 1.0)] * 2
        blocks = gram()
        return [cake.rsqrt(diagonal(blocks[block]) + NORM_EPSILON) for block in DIAGONAL_BLOCKS]

    def _decays(self, down: int, across: int) -> Tile:
        """A block of tril(D)."""
        later, (row, col) = self._by_row(SIDE * down).broadcast_to(square()), coordinates()
        decays = cake.exp2(later - self.vectors.load(square().per_col, at=SIDE * across))
        return cake.where(col <= row, decays, 0.0) if down == across else decays

    def _invert(self, pairs: dict[Block, Tile], norms: list[Tile]) -> dict[Block, Tile]:
        """The transpose of each block of T. Substitution reads nothing on or above the diagonal."""
        strengths = [norms[half] * self._by_row(CHUNK + SIDE * half) for half in range(2)]
        lower = {block: each * (norms[block[0]] * strengths[block[0]]) for block, each in pairs.items()}
        for half in range(2):
            self.systems.store(lower[half, half], at=(SIDE * half, 0))
        cake.sync_warp()
        identity = self.vectors.load(cake.private(SIDE), at=2 * CHUNK + SIDE - cake.lane() % SIDE)
        substitute(self.systems, list(identity.regs), cake.lane() // SIDE * SIDE)
        first, second = (self.systems.rows(SIDE * half, SIDE).T.load(square()) * strengths[half] for half in range(2))
        coupled = precise_product(split(first), split(-lower[1, 0]))
        below = precise_product(split(coupled), split(self.systems.rows(SIDE, SIDE).load(square())))
        return {(0, 0): first, (1, 0): below, (1, 1): second}


def lower_product(left: dict[Block, Halves], transposed_right: dict[Block, Halves]) -> dict[Block, Tile]:
    sums = {block: cake.zeros(f32, square()) for block in LOWER_BLOCKS}
    for (down, across), total in sums.items():
        for middle in range(across, down + 1):
            precise_product(left[down, middle], transposed_right[middle, across], total)
    return sums


def join(blocks: dict[Block, Tile]) -> Tile:
    """A triangular matrix from its three blocks."""
    zeros = cake.zeros(bf16, square())
    strips = [cake.concatenate([blocks.get((down, across), zeros) for across in range(2)], 1) for down in range(2)]
    return cake.concatenate(strips, 0)


def dot_products(rows: View, wanted: Sequence[Block]) -> dict[Block, Tile]:
    """For pairs of strips of 16 rows, the one times the other's transpose."""
    sums = {pair: cake.zeros(f32, square()) for pair in wanted}
    for first in range(0, rows.shape[1], SIDE):
        part = rows.cols(first, SIDE).ldmatrix(cake.fragment(rows.shape[0], SIDE, warps=1))
        strips = [part[at : at + SIDE] for at in range(0, rows.shape[0], SIDE)]
        for (left, right), total in sums.items():
            cake.mma(total, strips[left], strips[right].T)
    return sums
