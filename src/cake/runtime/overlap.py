"""Refusing a call whose output shares memory with another argument. The proof takes arguments to be apart."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import combinations
from typing import Any

import numpy as np

from cake.ir.launch import Geometry
from cake.ir.program import Program
from cake.ir.resources import Tensor
from cake.runtime.memory import view_at

InPlace = Collection[Collection[str]]
"""Groups of arguments that may be the very same array."""
_ANYWHERE = 1 << 60


class Overlaps:
    """The pairs of a program's arguments that must lie apart."""

    def __init__(self, program: Program, in_place: InPlace) -> None:
        self.tensors = tensors = {at: item for at, item in enumerate(program.arguments) if isinstance(item, Tensor)}
        self.pairs = [(a, b) for a, b in combinations(tensors, 2) if {tensors[a].usage, tensors[b].usage} != {"in"}]
        self._in_place = {
            (a, b) for a, b in self.pairs if any({tensors[a].name, tensors[b].name} <= {*group} for group in in_place)
        }

    def check(self, geometry: Sequence[Any], addresses: Sequence[Any]) -> None:
        """Raises `ValueError`."""
        for a, b in self.pairs:
            self.look_closely(a, b, geometry, addresses[a], addresses[b])

    def look_closely(self, a: int, b: int, geometry: Sequence[Any], first: int, second: int) -> None:
        """For one pair, at these addresses."""
        tensors, in_place = self.tensors, (a, b) in self._in_place
        if _collide(geometry[a], tensors[a].dtype.size, geometry[b], tensors[b].dtype.size, second - first, in_place):
            written, other = (tensors[b], tensors[a]) if tensors[b].usage != "in" else (tensors[a], tensors[b])
            raise ValueError(
                f"`{written}` is written, and shares memory with `{other}`: pass separate arrays. If the schedule is "
                f'right when they are the very same array, declare `in_place=[("{written}", "{other}")]`'
            )


@lru_cache(1024)
def _collide(a: Geometry, a_size: int, b: Geometry, b_size: int, distance: int, in_place: bool) -> bool:
    first, second = view_at(_ANYWHERE, *a, f"u{a_size}"), view_at(_ANYWHERE + distance, *b, f"u{b_size}")
    return not (in_place and not distance and _elements(first) == _elements(second)) and np.shares_memory(first, second)


def _elements(view: np.ndarray) -> tuple[object, ...]:
    """Equal for arrays that have the same elements in the same places. An axis of one element has any stride."""
    return view.itemsize, view.shape, view.squeeze().strides
