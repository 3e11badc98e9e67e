"""Skipping a library function's Python on calls that look like an earlier one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from cake.runtime.executable import RECORDING, remember
from cake.runtime.kinds import KINDS, TORCH_CLASSES

Function = TypeVar("Function", bound=Callable[..., Any])
_PLAIN = {int, float, bool, str, type(None)}


def replayed(function: Function) -> Function:
    """Make a function that checks, allocates and launches as cheap as its launches, on torch CUDA tensors.

    The first call with given shapes, strides, types and other arguments is recorded, and later ones repeat its
    allocations and launches. A call that does anything else with a tensor (a copy, a read, arithmetic) is noticed, and
    runs in full every time. The function must not depend on anything but its arguments.
    """
    replays: dict[tuple[Any, ...], Callable[..., Any] | None] = {}

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        key: list[Any] = [*keywords]
        addresses: list[int] = []
        given = (*arguments, *keywords.values()) if keywords else arguments
        for item in given:
            cls = type(item)
            if cls in TORCH_CLASSES and item.is_cuda:
                address = item.data_ptr()
                # Self-search and in-place calls may take routes of their own, so a repeated address is part of the key.
                key += (
                    item.shape,
                    item.stride(),
                    item.dtype,
                    item.get_device(),
                    address & 15,
                    address in addresses and addresses.index(address) + 1,
                    item.requires_grad and KINDS[cls].needs_gradient(item),
                )
                addresses.append(address)
            elif cls in _PLAIN:
                key += cls, item
            else:
                return function(*arguments, **keywords)
        found = tuple(key)
        replay = replays.get(found)
        if RECORDING.get() is not None:
            return function(*arguments, **keywords)
        if replay:
            return replay(addresses, given)
        if found in replays or not addresses:
            return function(*arguments, **keywords)
        from cake.runtime.recording import Recording

        with Recording(given) as recording:
            result = function(*arguments, **keywords)
        remember(replays, found, recording.replay(result))
        return result

    return cast(Function, call)
