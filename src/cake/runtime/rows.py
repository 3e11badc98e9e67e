"""Matrices that are worked on a piece at a time: host arrays larger than the card, sparse ones, and Dask's."""

from __future__ import annotations

import math
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, cycle, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cake.runtime import arrays, memory, transfer
from cake.runtime.arrays import Array
from cake.runtime.device import chosen_device, current_device
from cake.runtime.kinds import dtype_of, kind_of
from cake.runtime.memory import DeviceArray

Result = TypeVar("Result")
MIB = 1 << 20
SHARE_OF_FREE_MEMORY, SIMULATED_BYTES = 0.7, 1024 * MIB
PIECE_BYTES, SMALL_BYTES, BUFFERS = 1024 * MIB, 64 * MIB, 3
LEAST_PIECE_BYTES = 256 * MIB
"""A smaller piece arrives sooner than the host can launch the work on it and read the result."""
_ON_THIS_WORKER: dict[int, Array] = {}
"""The GPU's copies of the Dask blocks that this process holds, by identity."""


def room_bytes() -> int:
    """How much of a host array may be on the card at once."""
    if given := os.environ.get("CAKE_STREAM_MIB", "").strip():
        if not given.replace(".", "", 1).isdecimal():
            raise ValueError(f"CAKE_STREAM_MIB must be a number of MiB, not {given!r}")
        return int(float(given) * MIB)
    return SIMULATED_BYTES if chosen_device() == "sim" else int(SHARE_OF_FREE_MEMORY * current_device().free_bytes())


def is_sparse(x: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


def is_dask(x: Any) -> bool:
    return "dask.array" in sys.modules and isinstance(x, sys.modules["dask.array"].Array)


def needs_pieces(x: Any) -> bool:
    """Whether a function cannot simply copy `x` to the card."""
    if is_sparse(x) or is_dask(x):
        return True
    if not isinstance(x, np.ndarray) and not getattr(x, "is_cpu", False):
        return False
    return x.ndim > 1 and (x.nbytes > SMALL_BYTES or "CAKE_STREAM_MIB" in os.environ) and x.nbytes > room_bytes()


def stand_in(x: Any) -> np.ndarray:
    """An array of the same shape and type that takes no memory, for checking arguments."""
    if is_dask(x) and any(map(math.isnan, x.shape)):
        raise ValueError("the Dask array's shape is unknown: call its `compute_chunk_sizes()`")
    if not (is_sparse(x) or is_dask(x)):
        kind_of(x)
    return np.broadcast_to(np.zeros((), dtype_of(x).storage), x.shape)


def like_host(result: np.ndarray, x: Any) -> Array:
    """A torch tensor for a torch tensor. Results for sparse and Dask arrays stay NumPy's."""
    return result if is_sparse(x) or is_dask(x) else arrays.convert(result, x)


def rows_of(x: Any) -> Rows:
    return DaskRows(x) if is_dask(x) else HostRows(x)


class HostRows:
    """A dense or sparse matrix on the host. While the GPU works on one piece, the next two are on their way."""

    def __init__(self, x: Any) -> None:
        self.matrix: Any = x.tocsr() if is_sparse(x) else _on_host(x)
        self.shape, self.dtype = self.matrix.shape, self.matrix.dtype
        row_bytes = self.shape[1] * self.dtype.itemsize
        self.fits = self.shape[0] * row_bytes <= (room := room_bytes())
        wanted = max(room // 16, min(room // (BUFFERS + 1), LEAST_PIECE_BYTES))
        self._step = max(1, min(PIECE_BYTES // (4 if is_sparse(x) else 1), wanted) // row_bytes)
        self.starts = list(range(0, self.shape[0], self._step))
        self._spare = room // (self._step * row_bytes) - BUFFERS - 1  # The work on a piece needs room too.
        self._places: _Places | None = None

    def shared(self, array: np.ndarray) -> Array:
        """For what the work on every piece reads: a copy made later would queue behind the pieces."""
        return arrays.resident(array)

    @contextmanager
    def in_passes(self) -> Iterator[None]:
        """Within it, the pieces that the card has room for are sent only once."""
        with nullcontext() if chosen_device() == "sim" else self._on_card(max(self._spare, 0)):
            yield

    def take(self, rows: np.ndarray | slice) -> np.ndarray:
        return self.matrix[rows].toarray() if is_sparse(self.matrix) else np.ascontiguousarray(self.matrix[rows])

    def whole(self) -> Array:
        """Where schedules run. The host never holds more than a piece of it dense."""
        if not is_sparse(self.matrix):
            return arrays.resident(self.take(slice(None)))
        like = arrays.resident(np.empty(0, self.dtype))
        whole = arrays.empty(like, self.shape)
        for start in self.starts:
            arrays.assign(whole[start : start + self._step], self._piece(start))
        return whole

    def map(self, work: Callable[[Array, Any], Result], along: np.ndarray | None = None) -> Iterator[Result]:
        """`work` takes each piece and its part of `along`. What it returns must be on the host."""
        with closing(self._pieces()) as pieces:
            for start, piece in zip(self.starts, pieces, strict=True):
                yield work(piece, None if along is None else along[start : start + len(piece)])

    def _piece(self, start: int) -> np.ndarray:
        return self.take(slice(start, start + self._step))

    @contextmanager
    def _on_card(self, kept: int) -> Iterator[None]:
        device, count = current_device(), len(self.starts)
        shape, kept = (min(self._step, self.shape[0]), self.shape[1]), min(kept, count)
        # The kept pieces are spread evenly, so that the link has others to carry while they are worked on.
        numbers = [(nth + 1) * count // kept - 1 for nth in range(kept)]
        with memory.keeping_freed(device):
            new = partial(DeviceArray.empty, shape, self.dtype, device)
            self._places = _Places([new() for _ in range(min(BUFFERS, count - kept))], {at: new() for at in numbers})
            try:
                device.synchronize()
                yield
            finally:
                self._places = None

    def _pieces(self) -> Generator[Array, None, None]:
        if chosen_device() == "sim" or not self.starts:
            yield from map(self._piece, self.starts)
            return
        with nullcontext() if self._places else self._on_card(0):
            yield from self._streamed()

    def _streamed(self) -> Iterator[DeviceArray]:
        assert self._places
        places, device, sending = self._places, current_device(), deque[Future[_Sent]]()
        missing = (number for number in range(len(self.starts)) if number not in places.arrived)
        buffers = cycle(places.buffers)

        def send(number: int, target: DeviceArray) -> _Sent:
            host = self._piece(self.starts[number])
            return _Sent(host, transfer.start_upload(device, target.address, host.ctypes.data, host.nbytes), target)

        def send_more(count: int) -> None:
            for number in islice(missing, count):
                sending.append(
                    sender.submit(send, number, places.kept[number] if number in places.kept else next(buffers))
                )

        with ThreadPoolExecutor(1) as sender:  # Sparse and strided pieces are made dense there.
            try:
                send_more(BUFFERS)
                for number in range(len(self.starts)):
                    if number in places.arrived:
                        yield places.arrived[number]
                        continue
                    host, senders, target = sending[0].result()
                    transfer.finish(senders)
                    sending.popleft()
                    if number in places.kept:
                        places.arrived[number] = target[: len(host)]
                    yield target[: len(host)]
                    send_more(1)  # The work has waited for its result, so that buffer is free.
            finally:
                sent = [each.result() for each in sending if not each.cancel() and not each.exception()]
                transfer.abandon([future for each in sent for future in each.senders])


@dataclass
class _Places:
    """Where the pieces go on the card: in turn to the `buffers`, unless they are `kept`."""

    buffers: list[DeviceArray]
    kept: dict[int, DeviceArray]
    arrived: dict[int, DeviceArray] = field(default_factory=dict)


class _Sent(NamedTuple):
    host: np.ndarray
    senders: list[Future[None]]
    target: DeviceArray


class DaskRows:
    """A Dask array, held by its workers in blocks of whole rows. Each worker uses the GPU that it sees first."""

    fits = False

    def __init__(self, x: Any) -> None:
        self.matrix = x.rechunk({1: -1}).persist()
        self.shape, self.dtype = x.shape, x.dtype
        bounds = [0, *accumulate(self.matrix.chunks[0])]
        self._blocks = [
            (start, stop, block)
            for start, stop, block in zip(bounds, bounds[1:], self.matrix.to_delayed().ravel(), strict=False)
            if stop > start
        ]
        self.starts = [start for start, _, _ in self._blocks]

    def shared(self, array: np.ndarray) -> Array:
        return array

    def in_passes(self) -> AbstractContextManager[None]:
        return nullcontext()

    def take(self, rows: np.ndarray | slice) -> np.ndarray:
        return arrays.to_numpy(self.matrix[rows].compute())

    def map(self, work: Callable[[Array, Any], Result], along: np.ndarray | None = None) -> Iterator[Result]:
        import dask

        shared = dask.delayed(work, traverse=False)
        tasks = [
            dask.delayed(_work_on_block)(shared, block, None if along is None else along[start:stop])
            for start, stop, block in self._blocks
        ]
        return iter(dask.compute(*tasks))


Rows = HostRows | DaskRows


def _work_on_block(work: Callable[[Array, Any], Result], block: Array, along: Any) -> Result:
    """A block's copy stays on the GPU, if it fits, for as long as the worker holds the block."""
    if arrays.on_gpu(block) or chosen_device() == "sim":
        return work(arrays.contiguous(block), along)
    copy = _ON_THIS_WORKER.get(id(block))
    if copy is None:
        copy = arrays.resident(arrays.contiguous(block))
        if 4 * block.nbytes < room_bytes():
            _ON_THIS_WORKER[id(block)] = copy
            weakref.finalize(block, _ON_THIS_WORKER.pop, id(block), None)
    return work(copy, along)


def _on_host(x: Any) -> np.ndarray:
    arrays.check(x=x)
    return arrays.to_numpy(x)
