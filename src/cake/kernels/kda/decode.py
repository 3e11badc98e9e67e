"""The token recurrence in float32, for every target. A warp reads and writes its few values of a state once."""

from collections.abc import Mapping
from dataclasses import dataclass

import cake
from cake import Index, InOut, Layout, Out, Strided, Tensor, Tile, Variable, View, bf16, f16, f32, tune
from cake.helpers.portable import EVERY_TARGET
from cake.kernels.kda import common
from cake.kernels.kda.common import (
    BOUNDS,
    COLS,
    HV,
    LOG2E,
    POOL,
    ROWS,
    Activations,
    B,
    Beta,
    Final,
    Gate,
    H,
    Initial,
    Input,
    K,
    N,
    Offset,
    Slot,
    StatePart,
    States,
    T,
    V,
)

Output = cake.OneOf(bf16, f16, f32)
KeyGate, ValueGate = cake.OneOf(f32, bf16, f16), cake.OneOf(f32, bf16, f16)
EXAMPLE = {
    "B": 32,
    "T": 1,
    "H": 32,
    "HV": 32,
    "K": 128,
    "V": 128,
    "N": 32,
    "BOUNDS": 33,
    "POOL": 32,
    "ROWS": 128,
    "COLS": 128,
}


@dataclass(frozen=True)
class Share:
    """A warp's values of one head's state, as a [value, key] tile."""

    layout: Layout
    first_value: Index

    def read(self, tensor: Tensor, each: str, *at: Index) -> Tile | Variable:
        """What the tensor holds at `at` for each `key`, for each `value`, or for the whole `head`."""
        if each == "key":
            return tensor.load(self.layout.per_col, at=(*at, 0))
        return tensor.load(self.layout.per_row, at=(*at, self.first_value)) if each == "value" else cake.var(tensor[at])


@dataclass(frozen=True)
class StagedPart:
    """A warp's values of a [K, V] state are a fraction of each cache line. So its block moves all of its own together,
    and shares them out through a [key, value] `buffer`."""

    whole: StatePart
    team: cake.Role
    buffer: View

    @property
    def _lines(self) -> Layout:
        return cake.blocked(*self.buffer.shape, run=4, warps=self.team.warps)

    @property
    def _own(self) -> Index:
        return self.buffer.shape[1] // self.team.warps * cake.warp()

    def load(self, states: Tensor | None, layout: Layout, *outer: Index) -> Tile:
        if not states:
            return cake.zeros(f32, layout)
        self.buffer.store(self.whole.load(states, self._lines.T, *outer).T)
        self.team.sync()
        return self.buffer.load(layout.T, at=(0, self._own)).T

    def store(self, states: Tensor, state: Tile, *outer: Index) -> None:
        self.team.sync()
        self.buffer.store(state.T, at=(0, self._own))
        self.team.sync()
        self.whole.store(states, self.buffer.load(self._lines).T, *outer)


def recur_by_token(
    inputs: Mapping[str, tuple[Tensor | None, str]],
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    offsets: Tensor | None,
    states: States,
    out: Tensor,
    scale: cake.Scalar,
    activations: Activations,
    slots_each: int,
    held: int,
    warps: int,
) -> None:
    """`inputs` has q, k, v and any of g, gk, gv and beta, each with the axis that it lies along: see `Share.read`."""
    given = {name: (tensor, each) for name, (tensor, each) in inputs.items() if tensor}
    (batches, tokens, heads, keys), (value_heads, values) = given["q"][0].shape, out.shape[2:]
    cake.require(value_heads % heads == 0, "HV must be a multiple of H")
    common.require_aligned(*(tensor for tensor, each in given.values() if each != "head"), out)
    states.require_shape(keys, values)
    keys, final, pages, page = common.padded_keys(keys), states.final, states.pages, states.page
    team = cake.role("team", warps=warps)
    staging = None if states.v_first else cake.shared(f32, (keys, held * warps), pad=8)
    sequences, parts = common.Sequences(offsets, batches, tokens), cake.cdiv(values, held * warps)
    block = cake.grid(sequences.count * value_heads * parts)
    common.assume_separate(out, offsets, states.slots, final, pages)

    with team:
        sequence, head = block // (value_heads * parts), block // parts % value_heads
        first_value = (block % parts * warps + cake.warp()) * held
        part: StatePart | StagedPart
        if staging is None:
            layout, part = cake.blocked(held, keys, run=4, warps=1), StatePart(head, first_value, True)
        else:
            layout = cake.blocked(keys, held, run=4, warps=1).T
            part = StagedPart(StatePart(head, block % parts * warps * held, False), team, staging)
        share = Share(layout, first_value)
        slot = states.slot(sequence * (slots_each or 1))
        batch, start, length = sequences.span(sequence)
        stop, key_head = start + cake.shuffle(cake.var(length), lane=0), head // (value_heads // heads)

        def fetch(token: Index) -> dict[str, Tile | Variable]:
            return {
                name: share.read(tensor, each, batch, token, key_head if name in ("q", "k") else head)
                for name, (tensor, each) in given.items()
            }

        # Every load starts before anything waits for one, and a token's inputs come a trip ahead.
        log_rate = a_log[head] if a_log else cake.var(0.0)
        given_bias = share.read(dt_bias, inputs["g"][1], head) if dt_bias else cake.var(0.0)
        upcoming = fetch(start)
        state = part.load(states.initial, layout, slot)
        first_page = cake.var(sequences.pages_before(sequence, page)) if pages else 0

        for token in cake.range(start, stop):
            if pages:
                with cake.when((token - start) % page == 0):
                    part.store(pages, state, batch, first_page + (token - start) // page)
            now = {name: each.to(f32) for name, each in upcoming.items()}
            with cake.when(token + 1 < stop):
                for name, fetched in fetch(token + 1).items():
                    upcoming[name].set(fetched)
            if "g" in now:
                rate, bias = cake.exp2(log_rate.to(f32) * LOG2E), given_bias.to(f32)
                state *= cake.exp2(activations.log_decay_in_bits(now["g"], bias, rate))
            for log_decay in (now[name] for name in ("gk", "gv") if name in now):
                state *= cake.exp2(log_decay * LOG2E)
            query, key = now["q"], now["k"]
            key_norm, query_norm = (
                cake.rsqrt((x * x).sum(axis=1) + common.NORM_EPSILON) if activations.normalize else 1.0
                for x in (key, query)
            )
            # The output is read from the old state, so that all the sums' shuffles overlap.
            recalled, read, overlap = (state * key).sum(axis=1), (state * query).sum(axis=1), (query * key).sum(axis=1)
            missed, raw_beta = now["v"] - recalled * key_norm, now["beta"] if "beta" in now else cake.var(1.0)
            change = missed * (key_norm * common.write_strength(raw_beta, activations.beta_ceiling))
            state.set(cake.fma(change, key, state))
            result = cake.fma(change, overlap, read) * (query_norm * scale)
            out.store(cake.where(slot < 0, 0.0, result).to(out.dtype), at=(batch, token, head, first_value))
            if final and slots_each:
                own = states.slot(sequence * slots_each + token - start)
                part.store(final, state, cake.where((slot >= 0) & (token - start < slots_each), own, -1))
        if final and not slots_each:
            part.store(final, state, slot)


@cake.schedule(
    target=EVERY_TARGET, name="kda-decode", static=[H, HV, K, V, ROWS, COLS], example=EXAMPLE, in_place=common.IN_PLACE
)
def decode(
    q: Strided[Tensor[Input, B, T, H, K]],
    k: Strided[Tensor[Input, B, T, H, K]],
    v: Strided[Tensor[Output, B, T, HV, V]],
    g: Strided[Tensor[Gate, B, T, HV, K]],
    beta: Strided[Tensor[Beta, B, T, HV]],
    a_log: Tensor[common.Rate, HV] | None,
    dt_bias: Tensor[common.Bias, HV, K] | None,
    offsets: Tensor[Offset, BOUNDS] | None,
    slots: Tensor[Slot, N] | None,
    initial: Strided[Tensor[Initial, POOL, HV, ROWS, COLS]] | None,
    final: Strided[InOut[Final, POOL, HV, ROWS, COLS]] | None,
    out: Strided[Out[Output, B, T, HV, V]],
    pages: InOut[common.Page, B, common.PAGES, HV, ROWS, COLS] | None,
    scale: f32,
    *,
    gate: str = "sigmoid",
    lower_bound: float = -5.0,
    beta_ceiling: float | None = 1.0,
    normalize: bool = True,
    v_first: bool = True,
    page: int = 64,
    slots_each: int = 0,
    held: int = tune(8, 4, 16),
    warps: int = tune(4, 2, 8),
) -> None:
    """The arguments are those of `prefill`. A warp has `held` values.

    With `slots_each`, every sequence has that many slots: it starts from the first, and each token fills one.
    """
    inputs = {"q": (q, "key"), "k": (k, "key"), "g": (g, "key"), "v": (v, "value"), "beta": (beta, "head")}
    states = States(slots, initial, final, pages, page, v_first)
    activations = Activations(gate, lower_bound, beta_ceiling, normalize)
    recur_by_token(inputs, a_log, dt_bias, offsets, states, out, scale, activations, slots_each, held, warps)


@cake.schedule(
    target=EVERY_TARGET,
    name="gated-delta-decode",
    static=[H, HV, K, V, ROWS, COLS],
    example=EXAMPLE,
    in_place=common.IN_PLACE,
    signature=decode,
)
def gated_delta_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Strided[Tensor[Gate, B, T, HV]] | None,
    gk: Strided[Tensor[KeyGate, B, T, HV, K]] | None,
    gv: Strided[Tensor[ValueGate, B, T, HV, V]] | None,
    beta: Strided[Tensor[Beta, B, T, HV]] | None,
    a_log: Tensor | None,
    dt_bias: Tensor[common.Bias, HV] | None,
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
    slots_each: int = 0,
    held: int = tune(8, 4, 16),
    warps: int = tune(4, 2, 8),
) -> None:
    """As `decode`, with one gate for each head. `gk` and `gv` are further log decays, for each key and each value."""
    inputs = {"q": (q, "key"), "k": (k, "key"), "g": (g, "head"), "v": (v, "value"), "beta": (beta, "head")}
    inputs.update(gk=(gk, "key"), gv=(gv, "value"))
    states = States(slots, initial, final, pages, page, v_first)
    activations = Activations(gate, -5.0, beta_ceiling, normalize)
    recur_by_token(inputs, a_log, dt_bias, offsets, states, out, scale, activations, slots_each, held, warps)
