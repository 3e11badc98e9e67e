"""The order in which blocks take the tiles of a matrix product."""

import math
from collections.abc import Iterator, Mapping
from typing import Protocol

import cake
from cake import Index, Scalar

Place = Mapping[str, Index]
"""A coordinate, or an extent, for each axis's letter."""
BAND_ELEMENTS = 2048
"""With bands of this height, a wave of large tiles is about square, and so reads the least."""


def rasterize(tile: Index, down: Index, across: Index, band: Index) -> tuple[Index, Index]:
    """The row and column of a tile among `down` x `across`.

    Bands of `band` rows are walked column by column, so that the tiles in flight share their operands in L2.
    """
    if _is_one(across) or _is_one(down):
        return (tile, 0) if _is_one(across) else (0, tile)
    first, inside = tile // (band * across) * band, tile % (band * across)
    height = cake.minimum(band, down - first)
    return first + inside % height, inside // height


def unravel(index: Index, sizes: Place) -> dict[str, Index]:
    """The coordinates of a row-major index."""
    coordinates: dict[str, Index] = dict.fromkeys(sizes, 0)
    letters = [letter for letter, size in sizes.items() if not _is_one(size)]
    for letter in reversed(letters[1:]):
        coordinates[letter], index = index % sizes[letter], index // sizes[letter]
    return coordinates | dict.fromkeys(letters[:1], index)


def _is_one(size: Index) -> bool:
    return isinstance(size, int) and size == 1


class Waves:
    """A run-time loop over a persistent block's tiles."""

    def __init__(self, start: Index, stop: Index, step: Index) -> None:
        self._tiles, self._stop, self._step, self.has_tiles = cake.range(start, stop, step), stop, step, start < stop

    def __iter__(self) -> Iterator[Scalar]:
        return iter(self._tiles)

    def has_more(self, tile: Scalar) -> Scalar:
        """Whether another tile follows this one."""
        following = tile + self._step
        cake.pin(following)
        return following < self._stop


class TileOrder(Protocol):
    """Which tiles there are, and where each lies."""

    count: Index
    most: Index
    """A bound on `count` that is known at launch."""

    def corner(self, tile: Index) -> dict[str, Index]: ...

    def waves(self, cluster: int = 1) -> Waves:
        """Declares a persistent grid."""


def full_waves(order: TileOrder, cluster: int = 1) -> Waves:
    """Declare a persistent grid on every multiprocessor."""
    clusters = cake.maximum(cake.minimum(order.most, cake.sm_count() // cluster), 1)
    return Waves(cake.grid(clusters * cluster) // cluster, order.count, clusters)


def pinned(place: Place) -> dict[str, Index]:
    """A corner that is worked out here and now. Its divisions take hundreds of cycles, and the compiler would otherwise
    repeat them at every load and store."""
    cake.pin(*(each for each in place.values() if isinstance(each, Scalar)))
    return dict(place)


def even_blocks(count: Index, resident: Index) -> Index:
    """The fewest blocks that take `count` tiles in as few waves as all do. Their last wave is as full as the others."""
    return cake.cdiv(count, cake.maximum(cake.cdiv(count, resident), 1))


class TileGrid:
    """Numbers the tiles of a product whose operands have the axes `left` and `right`.

    A batch axis that only one operand has extends the rows or the columns, and is rasterized with them.
    A band is `band` tiles along the axis `raster`.
    """

    def __init__(
        self, left: Place, right: Place, tile: tuple[int, int], band: Index, k_parts: int = 1, raster: str = "m"
    ) -> None:
        self._tile, self._band, self._raster = tile, band, raster
        self._batch = {letter: size for letter, size in left.items() if letter in right and letter != "k"}
        self._batch["K"] = k_parts
        self._down, self._across = (
            {letter: size for letter, size in own.items() if letter not in other and letter != tiled}
            | {tiled: cake.cdiv(own[tiled], extent)}
            for own, other, tiled, extent in ((left, right, "m", tile[0]), (right, left, "n", tile[1]))
        )
        self._rows, self._cols = math.prod(self._down.values()), math.prod(self._across.values())
        self.count: Index = math.prod(self._batch.values()) * self._rows * self._cols
        self.most = self.count

    def corner(self, tile: Index) -> dict[str, Index]:
        """`K` is the number of the tile's part of K."""
        place = unravel(tile, {**self._batch, "tile": self._rows * self._cols})
        if self._raster == "m":
            row, col = rasterize(place.pop("tile"), self._rows, self._cols, self._band)
        else:
            col, row = rasterize(place.pop("tile"), self._cols, self._rows, self._band)
        place |= unravel(row, self._down) | unravel(col, self._across)
        return place | {"m": place["m"] * self._tile[0], "n": place["n"] * self._tile[1]}

    def waves(self, cluster: int = 1) -> Waves:
        clusters = even_blocks(self.count, cake.maximum(cake.sm_count() // cluster, 1))
        return Waves(cake.grid(clusters * cluster) // cluster, self.count, clusters)
