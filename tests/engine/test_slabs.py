"""The host tier's memory is pinned before it is needed, and otherwise not beside steps."""

import time
from unittest import mock

import pytest
import torch

from finback.engine.runner import slabs
from finback.engine.runner.slabs import Slabs

PAGES = 100
SLAB_PAGES = 2
BURST_PAGES = 3 * SLAB_PAGES
PAGE_WORDS = 8


class Pinning:
    """A rank that has just run a step, on a clock that only the test moves."""

    def __init__(self, monkeypatch):
        self.now = 0
        self._new_slab = mock.Mock(wraps=slabs._new_slab)
        monkeypatch.setattr(slabs, "SLAB_BYTES", SLAB_PAGES * PAGE_WORDS * 8)
        monkeypatch.setattr(slabs, "BURST_SLABS", BURST_PAGES // SLAB_PAGES)
        monkeypatch.setattr(slabs, "IDLE_SECONDS", 0.01)
        monkeypatch.setattr(slabs, "_new_slab", self._new_slab)
        monkeypatch.setattr(slabs, "time", mock.Mock(monotonic=lambda: self.now))
        self.slabs = Slabs(PAGES, PAGE_WORDS, torch.device("cpu"))

    def stops_at(self, pages):
        deadline = time.monotonic() + 10
        while self._new_slab.call_count * SLAB_PAGES < pages and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.05)
        return self._new_slab.call_count * SLAB_PAGES == pages


@pytest.fixture
def pinning(monkeypatch):
    found = Pinning(monkeypatch)
    yield found
    found.slabs.page(PAGES - 1)  # which ends its thread


def test_a_busy_rank_pins_only_what_its_sequences_will_need(pinning):
    assert pinning.stops_at(0)
    pinning.slabs.note_step(pages=10)
    assert pinning.stops_at(10 + BURST_PAGES)
    pinning.slabs.note_step(pages=10 + BURST_PAGES)
    assert pinning.stops_at(10 + BURST_PAGES)
    pinning.slabs.page(9)
    pinning.slabs.note_step(pages=10)
    assert pinning.stops_at(20 + BURST_PAGES)


def test_a_page_that_no_step_announced_is_pinned_at_once(pinning):
    pinning.slabs.page(41).fill_(7)
    assert pinning.slabs.page(41).tolist() == [7] * PAGE_WORDS
    assert pinning.stops_at(42 + BURST_PAGES)


def test_an_idle_rank_pins_the_rest(pinning):
    pinning.now = 5
    assert pinning.stops_at(PAGES)


def pretended_cuda(check_error):
    return mock.patch.multiple(
        torch.cuda, set_device=mock.Mock(), cudart=mock.Mock(), check_error=check_error
    )


def test_memory_that_cannot_be_pinned_is_used_with_one_warning(caplog):
    with pretended_cuda(mock.Mock(side_effect=RuntimeError("out of memory (2)"))):
        unpinned = [slabs._new_slab(2, 8, torch.device("cuda")) for _ in range(3)]
    assert all(slab.shape == (2, 8) for slab in unpinned)
    assert caplog.text.count("could not be pinned (out of memory (2))") == 1


def test_memory_stays_pinned_while_any_view_of_it_lives():
    with pretended_cuda(mock.Mock()):
        unpin = torch.cuda.cudart().cudaHostUnregister
        view = slabs._new_slab(2, 8, torch.device("cuda")).view(torch.uint8)
    unpin.assert_not_called()
    address = view.data_ptr()
    del view
    unpin.assert_called_once_with(address)
