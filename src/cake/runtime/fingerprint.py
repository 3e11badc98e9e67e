"""All that a launch needs to know of its arguments, read in one pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from cake.runtime.host_code import HostCode, as_tuple
from cake.runtime.kinds import KINDS, TorchKind

Fingerprint = tuple[tuple[Any, ...], tuple[Any, ...], list[Any]]
"""The arguments' form, which chooses a program; their geometry, which chooses a plan; and their values.

The geometry has an array's shape and strides, and None for a scalar. The values are the addresses and scalars, which
may change under one plan. Neither has a place for an absent argument.
"""
Axes = Sequence[tuple[int, int]]
"""Arguments' places, each with one of its axes."""


def fingerprinter(static: Axes = ()) -> Callable[[Sequence[Any]], Fingerprint]:
    """The extents of the `static` axes count as form."""
    readers: dict[tuple[type, ...], Callable[..., Fingerprint]] = {}

    def fingerprint(arguments: Sequence[Any]) -> Fingerprint:
        classes = tuple(map(type, arguments))
        return (readers.get(classes) or readers.setdefault(classes, _reader(classes, static)))(*arguments)

    return fingerprint


def _reader(classes: Sequence[type], static: Axes) -> Callable[..., Fingerprint]:
    code, items = HostCode(), [f"item{at}" for at in range(len(classes))]
    form, geometry, values, shapes = [], [], [], {}
    for at, (item, cls) in enumerate(zip(items, classes, strict=True)):
        kind = None
        with suppress(TypeError):
            kind = KINDS[cls]
        if cls is type(None):
            form.append("None")
        elif kind is None:
            form.append(code.constant(cls))
            geometry.append("None")
            values.append(item)
        elif isinstance(kind, TorchKind):
            shapes[at], tracking = code.local(f"{item}.shape"), code.constant(kind.torch.is_grad_enabled)
            form += [f"{item}.dtype", f"{item}.get_device()", f"{item}.requires_grad and {tracking}()"]
            geometry.append(f"({shapes[at]}, {item}.stride())")
            values.append(f"{item}.data_ptr()")
        else:
            shapes[at], methods = code.local(f"{item}.shape"), code.constant(kind)
            form += [code.constant(cls), f"{item}.dtype", f"{methods}.gpu({item})"]
            geometry.append(f"({shapes[at]}, {methods}.strides({item}))")
            values.append(f"{methods}.address({item})")
    form += [f"{shapes[at]}[{axis}] if len({shapes[at]}) > {axis} else None" for at, axis in static if at in shapes]
    code.lines.append(f"return {as_tuple(form)}, {as_tuple(geometry)}, [{', '.join(values)}]")
    return code.define(f"read({', '.join(items)})")


fingerprint = fingerprinter()
