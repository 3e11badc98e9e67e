"""From a step's counts to cycles."""

from __future__ import annotations

from typing import NamedTuple

from cake.cost.calibration import Rates
from cake.cost.steps import Counts, Product, Step

PIPES = ("issue", "alu", "fma", "special", "shared memory", "tensor")
ISSUE, ALU, FMA, SPECIAL, SHARED, TENSOR = range(len(PIPES))
PORT, L2, DRAM = range(len(PIPES), len(PIPES) + 3)
RESOURCES = (*PIPES, "L2 port", "L2", "DRAM")
SCHEDULERS = 4
_INSTRUCTIONS = ("alu", "fma", "special", "shuffle", "memory", "branch", "fixed")


class Price(NamedTuple):
    alone: float
    """How long the arithmetic takes one warp that has the multiprocessor to itself."""
    demands: tuple[tuple[int, float], ...]
    """For each pipe, how long one warp keeps it busy. Each scheduler has its own pipes, but for shared memory."""


def instruction_count(counts: Counts) -> float:
    return sum(counts[name] for name in _INSTRUCTIONS)


def pipe_cycles(counts: Counts, rates: Rates, conflicts: bool = True) -> list[float]:
    """One warp's cycles in each of `PIPES`."""
    return [
        rates.issue * instruction_count(counts),
        rates.alu * counts["alu"],
        rates.fma * counts["fma"],
        rates.special * counts["special"],
        rates.shared * (counts["passes"] + counts["shuffle"] + conflicts * counts["conflicts"]),
        rates.warp_product * counts["warp_product"] / 1024,
    ]


def delays(counts: Counts, rates: Rates) -> float:
    """Cycles in which the warp can issue nothing else."""
    return (
        rates.fence_latency * counts["fence"]
        + 2 * rates.l2_latency * counts["device_fence"]
        + rates.copy_issue * counts["copies"]
        + 2 * rates.alu_latency * counts["branch"]
    )


def price(step: Step, rates: Rates, conflicts: bool = True, beside_tensor: bool = False) -> Price:
    cycles = pipe_cycles(step.counts, rates, conflicts)
    cycles[ISSUE] *= rates.beside_tensor if beside_tensor else 1.0
    # The slow pipes report through a few counters, so a warp mostly waits for a whole batch of their results.
    quick, slow = max(cycles[:SPECIAL]), sum(cycles[SPECIAL:])
    quick_share = (step.counts["alu"] + step.counts["fma"]) / max(1.0, instruction_count(step.counts))
    busy = rates.lone_warp * (max(quick, slow) + rates.in_turn * min(quick, slow) * quick_share)
    chain = sum(getattr(rates, latency) * hops for latency, hops in step.path[1])
    # A warp issues in order, so the compiler hides only a part of the shorter under the longer.
    alone = (busy**2 + chain**2) ** 0.5 + delays(step.counts, rates)
    return Price(alone, tuple((pipe, need) for pipe, need in enumerate(cycles) if need))


def product_cycles(product: Product, rates: Rates) -> float:
    return max(rates.product * product.operations / 1024, rates.operand * product.operand_bytes / 128)
