"""A schedule as a torch custom operator, which `torch.compile` treats as one opaque step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from cake.language.signature import Signature, TensorType


def register(name: str, signature: Signature, run: Callable[..., None]) -> Any:
    if name.count("::") != 1:
        raise ValueError(f"an operator's name is like `mylibrary::matmul`, not {name!r}")
    parameters: list[str] = []
    written: list[str] = []
    for argument, declared in signature.arguments.items():
        if isinstance(declared, TensorType):
            alias = f"(a{len(parameters)}!)" if declared.usage != "in" else ""
            parameters.append(f"Tensor{alias}{'?' * declared.optional} {argument}")
            written += [argument] * bool(alias)
        else:
            parameters.append(
                f"{'float' if declared.is_float else 'bool' if declared.kind == 'bool' else 'SymInt'} {argument}"
            )

    def kernel(*arguments: Any) -> None:
        run(*arguments)

    operator = torch.library.custom_op(
        name,
        kernel,
        mutates_args=written,
        schema=f"({', '.join(parameters)}) -> ()",
        tags=(torch.Tag.needs_exact_strides,),
    )
    operator.register_fake(lambda *arguments: None)
    return operator
