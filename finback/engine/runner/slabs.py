"""The host tier's memory, which a thread pins slab by slab while the server answers.

No kernel can be launched while a slab is being pinned. A long step covers that pause, but steps of
2 ms were 5% slower on an H100. So a busy rank pins only what its sequences are about to need, and
leaves the rest until it is idle.
"""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

from finback.weights.host import host_buffer, pin

log = logging.getLogger(__name__)

SLAB_BYTES = 32 * 2**20  # on an H200 its pause is 1.3 ms in huge pages, and 2.4 without
BURST_SLABS = 32  # pinned beyond the need, so that few short requests meet a pause
IDLE_SECONDS = 1.0


def _new_slab(pages: int, page_words: int, device: torch.device) -> Tensor:
    memory = host_buffer(pages * page_words * torch.int64.itemsize)
    slab = torch.frombuffer(memory, dtype=torch.int64).view(pages, page_words)
    if device.type == "cuda":
        _pin(slab, device)
    return slab


def _pin(slab: Tensor, device: torch.device) -> None:
    torch.cuda.set_device(device)  # or this thread would open a context on GPU 0
    slab.zero_()  # so that the page faults do not come while the driver holds its lock
    try:
        pin(slab)
    except RuntimeError as error:  # some sandboxes cap pinned memory. Copies work without it
        _warn_unpinned(str(error))


@cache
def _warn_unpinned(cause: str) -> None:
    log.warning(
        "Part of the host tier could not be pinned (%s), so its copies will stall steps: "
        "lower --hicache-size, or give --disable-hierarchical-cache",
        cause,
    )


class Slabs:
    """Host pages by number. They are pinned from the lowest, as `HostPool` hands them out."""

    def __init__(self, num_pages: int, page_words: int, device: torch.device) -> None:
        self._num_pages = num_pages
        self._page_words = page_words
        self._device = device
        self._slab_pages = max(SLAB_BYTES // (page_words * torch.int64.itemsize), 1)
        self._used_pages = 0  # the high-water mark of the pages that were asked for
        self._wanted_pages = 0  # these are pinned even while steps run
        self._wanted_more = threading.Condition()
        self._last_step = time.monotonic()
        pool = ThreadPoolExecutor(1)
        starts = range(0, num_pages, self._slab_pages)
        self._slabs = [pool.submit(self._allocate_when_due, start) for start in starts]
        pool.shutdown(wait=False)

    def page(self, number: int) -> Tensor:
        """One host page. The call waits until its slab is pinned."""
        self._used_pages = max(self._used_pages, number + 1)
        self._want(self._used_pages)
        slab, row = divmod(number, self._slab_pages)
        return self._slabs[slab].result()[row]

    def note_step(self, pages: int) -> None:
        """Pin ahead for a step's sequences, whose `pages` will be saved when they finish."""
        self._last_step = time.monotonic()
        self._want(self._used_pages + pages)

    def _want(self, pages: int) -> None:
        if pages > self._wanted_pages:
            with self._wanted_more:
                self._wanted_pages = pages + BURST_SLABS * self._slab_pages
                self._wanted_more.notify()

    def _allocate_when_due(self, start: int) -> Tensor:
        with self._wanted_more:
            while start >= self._wanted_pages and (seconds := self._seconds_until_idle()) > 0:
                self._wanted_more.wait(seconds)
        pages = min(self._slab_pages, self._num_pages - start)
        return _new_slab(pages, self._page_words, self._device)

    def _seconds_until_idle(self) -> float:
        return self._last_step + IDLE_SECONDS - time.monotonic()
