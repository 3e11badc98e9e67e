"""k-means beside FlashLib and flash-kmeans: assign on the paper's 124 shapes and on unseen ones, and a Lloyd iteration.

    python benchmarks/kmeans.py [shapes] [unseen] [iteration] [--peer NAME] [--alone DATA ...] [--json FILE]

Needs an H100 and `pip install -e '.[torch,bench]'`. The shapes are those of the CAKE authors' pull requests 15, 16 and
18 to FlashLib. The peers' times include the centroids' norms, and flash-kmeans is given those of the points.
"""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import truediv
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from cake.dispatch.table import Shape
from cake.evolve.generalize.shapes import draw_shapes
from cake.kernels import kmeans, kmeans_assign
from cake.kernels.kmeans.contract import KMEANS_ASSIGN, flashlib
from cake.kernels.kmeans.op import ASSIGN
from cake.measure.shapes import read_shapes
from cake.measure.timing import host_time, measure
from cake.runtime.forking import map_forked

LISTED = [row.shape for row in read_shapes(Path(__file__).parent / "shapes/kmeans.csv", ASSIGN.contract.dimensions)]
PEERS = ["FlashLib", "flash-kmeans"]
LARGE = {"B": 32, "N": 65536, "K": 1024, "D": 128}


def unseen_shapes(count: int) -> list[Shape]:
    """Near the listed ones, by a seed that tuning never uses. N and K are multiples of 128, as they are there."""
    drawn = draw_shapes(ASSIGN.on("sm_90a"), count, "benchmark", around=LISTED, unlike=LISTED)
    return [{**shape, **{dim: -(-shape[dim] // 128) * 128 for dim in "NK"}} for shape in drawn]


def inputs(shape: Shape, distribution: str = "normal") -> tuple[torch.Tensor, torch.Tensor]:
    drawn = KMEANS_ASSIGN.draw(distribution, shape, 0, "cuda")
    return drawn["x"], drawn["centroids"]


def contenders(shape: Shape) -> dict[str, Callable[[], Any]]:
    from flash_kmeans.assign_euclid_triton import euclid_assign_triton as flash_kmeans_assign

    x, centroids = inputs(shape)
    squares = x.float().square().sum(-1)
    calls = {
        "cake": lambda: kmeans_assign(x, centroids),
        "FlashLib": lambda: flashlib(x, centroids),
        "flash-kmeans": lambda: flash_kmeans_assign(x, centroids, squares),
    }
    return {who: calls[who] for who in ("cake", *PEERS)}


def warm(shape: Shape) -> None:
    """Triton compiles each shape anew, so many processes fill the caches first."""
    for call in contenders(shape).values():
        call()


def worst_excess(shape: Shape, distribution: str) -> float:
    """By how much of itself the least squared distance is exceeded by that of any label."""
    x, centroids = inputs(shape, distribution)
    labels = kmeans_assign(x, centroids).long()
    distances = torch.cdist(x.double(), centroids.double()).square()
    return float((distances.gather(-1, labels[..., None])[..., 0] / distances.amin(-1)).max()) - 1


def compare(name: str, shapes: Sequence[Shape]) -> Iterator[dict[str, Any]]:
    calls = {(at, who): call for at, shape in enumerate(shapes) for who, call in contenders(shape).items()}
    timings, rows = measure(calls, warmup=1), []
    for at, shape in enumerate(shapes):
        ours, *peers = (timings[at, who] for who in ("cake", *PEERS))
        times = {
            "us": ours.gpu_us,
            "peer_us": min(peer.gpu_us for peer in peers),
            "wall_us": ours.wall_us,
            "peer_wall_us": min(peer.wall_us for peer in peers),
        }
        excess = max(worst_excess(shape, each) for each in ("normal", "crowded", "duplicated"))
        rows.append({"list": name, **shape, **times, "excess": excess, "card": ours.card})
    gains = [row["peer_us"] / row["us"] for row in rows]
    mean = {key: geometric_mean(row[key] for row in rows) for key in ("us", "peer_us", "wall_us", "peer_wall_us")}
    print(
        f"{len(rows)} {name} shapes on {rows[0]['card']}: {mean['us']:.1f} us against {mean['peer_us']:.1f}, "
        f"{geometric_mean(gains):.2f}x (from {min(gains):.2f}x to {max(gains):.1f}x); wall clock {mean['wall_us']:.1f} "
        f"against {mean['peer_wall_us']:.1f}, {mean['peer_wall_us'] / mean['wall_us']:.2f}x; on random, clustered and "
        f"duplicated data no label is farther than the nearest by over {max(row['excess'] for row in rows):.1e}"
    )
    yield from rows


def alone(distributions: Sequence[str]) -> Iterator[dict[str, Any]]:
    """The listed shapes on these kinds of data, with no peer to compile."""
    first: list[float] = []
    for distribution in distributions:
        calls = {at: partial(kmeans_assign, *inputs(shape, distribution)) for at, shape in enumerate(LISTED)}
        timings = [*measure(calls, repeats=3 if first else 9, warmup=1).values()]
        times = [timing.gpu_us for timing in timings]
        first = first or times
        print(
            f"{len(LISTED)} listed shapes, {distribution}, on {timings[0].card}: {geometric_mean(times):.2f} us; "
            f"at worst {max(map(truediv, times, first)):.1f} times as long as {distributions[0]}"
        )
        yield from ({"data": distribution, **shape, "us": us} for shape, us in zip(LISTED, times, strict=True))


def iteration() -> None:
    """What the second and third iterations each add to a run that starts from points of the data."""
    from flashlib.primitives.kmeans.triton.update import triton_lloyd_centroid_step_euclid as flashlib_update

    x, _ = inputs(LARGE)
    start = x[:, : LARGE["K"]].contiguous()

    def theirs(count: int) -> None:
        centroids = start
        for _ in range(count):
            centroids = flashlib_update(x, flashlib(x, centroids), centroids)[0]
        flashlib(x, centroids)

    def ours(count: int) -> None:
        kmeans(x, LARGE["K"], init=start, max_iter=count, tol=0)

    calls = {(run, count): lambda run=run, count=count: run(count) for count in (1, 3) for run in (ours, theirs)}
    timings = measure(calls, warmup=1)
    cake_us, peer_us = ((timings[run, 3].gpu_us - timings[run, 1].gpu_us) / 2 for run in (ours, theirs))
    print(
        f"one Lloyd iteration at {LARGE}: {cake_us:.0f} us against FlashLib's {peer_us:.0f}, {peer_us / cake_us:.2f}x"
    )
    print("by kernel, for three iterations:", {name: round(us) for name, us in timings[ours, 3].kernels_us.items()})
    few = x[:1, :256], start[:1, :256]
    print(f"a cached call of kmeans_assign takes {host_time(lambda: kmeans_assign(*few)):.1f} us on the host")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["shapes", "unseen", "iteration"])
    parser.add_argument("--unseen", type=int, default=40, help="how many unseen shapes")
    parser.add_argument("--json", type=Path, help="where to write every row")
    parser.add_argument("--peer", choices=PEERS, help="only this one, which halves Triton's compiling")
    parser.add_argument("--alone", nargs="+", choices=KMEANS_ASSIGN.inputs, help="only time the listed shapes")
    options = parser.parse_args()
    PEERS[:] = [options.peer] if options.peer else PEERS
    if options.alone:
        options.parts, rows = [], [*alone(options.alone)]
    else:
        lists = {"shapes": ("listed", LISTED), "unseen": ("unseen", unseen_shapes(options.unseen))}
        chosen = [lists[part] for part in options.parts if part in lists]
        map_forked(warm, [shape for _, shapes in chosen for shape in shapes])
        rows = [row for name, shapes in chosen for row in compare(name, shapes)]
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    if "iteration" in options.parts:
        iteration()


if __name__ == "__main__":
    main()
