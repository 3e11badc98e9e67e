"""Watching one call of a library function, to learn whether its allocations and launches are all that it does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cake.runtime.executable import RECORDING, Runner

_QUERIES = {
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


class Recording(TorchFunctionMode):
    """Every tensor is traced to a *base*, an argument or an allocation, whose address a replay knows."""

    def __init__(self, given: Sequence[Any]) -> None:
        super().__init__()
        self.given = given
        self.bases = [item for item in given if isinstance(item, torch.Tensor)]
        self.first_allocation = len(self.bases)
        self.origins = {id(tensor): (base, tensor) for base, tensor in enumerate(self.bases)}
        """By identity. Holding the tensor keeps its identity from being reused."""
        self.launches: list[tuple[Runner, list[tuple[int | None, Any]]]] = []
        self.faithful = True

    def __enter__(self) -> Recording:
        self.token = RECORDING.set(self)
        return super().__enter__()

    def __exit__(self, *raised: Any) -> None:
        super().__exit__(*raised)
        RECORDING.reset(self.token)

    def __torch_function__(self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        name, is_tensor = getattr(function, "__name__", ""), isinstance(result, torch.Tensor)
        if not self.faithful or name in _QUERIES or (name == "__get__" and not is_tensor):
            return result
        if name in _ALLOCATIONS and result.device == self.bases[0].device:
            self.origins[id(result)] = (len(self.bases), result)
            self.bases.append(result)
        elif name in _VIEWS and is_tensor and id(arguments[0]) in self.origins and _is_static_view(result, arguments):
            self.origins.setdefault(id(result), (self.origins[id(arguments[0])][0], result))
        else:
            self.abandon()
        return result

    def abandon(self) -> None:
        self.faithful = False
        self.origins.clear()
        self.bases.clear()

    def launched(self, runner: Runner, arguments: Sequence[Any]) -> None:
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

    def replay(self, result: Any) -> Callable[[list[int], Sequence[Any]], Any] | None:
        """A function of the arguments' addresses and the arguments that does the same again, if there can be one."""
        if not self.faithful or len({base.device for base in self.bases}) > 1:
            return None
        templates = self.bases[self.first_allocation :]
        parts = result if type(result) is tuple else (result,)
        picks = [self._pick(part, templates, parts) for part in parts]
        if None in picks:
            return None
        makers, launches = [_maker(template) for template in templates], self.launches
        finish: Any = (
            picks[0]
            if parts is not result
            else lambda made, given: tuple([pick(made, given) for pick in picks if pick])
        )

        def replay(addresses: list[int], given: Sequence[Any]) -> Any:
            made = []
            for make in makers:
                made.append(tensor := make())
                addresses.append(tensor.data_ptr())
            for run, sources in launches:
                run([value if base is None else addresses[base] + value for base, value in sources])
            return finish(made, given)

        return replay

    def _pick(
        self, part: Any, templates: list[Any], parts: Sequence[Any]
    ) -> Callable[[list[Any], Sequence[Any]], Any] | None:
        if part is None:
            return lambda made, given: None
        for position, item in enumerate(self.given):
            if part is item:
                return lambda made, given: given[position]
        index = self.origins.get(id(part), (-1,))[0] - self.first_allocation
        if index < 0 or part.dtype != templates[index].dtype:
            return None
        alone = sum(self.origins.get(id(other), (-1,))[0] == index + self.first_allocation for other in parts) == 1
        if alone and part.is_contiguous() and part.numel() == templates[index].numel():
            templates[index] = part  # Allocating it in its final shape saves making a view.
            return lambda made, given: made[index]
        geometry = (part.shape, part.stride(), part.storage_offset())
        return lambda made, given: made[index].as_strided(*geometry)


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
