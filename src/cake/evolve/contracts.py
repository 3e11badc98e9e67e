"""Finding a workload, and carrying it as text to other processes and machines."""

from __future__ import annotations

import ast
import hashlib
import importlib
import inspect
import linecache
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import takewhile
from pathlib import Path
from types import ModuleType

import numpy as np

from cake.dispatch import catalog, loading
from cake.dispatch.inputs import specialize
from cake.dispatch.op import Op
from cake.dispatch.workload import Shape, Workload
from cake.evolve.inlining import inlined
from cake.evolve.modules import Modules, neighbours
from cake.evolve.records import Candidate
from cake.ir.dtypes import DType, dtype_named
from cake.measure.samples import to_host
from cake.runtime.device import gpu_available, present_target, simulated_target
from cake.runtime.schedule import Schedule
from cake.targets import TARGETS


@dataclass(frozen=True)
class Contract:
    """A workload as a run holds it. Its text is frozen, so editing the file cannot change a run that has begun."""

    name: str
    source: str
    file: str = ""
    """Where a user's contract was read. Empty for the library's."""
    inputs: str = ""
    """The file of the user's own arrays, if they are what is timed. A run keeps a copy."""
    shape: tuple[tuple[str, int | float], ...] = ()
    dtypes: tuple[tuple[str, str], ...] = ()
    """Like `shape`, what the user chose instead of the contract's defaults."""
    target: str = ""
    """That of the card which was present when the run began."""

    @property
    def workload(self) -> Workload:
        return _specialized(self, Path(self.inputs).stat().st_mtime_ns if self.inputs else 0)


@lru_cache(maxsize=4)
def _specialized(contract: Contract, modified: int) -> Workload:
    declared = _workload_in(_executed(contract.source, contract.file), contract.name, contract.file or contract.name)
    declared = replace(declared, target=contract.target or declared.target)
    dtypes = {name: dtype_named(dtype) for name, dtype in contract.dtypes}
    return specialize(declared, Path(contract.inputs) if contract.inputs else None, dict(contract.shape), dtypes)


def find_contract(
    reference: str,
    inputs: Path | None = None,
    shape: Shape | None = None,
    dtypes: Mapping[str, DType] | None = None,
    *,
    local_gpu: bool = True,
) -> Contract:
    """`file.py[:name]`, or a name from `cake list`, for `specialize`'s choices and the card that is present.

    Without a card, or without `local_gpu`, the target is CAKE_TARGET or else the contract's own.
    """
    file, name = loading.split(reference)
    if file.endswith(".py"):
        path = Path(file).expanduser().resolve()
        declared = _workload_in(loading.run_file(path), name, file)
        source, file = path.read_text("utf-8-sig"), str(path)
    else:
        declared = catalog.workload_named(reference)
        source, file = _with_references(inspect.getsource(sys.modules[_home_of(declared)])), ""
    on_card = local_gpu and gpu_available()
    return Contract(
        declared.name,
        source,
        file,
        inputs=str(inputs.resolve()) if inputs else "",
        shape=tuple((shape or {}).items()),
        dtypes=tuple((tensor, dtype.name) for tensor, dtype in (dtypes or {}).items()),
        target=present_target(declared.target) if on_card else simulated_target([declared.target, *TARGETS], "cake"),
    )


def _home_of(workload: Workload) -> str:
    """Each library family declares its workloads in its `contract.py`."""
    return next(
        name
        for name, module in list(sys.modules.items())
        if name.startswith("cake.kernels.")
        and name.endswith(".contract")
        and any(each is workload for each in vars(module).values())
    )


def _with_references(source: str) -> str:
    """A library contract with its reference and constants written in, so that it loads where the library is absent."""
    lines = source.splitlines(keepends=True)
    for node in reversed(ast.parse(source).body):
        module = (node.module or "") if isinstance(node, ast.ImportFrom) else ""
        if module.startswith("cake.kernels.") and module.endswith((".reference", ".contract")):
            text = inspect.getsource(importlib.import_module(module)).replace(
                "from __future__ import annotations\n", ""
            )
            aliases = [f"{each.asname} = {each.name}\n" for each in getattr(node, "names", ()) if each.asname]
            lines[node.lineno - 1 : node.end_lineno] = ["\n", _with_references(text), *aliases, "\n"]
        elif module.startswith("cake.kernels."):
            home = importlib.import_module(module)
            values = {each.asname or each.name: getattr(home, each.name) for each in getattr(node, "names", ())}
            if all(type(value) in (int, float, str) for value in values.values()):
                lines[node.lineno - 1 : node.end_lineno] = [f"{name} = {value!r}\n" for name, value in values.items()]
    return "".join(lines)


@cache
def _executed(source: str, file: str) -> ModuleType:
    module = ModuleType(f"cake_contract_{hashlib.sha256(source.encode()).hexdigest()[:12]}")
    module.__file__ = file or f"{module.__name__}.py"
    sys.modules[module.__name__] = module
    linecache.cache[module.__file__] = (len(source), None, source.splitlines(keepends=True), module.__file__)
    if file:
        loading.import_from(Path(file).parent)
    exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    return module


def workloads_in(module: ModuleType) -> dict[str, Workload]:
    items = [*vars(module).get("WORKLOADS", ()), *map(_as_workload, vars(module).values())]
    return {item.name: item for item in items if isinstance(item, Workload)}


def _as_workload(item: object) -> object:
    return item.contract if isinstance(item, Op) else item


def _workload_in(module: ModuleType, name: str, where: str) -> Workload:
    found = workloads_in(module)
    only = next(iter(found.values())) if len(found) == 1 else None
    chosen = found.get(name) or _as_workload(vars(module).get(name)) if name else only
    if not isinstance(chosen, Workload):
        advice = f"add `:name` to choose among {', '.join(found)}" if found else "it defines no `cake.Workload`"
        raise ValueError(f"{where}: {advice}")
    return chosen


def read_seed(reference: str, beside: str = "", workload: Workload | None = None) -> tuple[Candidate, Modules]:
    """The first candidate, and the modules that travel with it."""
    file, entry = loading.split(reference)
    if file.endswith((".py", ".cu")):
        path = Path(beside).parent / Path(file).expanduser()
        source = path.read_text("utf-8-sig")
        return Candidate(source, entry, proposer="seed", note="the seed"), neighbours(source, path.parent)
    schedule = loading.load(reference)
    if not isinstance(schedule, Schedule):
        raise ValueError("a seed is a schedule's source or a library name, not an IR file")
    if workload and reference == workload.seed and not _suits(schedule, workload) and (op := loading.op(workload.name)):
        family = op.on(workload.target)
        schedule = next((each for each in map(family.schedule, family.routes) if _suits(each, workload)), schedule)
    source, entry = _library_source(schedule)
    return Candidate(source, entry, proposer="seed", note="the seed"), {}


def _suits(schedule: Schedule, workload: Workload) -> bool:
    shared = [(name, declared) for name, declared in schedule.signature.tensors.items() if name in workload.tensors]
    return workload.target in schedule.targets and all(workload.dtype(name) in each.dtypes for name, each in shared)


def _library_source(schedule: Schedule) -> tuple[str, str]:
    """A file that defines it, and its name there. One that another module makes from a function is only named."""
    home = sys.modules[schedule.function.__module__]
    own = {name: item for name, item in vars(home).items() if isinstance(item, Schedule)}
    same = [
        name for name, item in own.items() if (item.function, item.targets) == (schedule.function, schedule.targets)
    ]
    entry = min(same, key=lambda name: own[name].name != schedule.name, default="")
    source = f"from cake.kernels import catalog\n\nseed = catalog.schedule_named({schedule.name!r})\n"
    original = own[entry] if entry else catalog.schedule_named(schedule.name)
    source, entry = inlined(home, entry) if entry else (source, "seed")
    changed = [f"{key}={value!r}" for key, value in schedule.parameters.items() if value != original.parameters[key]]
    return source + f"\n\n{entry} = {entry}.with_parameters({', '.join(changed)})\n" * bool(changed), entry


def audit(workload: Workload) -> None:
    """Refuse a contract that a kernel which does nothing would meet, or that the oracle itself would fail."""
    from cake.evolve.evaluate.cases import make_case
    from cake.evolve.evaluate.screening import QUICK_ELEMENTS, elements_at

    quick = list(takewhile(lambda shape: elements_at(workload, shape) <= QUICK_ELEMENTS, workload.small_shapes))
    idle_error = None
    for shape in quick:
        for position, distribution in enumerate(workload.inputs):
            case = make_case(workload, distribution, shape, seed=position)
            right = {name: to_host(want).astype(workload.dtype(name).storage) for name, want in case.expected.items()}
            if (error := case.error(right)) > workload.tolerance:
                raise ValueError(
                    f"the reference of `{workload.name}`, rounded to the output's type, is off by {error:.3g} on "
                    f"inputs `{distribution}`, so nothing can meet the tolerance of {workload.tolerance:.3g}"
                )
            idle = {name: case.inputs.get(name, np.zeros_like(array)) for name, array in right.items()}
            # A few results, such as one argmax, may all be zero by chance. Later cases then decide.
            if idle_error is None and not all(np.array_equal(to_host(idle[name]), right[name]) for name in right):
                idle_error = case.error(idle)
        if idle_error is not None:
            break
    if quick and (idle_error or 0) <= workload.tolerance:
        raise ValueError(
            f"a kernel that writes zeros or nothing would meet `{workload.name}`: use a relative error, a tighter "
            "tolerance or larger inputs"
        )
