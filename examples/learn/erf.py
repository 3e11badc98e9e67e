"""The error function, which the exact GELU needs, as a primitive for `cake learn --add`."""

import math
from dataclasses import dataclass

import numpy as np

from cake.ir.diagnostics import TYPE, require
from cake.ir.dtypes import f32
from cake.ir.expr import Value
from cake.ir.program import Instruction
from cake.language import tracer
from cake.language.values import as_value, handle


@dataclass(frozen=True)
class Erf(Instruction):
    """The error function of each float32 element, within 2 ulp. It touches no memory, so it has no effects."""

    result: Value
    source: Value

    def check(self):
        same = (self.result.dtype, self.result.layout) == (self.source.dtype, self.source.layout)
        require(self.source.dtype is f32 and same, TYPE, f"erf takes f32, not {self.source.dtype}")

    def simulate(self, threads):
        threads.define(self.result, np.vectorize(math.erf, [np.float32])(threads.registers[self.source.name]))

    def emit(self, out):
        out.declare(self.result)
        out.each(out.words(self.result), lambda i: f"{out.word(self.result, i)} = erff({out.word(self.source, i)});")

    def cost(self):
        slots = self.source.slots
        return {"fma": 10 * slots, "alu": 10 * slots, "special": slots}


def erf(value):
    """The error function of an f32 scalar or tile."""
    source = as_value(value)
    result = tracer.new_value(source.dtype, source.layout)
    tracer.emit(Erf, result, source)
    return handle(result)
