"""The host's written-out code against the interpreter that it stands for."""

import itertools
import random

import numpy as np
import pytest

from cake.ir.dtypes import boolean, f32, i32, i64, u32
from cake.ir.expr import Apply, Cast, Const, Symbol, host_value
from cake.ir.launch import bind
from cake.ir.ops import OPS
from cake.runtime.binding import write_binding
from cake.runtime.host_code import HostCode

EDGES = [0, 1, 2, 7, 31, 2**16, 2**31 - 1]
ARITHMETIC = ["add", "sub", "mul", "floordiv", "mod", "min", "max", "and", "or", "xor", "shl", "shr", "neg", "not"]


def expression(draw, dtype, depth):
    if dtype is boolean:
        compared = draw.choice([i32, i64, f32])
        operands = (expression(draw, compared, depth - 1), expression(draw, compared, depth - 1))
        return Apply(draw.choice(["lt", "ge", "eq", "ne"]), operands, boolean)
    if depth <= 0:
        return draw.choice([Symbol(f"a_{dtype}", dtype), Const(draw.choice(EDGES), dtype)])
    op = draw.choice(["cast", "where", *(ARITHMETIC if dtype.is_integer else ["add", "mul"])])
    if op == "cast":
        return Cast(expression(draw, draw.choice([i32, i64, u32, boolean]), depth - 1), dtype)
    types = [boolean, dtype, dtype] if op == "where" else [dtype] * OPS[op].arity
    return Apply(op, tuple(expression(draw, each, depth - 1) for each in types), dtype)


@np.errstate(divide="ignore")
def test_written_out_expressions_wrap_as_the_gpus_do():
    draw = random.Random(0)
    for _ in range(300):
        expr, code = expression(draw, draw.choice([i32, i64, u32, boolean]), 3), HostCode()
        code.symbols = {f"a_{dtype}": f"symbols['a_{dtype}']" for dtype in (i32, i64, u32, f32)}
        code.lines.append(f"return {code.value(expr)}")
        written = code.define("written(symbols)")
        for number in EDGES:
            symbols = {"a_i32": -number, "a_i64": number << 20, "a_u32": 2 * number, "a_f32": np.float32(number / 3)}
            assert written(symbols) == host_value(expr, symbols), expr


def accepts(function, *arguments):
    try:
        return bool(function(*arguments))
    except ValueError:
        return False


def test_a_written_out_binding_accepts_and_refuses_as_bind_does(toys):
    program, code = toys.copy_rows.trace(), HostCode()
    fits = write_binding(code, program, 132)
    code.lines.append(f"return {fits}")
    shapes, steps = [(8, 64), (1, 64), (9, 64), (8, 32), (2**31, 64)], [(64, 1), (72, 1), (65, 1), (-64, 1), (128, 2)]
    forms, quick = [*itertools.product(shapes, steps), ((64,), (1,))], code.define("quick(geometry)")
    cases = list(itertools.product(forms, repeat=2))
    wanted = [accepts(bind, program, geometry, 132) for geometry in cases]
    assert [accepts(quick, geometry) for geometry in cases] == wanted and 0 < sum(wanted) < len(cases)


def test_a_later_shape_may_be_empty_but_its_output_not_broadcast(fake, torch_on_fake, toys):
    x, out = torch_on_fake.ones(2, 16, 64).bfloat16()
    toys.copy_rows(x, out)
    toys.copy_rows(x.as_strided((0, 64), (3, 5)), out[:0])
    with pytest.raises(ValueError, match="`out` is written to, so it cannot be read-only or broadcast"):
        toys.copy_rows(x, out[:1].expand(16, 64))
    assert len(fake.launches) == 2


def test_a_later_shape_is_checked_as_the_first_was(fake, torch_on_fake, toys):
    ones = torch_on_fake.ones
    for size in (8, 16, 24):
        toys.axpy(ones(size), None, ones(size), 2.0)
    for arguments, problem, message in [
        ((ones(40), None, ones(41), 2.0), ValueError, "must have shape"),
        ((ones(40), None, ones(1).expand(40), 2.0), ValueError, "broadcast"),
        ((ones(80)[::2], None, ones(40), 2.0), ValueError, "must have strides"),
        ((ones(40).requires_grad_(), None, ones(40), 2.0), ValueError, "requires a gradient"),
        ((ones(5, 8), None, ones(40), 2.0), ValueError, "must have shape"),
        ((ones(40).half(), None, ones(40).int(), 2.0), (TypeError, ValueError), "must be"),
        (((both := ones(44))[:40], None, both[4:], 2.0), ValueError, "shares memory"),
    ]:
        with pytest.raises(problem, match=message):
            toys.axpy(*arguments)
    assert len(fake.launches) == 3
