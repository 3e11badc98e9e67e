"""The ways to spread a group's rows over threads, with the most promising first."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cake.frontends.accesses import accesses, heavy, slab_tensors, staged_tensors, varying_data, width
from cake.frontends.graph import Graph
from cake.frontends.indexing import Variable
from cake.frontends.lowering import levels, nodes_of, online
from cake.frontends.partition import Group
from cake.frontends.reductions import LONGEST_IN_BLOCK
from cake.frontends.sizes import names_of
from cake.targets import Target

SMALLEST_FOR_SLABS = 1 << 16
"""With fewer elements, the time is that of the launch."""


@dataclass(frozen=True)
class Tiling:
    title: str
    tunables: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    held: bool = True
    """A row stays in registers. Otherwise each pass over it is a loop."""
    online: bool = False
    cluster: int = 1
    staged: bool = False
    """The loops read a copy of the row in shared memory."""
    blocks_per_sm: int = 1
    slabs: bool = False
    """Each block moves its short rows together, through shared memory."""


def tilings(graph: Graph, group: Group, target: Target) -> list[Tiling]:
    if group.transposed:
        return list(_down_columns(graph, group, target))
    if nodes_of("scan", group.values):
        return [
            Tiling(
                f"a warp scans each {'stretch' if group.share else 'row'}",
                {"lanes": [32], "runs": [4, 2, 8]},
                held=False,
            )
        ]
    direct = _AlongRows(graph, group, target).ranked() if group.collectives else [_elementwise(graph, group)]
    return [*_through_slabs(graph, group), *direct]


def _through_slabs(graph: Graph, group: Group) -> list[Tiling]:
    tensors = slab_tensors(graph, group)
    if not tensors or graph.size(tensors[0].shape) < SMALLEST_FOR_SLABS:
        return []
    if len(heavy(graph, group, group.columns[0])) > 3 * len(tensors):  # The few lanes of a row would gather the rest.
        return []
    length, read = graph.size(group.columns[0].extent), sum(tensor in group.reads for tensor in tensors)
    fewest = _power_of_two(-(-length * max(read, 1) // 32))
    row_bytes = length * sum(tensor.dtype.size for tensor in tensors)
    lanes = [n for n in (fewest, 2 * fewest) if n <= 8 and 128 // n * row_bytes <= 48 * 1024]
    return [Tiling("short rows through shared memory", {"lanes": lanes}, slabs=True)] if lanes else []


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _lanes(runs: int, each: Sequence[int], least: int = 1) -> list[int]:
    """Thread counts that cover this many runs with about `each` of them a thread."""
    counts = [-(-runs // max(1, share)) for share in each]
    fitted = [_power_of_two(count) if count <= 32 else min(-(-count // 32) * 32, 1024) for count in counts]
    return list(dict.fromkeys(max(count, least) for count in fitted))


def _fewest_lanes(graph: Graph, group: Group, along: Variable) -> int:
    """Enough for the leftover columns of an unaligned row, and for a row's accesses to fill whole sectors."""
    if not all(width(graph, group, each).aligned for each in group.columns):
        return 16
    run, length = width(graph, group, along).run, graph.size(along.extent)
    is_contiguous = any(each.offset.run(along, 1) == 0 for each in heavy(graph, group, along))
    wanted = 16 // run**2 if any(store.along for store in group.stores) else 4 // run
    return min(max(2, wanted), _power_of_two(-(-length // (4 * run)))) if is_contiguous else 1


def _elementwise(graph: Graph, group: Group) -> Tiling:
    if not group.columns:
        return Tiling("elementwise", {"lanes": [1]})
    along = max(group.columns, key=lambda each: graph.size(each.extent))
    run, aligned = width(graph, group, along)
    moved = heavy(graph, group, along)
    if group.row.extent != 1 and any(each.offset.run(along, 1) == 1 != each.offset.run(group.row, 1) for each in moved):
        return Tiling(
            "transposing tiles", {"lanes": [4, 8] if aligned else [16], "runs": [2, 1, 4], "threads": [256, 128, 512]}
        )
    runs = [max(1, elements // run) for elements in ((16, 8, 32) if len(moved) <= 2 else (8, 16, 32))]
    varying = [x for x in accesses(group) if along in x.offset.variables or varying_data(group, x.offset, along)]
    if len(moved) > 6 or len(varying) > len(moved) + 3:
        runs = list(dict.fromkeys(max(1, each // 2) for each in runs))
    count = graph.size(along.extent) // run
    if count > 256 * runs[0] or names_of(along.extent):
        return Tiling("elementwise", {"lanes": [256, 128], "runs": runs})
    lanes = _lanes(count, runs, _fewest_lanes(graph, group, along))
    if run == 1 and count > 16 and lanes[0] < 32:  # A warp that gathers from one row touches the fewest cache lines.
        lanes = [32, *lanes[:2]]
    return Tiling("elementwise", {"lanes": list(dict.fromkeys(lanes))})


class _AlongRows:
    """The tilings of a group that reduces along its rows."""

    def __init__(self, graph: Graph, group: Group, target: Target) -> None:
        self.group, self.target = group, target
        along = max(group.columns, key=lambda each: graph.size(each.extent))
        self.rows, self.length = graph.size(group.row.extent), graph.size(along.extent)
        self.run = width(graph, group, along).run
        read = [each for each in heavy(graph, group, along) if each.tensor not in group.writes]
        self.tiles = max(1, len(read))
        self.row_bytes = max(1, self.length * sum(each.tensor.dtype.size for each in read))
        self.staged = staged_tensors(graph, group)
        self.fewest_lanes = _fewest_lanes(graph, group, along)
        joint = online(group.values)
        self.has_online = joint != group.values
        self.passes = max(levels(joint)[x] + bool(store.along) for x, store in zip(joint, group.stores, strict=True))

    def ranked(self) -> list[Tiling]:
        if self.group.blocks:
            return [self._across_rows(self.group.blocks)]
        if self.group.parts > 1:
            return [self._looped(1)]
        sizes = [n for n in (1, 2, 4, 8) if n <= self.target.max_cluster and (n == 1 or self.length >= 4096 * n)]
        if self.length > LONGEST_IN_BLOCK:
            sizes = [n for n in sizes if self.rows * n >= self.target.sm_count] or sizes[-1:]
        looped = [self._looped(sizes[0])]
        if any(names_of(each.extent) for each in self.group.columns):
            return looped
        fitting = [n for n in sizes if self.length * self.tiles <= LONGEST_IN_BLOCK * n][:1]
        held = [self._held(n, is_online) for n in fitting for is_online in sorted({False, self.has_online})]
        if self.passes == 1:
            return looped + held * (fitting == [1]) if self.length > 4096 else held + looped
        staged = [tiling for n in sizes if (tiling := self._staged(n))]
        staged.sort(key=lambda tiling: max(self.row_bytes // tiling.cluster, self.target.shared_bytes // 3))
        is_latency_bound = self.rows < self.target.sm_count
        if held and (is_latency_bound or self.length <= 4096 or self.length * self.tiles <= LONGEST_IN_BLOCK // 2):
            return held + staged[:1] + looped
        return staged[:2] + (held[:1] + looped if fitting == [1] else looped + held[:1])

    def _ahead(self) -> list[int]:
        """Distances for prefetching that keep a few megabytes on their way to L2."""
        ahead = [max(1, (megabytes << 20) // self.row_bytes) for megabytes in (4, 8)]
        return [*dict.fromkeys(ahead), 0] if self.passes > 1 and self.length >= 512 else [0]

    def _held_lanes(self, cluster: int) -> list[int]:
        share = self.length // cluster
        elements = (32, 16) if (512 < share <= 1024 and self.tiles == 1) or share > 4096 else (16, 32, 8)
        least = 32 if cluster > 1 or self.group.blocks else self.fewest_lanes
        runs = max(1, share // self.run)
        lanes = _lanes(runs, [each // self.run for each in elements], least)
        return sorted(lanes, key=lambda count: -runs % count > runs / 4)  # Those that leave few slots empty are first.

    def _held(self, cluster: int, is_online: bool) -> Tiling:
        lanes = self._held_lanes(cluster)
        where = f"a cluster of {cluster}" if cluster > 1 else "part of a warp" if lanes[0] < 32 else "registers"
        tunables = {"lanes": lanes, "rows_ahead": self._ahead()}
        return Tiling(f"a row in {where}{', online' * is_online}", tunables, True, is_online, cluster)

    def _across_rows(self, blocks: int) -> Tiling:
        resident = max(1, blocks // self.target.sm_count)
        lanes = _lanes(self.length // self.run, [n // self.run for n in (16, 8)], 32)
        lanes = [n for n in lanes if n * resident <= 1024] or lanes[:1]
        tunables: dict[str, list[Any]] = {"lanes": lanes, "rows_ahead": [blocks, 0], "streaming": [False, True]}
        return Tiling("column sums with the rows", tunables, blocks_per_sm=resident)

    def _runs(self) -> list[int]:
        is_small = self.rows < self.target.sm_count and self.length < 4096
        elements = (8, 16) if is_small else (32, 16)
        return list(dict.fromkeys(max(1, n // self.run // min(self.tiles, 2)) for n in elements))

    def _staged(self, cluster: int) -> Tiling | None:
        share = self.length // cluster
        lanes = [256, 512, 128] if share > 16384 else [128, 256]
        padded = share + max(lanes) * max(self._runs()) * self.run
        needed = padded * sum(tensor.dtype.size for tensor in self.staged)
        if not self.staged or share < 4096 or needed > self.target.shared_bytes - 1024:
            return None
        title = "a row in shared memory" + f" across a cluster of {cluster}" * (cluster > 1)
        tunables = {"lanes": lanes, "runs": self._runs()[::-1], "rows_ahead": [self._ahead()[0], 0]}
        return Tiling(title, tunables, False, True, cluster, staged=True)

    def _looped(self, cluster: int) -> Tiling:
        blocks_per_sm = self.rows * cluster * self.group.parts / self.target.sm_count
        lanes = [128, 256] if blocks_per_sm >= 16 else [256, 512, 128] if blocks_per_sm >= 4 else [512, 1024, 256]
        if self.passes > 1 and self.row_bytes >= 1 << 16:
            # Few rows at a time, so that later passes find them in L2. Large clusters of large blocks leave SMs idle.
            lanes = [1024, 512] if cluster < 8 else [512, 1024]
        elif self.length < 4096:
            shares = [max(1, n // self.run) for n in ((64, 16) if blocks_per_sm >= 1 else (8, 16))]
            lanes = _lanes(self.length // self.run, shares, 32 if cluster > 1 else self.fewest_lanes)
        title = "one pass" if self.passes == 1 else f"{self.passes} passes"
        title += f" by a cluster of {cluster}" * (cluster > 1) + ", online" * self.has_online
        hints = [True, False] if self.passes > 1 else [False, True]
        return Tiling(title, {"lanes": lanes, "runs": self._runs(), "streaming": hints}, False, True, cluster)


def _down_columns(graph: Graph, group: Group, target: Target) -> Iterator[Tiling]:
    run = width(graph, group, group.row).run
    runs = max(1, 4 // run)
    lanes = -(-graph.size(group.row.extent) // (run * runs))
    depth = max(graph.size(each.extent) for each in group.columns) // group.parts
    threads_per_sm, is_forced = lanes * group.parts // target.sm_count, nodes_of("scan", group.values) or depth <= 8
    if is_forced or (depth <= 64 and threads_per_sm >= 512):
        yield Tiling("a thread for each column", {"across": [128, 32], "down": [1], "runs": [runs]}, False, True)
    if is_forced:
        return
    # The widest strips that still give every multiprocessor several blocks; narrower ones stay in L2 between passes.
    twice = any(store.along for store in group.stores)
    widths = (
        (32, 8)
        if (threads_per_sm >= 128 or (group.parts > 1 and lanes >= 32)) and not twice
        else (8, 32)
        if threads_per_sm >= 4
        else (2, 8)
    )
    for across in dict.fromkeys(min(each, _power_of_two(lanes)) for each in widths):
        most = _power_of_two(depth // 4)
        downs = [max(32 // across, min(threads // across, most)) for threads in (256, 512, 128, 64)]
        # Merging the lines costs each thread as much as many rows do, so fewer come first if they fill the GPU.
        few = [down for down in downs if depth >= 24 * down and threads_per_sm * down >= 512]
        chosen = list(dict.fromkeys([*few[:1], *downs[:3]] if depth >= 24 * downs[0] else [*few, *downs]))[:3]
        tunables: dict[str, list[Any]] = {"across": [across], "down": chosen, "runs": [runs]}
        if twice:  # With more lines, fewer strips are under way, and the second pass finds them in L2.
            tunables |= {"down": list(dict.fromkeys([downs[0], *chosen, downs[2]])), "streaming": [False, True]}
        yield Tiling(f"strips of {across * runs * run} columns", tunables, False, True)
