"""The steps of a product on Hopper: a ring of operand tiles, which TMA fills and wgmma reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import cake
from cake import Index, Pipeline, Scalar, Tile, f32
from cake.helpers.operands import OperandTiles, Stack, Term, unstacked
from cake.helpers.tile_order import Place
from cake.instructions.tma import Eviction

DEFERRED_STEPS = 4
"""Deferred stores are spread over a tile's first steps, because a multiprocessor only writes 32 bytes a cycle."""


class OperandRing:
    """Both ends of the ring of operand tiles."""

    def __init__(
        self,
        ring: Pipeline,
        tiles: OperandTiles,
        stacks: Sequence[Stack],
        own: tuple[int, int],
        k_parts: int,
        depth: int,
    ) -> None:
        self._ring, self._tiles, self._stacks, self._k_parts, self._depth = ring, tiles, stacks, k_parts, depth
        self.rows, self.cols = own
        self._phases = [phase for stack in stacks for phase in stack.phases]
        self.steps = [phase[0].steps(depth, k_parts) for phase in self._phases]

    def load(self, corner: Place, part: Index, multicast: int, rank: Index) -> None:
        """Where the corner counts one of the right operands' `readers`, L2 gives them up first."""

        def load_all(evict: Eviction = "normal") -> None:
            for phase, steps in zip(self._phases, self.steps, strict=True):
                for step in cake.range(steps):
                    self._load_step(phase, corner, part * steps + step, multicast, rank, evict)

        if "readers" not in corner:
            return load_all()
        with cake.when(corner["readers"] == 1):
            load_all(evict="first")
        with cake.otherwise():
            load_all()

    def load_steps(self, corner: Place, first: Index, steps: Index) -> None:
        for step in cake.range(steps):
            self._load_step(self._phases[0], corner, first + step)

    def _load_step(
        self,
        phase: Sequence[Term],
        corner: Place,
        step: Index,
        multicast: int = 1,
        rank: Index = 0,
        evict: Eviction = "normal",
    ) -> None:
        """Each block of a multicast loads some rows of the right tiles, for all."""
        slot = self._ring.acquire()
        for view, operand, letter in self._tiles.copies(phase, slot):
            place, axes = {**corner, **phase[0].place_of(step, self._depth)}, operand.stored(letter, "k")
            shared = multicast > 1 and letter == "n"
            if shared:
                share, down = view.shape[0] // multicast, operand.axes[axes[0]]
                view, place[down] = view.rows(rank * share, share), place[down] + rank * share
            policy: Eviction = evict if letter == "n" else "normal"
            view.tma_load(operand.tensor, operand.at(place), axes=axes, done=slot.full, multicast=shared, evict=policy)
        self._ring.commit(slot)

    def multiply(self, top: Index) -> list[Tile]:
        """Start all of a tile's products. The last is still running when this returns."""
        accumulators: list[Tile] = []
        for before, stack in zip([None, *self._stacks], self._stacks, strict=False):
            if before:
                self._retire(accumulators[-1], before.phases[-1][0])
            layout = cake.fragment(self.rows, self.cols * len(stack.members))
            acc = cake.zeros(f32, layout) if stack.phases[0][0].precise else cake.empty(f32, layout)
            for number, phase in enumerate(stack.phases):
                if number:
                    self._retire(acc, stack.phases[number - 1][0], phase[0].scale)
                for step in cake.range(phase[0].steps(self._depth, self._k_parts)):
                    self._step(acc, phase, top, step, accumulate=number > 0)
            accumulators.append(acc)
        return accumulators

    def multiply_steps(self, top: Index, steps: Index) -> Tile:
        acc = cake.empty(f32, cake.fragment(self.rows, self.cols))
        for step in cake.range(steps):
            self._step(acc, self._phases[0], top, step)
        self.finish([acc])
        return acc

    def start(
        self, acc: Tile, top: Index, stores: Sequence[Callable[[], None]] = (), exists: Scalar | bool = True
    ) -> None:
        """A tile's first steps, if it `exists`, with a share of the previous tile's stores behind each."""
        for step in range(DEFERRED_STEPS):
            if exists is not False:
                with nullcontext() if exists is True else cake.when(exists):
                    self._step(acc, self._phases[0], top, step)
            for number, store in enumerate(stores):
                if number * DEFERRED_STEPS // len(stores) == step:
                    store()

    def resume(self, acc: Tile, top: Index) -> None:
        for _ in cake.range(DEFERRED_STEPS, self.steps[0]):
            self._step(acc, self._phases[0], top, DEFERRED_STEPS)

    def finish(self, accumulators: Sequence[Tile]) -> list[tuple[Tile, int]]:
        self._retire(accumulators[-1], self._phases[-1][0])
        return unstacked(self._stacks, accumulators, self.cols)

    def _retire(self, acc: Tile, term: Term, next_scale: float = 1.0) -> None:
        if not term.precise:
            cake.wgmma_wait(0)
            self._ring.release()
        if term.scale != next_scale:
            acc *= term.scale / next_scale

    def _step(self, acc: Tile, phase: Sequence[Term], top: Index, step: Index, accumulate: bool = False) -> None:
        slot = self._ring.wait()
        lefts, rights = self._tiles.of(phase, slot)
        if phase[0].precise:
            partial = cake.empty(f32, acc.layout)
            for number, (i, j) in enumerate(phase[0].pairs):
                cake.wgmma(partial, lefts[i].rows(top, self.rows), rights[j], accumulate=number > 0)
            cake.wgmma_wait(0)
            self._ring.release(slot)
            acc += partial
        else:
            cake.wgmma(acc, lefts[0].rows(top, self.rows), rights[0], accumulate=accumulate or step > 0)
            cake.wgmma_wait(1)
            with cake.when(step > 0):
                self._ring.release(slot.previous)
