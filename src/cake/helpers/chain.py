"""Back-to-back products on Hopper, whose middles stay in registers: small MLPs, low-rank layers and attention."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import cake
from cake import Index, Pipeline, Tensor, Tile, View, f32
from cake.helpers.epilogue import Piece, StagedStores
from cake.helpers.operands import Operand
from cake.helpers.ping_pong import PingPong
from cake.helpers.tile_order import Place, unravel
from cake.helpers.wgmma_loop import loader_and_math

ROWS = 64


def padded_width(size: int) -> int:
    return cake.cdiv(size, 16) * 16


@dataclass
class Loaded:
    """A tensor's tiles in smem, and how often they change."""

    operand: Operand
    letters: tuple[str, str]
    """Of the rows and columns that it is used with."""
    period: Literal["never", "tile", "chunk", "rows"]
    ring: Pipeline
    buffer: View


@dataclass
class _Owed:
    """The product of a chunk's weights, which is left for the next chunk to start."""

    weights: Tile
    values: Loaded
    into: Tile
    running: bool = False

    def start(self) -> None:
        view = self.values.buffer[self.values.ring.latest]
        cake.wgmma(self.into, self.weights, self.values.operand.oriented(view, *self.values.letters))
        self.running = True


class ProductChain:
    """Each warpgroup takes 64 rows (`m`) through a chain of products, with whole rows in registers.

    `sizes` gives every axis. The letters in `columns` are of at most 256 elements each, except that `n` may be of any
    length if it is taken `chunk` columns at a time. Other letters are batch axes. Declare the operands with `rows` and
    `matrix`, then loop over `tiles()`. With `take_turns`, warpgroups start their products in a fixed order.

    With `diagonals`, row m only sees the columns n for which n - m is in that range, whose ends may be None: a causal
    mask is (None, 0). Chunks that no row of a block sees are skipped, and `hide` masks the others.

    With `overlap`, the product of `weigh` runs during the next chunk's softmax. The chunks' loop is then traced twice.
    """

    def __init__(
        self,
        sizes: Place,
        columns: str,
        *,
        chunk: int | None = None,
        warpgroups: int = 2,
        take_turns: bool = False,
        staged: Sequence[Tensor] = (),
        diagonals: tuple[int | None, int | None] = (None, None),
        overlap: bool = False,
    ) -> None:
        cake.require(not overlap or diagonals[0] is None, "`overlap` needs every row to start at the first chunk")
        self._sizes, self._chunk, self._diagonals, self._overlap = sizes, chunk or 0, diagonals, overlap
        self._owed: _Owed | None = None
        self._widths = {
            letter: chunk if chunk and letter == "n" else padded_width(int(sizes[letter])) for letter in columns
        }
        self._batch = {letter: size for letter, size in sizes.items() if letter not in f"m{columns}"}
        self._loader, self._math = loader_and_math(warpgroups)
        self._turns = PingPong(self._math, take_turns)
        stored = [padded_width(tensor.shape[-1]) for tensor in staged if isinstance(tensor.shape[-1], int)]
        self._staging = StagedStores(staged, 4 * warpgroups, math.gcd(*stored, chunk or 0))
        self._loaded: list[Loaded] = []

    def rows(self, tensor: Tensor, axes: str, *, stages: int = 2) -> Loaded:
        """A 16-bit tensor of which each warpgroup gets its rows by TMA, `stages` tiles ahead. `take` it once a tile."""
        operand = Operand(tensor, axes)
        letters = ("m", next(letter for letter in axes if letter in self._widths))
        return self._declare(operand, letters, "rows", stages * self._math.copies)

    def matrix(self, tensor: Tensor, axes: str, *, over: str, stages: int | None = None) -> Loaded:
        """The right operand of one product, which sums `over` one of its letters.

        It streams through `stages` buffers. Without them it is loaded once and stays, so it has no batch axes.
        """
        operand = Operand(tensor, axes)
        letters = (over, next(letter for letter in axes if letter in self._widths and letter != over))
        chunked = bool(self._chunk) and "n" in axes
        if stages:
            return self._declare(operand, letters, "chunk" if chunked else "tile", stages)
        cake.require(not self._batch.keys() & set(axes), f"`{tensor.ir}` changes with the batch, so give it `stages`")
        return self._declare(operand, letters, "never", 1)

    def _declare(
        self, operand: Operand, letters: tuple[str, str], period: Literal["never", "tile", "chunk", "rows"], stages: int
    ) -> Loaded:
        name, dtype = operand.tensor.ir.name, operand.tensor.dtype
        ring = cake.pipeline(
            name, stages, producer=self._loader, consumer=self._math, consumers_take_turns=period == "rows"
        )
        shape = operand.tile_shape(**{letter: self._widths.get(letter, ROWS) for letter in letters})
        swizzle = 2 * math.gcd(shape[1], 64)
        if period == "never":
            buffer = cake.shared(dtype, shape, stages=self._chunks_of(operand), swizzle=swizzle, name=f"{name}_tile")
        else:
            buffer = ring.buffer(dtype, shape, swizzle=swizzle, name=f"{name}_tile")
        self._loaded.append(Loaded(operand, letters, period, ring, buffer))
        return self._loaded[-1]

    def _chunks_of(self, operand: Operand) -> int:
        return int(cake.cdiv(self._sizes["n"], self._chunk)) if self._chunk and "n" in operand.axes else 1

    def _with_period(self, period: str) -> list[Loaded]:
        return [loaded for loaded in self._loaded if loaded.period == period]

    def _send(self, loaded: Loaded, place: Place) -> None:
        operand = loaded.operand
        loaded.ring.send(loaded.buffer, operand.tensor, operand.at(place), axes=operand.stored(*loaded.letters))

    def tiles(self) -> Iterator[Piece]:
        """The loader's code, and then a run-time loop over this warpgroup's rows."""
        copies, origin = self._math.copies, dict.fromkeys(self._widths, 0)
        down = cake.cdiv(self._sizes["m"], ROWS * copies)
        is_triangle = self._diagonals.count(None) == 1
        counts = {**self._batch, "m": cake.cdiv(down, 2) if is_triangle else down}
        tiles = cake.persistent(math.prod(counts.values()))

        def places() -> Iterator[Place]:
            """Under a causal mask a block takes a tile from each end, so that all have the same work."""
            for tile in tiles:
                place = unravel(tile, counts)
                if not is_triangle:
                    yield place
                    continue
                opposite = down - 1 - place["m"]
                for turn in cake.range(cake.minimum(opposite - place["m"], 1) + 1):
                    yield {**place, "m": cake.where(turn == 0, opposite, place["m"])}

        def corner(place: Place, warpgroup: Index) -> Place:
            return {**origin, **place, "m": (place["m"] * copies + warpgroup) * ROWS}

        with self._loader, cake.leader():
            for loaded in self._with_period("never"):
                operand, slot = loaded.operand, loaded.ring.acquire()
                for stage in range(self._chunks_of(operand)):
                    at, axes = operand.at({**origin, "n": stage * self._chunk}), operand.stored(*loaded.letters)
                    loaded.buffer[stage].tma_load(operand.tensor, at, axes=axes, done=slot.full)
                loaded.ring.commit(slot)
            for tile in places():
                for loaded in self._with_period("rows"):
                    for warpgroup in range(copies):
                        self._send(loaded, corner(tile, warpgroup))
                place = corner(tile, 0)
                for loaded in self._with_period("tile"):
                    self._send(loaded, place)
                if self._with_period("chunk"):
                    for number in self._seen_from(place["m"]):
                        for loaded in self._with_period("chunk"):
                            self._send(loaded, {**place, "n": number * self._chunk})

        with self._math as me, self._turns.taking_part(me), self._staging.storing(4 * me + cake.warp()):
            self._me = me
            layouts = {letter: cake.fragment(ROWS, width) for letter, width in self._widths.items()}
            for loaded in self._with_period("never"):
                loaded.ring.wait()
            for loaded in self._with_period("rows"):
                loaded.ring.skip(me)
            for tile in places():
                self._first_row = corner(tile, 0)["m"]
                yield Piece(corner(tile, me), self._sizes, layouts, staging=self._staging)
                self._staging.restart()

    def chunks(self, tile: Piece) -> Iterator[Piece]:
        """A run-time loop along `n`. A tile has one, and each streamed matrix with that axis is used once in it."""
        self._staging.restart()
        for number in self._seen_from(self._first_row):
            self._number = number
            yield Piece({**tile.place, "n": number * self._chunk}, self._sizes, tile.layouts, staging=self._staging)
            self._staging.restart()
        if owed := self._owed:
            owed.start()
            cake.wgmma_wait(0)
            owed.values.ring.release()
            self._owed = None

    def _seen_from(self, first_row: Index) -> Iterable[Index]:
        """The chunks of a block's tile."""
        (lowest, highest), chunk, end = self._diagonals, self._chunk, self._sizes["n"]
        if highest is not None:
            # The least of the two. With `minimum` the prover would see a short loop, and try each count of trips.
            reach = first_row + ROWS * self._math.copies + highest
            end = reach - cake.maximum(reach - end, 0)
        if self._overlap:
            return itertools.chain([0], cake.range(1, cake.cdiv(end, chunk)))
        if lowest is None:
            return cake.range(cake.cdiv(end, chunk))
        return cake.range(cake.maximum(first_row + lowest, 0) // chunk, cake.cdiv(end, chunk))

    def hide(self, scores: Tile, chunk: Piece) -> None:
        """Set what lies outside `diagonals` to minus infinity. Only a chunk that crosses their edge pays for it."""
        (lowest, highest), (rows, cols) = self._diagonals, scores.shape
        corner = chunk.place["n"] - chunk.place["m"]

        def where_seen(test: Callable[[Tile], Tile]) -> None:
            diagonal = cake.col_index(scores.layout).broadcast_to(scores.layout) - cake.row_index(scores.layout)
            scores.set(cake.where(test(diagonal), scores, -math.inf))

        if highest is not None:
            with cake.when(corner + cols - 1 > highest):
                where_seen(lambda diagonal: diagonal <= highest - corner)
        if lowest is not None:
            with cake.when(corner - rows + 1 < lowest):
                where_seen(lambda diagonal: diagonal >= lowest - corner)

    def take(self, rows: Loaded) -> Tile:
        """This warpgroup's rows, in registers."""
        slot = rows.ring.wait()
        tile = rows.operand.oriented(rows.buffer[slot], *rows.letters).ldmatrix()
        rows.ring.release(slot)
        rows.ring.skip(self._math.copies - 1)
        return tile

    def zeros(self, letter: str) -> Tile:
        return cake.zeros(f32, (ROWS, self._widths[letter]))

    def product(self, left: Tile, right: Loaded, into: Tile | None = None) -> Tile:
        """`left @ right` in float32, added `into` an accumulator if one is given."""
        if right.period == "never":
            view = right.buffer[self._number if self._chunks_of(right.operand) > 1 else 0]
        else:
            view = right.buffer[right.ring.wait()]
        operand = left if left.dtype is view.dtype else left.to(view.dtype)
        acc = cake.empty(f32, (ROWS, self._widths[right.letters[1]])) if into is None else into
        with self._turns.mine(self._me):
            cake.wgmma(acc, operand, right.operand.oriented(view, *right.letters), accumulate=into is not None)
            starts_owed = self._owed is not None and not self._owed.running
            if self._owed and starts_owed:
                self._owed.start()
        cake.wgmma_wait(int(starts_owed))
        if right.period != "never":
            right.ring.release()
        return acc

    def weigh(self, softmax: cake.RunningSoftmax, scores: Tile, values: Loaded, into: Tile) -> None:
        """Turn a chunk's scores into the softmax's weights, and add their product with `values` to the shrunken sum."""
        shrink = softmax.update(scores)
        if not self._overlap:
            into *= shrink
            self.product(scores, values, into)
            return
        cake.require(values.period == "chunk", "with `overlap`, the values stream through two stages or more")
        cake.pin(scores)
        # ptxas would move the wait for the product above the softmax, were this wait not between them.
        slot = values.ring.wait()
        if not self._owed:
            self._owed = _Owed(scores.to(values.buffer.dtype), values, into)
            return
        cake.require(self._owed.running, "with `overlap`, each chunk starts with a product")
        cake.wgmma_wait(0)
        values.ring.release(slot.previous)
        self._owed.weights.set(scores.to(values.buffer.dtype))
        self._owed.running = False
        into *= shrink
