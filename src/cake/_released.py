"""The modules and names of release 31e5def that have since moved. Stored schedules, contracts and rules import them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def _moved(old: str, new: str, modules: str) -> dict[str, str]:
    return {f"{old}.{name}".lstrip("."): f"{new}.{name}" for name in modules.split()}


_FAMILIES = {"clustering": "kmeans", "neighbors": "knn", "small_batch": "linear", "softmax_attention": "attention"}
_IN_FAMILIES = {"workload": "contract", "warp_mma": "mma", "family": "op", "schedules": "op", "torch_op": "api"}
MODULES = {
    **_moved("", "dispatch", "workload loading"),
    **_moved("", "measure", "shapes sweep microbenchmarks"),
    **_moved("runtime", "measure", "timing samples tuning"),
    **_moved("language", "helpers", "argmax softmax"),
    **_moved("kernels", "helpers", "portable blackwell"),
    **_moved("evolve", "evolve.agents", "briefing model server study workspace"),
    **_moved("evolve", "evolve.evaluate", "cases direct_cuda evaluator measuring sandbox screening similarity workers"),
    **_moved("evolve", "evolve.learn", "deriving evidence gate harness learning tactics"),
    **{f"evolve.generalize_{name}": f"evolve.generalize.{name}" for name in ("fit", "shapes", "trials")},
    **{f"kernels.{old}": f"kernels.{new}" for old, new in _FAMILIES.items()},
    **_moved("codegen", "ctext", "writer expressions"),
    "instructions.ctext": "ctext.pieces",
    "evolve.features": "verify.features",
    "evolve.desk": "evolve.agents.tools",
    "kernels.catalog": "dispatch.catalog",
    "kernels.clustering.estimator": "integrations.sklearn_kmeans",
    "kernels.dispatch": "dispatch.table",
    "kernels.kda.kimi": "integrations.kimi",
    "kernels.neighbors.estimator": "integrations.sklearn_neighbors",
    "kernels.turns": "helpers.ping_pong",
    "schedules": "runtime.schedule",
}
NAMES = {
    "evolve.features:measure": "verify.features:quantities",
    **{
        f"kernels.clustering.doubts:{name}": f"kernels.kmeans.released:{name}"
        for name in ("Contest", "joined", "settle")
    },
    **{f"kernels.kda.chunks:{name}": f"kernels.kda.released:{name}" for name in ("Gates", "Preparer")},
    "kernels.neighbors.rerank:rerank": "kernels.knn.released:rerank",
    "kernels.neighbors.shortlist:sample_centre": "kernels.knn.released:sample_centre",
    "kernels.neighbors.shortlist:shortlist": "kernels.knn.released:shortlist",
    "kernels.gemm.hopper:DEPTH": "helpers.wgmma_loop:DEPTH",
    "kernels.gemm.hopper:banded": "helpers.tile_order:rasterize",
    "kernels.turns:Turns": "helpers.ping_pong:PingPong",
}
"""Each is `module:name`. A module that still exists serves its own with `__getattr__ = former_names(__name__)`."""


def former_names(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, for the names that it has lost."""

    def find(name: str) -> Any:
        former = module.removeprefix("cake.")
        if renamed := NAMES.get(f"{former}:{name}"):
            home, _, attribute = renamed.partition(":")
            return getattr(import_module(f"cake.{home}"), attribute)
        is_alias = isinstance(sys.modules[module].__loader__, _Aliases)
        if is_alias and not name.startswith("__") and not _home(f"{former}.{name}"):
            return getattr(import_module(f"cake.{_home(former)}"), name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def _home(former: str) -> str | None:
    if former in MODULES:
        return MODULES[former]
    package, _, name = former.rpartition(".")
    family = package.removeprefix("kernels.")
    if family in _FAMILIES or (family in ("gemm", "kda", "moe") and name in _IN_FAMILIES):
        home = f"kernels.{_FAMILIES.get(family, family)}.{_IN_FAMILIES.get(name, name)}"
        return home if find_spec(f"cake.{home}") else None
    return None


class _Aliases:
    """The last finder that Python asks, so it never hides a module that exists."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        former = name.removeprefix("cake.")
        if former == name or not _home(former):
            return None
        return ModuleSpec(name, self, is_package=former.removeprefix("kernels.") in _FAMILIES)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = former_names(module.__name__)


def install() -> None:
    sys.meta_path.append(_Aliases())
