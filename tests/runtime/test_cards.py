"""Each card's whole path, from a library call to its launches, against a driver that enforces that card's limits."""

import ctypes

import ml_dtypes
import numpy as np
import pytest
from stand_in_driver import forget_plans

from cake import e4m3
from cake.dispatch import catalog
from cake.dispatch.table import Table
from cake.kernels import linear
from cake.runtime import nvrtc, tensor_map
from cake.runtime.device import current_device, present_target
from cake.runtime.driver import DeviceError
from cake.targets import TARGETS, target_named

OPS = catalog.ops()
USUAL = [("sm_86", "linear"), ("sm_86", "fused-moe"), ("sm_110a", "matmul"), ("sm_120a", "attention")]


def call(op):
    shape = op.contract.small_shapes[0]
    return op(**op.contract.draw(next(iter(op.contract.inputs)), shape, 0), **op.contract.scalars(shape))


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(target, name, marks=[] if (target, name) in USUAL else pytest.mark.exhaustive)
        for target in TARGETS
        for name in OPS
    ],
)
def test_every_op_launches_within_each_cards_limits_or_says_why_not(fake, target, name):
    fake.capability = TARGETS[target].capability
    forget_plans()
    assert present_target() == target
    if "fp8" not in TARGETS[target].features and e4m3 in map(OPS[name].contract.dtype, OPS[name].contract.read):
        with pytest.raises(ValueError, match=f"needs fp8, which {target} lacks"):
            call(OPS[name])
    else:
        call(OPS[name])
        assert fake.launches


@pytest.mark.parametrize(("capability", "why"), [((7, 5), "older than Ampere"), ((13, 0), "newer than this release")])
def test_a_card_with_no_target_gets_one_message(fake, toys, capability, why):
    fake.capability, x = capability, np.ones((8, 8), np.float32)
    for attempt in (lambda: toys.axpy(x[0], None, x[1], 1.0), lambda: call(OPS["linear"])):
        with pytest.raises(DeviceError, match=f"Fake GPU .*{why}.*CAKE_DEVICE=sim"):
            attempt()


def test_a_schedule_for_another_card_names_both(fake, toys):
    fake.capability, x = (8, 6), np.ones((2, 8), np.float32)
    with pytest.raises(DeviceError, match=r"written for sm_90a.*Fake GPU \(sm_86\).*CAKE_DEVICE=sim"):
        toys.axpy(x[0], None, x[1], 1.0)


def test_a_driver_for_cuda_12_asks_for_its_own_nvrtc(fake, monkeypatch):
    fake.version, asked = 12080, []

    def load(name, driver=ctypes.CDLL):
        if "nvrtc" in name:
            asked.append(name)
            raise OSError
        return driver(name)

    monkeypatch.setattr(ctypes, "CDLL", load)
    with pytest.raises(nvrtc.ToolError, match=r"older than 580.*pip install 'nvidia-cuda-nvrtc-cu12"):
        nvrtc.version()
    assert all(".so.12" in name for name in asked)


@pytest.mark.parametrize(
    ("capability", "version", "rows", "cleared"),
    [
        ((10, 0), 13000, 1023, True),
        ((10, 0), 13000, 1025, False),
        ((10, 0), 13020, 8, False),
        ((9, 0), 13000, 8, False),
    ],
)
def test_a_small_tensors_map_is_mended_on_blackwell(fake, toys, capability, version, rows, cleared):
    from cake.codegen.lower import lower

    fake.capability, fake.version = capability, version
    declared = lower(toys.copy_rows.trace()).entries[0].parameters[0]
    encoded = tensor_map.MapSlot(declared, current_device()).encode((4096, (64, rows, 64 * declared.tensor.dtype.size)))
    assert int.from_bytes(encoded[8:16], "little") == (0 if cleared else 1 << 21)


def test_a_target_may_be_named_without_its_letter():
    assert target_named("sm_110").name == "sm_110a" and target_named("sm_86").name == "sm_86"


def test_a_tuned_table_takes_the_place_of_the_default_routes(tmp_path, monkeypatch):
    monkeypatch.setenv("CAKE_TABLES", str(tmp_path))
    monkeypatch.setenv("CAKE_TARGET", "sm_86")
    op = OPS["linear"]
    monkeypatch.setitem(vars(op), "_families", {})
    route = op.routes_on(TARGETS["sm_86"])[-1]
    Table("linear", op.domain, (), route).save(op.own_table("sm_86"))
    assert op.on("sm_86").route({"M": 3, "N": 200, "K": 512}) == route != op.on("sm_86").fallback
    x = np.ones((3, 64), ml_dtypes.bfloat16)
    assert (linear(x, x) == 64).all()
    assert [each.schedule for each in op.on("sm_86").table.routes] == [route.schedule]


def test_doctor_passes_without_a_gpu(cli):
    found = cli("doctor", "--json").json
    assert found["ok"] and found["kernel"]["text"].endswith("in the simulator") and found["nvrtc"]["status"] == "ok"


def test_doctor_names_the_card_and_each_fault(fake, cli, tmp_path, monkeypatch):
    fake.capability = (8, 6)
    (tmp_path / "file").touch()
    monkeypatch.setenv("CAKE_CACHE_DIR", str(tmp_path / "file/cache"))
    with pytest.warns(UserWarning, match="cannot write"):
        done = cli("doctor", "--json")
    found = done.json
    assert done.status == 1 and (found["target"]["text"], found["driver"]["text"]) == ("sm_86", "for CUDA 13.0")
    assert "CAKE_CACHE_DIR" in found["cache"]["advice"] and "cake tune" in found["tables"]["advice"]
    assert "wrong values" in found["kernel"]["text"]  # The stand-in computes nothing.


def test_tune_needs_a_gpu(cli):
    assert "cake doctor" in cli("tune").err
