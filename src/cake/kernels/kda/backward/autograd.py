"""What makes the delta rules' functions differentiable. Only their inputs are saved."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

from cake import f32
from cake.dispatch.functions import Function, autocasting, needs_gradient, operator
from cake.kernels.kda.backward.api import DIFFERENTIABLE, delta_rule_backward
from cake.runtime import arrays
from cake.runtime.arrays import Array
from cake.runtime.executable import NoBackward

INFERENCE_ONLY = ("ssm_state_indices", "out", "final_state", "intermediate_states")
_SHARED = tuple(inspect.signature(delta_rule_backward).parameters)[2:]


def _v_first(given: dict[str, Any]) -> bool:
    return bool(given["state_v_first"] or given["transpose_state_layout"])


def _results(**given: Any) -> tuple[Array, Array]:
    q, v, offsets = given["q"], given["v"], given["cu_seqlens"]
    sizes = (v.shape[3], q.shape[3]) if _v_first(given) else (q.shape[3], v.shape[3])
    states = (q.shape[0] if offsets is None else offsets.shape[0] - 1, v.shape[2], *sizes)
    return arrays.empty(v, v.shape), arrays.empty(q, states, f32) if given["output_final_state"] else None


def _backward(upstream: tuple[Array, Array], outputs: Any, **given: Any) -> dict[str, Array]:
    d_out, d_final = upstream
    shared = {name: given[name] for name in _SHARED if name in given}
    shared["state_v_first"] = _v_first(given)
    if not given["use_gate_in_kernel"]:
        shared["lower_bound"] = None
    d_out = given["v"].new_zeros(given["v"].shape) if d_out is None else d_out
    found = delta_rule_backward(d_out, d_final if given["output_final_state"] else None, **shared)
    return dict(zip(DIFFERENTIABLE, found, strict=True))


def _training_operator(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as an operator that writes to no argument, and whose final state is empty unless asked for."""

    def forward(**given: Any) -> tuple[Array, Array]:
        return function(**given)

    vars(forward)["__signature__"] = inspect.signature(function).replace(return_annotation="tuple[Array, Array]")
    return operator(
        _results,
        backward=_backward,
        reads=dict.fromkeys(DIFFERENTIABLE, (*DIFFERENTIABLE, "cu_seqlens")),
        materialize_grads=False,
        name=f"{function.__name__}_training",
        replay=False,
    )(forward)


def differentiable(function: Function) -> Function:
    """Give a prefill function a backward pass, and cast its `q`, `k` and `v` under autocast."""
    names, training = list(inspect.signature(function).parameters), _training_operator(function)

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        if not needs_gradient([*arguments, *named.values()]):
            return function(*arguments, **named)
        given = {**dict(zip(names, arguments, strict=False)), **named}
        refused = [name for name in INFERENCE_ONLY if given.get(name) is not None]
        for name in refused + ["return_intermediate_states"] * bool(given.get("return_intermediate_states")):
            raise NoBackward(f"there is no backward pass with `{name}`: use `torch.no_grad()`, or leave it out")
        out, final = training(*arguments, **named)
        return out, final if given.get("output_final_state") else None

    casting = autocasting("q", "k", "v")(call)

    @functools.wraps(function)
    def public(*arguments: Any, **named: Any) -> Any:
        # As in torch, the caller's own array for the result fixes the type.
        return (casting if named.get("out") is None else call)(*arguments, **named)

    return cast(Function, public)


def trained_as(prefill: Callable[..., Any]) -> Callable[[Function], Function]:
    """A decoding function hands a call that needs gradients to `prefill`, which computes the same recurrence."""

    def decorate(function: Function) -> Function:
        names = list(inspect.signature(function).parameters)
        shared = set(inspect.signature(prefill).parameters)

        @functools.wraps(function)
        def call(*arguments: Any, **named: Any) -> Any:
            try:  # Decoding is bound by the host, so its arguments are not searched first.
                return function(*arguments, **named)
            except NoBackward:
                given = {**dict(zip(names, arguments, strict=False)), **named}
                given = {name: value for name, value in given.items() if value is not None}
                if "g" not in given or "beta" not in given or any(name not in shared for name in given):
                    raise
            return prefill(**given)

        return cast(Function, call)

    return decorate
