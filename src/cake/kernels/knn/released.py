"""The passes with the arguments that they took in release 31e5def, for stored copies of its `search` program."""

from cake import Tensor
from cake.kernels.knn import operands
from cake.kernels.knn import rerank as second
from cake.kernels.knn import shortlist as first


def sample_centre(database: Tensor, centre: Tensor) -> None:
    operands.sample_centre(database, centre, None)


def shortlist(
    queries: Tensor, database: Tensor, centre: Tensor | None, keys: Tensor, longest: Tensor | None, **options: object
) -> None:
    first.shortlist(queries, database, centre, None, keys, longest, None, **options)


def rerank(queries: Tensor, database: Tensor, centre: Tensor | None, *rest: Tensor | None, **options: object) -> None:
    second.rerank(queries, database, centre, None, *rest, *[None] * 6, **options)
