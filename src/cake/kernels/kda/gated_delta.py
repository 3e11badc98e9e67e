"""Gated DeltaNet, the delta rule with one decay for each head, with the arguments of fla-core 0.6."""

from __future__ import annotations

from cake.dispatch.functions import operator
from cake.kernels.kda.backward.autograd import differentiable, trained_as
from cake.kernels.kda.launch import Call, traced_results, v_first_of
from cake.runtime.arrays import Array


@differentiable
@operator(traced_results, mutates=("out", "final_state", "intermediate_states"))
def chunk_gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    chunk_indices: Array | None = None,
    cp_context: None = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool | None = None,
    ssm_state_indices: Array | None = None,
    out: Array | None = None,
    final_state: Array | None = None,
    intermediate_states: Array | None = None,
) -> tuple[Array, ...]:
    """Gated DeltaNet over long sequences: `(out, final_state)`.

    The arguments are those of `fused_recurrent_gated_delta_rule`, and the intermediate states are as in `chunk_kda`.
    `chunk_indices` and `disable_recompute` only tune FLA's kernels, and have no effect here.
    """
    if g is None or beta is None:
        raise TypeError(f"`{'g' if g is None else 'beta'}` must be an array, not None")
    call = Call(
        *(q, k, v, g, beta, A_log, dt_bias, cu_seqlens, ssm_state_indices, initial_state, final_state, out, scale),
        *(output_final_state, use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel),
        *(allow_neg_eigval, None, v_first_of(state_v_first, transpose_state_layout)),
        scalar_gate=True,
    )
    call.check_prefill(chunk_size, cu_seqlens_cpu, max_num_seqs, cp_context)
    return call.prefill(return_intermediate_states, intermediate_states, chunk_size, cu_seqlens_cpu, use_graph)


@trained_as(chunk_gated_delta_rule)
@operator(traced_results, mutates=("out", "final_state"))
def fused_recurrent_gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None = None,
    gk: Array | None = None,
    gv: Array | None = None,
    beta: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    *,
    transpose_state_layout: bool | None = None,
    ssm_state_indices: Array | None = None,
    out: Array | None = None,
    final_state: Array | None = None,
) -> tuple[Array, Array]:
    """Gated DeltaNet token by token, for decoding: `(out, final_state)`.

    `q` and `k` are [B, T, H, K], `v` is [B, T, HV, V], and `g` and `beta` are [B, T, HV]. States are [N, HV, K, V], or
    [N, HV, V, K] with `state_v_first`. `g` is the log decay or, with `use_gate_in_kernel`, gives it as
    `-exp(A_log) * softplus(g + dt_bias)`. `gk` [B, T, HV, K] and `gv` [B, T, HV, V] are further log decays. Without any
    gate nothing decays, and a missing `beta` is 1.

    `out`, `final_state` and `ssm_state_indices` are as in `fused_recurrent_kda`.
    """
    return Call(
        *(q, k, v, g, beta, A_log, dt_bias, cu_seqlens, ssm_state_indices, initial_state, final_state, out, scale),
        *(output_final_state, use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel),
        *(allow_neg_eigval, None, v_first_of(state_v_first, transpose_state_layout)),
        scalar_gate=True,
        gk=gk,
        gv=gv,
    ).run(chunked=False)
