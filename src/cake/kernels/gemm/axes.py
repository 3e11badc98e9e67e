"""Views of a product's arrays with as few axes as their strides allow, and a letter for each, as `Product` takes."""

from __future__ import annotations

import math
from typing import NamedTuple

from cake.runtime import arrays
from cake.runtime.arrays import Array

_BATCH_LETTERS = "bcdefghijloqrstuvwxyz"


class Labelled(NamedTuple):
    array: Array
    axes: str


class _Axis(NamedTuple):
    size: int
    stride: int


def arranged(a: Labelled, b: Labelled, out: Array) -> tuple[Labelled, Labelled, Labelled]:
    """The given letters are those of each operand's last two axes. Leading axes broadcast, as in NumPy, and those
    where `out` has one element are summed over. Only an operand whose rows are not 16-byte aligned is copied."""
    if a.array.ndim == b.array.ndim == out.ndim == 2:
        return _as_stored(a), _as_stored(b), Labelled(out, "mn")
    if b.array.ndim == 2 and a.axes == "mk" and a.array.shape[:-1] == out.shape[:-1] and _has_plain_rows(a.array):
        return Labelled(as_rows(a.array), "mk"), _as_stored(b), Labelled(as_rows(out), "mn")
    a = _unexpanded(a, b.array, out)
    given = _as_stored(a), _as_stored(_unexpanded(b, a.array, out)), Labelled(out, "mn")
    layouts = [_layout(each) for each in given]
    letters: dict[int | str, str] = {letter: letter for letter in "mnk"}
    for axis in range(-max(each.array.ndim for each in given), -2):
        if not _merge(layouts, axis):
            letters[axis] = _BATCH_LETTERS[len(letters) - 3]
    a, b, result = (
        Labelled(
            reshaped(each.array, tuple(size for size, _ in layout.values())), "".join(map(letters.__getitem__, layout))
        )
        for each, layout in zip(given, layouts, strict=True)
    )
    return a, b, result


def reshaped(array: Array, shape: tuple[int, ...]) -> Array:
    return array if tuple(array.shape) == shape else array.reshape(shape)


def as_rows(array: Array) -> Array:
    """With one axis for all but the last."""
    if array.ndim == 2:
        return array
    *leading, width = array.shape
    return array.reshape((math.prod(leading), width))


def _has_plain_rows(array: Array) -> bool:
    return arrays.is_contiguous(array) and arrays.is_aligned(array)


def _as_stored(operand: Labelled) -> Labelled:
    """With its last axis along memory."""
    array, axes = operand
    if arrays.is_aligned(array):
        return operand
    if arrays.strides(array)[-2] == 1:
        array, axes = array.swapaxes(-1, -2), axes[::-1]
    return Labelled(arrays.aligned(array), axes)


def _unexpanded(operand: Labelled, *others: Array) -> Labelled:
    """TMA takes no stride of 0, so such an axis is left to broadcasting if the other arrays have it."""
    array, strides = operand.array, arrays.strides(operand.array)
    for axis in range(-len(strides), -2):
        if strides[axis] == 0 and all(other.ndim >= -axis and other.shape[axis] > 1 for other in others):
            array = array[(..., slice(1), *[slice(None)] * (-1 - axis))]
    return Labelled(array, operand.axes)


def _layout(labelled: Labelled) -> dict[int | str, _Axis]:
    """The leading axes with more than one element by their negative index, and then the last two by their letters."""
    shape = tuple(labelled.array.shape)
    names = [*range(-len(shape), -2), *labelled.axes]
    axes = zip(names, shape, arrays.strides(labelled.array), strict=True)
    return {name: _Axis(size, stride) for name, size, stride in axes if size > 1 or isinstance(name, str)}


def _merge(layouts: list[dict[int | str, _Axis]], axis: int) -> bool:
    """Fold an axis into the next, if every array has neither of them or runs evenly through both. True if so."""
    having = [layout for layout in layouts if axis in layout]
    following = {[*layout][[*layout].index(axis) + 1] for layout in having}
    if len(following) != 1:
        return not having
    (inner,) = following
    if sum(inner in layout for layout in layouts) > len(having) or any(
        layout[inner].size > 1 and layout[axis].stride != layout[inner].size * layout[inner].stride for layout in having
    ):
        return False
    for layout in having:
        outer, (size, stride) = layout.pop(axis), layout[inner]
        layout[inner] = _Axis(outer.size * size, stride if size > 1 else outer.stride)
    return True
