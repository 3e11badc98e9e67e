"""Watching one call of a library function, to learn whether its allocations and launches are all that it does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from cake.runtime.executable import RECORDING
from cake.runtime.plan import Runner
from cake.runtime.schedule import Schedule

_METHODS = {
    "__len__",
    "data_ptr",
    "dim",
    "element_size",
    "get_device",
    "is_contiguous",
    "is_floating_point",
    "ndimension",
    "numel",
    "size",
    "storage_offset",
    "stride",
}
_ATTRIBUTES = {"dtype", "is_cuda", "ndim", "requires_grad", "shape"}
_QUERIES = {
    *(getattr(torch.Tensor, name) for name in _METHODS),
    *(getattr(torch._C.TensorBase, name).__get__ for name in _ATTRIBUTES),
}
"""What reads no element. Other attributes are judged by their values."""
_VIEWS = {
    "__get__",
    "__getitem__",
    "contiguous",
    "detach",
    "expand",
    "flatten",
    "narrow",
    "permute",
    "reshape",
    "select",
    "squeeze",
    "swapaxes",
    "t",
    "transpose",
    "unflatten",
    "unsqueeze",
    "view",
}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty"}

Launch = tuple[Runner, list[tuple[int | None, Any]]]
"""Each value is a base and an offset from its address, or None and a scalar."""
Result = tuple[int | None, tuple[Any, ...] | None]
"""A base, or None for a result of None; and the geometry of a view of it, if it is not the base itself."""


class Steps(NamedTuple):
    """All that a call did. Its *bases* are numbered: first the arguments, then the allocations."""

    allocations: list[Callable[[], Any]]
    launches: list[Launch]
    results: list[Result]
    is_tuple: bool
    written: Sequence[int] = ()
    """The arguments that were written in place."""


class Recording(TorchFunctionMode):
    """Every tensor is traced to a base, whose address a replay knows."""

    def __init__(self, given: Sequence[Any]) -> None:
        super().__init__()
        self.bases, self.first_allocation = list(given), len(given)
        tensors = [(base, item) for base, item in enumerate(given) if isinstance(item, torch.Tensor)]
        self.devices = {tensor.device for _, tensor in tensors}
        self.origins = {id(tensor): (base, tensor) for base, tensor in reversed(tensors)}
        """By identity. Holding the tensor keeps its identity from being reused."""
        self.launches: list[Launch] = []
        self.written: set[int] = set()
        self.faithful = True

    def __enter__(self) -> Recording:
        self.token = RECORDING.set(self)
        return super().__enter__()

    def __exit__(self, *raised: Any) -> None:
        super().__exit__(*raised)
        RECORDING.reset(self.token)

    def __torch_function__(self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        if function in _QUERIES:
            return function(*arguments, **keywords) if keywords else function(*arguments)
        result = function(*arguments, **(keywords or {}))
        name, is_tensor = getattr(function, "__name__", ""), isinstance(result, torch.Tensor)
        if not self.faithful or name in _METHODS or (name == "__get__" and not is_tensor):
            return result
        if name in _ALLOCATIONS and result.device in self.devices:
            self.origins[id(result)] = (len(self.bases), result)
            self.bases.append(result)
        elif name in _VIEWS and is_tensor and id(arguments[0]) in self.origins and _is_static_view(result, arguments):
            self.origins.setdefault(id(result), (self.origins[id(arguments[0])][0], result))
        else:
            self.abandon()
        return result

    def instead(self, schedule: Schedule, arguments: Sequence[Any], parameters: dict[str, Any]) -> None:
        """A schedule's own look at its arguments needs no watching, which is slow."""
        with torch._C.DisableTorchFunction():
            runner = schedule._run(arguments, parameters)
            return self.launched(runner, arguments, schedule._written) if runner else self.abandon()

    def abandon(self) -> None:
        self.faithful = False
        self.origins.clear()
        self.bases.clear()

    def launched(self, runner: Runner, arguments: Sequence[Any], written: Sequence[int] = ()) -> None:
        sources: list[tuple[int | None, Any]] = []
        for item in arguments:
            if id(item) in self.origins:
                base = self.origins[id(item)][0]
                sources.append((base, item.data_ptr() - self.bases[base].data_ptr() if item.numel() else 0))
            elif isinstance(item, int | float):
                sources.append((None, item))
            elif item is not None:
                return self.abandon()
        self.launches.append((runner, sources))
        self.written |= {self.origins[id(arguments[at])][0] for at in written if arguments[at] is not None}

    def steps(self, result: Any) -> Steps | None:
        """What would do the same again, if anything can."""
        if not self.faithful or len(self.devices) > 1:
            return None
        templates, parts = list(self.bases), result if type(result) is tuple else (result,)
        results = [found for part in parts if (found := self._result(part, templates, parts))]
        if len(results) < len(parts):
            return None
        makers = [*map(_maker, templates[self.first_allocation :])]
        written = [base for base in self.written if base < self.first_allocation]
        return Steps(makers, self.launches, results, parts is result, sorted(written))

    def _result(self, part: Any, templates: list[Any], parts: Sequence[Any]) -> Result | None:
        if part is None:
            return None, None
        base = self.origins.get(id(part), (-1,))[0]
        if base >= 0 and part is self.bases[base]:
            return base, None
        if base < self.first_allocation or part.dtype != templates[base].dtype:
            return None
        alone = sum(self.origins.get(id(other), (-1,))[0] == base for other in parts) == 1
        if alone and part.is_contiguous() and part.numel() == templates[base].numel():
            templates[base] = part  # Allocating it in its final shape saves making a view.
            return base, None
        return base, (part.shape, part.stride(), part.storage_offset())


def _is_static_view(result: Any, arguments: Sequence[Any]) -> bool:
    """Whether it shares its first argument's memory, at a place that no tensor's contents chose."""
    indices = [part for item in arguments[1:] for part in (item if isinstance(item, tuple | list) else (item,))]
    bounds = [bound for part in indices if isinstance(part, slice) for bound in (part.start, part.stop, part.step)]
    return result.untyped_storage().data_ptr() == arguments[0].untyped_storage().data_ptr() and not any(
        isinstance(item, torch.Tensor) for item in (*indices, *bounds)
    )


def _maker(template: Any) -> Callable[[], Any]:
    geometry = (tuple(template.shape), template.stride())
    # Inductor's allocator skips torch's dispatcher, but only knows the current device.
    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if direct and torch.cuda.device_count() == 1:
        return partial(direct, *geometry, template.dtype)
    return partial(torch.empty_strided, *geometry, dtype=template.dtype, device=template.device)
