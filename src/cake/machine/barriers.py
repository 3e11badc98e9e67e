"""The state of mbarriers and of rendezvous, as the hardware keeps it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class PhaseBarrier:
    """An mbarrier. `phase` counts completed phases, of which the hardware keeps only the parity."""

    count: int
    arrivals: int = 0
    bytes: int = 0
    phase: int = 0

    def add(self, arrivals: int = 0, bytes: int = 0) -> bool:
        """Expect (or, negative, deliver) bytes, then arrive. Returns whether that completed a phase."""
        self.bytes += bytes
        self.arrivals += arrivals
        if self.arrivals != self.count or self.bytes:
            return False
        self.arrivals, self.phase = 0, self.phase + 1
        return True

    def passes(self, parity: int) -> bool:
        return self.phase % 2 != parity % 2


@dataclass
class Rendezvous:
    """A named, block or cluster barrier."""

    threads: int
    arrived: int = 0
    phase: int = 0

    def arrive(self, threads: int) -> int:
        """Returns the phase that the arrival belongs to; it may pass once `phase` is greater."""
        joined = self.phase
        self.arrived += threads
        if self.arrived >= self.threads:
            self.arrived, self.phase = self.arrived - self.threads, self.phase + 1
        return joined
