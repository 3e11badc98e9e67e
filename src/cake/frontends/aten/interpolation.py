"""Enlarging by whole factors, as views. PyTorch's decompositions gather, which loads one element at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

INTERPOLATIONS = (
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
)


def enlarging(operation: Any) -> Callable[..., Any]:
    """A decomposition for the `vec` form of one of `INTERPOLATIONS`."""

    def decomposition(x: Any, sizes: Sequence[Any] | None, *options: Any) -> Any:
        *aligns_corners, scales = options
        factors = scales or [int(new) / int(old) for new, old in zip(sizes or (), x.shape[2:], strict=True)]
        blends_integers = aligns_corners and not x.is_floating_point()
        if any(aligns_corners) or blends_integers or any(factor != int(factor) for factor in factors):
            sizes = sizes or [int(int(old) * scale) for old, scale in zip(x.shape[2:], scales, strict=True)]
            return operation.default(x, sizes, *aligns_corners, *scales or ())
        result = x.to(torch.promote_types(x.dtype, torch.float32)) if aligns_corners else x
        for axis, factor in enumerate(map(int, factors), 2):
            result = (_blended if aligns_corners and factor > 1 else _repeated)(result, axis, factor)
        return result.to(x.dtype).clone(memory_format=torch._prims_common.suggest_memory_format(x))

    return decomposition


def _repeated(x: Any, axis: int, times: int) -> Any:
    return x.unsqueeze(axis + 1).expand(*x.shape[: axis + 1], times, *x.shape[axis + 1 :]).flatten(axis, axis + 1)


def _blended(x: Any, axis: int, factor: int) -> Any:
    """Neighbours are taken around a ring, which keeps their offsets plain. The two that wrap are then replaced."""
    count = int(x.shape[axis])
    ring = _repeated(x.unsqueeze(axis), axis, 3).flatten(axis, axis + 1).narrow(axis, count - 1, count + 2)
    fine, length, start = _repeated(ring, axis, factor), count * factor, (factor + 1) // 2
    before, after = fine.narrow(axis, start, length), fine.narrow(axis, start + factor, length)
    at = torch.arange(length, device=x.device).view(length, *[1] * (x.ndim - axis - 1))
    before, after = torch.where(at < factor // 2, after, before), torch.where(at >= length - start, before, after)
    share = ((at + start) % factor).to(x.dtype) * (1 / factor) + (0.5 / factor if factor % 2 == 0 else 0.0)
    return before * (1 - share) + after * share
