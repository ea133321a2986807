"""Copies of pages between the GPU and the host, and which of them a step must wait for."""

import numpy as np

from finback.engine.step import PageCopy


class CopyQueue:
    """Numbers the copies from 1. Every rank makes them in that order, beside its steps.

    So a step is safe once it has waited for the last copy that touches its pages. No rank has to
    report that a copy is done, and a page need not be held while it is copied.
    """

    def __init__(self, pool_pages: int) -> None:
        self.unsent: list[PageCopy] = []
        self.restored_pages = 0
        self._count = 0
        # By page of the GPU's pool:
        self._last_copy = np.zeros(pool_pages, int)
        self._last_restore = np.zeros(pool_pages, int)

    def save(self, pages: list[int], host_pages: list[int]) -> None:
        self._add(pages, host_pages, to_host=True)

    def restore(self, pages: list[int], host_pages: list[int]) -> None:
        self._add(pages, host_pages, to_host=False)
        self._last_restore[pages] = self._count
        self.restored_pages += len(pages)

    def _add(self, pages: list[int], host_pages: list[int], to_host: bool) -> None:
        if pages:
            self._count += 1
            self._last_copy[pages] = self._count
            self.unsent.append(PageCopy(self._count, pages, host_pages, to_host))

    def take(self) -> list[PageCopy]:
        copies = self.unsent
        self.unsent = []
        return copies

    def before_reading(self, pages: list[int]) -> int:
        return int(self._last_restore[pages].max(initial=0))

    def before_writing(self, pages: list[int]) -> int:
        return int(self._last_copy[pages].max(initial=0))
