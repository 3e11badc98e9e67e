"""KDA's chunks. One warp turns 16 tokens into the three products that advance the state over them.

With G the running sum of log decays, r and s the reciprocal norms of keys and queries, and S the state before a chunk:

    R = V - r (K e^G) S                      what S fails to recall
    O = s ((Q e^G) S + A T R)                A = tril(Q e^G (K e^-G)'), L = the same of K, without its diagonal
    S = e^G[-1] S + (T' K e^(G[-1]-G))' R    T = (I + r^2 beta L)^-1 r beta

Folding T into the keys here takes a product out of the serial recurrence, and lets repeated keys cancel in float32.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import cake
from cake import Index, Layout, Scalar, Tile, View, bf16, f16, f32
from cake._released import former_names
from cake.kernels.kda import ring
from cake.kernels.kda.common import LOG2E, NORM_EPSILON, Activations, write_strength
from cake.kernels.kda.squares import (
    SIDE,
    coordinates,
    diagonal,
    lane_rows,
    product,
    split,
    square,
    substitute,
)

CHUNK = SIDE
SAFE_BOUND = -5.0
"""The lowest log decay a token for which e^G and e^-G of a whole chunk fit a float: 116 bits."""
CENTRE = 40.0
"""Under that bound, G is raised by this many bits, which leaves room at both ends for the keys' own size."""
PAIR_LIMIT = 13.0
"""Without a bound, a token's write decays by at most 13 bits a token within its chunk, which is past bf16's rounding.
The state's own decay is exact."""
PAIR_CENTRE = PAIR_LIMIT * CHUNK / 2
GATE_UNIT = 1024.0
"""Tensor cores sum the gates as f16, in bits times this, so that the slowest decays keep their precision."""
GATE_LIMIT = 63.0
LOG_SERIES = (0.06219023, -0.23279941, 0.44611787, -0.7181369, LOG2E)
"""log2(1 + s) / s on [0, 1] to 7e-5, well under f16's rounding. The highest power comes first."""


@dataclass(frozen=True)
class Chunk(ring.Stage):
    """Its probes are the keys and queries times e^G, and its norms r and s."""

    probes: View
    gates: View
    updates: View
    """Over the gates: T' K e^(G[-1]-G)."""
    values: View
    mixer: View
    """A T, if there are queries."""
    decay: View
    """e^G[-1], ordered so that a thread's four channels of each 16 are adjacent."""
    norms: View
    f16_probes: View | None = None
    bf16_values: View | None = None
    falls: View | None = None
    """Over the gates, if activators turn them into `GateActivation.activate`'s results."""

    def inputs(self) -> dict[str, View]:
        *probes, values = super().inputs().items()
        return dict([*probes, ("g", self.gates), values])

    def clear_tail(self, valid: Index) -> None:
        clear_tail(self, valid)

    def _decayed(self, first: int, part: Tile) -> Tile:
        return part * load_decay(self.decay.cols(first, 16), part.layout)

    def _start_probe(self, state: Tile) -> Tile:
        """The state decays while its bf16 copy is probed, if there are registers for a whole copy."""
        if state.shape[1] > 128:
            return ring.probe_and_decay(state, self.probes, self._decayed, span=128)
        probed = cake.empty(f32, (64, 2 * CHUNK))
        cake.wgmma(probed, state.to(bf16), self.probes.T, accumulate=False)
        for first in range(0, state.shape[1], 16):
            state[:, first : first + 16] = self._decayed(first, state[:, first : first + 16])
        return probed

    def advance(self, state: Tile, own: Index, turn: AbstractContextManager[None], stored: Scalar) -> None:
        tokens, values = cake.fragment(64, CHUNK), self.values.cols(own, 64).T
        with turn:
            probed = self._start_probe(state)
            wanted, key_norm = values.ldmatrix(tokens), self.norms.load(tokens.per_col, at=0)
            cake.wgmma_wait(0)
        missed, out = cake.fma(probed[:, :CHUNK], -key_norm, wanted.to(f32)).to(bf16), probed[:, CHUNK:]
        cake.pin(state)
        cake.wgmma(out, missed, self.mixer.T)
        cake.wgmma(state, missed, self.updates)
        query_norm = self.norms.load(tokens.per_col, at=CHUNK)
        cake.wgmma_wait(1)
        cake.sync_warp()
        values.stmatrix((out * query_norm).to(values.dtype))
        cake.fence()
        cake.wgmma_wait(0)

    def rewind(self, transition: Tile, written: Tile, own: Index, precise: Scalar) -> None:
        # Nearly all that rounding takes from a transition lies on its diagonal, which is far cheaper to probe again.
        block = own // SIDE + cake.warp()
        exact = own_diagonal(transition, block)
        lost = exact - exact.to(bf16).to(f32)
        updates = self.updates.cols(SIDE * block, SIDE).T.ldmatrix(square())
        probed = ring.probe_and_decay(transition, self.updates, self._decayed, span=64)
        cake.fence()
        reach = cake.fma(updates.relabel(probed.layout).to(f32), lost, probed)
        with cake.when(precise, rare=True):
            self.absorb_precisely(transition, written, reach)
        with cake.otherwise():
            self.absorb(transition, written, reach)


@dataclass(frozen=True)
class ChannelRule:
    """`width` channels are prepared at a time, in a loop that by default is `rolled` only for an unbounded gate."""

    inputs: ring.Inputs
    activations: Activations
    width: int
    rolled: bool | None
    chunks: Chunk
    systems: View
    remainders: View
    biases: View
    shrinkage: View | None

    @staticmethod
    def declare(
        inputs: ring.Inputs,
        activations: Activations,
        keys: int,
        values: int,
        stages: int,
        preparers: int,
        activators: int,
        width: int = 32,
        rolled: bool | None = None,
    ) -> ChannelRule:
        given, probes = ring.declare_tokens(inputs, CHUNK, keys, 2 if inputs.q else 1, stages)
        gates = cake.shared(inputs.g.dtype, (CHUNK, keys), stages=stages, swizzle=128)
        updates = cake.shared(bf16, (CHUNK, keys), stages=stages, swizzle=128, over=gates)
        given_values, rounded_values = ring.declare_tokens(inputs, CHUNK, values, 1, stages)
        mixer = cake.shared(bf16, (CHUNK, CHUNK), stages=stages, swizzle=32) if inputs.q else updates
        decay = cake.shared(f32, keys, stages=stages)
        norms = cake.shared(f32, 2 * CHUNK, stages=stages)
        falls = cake.shared(f16, (CHUNK, keys), stages=stages, swizzle=128, over=gates) if activators else None
        chunks = Chunk(probes, gates, updates, given_values, mixer, decay, norms, given, rounded_values, falls)
        systems = cake.shared(f32, (2 * CHUNK, CHUNK), stages=preparers, pad=4)
        remainders = cake.shared(bf16, (CHUNK, keys), stages=preparers, swizzle=128)
        biases = cake.shared(f32, keys, stages=activators or preparers)
        shrinkage = None if is_bounded(activations) else cake.shared(f32, keys, stages=preparers)
        return ChannelRule(inputs, activations, width, rolled, chunks, systems, remainders, biases, shrinkage)

    def fetch(self, batch: Index, token: Index, head: Index) -> Scalar:
        return self.inputs.beta[batch, token + cake.lane() % CHUNK, head]

    def _gates(self, me: Index, head: Index) -> GateActivation:
        bias, keys = self.inputs.dt_bias, self.chunks[0].keys.shape[1]
        gates = GateActivation(self.activations, self.inputs.rate(head), self.biases[me])
        if self.activations.gate != "given":
            channels = cake.blocked(1, keys, run=keys // 32)
            gates.set_bias(bias.load(channels, at=(head, 0)).to(f32) if bias else cake.zeros(f32, channels))
            cake.sync_warp()
        return gates

    def activator(self, me: Index, head: Index) -> Callable[[Chunk], None]:
        gates = self._gates(me, head)

        def activate(chunk: Chunk) -> None:
            assert chunk.falls is not None
            layout = cake.blocked(2, chunk.gates.shape[1], run=4, warps=1)
            for row in cake.range(0, CHUNK, layout.rows):
                chunk.falls.store(gates.activate(chunk.gates.load(layout, at=(row, 0)), 0), at=(row, 0))

        return activate

    def preparer(self, me: Index, head: Index, scale: Callable[[], float | Scalar]) -> ChannelPreparer:
        gates = self._gates(me, head) if self.chunks.falls is None else None
        rolled = not is_bounded(self.activations) if self.rolled is None else self.rolled
        memory = self.systems[me], self.remainders[me], None if self.shrinkage is None else self.shrinkage[me]
        return ChannelPreparer(self.activations, gates, scale(), *memory, self.width, rolled)


def is_bounded(activations: Activations) -> bool:
    return activations.gate == "sigmoid" and activations.lower_bound >= SAFE_BOUND


def short_softplus_in_bits(x: Tile) -> Tile:
    """`log2(1 + 2^x)` to f16's relative precision, with one special function."""
    small = cake.exp2(-abs(x))
    series = cake.fma(small, *LOG_SERIES[:2])
    for coefficient in LOG_SERIES[2:]:
        series = cake.fma(series, small, coefficient)
    return cake.fma(series, small, cake.maximum(x, 0.0))


@dataclass(frozen=True)
class GateActivation:
    """A head's gate activation, which gives minus the log decay in units of 1 / GATE_UNIT bits."""

    activations: Activations
    rate: float | Scalar
    offsets: View

    @property
    def _ceiling(self) -> float:
        return -self.activations.lower_bound * LOG2E * GATE_UNIT

    def set_bias(self, bias: Tile) -> None:
        if self.activations.gate == "sigmoid":
            self.offsets.store(bias * (self.rate * -LOG2E) - cake.log2(cake.var(self._ceiling)))
        else:
            self.offsets.store(bias * LOG2E)

    def activate(self, raw: Tile, first: int) -> Tile:
        if self.activations.gate == "given":
            fall = raw.to(f32) * (-LOG2E * GATE_UNIT)
        else:
            offsets = self.offsets.load(raw.layout.per_col, at=first)
            if self.activations.gate == "sigmoid":
                fall = cake.rcp(cake.exp2(cake.fma(raw.to(f32), self.rate * -LOG2E, offsets)) + 1 / self._ceiling)
            else:
                fall = short_softplus_in_bits(cake.fma(raw.to(f32), LOG2E, offsets)) * (self.rate * GATE_UNIT)
        return fall.to(f16) if is_bounded(self.activations) else cake.minimum(fall.to(f16), GATE_LIMIT * GATE_UNIT)


def clear_tail(chunk: Chunk, valid: Index) -> None:
    for view in chunk.inputs().values():
        layout = cake.blocked(CHUNK, 64, run=16 // view.dtype.size, warps=1)
        for first in range(0, view.shape[1], 64):
            part = view.cols(first, 64)
            part.store(cake.where(cake.row_index(layout) < valid, part.load(layout), 0.0))
    cake.sync_warp()


class Squares:
    """Rows' squared norms. Tensor cores need fewer instructions, but a `frugal` sum leaves a loop more registers."""

    def __init__(self, frugal: bool) -> None:
        self._frugal, self._sums = frugal, cake.zeros(f32, square(8 if frugal else CHUNK))

    def add(self, rows: Tile) -> None:
        if not self._frugal:
            return cake.mma(self._sums, rows, rows.T)
        for first in range(0, rows.shape[1], 8):
            part = rows[:, first : first + 8].to(f32)
            self._sums.set(cake.fma(part, part, self._sums))

    def total(self) -> Tile:
        return self._sums.sum(axis=1) if self._frugal else diagonal(self._sums)


@dataclass(frozen=True)
class ChannelPreparer:
    activations: Activations
    gates: GateActivation | None
    """None if activators have applied them."""
    scale: float | Scalar
    systems: View
    """16 rows each of A and L."""
    remainders: View
    """What rounding to bf16 took from K e^-G. With one key repeated, its errors would pile up in the state."""
    shrinkage: View | None
    """Without a bound: e^G[-1] as the pairs count it. With one, that is the chunk's own decay."""
    width: int
    rolled: bool

    def _falls(self, chunk: Chunk, first: int) -> Tile:
        operand, raw = cake.fragment(self.width, CHUNK, warps=1).T, chunk.gates.cols(first, self.width)
        if self.gates is None:
            assert chunk.falls is not None
            return chunk.falls.cols(first, self.width).ldmatrix(operand)
        return self.gates.activate(raw.ldmatrix(operand) if raw.dtype.bits == 16 else raw.load(operand), first)

    def prepare(self, chunk: Chunk, raw_beta: Scalar, valid: Index) -> None:
        (row, col), lift = coordinates(), 2.0**CENTRE if is_bounded(self.activations) else 1.0
        pairs, squares = self._decay_and_pair(chunk, valid)
        key_norm, *query_norm = (
            cake.rsqrt(each + NORM_EPSILON) if self.activations.normalize else cake.full(f32, square().per_row, 1.0)
            for each in squares
        )
        chunk.norms.store(key_norm * (1 / lift), at=0)
        if chunk.has_queries:
            chunk.norms.store(query_norm[0] * (1 / lift) * self.scale, at=CHUNK)
        own = cake.where(cake.lane() < valid, write_strength(raw_beta, self.activations.beta_ceiling), 0.0)
        beta = cake.from_regs(f32, key_norm.layout, [cake.shuffle(own, lane=top + cake.lane() // 4) for top in (0, 8)])
        lower = cake.where(col < row, pairs[0] * (key_norm * key_norm * beta), 0.0)
        mixer, inverse = solve(self.systems, lower, cake.where(col <= row, pairs[-1], 0.0))
        strength = key_norm * beta
        if chunk.has_queries:
            chunk.mixer.T.stmatrix((mixer * (strength * lift)).to(bf16))
        self._fold_into_keys(chunk, inverse * (strength * lift))

    def _decay_and_pair(self, chunk: Chunk, valid: Index) -> tuple[list[Tile], list[Tile]]:
        """Decay the keys and any queries in place. Give L and A before masking, and the squared norms of K and Q."""
        (row, col), width, bounded = coordinates(), self.width, is_bounded(self.activations)
        up_to = cake.where((col <= row) & (col < valid), -1 / GATE_UNIT, 0.0).to(f16)
        strips = range(0, chunk.probes.shape[0], CHUNK)
        pairs, squares = [cake.zeros(f32, square()) for _ in strips], [Squares(self.rolled) for _ in strips]
        for first in (cake.range if self.rolled else range)(0, chunk.keys.shape[1], width):
            fall = self._falls(chunk, first)
            probes = [chunk.given.rows(at, CHUNK).cols(first, width).ldmatrix(square(width)) for at in strips]
            cake.sync_warp()
            if self.activations.normalize:
                for sums, each in zip(squares, probes, strict=True):
                    sums.add(each)
            probes, log_decay = [each.to(f32) for each in probes], product(up_to, fall)
            keys, log_decay = probes[0], log_decay + CENTRE if bounded else log_decay
            decay = cake.exp2(log_decay)
            decayed = [(each * decay).to(bf16) for each in probes]
            for at, each in zip(strips, decayed, strict=True):
                chunk.probes.rows(at, CHUNK).cols(first, width).stmatrix(each)
            store_last_row(chunk.decay, decay * 2.0**-CENTRE if bounded else decay, first)
            if self.shrinkage is not None:
                log_decay = cake.full(f32, square(width), PAIR_CENTRE)
                cake.mma(log_decay, up_to, cake.minimum(fall, PAIR_LIMIT * GATE_UNIT))
                decay = cake.exp2(log_decay)
                decayed = [(each * decay).to(bf16) for each in probes]
                store_last_row(self.shrinkage, decay, first)
            grown_keys, remainder = split(keys * cake.exp2(-log_decay))
            chunk.updates.cols(first, width).stmatrix(grown_keys)
            self.remainders.cols(first, width).stmatrix(remainder)
            for total, each in zip(pairs, decayed, strict=True):
                cake.mma(total, each, grown_keys.T)
        return pairs, [each.total() for each in squares]

    def _fold_into_keys(self, chunk: Chunk, inverse: Tile) -> None:
        """Multiply the keys by `inverse`, both to 16 bits. Rows are channels here: shared memory transposes them."""
        high, low = (part.T for part in split(inverse))
        shrinkage = chunk.decay if self.shrinkage is None else self.shrinkage
        channels, layout = chunk.updates.shape[1], cake.fragment(64, CHUNK, warps=1)
        for first in range(0, channels, 64):
            updates = chunk.updates.cols(first, 64).T
            keys, lost = updates.ldmatrix(layout), self.remainders.cols(first, 64).T.ldmatrix(layout)
            folded = product(lost, high)
            for part in (low, high):
                cake.mma(folded, keys, part)
            folded *= load_decay_by_rows(shrinkage.cols(first, 64), layout)
            cake.sync_warp()
            updates.stmatrix(folded.to(bf16))


def own_diagonal(matrix: Tile, block: Index) -> Tile:
    """Each row's diagonal element, where a warp's 16 rows meet that `block` of 16 columns."""
    row, found = cake.lane() // 4, []
    for slot in (0, 6):
        options = [matrix.regs[first + slot + odd] for first in range(0, matrix.layout.slots, 8) for odd in range(2)]
        for bit in range(len(options).bit_length() - 1):
            is_even = (2 * block + row % 2) >> bit & 1 == 0
            options = [cake.where(is_even, *pair) for pair in zip(options[::2], options[1::2], strict=True)]
        found.append(cake.shuffle(options[0], lane=4 * row + row // 2))
    return cake.from_regs(f32, matrix.layout.per_row, found)


def store_last_row(decays: View, decay: Tile, first: int) -> None:
    for block in range(decay.shape[1] // 16):
        four = cake.from_regs(f32, cake.private(4), [decay.regs[8 * block + slot] for slot in (2, 3, 6, 7)])
        cake.pin(four)
        with cake.when(cake.lane() >= 28):
            decays.store(four, at=first + 16 * block + 4 * (cake.lane() % 4))


def load_decay(decays: View, state: Layout) -> Tile:
    return decays.load(cake.blocked(8, state.cols, run=4, across=4, warps=1).per_col).relabel(state.per_col)


def load_decay_by_rows(decays: View, layout: Layout) -> Tile:
    own = cake.lane() // 8 * 4 + cake.lane() // 4 % 2
    found = [decays[first + half + own] for first in range(0, layout.rows, 16) for half in (0, 2)]
    return cake.from_regs(f32, layout.per_row, found)


def solve(systems: View, lower: Tile, right: Tile) -> tuple[Tile, Tile]:
    """The transposes of `right (I + lower)^-1` and of that inverse, by substitution in float32: a row in each lane."""
    systems.store(right, at=(0, 0))
    systems.store(lower, at=(CHUNK, 0))
    cake.sync_warp()
    substitute(systems, list(systems.load(lane_rows()).regs), first=CHUNK)
    solved, rest = (systems.rows(first, CHUNK).T.load(square()) for first in (0, CHUNK))
    row, col = coordinates()
    # (I + L)^-1 = I - L (I + L)^-1
    return solved, cake.where(row < col, -rest, cake.where(col < row, 0.0, 1.0))


__getattr__ = former_names(__name__)
