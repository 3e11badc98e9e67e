"""`chunk_kda` and `fused_recurrent_kda`, with the arguments of fla-core 0.6, and `flash_kda_fwd`, with FlashKDA's."""

from __future__ import annotations

from cake.dispatch.functions import operator
from cake.kernels.kda.backward.autograd import differentiable, trained_as
from cake.kernels.kda.chunks import SAFE_BOUND
from cake.kernels.kda.launch import Call, traced_results, v_first_of
from cake.runtime.arrays import Array


@differentiable
@operator(traced_results, mutates=("out", "final_state", "intermediate_states"))
def chunk_kda(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    cp_context: None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool | None = None,
    ssm_state_indices: Array | None = None,
    out: Array | None = None,
    final_state: Array | None = None,
    intermediate_states: Array | None = None,
) -> tuple[Array, ...]:
    """Kimi Delta Attention over long sequences: `(out, final_state)`.

    The arguments are those of `fused_recurrent_kda`. With `return_intermediate_states`, a third result
    [B, pages, HV, K, V] holds the state before every `chunk_size` tokens of each sequence; `intermediate_states` is
    the caller's own array for it, in bf16 or float32. Only 16-bit inputs on Hopper are chunked: the rest takes the
    much slower token recurrence. `disable_recompute` only tunes FLA's kernels, and has no effect here.
    """
    if safe_gate and use_gate_in_kernel and (lower_bound is None or not SAFE_BOUND <= lower_bound < 0):
        raise ValueError(f"`safe_gate` needs a `lower_bound` from {SAFE_BOUND} to below 0, not {lower_bound}")
    if safe_gate and not use_gate_in_kernel:
        lower_bound = None  # It describes the given gates, whose route is right with or without a bound.
    call = Call(
        *(q, k, v, g, beta, A_log, dt_bias, cu_seqlens, ssm_state_indices, initial_state, final_state, out, scale),
        *(output_final_state, use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel),
        *(allow_neg_eigval, lower_bound, v_first_of(state_v_first, transpose_state_layout)),
    )
    call.check_prefill(chunk_size, cu_seqlens_cpu, max_num_seqs, cp_context)
    return call.prefill(return_intermediate_states, intermediate_states, chunk_size, cu_seqlens_cpu, use_graph)


@trained_as(chunk_kda)
@operator(traced_results, mutates=("out", "final_state"))
def fused_recurrent_kda(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    *,
    transpose_state_layout: bool | None = None,
    ssm_state_indices: Array | None = None,
    out: Array | None = None,
    final_state: Array | None = None,
) -> tuple[Array, Array]:
    """Kimi Delta Attention token by token, for decoding: `(out, final_state)`.

    `q` and `k` are [B, T, H, K], `v` is [B, T, HV, V], `g` is [B, T, HV, K] and `beta` is [B, T, HV]. States are
    [N, HV, K, V], or [N, HV, V, K] with `state_v_first`. `g` is the log decay. With `use_gate_in_kernel`, that is
    `-exp(A_log) * softplus(g + dt_bias)` or, given a bound, `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`.

    `out` and `final_state` are the caller's own arrays for the results. With `ssm_state_indices`, `initial_state` is a
    pool whose chosen slots are updated in place; -1 marks padding, whose outputs are zero.
    """
    return Call(
        *(q, k, v, g, beta, A_log, dt_bias, cu_seqlens, ssm_state_indices, initial_state, final_state, out, scale),
        *(output_final_state, use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel),
        *(allow_neg_eigval, lower_bound, v_first_of(state_v_first, transpose_state_layout)),
    ).run(chunked=False)


def flash_kda_fwd(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    scale: float,
    out: Array,
    A_log: Array,
    dt_bias: Array,
    lower_bound: float,
    initial_state: Array | None = None,
    final_state: Array | None = None,
    cu_seqlens: Array | None = None,
) -> None:
    """`flash_kda.fwd`: raw gates and betas, unnormalized `q` and `k`, states [N, H, V, K], and results in place."""
    if out is None:
        raise TypeError("`out` must be an array, which receives the outputs")
    chunk_kda(
        *(q, k, v, g, beta, scale, initial_state),
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        lower_bound=lower_bound,
        state_v_first=True,
        cu_seqlens=cu_seqlens,
        A_log=A_log,
        dt_bias=dt_bias,
        out=out,
        final_state=final_state,
    )
