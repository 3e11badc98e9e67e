"""The clocks that the profiler reads."""

from typing import Any

import numpy as np

import cake
from cake import Out, i32, u32, u64
from cake.conformance.example import Expect, example
from cake.instructions.clock import ReadClock
from cake.language import tracer


def _read(dtype: cake.DType) -> Any:
    time = tracer.new_value(dtype)
    tracer.emit(ReadClock, time)
    return cake.Scalar(time)


@cake.schedule(target="sm_90a")
def clocks(moved_on: Out[i32, 2]) -> None:
    cake.grid(1)
    with cake.role("team", 1), cake.leader():
        for at, dtype in enumerate((u32, u64)):
            before = _read(dtype)
            passed = cake.var(0, dtype)
            for _ in cake.repeat_while(lambda: passed < 100):  # noqa: B023
                passed.set(_read(dtype) - before)
            moved_on[at] = ((passed >= 100) & (passed < 100_000_000)).to(i32)


@example(clocks)
def _(rng: np.random.Generator) -> list[Any]:
    return [Expect([1, 1], i32)]
