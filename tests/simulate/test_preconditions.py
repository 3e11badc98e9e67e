"""A proof rests on declared preconditions, so the simulator refuses data that break them."""

import numpy as np
import pytest

import cake
from cake import Out, Tensor, i32
from cake.simulate.run import simulate

EVERY = np.arange(128, dtype=np.int32)


@cake.schedule(target="sm_90a")
def scatter(picks: Tensor[i32, 2, 64], out: Out[i32, 64], *, synced=False, threads=64):
    team, table = cake.role("team", warps=2), cake.shared(i32, 128)
    cake.grid(1)
    with team:
        me = cake.thread()
        for turn in cake.range(2):
            with cake.when(me < threads):
                table[cake.assume_distinct(picks[turn, me] & 127, "no place is picked twice")] = me
            if synced:
                team.sync()
        team.sync()
        out[me] = table[me]


def run(picks, **parameters):
    out = np.zeros(64, np.int32)
    simulate(scatter.trace(parameters=parameters), [picks.reshape(2, 64), out])
    return out


def repeating(at, value):
    return np.where(at == EVERY, value, EVERY).astype(np.int32)


@pytest.mark.parametrize(("at", "threads"), [(9, "5 and 9"), (40, "5 and 40"), (64 + 3, "5 and 3")])
def test_two_threads_with_one_distinct_index_are_named(at, threads):
    with pytest.raises(cake.ScheduleError, match=f"picked twice, but threads {threads} both have 5") as caught:
        run(repeating(at, 5))
    assert caught.value.diagnostics[0].code.id == "R003"


def test_an_index_may_return_in_its_own_thread_an_idle_one_or_after_a_sync():
    assert run(repeating(64 + 5, 5))[5] == 5
    assert run(repeating(40, 5), threads=32)[5] == 5
    assert run(repeating(64 + 3, 5), synced=True)[5] == 3
