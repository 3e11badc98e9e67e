"""Writes that autograd must hear of, and outputs that overlap other arguments."""

import ml_dtypes
import numpy as np
import pytest

import cake
from cake.runtime import arrays
from cake.runtime.memory import DeviceArray
from cake.runtime.replay import HOT_CALLS


def test_autograd_refuses_a_saved_tensor_that_a_schedule_overwrote(toys):
    torch = pytest.importorskip("torch")
    w, c = torch.ones(4, requires_grad=True), torch.ones(4)
    y = (w * c).sum()
    toys.axpy(torch.ones(4), None, c, 2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_every_launch_and_replay_counts_as_a_write(fake, torch_on_fake, toys):
    @arrays.replayed
    def double_into(x, out):
        toys.axpy(x, None, out[:4], 2.0)

    x, out = torch_on_fake.ones(4), torch_on_fake.ones(8)
    for count in range(1, HOT_CALLS + 3):
        double_into(x, out)
        assert (x._version, out._version) == (0, count)


@pytest.mark.parametrize("start", [0, 3, 4, 7])
def test_an_output_that_overlaps_an_input_is_refused(toys, start):
    row = np.ones(12, np.float32)
    with pytest.raises(ValueError, match="`out` is written, and shares memory with `x`"):
        toys.axpy(row[3:8], None, row[start : start + 5], 2.0)
    assert (row == 1).all()


def test_a_cached_plan_checks_each_calls_addresses(fake, toys):
    row = DeviceArray.empty((64,), np.float32)
    toys.axpy(row[:32], row[:32], row[32:], 2.0)
    for _ in range(2):
        with pytest.raises(ValueError, match="shares memory with `y`"):
            toys.axpy(row[:32], row[32:], row[32:], 2.0)
    assert len(fake.launches) == 1


def test_interleaved_columns_do_not_overlap(toys):
    matrix = np.arange(512).reshape(4, 128).astype(ml_dtypes.bfloat16)
    toys.copy_rows(matrix[:, :64], matrix[:, 64:])
    np.testing.assert_array_equal(matrix[:, 64:], matrix[:, :64])


def test_a_declared_pair_may_be_one_array_but_not_shifted(toys):
    scale = cake.schedule(target="sm_90a", in_place=[("out", "x")])(toys.axpy.function)
    row = np.ones(8, np.float32)
    scale(row, None, row, 2.0)
    assert (row == 2).all()
    with pytest.raises(ValueError, match="shares memory"):
        scale(row[1:], None, row[:-1], 2.0)
    with pytest.raises(cake.ScheduleError, match="`in_place` has"):
        cake.schedule(target="sm_90a", in_place=("out", "x"))(toys.axpy.function)
