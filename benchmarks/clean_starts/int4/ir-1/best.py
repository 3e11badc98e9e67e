import cake
from cake import Out, Tensor, bf16, f32, u8, u32

M, N, G = cake.dims("M N G")
MODE = "pre"  # ldg: producer permutes x; pre: an earlier launch does; raw: x as it is
TILES = (3, 2, 2)
REGS = (24, 184, 152, 152)
WS, XS = 3, 3
EX = {"M": 64, "N": 896, "G": 16}


def pair(word):
    return word.bitcast(bf16)


def load_x(x, col, width):
    lay = cake.blocked(8, width, run=8, across=4, warps=1)
    row = 16 * cake.warp()
    return [x.load(lay, at=(row + 8 * h, col)) for h in range(2)]


def shuffle_x(halves, width):
    lay = cake.fragment(64, width)
    words = [h if h.dtype == u32 else h.bitcast(u32) for h in halves]
    made, vals = {}, []
    for r, c in lay.slot_offsets:
        h, c = int(r) // 8, int(c)
        chunk, j = c // 32, c % 32 // 8
        if (h, chunk, j) not in made:
            lo, hi = (words[h].regs[4 * chunk + j // 2 + d] for d in (0, 2))
            made[h, chunk, j] = pair(cake.byte_permute(lo, hi, 0x7632 if j % 2 else 0x5410))
        vals.append(made[h, chunk, j].regs[c % 2])
    return cake.from_regs(bf16, lay, vals)


@cake.schedule(target="sm_90a", static=[M, G], example={"M": 64, "G": 16})
def permute(x: Tensor[bf16, M, 128 * G], xp: Out[bf16, M, 128 * G]):
    team = cake.role("team", warps=4)
    b = cake.grid(2 * x.shape[1] // 128)
    with team:
        cake.launch_dependents()
        xp.store(shuffle_x(load_x(x, 64 * b, 64), 64), at=(0, 64 * b))


@cake.schedule(target="sm_90a", static=[M, N, G], example=EX, dependent=MODE == "pre")
def gemm(x: Tensor[bf16, M, 128 * G], packed: Tensor[u8, N, 64 * G], scales: Tensor[bf16, N, G], out: Out[bf16, M, N]):
    n, groups = scales.shape
    cake.require(groups % 4 == 0, "G is a multiple of 4")
    iters = groups // 4
    rank = cake.cluster(2)
    loader = cake.role("loader", warps=4, registers=REGS[0])
    maths = [cake.role(f"math{i}", warps=4, registers=REGS[1 + i]) for i in range(len(TILES))]
    xring = cake.pipeline("x", XS, producer=loader, consumer=maths)
    xbuf = xring.buffer(bf16, (64, 128), swizzle=128)
    rings = [cake.pipeline(f"w{i}", WS, producer=loader, consumer=m) for i, m in enumerate(maths)]
    wbufs = [r.buffer(u8, (64 * t, 128), swizzle=128) for r, t in zip(rings, TILES)]
    recvs = [cake.shared(f32, (4 * t, 512), over=w, offset=(iters % WS) * 8192 * t) for w, t in zip(wbufs, TILES)]
    stages = [cake.shared(bf16, (32 * t, 64), swizzle=128, over=w, offset=((iters + 1) % WS) * 8192 * t) for w, t in zip(wbufs, TILES)]
    ready = [cake.barrier(f"ready{i}", 1, cluster=True) for i in range(1)]
    sent = [cake.barrier(f"sent{i}", 128, cluster=True) for i in range(len(TILES))]
    height = 64 * sum(TILES)
    base = cake.grid(2 * ((n + height - 1) // height)) // 2 * height
    firsts = [base + 64 * sum(TILES[:i]) for i in range(len(TILES))]

    def send_w(it):
        for r, w, first in zip(rings, wbufs, firsts):
            r.send(w, packed, (first, 256 * it + 128 * rank), evict="first")

    def offer():
        """Tell the other block that the next stage of each ring is free for its partial sums."""
        for r in rings:
            r.commit(r.acquire())
        ready[0].on(1 - rank).arrive()

    def xcol(g):
        return g // 2 * 512 + g % 2 * 128 + 256 * rank

    with loader:
        if MODE == "ldg":
            cur = [cake.var(t.bitcast(u32)) for t in load_x(x, xcol(0), 128)]
            with cake.leader():
                send_w(0)
            x.prefetch((cake.thread() // 2, xcol(1) + cake.thread() % 2 * 64))
            for g in cake.range(0, 2 * iters):
                tile = shuffle_x(cur, 128)
                slot = xring.acquire()
                xbuf[slot].stmatrix(tile)
                xring.commit(slot)
                for c, t in zip(cur, load_x(x, xcol(cake.minimum(g + 1, 2 * iters - 1)), 128)):
                    c.set(t.bitcast(u32))
                with cake.when(g + 3 < 2 * iters):
                    x.prefetch((cake.thread() // 2, xcol(g + 2 + base // height % 2) + cake.thread() % 2 * 64))
                with cake.leader():
                    with cake.when((g % 2 == 0) & (g // 2 + 1 < iters)):
                        send_w(g // 2 + 1)
            with cake.leader():
                offer()
        else:
            with cake.leader():
                send_w(0)
                if MODE == "pre":
                    if iters > 1:
                        send_w(1)
                    cake.grid_wait()
                for it in cake.range(0, iters):
                    xring.send(xbuf, x, (0, xcol(2 * it)))
                    with cake.when((it + 1 < iters) & (it >= int(MODE == "pre"))):
                        send_w(it + 1)
                    xring.send(xbuf, x, (0, xcol(2 * it + 1)))
                offer()

    for i, (math, T) in enumerate(zip(maths, TILES)):
        with math:
            ring, wbuf, first = rings[i], wbufs[i], firsts[i]
            accs = [cake.zeros(f32, cake.fragment(64, 64)) for _ in range(T)]
            row = 16 * cake.warp() + cake.lane() // 4

            def load_scales(it):
                return [scales.load(cake.private(2), at=(first + row + 64 * t + 8 * h, 4 * it + 2 * rank)).bitcast(u32).regs[0]
                        for t in range(T) for h in range(2)]

            nxt = [cake.var(s) for s in load_scales(0)]
            alay = cake.fragment(64, 16, bf16)
            select = 0x1111 * (cake.lane() % 4).to(u32)
            for it in cake.range(0, iters):
                big = [(pair(s) * 2.0**100).bitcast(u32).regs[0] for s in nxt]
                for s, v in zip(nxt, load_scales(cake.minimum(it + 1, iters - 1))):
                    s.set(v)
                ws = ring.wait()
                for g in range(2):
                    # A masked nibble is the subnormal q * 2^-133, so one fma gives (q - 8) * s * 2^-33, rounded once.
                    s0 = [pair(cake.byte_permute(b, b, 0x3232 if g else 0x1010)) for b in big]
                    s1 = [s * 0.0625 for s in s0]
                    off = [s * 2.0**-65 * -(2.0**-65) for s in s0]
                    if MODE == "raw":
                        s0 = [cake.from_regs(bf16, cake.private(2), [a.regs[0], b.regs[1]]) for a, b in zip(s0, s1)]
                    xs = xring.wait()
                    for half in range(2):
                        if MODE != "raw":
                            raws = [wbuf[ws].rows(64 * t, 64).cols(64 * g + 32 * half, 32).ldmatrix(cake.fragment(64, 32, u8)).bitcast(u32) for t in range(T)]
                        for c in range(2):
                            for t in range(T):
                                regs = {}
                                for h in range(2):
                                    k = 2 * t + h
                                    if MODE == "raw":
                                        ww = wbuf[ws].load(cake.private(16), at=(64 * t + 8 * h + row, 64 * g + 32 * half + 16 * c)).bitcast(u32)
                                        for j in range(4):
                                            regs[h, j] = cake.fma(pair(cake.byte_permute(ww.regs[j], ww.regs[j], select) & 0x00F0000F), s0[k], off[k])
                                        continue
                                    at = [tuple(int(v) for v in o) for o in raws[t].layout.slot_offsets].index((8 * h, 4 * c))
                                    w = raws[t].regs[at]
                                    for j, word in enumerate((w, w >> 8)):
                                        regs[h, 2 * j] = cake.fma(pair(word & 0x000F000F), s0[k], off[k])
                                        regs[h, 2 * j + 1] = cake.fma(pair(word & 0x00F000F0), s1[k], off[k])
                                frags = [cake.from_regs(bf16, alay, [regs[int(r) // 8, 2 * j + int(q) // 8].regs[int(q) % 2] for r, q in alay.slot_offsets]) for j in range(2)]
                                for j in range(2):
                                    cake.wgmma(accs[t], frags[j], xbuf[xs].cols(64 * half + 32 * c + 16 * j, 16).T, commit=j == 1)
                                cake.wgmma_wait(1)
                                if (half, c, t) == (0, 0, 0):
                                    if g:
                                        xring.release(xs.previous)
                                    else:
                                        with cake.when(it > 0):
                                            xring.release(xs.previous)
                ring.release(ws)
            cake.wgmma_wait(0)
            xring.release()

            # The two blocks have a half of K each, and each finishes 32 of x's rows.
            low = rank == 0
            quad = cake.blocked(1, 512, run=4)
            ready[0].wait(0)
            for t in range(T):
                give = cake.where(low, accs[t][:, 32:], accs[t][:, :32])
                for j in range(4):
                    recvs[i].on(1 - rank).rows(4 * t + j, 1).store(cake.from_regs(f32, cake.private(4), [give.regs[4 * j + e] for e in range(4)]), at=(0, 4 * cake.thread()))
            sent[i].on(1 - rank).arrive()
            math.sync()
            sent[i].wait(0)
            for t in range(T):
                keep = cake.where(low, accs[t][:, :32], accs[t][:, 32:])
                got = [recvs[i].load(cake.private(4), at=(4 * t + j, 4 * cake.thread())) for j in range(4)]
                total = (keep + cake.from_regs(f32, keep.layout, [got[e // 4].regs[e % 4] for e in range(16)])) * 2.0**33
                stages[i].rows(32 * t, 32).T.stmatrix(total.to(bf16))
            cake.fence()
            math.sync()
            with cake.leader():
                for t in range(T):
                    stages[i].rows(32 * t, 32).tma_store(out, (32 * rank, first + 64 * t))
                cake.store_wait()


@cake.program(target="sm_90a", static=[M, N, G], example=EX)
def linear(x: Tensor[bf16, M, 128 * G], packed: Tensor[u8, N, 64 * G], scales: Tensor[bf16, N, G], out: Out[bf16, M, N]):
    if MODE == "pre":
        xp = cake.scratch(bf16, x.shape)
        permute(x, xp)
        x = xp
    gemm(x, packed, scales, out)

__all__ = ["linear"]
