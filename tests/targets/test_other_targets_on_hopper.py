"""Every op's routes for other cards, run on a Hopper card: their CUDA is compiled for it, unchanged."""

import os
import subprocess
import sys

import pytest

from cake.conformance.functions import check_op
from cake.dispatch import catalog
from cake.runtime import compiler
from cake.runtime.device import current_device
from cake.targets import target_named


def check_ops_as(name):
    """In a process of its own, since launches that were planned for this card would be replayed."""
    target, compile_source, compiled = target_named(name), compiler.compile_source, set()

    def for_hopper(source, asked, **named):
        compiled.add(asked)
        return compile_source(source, "sm_90a", **named)

    current_device().capability, compiler.compile_source = target.capability, for_hopper
    for op in catalog.ops().values():
        if op.routes == [] or op.routes_on(target):
            for distribution in op.contract.inputs:
                check_op(op, distribution)
            print(op.name, flush=True)
    assert name in compiled and "sm_90a" not in compiled


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sm_86", "sm_89", "sm_120a"])
def test_every_op_is_right(name):
    if current_device().capability != (9, 0):
        pytest.skip("needs a Hopper card")
    subprocess.run([sys.executable, __file__, name], env={**os.environ, "CAKE_DEVICE": "cuda"}, check=True)


if __name__ == "__main__":
    check_ops_as(sys.argv[1])
