"""What one warp's ordinary access costs the memory system: passes over the banks, and sectors."""

from __future__ import annotations

import math

import numpy as np

from cake.cost.lanes import Lanes
from cake.cost.survey import Survey
from cake.ir.effects import GlobalAccess, SharedAccess
from cake.ir.launch import shape_of, strides_of

LANES = np.arange(32, dtype=np.int32)
SECTOR, LINE = 32, 128


def _passes(words: np.ndarray) -> int:
    return int(np.bincount(np.unique(words) % 32).max())


def bank_passes(lanes: Lanes, access: SharedAccess, instructions: float, matrices: bool) -> tuple[float, float]:
    """The passes that the access takes, and those that it would take without conflicts."""
    view, layout, size = access.view, access.layout, access.view.dtype.size
    assert layout
    places = (layout.T if view.transposed else layout).positions[LANES % layout.threads]
    row, col = (lanes.index(at, layout) for at in (view.row, view.col))
    buffer = view.buffer
    address = buffer.address(0, (row + places[..., 0]) % buffer.rows, (col + places[..., 1]) % buffer.cols)
    if matrices:
        words = layout.slots // layout.run
        return words * _passes(address[:, : layout.run] // 4), words
    length = max(1, round(layout.slots / max(instructions, 1)))
    count, words = layout.slots / length, address[:, :length] // 4
    # Wide accesses go half or a quarter of a warp at a time, unless lanes share so much that more fit in one pass.
    groups = max(1, length * size // 4)
    if groups > 1 and len(np.unique(words)) <= 16 * groups:
        groups //= 2
    return count * sum(map(_passes, np.split(words, groups))), count * groups


def addresses(lanes: Lanes, access: GlobalAccess) -> np.ndarray:
    """[32, slots]: the offset in bytes of each element that the warp touches. Past a row's end, it is the least."""
    window, layout = access.window, access.layout
    assert layout
    places, address = layout.positions[LANES % layout.threads], np.zeros((32, layout.slots), np.int64)
    for axis, (start, stride) in enumerate(zip(window.start, strides_of(window.tensor, lanes.symbols), strict=True)):
        at = lanes.index(start, layout) + (places[..., window.axes.index(axis)] if axis in window.axes else 0)
        address += at * stride * window.tensor.dtype.size
    if window.start and lanes.is_exact(window.start[-1:]):
        return np.where(at < shape_of(window.tensor, lanes.symbols)[-1], address, address.min())
    return address


def copied_rows(survey: Survey, access: GlobalAccess) -> tuple[bool, float]:
    """Whether a bulk copy's rows lie apart, and how many lines they touch for each that aligned rows would."""
    tensor, down = access.window.tensor, access.window.axes[0]
    if down is None or access.shape[0] == 1:
        return False, 1.0
    pitch, row = (count * tensor.dtype.size for count in (strides_of(tensor, survey.symbols)[down], access.shape[1]))
    straddling = 1 - math.gcd(pitch, LINE) / LINE if pitch > row else 0.0
    return pitch > 4 * row, 1 + straddling * min(1.0, LINE / row)
