"""How the threads of a memory-bound kernel share out the rows or the columns of a matrix, and reduce along them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from cake.helpers.accumulators import Accumulator
from cake.helpers.spans import Int, Mask, Run, Span, UnalignedSpan, both, leftovers
from cake.ir.dtypes import f32
from cake.language import control
from cake.language.barriers import sync_cluster
from cake.language.functions import cdiv, minimum, where
from cake.language.shared import View, copy_commit, copy_wait, shared
from cake.language.tensors import Tensor
from cake.language.tiles import private
from cake.language.values import Scalar, Tile, Traced

LOOP_FIELDS = 8
"""The most values that one trip of `Rows.each` can combine."""


class Rows:
    """Declares the grid, in which `lanes` threads of each of `parts` blocks share a row. `with rows as row:` enters it.

    `lanes` is a power of two or a multiple of 32. The parts are a cluster if `clustered`, and otherwise reduce on their
    own. With `blocks`, that many blocks loop over the rows, with `for row in rows.each()`. Rows of a warp or less share
    a block of `threads`.
    """

    def __init__(
        self,
        count: Int,
        *,
        lanes: int,
        parts: Int = 1,
        clustered: bool = False,
        blocks: int | None = None,
        threads: int = 128,
    ) -> None:
        control.require(lanes % 32 == 0 or (32 % lanes == 0 and not blocks), f"{lanes} lanes do not fit warps")
        self.count, self.lanes, self.parts, self.blocks = count, lanes, parts, blocks
        self.cluster = int(parts) if clustered else 1
        self.per_block = 1 if lanes > 32 or blocks or self.cluster > 1 else threads // lanes
        rank = control.cluster(self.cluster)
        self.role = control.role("rows", warps=self.per_block * lanes // 32)
        self.block = control.grid(blocks or cdiv(count, self.per_block) * parts)
        self.part: Int = rank if clustered else self.block % parts
        self._mailboxes = [shared(f32, (1, lanes // 32), name="partial") for _ in range(LOOP_FIELDS * bool(blocks))]
        self._cluster_started = False

    def __enter__(self) -> Any:
        self.role.__enter__()
        thread = control.thread()
        self.lane = thread % self.lanes if self.per_block > 1 else thread
        self.row: Any = self.block // self.parts
        self.inside: Mask = True
        if self.per_block > 1:
            self.row = self.row * self.per_block + thread // self.lanes
            self.inside = self.row < self.count
        return self.row

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.role.__exit__(kind)

    @property
    def leads_part(self) -> Mask:
        """True in one thread of each part of a row."""
        return both(self.inside, self.lane == 0)

    @property
    def leads(self) -> Mask:
        """True in one thread of each row."""
        return both(self.leads_part, self.part == 0)

    def each(self) -> Iterator[Scalar]:
        """A run-time loop over this block's rows."""
        assert self.blocks
        for row in control.range(self.block, self.count, self.blocks):
            self._unused, self._exchanges = list(self._mailboxes), 0
            yield row
            if self._exchanges == 1:
                self.role.sync()  # With two exchanges, the sync of each keeps the other's readers and writers apart.

    def prefetch(self, matrix: Tensor, row: Int) -> None:
        """Start bringing a row into L2, so that memory stays busy while this block reduces and stores."""
        line = 128 // matrix.dtype.size
        each = cdiv(cdiv(int(matrix.shape[1]), line), self.lanes * int(self.parts))
        for at in range(each):
            matrix.prefetch((row, ((self.part * each + at) * self.lanes + self.lane) * line))

    def span(self, length: Int, *, run: int, runs: int | None = None, aligned: bool = True) -> Span:
        """This thread's share of a row: `runs` runs, or as few as cover it. If `aligned`, `run` divides `length`."""
        runs = runs or max(1, cdiv(int(length) // run, self.lanes * int(self.parts)))
        covered = self.parts * runs * self.lanes * run
        exact = isinstance(covered, int) and isinstance(length, int) and covered == length
        edges = [] if aligned else self._leftovers(length, run)
        return self._span(length, run, runs, self.part * (runs * self.lanes), aligned, exact, edges)

    def sweep(self, length: Int, *, run: int, runs: int, aligned: bool = True) -> Iterator[Span]:
        """A run-time loop over a row, in which this thread holds `runs` runs at a time. Unless the row is `aligned`,
        the body is traced once more, for the few columns that are left over."""
        step = runs * self.lanes
        exact = isinstance(length, int) and length % (step * run * int(self.parts)) == 0
        for trip in control.range(cdiv(cdiv(length, run), step * int(self.parts))):
            span = self._span(length, run, runs, (trip * self.parts + self.part) * step, aligned, exact)
            span.trip = trip
            yield span
        if not aligned:
            yield Span(self._leftovers(length, run), 1, self.inside)

    def stretch(self, length: int, share: int, *, run: int, runs: int) -> Iterator[Span]:
        """Like `sweep`, where each part takes `share` consecutive columns."""
        step = runs * self.lanes
        control.require(share % (step * run) == 0, f"a part's share must be a multiple of {step * run} columns")
        for trip in control.range(share // (step * run)):
            yield self._span(length, run, runs, self.part * (share // run) + trip * step, True, length % share == 0)

    def wait_for_staged(self) -> None:
        """Wait until this thread's part of every `Staged` row has arrived."""
        copy_commit()
        self._start_cluster()
        copy_wait(0)

    def _span(
        self, length: Int, run: int, runs: int, first: Int, aligned: bool, exact: bool, edges: Sequence[Run] = ()
    ) -> Span:
        numbers = [first + self.lane + at * self.lanes for at in range(runs)]
        if aligned:
            control.require(length % run == 0, f"runs of {run} must divide the row")
            return Span([Run(n * run, exact or n * run < length, run) for n in numbers], run, self.inside)
        return UnalignedSpan(self._row_in_memory, length, run, numbers, edges, self.inside)

    def _leftovers(self, length: Int, run: int) -> list[Run]:
        control.require(self.lanes >= run - 1, "an unaligned row needs a lane for each leftover column")
        return leftovers(self._row_in_memory, length, run, self.lane, self.part == 0)

    @property
    def _row_in_memory(self) -> Int:
        return 0 if isinstance(self.count, int) and self.count == 1 else self.row

    def combine(self, *accumulators: Accumulator) -> None:
        """Finish reductions, so that every thread of the row has their results."""
        for accumulator in accumulators:
            accumulator.merge_lanes(1, min(self.lanes, 32))
        warps = cdiv(self.lanes, 32)
        count = warps * self.cluster
        if count == 1:
            return
        fields = [field for accumulator in accumulators for field in accumulator.fields]
        mailboxes = self._open_mailboxes(fields, count)
        place = control.warp() + (self.part * warps if self.cluster > 1 else 0)
        with control.when(control.lane() < self.cluster):
            for mailbox, field in zip(mailboxes, fields, strict=True):
                (mailbox.on(control.lane()) if self.cluster > 1 else mailbox)[0, place] = field
        sync_cluster() if self.cluster > 1 else self.role.sync()
        width = min(32, 1 << (count - 1).bit_length())
        unread = iter(mailboxes)
        for accumulator in accumulators:
            own = [(next(unread), identity) for identity in accumulator.identity]
            for start in range(0, count, width):
                at = start + control.lane() % width
                if start + width <= count:
                    partial = [mailbox[0, at] for mailbox, _ in own]
                else:
                    partial = [where(at < count, mailbox[0, at % count], identity) for mailbox, identity in own]
                accumulator.merge(partial) if start else accumulator.set(partial)
            accumulator.merge_lanes(1, width)

    def _open_mailboxes(self, fields: list[Any], count: int) -> list[View]:
        """Shared memory for each field's partial results, which every warp may now write."""
        if self.blocks:
            self._exchanges += 1
            return [self._unused.pop() for _ in fields]
        self._start_cluster()
        return [shared(field.dtype, (1, count), name="partial") for field in fields]

    def _start_cluster(self) -> None:
        """A block's shared memory may only be written once that block has started."""
        if self.cluster > 1 and not self._cluster_started:
            self._cluster_started = True
            sync_cluster()


class Staged:
    """A row of a matrix in shared memory, for sweeps with these options. Each thread copies just what it will read."""

    def __init__(self, rows: Rows, matrix: Tensor, *, run: int, runs: int, aligned: bool = True) -> None:
        self.rows, self.matrix, self.run, self.runs = rows, matrix, run, runs
        length = int(matrix.shape[1])
        trips = cdiv(cdiv(length, run), runs * rows.lanes * int(rows.parts))
        self.buffer = shared(matrix.dtype, (trips * runs, rows.role.threads * run), name="staged")
        for span in rows.sweep(length, run=run, runs=runs, aligned=aligned):
            for number, each in enumerate(span.runs if span.run == run else ()):
                view, (row, col) = span.place(matrix, [rows.row], None, each)
                row = row if each.inside is True else where(each.inside, row, -1)
                slot = self.buffer.rows(span.trip * runs + number, 1).cols(control.thread() * run, run)
                slot.copy_async(view, (row, col), layout=private(run))

    def load(self, span: Span) -> Tile:
        if span.run != self.run:
            return span.load(self.matrix, self.rows.row)
        at = [(span.trip * self.runs + number, control.thread() * span.run) for number in range(self.runs)]
        return span.joined(self.matrix.dtype, [self.buffer.load(private(span.run), at=each) for each in at])


class Slab:
    """A block's short rows of a matrix, in shared memory. They are one stretch of global memory, so they move in whole
    sectors however odd their length is. Sync the role after `fill`, and before `flush`."""

    def __init__(self, rows: Rows, matrix: Tensor) -> None:
        self.rows, self.matrix, self.length = rows, matrix, int(matrix.shape[1])
        self.run, self.size = 16 // matrix.dtype.size, rows.per_block * self.length
        control.require(self.size % self.run == 0, "a block's rows must add up to a multiple of 16 bytes")
        self.buffer = shared(matrix.dtype, (1, self.size), name="slab")

    def fill(self) -> None:
        rows, run, threads = self.rows, self.run, self.rows.role.threads
        whole_blocks, vectors = self.matrix.shape[0] // rows.per_block, self.size // run
        with control.when(rows.block < whole_blocks):
            flat = self.matrix.reshape((whole_blocks * vectors, run), prefix=True)
            numbers = [first + control.thread() for first in range(0, vectors, threads)]
            inside = [(at + 1) * threads <= vectors or number < vectors for at, number in enumerate(numbers)]
            loaded = [
                flat.load(private(run), at=(rows.block * vectors + number, 0), mask=mask)
                for number, mask in zip(numbers, inside, strict=True)
            ]
            for number, mask, vector in zip(numbers, inside, loaded, strict=True):
                with _if(mask):
                    self.buffer.store(vector, at=(0, number * run))
        with control.otherwise():
            for slot, at in self._elements():
                self.buffer[0, slot] = self.matrix.load(at=at)

    def flush(self) -> None:
        for slot, at in self._elements():
            self.matrix.store(self.buffer[0, slot], at=at)

    def load(self, span: Span) -> Tile:
        layout = private(span.run) if span.run > 1 else None
        cols = [each.col if each.inside is True else where(each.inside, each.col, 0) for each in span.runs]
        return span.joined(self.matrix.dtype, [self.buffer.load(layout, at=(0, self._first + col)) for col in cols])

    def store(self, values: Traced, span: Span) -> None:
        tile = span.spread(values)
        for number, each in enumerate(span.runs):
            first = number * span.run
            with _if(each.inside):
                part = tile[:, first : first + span.run] if span.run > 1 else tile.regs[first]
                self.buffer.store(part, at=(0, self._first + each.col))

    @property
    def _first(self) -> Scalar:
        return control.thread() // self.rows.lanes * self.length

    def _elements(self) -> Iterator[tuple[Scalar, tuple[Scalar, Scalar]]]:
        """A run-time loop in which neighbouring threads take neighbouring elements."""
        for slot in control.range(control.thread(), self.size, self.rows.role.threads, unroll=4):
            yield slot, (self.rows.block * self.rows.per_block + slot // self.length, slot % self.length)


def _if(condition: Mask) -> AbstractContextManager[object]:
    return nullcontext() if condition is True else control.when(condition)


class Columns:
    """Declares the grid for reducing down a matrix. `with columns as cols:` enters it, and gives this thread's span.

    A block has `across` threads side by side and `down` such lines, which take turns at the rows. So do `parts` blocks,
    each of which reduces on its own.
    """

    def __init__(self, count: Int, *, run: int, runs: int, across: int, down: int, parts: int = 1) -> None:
        control.require(count % run == 0, f"runs of {run} must divide the columns")
        self.count, self.run, self.runs, self.across, self.down, self.parts = count, run, runs, across, down, parts
        self.role = control.role("columns", warps=across * down // 32)
        self.block, self.part = control.grid(cdiv(count, across * runs * run), parts)

    def __enter__(self) -> Span:
        self.role.__enter__()
        thread, width = control.thread(), self.across * self.runs * self.run
        self.lane, self.line = thread % self.across, thread // self.across
        self.leads: Scalar = self.line == 0
        """True in one thread of each column and part."""
        starts = [self.block * width + (self.lane + at * self.across) * self.run for at in range(self.runs)]
        exact = isinstance(self.count, int) and self.count % width == 0
        self.span = Span([Run(col, exact or col < self.count, self.run) for col in starts], self.run)
        return self.span

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.role.__exit__(kind)

    def each(self, rows: Int, unroll: int = 4) -> control.Range:
        """A loop over this thread's rows."""
        return control.range(self.part * self.down + self.line, rows, self.parts * self.down, unroll=unroll)

    def stretch(self, rows: int, share: int, unroll: int = 8) -> control.Range:
        """Like `each`, where each part takes `share` consecutive rows."""
        first = self.part * share
        stop = first + share if rows % share == 0 else minimum(first + share, rows)
        return control.range(first + self.line, stop, self.down, unroll=unroll)

    def combine(self, *accumulators: Accumulator) -> None:
        """Finish reductions, so that every thread of a column in this block has their results."""
        layout, threads = self.span.layout, max(self.across, 32)
        count = self.across * self.down // threads
        for accumulator in accumulators:
            accumulator.merge_lanes(self.across, 32)
            if count == 1:
                continue
            mailboxes = [
                shared(f.dtype, (count, self.across * layout.slots), name="partial") for f in accumulator.fields
            ]
            with control.when(control.thread() % threads < self.across):
                for mailbox, field in zip(mailboxes, accumulator.fields, strict=True):
                    mailbox.store(field, at=(control.thread() // threads, self.lane * layout.slots))
            self.role.sync()
            for line in range(count):
                partial = [mailbox.load(layout, at=(line, self.lane * layout.slots)) for mailbox in mailboxes]
                accumulator.merge(partial) if line else accumulator.set(partial)
