"""Skipping a library function's Python on calls that look like an earlier one.

A call may cost a few microseconds in all, so the functions on its path are written out as straight-line source.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from cake.runtime.executable import RECORDING, remember
from cake.runtime.host_code import HostCode, as_tuple
from cake.runtime.kinds import KINDS, TORCH_CLASSES

if TYPE_CHECKING:
    from cake.runtime.recording import Steps

Function = TypeVar("Function", bound=Callable[..., Any])
DIFFERENT = object()
HOT_CALLS = 4
"""The call with a shape that is recorded. Recording costs what about this many replays save."""
_PLAIN = {int, float, bool, str, type(None)}


def replayed(function: Function) -> Function:
    """Make a function that checks, allocates and launches as cheap as its launches, on torch CUDA tensors.

    Once given shapes, strides, types and other arguments have come a few times, a call is recorded, and later ones
    repeat its allocations and launches. A call that does anything else with a tensor (a copy, a read, arithmetic) is
    noticed, and runs in full every time. The function must not depend on anything but its arguments.
    """
    signature = inspect.signature(function)
    bare = [each.replace(default=each.empty, annotation=each.empty) for each in signature.parameters.values()]
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in bare):
        raise TypeError(f"every parameter of `{function.__name__}` needs a name, for its calls to be replayed")
    names = "".join(f"{each.name}, " for each in bare)
    passed = ", ".join(f"{each.name}={each.name}" if each.kind is each.KEYWORD_ONLY else each.name for each in bare)
    code = HostCode()
    required = [name for name, each in signature.parameters.items() if each.default is each.empty]
    shapes = as_tuple(f"type({name}) in _TORCH_CLASSES and {name}.shape" for name in required)
    code.scope |= {"_function": function, "_DIFFERENT": DIFFERENT, "_TORCH_CLASSES": TORCH_CLASSES}
    code.scope["_calls"] = _Calls(eval(f"lambda {names}: _function({passed})", code.scope))
    code.lines += [
        "_guess = _calls.last.follower",
        f"_result = _guess.attempt({names})",
        "if _result is _DIFFERENT:",
        f"    return _calls.unforeseen({names}) if _calls.is_hot({shapes}) else _function({passed})",
        "_calls.last = _guess",
        "return _result",
    ]
    call = code.define(f"call{inspect.Signature(bare)}")
    call.__defaults__, call.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return cast(Function, functools.wraps(function)(call))


class _Replay:
    """`attempt` takes a call's arguments, and repeats the steps if they are like the recorded ones."""

    def __init__(self, steps: Steps | None) -> None:
        self.steps = steps
        self.attempt: Callable[..., Any] = lambda *given: DIFFERENT
        self.follower = self
        """The replay that came next last time. A model calls its layers in the same order again and again."""


class _Calls:
    def __init__(self, in_full: Callable[..., Any]) -> None:
        self.in_full, self.last = in_full, _Replay(None)
        self.sightings: dict[int, int] = {}
        """By the hash of some shapes. Most are never seen again, and do not repay a full description."""
        self.replays: dict[tuple[Any, ...], _Replay | None] = {}
        self.tensor_places: dict[tuple[type, ...], list[int]] = {}

    def is_hot(self, shapes: tuple[Any, ...]) -> bool:
        if RECORDING.get() is not None:
            return False
        if (count := self.sightings.get(key := hash(shapes), 0)) >= HOT_CALLS - 2:
            return True
        remember(self.sightings, key, count + 1)
        return False

    def unforeseen(self, *given: Any) -> Any:
        if not (places := self.tensor_places.get(classes := tuple(map(type, given)))):
            places = [place for place, cls in enumerate(classes) if cls not in _PLAIN]
            if not (places and TORCH_CLASSES.issuperset(classes[place] for place in places)):
                return self.in_full(*given)
            self.tensor_places[classes] = places
        key = _describe(given, classes, places)
        return self._hot(key, given) if key else self.in_full(*given)

    def _hot(self, key: tuple[Any, ...], given: Sequence[Any]) -> Any:
        """A call is recorded when it comes for the second time, since its other arguments may never repeat."""
        replay = self.replays.get(key)
        if replay is None:
            if key in self.replays:
                return self._record(key, given)
            remember(self.replays, key, None)
        elif replay.steps:
            self.last.follower, self.last = replay, replay
            if (result := replay.attempt(*given)) is not DIFFERENT:
                return result
            # It is new, or its guards were made in another of torch's modes.
            replay.attempt = straight_line(replay.steps, given)
            return replay.attempt(*given)
        return self.in_full(*given)

    def _record(self, key: tuple[Any, ...], given: Sequence[Any]) -> Any:
        from cake.runtime.recording import Recording

        with Recording(given) as recording:
            result = self.in_full(*given)
        remember(self.replays, key, _Replay(recording.steps(result)))
        return result


def _describe(given: Sequence[Any], classes: tuple[type, ...], places: Sequence[int]) -> tuple[Any, ...] | None:
    """All that a function may depend on, if its tensors are on a GPU."""
    key = [*given, classes]
    firsts: dict[int, int] = {}
    for place in places:
        if not (item := given[place]).is_cuda:
            return None
        # Self-search and in-place calls may take routes of their own, so a repeated tensor is part of the key.
        key[place] = _form(item), item.data_ptr() & 15, firsts.setdefault(id(item), place)
    return tuple(key)


def _form(tensor: Any) -> tuple[Any, ...]:
    gradient = tensor.requires_grad and KINDS[type(tensor)].needs_gradient(tensor)
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), gradient


def _tensor_guard(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Whether other tensors, all distinct, have these ones' forms. torch.compile's own guards tell in one call."""
    import torch

    try:
        return torch._C._dynamo.guards.TensorGuards(
            *tensors,
            dynamic_dims_sizes=[list(each.shape) for each in tensors],
            dynamic_dims_strides=[list(each.stride()) for each in tensors],
        ).check
    except (AttributeError, TypeError):
        forms = [*map(_form, tensors)]
        return lambda *others: (
            len({id(each) for each in others if type(each) in TORCH_CLASSES}) == len(forms)
            and [*map(_form, others)] == forms
        )


def straight_line(steps: Steps, given: Sequence[Any]) -> Callable[..., Any]:
    """A function that repeats the steps for arguments like `given`, and otherwise returns `DIFFERENT`."""
    import torch

    code = HostCode()
    constant, body = code.constant, code.lines
    places: dict[int, int] = {}
    alike = [f"{constant(RECORDING.get)}() is None"]
    for place, item in enumerate(given):
        if type(item) not in _PLAIN:
            first = places.setdefault(id(item), place)
            alike += [f"item{place} is item{first}"] * (first != place)
        elif item is None or isinstance(item, bool):
            alike.append(f"item{place} is {item}")
        else:
            same = f"item{place} == {constant(item)}" if item == item else f"item{place} != item{place}"
            alike.append(f"type(item{place}) is {type(item).__name__} and {same}")
    tensors = {place: given[place] for place in places.values()}
    alike.append(f"{constant(_tensor_guard([*tensors.values()]))}({', '.join(f'item{place}' for place in tensors)})")
    alike += [f"not {constant(torch.is_grad_enabled)}()"] * any(each.requires_grad for each in tensors.values())

    def address(base: int, offset: int) -> str:
        return f"address{base} + {offset}" if offset else f"address{base}"

    body.append(f"if not ({' and '.join(alike)}): return {constant(DIFFERENT)}")
    body += [f"address{place} = item{place}.data_ptr()" for place in tensors]
    misaligned = " or ".join(f"{address(place, -(each.data_ptr() & 15))} & 15" for place, each in tensors.items())
    body.append(f"if {misaligned}: return {constant(DIFFERENT)}")
    for base, make in enumerate(steps.allocations, len(given)):
        body.append(f"item{base} = {constant(make)}(); address{base} = item{base}.data_ptr()")
    for run, sources in steps.launches:
        values = [constant(value) if base is None else address(base, value) for base, value in sources]
        body.append(f"{constant(run)}([{', '.join(values)}])")
    if steps.written:
        written = "".join(f"item{place}, " for place in steps.written)
        body.append(f"{constant(torch.autograd.graph.increment_version)}(({written}))")
    parts = [
        "None" if base is None else f"item{base}.as_strided(*{constant(view)})" if view else f"item{base}"
        for base, view in steps.results
    ]
    body.append(f"return ({''.join(f'{part}, ' for part in parts)})" if steps.is_tuple else f"return {parts[0]}")
    return code.define(f"replay({', '.join(f'item{place}' for place in range(len(given)))})")
