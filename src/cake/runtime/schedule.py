"""Schedules that can be called: specialized for their arguments, compiled once, and launched or simulated."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

from cake.ir.diagnostics import DECLARATION, require
from cake.ir.dtypes import DType
from cake.ir.expr import Symbol
from cake.ir.node import find
from cake.ir.program import Program
from cake.language import tracer
from cake.language.definition import Definition
from cake.language.signature import dimensions_from
from cake.runtime.compiler import compile_program
from cake.runtime.device import chosen_device, current_device, device_at, simulated_target
from cake.runtime.executable import RECORDING, Executable, Planner, locate, remember
from cake.runtime.fingerprint import fingerprinter
from cake.runtime.first_call import prove_once
from cake.runtime.kinds import dtype_of, is_foreign, kind_of, mark_written
from cake.runtime.overlap import InPlace
from cake.runtime.plan import Runner


class Rehearsal(NamedTuple):
    """In place of a recording: calls of schedules go to `instead`, and launch nothing."""

    instead: Callable[[Schedule, Sequence[Any], dict[str, Any]], None]

    def abandon(self) -> None:
        pass


class Schedule(Definition):
    """Call it with its tensors and scalars in order, and with any compile-time parameters by name."""

    def __init__(self, function: Callable[..., None], **options: Any) -> None:
        in_place: InPlace = options.pop("in_place", ())
        super().__init__(function, **options)
        functools.update_wrapper(self, function, updated=())
        for group in in_place:
            named = not isinstance(group, str) and set(group) <= set(self.signature.tensors)
            require(named, DECLARATION, f"`in_place` has {group!r}", 'list pairs of tensors, like `[("out", "x")]`')
        self.in_place, self._tunes = in_place, False
        usages = [getattr(declared, "usage", "in") for declared in self.signature.arguments.values()]
        self._written = [at for at, usage in enumerate(usages) if usage != "in"]
        self._executables: dict[Any, Executable] = {}
        self._proved: set[Executable] = set()
        self._runners: dict[Any, Runner] = {}
        self._planners: dict[Any, Planner] = {}
        self._fingerprint = fingerprinter([*self._axes_that_give(self.static)])

    def __repr__(self) -> str:
        return f"<{'program' if self.is_program else 'schedule'} {self.name} at {self.where}>"

    def __call__(self, *arguments: Any, **parameters: Any) -> None:
        if tracer.active():
            return self.launch_traced(*arguments, **parameters)
        if (recording := RECORDING.get()) is not None:
            return recording.instead(self, arguments, parameters)
        self._run(arguments, parameters)

    def _run(self, arguments: Sequence[Any], parameters: dict[str, Any]) -> Runner | None:
        """Gives the runner that launched it, if the arrays are on a GPU."""
        form, geometry, values = self._fingerprint(arguments)
        try:
            runner = self._runners.get(key := (form, geometry, *parameters.items()))
        except TypeError:
            runner = self._runners.get(key := _hashable(key))
        if not runner and (planner := self._planners.get(planner_key(form, parameters))):
            runner = remember(self._runners, key, planner(geometry, values))
        elif not runner:
            if any(is_foreign(type(item)) for item in arguments):
                from cake.runtime.foreign import call_on_views

                call_on_views(self, arguments, parameters)
                return None
            runner = self._first_call(arguments, parameters)
        if runner:
            runner(values)
        mark_written(arguments, self._written)
        return runner

    def with_parameters(self, **parameters: Any) -> Self:
        changed = super().with_parameters(**parameters)
        changed._runners, changed._planners = {}, {}
        return changed

    def tuned(self) -> Self:
        """The same schedule, timing its `tune(...)` choices at each new shape and keeping the fastest."""
        changed = self.with_parameters()
        changed._tunes = True
        return changed

    def torch_op(self, name: str) -> Any:
        """Register as the torch operator `namespace::name`, which writes to its outputs as the schedule does."""
        from cake.runtime.torch_op import register

        return register(name, self.signature, self)

    def specialize(self, *arguments: Any, **parameters: Any) -> Program:
        """The program that this call would run."""
        return self.executable(*arguments, **parameters).program

    def executable(self, *arguments: Any, **parameters: Any) -> Executable:
        """The checked program for this call. It takes the arguments without the absent optional ones."""
        arrays = self._arrays(arguments)
        _, gpu = locate(arrays)
        if chosen_device() == "cuda":
            target = (current_device() if gpu is None else device_at(gpu)).choose_target(self.targets, self.name)
        else:
            target = simulated_target(self.targets, self.name)
        dtypes = {name: self._dtype(name, arrays.get(name)) for name in self.signature.tensors}
        shape = self._dimensions(arrays)
        chosen = self._parameters(parameters)
        key = _hashable(
            [
                target,
                *dtypes.values(),
                *map(shape.get, self.static),
                *((type(value), value) for value in chosen.values()),
            ]
        )
        if key not in self._executables:
            static = {dim: shape[dim] for dim in self.static if dim in shape}
            program = self.trace(static, dtypes=dtypes, target=target, parameters=chosen)
            self._executables[key] = Executable(program, self.in_place)
        return self._executables[key]

    def _axes_that_give(self, dimensions: Sequence[str]) -> Iterator[tuple[int, int]]:
        """Arguments' places, and axes. After a required tensor has given a dimension, binding checks the others."""
        unknown = set(dimensions)
        for at, declared in enumerate(self.signature.arguments.values()):
            for axis, extent in enumerate(getattr(declared, "shape", ())):
                if (names := {each.name for each in find(extent, Symbol)}) & unknown and names <= {*dimensions}:
                    yield at, axis
                    if isinstance(extent, Symbol) and not getattr(declared, "optional", False):
                        unknown -= names

    def _first_call(self, arguments: Sequence[Any], parameters: dict[str, Any]) -> Runner | None:
        """For arrays on a GPU, the runner that later calls will find. Other arrays are dealt with here and now."""
        present = [item for item in arguments if item is not None]
        arrays, on_gpu = self._arrays(arguments), chosen_device() == "cuda"
        chosen = parameters
        if self._tunes and on_gpu:
            from cake.measure.tuning import fastest

            fixed = {name: (value,) for name, value in self._parameters(parameters).items()}
            free = {name: choices for name, choices in self.signature.tunable.items() if name not in parameters}
            chosen = fastest(functools.partial(self.executable, *arguments), {**fixed, **free}, present)
        executable = self.executable(*arguments, **chosen)
        if executable not in self._proved:
            prove_once(executable.program)
            self._proved.add(executable)
        if not on_gpu or any(kind_of(array).gpu(array) is None for array in arrays.values()):
            (executable.launch if on_gpu else executable.simulate)(*present)
            return None
        planner, (form, geometry, values) = executable.planner(present), self._fingerprint(arguments)
        if not self._tunes:
            remember(self._planners, planner_key(form, parameters), planner)
        return remember(self._runners, _key(form, geometry, parameters), planner(geometry, values))

    def _arrays(self, arguments: Sequence[Any]) -> dict[str, Any]:
        wanted, tensors = self.signature.arguments, self.signature.tensors
        if len(arguments) != len(wanted):
            raise TypeError(f"{self.name} takes {len(wanted)} arguments ({', '.join(wanted)}), not {len(arguments)}")
        arrays = {}
        for name, given in zip(wanted, arguments, strict=True):
            if name not in tensors and given is None:
                raise TypeError(f"`{name}` must be a Python number, not None")
            if name in tensors and not (given is None and tensors[name].optional):
                kind_of(given, f"`{name}`")
                arrays[name] = given
        return arrays

    def _dtype(self, name: str, array: Any) -> DType | None:
        if array is None:
            return None
        dtype, admitted = dtype_of(array), self.signature.tensors[name].dtypes
        return dtype if dtype in admitted else next((each for each in admitted if each.storage == dtype.storage), dtype)

    def _dimensions(self, arrays: Mapping[str, Any]) -> dict[str, int]:
        """Each named extent, as the first tensor that has it gives it. Binding compares the others."""
        for name, array in arrays.items():
            declared = self.signature.tensors[name]
            if len(array.shape) != len(declared.dims):
                raise ValueError(
                    f"`{name}` must have shape [{', '.join(map(str, declared.dims))}], not {tuple(array.shape)}"
                )
        return dimensions_from(self.signature.tensors, {name: array.shape for name, array in arrays.items()})


class Repeated:
    """A call that a function makes again and again on arrays of its own. On a GPU, it skips looking at them."""

    def __init__(self, call: functools.partial[None]) -> None:
        assert isinstance(call.func, Schedule)
        form, geometry, self._values = call.func._fingerprint(call.args)
        self.call, self._key, self._runners = call, _key(form, geometry, call.keywords), call.func._runners
        self.runner = self._runners.get(self._key)
        """None until such a call has been compiled and planned."""

    def __call__(self, *scalars: float) -> None:
        """`scalars` replace the last arguments."""
        if self.runner and RECORDING.get() is None:
            return self.runner([*self._values[: -len(scalars)], *scalars] if scalars else self._values)
        self.call.func(*self.call.args[: len(self.call.args) - len(scalars)], *scalars, **self.call.keywords)
        self.runner = self._runners.get(self._key)


def compile_together(calls: Iterable[functools.partial[None]]) -> None:
    """Make ready these calls of schedules, for a function of many launches: each compiles while the next is traced."""
    if chosen_device() == "sim":
        return
    with ThreadPoolExecutor() as pool:
        compiling = {}
        for call in calls:
            called = call.func
            assert isinstance(called, Schedule)
            if _key(*called._fingerprint(call.args)[:2], call.keywords) not in called._runners:
                executable = called.executable(*call.args, **call.keywords)
                if "compiled" not in vars(executable) and executable not in compiling:
                    compiling[executable] = pool.submit(compile_program, executable.program, check=False)
    for executable, future in compiling.items():
        executable.compiled = future.result()


def planner_key(form: object, parameters: Mapping[str, Any]) -> Any:
    """Equal for calls that one executable serves, on one GPU, whatever their other dimensions."""
    return _hashable((form, *parameters.items(), *map(type, parameters.values()))) if parameters else form


def _key(form: object, geometry: object, parameters: Mapping[str, Any]) -> Any:
    """Equal for calls that one runner serves."""
    return _hashable((form, geometry, *parameters.items()))


def _hashable(parts: Sequence[Any]) -> Any:
    """A parameter may be a list or a dictionary; such a key goes by its text."""
    try:
        hash(key := tuple(parts))
    except TypeError:
        return repr(parts)
    return key


def schedule(
    *,
    target: str | Sequence[str],
    name: str | None = None,
    static: Sequence[str] = (),
    example: Mapping[str, int | float] | None = None,
    blocks_per_sm: int | str = 1,
    dependent: bool = False,
    in_place: InPlace = (),
    cooperative: bool = False,
    signature: object = None,
) -> Callable[[Callable[..., None]], Schedule]:
    """Make a function one kernel.

    `static` names the dimensions that are Python integers while tracing, and `example` is the shape that the tools use
    unless given another. With `dependent`, the kernel may start before the previous one on its stream has finished.
    `blocks_per_sm` blocks must fit on a multiprocessor together, which caps their registers and shared memory; it
    may name a parameter instead. An output may not overlap another argument, unless `in_place` lists the pair and
    they are the very same array: the author then vouches that each element is read before it is written.
    With `cooperative`, all blocks are resident at once. Arguments with no annotation of
    their own take that of `signature`: another schedule, a workload, or an annotated function.
    """
    return functools.partial(
        Schedule,
        target=target,
        name=name,
        static=static,
        example=example,
        blocks_per_sm=blocks_per_sm,
        dependent=dependent,
        in_place=in_place,
        cooperative=cooperative,
        signature=signature,
    )


def program(
    *,
    target: str | Sequence[str],
    name: str | None = None,
    static: Sequence[str] = (),
    example: Mapping[str, int | float] | None = None,
    in_place: InPlace = (),
    signature: object = None,
) -> Callable[[Callable[..., None]], Schedule]:
    """Make one unit, called like a schedule, of a function that launches schedules and declares scratch."""
    return functools.partial(
        Schedule,
        target=target,
        name=name,
        static=static,
        example=example,
        in_place=in_place,
        signature=signature,
        is_program=True,
    )
