"""Who arrives when a slot is handed over. compute-sanitizer orders only the accesses of lanes that arrive."""

import numpy as np
import pytest

import cake
from cake import Out, Tensor, f32
from cake.verify import check

ROW = cake.blocked(1, 128, warps=4, run=1)


@cake.schedule(target="sm_90a")
def relay(x: Tensor[f32, 6, 128], out: Out[f32, 6, 128], *, fill="lanes", mixed=False):
    loader, reader, idler = cake.role("loader", warps=4), cake.role("reader", warps=4), cake.role("idler", warps=4)
    ring = cake.pipeline("rows", 2, producer=loader, consumer=[reader, idler])
    row = ring.buffer(f32, (1, 128))
    cake.grid(1)
    with loader, cake.leader() if fill == "tma" else cake.when(True):
        for at in cake.range(6):
            slot = ring.acquire()
            if fill == "tma":
                row[slot].tma_load(x, (at, 0), done=slot.full)
            else:
                row[slot].store(x.load(ROW, at=(at, 0)))
            ring.commit(slot)
    with reader:
        for at in cake.range(6):
            slot = ring.wait()
            out.store(row[slot].load(ROW), at=(at, 0))
            with cake.when(at % 2 == 0 if mixed else True):
                ring.release(slot)
            if mixed:
                cake.sync_warp()
                with cake.when(at % 2 == 1), cake.leader("warp"):
                    ring.release(slot)
    with idler:
        for _ in cake.range(6):
            ring.release(ring.wait())


@pytest.mark.parametrize(
    ("parameters", "full", "empty"),
    [
        pytest.param({"fill": "tma"}, 1, 4 + 4, id="each warp, after TMA"),
        pytest.param({}, 128, 128 + 4, id="each lane of the roles that touch what lanes stored"),
        pytest.param({"mixed": True}, 128, 4 + 4, id="each warp of a role that also uses leaders"),
    ],
)
def test_arrivals(parameters, full, empty):
    program = relay.trace(parameters=parameters)
    assert [barrier.count for barrier in program.kernels[0].barriers] == [full, empty]
    assert check(program).verdict == "proved"
    x = np.arange(6 * 128, dtype=np.float32).reshape(6, 128)
    out = np.zeros_like(x)
    relay(x, out, **parameters)
    np.testing.assert_array_equal(out, x)
