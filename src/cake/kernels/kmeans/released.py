"""How release 31e5def tracked doubtful points, for stored copies of its fused assign."""

import cake
from cake import Index, Layout, Scalar, Tensor, Tile, f32, i32
from cake.kernels.kmeans.exact import Values, nearest_by_warp

STRIPES = 16
SEVERAL = 1 << STRIPES


def stripe_bit(centroid: Index) -> Index:
    return 1 << centroid // 128 % STRIPES


def joined(best: Values, suspects: Values, score: Values, its_suspects: Values, margin: Values) -> Values:
    """Where the winner of two contests may lie: a `stripe_bit` for each contender, and `SEVERAL` if it has a rival."""
    clear = cake.where(score > best, its_suspects, suspects)
    return cake.where(abs(score - best) <= margin, suspects | its_suspects | SEVERAL, clear)


class Contest:
    """A running argmax that also remembers where there are scores too close to the best to be told from it."""

    def __init__(self, layout: Layout) -> None:
        self._argmax = cake.RunningArgmax(layout)
        self._suspects = cake.zeros(i32, self._argmax.best.layout)

    def update(self, scores: Tile, first_col: Index, margin: Tile, matters_from: Tile) -> None:
        top, narrow = scores.fold("max", 1, chains=2), scores.layout.resized(1, 8)
        here = cake.full(i32, top.layout, stripe_bit(first_col))
        first_row, second_row = (top > matters_from).regs
        with cake.when(cake.ballot(first_row | second_row) != 0, rare=True):
            floor, close = (top - margin).relabel(narrow.with_extent(1, "partial")), cake.zeros(f32, narrow)
            for col in range(0, scores.shape[1], 8):
                close.set(cake.where(scores[:, col : col + 8] >= floor.broadcast_to(narrow), close + 1, close))
            here |= cake.where(close.fold("add", 1).relabel(top.layout) > 1, SEVERAL, 0)
        self._suspects.set(joined(self._argmax.best, self._suspects, top, here, margin))
        self._argmax.update(scores, first_col, chains=2)

    def result(self, margin: Tile) -> tuple[Tile, Tile, Tile]:
        """Each row's best score, its column, and its suspects."""
        best, suspects = self._argmax.best, self._suspects
        for bit in (1, 2):
            other = cake.shuffle(best, xor=bit)
            suspects = joined(best, suspects, other, cake.shuffle(suspects, xor=bit), margin)
            best = cake.maximum(best, other)
        return *self._argmax.result(), suspects


def settle(
    x: Tensor, centroids: Tensor, batch: Index, row: Scalar, guess: Scalar, suspects: Scalar, metric: str
) -> Scalar:
    """Each lane's label. For a lane with several suspects, the whole warp searches again."""
    label, pending = cake.var(guess), cake.var(cake.ballot((suspects & SEVERAL != 0) & (row < x.shape[1])))
    for _ in cake.repeat_while(lambda: pending != 0):
        owner, span = 31 - cake.leading_zeros(pending), (0, centroids.shape[1])
        (exact,) = nearest_by_warp(x, centroids, span, batch, [cake.shuffle(row, lane=owner)], metric)
        label.set(cake.where(cake.lane() == owner, exact, label))
        pending.set(pending & cake.ballot(cake.lane() < owner))
    return label
