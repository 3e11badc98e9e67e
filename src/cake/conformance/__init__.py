"""Examples of every instruction with independent NumPy references.

The simulator and the emitter share tables, so a wrong table would hide in both. These run in each, against a third.
"""

import pkgutil
from importlib import import_module

from cake.conformance.example import EXAMPLES, Example


def all_examples() -> list[Example]:
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return list(EXAMPLES.values())
