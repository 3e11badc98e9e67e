"""CAKE: typed GPU schedules that a compiler proves safe, predicts, and evolves with agents.

Names are imported on first use, so that the command line starts at once.
"""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from cake import _released

if TYPE_CHECKING:
    from cake._public import *  # noqa: F403

__version__ = "0.1.0"
_released.install()
_primitives: dict[str, Any] | None = None
"""What a harness adds to the language. Until a command chooses one, the package's own does."""


def __getattr__(name: str) -> Any:
    if name in ("kernels", "debug"):
        return import_module(f"cake.{name}")
    if name == "__all__" or not (name.startswith("_") or find_spec(f"cake.{name}")):
        public = import_module("cake._public")
        globals().update({key: getattr(public, key) for key in public.__all__}, __all__=public.__all__)
        if name in globals():
            return globals()[name]
        if _primitives is None:
            import_module("cake.evolve.learn.harness").shipped().extend_language()
        if _primitives and name in _primitives:
            return _primitives[name]
    raise AttributeError(f"module 'cake' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__getattr__("__all__"), "kernels", "debug"])
