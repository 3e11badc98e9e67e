"""The main loop of a matrix product on Hopper: one thread loads tiles by TMA, and warpgroups multiply them by wgmma."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, get_args

import cake
from cake import Index, Role, Scalar, Tensor, Tile, f32
from cake.helpers.epilogue import Piece, Pieces
from cake.helpers.operand_ring import DEFERRED_STEPS, OperandRing
from cake.helpers.operands import Operand, OperandTiles, Product, sides_of, stacked
from cake.helpers.ping_pong import PingPong
from cake.helpers.stream_k import StreamK
from cake.helpers.tile_order import Place, TileGrid, TileOrder, Waves, full_waves, pinned

DEPTH = 64
MAX_STAGES = 12
_BARRIER_BYTES = 1024
_PAD = 8

Turns = Literal["cooperative", "staggered", "ping-pong", "deferred"]


def loader_and_math(warpgroups: int, accumulators: int = 128) -> tuple[Role, Role]:
    """Declare a loader that gives up its registers, and warpgroups whose threads each hold this many sums."""
    budgets = {1: (None, None), 2: (24, 240) if accumulators > 160 else (40, 232), 3: (32, 160)}
    cake.require(warpgroups in budgets, "1, 2 or 3 warpgroups multiply")
    few, many = budgets[warpgroups]
    return cake.role("loader", warps=4, registers=few), cake.role("math", warps=4, copies=warpgroups, registers=many)


def wgmma_tiles(
    *products: Product,
    tile: tuple[int, int] = (128, 256),
    warpgroups: int = 2,
    turns: Turns = "cooperative",
    multicast: int = 1,
    split_k: int = 1,
    k_parts: int = 1,
    stream_k: bool = False,
    depth: int = DEPTH,
    stages: int | None = None,
    band: int = 8,
    order: TileOrder | None = None,
    width: int | None = None,
    staged: Sequence[Tensor] = (),
    unaligned: Sequence[Tensor] = (),
    prefetch: Sequence[tuple[Tensor, str]] = (),
    launch_dependents: bool = False,
    store_stages: int = 2,
    together: int = 1,
) -> Iterator[Piece]:
    """A whole kernel but its epilogue, which is the body of `for piece in wgmma_tiles(...)`.

    Persistent blocks take `tile` (rows, columns) of every product at a time, and each warp gets its sums in pieces of
    16 rows by `width` columns. Products that share their left operand are multiplied as one.

    Warpgroups share each tile's rows if `cooperative` or `staggered`, and take whole tiles in turn if `ping-pong`. The
    last two hide one's epilogue behind another's products; `staggered` needs the whole of K to fit in the stages.
    `deferred` is cooperative, but staged stores wait in registers and leave during the next tile's first steps.
    `multicast` blocks of a cluster share the right operands. `split_k` blocks of a cluster share out K, and add their
    sums through smem. With `k_parts`, unrelated blocks share it out, and each piece holds part `K` of the sums.
    With `stream_k`, the blocks that a last wave leaves idle take parts of its tiles. An `order` replaces `band`.
    `stages` of `depth` elements of K are by default as many as fit.
    The 16-bit tensors in `staged` are stored through smem and TMA,
    and those in `unaligned` through smem and ordinary stores, in `store_stages` buffers.
    `prefetch` lists tensors that the epilogue loads, with their axes: each tile of them is asked of L2 beforehand,
    and those of the staged tensors' type are read in whole lines.
    `together` blocks of an `order` form a cluster only to keep one pace, and so find each other's loads in L2.
    With `launch_dependents`, the next launch may start once the last loads are under way.
    """
    rows, cols = tile
    width = width or math.gcd(cols // split_k, 64)
    cake.require(turns in get_args(Turns), f"warpgroups cannot take turns as {turns!r}")
    cake.require(turns != "ping-pong" or warpgroups == 2, "ping-pong is between two warpgroups")
    cake.require(
        split_k == 1 or (multicast == 1 and turns == "cooperative"), "split-K is cooperative, without multicast"
    )
    cake.require(split_k == 1 or cols % (width * split_k) == 0, "`width` times `split_k` must divide the columns")
    is_single = len(products) == len(products[0].terms) == 1 and not products[0].terms[0].precise
    cake.require(is_single or not (stream_k or turns == "deferred"), "stream-K and deferred stores take one product")
    cake.require(
        not stream_k or (multicast * split_k * k_parts == 1 and turns == "cooperative"),
        "stream-K is cooperative, without multicast or split-K",
    )
    cake.require(
        together == 1 or (order is not None and multicast * split_k == 1), "`together` is for an `order` alone"
    )
    own_rows = rows if turns == "ping-pong" else rows // warpgroups
    rank = cake.cluster(multicast * split_k * together)
    held = own_rows * cols * len(products) // 128
    if order and split_k > 1:
        # The roles meet again for the exchange, and the loader's small budget would then bind them all.
        loader, math_role = cake.role("loader", warps=4), cake.role("math", warps=4, copies=warpgroups)
    else:
        loader, math_role = loader_and_math(warpgroups, held)
    left, right = sides_of(products)
    loaded = [Operand(tensor, axes) for tensor, axes in prefetch if len(axes) > 1]
    vectors = [Operand(tensor, axes) for tensor, axes in prefetch if len(axes) == 1]
    pieces = Pieces({**left, **right}, width, staged, unaligned, 4 * warpgroups, loaded, store_stages)
    exchange = _SplitK(len(products), tile, split_k, rank) if split_k > 1 else None

    stacks = stacked(products)
    operand_tiles = OperandTiles(stacks, tile, depth)
    free = cake.target().shared_bytes - _BARRIER_BYTES - pieces.bytes - (exchange.bytes if exchange else 0)
    stages = stages or min(MAX_STAGES, free // operand_tiles.stage_bytes)
    cake.require(stages > 1, "two stages of this tile must fit in shared memory")
    ring = cake.pipeline(
        "operands",
        stages,
        producer=loader,
        consumer=math_role,
        multicast=multicast > 1,
        consumers_take_turns=turns == "ping-pong",
    )
    operand_tiles.declare(ring.buffer)
    loop = OperandRing(ring, operand_tiles, stacks, (own_rows, cols), split_k * k_parts, depth)
    if turns == "deferred":
        loop.steps = [cake.maximum(loop.steps[0], DEFERRED_STEPS)]
    stagger = PingPong(math_role, turns == "staggered")
    if turns == "staggered":
        cake.require(sum(loop.steps) <= stages, "staggered warpgroups need the whole of K in the stages")
    handover = cake.named_barrier("handover", 256, stages=2) if turns == "ping-pong" else None

    grid = order or TileGrid(left, right, (rows * multicast, cols), band, k_parts)
    if stream_k:
        shares = StreamK(grid.count, loop.steps[0], (own_rows, cols), warpgroups)
        with loader, cake.leader():
            _load_stream_k(shares, grid, loop)
            if launch_dependents:
                cake.launch_dependents()
        yield from _stream_k_tiles(shares, grid, loop, pieces, math_role)
        return
    if exchange:
        tiles: Iterable[Index] = [cake.grid(grid.count * split_k) // split_k]
    elif order or turns == "deferred":
        tiles = waves = order.waves(multicast) if order else full_waves(grid, multicast)
    else:
        tiles = cake.persistent(grid.count)

    def corner(number: Index) -> Place:
        place = grid.corner(number)
        return {**place, "m": place["m"] + rank * rows} if multicast > 1 else place

    def prefetch_for(number: Index, top: Index) -> None:
        for operand in loaded:
            _prefetch(operand, corner(number), top, (own_rows, cols))

    def multiply(number: Index, top: Index) -> list[Tile]:
        prefetch_for(number, top)
        if turns == "cooperative" and not stacks[0].phases[0][0].precise:
            pieces.load_early(corner(number), top, (own_rows, cols), min(64, 192 - held))
        return loop.multiply(top)

    with loader, cake.leader():
        for number in tiles:
            place = pinned(corner(number)) if order else corner(number)
            loop.load(place, place["K"] * split_k + (rank if exchange else 0), multicast, rank)
        if launch_dependents:
            cake.launch_dependents()
        if multicast > 1:
            ring.drain()

    known = pinned(corner(*tiles)) if exchange and order else None
    if exchange:
        with math_role as me:
            exchange.send(loop.finish(loop.multiply(me * own_rows)), me * own_rows)
        cake.sync_cluster()
    with math_role as me, stagger.taking_part(me), pieces.storing(4 * me + cake.warp(), math_role):
        if exchange:
            place = known or corner(*tiles)
            place = {**place, "n": place["n"] + rank * exchange.share}
            yield from pieces.of(exchange.receive(me * own_rows, own_rows), place, me * own_rows, exchange.share)
        elif handover:
            turn = cake.var(0)
            for number in tiles:
                with cake.when(turn == me):
                    accumulators = multiply(number, 0)
                    handover[me].arrive()
                    place = corner(number)
                    yield from pieces.of(loop.finish(accumulators), place, 0, cols)
                with cake.otherwise():
                    for steps in loop.steps:
                        ring.skip(steps)
                    handover[1 - me].sync()
                turn.set(1 - turn)
        elif turns == "deferred":

            def begin(number: Index) -> Place:
                place = pinned(corner(number))
                prefetch_for(number, me * own_rows)
                pieces.load_vectors(vectors, place, me * own_rows, (own_rows, cols))
                return place

            yield from _deferred_tiles(waves, grid.count is not grid.most, begin, loop, pieces, me * own_rows)
        else:
            for number in tiles:
                known = pinned(corner(number)) if order else None
                if known:
                    pieces.load_vectors(vectors, known, me * own_rows, (own_rows, cols))
                with stagger.mine(me):
                    accumulators = multiply(number, me * own_rows)
                place = known or corner(number)
                yield from pieces.of(loop.finish(accumulators), place, me * own_rows, cols)


def _deferred_tiles(
    waves: Waves, is_listed: bool, begin: Callable[[Index], Place], loop: OperandRing, pieces: Pieces, top: Index
) -> Iterator[Piece]:
    """Each trip finishes a tile and starts the next. `begin` gives a tile's corner."""
    acc = cake.empty(f32, cake.fragment(loop.rows, loop.cols))

    def go_on(stores: Sequence[Callable[[], None]], has_more: Scalar | bool) -> None:
        loop.start(acc, top, stores, has_more)
        pieces.restart()

    with cake.when(waves.has_tiles):
        loop.start(acc, top)
        for number in waves:
            place, has_more = begin(number), waves.has_more(number)
            loop.resume(acc, top)
            with pieces.deferring() as stores:
                yield from pieces.of(loop.finish([acc]), place, top, loop.cols)
            if is_listed:
                # The proof cannot tell apart the stores of two branches that data chooses between.
                go_on(stores, has_more)
            else:
                # With a use in each branch, ptxas cannot put off a conversion and keep the float32 sums instead.
                with cake.when(has_more):
                    go_on(stores, True)
                with cake.otherwise():
                    go_on(stores, False)
        # Nothing is running. ptxas cannot tell, and would otherwise wait at the end of every trip.
        cake.wgmma_wait(0)


def _load_stream_k(shares: StreamK, order: TileOrder, loop: OperandRing) -> None:
    for number, first, steps in shares.owned():
        loop.load_steps(pinned(order.corner(number)), first, steps)
    for _, number, first, steps in shares.helped():
        loop.load_steps(pinned(order.corner(number)), first, steps)


def _stream_k_tiles(
    shares: StreamK, order: TileOrder, loop: OperandRing, pieces: Pieces, math_role: Role
) -> Iterator[Piece]:
    with math_role as me, pieces.storing(4 * me + cake.warp(), math_role):
        top = me * loop.rows
        for number, _, steps in shares.owned():
            place, acc = pinned(order.corner(number)), loop.multiply_steps(top, steps)
            shares.gather(acc, number, me)
            yield from pieces.of([(acc, 0)], place, top, loop.cols)
        for slot, _, _, steps in shares.helped():
            shares.publish(loop.multiply_steps(top, steps), slot, me)


def _prefetch(operand: Operand, corner: Place, top: Index, shape: tuple[int, int]) -> None:
    """A warpgroup asks for each 128-byte line of its rows of a tile."""
    line = 128 // operand.tensor.dtype.size
    across = cake.cdiv(shape[1], line)
    for first in range(0, shape[0] * across, 128):
        number = first + cake.thread()
        place = {"m": corner["m"] + top + number // across, "n": corner["n"] + number % across * line}
        operand.tensor.prefetch(operand.at({**corner, **place}))


class _SplitK:
    """Each block of a cluster receives all the blocks' sums for its share of the tile's columns, and adds them."""

    def __init__(self, products: int, tile: tuple[int, int], blocks: int, rank: Index) -> None:
        self._products, self._blocks, self._rank, self.share = products, blocks, rank, tile[1] // blocks
        self._partials = cake.shared(f32, (tile[0], products * self.share), stages=blocks, pad=_PAD, name="partials")
        self.bytes = 4 * blocks * tile[0] * (products * self.share + _PAD)

    def send(self, sums: Sequence[tuple[Tile, int]], top: Index) -> None:
        for peer in range(self._blocks):
            for number, (acc, start) in enumerate(sums):
                columns = acc[:, start + peer * self.share : start + (peer + 1) * self.share]
                self._partials[self._rank].on(peer).store(columns, at=(top, number * self.share))

    def receive(self, top: Index, rows: int) -> list[tuple[Tile, int]]:
        layout = cake.fragment(rows, self._products * self.share)
        first, *others = (self._partials[peer].load(layout, at=(top, 0)) for peer in range(self._blocks))
        total = sum(others, first)
        return [(total, number * self.share) for number in range(self._products)]
