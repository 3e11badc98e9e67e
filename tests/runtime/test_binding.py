"""The host's written-out code against the interpreter that it stands for."""

import itertools
import random

import numpy as np
import pytest

from cake.ir.dtypes import boolean, f32, i32, i64, u32
from cake.ir.expr import Apply, Cast, Const, Symbol, host_value
from cake.ir.launch import bind
from cake.ir.ops import OPS
from cake.runtime import binding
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
        code.lines.append(f"return {code.value(expr)}")
        written = code.define("written(symbols)")
        for number in EDGES:
            symbols = {"a_i32": -number, "a_i64": number << 20, "a_u32": 2 * number, "a_f32": np.float32(number / 3)}
            assert written(symbols) == host_value(expr, symbols), expr


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except ValueError as problem:
        return str(problem)


def test_a_binder_accepts_and_refuses_as_bind_does(toys, monkeypatch):
    program, slow = toys.copy_rows.trace(), []
    monkeypatch.setattr(binding, "bind", lambda *given: slow.append(given) or bind(*given))
    shapes, steps = [(8, 64), (1, 64), (9, 64), (8, 32), (2**31, 64)], [(64, 1), (72, 1), (65, 1), (-64, 1), (128, 2)]
    forms, quick = [*itertools.product(shapes, steps), ((64,), (1,))], binding.binder(program)
    cases = list(itertools.product(forms, repeat=2))
    wanted = [outcome(bind, program, geometry, 132) for geometry in cases]
    assert [outcome(quick, geometry, 132) for geometry in cases] == wanted
    assert 0 < len(slow) == sum(isinstance(each, str) for each in wanted) < len(cases)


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
