"""Sound patterns, which must be proved; and, beside most, the nearest unsound one."""
# ruff: noqa: B023  (a traced loop calls its closures at once)

import pytest

import cake
from cake import Out, Tensor, bf16, f32, i32
from cake.verify import check

M, N, S = cake.dims("M N S")
schedule = cake.schedule(target="sm_90a")
ROWS = cake.blocked(64, 64, warps=4, run=8)


def operands(stages, teams=1, **options):
    loader, math = cake.role("loader", warps=4), cake.role("math", warps=4, copies=teams)
    ring = cake.pipeline("operands", stages, producer=loader, consumer=math, **options)
    return loader, math, ring, ring.buffer(bf16, (64, 64), swizzle=128)


def send(ring, tile, x, k):
    slot = ring.acquire()
    tile[slot].tma_load(x, (0, 64 * k), done=slot.full)
    ring.commit(slot)


def use(ring, tile, acc):
    slot = ring.wait()
    cake.wgmma(acc, tile[slot], tile[slot].T)
    cake.wgmma_wait(0)
    ring.release(slot)


@schedule
def one_expect(x: Tensor[bf16, 128, 64], out: Out[bf16, 64, 64], *, expect_first=True):
    team, tile, landed = cake.role("team", warps=4), cake.shared(bf16, (64, 64), stages=2), cake.barrier("landed")
    cake.grid(1)
    with team:
        with cake.leader():
            if expect_first:
                landed.arrive(bytes=2 * 8192)
            for half in range(2):
                tile[half].tma_load(x, (64 * half, 0), done=landed)
            if not expect_first:
                landed.arrive(bytes=2 * 8192)
        landed.wait(0)
        out.store(tile[0].load(ROWS) + tile[1].load(ROWS), at=(0, 0))


@pytest.mark.parametrize("expect_first", [True, False])
def test_several_copies_share_one_expect(judge, expect_first):
    judge.proves(one_expect, expect_first=expect_first)


@schedule
def arrive_and_sync(x: Tensor[bf16, M, 64], out: Out[bf16, M, 64], *, hands_back=True):
    writer, reader = cake.role("writer", warps=4), cake.role("reader", warps=4)
    tile, ready, free = cake.shared(bf16, (64, 64)), cake.named_barrier("ready", 256), cake.named_barrier("free", 256)
    cake.grid(1)
    rows = cake.range(0, x.shape[0], 64)
    with writer:
        for row in rows:
            if hands_back:
                with cake.when(row > 0):
                    free.sync()
            tile.store(x.load(ROWS, at=(row, 0)))
            ready.arrive()
    with reader:
        for row in rows:
            ready.sync()
            out.store(tile.load(ROWS), at=(row, 0))
            if hands_back:
                with cake.when(row + 64 < x.shape[0]):
                    free.arrive()


def test_one_warpgroup_arrives_and_the_other_syncs(judge):
    judge.proves(arrive_and_sync)
    assert judge.report(arrive_and_sync, hands_back=False).verdict == "error"


@schedule
def ping_pong(x: Tensor[bf16, 64, N], out: Out[f32, M, 64], *, stages=3, ordered=True):
    loader, math, ring, tile = operands(stages, 2, consumers_take_turns=True)
    turn = cake.barrier("turn", 4, stages=2)
    tiles, steps = cake.cdiv(out.shape[0], 64), cake.cdiv(x.shape[1], 64)
    blocks = cake.minimum(tiles, cake.sm_count())
    block = cake.grid(blocks)
    with loader, cake.leader():
        for _ in cake.range(block, tiles, blocks):
            for k in cake.range(steps):
                send(ring, tile, x, k)
    with math as me:
        phase = cake.var(1 - me)
        ring.skip(me * steps)
        for row in cake.range(block + me * blocks, tiles, 2 * blocks):
            acc = cake.zeros(f32, (64, 64))
            if ordered:
                turn[me].wait(phase)
                phase ^= 1
            for _ in cake.range(steps):
                use(ring, tile, acc)
            if ordered:
                with cake.leader("warp"):
                    turn[1 - me].arrive()
            ring.skip(steps)
            out.store(acc, at=(64 * row, 0))


@pytest.mark.parametrize("stages", [2, 3])
def test_consumers_take_turns_and_skip_each_others_slots(judge, stages):
    judge.proves(ping_pong, stages=stages)
    assert judge.report(ping_pong, stages=stages, ordered=False).errors[0].code.id in ("E306", "E307")


@schedule
def late_release(x: Tensor[bf16, 64, N], out: Out[f32, M, 64], *, keep=1):
    loader, math, ring, tile = operands(3)
    tiles, steps = cake.persistent(cake.cdiv(out.shape[0], 64)), cake.cdiv(x.shape[1], 64)
    with loader, cake.leader():
        for _ in tiles:
            for k in cake.range(steps):
                send(ring, tile, x, k)
    with math:
        for row in tiles:
            acc = cake.zeros(f32, (64, 64))
            for k in cake.range(steps):
                slot = ring.wait()
                cake.wgmma(acc, tile[slot], tile[slot].T)
                cake.wgmma_wait(keep)
                with cake.when(k > 0):
                    ring.release(slot.previous)
            cake.wgmma_wait(0)
            with cake.when(steps > 0):
                ring.release()
            out.store(acc, at=(64 * row, 0))


def test_a_slot_is_released_one_trip_late(judge):
    judge.proves(late_release)
    judge.refuses(late_release, "E301", "tma_load", "cake.wgmma(", keep=2)


@schedule
def aliased(x: Tensor[bf16, 64, 64], out: Out[f32, 64, 64], *, synced=True):
    team, narrow = cake.role("team", warps=4), cake.shared(bf16, (128, 64))
    wide = cake.shared(f32, (64, 64), over=narrow)
    cake.grid(1)
    with team:
        narrow.rows(0, 64).store(x.load(ROWS, at=(0, 0)))
        team.sync()
        turned = narrow.rows(0, 64).T.load(ROWS)
        if synced:
            team.sync()
        wide.store(turned.to(f32))
        team.sync()
        out.store(wide.T.load(ROWS), at=(0, 0))


def test_views_alias_with_disjoint_lifetimes(judge):
    judge.proves(aliased)
    judge.refuses(aliased, "E301", "wide.store", "turned = ", synced=False)


def plainly(count, step):
    for k in cake.range(count):
        step(k)


def peeled(count, step):
    with cake.when(count > 0):
        step(0)
    for k in cake.range(1, count):
        step(k)


def last_apart(count, step):
    for k in cake.range(count - 1):
        step(k)
    with cake.when(count > 0):
        step(count - 1)


def halved(count, step):
    half = cake.maximum(count, 0) // 2
    for k in cake.range(half):
        step(k)
    for k in cake.range(half, count):
        step(k)


def in_pairs(count, step):
    for k in cake.range(0, count, 2):
        step(k)
        with cake.when(k + 1 < count):
            step(k + 1)


def in_bytes(count, step):
    for at in cake.range(0, 128 * count, 128):
        step(at // 128)


def by_while(count, step):
    k = cake.var(0)
    for _ in cake.repeat_while(lambda: k < count):
        step(k)
        k += 1


def one_short(count, step):
    plainly(count - 1, step)


def skips_trip_1000(count, step):
    for k in cake.range(count):
        with cake.when(k != 1000):
            step(k)


@schedule
def regrouped(
    x: Tensor[bf16, 64, N],
    lengths: Tensor[i32, S],
    out: cake.InOut[f32, 64, 64],
    *,
    produce=plainly,
    consume=plainly,
    trips="shape",
):
    loader, math, ring, tile = operands(3)
    sequences = cake.persistent(lengths.shape[0])

    def count(sequence):
        return cake.cdiv(x.shape[1], 64) if trips == "shape" else lengths[sequence] if trips == "data" else trips

    with loader, cake.leader():
        for sequence in sequences:
            produce(count(sequence), lambda k: send(ring, tile, x, k))
    with math:
        acc = cake.zeros(f32, (64, 64))
        for sequence in sequences:
            consume(count(sequence), lambda k: use(ring, tile, acc))
        out.atomic("add", acc, at=(0, 0))


@pytest.mark.parametrize("trips", ["shape", "data"])
@pytest.mark.parametrize("loop", [plainly, peeled, last_apart, halved, in_pairs, in_bytes, by_while])
def test_roles_may_write_one_range_in_different_ways(judge, loop, trips):
    judge.proves(regrouped, consume=loop, trips=trips)
    judge.proves(regrouped, produce=loop, trips=trips)
    judge.proves(regrouped, produce=loop, consume=loop, trips=trips)


@pytest.mark.parametrize("trips", ["shape", "data", 5, 500])
def test_roles_that_disagree_on_the_trips_are_refused(judge, trips):
    assert judge.report(regrouped, produce=one_short, trips=trips).errors[0].code.id in ("E302", "E306")


def test_a_fault_at_trip_1000_is_found(judge):
    found = judge.report(regrouped, produce=skips_trip_1000).errors[0]
    assert found.code.id == "E302" and found.details["shape"]["N"] > 64_000


def test_ten_times_the_trips_take_no_more_states(judge):
    assert len({judge.proves(regrouped, trips=trips).states for trips in (100, 1000, 10_000)}) == 1


@schedule
def copies_ahead(x: Tensor[bf16, M, 64], out: Out[bf16, M, 64], *, stages=3, slack=0):
    team, tile = cake.role("team", warps=4), cake.shared(bf16, (64, 64), stages=stages)
    cake.grid(1)
    steps = cake.cdiv(x.shape[0], 64)

    def fetch(step):
        with cake.when(step < steps):
            tile[step % stages].copy_async(x, (64 * step, 0))
        cake.copy_commit()

    with team:
        for step in range(stages - 1):
            fetch(step)
        for step in cake.range(steps):
            cake.copy_wait(stages - 2 + slack)
            team.sync()
            fetch(step + stages - 1)
            out.store(tile[step % stages].T.load(ROWS), at=(64 * step, 0))


@pytest.mark.parametrize("stages", [2, 3, 5])
def test_copies_run_ahead_in_commit_groups(judge, stages):
    judge.proves(copies_ahead, stages=stages)
    judge.refuses(copies_ahead, "E301", ".T.load(", "copy_async", stages=stages, slack=1)


@schedule
def stolen_work(x: Tensor[bf16, 64, N], counter: cake.InOut[i32, 1], out: cake.InOut[f32, 64, 64], *, off_by=0):
    """The loader draws work from a global counter, and tells the others through shared memory."""
    loader, math, ring, tile = operands(2)
    news = cake.pipeline("news", 2, producer=loader, consumer=math)
    mailbox = news.buffer(i32, 1)
    cake.grid(cake.sm_count())
    with loader, cake.leader():
        going = cake.var(True)
        for _ in cake.repeat_while(lambda: going):
            slot, item = news.acquire(), counter.atomic("add", 1, at=0, fetch=True)
            mailbox[slot][0] = item
            news.commit(slot)
            going.set(item < x.shape[1])
            with cake.when(going):
                send(ring, tile, x, item)
    with math:
        acc, going = cake.zeros(f32, (64, 64)), cake.var(True)
        for _ in cake.repeat_while(lambda: going):
            slot = news.wait()
            going.set(mailbox[slot][0] < x.shape[1] + off_by)
            news.release(slot)
            with cake.when(going):
                use(ring, tile, acc)
        out.atomic("add", acc, at=(0, 0))


def test_work_is_announced_through_shared_memory(judge):
    judge.proves(stolen_work)
    assert judge.report(stolen_work, off_by=1).verdict == "error"


@schedule
def own_lists(x: Tensor[f32, N], out: Out[f32, 128], *, floor=0, shared_by=1):
    """Each thread keeps its eight greatest values, by insertion."""
    team, lists = cake.role("team", warps=4), cake.shared(f32, (8, 128))
    cake.grid(1)
    with team:
        me = cake.thread()
        for rank in range(8):
            lists[rank, me] = 0.0
        team.sync()
        for at in cake.range(me, x.shape[0], 128):
            value, place, column = x[at], cake.var(7), me // shared_by
            with cake.when(value > lists[7, column]):
                for _ in cake.repeat_while(
                    lambda: (place > floor) & (lists[cake.maximum(place - 1, 0), column] < value)
                ):
                    lists[place, column] = lists[place - 1, column]
                    place -= 1
                lists[place, column] = value
        out[me] = lists[0, me]


def test_threads_keep_lists_at_indices_that_depend_on_data(judge):
    judge.proves(own_lists)
    assert judge.report(own_lists, floor=-1).verdict != "proved"
    assert judge.report(own_lists, shared_by=2).verdict != "proved"


@schedule
def halving(x: Tensor[f32, 4], out: Out[f32, 128], *, synced=True):
    team, parts = cake.role("team", warps=4), cake.shared(f32, 4, stages=2)
    cake.grid(1)
    with team:
        turn, total = cake.var(0), cake.var(x[0])
        for _ in cake.repeat_while(lambda: total > 1.0):
            turn ^= 1
            with cake.leader("warp"):
                parts[turn][cake.warp()] = total * x[cake.warp()]
            if synced:
                team.sync()
            total.set(parts[turn][0] + parts[turn][3])
        out[cake.thread()] = total


def test_a_loop_that_data_ends_alternates_two_buffers(judge):
    judge.proves(halving)
    assert [found.code.id for found in judge.report(halving, synced=False).errors] == ["E301"]


@schedule
def scatter(picks: Tensor[i32, 128], out: Out[i32, 128], *, by="ticket", bounded=True, width=1):
    team, table, count = cake.role("team", warps=4), cake.shared(i32, 130), cake.shared(i32, 1)
    cake.grid(1)
    with team:
        me = cake.thread()
        table[me] = 0
        with cake.leader():
            count[0] = 0
        team.sync()
        place = count.atomic("add", 1, at=0, fetch=True) if by == "ticket" else picks[me]
        if bounded:
            cake.assume((place >= 0) & (place < 128), "places are below 128")
        if by == "permutation":
            place = cake.assume_distinct(place, "picks are a permutation")
        for extra in range(width):
            table[place + extra] = me
        team.sync()
        out[me] = table[me]


def test_scatters_rest_on_tickets_or_on_declared_preconditions(judge):
    judge.proves(scatter)
    assert judge.proves(scatter, by="permutation").preconditions == ("places are below 128", "picks are a permutation")
    judge.refuses(scatter, "E313", "table[place", by="picks", bounded=False)
    for unsound in ({"by": "picks"}, {"width": 2}):
        report = judge.report(scatter, **unsound)
        assert report.verdict == "incomplete" and "depending on data" in report.not_analyzed[0]


@schedule
def warps_apart(x: Tensor[f32, N], out: Out[f32, N]):
    """One role whose first warp produces for its second."""
    team, box = cake.role("team", warps=2), cake.shared(f32, 32)
    full, empty = cake.barrier("full", 32), cake.barrier("empty", 32)
    cake.grid(1)
    with team:
        for step in cake.range(cake.cdiv(x.shape[0], 32)):
            with cake.when(cake.warp() == 1):
                full.wait(step % 2)
                out[32 * step + cake.lane()] = box[31 - cake.lane()]
                empty.arrive()
            with cake.otherwise():
                empty.wait(step % 2 ^ 1)
                box[cake.lane()] = x[32 * step + cake.lane()]
                full.arrive()


def test_the_warps_of_one_role_may_go_their_own_ways(judge):
    judge.proves(warps_apart)


@schedule
def to_peer(x: Tensor[f32, 64], out: Out[f32, 64], *, wide=True):
    rank = cake.cluster(2)
    team, inbox, filled = cake.role("team", warps=1), cake.shared(f32, 32), cake.barrier("filled", 32, cluster=wide)
    cake.grid(2)
    with team:
        inbox.on(1 - rank)[cake.lane()] = x[32 * rank + cake.lane()]
        filled.on(1 - rank).arrive()
        filled.wait(0)
        out[32 * rank + cake.lane()] = inbox[cake.lane()]


def test_writes_to_a_peer_need_a_cluster_wide_barrier(judge):
    judge.proves(to_peer)
    assert judge.report(to_peer, wide=False).errors[0].code.id == "E301"


@pytest.mark.parametrize(("owner", "verdict"), [(None, "proved"), (0, "error")])
def test_blocks_that_share_nothing_are_proved_as_one(owner, verdict):
    @schedule
    def pairs(out: Out[f32, 2, 128]):
        cake.cluster(2)
        team, own, block = cake.role("team", 4), cake.shared(f32, 128), cake.grid(2)
        cake.sync_cluster()
        with team:
            layout = cake.blocked(1, 128, run=1)
            (own if owner is None else own.on(owner)).store(cake.zeros(f32, layout))
        cake.sync_cluster()
        with team:
            out.store(own.load(layout), at=(block, 0))

    assert check(pairs.trace()).verdict == verdict
