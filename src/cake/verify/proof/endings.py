"""A state in which no walker can move: a deadlock, or an exit with work left over."""

from __future__ import annotations

import operator

from cake.ir.diagnostics import Location
from cake.verify import codes
from cake.verify.proof.barriers import MBarrier, Meeting
from cake.verify.proof.execution import Execution
from cake.verify.proof.formulas import PC
from cake.verify.proof.order import State, Violation, Walker
from cake.verify.proof.script import Step


def check_ending(execution: Execution, state: State) -> None:
    stuck = {
        walker: step
        for walker, registers in zip(execution.walkers, state.registers, strict=True)
        if (step := walker.script.steps[registers[PC]]).kind != "exit"
    }
    if stuck:
        raise _deadlock(execution, state, stuck)
    check_exit(execution, state)


def check_exit(execution: Execution, state: State) -> None:
    # A block's shared memory lasts until its last thread ends, so it is enough that one thread has seen an event.
    unseen = [-1] * execution.kernel.cluster
    for walker in execution.walkers:
        unseen[walker.rank] &= walker.parties[walker.everyone].release(state.rows)
    for site in execution.memory.sites.values() if any(map(operator.and_, unseen, execution.memory.touching)) else ():
        walker, where = site.walker, site.access.source.where
        if site.events & unseen[site.area[0]] and site.area[0] == walker.rank:
            fix = (
                f"wait on {site.until.name} before the end"
                if site.until
                else "commit it, and wait for it, before the role ends"
            )
            raise walker.fault(
                codes.PENDING_AT_EXIT,
                f"the block can exit while this {site.effect.mode} of {site.name} is unfinished",
                where,
                fix=fix,
                **site.details,
            )
        if site.events & unseen[site.area[0]]:
            raise walker.fault(
                codes.PEER_EXITED,
                f"block {site.area[0]} can exit before this {site.effect.mode} of {site.name}",
                where,
                **site.details,
            )
    for rank, visits in enumerate(execution.barriers.visits):
        for events, (walker, step) in visits.items():
            if events & unseen[rank]:
                barrier = step.subject.barrier.barrier
                raise walker.fault(
                    codes.PEER_EXITED,
                    f"block {rank} can exit before {walker.name} signals its barrier `{barrier}`",
                    step.source.where,
                    resource=barrier.name,
                )


def _awaited(execution: Execution, state: State, walker: Walker, step: Step) -> MBarrier | Meeting:
    if step.kind == "rejoin":
        index = next(index for index, (_, waiting) in state.meetings.items() if walker.index in waiting)
        return list(execution.barriers.meetings.values())[index]
    waits = execution.planned(execution.signals, state, walker, state.registers[walker.index], step)
    return next(barrier for barrier, party, parity in waits if (state.barriers[barrier.index] or (-1,))[0] == parity)


def _can_signal(state: State, walker: Walker, stuck_at: Step, waiting_at: Step) -> bool:
    """Whether a stuck walker has a step ahead that arrives where another waits."""
    pc = state.registers[walker.index][PC]
    steps = walker.script.steps
    first = min([pc, *(step.subject.first for step in steps[pc:] if step.kind == "next")])
    if waiting_at.kind == "rejoin":
        return stuck_at.subject != waiting_at.subject and any(
            step.kind == "meet" and step.subject.scope == waiting_at.subject.scope for step in steps[first:]
        )
    return any(
        step.kind in ("arrive", "deliver", "signal")
        and step.subject.barrier.barrier == waiting_at.subject.barrier.barrier
        for step in steps[first:]
    )


def _deadlock(execution: Execution, state: State, stuck: dict[Walker, Step]) -> Violation:
    awaited = {walker: _awaited(execution, state, walker, step) for walker, step in stuck.items()}
    helpers = {
        walker: [other for other in stuck if _can_signal(state, other, stuck[other], step)]
        for walker, step in stuck.items()
    }
    on_barriers = [
        (walker, barrier, state.barriers[barrier.index] or (0, 0, 0))
        for walker, barrier in awaited.items()
        if isinstance(barrier, MBarrier)
    ]
    for walker, barrier, (_, arrived, expected) in on_barriers:
        if arrived == barrier.declared.count and (
            execution.kernel.cluster == 1
            or not any(
                other.rank != walker.rank and stuck[other] is not stuck[walker] and awaited[other].name != barrier.name
                for other in helpers[walker]
            )
        ):
            return execution.barriers.miscounted(barrier, walker, expected)
    for walker, barrier, (parity, arrived, _) in on_barriers:
        if not arrived and walker.parties[walker.everyone].release(state.rows) & barrier.done[1 - parity]:
            return barrier.fault(
                walker,
                codes.PHASE,
                f"{walker.name} waits on {barrier.name} with parity {parity}, but the phase that has just "
                f"completed has parity {1 - parity}: the wait returns too early, or never",
                stuck[walker].source.where,
                *barrier.mention("arrive", "that phase is completed from here"),
            )
    for walker, barrier, (_, arrived, expected) in on_barriers:
        expects, signalled = barrier.latest.get((None, "expect")), (None, "arrive") in barrier.latest
        everyone_came = not barrier.phases and all((other, "arrive") in barrier.latest for other in helpers[walker])
        if (arrived and (everyone_came or not helpers[walker])) or (
            not signalled and ((expects and not expected) or not helpers[walker])
        ):
            at = barrier.latest.get((None, "arrive")) or expects or stuck[walker]
            return barrier.fault(
                walker,
                codes.ARRIVAL_COUNT,
                f"{barrier.name} needs {barrier.declared.count} arrivals and gets {arrived}, so "
                f"{walker.name} waits for ever",
                at.source.where,
                *[("it waits here", stuck[walker].source.where)] * (at is not stuck[walker]),
                ("the count is set here", barrier.declared.where),
                fix="expecting bytes is not an arrival: use `arrive(bytes=...)`" * (at is expects),
            )
    chain = [next(iter(awaited)) if not on_barriers else on_barriers[0][0]]
    while (following := sorted(helpers[chain[-1]], key=lambda other: other is chain[-1])) and following[0] not in chain:
        chain.append(following[0])
    chain = chain[chain.index(following[0]) :] if following else chain[-1:]
    first, target = chain[0], awaited[chain[0]]

    def progress(walker: Walker) -> str:
        place = awaited[walker]
        arrived, count = (
            ((state.barriers[place.index] or (0, 0))[1], place.declared.count)
            if isinstance(place, MBarrier)
            else (state.meetings[place.index][0], place.threads)
        )
        return f"{walker.name} waits on {place.name} ({arrived} of {count} arrived)"

    related: list[tuple[str, Location]] = [(progress(walker), stuck[walker].source.where) for walker in chain[1:]]
    ending = (
        ", and ".join(["", *map(progress, chain[1:])]) + ": each would only arrive afterwards"
        if following
        else ", and nothing is left to arrive"
    )
    details = (
        {"resource": target.declared.name, "stage": target.stage}
        if isinstance(target, MBarrier)
        else {"resource": target.name.strip("`")}
    )
    return first.fault(codes.DEADLOCK, progress(first) + ending, stuck[first].source.where, *related, **details)
