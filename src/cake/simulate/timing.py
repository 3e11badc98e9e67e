"""The choices that the hardware is free to make: who runs next, and when asynchronous work completes."""

from __future__ import annotations

import random
from typing import Literal

TimingChoice = Literal["early", "late"] | int


class Timing:
    """`early` completes work as it is issued, and `late` only when something waits for it. A seed mixes the two, and
    runs each warp by itself in a random order."""

    def __init__(self, choice: TimingChoice) -> None:
        if choice not in ("early", "late") and not isinstance(choice, int):
            raise ValueError(f'the timing is "early", "late" or an integer seed, not {choice!r}')
        self._early = choice == "early"
        self._random = random.Random(choice) if isinstance(choice, int) else None

    @property
    def interleaves(self) -> bool:
        return self._random is not None

    def completes_now(self) -> bool:
        return self._random.random() < 0.2 if self._random else self._early

    def preempts(self) -> bool:
        return self._random is not None and self._random.random() < 0.3

    def pick(self, count: int) -> int:
        return self._random.randrange(count) if self._random else 0
