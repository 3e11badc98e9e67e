"""Test vectors: the simulator's outputs, for inputs that the exported harness can make again from a hash."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from cake.export.bundle import Bundle, Variant, corners
from cake.ir.dtypes import DType
from cake.ir.expr import Symbol
from cake.ir.launch import Symbols, check_requirements, example_symbols, is_strided, padded_shape, shape_of
from cake.ir.resources import Tensor
from cake.runtime.memory import dense_strides
from cake.simulate.run import simulate
from cake.targets import target_named

LEVELS = 64
PROBES_A_CASE = 6
MOST_SIMULATED = 1 << 23
"""Elements of all tensors. Static dimensions cannot shrink, and at a model's sizes the simulator would take hours."""


@dataclass(frozen=True)
class Vector:
    shape: dict[str, Any]
    expected: bytes | None
    """The storage of each written tensor, in order; None if the shape is too large to simulate."""


def levels(dtype: DType) -> np.ndarray:
    """Normal quantiles in sixteenths. Their products add up exactly in float32, so no tie depends on the order."""
    quantiles = [round(16 * NormalDist().inv_cdf((level + 0.5) / LEVELS)) / 16 for level in range(LEVELS)]
    return np.array(quantiles).astype(dtype.storage)


def is_padded(bundle: Bundle, tensor: Tensor) -> bool:
    """Rows are padded to 16 bytes wherever every variant allows it."""
    return all(
        is_strided(each) for variant in bundle.variants for each in variant.program.tensors if each.name == tensor.name
    )


def record(bundle: Bundle, variant: Variant) -> Vector:
    program, scalars = variant.program, {scalar.name for scalar in bundle.scalars}
    free = {name: size for name, size in program.example if name in bundle.dimensions and name not in variant.static}
    refusal = None
    for small, large in itertools.product((2, 64), (264, 256, 512, 1024, 4096)):
        shape = {
            **dict(program.example),
            **{name: min(size, small if size <= 64 else large) for name, size in free.items()},
        }
        symbols = _symbols(bundle, variant, shape)
        try:
            check_requirements(program, symbols)
        except ValueError as problem:
            refusal = problem
            continue
        sizes = {name: size for name, size in shape.items() if name in (*bundle.dimensions, *scalars)}
        elements = sum(math.prod(shape_of(tensor, symbols)) for tensor in program.tensors[: len(bundle.tensors)])
        if elements > MOST_SIMULATED:
            return Vector(sizes, None)
        stores = {
            tensor.name: _filled(bundle, tensor, shape_of(own, symbols), seed)
            for seed, (tensor, own) in enumerate(zip(bundle.tensors, program.tensors, strict=False))
        }
        simulate(
            program,
            [
                stores[item.name][..., : shape_of(item, symbols)[-1]]
                if isinstance(item, Tensor)
                else symbols[item.name]
                for item in program.arguments
            ],
        )
        expected = b"".join(stores[tensor.name].tobytes() for tensor in bundle.tensors if tensor.usage != "in")
        return Vector(sizes, expected)
    raise ValueError(f"{variant.title} refuses every small shape that its test could use: {refusal}")


def probes(bundle: Bundle) -> Iterator[tuple[dict[str, Any], int]]:
    """Shapes in each guard, each with the variant that the dispatcher must choose, or -1."""
    for case in bundle.cases:
        variant = bundle.variants[case.variant]
        example = {**dict(bundle.model.example), **variant.static}
        inside = list(corners(bundle.domain, case.guard, variant.static)) if case.guard else [{}]
        for sizes in inside[:: math.ceil(len(inside) / PROBES_A_CASE) or 1]:
            shape = {**example, **sizes}
            chosen = (
                each.variant
                for each in bundle.cases
                if bundle.applies(each, shape) and _accepts(bundle, each.variant, shape)
            )
            yield shape, next(chosen, -1)


def _accepts(bundle: Bundle, index: int, shape: dict[str, Any]) -> bool:
    try:
        check_requirements(bundle.variants[index].program, _symbols(bundle, bundle.variants[index], shape))
    except ValueError:
        return False
    return True


def _symbols(bundle: Bundle, variant: Variant, shape: dict[str, Any]) -> Symbols:
    symbols = example_symbols(variant.program, shape, sm_count=target_named(variant.program.target).sm_count)
    for tensor in variant.program.tensors[: len(bundle.tensors)]:
        strides = dense_strides(_storage_shape(bundle, tensor, shape_of(tensor, symbols)))
        symbols |= {
            stride.name: size
            for stride, size in zip(tensor.strides, strides, strict=True)
            if isinstance(stride, Symbol)
        }
    return symbols


def _storage_shape(bundle: Bundle, tensor: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    return padded_shape(tensor, shape) if is_padded(bundle, tensor) else shape


def _filled(bundle: Bundle, tensor: Tensor, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """What `fill` in harness.cuh writes."""
    shape = _storage_shape(bundle, tensor, shape)
    if tensor.usage == "out" or not tensor.dtype.is_float:
        return np.zeros(shape, tensor.dtype.storage)
    mixed = (np.arange(math.prod(shape), dtype=np.uint32) + np.uint32(seed * 0x3779B1)) * np.uint32(0x85EBCA6B)
    mixed = (mixed ^ mixed >> 15) * np.uint32(0xC2B2AE35)
    return levels(tensor.dtype)[mixed >> 26].reshape(shape)
