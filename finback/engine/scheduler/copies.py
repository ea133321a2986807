"""Copies of pages between the GPU and the host, and which of them a step must wait for."""

from collections import deque

import numpy as np

from finback.engine.step import PageCopy

# Steps queue behind the copies that a rank has launched, so a long context is saved in pieces.
# A piece holds 8,192 tokens, the default size of a step, so saving keeps up with prefill.
MAX_PAGES_IN_FLIGHT = 128


class CopyQueue:
    """Numbers the copies from 1. Every rank makes them in that order, beside its steps.

    So a step is safe once it has waited for the last copy that touches its pages. No rank has to
    report that a copy is done, and a page need not be held while it is copied.
    """

    def __init__(self, pool_pages: int) -> None:
        self.unsent: deque[PageCopy] = deque()
        self.restored_pages = 0
        self._in_flight: deque[PageCopy] = deque()
        self._count = 0
        self._newest_restore = 0
        # By page of the GPU's pool:
        self._last_copy = np.zeros(pool_pages, int)
        self._last_restore = np.zeros(pool_pages, int)

    def save(self, pages: list[int], host_pages: list[int]) -> None:
        """Joins the last unsent save if that has room, since every copy takes time to launch."""
        last = self.unsent[-1] if self.unsent else None
        if last and last.to_host and len(last.pages) + len(pages) <= MAX_PAGES_IN_FLIGHT:
            self._last_copy[pages] = last.number
            last.pages += pages
            last.host_pages += host_pages
            return
        for start in range(0, len(pages), MAX_PAGES_IN_FLIGHT):
            piece = slice(start, start + MAX_PAGES_IN_FLIGHT)
            self._add(pages[piece], host_pages[piece], to_host=True)

    def restore(self, pages: list[int], host_pages: list[int]) -> None:
        if pages:
            self._add(pages, host_pages, to_host=False)
            self._last_restore[pages] = self._count
            self._newest_restore = self._count
            self.restored_pages += len(pages)

    def _add(self, pages: list[int], host_pages: list[int], to_host: bool) -> None:
        self._count += 1
        self._last_copy[pages] = self._count
        self.unsent.append(PageCopy(self._count, pages, host_pages, to_host))

    def take(self, num_done: int, awaited: int) -> list[PageCopy]:
        """The copies to launch before a step that waits for copy number `awaited`.

        A save is held back while others are in flight, unless that step or a restore is behind it.
        """
        while self._in_flight and self._in_flight[0].number <= num_done:
            self._in_flight.popleft()
        last_urgent = max(awaited, self._newest_restore)
        room = MAX_PAGES_IN_FLIGHT - sum(len(copy.pages) for copy in self._in_flight)
        copies = []
        while self.unsent:
            room -= len(self.unsent[0].pages)
            if room < 0 and self.unsent[0].number > last_urgent:
                break
            copies.append(self.unsent.popleft())
        self._in_flight += copies
        return copies

    def before_reading(self, pages: list[int]) -> int:
        return int(self._last_restore[pages].max(initial=0))

    def before_writing(self, pages: list[int]) -> int:
        return int(self._last_copy[pages].max(initial=0))
