"""Copying host memory to the GPU at the link's speed. The driver's own copy stages ordinary memory with one thread."""

from __future__ import annotations

import ctypes
import os
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from ctypes import byref, c_int, c_void_p
from functools import cache

from cake.runtime import driver
from cake.runtime.device import Device

CHUNK_BYTES, MOST_THREADS = 8 << 20, 14
WORTHWHILE_BYTES = 8 * CHUNK_BYTES
_NON_BLOCKING = 1
_MEMORY_TYPE, _HOST = 2, 1


def start_upload(device: Device, target: int, source: int, size: int) -> list[Future[None]]:
    """Threads share out the chunks, and then go on to the next upload's, so the link does not drain between them.

    The copies are not ordered with any stream: nothing queued may still use `target`. Keep both alive until `finish`.
    """
    threads, lanes = _workers(device)
    staged, starts = not _is_pinned(device, source, size), range(0, size, CHUNK_BYTES)

    def send(unsent: Iterator[int]) -> None:
        lane = lanes.get()
        try:
            with device.current():
                for start in unsent:
                    lane.copy(target + start, source + start, min(CHUNK_BYTES, size - start), staged)
        finally:
            lanes.put(lane)

    shared = iter(starts)
    return [threads.submit(send, shared) for _ in starts[: _thread_count()]]


def finish(senders: Sequence[Future[None]]) -> None:
    """Returns once the bytes are there. If it raises, no chunk is still on its way."""
    try:
        wait(senders)
    except BaseException:
        abandon(senders)
        raise
    for sender in senders:
        sender.result()


def abandon(senders: Sequence[Future[None]]) -> None:
    wait([sender for sender in senders if not sender.cancel()])


class _Lane:
    """A stream and a pinned buffer. While some lanes fill theirs, the others keep the link busy."""

    def __init__(self, device: Device) -> None:
        self.buffer = 0
        with device.current():
            self.stream = driver.query(c_void_p, "cuStreamCreate", _NON_BLOCKING)

    def copy(self, target: int, source: int, size: int, staged: bool) -> None:
        """Every foreign call hands the GIL over, and those hand-overs limit the rate, so there are only three."""
        if staged:
            self.buffer = self.buffer or driver.query(c_void_p, "cuMemHostAlloc", CHUNK_BYTES, 0)
            ctypes.memmove(self.buffer, source, size)
        driver.call("cuMemcpyHtoDAsync_v2", target, self.buffer if staged else source, size, self.stream)
        driver.call("cuStreamSynchronize", self.stream)


def _thread_count() -> int:
    """Two cores are left to the threads that launch kernels and prepare pieces."""
    return min(MOST_THREADS, max(len(os.sched_getaffinity(0)) - 2, 2))


@cache
def _workers(device: Device) -> tuple[ThreadPoolExecutor, queue.SimpleQueue[_Lane]]:
    count, lanes = _thread_count(), queue.SimpleQueue[_Lane]()
    for _ in range(count):
        lanes.put(_Lane(device))
    return ThreadPoolExecutor(count, "cake-upload"), lanes


def _is_pinned(device: Device, address: int, size: int) -> bool:
    """The driver answers with an error for memory that it does not know."""
    ask, kind = driver.library().cuPointerGetAttribute, c_int()
    with device.current():
        ends = (address, address + size - 1)
        return all(not ask(byref(kind), _MEMORY_TYPE, end) and kind.value == _HOST for end in ends)
