"""The token recurrence in float64, on NumPy arrays or torch tensors. The kernels are held to it."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np


def _wide(array: Any) -> Any:
    return array.astype(np.float64) if isinstance(array, np.ndarray) else array.double()


def activated(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    *,
    A_log: Any = None,
    dt_bias: Any = None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
) -> tuple[Any, Any, Any, Any, Any]:
    """For each value head: the scaled queries, the keys, the values, the log decays with a last axis, and beta."""
    xp = np if isinstance(q, np.ndarray) else import_module("torch")
    q, k, v, g, beta = map(_wide, (q, k, v, g, beta))
    (heads, keys), value_heads = q.shape[2:], v.shape[2]
    g = g[..., None] if g.ndim == 3 else g

    def softplus(x: Any) -> Any:
        return xp.logaddexp(x, xp.zeros_like(x))

    def sigmoid(x: Any) -> Any:
        return xp.exp(-softplus(-x))

    if use_qk_l2norm_in_kernel:
        q, k = (x / ((x * x).sum(-1)[..., None] + 1e-6) ** 0.5 for x in (q, k))
    if use_gate_in_kernel:
        rate = 1.0 if A_log is None else xp.exp(_wide(A_log)).reshape(-1, 1)
        g = g if dt_bias is None else g + _wide(dt_bias).reshape(value_heads, -1)
        g = -rate * softplus(g) if lower_bound is None else lower_bound * sigmoid(rate * g)
    if use_beta_sigmoid_in_kernel:
        beta = sigmoid(beta) * (2 if allow_neg_eigval else 1)
    key_heads = xp.arange(value_heads, device=q.device) // (value_heads // heads)
    return q[:, :, key_heads] * (keys**-0.5 if scale is None else scale), k[:, :, key_heads], v, g, beta


def recurrence(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    *,
    initial_state: Any = None,
    state_v_first: bool = False,
    cu_seqlens: Any = None,
    gk: Any = None,
    gv: Any = None,
    **activations: Any,
) -> tuple[Any, Any]:
    """The outputs and final states, for the arguments of `fused_recurrent_kda` or, if `g` has one value for each head,
    of `fused_recurrent_gated_delta_rule`."""
    xp = np if isinstance(q, np.ndarray) else import_module("torch")
    q, k, v, g, beta = activated(q, k, v, g, beta, **activations)
    (batches, tokens, value_heads, keys), values = q.shape, v.shape[3]
    decay = xp.exp(g if gk is None else g + _wide(gk))

    offsets = [0, tokens] if cu_seqlens is None else cu_seqlens.tolist()
    count = batches if cu_seqlens is None else len(offsets) - 1
    final, out = xp.zeros((count, value_heads, keys, values), dtype=q.dtype, device=q.device), xp.zeros_like(v)
    if initial_state is not None:
        final += _wide(initial_state).swapaxes(-1, -2) if state_v_first else _wide(initial_state)
    for sequence in range(len(offsets) - 1):
        state = final if cu_seqlens is None else final[sequence : sequence + 1]
        for t in range(offsets[sequence], offsets[sequence + 1]):
            state *= decay[:, t, :, :, None]
            if gv is not None:
                state *= xp.exp(_wide(gv[:, t, :, None]))
            missed = v[:, t, :, None] - k[:, t, :, None] @ state
            state += (k[:, t] * beta[:, t, :, None])[..., None] * missed
            out[:, t] = (q[:, t, :, None] @ state)[:, :, 0]
    return out, final.swapaxes(-1, -2) if state_v_first else final


def relative_l2(found: Any, expected: Any) -> float:
    """Infinite if anything is NaN, or if only `expected` is all zeros."""
    error, size = (float((x * x).sum()) ** 0.5 for x in (_wide(found) - _wide(expected), _wide(expected)))
    return 0.0 if error == 0 else error / size if size > 0 and error < np.inf else np.inf
