"""Run-time control flow, roles, and the grid."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from cake.instructions.scalar import Assume, AssumeDistinct
from cake.instructions.sync import Sync
from cake.ir import resources
from cake.ir.diagnostics import DECLARATION, LOOP_CARRIED, SCOPE, TRACED_BOOL, error
from cake.ir.diagnostics import require as check
from cake.ir.dtypes import boolean, i32
from cake.ir.expr import ONE, SMS, ZERO, Const, Expr, Special, Value, apply
from cake.ir.program import Body, For, If, RoleRegion, While, check_condition, statements
from cake.language import python_state, tracer
from cake.language.values import Condition, Index, Scalar, Variable, as_expr, let
from cake.targets import Target


def _trace_loop(
    index: Value | None, at_end: Callable[[], None], build: Callable[[Body, Any], For | While]
) -> Iterator[Any]:
    """Record a loop's body, then run it once more: any difference is state that Python carries between trips."""
    trace, frames, where = tracer.kernel(), list(tracer.user_frames()), tracer.here()
    first_name, outer_retracing = trace.count, trace.retracing
    bodies, states = [], []
    for second in (False,) if outer_retracing else (False, True):
        trace.count, trace.retracing = first_name, outer_retracing or second
        region = tracer.open_region(is_loop=True)
        region.values.update(filter(None, [index]))
        yield index and Scalar(index)
        at_end()
        bodies.append(tracer.close_region(region))
        states.append({} if outer_retracing else python_state.snapshot(frames))
    trace.retracing = outer_retracing
    python_state.refuse_carried(frames, states[0], states[-1])
    if bodies[0] != bodies[-1]:
        differing = [
            one or other
            for one, other in zip_longest(statements(bodies[0]), statements(bodies[-1]))
            if one != other and not (one or other).bodies
        ]
        raise error(
            LOOP_CARRIED,
            "this line would do something else on the loop's second trip",
            where=differing[0].where if differing else where,
        )
    tracer.append(build(bodies[0], where))


class Range:
    """A run-time loop. One object may be iterated in several roles, which then share its bounds."""

    def __init__(self, start: Expr, stop: Expr, step: Expr, unroll: int = 1) -> None:
        self._bounds, self._unroll = (start, stop, step), unroll

    def __len__(self) -> int:
        raise error(TRACED_BOOL, "a run-time loop has no length while tracing", "iterate over it with `for`")

    def __bool__(self) -> bool:
        return True

    def before(self, stop: Index) -> Range:
        """The same loop, which also ends at `stop`. A persistent one may thus end where its data does."""
        start, own_stop, step = self._bounds
        return Range(start, apply("min", own_stop, as_expr(stop)), step, self._unroll)

    def __iter__(self) -> Iterator[Any]:
        tracer.check_in_scope(self._bounds)
        index = tracer.new_value(i32, hint=tracer.name_hint("index"))
        tracer.kernel().origins[index.name] = tracer.here()
        For(index, *self._bounds, ())
        return _trace_loop(
            index, lambda: None, lambda body, where: For(index, *self._bounds, body, self._unroll, where=where)
        )


def range(start: Index, stop: Index | None = None, step: Index = 1, *, unroll: int = 1) -> Range:
    """A loop that runs on the GPU, with a positive step. Python's own `range` unrolls while tracing."""
    start, stop = (0, start) if stop is None else (start, stop)
    return Range(as_expr(start), as_expr(stop), as_expr(step), unroll)


def repeat_while(condition: Callable[[], Condition]) -> Iterator[None]:
    """`for _ in cake.repeat_while(lambda: x > 0):` loops while the condition, computed again after each trip, holds."""
    going = Variable(let(as_expr(condition(), boolean), hint="going"))
    return _trace_loop(None, lambda: going.set(condition()), lambda body, where: While(going.expr, body, where=where))


@contextmanager
def _branch(condition: Expr, rare: bool = False, **changes: Any) -> Iterator[None]:
    check_condition(condition)
    tracer.check_in_scope(condition)
    region, python = tracer.open_region(**changes), None if changes else python_state.Branch()
    yield
    tracer.append(If(condition, tracer.close_region(region), rare=rare, where=region.where))
    if python:
        python.close()


def when(condition: Condition, *, rare: bool = False) -> AbstractContextManager[None]:
    """`with cake.when(x > 0):` runs its body in the threads where the condition holds.

    ptxas predicates a body of a few instructions and branches around a longer one. A `rare` body is compiled out of
    the way, and left out of estimates if the condition depends on data.
    """
    return _branch(as_expr(condition), rare)


@contextmanager
def otherwise() -> Iterator[None]:
    """The other branch of the `cake.when` just before."""
    before = tracer.kernel().regions[-1].statements
    branch = before[-1] if before else None
    if not isinstance(branch, If) or branch.otherwise:
        raise error(DECLARATION, "`cake.otherwise()` must directly follow a `cake.when` block", "move it there")
    region, python = tracer.open_region(), python_state.Branch()
    yield
    before[-1] = replace(branch, otherwise=tracer.close_region(region))
    python.close()


def leader(of: str = "role") -> AbstractContextManager[None]:
    """`with cake.leader():` runs its body in the first thread of each copy of the role, or with `"warp"` of each
    warp."""
    check(of in ("role", "warp"), DECLARATION, f"there is no leader of {of!r}", 'use "role" or "warp"')
    tracer.current_role("a leader")
    narrowest = "role" if tracer.kernel().regions[-1].leader == "role" else of
    return _branch(apply("eq", Special("thread" if of == "role" else "lane"), ZERO), leader=narrowest)


class Role:
    """`with role as me:` holds the code of its warps; `me` is the number of the copy."""

    def __init__(self, declared: resources.Role) -> None:
        self.ir, self.warps, self.copies, self.threads = declared, declared.warps, declared.copies, 32 * declared.warps
        self._regions: list[tracer.Region] = []

    def __enter__(self) -> Any:
        check(
            len(tracer.kernel().regions) == 1,
            SCOPE,
            f"`with {self.ir}:` is inside another role, loop or branch",
            "enter roles at the top level of the schedule, and put loops inside them",
        )
        self._regions.append(tracer.open_region(role=self.ir))
        return Scalar(let(Special("copy"))) if self.copies > 1 else 0

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        region = self._regions.pop()
        if kind is None:
            tracer.append(RoleRegion(self.ir, tracer.close_region(region), where=region.where))

    def sync(self, *, all_copies: bool = False) -> None:
        """Meet the other warps of this copy of the role, or of all its copies, and order memory with them."""
        check(
            tracer.current_role("`role.sync()`") == self.ir,
            SCOPE,
            f"only the warps of `{self.ir}` can take part in its sync",
        )
        each = self.copies > 1 and not all_copies
        threads = self.threads * (1 if each else self.copies)
        if threads == 32:
            tracer.emit(Sync, "warp")
            return
        name, declared = f"{self.ir}_{'sync' if each else 'sync_all'}", tracer.kernel().named_barriers
        if name not in declared:
            declared[name] = resources.NamedBarrier(
                name, next_barrier_id(), self.copies if each else 1, threads, where=tracer.here()
            )
        tracer.emit(Sync, declared[name], Special("copy") if each else ZERO)


def next_barrier_id() -> int:
    """Barrier 0 is the block's own."""
    return max((named.first + named.stages for named in tracer.kernel().named_barriers.values()), default=1)


def role(name: str, warps: int = 4, *, copies: int = 1, registers: int | None = None) -> Role:
    """Declare `copies` teams of `warps` warps, after those of earlier roles. `registers` is each thread's budget."""
    trace = tracer.kernel()
    trace.check_declaration("a role")
    first = trace.roles[-1].all_warps.stop if trace.roles else 0
    trace.roles.append(resources.Role(trace.unique(name), first, warps, copies, registers, where=tracer.here()))
    return Role(trace.roles[-1])


def lane() -> Scalar:
    """This thread's number in its warp."""
    return Scalar(Special("lane"))


def thread() -> Scalar:
    """This thread's number in its copy of the role."""
    tracer.current_role("`cake.thread()`")
    return Scalar(let(Special("thread"), hint="thread"))


def warp() -> Scalar:
    """This warp's number in its copy of the role."""
    tracer.current_role("`cake.warp()`")
    return Scalar(let(Special("warp"), hint="warp"))


def sm_count() -> Scalar:
    """The device's number of multiprocessors, known at launch."""
    return Scalar(SMS)


def target() -> Target:
    """The chip that is being traced for: its `name`, `shared_bytes` and `features`."""
    return tracer.program().target


def cluster(size: int) -> Any:
    """Group `size` consecutive blocks along x into a cluster, and give this block's rank in it.

    Call it before the grid.
    """
    trace = tracer.kernel()
    check(
        trace.grid is None and not trace.barriers,
        DECLARATION,
        "the cluster must be declared before the grid and the barriers",
    )
    trace.cluster = size
    return Scalar(Special("rank")) if size > 1 else 0


def grid(*sizes: Index) -> Any:
    """Declare one to three extents of the grid, in blocks, and give this block's index along each."""
    trace = tracer.kernel()
    check(
        trace.grid is None and 1 <= len(sizes) <= 3,
        DECLARATION,
        "a schedule declares one grid, of one to three extents",
    )
    x, y, z = (*map(as_expr, sizes), ONE, ONE)[:3]
    trace.grid, trace.grid_where = (x, y, z), tracer.here()
    indices = tuple(map(Scalar, (Special("block_x"), Special("block_y"), Special("block_z"))))[: len(sizes)]
    return indices[0] if len(sizes) == 1 else indices


def persistent(count: Index) -> Range:
    """In place of `cake.grid`: declare `blocks_per_sm` blocks for each multiprocessor, and share out `count` items.

    Cluster c of n loops over items c, c + n, and so on. Several roles may each loop over the one result.
    """
    trace = tracer.kernel()
    size = Const(trace.cluster)
    resident = apply("max", apply("floordiv", apply("mul", SMS, Const(trace.blocks_per_sm)), size), ONE)
    clusters = apply("min", as_expr(count), resident)
    grid(Scalar(apply("mul", clusters, size)))
    return Range(apply("floordiv", Special("block_x"), size), as_expr(count), clusters)


def require(condition: Condition, text: str) -> None:
    """A condition on parameters, shapes and scalar arguments: checked now if it can be, else before each launch.

    `n % 8 == 0` also tells the compiler that it may use wide accesses.
    """
    tracer.add_requirement(as_expr(condition if isinstance(condition, Scalar) else builtins.bool(condition)), text)


def assume(condition: Condition, text: str) -> None:
    """A precondition on data. The verdict rests on it and lists it; the simulator checks it."""
    tracer.emit(Assume, as_expr(condition), text)


def assume_distinct(index: Any, text: str) -> Any:
    """The index, with the precondition that no other thread has the same one here before the next synchronization."""
    result = tracer.new_value(i32, hint="distinct")
    tracer.emit(AssumeDistinct, result, as_expr(index), text)
    return Scalar(result)
