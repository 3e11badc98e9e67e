"""Turning a bundle into files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jinja2
import ml_dtypes

import cake
from cake.codegen.abi import TensorMap
from cake.codegen.lower import lower
from cake.export import host, vectors
from cake.export.bundle import Bundle, Variant
from cake.ir.diagnostics import ScheduleError
from cake.ir.dtypes import DType
from cake.ir.expr import Expr, Symbol
from cake.ir.resources import Tensor
from cake.ir.tensor_views import contiguous_strides
from cake.runtime.forking import map_forked
from cake.targets import target_named


def render(bundle: Bundle) -> dict[str, bytes]:
    """Every file by its name. Raises `ScheduleError` if the verifier refuses a variant."""
    reports = bundle.reports
    if errors := [found for report in reports for found in report.errors]:
        raise ScheduleError(*errors)
    recorded = map_forked(lambda variant: vectors.record(bundle, variant), bundle.variants)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cake.export"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals |= {
        "bundle": bundle,
        "name": bundle.name,
        "host": host,
        "version": cake.__version__,
        "reports": reports,
        "target": target_named(bundle.model.target),
        "recorded": recorded,
        "probes": list(vectors.probes(bundle)),
        "shapes": {tensor.name: _general_shape(bundle, tensor) for tensor in bundle.tensors},
        "contiguous_strides": contiguous_strides,
        "is_padded": vectors.is_padded,
        "number_format": _number_format,
    }

    def text(template: str, **values: Any) -> bytes:
        return environment.get_template(f"{template}.j2").render(**values).encode()

    files = {f"include/{bundle.name}.h": text("api.h")}
    files |= {f"src/{name}": text(name) for name in ("host.cuh", "dispatch.cu")}
    files |= {f"tests/{name}": text(name) for name in ("harness.cuh", "test.cu", "bench.cu")}
    files |= {name: text(name) for name in ("Makefile", "README.md")}
    for index, (variant, vector) in enumerate(zip(bundle.variants, recorded, strict=True)):
        files[f"src/variant{index}.cu"] = text("variant.cu", index=index, **_launcher(bundle, variant))
        if vector.expected is not None:
            files[f"tests/expected{index}.bin"] = vector.expected
    return files


def write(files: dict[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _launcher(bundle: Bundle, variant: Variant) -> dict[str, Any]:
    lowered = lower(variant.program)
    parameters = dict.fromkeys(parameter for entry in lowered.entries for parameter in entry.parameters)
    maps = {item: f"map{at}" for at, item in enumerate(item for item in parameters if isinstance(item, TensorMap))}

    def argument(item: TensorMap | Tensor | Symbol) -> str:
        if isinstance(item, TensorMap):
            return maps[item]
        return host.address(item) if isinstance(item, Tensor) else host.expression(item)

    return {
        "variant": variant,
        "lowered": lowered,
        "maps": maps,
        "argument": argument,
        "conditions": dict(host.conditions(bundle, variant, lowered)),
    }


def _general_shape(bundle: Bundle, tensor: Tensor) -> tuple[Expr, ...]:
    """Its extents in terms of the dimensions, static ones too."""
    shapes = next(variant.shapes for variant in bundle.variants if variant.program is bundle.model)
    return shapes.get(tensor.name, tensor.shape)


def _number_format(dtype: DType) -> dict[str, Any]:
    """What the harness needs in order to make and compare values of a type without that type's header."""
    if not dtype.is_float:
        return {"exponent": 0, "mantissa": 0, "tolerance": 0, "levels": []}
    info, bits = ml_dtypes.finfo(dtype.storage), vectors.levels(dtype).view(f"u{dtype.size}")
    tolerance = max(2 * float(info.eps), 1e-10 if dtype.bits == 64 else 1e-4)
    return {
        "exponent": info.nexp,
        "mantissa": info.nmant,
        "tolerance": tolerance,
        "levels": [hex(each) for each in bits],
    }
