"""One record for an operator, from which its dispatch, commands, torch operator and tests all follow."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

from cake.dispatch.functions import Backward, operator
from cake.dispatch.table import Box, Family, Route, Shape
from cake.dispatch.workload import Workload
from cake.ir.dtypes import DType
from cake.language.signature import dimensions_from
from cake.runtime import arrays
from cake.runtime.arrays import Array
from cake.runtime.schedule import Schedule
from cake.targets import Target, target_named


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    """An operator: its contract, the schedules that meet it, and the shapes for which to choose among them.

    Call it with what the contract reads, then its scalars, then any dimension that only outputs have. It allocates and
    returns the outputs, and is also the torch operator `namespace::name`.
    """

    contract: Workload
    schedules: Sequence[Schedule]
    """Those that routes name take the contract's arguments. Others are only listed."""
    routes: Sequence[Route] | Mapping[str, Sequence[Route]] | None = None
    """What `cake generalize` chooses from. The first is the fallback, which must be right for every shape.

    A dictionary has a list for each hardware feature, such as `wgmma`, and one under `portable`; a target takes the
    first that it can. By default, each schedule gives a route for each setting of its `tune(...)` choices.
    """
    domain: Box = field(default_factory=dict)
    """The least and greatest extent of each dimension that varies and, if need be, of products such as `B*N`."""
    quantities: Sequence[str] = ()
    """What a table's guards may test; by default, the dimensions."""
    multiples: Mapping[str, int] = field(default_factory=dict)
    """Dimensions that are only ever multiples of a number, for drawing shapes."""
    settle: Callable[[Shape], Shape] = dict
    """Makes a drawn shape possible, where some dimensions follow from others."""
    admits: Callable[[Route, Shape], bool] = lambda route, shape: True
    """Whether a route can, and might want to, run a shape. Where the table's route does not, the fallback runs."""
    override: Callable[[Family, Route, Shape], Route] | None = None
    """Has the last word on a route, where the table cannot know best."""
    tables: Path | None = None
    """The folder of its dispatch tables, each named `NAME.TARGET.json`."""
    backward: Backward | None = None
    """Takes the outputs' gradients, the outputs, and the arguments by name. Gives gradients by argument name."""
    namespace: str = "cake_user"
    function: str | None = None
    """For the library: the function of `cake.kernels` that serves it, with its own checks and wider arguments."""
    keywords: Callable[..., Mapping[str, Any]] = dict
    """From the op's arguments to that function's, both by name."""

    def __post_init__(self) -> None:
        if not isinstance(self.contract, Workload) or not all(isinstance(each, Schedule) for each in self.schedules):
            raise TypeError("an Op takes a `cake.Workload` as `contract`, and a list of schedules as `schedules`")
        if len(self._named) < len(self.schedules):
            raise ValueError(f"two schedules of `{self.name}` have the same name: give each its own with `name=`")
        for route in (route for routes in self._routes.values() for route in routes):
            if route.schedule not in self._named:
                raise ValueError(f"a route of `{self.name}` names `{route.schedule}`, which is not among its schedules")
        for dim in {dim for quantity in self.domain for dim in quantity.split("*")} - set(self.contract.dimensions):
            raise ValueError(f"`{self.name}` has no dimension {dim}; it has {', '.join(self.contract.dimensions)}")
        vars(self)["_call"] = self._through_function if self.function else self._operator()

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._call(*arguments, **named)  # type: ignore[attr-defined]

    @property
    def name(self) -> str:
        return self.contract.name

    @cached_property
    def parameters(self) -> list[str]:
        return [*self.contract.read, *self.contract.scalars(self.contract.shape)]

    def routes_on(self, target: Target) -> list[Route]:
        """Empty where it cannot run."""
        usable = (routes for feature, routes in self._routes.items() if feature in (*target.features, "portable"))
        return [route for route in next(usable, ()) if target.name in self._named[route.schedule].targets]

    def on(self, target: Target | str) -> Family:
        """Its routes and table for one target: `op.on(target).choose(N=n, D=d)` is the schedule for a shape."""
        target = target_named(target) if isinstance(target, str) else target
        return self._families.get(target.name) or self._families.setdefault(target.name, self._family(target))

    def own_table(self, target: str) -> Path:
        """Where `cake tune` stores a library op's table. It takes the place of the one that is shipped."""
        home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        return Path(os.environ.get("CAKE_TABLES") or home / "cake" / "tables") / f"{self.name}.{target}.json"

    @cached_property
    def _families(self) -> dict[str, Family]:
        return {}

    @cached_property
    def _named(self) -> dict[str, Schedule]:
        return {schedule.name: schedule for schedule in self.schedules}

    @cached_property
    def _routes(self) -> Mapping[str, Sequence[Route]]:
        if self.routes is None:
            return {"portable": [route for schedule in self.schedules for route in routes_of(schedule)]}
        return self.routes if isinstance(self.routes, Mapping) else {"portable": self.routes}

    def _family(self, target: Target) -> Family:
        routes = self.routes_on(target)
        if not routes and not {*self._routes} & {*target.features, "portable"}:
            raise ValueError(f"`{self.name}` needs {[*self._routes][-1]}, which {target.name} lacks")
        if not routes:
            written = dict.fromkeys(name for schedule in self.schedules for name in schedule.targets)
            raise ValueError(f"`{self.name}` has no route for {target.name}; it is written for {', '.join(written)}")
        fixed = {dim: (int(self.contract.shape[dim]),) * 2 for dim in self.contract.dimensions}
        own = self.own_table(target.name)
        shipped = self.tables and Path(self.tables, own.name)
        return Family(
            name=self.name,
            schedules={route.schedule: self._named[route.schedule] for route in routes},
            routes=routes,
            fallback=routes[0],
            domain={**fixed, **self.domain},
            quantities=self.quantities or list(self.domain),
            multiples=self.multiples,
            settle=self.settle,
            admits=self.admits,
            table_path=own if self.function and own.exists() else shipped,
            override=self.override,
            target=target.name,
        )

    def _through_function(self, *arguments: Any, **named: Any) -> Any:
        function = getattr(import_module("cake.kernels"), str(self.function))
        return function(**self.keywords(**dict(zip(self.parameters, arguments, strict=False)), **named))

    def _operator(self) -> Callable[..., Any]:
        contract = self.contract

        def run(*arguments: Any) -> Any:
            given = dict(zip(self.parameters, arguments, strict=True))
            shape, outputs = self._allocate(**given)
            for name in set(contract.read) & set(contract.written):
                arrays.assign(outputs[name], given[name])
            schedule = self.on(arrays.target(arguments[0])).choose(**shape)
            inputs = {name: arrays.contiguous(given[name]) for name in contract.read}
            schedule(*map({**given, **inputs, **outputs}.get, contract.arguments))
            return _returned(outputs)

        def annotation(name: str) -> str:
            declared = contract.arguments.get(name)
            return "Array" if name in contract.read else "float" if getattr(declared, "is_float", False) else "int"

        parameters = [
            Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, annotation=annotation(name)) for name in self.parameters
        ]
        returns = ", ".join(["Array"] * len(contract.written))
        vars(run)["__signature__"] = Signature(parameters, return_annotation=returns)
        run.__name__, run.__doc__ = re.sub(r"\W", "_", self.name), contract.description

        def results(**given: Any) -> Any:
            return _returned(self._allocate(**given)[1])

        return operator(results, backward=self.backward, namespace=self.namespace)(run)

    def _allocate(self, **given: Any) -> tuple[dict[str, int], dict[str, Array]]:
        """The dimensions of a call, and its outputs. What the contract updates in place is returned as a new array."""
        contract, shape = (
            self.contract,
            {name: size for name, size in given.items() if name in self.contract.dimensions},
        )
        arrays.check(**{name: given[name] for name in contract.read})
        shape = {**dimensions_from(contract.tensors, {name: given[name].shape for name in contract.read}), **shape}
        dtypes = {}
        for name in contract.read:
            declared, found = contract.tensors[name], tuple(given[name].shape)
            dtypes[name] = _admitted(arrays.dtype_of(given[name]), declared.dtypes)
            if len(found) != len(declared.dims) or found != contract.extents(name, shape):
                raise ValueError(f"`{name}` must have shape [{', '.join(map(str, declared.dims))}], not {found}")
        like, dtypes = given[contract.read[0]], contract.choose_dtypes(dtypes)
        return shape, {
            name: arrays.empty(like, contract.extents(name, shape), dtypes[name]) for name in contract.written
        }


def routes_of(schedule: Schedule, most: int = 12) -> list[Route]:
    """A route for each of the first settings of a schedule's `tune(...)` choices, its defaults first."""
    from cake.measure.tuning import combinations

    choices = {name: (schedule.parameters[name], *values) for name, values in schedule.signature.tunable.items()}
    distinct = {name: tuple(dict.fromkeys(values)) for name, values in choices.items()}
    return [Route(schedule.name, parameters) for parameters in combinations(distinct)[:most]]


def _returned(outputs: Mapping[str, Array]) -> Any:
    return tuple(outputs.values()) if len(outputs) > 1 else next(iter(outputs.values()))


def _admitted(found: DType, options: Sequence[DType]) -> DType:
    """An array of float32 also serves as tf32."""
    return found if found in options else next((each for each in options if each.storage == found.storage), found)
