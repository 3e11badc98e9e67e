"""Checking the arguments that prefill and decode share, and launching the schedule that suits them."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cake import bf16, f16, f32
from cake.kernels.kda import scalar_chunks, split
from cake.kernels.kda.chunks import CHUNK
from cake.kernels.kda.common import MOST_KEYS
from cake.kernels.kda.decode import decode, gated_delta_decode
from cake.kernels.kda.prefill import gated_delta_prefill, prefill
from cake.runtime import arrays
from cake.runtime.arrays import Array


def expect_shape(name: str, array: Array, axes: str, shape: tuple[int, ...]) -> None:
    if array is not None and array.shape != shape:
        raise ValueError(f"`{name}` must have shape [{axes}] = {list(shape)}, not {list(array.shape)}")


def expect_writable(name: str, array: Array) -> None:
    if array is None or 0 in array.shape or arrays.is_aligned(array):
        return
    if array.shape[-1] * arrays.dtype_of(array).size % 16 == 0 or not arrays.is_contiguous(array):
        raise ValueError(f"`{name}` is written in place, so its rows must be contiguous and 16-byte aligned")


def check_offsets(name: str, offsets: np.ndarray, tokens: int) -> int:
    """Gives the longest sequence's length."""
    if offsets[0] < 0 or offsets[-1] > tokens or (np.diff(offsets) < 0).any():
        raise ValueError(f"`{name}` must never fall, and must stay between 0 and T = {tokens}")
    return int(np.diff(offsets).max(initial=0))


def dense(array: Array, *shape: int) -> Array:
    return None if array is None else arrays.contiguous(array.reshape(shape))


def by_heads(array: Array) -> Array:
    """[B, T, HV] with adjacent heads."""
    return array if array is None or min(steps := arrays.strides(array)) == steps[-1] == 1 else arrays.copy(array)


def aligned(array: Array) -> Array:
    return None if array is None else arrays.aligned(array)


def traced_results(given: dict[str, Any]) -> tuple[Array, ...]:
    """Under `torch.compile` the caller's own arrays take every result, so the operator only writes in place."""
    q, v, offsets = given["q"], given["v"], given["cu_seqlens"]
    (batches, tokens, _, keys), (heads, values) = q.shape, v.shape[2:]
    sequences = batches if offsets is None else offsets.shape[0] - 1
    state = (
        (heads, values, keys) if given["state_v_first"] or given["transpose_state_layout"] else (heads, keys, values)
    )
    if given["out"] is None:
        given["out"] = v.new_empty(v.shape)
    if given["ssm_state_indices"] is not None and given["initial_state"] is not None:
        given["initial_state"], given["final_state"] = None, given["initial_state"]
    elif given["final_state"] is None and given["output_final_state"]:
        given["final_state"] = q.new_empty(0).float().new_empty((sequences, *state))
    if not given.get("return_intermediate_states"):
        return given["out"], given["final_state"]
    if given["intermediate_states"] is None:
        count = _most_pages(tokens, 1 if offsets is None else sequences, given["chunk_size"])
        like = q if given["g"].ndim == 3 else q.new_empty(0).bfloat16()
        given["intermediate_states"] = like.new_zeros((batches, count, *state))
    return given["out"], given["final_state"], given["intermediate_states"]


def v_first_of(state_v_first: bool, old_spelling: bool | None) -> bool:
    if old_spelling is None:
        return state_v_first
    if state_v_first:
        raise ValueError("pass `state_v_first` or its old name `transpose_state_layout`, not both")
    warnings.warn("`transpose_state_layout` is now called `state_v_first`", DeprecationWarning, stacklevel=5)
    return old_spelling


def _most_pages(tokens: int, sequences: int, page: int) -> int:
    return min(tokens, (tokens + sequences * (page - 1)) // page)


@dataclass
class Call:
    """One call's arguments, under the names that its caller used. Making one checks them."""

    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array
    A_log: Array
    dt_bias: Array
    cu_seqlens: Array
    ssm_state_indices: Array
    initial_state: Array
    final_state: Array
    out: Array
    scale: float | None
    output_final_state: bool
    use_qk_l2norm_in_kernel: bool
    use_gate_in_kernel: bool
    use_beta_sigmoid_in_kernel: bool
    allow_neg_eigval: bool
    lower_bound: float | None
    state_v_first: bool
    scalar_gate: bool = False
    """Gated DeltaNet: `g` has one value for each head. It and `beta` may then be missing."""
    gk: Array = None
    gv: Array = None
    longest: int = field(init=False)
    """No sequence is longer. Offsets on the GPU tell nothing."""
    sequences: int = field(init=False)
    state_shape: tuple[int, int, int] = field(init=False)

    def __post_init__(self) -> None:
        arrays.check(
            q=self.q,
            k=self.k,
            v=self.v,
            g=self.g,
            beta=self.beta,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            cu_seqlens=self.cu_seqlens,
            ssm_state_indices=self.ssm_state_indices,
            initial_state=self.initial_state,
            final_state=self.final_state,
            out=self.out,
            gk=self.gk,
            gv=self.gv,
        )
        self._check_tokens()
        self._check_activations()
        self._check_sequences()
        self._check_states()

    def _check_tokens(self) -> None:
        for name in ("q", "k", "v") if self.scalar_gate else ("q", "k", "v", "g", "beta"):
            if getattr(self, name) is None:
                raise TypeError(f"`{name}` must be an array, not None")
        queries, results = self.q.shape, self.v.shape
        if len(queries) != 4 or len(results) != 4:
            raise ValueError(f"`q` is [B, T, H, K] and `v` is [B, T, HV, V], not {list(queries)} and {list(results)}")
        (batches, tokens, heads, keys), (_, _, value_heads, values) = queries, results
        by_head = batches, tokens, value_heads
        by_key, by_value = (*by_head, keys), (*by_head, values)
        expect_shape("k", self.k, "B, T, H, K", queries)
        if self.scalar_gate:
            expect_shape("g", self.g, "B, T, HV", by_head)
        expect_shape("beta", self.beta, "B, T, HV", by_head)
        expect_shape(*(("gk", self.gk) if self.scalar_gate else ("g", self.g)), "B, T, HV, K", by_key)
        expect_shape("v", self.v, "B, T, HV, V", by_value)
        expect_shape("gv", self.gv, "B, T, HV, V", by_value)
        expect_shape("out", self.out, "B, T, HV, V", by_value)
        expect_writable("out", self.out)
        if not 0 < keys <= MOST_KEYS or values == 0:
            raise ValueError(f"the head size K must be from 1 to {MOST_KEYS} and V positive, not {keys} and {values}")
        if not 0 < heads <= value_heads or value_heads % heads:
            raise ValueError(f"the {value_heads} value heads must be a positive multiple of the {heads} key heads")
        self.sequences, self.longest = batches, tokens
        self.state_shape = (value_heads, values, keys) if self.state_v_first else (value_heads, keys, values)

    def _check_activations(self) -> None:
        for name in ("g", "A_log") if self.scalar_gate and self.use_gate_in_kernel else ():
            if getattr(self, name) is None:
                raise ValueError(f"`use_gate_in_kernel=True` needs `{name}`")
        if self.allow_neg_eigval and not self.use_beta_sigmoid_in_kernel:
            raise ValueError("`allow_neg_eigval` needs `use_beta_sigmoid_in_kernel=True`")
        if not self.use_gate_in_kernel:
            for name in ("A_log", "dt_bias", "lower_bound"):
                if getattr(self, name) is not None:
                    raise ValueError(f"`{name}` is only used with `use_gate_in_kernel=True`")
            return
        value_heads, keys = self.v.shape[2], self.q.shape[3]
        if self.lower_bound is not None and not -math.inf < self.lower_bound <= 0:
            raise ValueError(f"`lower_bound` is a log decay, so it must be finite and not positive: {self.lower_bound}")
        biases = ("HV", value_heads) if self.scalar_gate else ("HV * K", value_heads * keys)
        for name, axes, size in (("A_log", "HV", value_heads), ("dt_bias", *biases)):
            if getattr(self, name) is not None and math.prod(getattr(self, name).shape) != size:
                expect_shape(name, getattr(self, name), axes, (size,))

    def _check_sequences(self) -> None:
        if (offsets := self.cu_seqlens) is not None:
            if self.sequences != 1:
                raise ValueError(f"with `cu_seqlens`, the sequences are packed in a batch of 1, not {self.sequences}")
            if offsets.ndim != 1 or offsets.shape[0] == 0:
                raise ValueError(f"`cu_seqlens` must have shape [N + 1], not {list(offsets.shape)}")
            if not arrays.on_gpu(offsets):
                self.longest = check_offsets("cu_seqlens", arrays.to_numpy(offsets), self.q.shape[1])
            self.sequences = offsets.shape[0] - 1

    def _check_states(self) -> None:
        count, slots = self.sequences, self.ssm_state_indices
        if slots is not None:
            self.initial_state = self.final_state if self.initial_state is None else self.initial_state
            if self.initial_state is None or self.initial_state.ndim != 4:
                raise ValueError("`ssm_state_indices` needs a pool of states, with 4 axes, as `initial_state`")
            if self.final_state is not None and self.final_state is not self.initial_state:
                raise ValueError("with `ssm_state_indices` the pool is updated in place: leave `final_state` out")
            expect_shape("ssm_state_indices", slots, "N" + ", tokens" * (slots.ndim > 1), (count, *slots.shape[1:2]))
            if slots.ndim == 2 and slots.shape[1] < (self.q.shape[1] if self.cu_seqlens is None else 1):
                raise ValueError("`ssm_state_indices` [N, tokens] needs a slot for every token")
            expect_writable("initial_state", self.initial_state)
            self.final_state, count = self.initial_state, self.initial_state.shape[0]
            if not arrays.on_gpu(slots):
                used = [slot for slot in arrays.to_numpy(slots).ravel().tolist() if slot != -1]
                if len(set(used)) < len(used) or not all(0 <= slot < count for slot in used):
                    raise ValueError(f"`ssm_state_indices` must be -1 or distinct slots of the pool's {count}")
        axes = "N, HV, V, K" if self.state_v_first else "N, HV, K, V"
        shape = count, *self.state_shape
        expect_shape("initial_state", self.initial_state, axes, shape)
        expect_shape("final_state", self.final_state, axes, shape)
        expect_writable("final_state", self.final_state)

    def check_prefill(self, page: int, host_offsets: Array, max_num_seqs: int | None, cp_context: object) -> None:
        if cp_context is not None:
            raise ValueError("`cp_context` is not supported: a sequence must lie on one device")
        if not isinstance(page, int) or page <= 0 or page % CHUNK:
            raise ValueError(f"`chunk_size` must be a positive multiple of {CHUNK}, not {page}")
        if max_num_seqs is not None and max_num_seqs != self.sequences:
            raise ValueError(
                f"`max_num_seqs` is {max_num_seqs}, but there are {self.sequences}: pad `cu_seqlens` to it"
            )
        if host_offsets is not None:
            if self.cu_seqlens is None:
                raise ValueError("`cu_seqlens_cpu` is a copy of `cu_seqlens`, which is missing")
            expect_shape("cu_seqlens_cpu", host_offsets, "N + 1", (self.sequences + 1,))
            self.longest = check_offsets("cu_seqlens_cpu", arrays.to_numpy(host_offsets), self.q.shape[1])

    def prefill(
        self, return_pages: bool, pages: Array, page: int, host_offsets: Array, use_graph: bool
    ) -> tuple[Array, ...]:
        """The outputs, the final states and, with `return_pages`, the states before every `page` tokens."""
        if not return_pages and pages is None:
            return self.run(chunked=True)
        pages = self._pages(pages, page, self.cu_seqlens if host_offsets is None else host_offsets, use_graph)
        results = self.run(chunked=True, pages=pages, page=page)
        return (*results, pages) if return_pages else results

    def _pages(self, given: Array, page: int, offsets: Array, use_graph: bool) -> Array:
        """The array for the states at page boundaries. Only its exact size needs the offsets on the host."""
        batches, tokens = self.q.shape[:2]
        if offsets is None:
            count = -(-tokens // page)
        elif use_graph or (given is not None and arrays.on_gpu(offsets)):
            count = _most_pages(tokens, self.sequences, page)
        else:
            count = int((-(-np.diff(arrays.to_numpy(offsets)) // page)).sum())
        if given is None:
            return arrays.empty(self.q, (batches, count, *self.state_shape), None if self.scalar_gate else bf16)
        arrays.check(q=self.q, intermediate_states=given)
        rows = max(count, given.shape[1] if given.ndim > 1 else 0)
        expect_shape("intermediate_states", given, "B, pages or more, *state", (batches, rows, *self.state_shape))
        if not arrays.is_contiguous(given):
            raise ValueError("`intermediate_states` is written in place, so it must be contiguous")
        return given

    def run(self, chunked: bool, pages: Array = None, page: int = 64) -> tuple[Array, Array]:
        """The outputs and the final states."""
        q, v, final, initial, slots = self.q, self.v, self.final_state, self.initial_state, self.ssm_state_indices
        out = arrays.empty(v, v.shape) if self.out is None else self.out
        if final is None and self.output_final_state:
            final = arrays.empty(q, (self.sequences, *self.state_shape), f32)
        if self.sequences == 0:
            return out, final
        options, value_heads = self.options(), self.state_shape[0]
        options["page"] = page
        if slots is not None and slots.ndim == 2:
            chunked, options["slots_each"] = False, slots.shape[1]
        chunked = chunked and self._can_chunk(None if pages is None else page)
        if not self.scalar_gate:
            gates = [arrays.aligned(self.g)]
        else:
            gates = [by_heads(self.g)[..., None]] if chunked else [by_heads(self.g), aligned(self.gk), aligned(self.gv)]
        arguments = (
            *map(arrays.aligned, (q, self.k, v)),
            *gates,
            by_heads(self.beta),
            dense(self.A_log, value_heads),
            dense(self.dt_bias, value_heads, *(() if self.scalar_gate and not chunked else (-1,))),
            dense(self.cu_seqlens, -1),
            dense(slots, -1),
            initial if initial is final else aligned(initial),
            final,
            out,
            pages,
            q.shape[3] ** -0.5 if self.scale is None else float(self.scale),
        )
        if chunked:
            self._launch_chunked(arguments, options, 1 if pages is None else page)
        else:
            (gated_delta_decode if self.scalar_gate else decode)(*arguments, **options)
        return out, final

    def _can_chunk(self, page: int | None) -> bool:
        if self.scalar_gate and page and page % scalar_chunks.CHUNK:
            return False
        narrow = (dtype := arrays.dtype_of(self.q)) is arrays.dtype_of(self.v) and dtype in (bf16, f16)
        return narrow and self.q.shape[1] > 0 and arrays.target(self.q).name in prefill.targets

    def _launch_chunked(self, arguments: tuple[Any, ...], options: dict[str, Any], page: int) -> None:
        (batches, tokens, value_heads, values), sm_count = self.v.shape, arrays.sm_count(self.v)
        lanes, unit = batches * value_heads * -(-values // 128), math.lcm(scalar_chunks.CHUNK, page)
        span = split.segment_span(tokens, self.longest, lanes, sm_count, unit)
        if span and self.q.shape[3] <= split.MOST_KEYS and self.sequences <= split.MOST_SEQUENCES:
            split.split_prefill(*arguments, span, **options)
        else:
            # With few heads, two blocks share each: both prepare every chunk, and each holds half of the values.
            teams = 1 if self.sequences * value_heads * -(-values // 64) <= sm_count else 2
            (gated_delta_prefill if self.scalar_gate else prefill)(*arguments, **options, teams=teams)

    def options(self) -> dict[str, Any]:
        """The schedules' parameters for the activations and the state's layout."""
        options: dict[str, Any] = {
            "gate": "softplus" if self.use_gate_in_kernel else "given",
            "beta_ceiling": (2.0 if self.allow_neg_eigval else 1.0) if self.use_beta_sigmoid_in_kernel else None,
            "normalize": bool(self.use_qk_l2norm_in_kernel),
            "v_first": bool(self.state_v_first),
        }
        if self.lower_bound is not None:
            # The kernel divides by the bound, and this one decays nothing in float32.
            options.update(gate="sigmoid", lower_bound=min(float(self.lower_bound), -1e-20))
        return options
