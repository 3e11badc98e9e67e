"""Clusters that only place their blocks side by side. One block of them is proved, since none can affect another."""

from __future__ import annotations

from dataclasses import replace

from cake.instructions.sync import Sync
from cake.ir.expr import Special
from cake.ir.node import find
from cake.ir.program import Instruction
from cake.ir.resources import BarrierRef, TensorMemory, View
from cake.verify.rules import Subject


def alone_if_strangers(subject: Subject) -> Subject:
    """The kernel without its cluster, if all that the blocks share is syncs that every thread reaches."""
    kernel = subject.kernel
    rest = tuple(each for each in kernel.body if not isinstance(each, Sync))
    if (
        kernel.cluster == 1
        or any({"cluster", "multicast"}.intersection(each.features) for each in find(rest, Instruction))
        or any(each.peer is not None for each in find(rest, View))
        or any(each.peer is not None for each in find(rest, BarrierRef))
        or any(each.name == "rank" for each in find(rest, Special))
        or any(isinstance(each, TensorMemory) for each in kernel.buffers)
    ):
        return subject
    alone = replace(kernel, cluster=1)
    kernels = tuple(alone if each is kernel else each for each in subject.program.kernels)
    return Subject(replace(subject.program, kernels=kernels), alone, subject.target)
