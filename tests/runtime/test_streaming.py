"""The order of the driver's calls while host rows stream through a stand-in card."""

import time

import numpy as np
import pytest
import scipy.sparse
from stand_in_driver import FakeDriver, put

from cake.runtime import rows, transfer
from cake.runtime.device import DeviceError
from cake.runtime.memory import DeviceArray

POINTS = np.random.default_rng(0).integers(0, 3, (127, 8)).astype(np.float32)
PIECE, PIECES = 4 * POINTS[0].nbytes, 32


@pytest.fixture
def card(monkeypatch, request):
    """It has room for 16 pieces, and lists each copy's source and size, and each allocation."""
    copies, allocations = [], []
    copy, allocate = FakeDriver.cuMemcpyHtoDAsync_v2, FakeDriver.cuMemAllocAsync

    def noting_copy(self, target, source, size, stream):
        copy(self, target, source, size)
        copies.append((source, size))
        return self.copy_status

    def noting_allocation(self, result, size, stream):
        allocations.append(size)
        allocate(self, result, size, stream)

    def pointer_attribute(self, result, attribute, address):
        put(result, "i", 1)
        return not self.is_pinned

    monkeypatch.setattr(FakeDriver, "cuMemcpyHtoDAsync_v2", noting_copy)
    monkeypatch.setattr(FakeDriver, "cuMemAllocAsync", noting_allocation)
    monkeypatch.setattr(FakeDriver, "cuPointerGetAttribute", pointer_attribute, raising=False)
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 100)
    monkeypatch.setattr(transfer, "WORTHWHILE_BYTES", 200)
    monkeypatch.setattr(rows, "LEAST_PIECE_BYTES", 0)
    monkeypatch.setattr(rows, "room_bytes", lambda: 16 * PIECE)
    fake = request.getfixturevalue("fake")
    fake.copies, fake.allocations, fake.is_pinned, fake.copy_status = copies, allocations, False, 0
    yield fake
    transfer._workers.cache_clear()


def sent(card):
    return sum(size for _, size in card.copies)


def read(streamed):
    return np.vstack([*streamed.map(lambda piece, _: piece.numpy())])


def test_every_piece_reaches_the_gpu_whole(card):
    np.testing.assert_array_equal(DeviceArray.of(POINTS).numpy(), POINTS)
    np.testing.assert_array_equal(rows.HostRows(scipy.sparse.csr_array(POINTS)).whole().numpy(), POINTS)
    streamed = rows.HostRows(POINTS[:, ::-1])
    pieces = list(streamed.map(lambda piece, along: (piece.numpy(), along), np.arange(len(POINTS))))
    assert not streamed.fits and len(pieces) == PIECES
    np.testing.assert_array_equal(np.vstack([piece for piece, _ in pieces]), POINTS[:, ::-1])
    np.testing.assert_array_equal(np.hstack([along for _, along in pieces]), range(len(POINTS)))


def test_the_next_two_pieces_travel_during_the_work_and_leave_its_piece_alone(card):
    def work(piece, numbers):
        wanted, deadline = min((numbers[0] // 4 + 3) * PIECE, POINTS.nbytes), time.monotonic() + 20
        while sent(card) < wanted and time.monotonic() < deadline:
            time.sleep(0.001)
        assert sent(card) == wanted and card.release_threshold > 1 << 60
        return piece.numpy()

    np.testing.assert_array_equal(np.vstack([*rows.HostRows(POINTS).map(work, np.arange(len(POINTS)))]), POINTS)
    assert card.release_threshold == 0


def test_later_passes_allocate_nothing_and_send_only_what_has_no_room(card):
    streamed = rows.HostRows(POINTS)
    with streamed.in_passes():
        np.testing.assert_array_equal(read(streamed), POINTS)
        for _ in range(2):
            card.copies.clear()
            np.testing.assert_array_equal(read(streamed), POINTS)
            assert sent(card) == (PIECES - 12) * PIECE
    assert card.allocations == [PIECE] * 15 and card.release_threshold == 0


@pytest.mark.parametrize("is_pinned", [False, True])
def test_pinned_memory_is_not_staged(card, is_pinned):
    card.is_pinned = is_pinned
    np.testing.assert_array_equal(read(rows.HostRows(POINTS)), POINTS)
    assert {0 <= source - POINTS.ctypes.data < POINTS.nbytes for source, _ in card.copies} == {is_pinned}


def test_nothing_is_left_on_its_way_after_a_failure(card):
    with pytest.raises(ZeroDivisionError):
        list(rows.HostRows(POINTS).map(lambda *_: 1 / 0))
    before, card.copy_status = sent(card), 1
    assert before <= 3 * PIECE and card.release_threshold == 0
    with pytest.raises(DeviceError, match="cuMemcpyHtoDAsync"):
        read(rows.HostRows(POINTS))
    assert not card.contexts
