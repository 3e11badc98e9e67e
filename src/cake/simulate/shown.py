"""Registers put back together as the matrix or the numbers that they stand for."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cake.ir.diagnostics import Location
from cake.ir.expr import Value


@dataclass(frozen=True)
class Shown:
    """What one copy of a role held when it reached a `cake.show`."""

    label: str
    where: Location
    block: tuple[int, int, int]
    role: str
    copy: int
    value: np.ma.MaskedArray
    """A tile as a matrix, and anything else with a first axis of threads. What absent threads hold is masked."""

    def __str__(self) -> str:
        present = self.value.compressed()
        agree = self.value.ndim == 1 and len(np.unique(present)) == 1
        body = f" {present[0]!s}" if agree else f"\n{self.value if np.ma.is_masked(self.value) else self.value.data}"
        if not agree and self.value.ndim == 1 and np.ma.is_masked(self.value):
            body = " " + ", ".join(f"thread {at}: {self.value[at]!s}" for at in np.flatnonzero(~self.value.mask))
        return f"{self.where}: block {self.block} {self.role}[{self.copy}]: {self.label} ={body}"


def assemble(value: Value, role_threads: int, threads: np.ndarray, registers: np.ndarray) -> np.ma.MaskedArray:
    """From the [threads, slots] of some of a role's threads. A layout narrower than the role gives several matrices."""
    layout = value.layout
    if not layout or not layout.is_matrix:
        whole = np.ma.masked_all((role_threads, value.slots), registers.dtype)
        whole[threads] = registers
        return whole if layout else whole[:, 0]
    whole = np.ma.masked_all((role_threads // layout.threads, *layout.shape), registers.dtype)
    places = layout.positions[threads % layout.threads]
    whole[threads[:, None] // layout.threads, places[..., 0], places[..., 1]] = registers
    return whole[0] if len(whole) == 1 else whole
