"""Running PyTorch code as it is written and, operation by operation, in float64 beside it.

The code still sees its own types, so `x.float()`, `y.to(x.dtype)` and `torch.finfo(x.dtype)` mean what they meant.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

aten = torch.ops.aten
NUDGE = 2**-9
"""How near a value must be to the boundary between two integers or fp8 numbers for either to be right."""
_TO_INTEGERS = {"round", "floor", "ceil", "trunc"}
_POSITIONS = {aten.argmax.default: 1, aten.max.dim: 1, aten.argmin.default: -1, aten.min.dim: -1}
"""The operations that find the position of an extreme, and its sign."""


class Float64(TorchDispatchMode):
    """Keeps a float64 twin of every tensor. Casts to 16 and 32 bits do not round a twin; casts to fp8 and integers do.

    Before each such rounding the value is nudged in `direction`, so two runs bracket the results that are right.
    """

    def __init__(self, device: torch.device, direction: int) -> None:
        super().__init__()
        self.device, self.direction, self.twins = device, direction, WeakIdKeyDictionary()
        self.rounded = False
        self.largest = 0
        """The elements of the largest tensor that was computed."""
        self.coarsest = 0.0
        """The unit roundoff of the coarsest type, of 16 bits or more, that PyTorch computed in."""

    def twin(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            if item not in self.twins:
                self.twins[item] = item.to(_wide(item.dtype), copy=True)
            return self.twins[item]
        return _wide(item) if isinstance(item, torch.dtype) else item

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = dict(keywords or {})
        if keywords.get("device") and keywords["device"].type != "cpu":  # The function may name a GPU that is absent.
            keywords["device"] = self.device
        _check_indices(operation.overloadpacket.__name__, arguments)
        wide_arguments, wide_keywords = pytree.tree_map(self.twin, (list(arguments), keywords))
        result = _as_written(operation, arguments, keywords)
        if operation is aten.view.dtype or not any(isinstance(x, torch.Tensor) for x in pytree.tree_leaves(result)):
            return result
        try:
            wide = self._widely(operation, arguments, wide_arguments, wide_keywords, result)
        except NotImplementedError:  # With no float64 kernel, the twin starts again from PyTorch's own result.
            return result
        for narrow, twin in zip(pytree.tree_leaves(result), pytree.tree_leaves(wide), strict=True):
            if isinstance(narrow, torch.Tensor) and isinstance(twin, torch.Tensor):
                self.twins[narrow] = twin.to(_wide(twin.dtype))
                if not operation.is_view:
                    self.largest = max(self.largest, narrow.numel())
                    if narrow.is_floating_point() and narrow.itemsize > 1:
                        self.coarsest = max(self.coarsest, torch.finfo(narrow.dtype).eps / 2)
        return result

    def _widely(self, operation: Any, narrow: Any, arguments: list[Any], keywords: dict[str, Any], result: Any) -> Any:
        name = operation.overloadpacket.__name__
        if name in ("view", "_unsafe_view"):  # A twin may have other strides.
            return arguments[0].reshape(arguments[1])
        if name == "view_as_complex":
            return operation(arguments[0].contiguous())
        if name in ("_softmax", "_log_softmax"):  # Only float16 may ask for a wider result.
            arguments[2] = False
        elif name == "_fused_rms_norm" and arguments[3] is None:
            arguments[3] = torch.finfo(torch.promote_types(narrow[0].dtype, torch.float32)).eps
        elif name.rstrip("_") in _TO_INTEGERS and narrow[0].is_floating_point():
            nudged = self._nudged(arguments[0])
            arguments[0] = arguments[0].copy_(nudged) if name.endswith("_") else nudged
        elif name == "_to_copy" and narrow[0].is_floating_point() and result.dtype not in (torch.bool, narrow[0].dtype):
            if not result.is_floating_point():
                arguments[0] = self._nudged(arguments[0])
            elif result.itemsize == 1:
                largest = torch.finfo(result.dtype).max
                return self._nudged(arguments[0], to_integer=False).clamp(-largest, largest).float().to(result.dtype)
        elif operation in _POSITIONS and self.coarsest and narrow[0].is_floating_point() and narrow[0].ndim:
            found, axis = operation(*arguments, **keywords), [*arguments, keywords.get("dim")][1]
            rival = partial(self._rival, _POSITIONS[operation] * arguments[0], axis)
            return rival(found) if isinstance(found, torch.Tensor) else (found[0], rival(found[1]))
        return operation(*arguments, **keywords)

    def _rival(self, x: torch.Tensor, axis: int | None, best: torch.Tensor) -> torch.Tensor:
        """The first or last position whose value only an earlier rounding parts from the greatest. Ties are not."""
        self.rounded = True
        rows = x.reshape(1, -1) if axis is None else x.movedim(axis, -1).reshape(-1, x.shape[axis])
        greatest, places = rows.gather(1, best.reshape(-1, 1)), torch.arange(rows.shape[1], device=x.device)
        near = (rows < greatest) & (rows >= greatest - 4 * self.coarsest * greatest.abs())
        rivals = torch.where(near, places, best.reshape(-1, 1))
        return (rivals.amin(1) if self.direction < 0 else rivals.amax(1)).reshape(best.shape)

    def _nudged(self, x: torch.Tensor, *, to_integer: bool = True) -> torch.Tensor:
        self.rounded = True
        finite = x.nan_to_num(0.0, 0.0, 0.0)
        size = finite.abs() + finite.square().mean(-1, keepdim=x.ndim > 0).sqrt()
        moved = x + self.direction * NUDGE * size
        # Whole numbers stay, and nothing leaves the tensor's range, so that indices remain valid.
        return (
            torch.where(finite == finite.round(), x, moved.clamp(finite.min(), finite.max())) if to_integer else moved
        )


class FusedAttention(TorchFunctionMode):
    """Fused attention has no float64 kernel, so twins come from the unfused one. Eager's own result is the fused."""

    def __init__(self, float64: Float64) -> None:
        super().__init__()
        self.float64 = float64

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        call = partial(function, *arguments, **(keywords or {}))
        result = call()
        if function is not torch.nn.functional.scaled_dot_product_attention:
            return result
        with (
            _disable_current_modes(),
            sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]),
        ):
            fused = call()
        self.float64.twins[fused] = self.float64.twin(result)
        return fused


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _as_written(operation: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """The CPU lacks a few 16-bit kernels. The GPU's compute in float32 and round once."""
    try:
        return operation(*arguments, **keywords)
    except NotImplementedError:
        first = arguments[0] if arguments else None
        if not (isinstance(first, torch.Tensor) and first.is_floating_point()) or operation._schema.is_mutable:
            raise

    def converted(structure: Any, old: torch.dtype, new: torch.dtype) -> Any:
        return pytree.tree_map_only(torch.Tensor, lambda x: x.to(new) if x.dtype == old else x, structure)

    arguments, keywords = converted((arguments, keywords), first.dtype, torch.float32)
    return converted(operation(*arguments, **keywords), torch.float32, first.dtype)


def _check_indices(name: str, arguments: Any) -> None:
    """On a GPU, a bad index is an assertion that ends the process's use of the card."""
    if name.rstrip("_") in ("index", "index_put"):
        masked = any(index is not None and index.itemsize == 1 for index in arguments[1])
        pairs = [] if masked else list(enumerate(arguments[1]))
    elif name.rstrip("_") in ("gather", "index_select", "index_add", "index_copy", "scatter", "scatter_add"):
        pairs = [(arguments[1], arguments[2])]
    else:
        pairs = [(0, arguments[1])] if name == "embedding" else []
    for axis, index in pairs:
        if index is not None and index.numel() and arguments[0].ndim:
            extent = arguments[0].shape[axis]
            if not -extent <= int(index.min()) <= int(index.max()) < extent:
                raise IndexError(f"an index of `{name}` is outside an axis of {extent}")
