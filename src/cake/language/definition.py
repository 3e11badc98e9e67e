"""A decorated Python function, and tracing it into a program."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from cake.ir.diagnostics import DECLARATION, PYTHON, SHAPE, TYPE, UNSUPPORTED, Location, ScheduleError, error, require
from cake.ir.dtypes import DType
from cake.ir.expr import Symbol
from cake.ir.program import Program
from cake.language import tracer
from cake.language.kernel import KernelTrace
from cake.language.signature import Signature, TensorType
from cake.language.tensors import Tensor
from cake.language.values import Scalar, as_expr
from cake.targets import TARGETS, target_named

DEFAULT_EXTENT = 256
"""What a dimension is taken to be when the example leaves it out."""


class Definition:
    """A schedule (one kernel) or, with `is_program`, a function that launches schedules over scratch tensors."""

    def __init__(
        self,
        function: Callable[..., None],
        *,
        target: str | Sequence[str],
        is_program: bool = False,
        name: str | None = None,
        static: Sequence[str] = (),
        example: Mapping[str, int | float] | None = None,
        blocks_per_sm: int | str = 1,
        dependent: bool = False,
    ) -> None:
        self.function, self.is_program = function, is_program
        self.name = name or function.__name__
        self.targets = (target,) if isinstance(target, str) else tuple(target)
        self.static = (static,) if isinstance(static, str) else tuple(static)
        self.blocks_per_sm, self.dependent = blocks_per_sm, dependent
        self.where = Location(function.__code__.co_filename, function.__code__.co_firstlineno)
        with self._located():
            for each in self.targets:
                require(each in TARGETS, UNSUPPORTED, f"unknown target {each!r}", f"use one of {', '.join(TARGETS)}")
            self.signature = Signature.of(function)
            named = not isinstance(blocks_per_sm, str) or blocks_per_sm in self.signature.defaults
            require(named, DECLARATION, f"`blocks_per_sm` names `{blocks_per_sm}`, which is no parameter")
            for dim in self.static:
                require(dim in self.signature.dimensions, DECLARATION, f"`static` names {dim}, which no tensor has")
        scalars = {key: 1 for key, declared in self.signature.arguments.items() if isinstance(declared, DType)}
        self.example = {**dict.fromkeys(self.signature.dimensions, DEFAULT_EXTENT), **scalars, **(example or {})}
        self.parameters = dict(self.signature.defaults)

    def with_parameters(self, **parameters: Any) -> Self:
        """The same schedule with other defaults for its compile-time parameters."""
        changed = copy.copy(self)
        changed.parameters = self._parameters(parameters)
        return changed

    def trace(
        self,
        shape: Mapping[str, int | float] | None = None,
        *,
        dtypes: Mapping[str, DType | None] | None = None,
        target: str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> Program:
        """The IR. `shape` is laid over the example and fixes the static dimensions; `dtypes` is by tensor name."""
        unknown = sorted(set(shape or {}) - set(self.example))
        if unknown:
            raise ValueError(f"{self.name} has no dimension {unknown[0]}; it has {', '.join(self.example)}")
        example, chosen = {**self.example, **(shape or {})}, self._parameters(parameters or {})
        types = self.signature.choose_dtypes(dtypes or {})
        static = {dim: int(example[dim]) for dim in self.static}
        with tracer.tracing_program(target_named(target or self.targets[0])) as trace, self._located():
            handles: list[Any] = []
            for name, declared in self.signature.arguments.items():
                if isinstance(declared, DType):
                    handles.append(Scalar(Symbol(name, declared)))
                else:
                    dtype = types[name]
                    handles.append(Tensor(declared.declare(name, dtype, static)) if dtype else None)
            self._record(handles, chosen)
            arguments = tuple(
                item.ir if isinstance(item, Tensor) else item.expr for item in handles if item is not None
            )
            return Program(
                tracer.identifier(self.name),
                trace.target.name,
                arguments,
                tuple(trace.kernels),
                tuple(trace.scratch),
                tuple(dict.fromkeys(trace.requirements)),
                tuple(example.items()),
                tuple((key, repr(value)) for key, value in chosen.items()),
                where=self.where,
            )

    def launch_traced(self, *arguments: Any, **parameters: Any) -> None:
        """Add this schedule's launch to the program being traced."""
        require(
            tracer.program().kernel is None,
            DECLARATION,
            f"`{self.name}` is called inside another schedule",
            "launch schedules from a `@cake.program`; share code through plain functions",
        )
        wanted = self.signature.arguments
        require(
            len(arguments) == len(wanted), TYPE, f"`{self.name}` takes {len(wanted)} arguments, not {len(arguments)}"
        )
        handles = []
        extents: dict[str, Any] = {}
        for (name, declared), given in zip(wanted.items(), arguments, strict=True):
            if isinstance(declared, DType):
                given = Scalar(as_expr(given, declared))
            elif given is not None or not declared.optional:
                self._match(name, declared, given, extents)
            handles.append(given)
        self.signature.choose_dtypes(
            {
                name: given and given.dtype
                for name, given in zip(wanted, handles, strict=True)
                if name in self.signature.tensors
            }
        )
        self._record(handles, self._parameters(parameters))

    def _match(self, name: str, declared: TensorType, given: Any, extents: dict[str, Any]) -> None:
        require(
            isinstance(given, Tensor) and len(given.shape) == len(declared.dims),
            SHAPE,
            f"`{name}` of `{self.name}` must be a tensor with {len(declared.dims)} axes",
        )
        for (dim, plus), extent in zip(declared.terms, given.shape, strict=True):
            require(
                dim not in self.static or isinstance(extent, int),
                DECLARATION,
                f"`{self.name}` needs {dim} at compile time",
                "name that dimension in the program's `static=` too",
            )
            expected = plus if dim is None else extents.setdefault(dim, extent - plus) + plus
            if as_expr(expected) != as_expr(extent) and not plus:
                tracer.add_requirement(
                    as_expr(expected == extent), f"the shape of `{given.ir}` must fit `{name}` of `{self.name}`"
                )

    def _parameters(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        for key in changes:
            if key not in self.parameters:
                raise TypeError(f"{self.name} has no parameter `{key}`; it has {', '.join(self.parameters) or 'none'}")
        return {**self.parameters, **changes}

    def _record(self, handles: list[Any], parameters: dict[str, Any]) -> None:
        if self.is_program:
            returned = self.function(*handles, **parameters)
        else:
            resident = parameters[self.blocks_per_sm] if isinstance(self.blocks_per_sm, str) else self.blocks_per_sm
            with KernelTrace(self.name, self.where, resident, self.dependent):
                returned = self.function(*handles, **parameters)
        require(
            returned is None, DECLARATION, f"`{self.name}` returns a value", "write results to an `Out[...]` argument"
        )

    @contextmanager
    def _located(self) -> Iterator[None]:
        """Whatever goes wrong in the user's function becomes a diagnostic at the user's line."""
        try:
            yield
        except ScheduleError as problem:
            raise problem.located(tracer.raised_at(problem) or self.where) from None
        except Exception as problem:
            raise error(
                PYTHON, f"{type(problem).__name__}: {problem}", where=tracer.raised_at(problem) or self.where
            ) from problem
