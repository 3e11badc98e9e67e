"""Exact kNN beside FlashLib on the paper's shapes, with sampled queries of every row checked against float64.

    python benchmarks/knn.py [LIST.csv ...] [--every N] [--near SEED] [--recorded] [--output FILE.csv]
    python benchmarks/knn.py --real | --hard | --short [--recorded] [--repeats N]

The default lists are the shapes of the CAKE authors' FlashLib pull requests 15, 16 and 18. A row with Q = M is a
self-search. `--real` takes the data sets of `real_data.py` instead, and `--hard` data that is made to be slow.
`--short` searches both kinds for a few queries, in bf16.
Needs an H100 and `pip install -e '.[torch,bench,sklearn]'`.
"""

import argparse
import csv
import random
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from real_data import SETS

import cake
from cake.kernels import knn
from cake.kernels.knn.contract import KNN, flashlib
from cake.kernels.knn.reference import nearest_rows, search_error
from cake.measure.shapes import ShapeRow, read_shapes
from cake.measure.timing import Timing, measure
from cake.runtime.forking import map_forked

LISTS = [Path(__file__).with_name("shapes") / f"knn_{name}.csv" for name in ("build", "search")]
CHECKED_QUERIES, ROWS_AT_ONCE, TOLERANCE = 4, 40, 1e-5
QUERIES, FEW_QUERIES, NEIGHBOURS = 4096, [1, 16, 128], 10
Named = tuple[str, torch.Tensor]


def nearby(row: ShapeRow, generator: random.Random) -> ShapeRow:
    """Q, M and K each scaled by up to 1.5 either way: a shape that no table was tuned on."""
    q, m, k = (max(1, round(row.shape[dim] * 1.5 ** generator.uniform(-1, 1))) for dim in "QMK")
    q = m if row.shape["Q"] == row.shape["M"] else q
    return ShapeRow(row.line, {**row.shape, "Q": q, "M": m, "K": min(k, m)}, row.dtype)


def inputs(row: ShapeRow, distribution: str) -> tuple[torch.Tensor, torch.Tensor]:
    dtype = getattr(torch, (row.dtype or cake.bf16).storage.name)
    drawn = KNN.inputs[distribution](cake.Draw(row.shape, row.line, "cuda"))
    database = drawn["database"].to(dtype).contiguous()
    return database if row.shape["Q"] == row.shape["M"] else drawn["queries"].to(dtype), database


def error(queries: torch.Tensor, database: torch.Tensor, k: int) -> float:
    distances, indices = knn(queries, database, k)
    some = torch.linspace(0, queries.shape[1] - 1, CHECKED_QUERIES, device="cuda").long()
    wide = queries[:, some].double(), database.double()
    return search_error(*wide, nearest_rows(*wide, k), (distances[:, some].double(), indices[:, some].long()))


def warm(row: ShapeRow, recorded: bool) -> None:
    """Both sides compile for each shape, so many processes fill the caches first."""
    for search in (knn,) if recorded else (knn, flashlib):
        search(*inputs(row, "normal"), row.shape["K"])
    torch.cuda.empty_cache()


def run(rows: list[ShapeRow], recorded: bool) -> Iterator[dict[str, Any]]:
    for first in range(0, len(rows), ROWS_AT_ONCE):
        some, calls, errors = rows[first : first + ROWS_AT_ONCE], {}, []
        for at, row in enumerate(some):
            k, given = row.shape["K"], inputs(row, "normal")
            hard = (inputs(row, name) for name in ("clustered", "duplicated"))
            errors.append(max(error(*each, k) for each in (given, *hard)))
            calls[at, "cake"] = partial(knn, *given, k)
            if not recorded:
                calls[at, "peer"] = partial(flashlib, *given, k)
        times = measure(calls)
        for at, row in enumerate(some):
            timings = compared(times[at, "cake"], times.get((at, "peer")), row.baseline_us)
            yield {**row.shape, **timings, "error": errors[at]}


def summary(results: list[dict[str, Any]]) -> str:
    wrong = sum(not result["error"] < TOLERANCE for result in results)
    parts = [f"{len(results)} rows, {wrong} wrong"]
    for clock, ours, theirs in (("GPU", "gpu_us", "peer_us"), ("wall clock", "wall_us", "peer_wall_us")):
        text = f"{clock} {geometric_mean(result[ours] for result in results):.1f} us"
        if all(result[theirs] for result in results):
            gains = [result[theirs] / result[ours] for result in results]
            text += f", {geometric_mean(gains):.2f}x ({min(gains):.2f}x to {max(gains):.2f}x)"
        parts.append(text)
    return "; ".join(parts)


def side_by_side(
    sets: Iterable[Named], dtypes: list[torch.dtype], counts: list[int], with_peer: bool, repeats: int
) -> None:
    """Evenly spaced rows of each set are searched for, with each type and each count of queries."""
    results, searches = [], {"cake": knn, "peer": flashlib} if with_peer else {"cake": knn}
    for name, rows in sets:
        for dtype in dtypes:
            database, places = rows[None].to(dtype), partial(torch.linspace, 0, len(rows) - 1, device="cuda")
            given = {q: (database[:, places(q).long()], database, NEIGHBOURS) for q in counts}
            calls = {(q, who): partial(search, *given[q]) for q in counts for who, search in searches.items()}
            for call in calls.values():
                call()  # Compiled before `measure` takes the card's lock.
            times = measure(calls, repeats=repeats, warmup=1)
            for q in counts:
                results.append({**compared(times[q, "cake"], times.get((q, "peer"))), "error": error(*given[q])})
                print(f"{name} {tuple(rows.shape)} {dtype}, {q} queries: {results[-1]}", flush=True)
    print(f"{torch.cuda.get_device_name()}: {summary(results)}")


def short_sets() -> Iterator[Named]:
    """The made-up ones have the contract's shape."""
    yield from ((name, SETS[name][0]()) for name in ("fashion", "patches", "pixels"))
    yield from hard_sets(*(int(KNN.shape[dim]) for dim in "MD"))


def hard_sets(m: int = 265860, d: int = 192) -> Iterator[Named]:
    """By default, of the shape of the photograph's patches."""
    draw = cake.Draw({"B": 1, "Q": 1, "M": m, "D": d}, 0, "cuda")
    for name in ("normal", "tight", "near_duplicates"):
        yield name, KNN.inputs[name](draw)["database"][0]
    yield "100 tight clusters", draw.normal(100, d)[draw.integers(100, m)] + 1e-3 * draw.normal(m, d)
    for distinct in (1, 10, 1000):
        yield f"{distinct} distinct rows", draw.normal(distinct, d)[draw.integers(distinct, m)]
    yield "offset of 100", draw.normal(m, d) + 100
    yield "columns from 1e-6 to 1e6", draw.normal(m, d) * torch.logspace(-6, 6, d, device="cuda")


def compared(ours: Timing, peer: Timing | None, recorded_us: float | None = None) -> dict[str, Any]:
    return {
        "gpu_us": round(ours.gpu_us, 2),
        "wall_us": round(ours.wall_us, 1),
        "peer_us": round(peer.gpu_us, 2) if peer else recorded_us,
        "peer_wall_us": peer and round(peer.wall_us, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lists", nargs="*", type=Path, default=LISTS)
    parser.add_argument("--every", type=int, default=1, help="take every N-th row")
    parser.add_argument("--near", type=int, metavar="SEED", help="replace each row by a random shape near it")
    parser.add_argument("--recorded", action="store_true", help="compare with a `peer_us` column, not with FlashLib")
    parser.add_argument("--output", type=Path, help="write every row to this CSV file")
    parser.add_argument("--real", action="store_true", help="search real data sets instead")
    parser.add_argument("--hard", action="store_true", help="search clusters, duplicates and offset data instead")
    parser.add_argument("--short", action="store_true", help="search real and hard data for 1 to 128 queries instead")
    parser.add_argument("--repeats", type=int, default=9, help="timed calls for each data set")
    options = parser.parse_args()
    if options.short:
        return side_by_side(short_sets(), [torch.bfloat16], FEW_QUERIES, not options.recorded, options.repeats)
    if options.real or options.hard:
        sets = hard_sets() if options.hard else ((name, make()) for name, (make, _) in SETS.items())
        return side_by_side(sets, [torch.float32, torch.bfloat16], [QUERIES], not options.recorded, options.repeats)
    results, generator = [], random.Random(options.near)
    lists = {path: read_shapes(path, list("BQMDK"))[:: options.every] for path in options.lists}
    if options.near is not None:
        lists = {path: [nearby(row, generator) for row in rows] for path, rows in lists.items()}
    map_forked(partial(warm, recorded=options.recorded), [row for rows in lists.values() for row in rows])
    for path, rows in lists.items():
        found = list(run(rows, options.recorded))
        print(f"{path.name} on {torch.cuda.get_device_name()}: {summary(found)}", flush=True)
        results += found
    if options.output:
        with options.output.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(results[0]))
            writer.writeheader()
            writer.writerows(results)


if __name__ == "__main__":
    main()
