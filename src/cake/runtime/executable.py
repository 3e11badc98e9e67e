"""Running a program on the caller's arrays: on their GPU, through a copy to the GPU, or in the simulator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np

from cake.ir.expr import Symbol
from cake.ir.launch import Geometry, bind, launch_requirements, scalar_value
from cake.ir.node import find
from cake.ir.program import Program
from cake.ir.resources import Tensor
from cake.runtime.compiler import Compiled, compile_program, require_well_formed
from cake.runtime.device import chosen_device, current_device, device_at
from cake.runtime.fingerprint import fingerprint
from cake.runtime.kinds import NUMPY, OWN, Kind, dtype_of, kind_of, mark_written
from cake.runtime.memory import DeviceArray
from cake.runtime.overlap import InPlace, Overlaps
from cake.runtime.plan import Loaded, Runner

Planner = Callable[[Sequence[Any], list[Any]], Runner]
"""It takes the geometry and the values of `fingerprint`."""
PLANS_KEPT = 4096
RECORDING: ContextVar[Any] = ContextVar("recording", default=None)
"""Set while `replayed` watches a call. It must hear of every launch."""


def remember(table: dict[Any, Any], key: Any, value: Any) -> Any:
    """Store in a table of plans, which must not grow for ever under shapes that never repeat."""
    if len(table) >= PLANS_KEPT:
        table.clear()
    table[key] = value
    return value


def locate(arrays: dict[str, Any]) -> tuple[Kind, int | None]:
    """The one kind of these arrays and their GPU, if they are on one. Host arrays may join arrays that we put there."""
    places = {name: (kind := kind_of(array, f"`{name}`"), kind.gpu(array)) for name, array in arrays.items()}
    first = next((name for name, (_, gpu) in places.items() if gpu is not None), None)
    if first is None:
        return NUMPY, None
    for name, (kind, gpu) in places.items():
        if (kind, gpu) != places[first] and not (gpu is None and places[first][0] is OWN):
            raise ValueError(
                f"`{name}` is {describe_place(kind, gpu)}, but `{first}` is {describe_place(*places[first])}: "
                "move them to one device"
            )
    return places[first]


def describe_place(kind: Kind, gpu: int | None) -> str:
    return f"{kind.name} on {'the host' if gpu is None else f'GPU {gpu}'}"


class NoBackward(ValueError):
    """A tensor that needs a gradient reached something that would drop it."""


def refuse_gradient(name: str, array: Any) -> None:
    if kind_of(array, f"`{name}`").needs_gradient(array):
        raise NoBackward(
            f"`{name}` requires a gradient, and there is no backward pass: "
            "call this under `torch.no_grad()`, or pass a detached tensor"
        )


class Executable:
    """A statically checked program. Call it with its arguments in order; it writes its outputs in place."""

    def __init__(self, program: Program, in_place: InPlace = ()) -> None:
        require_well_formed(program)
        self.program, self.in_place = program, in_place
        self._written_places = [
            at for at, item in enumerate(program.arguments) if isinstance(item, Tensor) and item.usage != "in"
        ]
        self._overlaps, self._loaded = Overlaps(program, in_place), dict[int, Loaded]()
        self._runners: dict[tuple[Any, ...], Runner] = {}

    def __call__(self, *arguments: Any) -> None:
        form, geometry, values = fingerprint(arguments)
        runner = self._runners.get((form, geometry))
        if runner and RECORDING.get() is None:
            runner(values)
        elif chosen_device() == "sim":
            self.simulate(*arguments)
        else:
            self.launch(*arguments)
        mark_written(arguments, self._written_places)

    @cached_property
    def compiled(self) -> Compiled:
        return compile_program(self.program, check=False)

    def simulate(self, *arguments: Any, **options: Any) -> None:
        """Run on the CPU, whatever the arrays are. `options` are the simulator's."""
        from cake.simulate.run import simulate

        _abandon_recording()
        arrays = self._checked(arguments)
        hosts = {id(array): kind_of(array).to_numpy(array) for array in arrays.values()}
        given = [hosts.get(id(item), item) for item in arguments]
        bind(self._outline, self._geometry(given), options.get("sm_count", 4))
        simulate(self.program, given, **options)
        for array in self._written(arrays):
            kind = kind_of(array)
            if kind.gpu(array) is not None:
                kind.assign(array, kind.from_numpy(array, hosts[id(array)]))

    def launch(self, *arguments: Any) -> None:
        """Run on a GPU. Arrays on the host are copied there and back; otherwise this returns without waiting."""
        _abandon_recording()
        arrays = self._checked(arguments)
        _, gpu = locate(arrays)
        device = current_device() if gpu is None else device_at(gpu)
        hosts = {
            id(array): kind_of(array).to_numpy(array) for array in arrays.values() if kind_of(array).gpu(array) is None
        }
        if hosts:
            bind(self._outline, self._geometry(arguments), device.sm_count)
        copies = {identity: DeviceArray.of(host, device) for identity, host in hosts.items()}
        given = [copies.get(id(item), item) for item in arguments]
        self.runner(given)(fingerprint(given)[2])
        for array in self._written(arrays):
            if id(array) in copies:
                np.copyto(hosts[id(array)], copies[id(array)].numpy())

    def runner(self, arguments: Sequence[Any]) -> Runner:
        """For arrays on a GPU: a function that launches on the values of any arguments with this fingerprint."""
        planner, (form, geometry, values) = self.planner(arguments), fingerprint(arguments)
        return self._runners.get(key := (form, geometry)) or remember(self._runners, key, planner(geometry, values))

    def planner(self, arguments: Sequence[Any]) -> Planner:
        """What makes the runners for arguments that differ from these only in their shapes, strides and values."""
        kind, gpu = locate(self._checked(arguments))
        device = current_device() if gpu is None else device_at(gpu)
        device.choose_target([self.program.target], self.program.name)
        streams, declared = (OWN if gpu is None else kind).streams(device.index), self.program.arguments
        sizing = [at for at, each in enumerate(declared) if isinstance(each, Symbol) and each in self._sizing_symbols]
        sizing_of = itemgetter(*sizing) if sizing else None

        def plan(geometry: Sequence[Any], values: list[Any]) -> Runner:
            loaded = self._loaded.get(device.index)
            if loaded and (runner := loaded.plan(streams, geometry, values)):
                return runner
            self._bind(geometry, values, device.sm_count)
            if not loaded:
                loaded = Loaded(self.compiled.lowered, self.compiled.cubin, device, self._overlaps)
            return self._loaded.setdefault(device.index, loaded).plan(streams, geometry, values, bound=True)

        if not sizing_of:
            return plan

        def run_by_scalars(plans: dict[Any, Runner], geometry: Sequence[Any], values: list[Any]) -> None:
            (plans.get(chosen := sizing_of(values)) or remember(plans, chosen, plan(geometry, values)))(values)

        return lambda geometry, values: partial(run_by_scalars, {sizing_of(values): plan(geometry, values)}, geometry)

    def _bind(self, geometry: Sequence[Any], values: Sequence[Any], sm_count: int) -> None:
        """Raise for arguments that do not fit."""
        for at in self._written_places:
            _require_writable(self.program.arguments[at], *geometry[at])
        given = [
            _usable(*each) if isinstance(each, tuple) else value for each, value in zip(geometry, values, strict=True)
        ]
        bind(self._outline, given, sm_count)

    @cached_property
    def _outline(self) -> Program:
        """The program with its requirements gathered and its code left out, so that binding new shapes is quick."""
        kernels = tuple(replace(kernel, body=()) for kernel in self.program.kernels)
        return replace(self.program, requirements=tuple(launch_requirements(self.program)), kernels=kernels)

    @cached_property
    def _sizing_symbols(self) -> set[Symbol]:
        """What the host computes with. Any other scalar can change without a new plan."""
        outline = self._outline
        return set(find((outline.requirements, outline.tensors, [kernel.grid for kernel in outline.kernels]), Symbol))

    def _checked(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """The arrays by name, after every check that needs no shapes."""
        wanted = self.program.arguments
        if len(arguments) != len(wanted):
            names = ", ".join(map(str, wanted))
            raise TypeError(f"{self.program.name} takes {len(wanted)} arguments ({names}), not {len(arguments)}")
        arrays = {}
        for declared, given in zip(wanted, arguments, strict=True):
            if isinstance(declared, Symbol):
                if not isinstance(given, int | float | np.generic):
                    raise TypeError(f"`{declared}` must be a Python number, not {type(given).__name__}")
                scalar_value(declared, given)
                continue
            kind = kind_of(given, f"`{declared}`")
            refuse_gradient(declared.name, given)
            if dtype_of(given).storage != declared.dtype.storage:
                raise TypeError(f"`{declared}` must be {declared.dtype}, not {dtype_of(given)}")
            if declared.usage != "in":
                _require_writable(declared, given.shape, kind.strides(given), kind.writable(given))
            arrays[declared.name] = given
        locate(arrays)
        self._overlaps.check(self._geometry(arguments), fingerprint(arguments)[2])
        return arrays

    def _written(self, arrays: dict[str, Any]) -> list[Any]:
        return [arrays[tensor.name] for tensor in self.program.tensors if tensor.usage in ("out", "inout")]

    def _geometry(self, arguments: Sequence[Any]) -> list[Geometry | int | float]:
        return [
            _usable(given.shape, kind_of(given).strides(given)) if isinstance(declared, Tensor) else given
            for declared, given in zip(self.program.arguments, arguments, strict=True)
        ]


def _abandon_recording() -> None:
    if (recording := RECORDING.get()) is not None:
        recording.abandon()


def _usable(shape: Sequence[int], strides: Sequence[int]) -> Geometry:
    """An empty array may come with any strides. They are never used, so give it some that alignment accepts."""
    return tuple(shape), (*[16] * (len(shape) - 1), 1) if 0 in shape else strides


def _require_writable(declared: object, shape: Sequence[int], strides: Sequence[int], writable: bool = True) -> None:
    broadcast = 0 not in shape and any(size > 1 and not stride for size, stride in zip(shape, strides, strict=False))
    if broadcast or not writable:
        raise ValueError(f"`{declared}` is written to, so it cannot be read-only or broadcast")
