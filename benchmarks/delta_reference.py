"""Both delta rules in float64, a chunk at a time, with autograd's gradients: quick enough to check the timed shapes.

It shares nothing with the kernels, and the tests hold it to the token recurrence. Each decay is the exponential of a
sum over just its own tokens. Nothing cancels, so tiny gradients keep their relative precision.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from cake.kernels.kda.reference import activated

CHUNK = 32
SLAB = 2**24
"""About the most elements of a temporary tensor."""
LEAVES = ("q", "k", "v", "g", "beta", "initial_state", "A_log", "dt_bias")


def over_slab(state: Tensor, *tokens: Tensor, **activations: Any) -> tuple[Tensor, Tensor]:
    """The outputs of some tokens, and the [K, V] state after them."""
    *inputs, beta = activated(*tokens, **activations)
    length = beta.shape[1]
    # Each is [chunks, B, HV, CHUNK, channels]. Padding neither decays nor writes.
    q, k, v, g, beta = (
        functional.pad(each, (0, 0, 0, 0, 0, -length % CHUNK)).unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4)
        for each in (*inputs, beta[..., None])
    )
    later = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=g.device).tril(-1)[..., None]
    decayed_keys = torch.where(later, g[..., None, :], 0).cumsum(-3).exp() * k[..., None, :, :]
    overlap, scores = (decayed_keys @ torch.stack((k, q), -1)).unbind(-1)
    decay, last_keys = g.cumsum(-2).exp(), decayed_keys[..., -1, :, :].mT
    right = beta * torch.cat((v, k * decay), -1)
    solved = torch.linalg.solve_triangular(beta * overlap.tril(-1), right, upper=False, unitriangular=True)
    writes, erasers = solved.split((v.shape[-1], k.shape[-1]), -1)
    transitions = torch.diag_embed(decay[..., -1, :].expand_as(k[..., 0, :])) - last_keys @ erasers
    states = [state]
    for transition, written in zip(transitions, last_keys @ writes, strict=True):
        states.append(transition @ states[-1] + written)
    before = torch.stack(states[:-1])
    out = (q * decay) @ before + scores.tril() @ (writes - erasers @ before)
    return out.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length], states[-1]


def by_chunks(
    *, initial_state: Tensor | None = None, state_v_first: bool = False, cu_seqlens: Tensor | None = None, **others: Any
) -> tuple[Tensor, Tensor]:
    """What `recurrence` gives for prefill's arguments. Every token must be in a sequence."""
    _, k, v, *_ = tokens = [others.pop(name) for name in LEAVES[:5]]
    (batches, length, heads, values), keys = v.shape, k.shape[3]
    lengths = [length] if cu_seqlens is None else [stop - start for start, stop in pairwise(cu_seqlens.tolist())]
    states = v.new_zeros((batches * len(lengths), heads, keys, values), dtype=torch.float64)
    if initial_state is not None:
        states = (initial_state.mT if state_v_first else initial_state).double()
    span = CHUNK * max(1, SLAB // (batches * heads * CHUNK**2 * keys))
    step: Callable[..., Any] = partial(over_slab, **others)
    if torch.is_grad_enabled():
        step = partial(checkpoint, step, use_reentrant=False, preserve_rng_state=False)
    outputs, finals = [], []
    for state, *sequence in zip(states.split(batches), *(each.split(lengths, 1) for each in tokens), strict=True):
        for slab in zip(*(each.split(span, 1) for each in sequence), strict=True) if sequence[0].shape[1] else ():
            out, state = step(state, *slab)
            outputs.append(out)
        finals.append(state.mT if state_v_first else state)
    return torch.cat(outputs, 1), torch.cat(finals)


def gradients_by_chunks(d_out: Tensor, d_final: Tensor | None = None, **arguments: Any) -> list[Tensor | None]:
    """Those of `LEAVES`, with None for a missing one."""
    given = [name for name in LEAVES if arguments.get(name) is not None]
    leaves = {name: arguments[name].detach().double().requires_grad_() for name in given}
    out, final = by_chunks(**arguments | leaves)
    total = (out * d_out).sum() + (0 if d_final is None else (final * d_final).sum())
    found = dict(zip(given, torch.autograd.grad(total, list(leaves.values())), strict=True))
    return [found.get(name) for name in LEAVES]
