"""The points that the screen left in doubt, in groups of eight. Those with the same candidates are put together."""

from collections.abc import Iterator

import cake
from cake import Index, InOut, Out, Scalar, Tensor, i32, u32
from cake.helpers.portable import EVERY_TARGET, follow_previous_launch
from cake.kernels.kmeans.candidates import MANY, TILE, UNSCREENED, column_of
from cake.kernels.kmeans.doubts import when_given_up

B, N, SLOTS = cake.dims("B N S")
GROUP, CHUNK = 8, 2048
ROUND = 16
"""A group's candidates are measured so many at a time."""


@cake.schedule(target=EVERY_TARGET, name="kmeans-collect-doubts", dependent=True)
def collect_doubts(
    labels: Tensor[i32, B, N], groups: InOut[i32, 1], doubts: Out[i32, SLOTS], doubtful: Tensor[i32, 2] | None
) -> None:
    """Append a chunk's points in doubt, as `batch * N + row`, bucketed by their negative labels.

    A bucket that fills a group has groups of its own, and the smaller ones share. -1 pads a group. The order varies
    from run to run, and no label depends on it.
    """
    (batches, n), team = labels.shape, cake.role("collect", warps=16)
    buckets, by_warp, claimed = cake.shared(i32, team.threads), cake.shared(i32, team.warps), cake.shared(i32, 1)
    block = cake.grid(batches * cake.cdiv(n, CHUNK))
    follow_previous_launch()
    with team, when_given_up(doubtful):
        cake.assume_disjoint(doubts, "each point's place comes from atomic counters")
        batch, first = block // cake.cdiv(n, CHUNK), block % cake.cdiv(n, CHUNK) * CHUNK
        found = [*labels.load(cake.blocked(1, CHUNK, across=team.threads), at=(batch, first)).regs]
        buckets[cake.thread()] = 0
        team.sync()
        ranks = [cake.var(0) for _ in found]
        for label, rank in zip(found, ranks, strict=True):
            with cake.when(label < 0):
                rank.set(buckets.atomic("add", 1, at=label % team.threads, fetch=True))
        team.sync()

        # One scan places both kinds of bucket: the large in the high half of a word, and the small in the low.
        size = buckets[cake.thread()]
        is_large, padding = size >= GROUP, -size % GROUP
        room = cake.where(is_large, size + padding << 16, size)
        through = cake.warp_scan("add", room)
        with cake.when(cake.lane() == 31):
            by_warp[cake.warp()] = through
        team.sync()
        rooms = by_warp.load(cake.private(team.warps))
        whole = rooms.sum(axis=1).regs[0]
        before = cake.where(cake.col_index(rooms.layout) < cake.warp(), rooms, 0).sum(axis=1).regs[0] + through - room
        start = cake.where(is_large, before >> 16, (whole >> 16) + (before & 0xFFFF))
        used = (whole >> 16) + (whole & 0xFFFF)
        buckets[cake.thread()] = start
        with cake.leader():
            claimed[0] = GROUP * groups.atomic("add", cake.cdiv(used, GROUP), at=0, mask=used > 0, fetch=True)
        team.sync()

        for nth, (label, rank) in enumerate(zip(found, ranks, strict=True)):
            point = batch * n + first + nth * team.threads + cake.thread()
            doubts.store(point, at=claimed[0] + buckets[label % team.threads] + rank, mask=label < 0)
        for nth in cake.range(cake.where(is_large, padding, 0)):
            doubts[claimed[0] + start + size + nth] = -1
        doubts.store(-1, at=claimed[0] + used + cake.thread(), mask=cake.thread() < -used % GROUP)


def nth_set_bit(word: Scalar, through: Scalar, nth: Scalar) -> tuple[Scalar, Scalar]:
    """The lane and the bit of the warp's `nth` set bit, where `through` is the inclusive scan of the words' counts."""
    lane, bit = cake.var(0), cake.var(0)
    for step in (16, 8, 4, 2, 1):
        lane += cake.where(cake.shuffle(through, lane=lane + step - 1) <= nth, step, 0)
    word = cake.shuffle(word, lane=lane)
    later = cake.shuffle(through, lane=lane) - nth
    for step in (16, 8, 4, 2, 1):
        bit += cake.where(cake.popcount(word >> (bit + step).bitcast(u32)) >= later, step, 0)
    return lane, bit


class DoubtGroup:
    """A warp's group. Each lane has point `lane % 8` as `row`; a padded place repeats the first point."""

    def __init__(self, point: Scalar, x: Tensor, labels: Tensor, masks: Tensor, k: Index) -> None:
        (_, n, d), first, line = x.shape, cake.shuffle(point, lane=0), 128 // x.dtype.size
        self.is_padding, self.batch = point < 0, cake.var(first // n)
        self.row = cake.var(cake.where(self.is_padding, first, point) - self.batch * n)
        code = labels[self.batch, self.row]
        for col in cake.range(cake.lane() // GROUP * line, d, 4 * line):  # Else each step along a row waits for DRAM.
            x.prefetch((self.batch, self.row, col))
        self.rows = [cake.shuffle(self.row, lane=nth) for nth in range(GROUP)]
        self.candidate = (-1 - code) % MANY
        self._masks, self._k, self._unscreened = masks, k, cake.ballot(code == UNSCREENED) != 0
        alike = cake.ballot((code != cake.shuffle(code, lane=0)) | (-1 - code < MANY)) == 0
        self.is_crowded = alike & ~self._unscreened
        """Whether all its points have many candidates, and `candidate` in common."""

    def rounds(self) -> Iterator[Scalar]:
        """A run-time loop over the candidates of any of its points. Each lane gets number `lane % 16`, or -1."""
        lane, tiles = cake.lane(), cake.cdiv(self._k, TILE)
        first_tiles = [cake.shuffle(self.candidate // TILE, lane=nth) for nth in range(GROUP)]
        for base in cake.range(0, tiles, 8):
            tile = base + lane // 4
            word = cake.var(cake.where(self._unscreened & (tile < tiles), -1, 0))
            for row, first_tile in zip(self.rows, first_tiles, strict=True):
                word |= self._masks.load(
                    at=(self.batch, tile, row, lane % 4), mask=(tile >= first_tile) & (tile < tiles)
                )
            through = cake.warp_scan("add", cake.popcount(word))
            count = cake.shuffle(through, lane=31)
            for done in cake.range(0, count, ROUND):
                nth = done + lane % ROUND
                owner, bit = nth_set_bit(word.bitcast(u32), through, nth)
                col = (base + owner // 4) * TILE + column_of(bit, owner)
                yield cake.where((nth < count) & (col < self._k), col, -1)
