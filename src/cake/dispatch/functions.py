"""Functions that launch schedules, as torch operators: `torch.compile` and autograd take them as they are.

torch is never imported first. An operator is registered when torch first needs it.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from cake.runtime.executable import NoBackward
from cake.runtime.foreign import call_on_views
from cake.runtime.kinds import ForeignArray
from cake.runtime.replay import replayed

Function = TypeVar("Function", bound=Callable[..., Any])
Backward = Callable[..., Mapping[str, Any]]
_SCHEMA_TYPES = {"Array": "Tensor", "int": "SymInt", "float": "float", "bool": "bool", "str": "str", "None": "str?"}
_OPERATORS: dict[str, _Operator] = {}
_TRACING_GRADIENTS = ContextVar("tracing gradients", default=False)
"""torch 2.11 traces a backward pass without saying that it is compiling."""


@dataclass(frozen=True)
class Unsaved:
    """What a backward pass still knows of a tensor whose values it does not read."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool

    def stride(self) -> tuple[int, ...]:
        return self.strides


def _untraced(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`: Dynamo runs the function instead of tracing it."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@_untraced
def _has_torch() -> bool:
    """Dynamo must not see `sys.modules`: it would copy and guard all of it, and fail if that imports anything."""
    return "torch" in sys.modules


def compiling() -> bool:
    """Whether torch is tracing the caller."""
    if not _has_torch():
        return False
    import torch

    return torch.compiler.is_compiling() or _TRACING_GRADIENTS.get()


def operator(
    results: Callable[..., Any],
    *,
    mutates: Sequence[str] = (),
    backward: Backward | None = None,
    reads: Mapping[str, Sequence[str]] | None = None,
    materialize_grads: bool = True,
    autocast: Sequence[str] = (),
    namespace: str = "cake",
    name: str | None = None,
    replay: bool = True,
) -> Callable[[Function], Function]:
    """Make a function `replayed`, and a torch operator of its name or `name`, with a schema from its annotations.

    `results` takes the same arguments by name, checks them and allocates what the function returns; torch calls it on
    tensors without data. `backward` takes the results' gradients, the results, and the arguments by name, and gives
    gradients by name. The gradient of an unused result is zeros, or None without `materialize_grads`. `autocast` names
    the arguments that `torch.autocast` casts. A result after the first may be None, which to torch is an empty tensor.

    Every tensor is saved for `backward`, unless `reads` lists, for each argument, those whose values its gradient
    needs. The other tensors, and the results, then arrive as `Unsaved`, and may be freed or changed in place.

    A function that `mutates` arguments is an operator with no defaults that returns nothing. Its `results` is then
    traced: it takes the dictionary of arguments, puts an array there for each result, and returns what the function
    would.
    """

    def decorate(function: Function) -> Function:
        run, attribute = replayed(function) if replay else function, name or function.__name__
        qualified = f"{namespace}::{attribute}"
        parameters = inspect.signature(function).parameters
        names = list(parameters)
        defaults = {key: each.default for key, each in parameters.items() if each.default is not each.empty}
        _OPERATORS[qualified] = _Operator(
            qualified, function, run, results, mutates, backward, reads, materialize_grads
        )
        differentiable = backward is not None

        def through_torch(arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
            import torch

            given = {**defaults, **dict(zip(names, arguments, strict=False)), **named}
            if len(arguments) > len(names) or set(given) != set(names):
                raise TypeError(f"{attribute} takes {', '.join(names)}")
            # Dynamo cannot look for an attribute of a number that it has made symbolic.
            tensors = [item for item in given.values() if isinstance(item, torch.Tensor)]
            if not differentiable and needs_gradient(tensors):
                raise NoBackward(f"`{attribute}` has no backward pass: use `torch.no_grad()`, or detach its inputs")
            _register(qualified)
            returned = results(given) if mutates else None
            found = getattr(getattr(torch.ops, namespace), attribute)(*[given[key] for key in names])
            return returned if mutates else found

        @functools.wraps(function)
        def call(*arguments: Any, **named: Any) -> Any:
            if compiling() or (differentiable and needs_gradient([*arguments, *named.values()])):
                return through_torch(arguments, named)
            try:
                return run(*arguments, **named)
            except ForeignArray:
                pass
            return call_on_views(run, arguments, named)

        return cast(Function, autocasting(*autocast)(call) if autocast else call)

    return decorate


def autocasting(*names: str) -> Callable[[Function], Function]:
    """Under `torch.autocast`, cast these arguments as torch casts those of its own products."""

    def decorate(function: Function) -> Function:
        places = [at for at, name in enumerate(inspect.signature(function).parameters) if name in names]

        @functools.wraps(function)
        def call(*arguments: Any, **named: Any) -> Any:
            if not _is_autocasting():
                return function(*arguments, **named)
            return function(
                *[_autocast(item) if at in places else item for at, item in enumerate(arguments)],
                **{name: _autocast(item) if name in names else item for name, item in named.items()},
            )

        return cast(Function, call)

    return decorate


def _is_autocasting() -> bool:
    if not _has_torch():
        return False
    import torch

    return torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")


def _autocast(item: Any) -> Any:
    import torch

    if not isinstance(item, torch.Tensor) or item.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return item
    device = item.device.type
    return item.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else item


def torch_operator(name: str) -> Any:
    """The operator `namespace::name`, registered now if it was not."""
    return _OPERATORS[name].registered


def declared(namespace: str) -> list[str]:
    """The operators of the functions that have been imported."""
    return [name for name in _OPERATORS if name.startswith(f"{namespace}::")]


def needs_gradient(arguments: Sequence[Any]) -> bool:
    """Whether autograd will record a call with these arguments."""
    for item in arguments:
        if getattr(item, "requires_grad", False):
            import torch

            return torch.is_grad_enabled()
    return False


@_untraced
def _register(name: str) -> bool:
    return torch_operator(name) is not None


def _all_tensors(results: Any) -> Any:
    import torch

    if not isinstance(results, tuple):
        return results
    return tuple(results[0].new_empty(0, dtype=torch.float32) if each is None else each for each in results)


class _Operator:
    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        run: Callable[..., Any],
        results: Callable[..., Any],
        mutates: Sequence[str],
        backward: Backward | None,
        reads: Mapping[str, Sequence[str]] | None,
        materialize_grads: bool,
    ) -> None:
        self.name, self.signature, self.run = name, inspect.signature(function), run
        self.results, self.mutates, self.backward = results, mutates, backward
        self.reads, self.materialize_grads = reads, materialize_grads

    @functools.cached_property
    def registered(self) -> Any:
        import torch

        def kernel(*arguments: Any) -> Any:
            with torch.no_grad():
                found = self.run(**self._by_name(arguments))
            return None if self.mutates else _all_tensors(found)

        def fake(*arguments: Any) -> Any:
            with torch.no_grad():
                return None if self.mutates else _all_tensors(self.results(**self._by_name(arguments)))

        defined = torch.library.custom_op(self.name, kernel, mutates_args=self.mutates, schema=self._schema())
        defined.register_fake(fake)
        if self.backward:
            defined.register_autograd(self._gradients, setup_context=self._save)
        return defined

    def _by_name(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """torch leaves out trailing arguments that have their defaults."""
        parameters = self.signature.parameters
        return {name: each.default for name, each in parameters.items()} | dict(
            zip(parameters, arguments, strict=False)
        )

    def _schema(self) -> str:
        parts = []
        for at, (name, each) in enumerate(self.signature.parameters.items()):
            kind, optional, _ = each.annotation.partition(" | None")
            # torch 2.11 raises `IndexError` when a mutated argument is left at its default.
            default = "" if each.default is each.empty or self.mutates else f"={each.default!r}"
            parts.append(
                f"{_SCHEMA_TYPES[kind]}{f'(a{at}!)' * (name in self.mutates)}{'?' * bool(optional)} {name}{default}"
            )
        returned = ", ".join(["Tensor"] * (0 if self.mutates else self.signature.return_annotation.count("Array")))
        return f"({', '.join(parts)}) -> {returned if returned == 'Tensor' else f'({returned})'}"

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        items, names = [*inputs, *(output if isinstance(output, tuple) else (output,))], [*self.signature.parameters]
        tensors = {at: item for at, item in enumerate(items) if hasattr(item, "requires_grad")}
        ctx.places = list(tensors)
        if self.reads is not None:
            wanted = [name for name, needed in zip(names, ctx.needs_input_grad, strict=False) if needed]
            ctx.places = sorted(
                {names.index(read) for name in wanted for read in self.reads.get(name, ())} & {*tensors}
            )
        ctx.set_materialize_grads(self.materialize_grads)
        ctx.save_for_backward(*map(tensors.get, ctx.places))
        ctx.plain = [
            Unsaved(item.shape, item.stride(), item.requires_grad) if at in tensors else item
            for at, item in enumerate(items)
        ]

    def _gradients(self, ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        from torch._subclasses.fake_tensor import is_fake

        assert self.backward
        items = list(ctx.plain)
        for at, tensor in zip(ctx.places, ctx.saved_tensors, strict=True):
            items[at] = tensor
        inputs, outputs = items[: -len(upstream)], tuple(items[-len(upstream) :])
        given = (upstream, outputs) if len(outputs) > 1 else (upstream[0], outputs[0])
        token = _TRACING_GRADIENTS.set(True) if not compiling() and any(map(is_fake, upstream)) else None
        try:
            found = self.backward(*given, **self._by_name(inputs))
        except NoBackward as problem:
            raise NoBackward(
                f"{self.name} has no second derivative: differentiate it without `create_graph`"
            ) from problem
        finally:
            if token:
                _TRACING_GRADIENTS.reset(token)
        wanted = dict(zip(self.signature.parameters, ctx.needs_input_grad, strict=False))
        for name in (name for name, needed in wanted.items() if needed and name not in found):
            raise ValueError(f"`{name}` requires a gradient, and the backward pass of {self.name} gives none for it")
        return tuple(found[name] if needed else None for name, needed in wanted.items())
