"""The experts, as one kernel for Hopper: gather, both projections, SwiGLU, requantization and weighted accumulation.

A work item is one expert's group of tokens and 128 of its intermediate features. Tokens are few, so the weights are the
tensor cores' A operand, and they stream through one ring without a pause between the projections.
"""

from typing import Any

import cake
from cake import InOut, Tensor, e4m3, f32, i32
from cake.kernels.moe.quantize import BLOCK, quantize
from cake.kernels.moe.routing import F2, F2B, FB, HB, SIZE, E, F, G, H, Half, R, T


@cake.schedule(target="sm_90a", static=[H, F, SIZE], dependent=True)
def experts(
    x: Tensor[Half, T, H],
    w13: Tensor[e4m3, E, F2, H],
    w13_scale: Tensor[f32, E, F2B, HB],
    w2: Tensor[e4m3, E, H, F],
    w2_scale: Tensor[f32, E, HB, FB],
    route_weights: Tensor[f32, T, R],
    members: Tensor[i32, G, SIZE],
    groups: Tensor[i32, G, 2],
    total: Tensor[i32, 1],
    sums: InOut[f32, T, H],
    *,
    stages: int = 6,
) -> None:
    (_, hidden, features), size, choices = w2.shape, members.shape[1], route_weights.shape[1]
    slices = features // BLOCK
    math, gatherer, loader = (
        cake.role("math", warps=4, copies=2),
        cake.role("gatherer", warps=4),
        cake.role("loader", warps=1),
    )
    weights = cake.pipeline("weights", stages, producer=loader, consumer=math)
    tokens = cake.pipeline("tokens", 4, producer=gatherer, consumer=math)
    w_tile, x_tile = (
        weights.buffer(e4m3, (2 * BLOCK, BLOCK), swizzle=128),
        tokens.buffer(e4m3, (size, BLOCK), swizzle=128),
    )
    activated = cake.shared(e4m3, (size, BLOCK), swizzle=128)
    x_scales, peaks = tokens.buffer(f32, (2, size)), cake.shared(f32, (8, size))
    block = cake.grid(cake.sm_count())
    cake.grid_wait()
    cake.launch_dependents()
    items = cake.range(block, total[0] * slices, cake.sm_count())
    steps, pieces = cake.range(cake.cdiv(hidden, BLOCK)), cake.range(0, hidden, 2 * BLOCK)

    def member(item: Any, nth: Any) -> Any:
        """A route of the item's group; past its end, one of token -1, which loads and atomics pass over."""
        return members.load(at=(item // slices, nth), mask=nth < groups[item // slices, 1], other=-1)

    with loader, cake.leader():
        for item in items:
            expert, first = groups[item // slices, 0], item % slices * BLOCK
            for step in steps:
                slot = weights.acquire()
                for half in range(2):
                    at = (expert, half * features + first, step * BLOCK)
                    w_tile[slot].rows(half * BLOCK, BLOCK).tma_load(w13, at, done=slot.full, evict="first")
                weights.commit(slot)
            for piece in pieces:
                weights.send(w_tile, w2, (expert, piece, first), evict="first")

    with gatherer:
        across = 128 // size
        run, layout = BLOCK // across, cake.blocked(size, BLOCK, run=BLOCK // across, across=across)
        for item in items:
            expert, token = groups[item // slices, 0], member(item, cake.thread() // across) // choices

            def fetch(step: Any, token: Any = token) -> cake.Tile:
                return x.load(cake.private(run), at=(token, step * BLOCK + cake.thread() % across * run))

            ahead = fetch(0)
            for step in steps:
                scales = [w13_scale[expert, half * slices + item % slices, step] for half in range(2)]
                values = ahead.relabel(layout).to(f32)
                ahead.set(fetch(step + 1))
                small, scale = quantize(values, abs(values).max(axis=1))
                slot = tokens.acquire()
                x_tile[slot].store(small)
                for half in range(2):
                    x_scales[slot].rows(half, 1).store(scale * scales[half])
                tokens.commit(slot)

    with math as me:
        layout, own = cake.fragment(64, size), cake.fragment(16, size)
        for item in items:
            expert = groups[item // slices, 0]
            pairs = [member(item, nth) for nth in cake.col_index(layout).regs]
            shares = cake.from_regs(
                f32, layout.per_col, [route_weights[pair // choices, pair % choices] for pair in pairs]
            )
            gate, up = cake.zeros(f32, layout), cake.zeros(f32, layout)
            for _ in steps:
                left, right = weights.wait(), tokens.wait()
                parts = [cake.empty(f32, layout) for _ in range(2)]
                for half, part in enumerate(parts):
                    cake.wgmma(part, w_tile[left].rows(half * BLOCK + 64 * me, 64), x_tile[right].T, accumulate=False)
                factors = [x_scales[right].rows(half, 1).load(layout.per_col) for half in range(2)]
                cake.wgmma_wait(0)
                weights.release(left)
                tokens.release(right)
                gate += parts[0] * factors[0]
                up += parts[1] * factors[1]

            swiglu = gate / (1 + cake.exp(-gate)) * up
            peaks.rows(4 * me + cake.warp(), 1).store(abs(swiglu).relabel(own).max(axis=0))
            math.sync(all_copies=True)
            small, scale = quantize(swiglu, peaks.load(cake.fragment(8, size)).max(axis=0))
            activated.cols(64 * me, 64).store(small.T)
            cake.fence()
            math.sync(all_copies=True)

            shares *= scale
            for piece in pieces:
                first = piece + BLOCK * me
                factor = shares * w2_scale[expert, first // BLOCK, item % slices]
                down = cake.empty(f32, (BLOCK, size))
                cake.wgmma(down, w_tile[weights.wait()].rows(BLOCK * me, BLOCK), activated.T, accumulate=False)
                cake.wgmma_wait(0)
                weights.release()
                down *= factor
                columns, top = layout.per_col.slot_offsets[:, 1].tolist(), first + cake.row_index(layout).regs[0]
                for value, (row, col) in zip(down.regs, down.layout.slot_offsets.tolist(), strict=True):
                    sums.atomic("add", value, at=(pairs[columns.index(col)] // choices, top + row))
