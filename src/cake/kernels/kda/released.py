"""How release 31e5def prepared a chunk, for stored copies of its `prefill`, which lay out shared memory for it."""

from dataclasses import dataclass

import cake
from cake import Index, Scalar, Tile, View, bf16, f16, f32
from cake.kernels.kda.chunks import (
    CENTRE,
    CHUNK,
    GATE_LIMIT,
    GATE_UNIT,
    PAIR_LIMIT,
    SAFE_BOUND,
    Chunk,
    load_decay_by_rows,
    store_last_row,
)
from cake.kernels.kda.common import LOG2E, NORM_EPSILON, softplus_in_bits, write_strength
from cake.kernels.kda.squares import coordinates, diagonal, lane_rows, product, split, square, substitute


@dataclass(frozen=True)
class Gates:
    """A head's gate activation, which gives minus the log decay in units of 1 / GATE_UNIT bits."""

    kind: str
    lower_bound: float
    rate: float | Scalar
    offsets: View

    @property
    def bounded(self) -> bool:
        return self.kind == "sigmoid" and self.lower_bound >= SAFE_BOUND

    @property
    def _ceiling(self) -> float:
        return -self.lower_bound * LOG2E * GATE_UNIT

    def set_bias(self, bias: Tile) -> None:
        if self.kind == "sigmoid":
            self.offsets.store(bias * (self.rate * -LOG2E) - cake.log2(cake.var(self._ceiling)))
        else:
            self.offsets.store(bias * LOG2E)

    def activate(self, raw: Tile, first: int) -> Tile:
        if self.kind == "given":
            fall = raw.to(f32) * (-LOG2E * GATE_UNIT)
        else:
            offsets = self.offsets.load(raw.layout.per_col, at=first)
            if self.kind == "sigmoid":
                fall = cake.rcp(cake.exp2(cake.fma(raw.to(f32), self.rate * -LOG2E, offsets)) + 1 / self._ceiling)
            else:
                fall = softplus_in_bits(cake.fma(raw.to(f32), LOG2E, offsets)) * (self.rate * GATE_UNIT)
        return fall.to(f16) if self.bounded else cake.minimum(fall.to(f16), GATE_LIMIT * GATE_UNIT)


@dataclass(frozen=True)
class Preparer:
    gates: Gates
    beta_ceiling: float | None
    normalize: bool
    scale: float | Scalar
    systems: View
    """16 rows each of L, A and the identity."""
    remainders: View
    """What rounding to bf16 took from K e^-G. With one key repeated, its errors would pile up in the state."""
    width: int
    rolled: bool

    def set_identity(self) -> None:
        row, col = coordinates()
        self.systems.store(cake.where(row == col, 1.0, 0.0), at=(2 * CHUNK, 0))

    def prepare(self, chunk: Chunk, raw_beta: Tile, valid: Index) -> None:
        (row, col), lift = coordinates(), 2.0**CENTRE if self.gates.bounded else 1.0
        pairs, squares = self._decay_and_pair(chunk, valid)
        key_norm, *query_norm = (
            cake.rsqrt(diagonal(each) + NORM_EPSILON) if self.normalize else cake.full(f32, square().per_row, 1.0)
            for each in squares
        )
        chunk.norms.store(key_norm * (1 / lift), at=0)
        if chunk.has_queries:
            chunk.norms.store(query_norm[0] * (1 / lift) * self.scale, at=CHUNK)
        beta = cake.where(cake.row_index(square()) < valid, write_strength(raw_beta, self.beta_ceiling), 0.0)
        lower = cake.where(col < row, pairs[0] * (key_norm * key_norm * beta), 0.0)
        mixer, inverse = solve(self.systems, lower, cake.where(col <= row, pairs[-1], 0.0))
        strength = key_norm * beta
        if chunk.has_queries:
            chunk.mixer.T.stmatrix((mixer * (strength * lift)).to(bf16))
        self._fold_into_keys(chunk, inverse * (strength * lift))

    def _decay_and_pair(self, chunk: Chunk, valid: Index) -> tuple[list[Tile], list[Tile]]:
        """Decay the keys and any queries in place. Give L and A before masking, and the Gram matrices of K and Q."""
        (row, col), width, bounded = coordinates(), self.width, self.gates.bounded
        minus_one = cake.where(col < valid, -1 / GATE_UNIT, 0.0)
        up_to, after = (cake.where(side, minus_one, 0.0).to(f16) for side in (col <= row, col > row))
        strips = range(0, chunk.probes.shape[0], CHUNK)
        pairs, squares = ([cake.zeros(f32, square()) for _ in strips] for _ in range(2))
        for first in (cake.range if self.rolled else range)(0, chunk.keys.shape[1], width):
            operand, raw = cake.fragment(width, CHUNK, warps=1).T, chunk.gates.cols(first, width)
            fall = self.gates.activate(raw.ldmatrix(operand) if raw.dtype.bits == 16 else raw.load(operand), first)
            probes = [chunk.given.rows(at, CHUNK).cols(first, width).ldmatrix(square(width)) for at in strips]
            cake.sync_warp()
            if self.normalize:
                for total, each in zip(squares, probes, strict=True):
                    cake.mma(total, each, each.T)
            probes, log_decay = [each.to(f32) for each in probes], product(up_to, fall)
            keys, log_decay = probes[0], log_decay + CENTRE if bounded else log_decay
            decay = cake.exp2(log_decay)
            decayed = [(each * decay).to(bf16) for each in probes]
            for at, each in zip(strips, decayed, strict=True):
                chunk.probes.rows(at, CHUNK).cols(first, width).stmatrix(each)
            store_last_row(chunk.decay, decay * 2.0**-CENTRE if bounded else decay, first)
            # Without a bound, a key decays to the chunk's end at once, instead of growing back to its start first.
            grown_keys, remainder = split(keys * cake.exp2(-log_decay if bounded else product(after, fall)))
            chunk.updates.cols(first, width).stmatrix(grown_keys)
            self.remainders.cols(first, width).stmatrix(remainder)
            if not bounded:
                centred = product(up_to, cake.minimum(fall, PAIR_LIMIT * GATE_UNIT)) + PAIR_LIMIT * CHUNK / 2
                decay = cake.exp2(centred)
                decayed = [(each * decay).to(bf16) for each in probes]
                grown_keys = (keys * cake.exp2(-centred)).to(bf16)
            for total, each in zip(pairs, decayed, strict=True):
                cake.mma(total, each, grown_keys.T)
        return pairs, squares

    def _fold_into_keys(self, chunk: Chunk, inverse: Tile) -> None:
        """Multiply the keys by `inverse`, both to 16 bits. Rows are channels here: shared memory transposes them."""
        high, low = (part.T for part in split(inverse))
        channels, layout = chunk.updates.shape[1], cake.fragment(64, CHUNK, warps=1)
        for first in range(0, channels, 64):
            updates = chunk.updates.cols(first, 64).T
            keys, lost = updates.ldmatrix(layout), self.remainders.cols(first, 64).T.ldmatrix(layout)
            folded = product(lost, high)
            for part in (low, high):
                cake.mma(folded, keys, part)
            if self.gates.bounded:
                folded *= load_decay_by_rows(chunk.decay.cols(first, 64), layout)
            cake.sync_warp()
            updates.stmatrix(folded.to(bf16))


def solve(systems: View, lower: Tile, right: Tile) -> tuple[Tile, Tile]:
    """The transposes of `right (I + lower)^-1` and of that inverse, by substitution in float32: a row in each lane."""
    systems.store(lower, at=(0, 0))
    systems.store(right, at=(CHUNK, 0))
    cake.sync_warp()
    substitute(systems, list(systems.load(lane_rows(), at=(CHUNK, 0)).regs))
    return systems.rows(0, CHUNK).T.load(square()), systems.rows(CHUNK, CHUNK).T.load(square())
