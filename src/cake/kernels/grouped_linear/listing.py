"""The small launch before a grouped product, which lists where each group's rows are."""

from collections.abc import Callable

import cake
from cake import Index, Out, Scalar, Tensor, bf16, f16, i32, i64
from cake.helpers.portable import EVERY_TARGET, follow_previous_launch
from cake.helpers.tile_order import BAND_ELEMENTS, TileOrder, Waves, even_blocks, rasterize
from cake.helpers.wgmma_loop import DEPTH

M, N, E, P, TILES, SMS = cake.dims("M N E P TILES SMS")
Half, Size = cake.OneOf(bf16, f16), cake.OneOf(i32, i64)
_FIELDS = ("e", "m", "n", "end", "readers")
"""A tile's group, its first row, its column among tiles, its group's end, and how many tiles read its weights."""


class Groups:
    """`sizes` of `m` rows, cut to those that there are. If `masked`, each group has an equal share of the rows, and
    uses the first of them. A whole warp calls each method."""

    def __init__(self, sizes: Tensor, m: Index, masked: bool) -> None:
        self._sizes, self._m, self._masked, self.count = sizes, m, masked, sizes.shape[0]
        cake.require(self.count > 0, "there is a group")
        if masked:
            cake.require(m % self.count == 0, "masked groups have equal shares of the rows")
        self.capacity = m // self.count if masked else m

    def size(self, group: Index) -> Scalar:
        return cake.minimum(cake.maximum(self._sizes[group], 0), self.capacity).to(i32)

    def before(self, group: Index, rows: int = 1) -> list[Scalar]:
        """The rows of the earlier groups, and their tiles of `rows` rows."""
        own_rows, own_tiles = cake.var(0, i64), cake.var(0, i64)
        for earlier in cake.range(cake.lane(), group, 32):
            own_rows += self.size(earlier)
            own_tiles += cake.cdiv(self.size(earlier), rows)
        bounds = (own_rows, self._m), (own_tiles, self.most_tiles(rows))
        return [cake.minimum(cake.warp_reduce("add", own), most).to(i32) for own, most in bounds]

    def most_tiles(self, rows: int) -> Index:
        return self._m // rows + self.count

    def span(self, group: Index, rows_before: Scalar) -> tuple[Index, Scalar]:
        start = group * self.capacity if self._masked else rows_before
        return start, start + cake.minimum(self.size(group), self._m - start)


@cake.schedule(target=EVERY_TARGET, dependent=True)
def list_tiles(
    sizes: Tensor[Size, E],
    corners: Out[i32, TILES, len(_FIELDS)],
    counts: Out[i32, SMS, 2],
    out: Out[Half, M, N],
    *,
    tile: tuple[int, int] = (128, 128),
    masked: bool = False,
    run: int = 8,
) -> None:
    """The warps share out the groups and list their tiles, and then clear the rows that no group has.

    `corners` has a row for each multiprocessor in each wave. `counts` has, for each, where its rows stop; and then the
    number of all tiles. A lane clears `run` elements at once.
    """
    (rows, cols), (m, n), sms, team = tile, out.shape, counts.shape[0], cake.role("team", 8)
    groups, warps, across = Groups(sizes, m, masked), team.warps * sms, cake.cdiv(n, cols)
    cake.require(n % run == 0, "rows hold whole runs")
    block = cake.grid(sms)

    with team:
        follow_previous_launch()
        me = block * team.warps + cake.warp()
        used_rows, all_down = groups.before(groups.count, rows)
        tiles, is_persistent = all_down * across, "wgmma" in cake.target().features
        blocks = cake.maximum(even_blocks(tiles, sms), 1) if is_persistent else sms
        with cake.leader():
            counts[block, 0] = block + sms * cake.where(block < blocks, cake.cdiv(tiles - block, blocks), 0)
            counts[block, 1] = tiles

        cake.assume_disjoint(corners, "each group's tiles follow those of the earlier groups")
        cake.assume_written(corners, "`counts` says which tiles were listed")
        sharers = cake.maximum(warps // groups.count, 1)
        for job in cake.range(me, groups.count * sharers, warps):
            group = job // sharers
            rows_before, above = groups.before(group, rows)
            start, end = groups.span(group, rows_before)
            down = cake.minimum(cake.cdiv(groups.size(group), rows), all_down - above)
            for own in cake.range(job % sharers * 32 + cake.lane(), down * across, 32 * sharers):
                (row, col), number = rasterize(own, down, across, BAND_ELEMENTS // rows), above * across + own
                corner = group, start + cake.minimum(row * rows, m - start), col, end, down
                for field, value in enumerate(corner):
                    corners[number // blocks * sms + number % blocks, field] = value

        zeros = cake.zeros(out.dtype, cake.blocked(1, 256, run=run, warps=1))
        for row in cake.range(me, m, warps):
            with cake.when(
                row % groups.capacity >= groups.size(row // groups.capacity) if masked else row >= used_rows
            ):
                for col in cake.range(0, n, 256):
                    out.store(zeros, at=(row, col))


def list_row_tiles(
    sizes: Tensor, out: Tensor, tile: tuple[int, int], masked: bool, aligned: bool, together: int = 1
) -> Callable[[], TileOrder]:
    """In a program: launch `list_tiles`. A later launch gets its order of tiles by calling what this returns.

    Its grid is then whole clusters of `together` blocks.
    """
    most, sms = (
        Groups(sizes, out.shape[0], masked).most_tiles(tile[0]) * cake.cdiv(out.shape[1], tile[1]),
        cake.sm_count(),
    )
    corners, counts = cake.scratch(i32, (most + sms, len(_FIELDS)), "corners"), cake.scratch(i32, (sms, 2), "counts")
    list_tiles(sizes, corners, counts, out, tile=tile, masked=masked, run=8 if aligned else 1)
    return lambda: _ListedTiles(corners, counts, out, most, tile[1], together)


class _ListedTiles:
    def __init__(self, corners: Tensor, counts: Tensor, out: Tensor, most: Index, cols: int, together: int) -> None:
        self._cols, self._together = cols, together
        self._corners, self._counts, self._out, self.most = corners, counts, out, most
        self.count: Index = counts[0, 1]

    def waves(self, cluster: int = 1) -> Waves:
        cake.require(cluster == 1, "listed tiles are not shared by clusters")
        block = cake.grid(cake.cdiv(cake.minimum(self.most, cake.sm_count()), self._together) * self._together)
        stop = self._counts[block, 0] if self._together == 1 else self._counts.load(at=(block, 0))
        return Waves(block, stop, cake.sm_count())

    def corner(self, tile: Index) -> dict[str, Index]:
        cake.assume_disjoint(self._out, "the listed tiles do not overlap")
        cake.assume_written(self._out, "each row is in listed tiles, or was cleared")
        place: dict[str, Index] = {letter: self._corners[tile, field] for field, letter in enumerate(_FIELDS)}
        return place | {"n": place["n"] * self._cols, "K": 0}


@cake.schedule(target=EVERY_TARGET, dependent=True)
def list_spans(
    sizes: Tensor[Size, E], x: cake.Strided[Tensor[Half, M, N]], spans: Out[i32, P, E, 2], *, masked: bool = False
) -> None:
    """For each of P parts of each group's rows of `x`, its first row, and the row after its last."""
    team, groups = cake.role("team", 1), Groups(sizes, x.shape[0], masked)
    group = cake.grid(groups.count)
    with team:
        follow_previous_launch()
        start, end = groups.span(group, groups.before(group)[0])
        length = cake.cdiv(cake.cdiv(end - start, DEPTH), spans.shape[0]).to(i64) * DEPTH
        for part in cake.range(cake.lane(), spans.shape[0], 32):
            for side in range(2):
                spans[part, group, side] = cake.minimum(start + (part + side) * length, end).to(i32)
