"""Dense, packed and paged attention as programs: each views its tensors as [B, H, T, D], and launches a kernel."""

from dataclasses import dataclass, replace
from typing import cast

import cake
from cake import Index, Out, Scalar, Strided, Tensor, bf16, boolean, e4m3, f16, f32, i32, i64, tune
from cake.helpers.portable import EVERY_TARGET, follow_previous_launch
from cake.kernels.attention import decode, hopper, mma, short
from cake.kernels.attention.hopper import EXAMPLE, B, D, G, H, Half, S, T
from cake.kernels.attention.problem import LOWER_RIGHT, Problem, padded

DV, N, PAGES, PAGE, WIDTH = cake.dims("DV N PAGES PAGE WIDTH")
Bias, Cached = cake.OneOf(boolean, bf16, f16, f32), cake.OneOf(bf16, f16, e4m3)
Offset, KeyOffset, Page, Length = (cake.OneOf(i32, i64) for _ in range(4))
KEYS_WORTH_A_CTA, KEYS_OF_A_RAGGED_PART, MOST_WAVES = 128, 1024, 16


@dataclass(frozen=True)
class Tiling:
    """`kernel` is `wgmma`, `mma`, `split`, `decode` or `short`. The other fields are that kernel's arguments."""

    kernel: str
    stages: int = 2
    keys: int = 128
    take_turns: bool = True
    warpgroups: int = 2
    paired: bool = True
    staged: bool = False
    warps: int = 8
    key_warps: int = 1
    copies: str | None = None
    pack: int = 1
    strips: int = 1
    few_rows: bool = False
    rows: int = 16
    blocks: int = 1


def launch(problem: Problem, tiling: Tiling) -> None:
    if tiling.kernel == "decode":
        return decode.launch(problem, tiling.pack, tiling.strips, tiling.few_rows)
    if tiling.kernel != "split":
        return _launch(problem, tiling, None)
    (batches, heads, tokens, _), width = problem.q.shape, problem.v.shape[3]
    splits = _splits(problem, 16 * tiling.warps // tiling.key_warps, tiling.pack)
    partials = cake.scratch(f32, (splits, batches, heads, tokens, width), "partials")
    tops, sums = (cake.scratch(f32, (splits, batches, heads, tokens), name) for name in ("tops", "sums"))
    _launch(replace(problem, out=partials, lse=tops, sums=sums), tiling, splits)
    combine(partials, tops, sums, problem.out, problem.lse)


def _splits(problem: Problem, rows: int, pack: int) -> Index:
    """Enough CTAs to fill the card once. Sequences that may differ in length get more, so that the work evens out."""
    tiles = problem.q.shape[0] * (problem.q.shape[1] // pack) * cake.cdiv(problem.q.shape[2] * pack, rows)
    keys = cake.minimum(problem.capacity, problem.window + rows) if problem.window else problem.capacity
    splits = 2 * cake.sm_count() // cake.maximum(tiles, 1)
    if problem.lengths:
        most = 2 * MOST_WAVES * cake.sm_count() // cake.maximum(tiles, 1)
        splits = cake.maximum(splits, cake.minimum(keys // KEYS_OF_A_RAGGED_PART, most))
    return cake.maximum(cake.minimum(splits, keys // KEYS_WORTH_A_CTA), 1)


def _launch(problem: Problem, tiling: Tiling, splits: Index | None) -> None:
    problem.require_aligned(problem.q)

    @cake.schedule(target=EVERY_TARGET, name=f"attention-{tiling.kernel}", dependent=tiling.kernel != "wgmma")
    def kernel() -> None:
        if tiling.kernel == "wgmma":
            hopper.attend(
                problem,
                tiling.keys,
                tiling.stages,
                tiling.take_turns,
                tiling.warpgroups,
                tiling.paired,
                tiling.staged,
                tiling.pack,
            )
        elif tiling.kernel == "short":
            short.attend(problem, tiling.pack, tiling.rows, tiling.blocks, tiling.warps, tiling.keys, tiling.stages)
        else:
            mma.attend(problem, tiling.warps, tiling.key_warps, tiling.stages, tiling.copies, tiling.pack, splits)

    kernel()


@cake.schedule(target=EVERY_TARGET, static=[DV], dependent=True)
def combine(
    partials: Tensor[f32, N, B, H, T, DV],
    logs: Tensor[f32, N, B, H, T],
    sums: Tensor[f32, N, B, H, T] | None,
    out: Strided[Out[Half, B, H, T, DV]],
    lse: Out[f32, B, H, T] | None,
) -> None:
    """Each warp joins one row's results over parts of the keys, weighted by `exp(logs)`, times any `sums`."""
    (batches, heads, tokens, width), team = out.shape, cake.role("team", 4)
    block = cake.grid(cake.cdiv(batches * heads * tokens, team.warps))
    with team:
        follow_previous_launch()
        row, layout = block * team.warps + cake.warp(), cake.blocked(1, padded(width, 128), run=4, warps=1)
        batch, place, splits = row // tokens // heads, (row // tokens % heads, row % tokens), logs.shape[0]
        most = cake.var(-3e38)
        for split in cake.range(cake.lane(), splits, 32):
            most.set(cake.maximum(most, logs[split, batch, *place]))
        top, total, acc = cake.warp_reduce("max", most), cake.var(0.0), cake.zeros(f32, layout)
        for split in cake.range(splits, unroll=8):
            share = cake.exp(logs[split, batch, *place] - top)
            share = share * sums[split, batch, *place] if sums else share
            acc += share * partials.load(layout, at=(split, batch, *place, 0))
            total += share
        out.store((acc * cake.where(total == 0, 0.0, 1 / total)).to(out.dtype), at=(batch, *place, 0))
        if lse:
            lse.store(top + cake.log(total), at=(batch, *place), mask=cake.lane() == 0)


def default_tiling(depth: int, width: int) -> Tiling:
    """For many queries."""
    if "wgmma" not in cake.target().features:
        return Tiling("mma", stages=3, warps=8 if width <= 128 else 4)
    return Tiling("wgmma", keys=128 if max(depth, width) <= 128 else 64, staged=True)


@cake.program(target=EVERY_TARGET, name="attention-dense", static=[D, DV], example={**EXAMPLE, "DV": 128})
def dense(
    q: Strided[Tensor[Half, B, H, T, D]],
    k: Strided[Tensor[Half, B, G, S, D]],
    v: Strided[Tensor[Half, B, G, S, DV]],
    bias: Strided[Tensor[Bias, B, H, T, S]] | None,
    out: Out[Half, B, H, T, DV],
    lse: Out[f32, B, H, T] | None,
    scale: f32,
    *,
    causal: bool | str = False,
    negated: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    tiling: Tiling | None = None,
) -> None:
    """Attention with every option. `bias` is added to the scores or, if boolean, hides keys."""
    problem = Problem(q, k, v, out, scale, causal, negated, window, softcap, bias, lse)
    launch(problem, tiling or default_tiling(q.shape[3], v.shape[3]))


@cake.program(target=EVERY_TARGET, name="attention-split", static=[H, G, D], example={**EXAMPLE, "T": 1, "G": 4})
def split(
    q: Strided[Tensor[Half, B, H, T, D]],
    k: Strided[Tensor[Half, B, G, S, D]],
    v: Strided[Tensor[Half, B, G, S, D]],
    out: Out[Half, B, H, T, D],
    scale: f32,
    *,
    causal: bool = False,
    stages: int = tune(3, 2),
    key_warps: int = tune(4, 1),
    warps: int = 4,
    copies: str | None = "cp.async",
) -> None:
    """Few queries over many keys: CTAs share out the keys, and a second launch joins their results."""
    launch(
        Problem(q, k, v, out, scale, causal),
        Tiling("split", stages, warps=warps, key_warps=key_warps, copies=copies, pack=q.shape[1] // k.shape[1]),
    )


@cake.program(
    target=decode.TARGETS,
    name="attention-decode",
    static=[H, G, D],
    example={**EXAMPLE, "T": 1, "G": 4},
    signature=split,
)
def streamed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    scale: f32,
    *,
    causal: bool = False,
    strips: int = 1,
    few_rows: bool = tune(True, False),
) -> None:
    """Up to `16 * strips` queries of each key head: warps take equal shares of all the keys."""
    decode.launch(Problem(q, k, v, out, scale, causal), cast(int, q.shape[1] // k.shape[1]), strips, few_rows)


@cake.program(
    target=short.TARGETS,
    name="attention-short",
    static=[H, G, D],
    example={**EXAMPLE, "B": 16, "T": 1, "G": 4, "S": 256},
    signature=split,
)
def short_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    scale: f32,
    *,
    causal: bool = False,
    rows: int = 8,
    blocks: int = tune(1, 4),
    warps: int = tune(4, 2),
    keys: int = 16,
    stages: int = 2,
) -> None:
    """Up to `rows` queries of each key head, whose keys one cluster of `blocks` CTAs takes."""
    pack = cast(int, q.shape[1] // k.shape[1])
    tiling = Tiling("short", stages, keys, warps=warps, pack=pack, rows=rows, blocks=blocks)
    launch(Problem(q, k, v, out, scale, causal), tiling)


@cake.program(
    target=EVERY_TARGET,
    name="varlen-attention",
    static=[D, DV],
    example={"T": 16384, "S": 16384, "H": 32, "G": 8, "D": 128, "DV": 128, "N": 8, "scale": 128**-0.5},
)
def varlen(
    q: Strided[Tensor[Half, T, H, D]],
    k: Strided[Tensor[Half, S, G, D]],
    v: Strided[Tensor[Half, S, G, DV]],
    cu_seqlens_q: Tensor[Offset, "N + 1"],
    cu_seqlens_k: Tensor[KeyOffset, "N + 1"],
    out: Out[Half, T, H, DV],
    lse: Out[f32, H, T] | None,
    scale: f32,
    *,
    causal: bool = True,
    negated: bool = False,
    window: int | None = None,
    softcap: float | None = None,
) -> None:
    """Attention within each of N sequences that are packed one after another."""
    queries, keys, values, result = (each.permute(1, 0, 2)[None] for each in (q, k, v, out))
    problem = Problem(
        queries,
        keys,
        values,
        result,
        scale,
        causal and LOWER_RIGHT,
        negated,
        window,
        softcap,
        None,
        lse and lse[None],
        cu_seqlens_q,
        cu_seqlens_k,
    )
    launch(problem, default_tiling(q.shape[2], v.shape[2]))


@cake.program(
    target=EVERY_TARGET,
    name="paged-attention",
    static=[H, G, D, DV, PAGE],
    example={
        "B": 16,
        "T": 1,
        "H": 32,
        "G": 8,
        "D": 128,
        "DV": 128,
        "PAGES": 8192,
        "PAGE": 16,
        "WIDTH": 512,
        "scale": 128**-0.5,
    },
)
def paged(
    q: Strided[Tensor[Half, B, T, H, D]],
    k_cache: Strided[Tensor[Cached, PAGES, PAGE, G, D]],
    v_cache: Strided[Tensor[Cached, PAGES, PAGE, G, DV]],
    block_table: Strided[Tensor[Page, B, WIDTH]],
    lengths: Tensor[Length, B],
    k_scale: Tensor[f32, 1] | None,
    v_scale: Tensor[f32, 1] | None,
    out: Out[Half, B, T, H, DV],
    scale: f32,
    *,
    negated: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    v_factor: Scalar | None = None,
    tiling: Tiling | None = None,
) -> None:
    """Causal attention of each sequence's last T tokens over its pages of the cache. The default tiling is for up to
    16 queries of a key head. Only `scaled_paged` gives a `v_factor`."""
    cake.require(k_cache.dtype in (q.dtype, e4m3), "the cache is e4m3, or of the queries' type")
    queries, keys, values, result = (each.permute(0, 2, 1, 3) for each in (q, k_cache, v_cache, out))
    problem = Problem(
        queries,
        keys,
        values,
        result,
        scale,
        LOWER_RIGHT,
        negated,
        window,
        softcap,
        table=block_table,
        lengths=lengths,
        k_scale=k_scale,
        v_scale=v_scale,
        v_factor=v_factor,
    )
    pack = cast(int, problem.group_size)  # The heads are static.
    for_decoding = Tiling(
        "decode" if cake.target().name in decode.TARGETS else "split", 3, warps=4, key_warps=4, pack=pack
    )
    launch(problem, tiling or for_decoding)


@cake.program(
    target=EVERY_TARGET,
    name="paged-attention-scaled",
    static=[H, G, D, DV, PAGE],
    example={**paged.example, "v_factor": 1.0},
    signature=paged,
)
def scaled_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    out: Tensor,
    scale: f32,
    v_factor: f32,
    *,
    negated: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    tiling: Tiling | None = None,
) -> None:
    """`paged`, times a number. Each layer of a model has its own, so it is passed at launch."""
    given = q, k_cache, v_cache, block_table, lengths, k_scale, v_scale, out, scale
    paged.function(*given, negated=negated, window=window, softcap=softcap, v_factor=v_factor, tiling=tiling)
