"""Asynchronous work that a thread commits in groups and waits for in order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Work = Callable[[], Callable[[], None] | None]


@dataclass
class _Pending:
    owners: np.ndarray
    commits_before: np.ndarray
    read: Work | None
    write: Callable[[], None] | None = None

    def advance(self, reads_only: bool) -> None:
        if self.read:
            self.write, self.read = self.read(), None
        if self.write and not reads_only:
            self.write()
            self.write = None


class Queues:
    def __init__(self, threads: int) -> None:
        self._commits: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(threads, int))
        self._pending: dict[str, list[_Pending]] = defaultdict(list)

    def add(self, queue: str, work: Work, owners: np.ndarray) -> None:
        self._pending[queue].append(_Pending(owners, self._commits[queue], work))

    def commit(self, queue: str, active: np.ndarray) -> None:
        self._commits[queue] = self._commits[queue] + active

    def drain(self, queue: str, active: np.ndarray, keep: int, reads_only: bool) -> None:
        for item in self._pending[queue]:
            if (item.owners & active & (self._commits[queue] - item.commits_before > keep)).any():
                item.advance(reads_only)
        self._pending[queue] = [item for item in self._pending[queue] if item.read or item.write]

    def finish_through(self, queue: str, last: Work) -> None:
        """Do the queue's work in order, as far as `last`."""
        while any(item.read is last for item in self._pending[queue]):
            self._pending[queue].pop(0).advance(reads_only=False)

    def finish(self, queue: str | None = None) -> None:
        for name in [queue] if queue else list(self._pending):
            for item in self._pending.pop(name, []):
                item.advance(reads_only=False)
