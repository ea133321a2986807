"""The KV pages in host memory, and the copies to and from them, which run beside the steps."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finback.distributed.groups import Group
from finback.engine.runner.kv_cache import Bank
from finback.engine.runner.slabs import Slabs
from finback.engine.runner.transfer import upload
from finback.engine.step import ForwardStep, PageCopy

STAGED_BYTES = 64 * 2**20  # of pages that are on their way at one time, and take GPU memory


class _Shards(NamedTuple):
    """A bank whose rows are cut into equal shards, of which this rank keeps one on the host."""

    words: Tensor  # [pages, tensors, shards, words]
    rank: int

    @property
    def own(self) -> Tensor:
        return self.words[:, :, self.rank]


def _shards_of(bank: Bank, group: Group) -> _Shards:
    """A replicated bank is kept once: each rank saves one shard of every page."""
    if bank.replicated and bank.words.shape[2] % group.size == 0:
        return _Shards(bank.words.unflatten(2, (group.size, -1)), group.rank)
    return _Shards(bank.words[:, :, None], 0)


def host_page_bytes(banks: Sequence[Bank], group: Group) -> int:
    """What a page takes of host memory, on each rank."""
    return sum(_shards_of(bank, group).own[0].nbytes for bank in banks)


class _Launched(NamedTuple):
    copy: PageCopy
    done: torch.cuda.Event | None


class HostCache:
    """One rank's part of the host tier. The scheduler's `CopyQueue` says when to wait for what.

    A page lies in one piece on the host, so DMA moves it at the link's full speed. On the GPU it is
    spread over the layers, so it is gathered or scattered on the way.
    """

    def __init__(self, banks: Sequence[Bank], num_pages: int, group: Group) -> None:
        self.num_pages = num_pages
        self._group = group
        self._banks = [_shards_of(bank, group) for bank in banks]
        self._device = banks[0].words.device
        self._stream = torch.cuda.Stream() if self._device.type == "cuda" else None
        self._bank_words = [bank.own[0].numel() for bank in self._banks]
        self._page_words = sum(self._bank_words)
        whole_page_bytes = sum(bank.words[0].nbytes for bank in self._banks)
        self._staged_pages = max(STAGED_BYTES // whole_page_bytes, 1)
        self._slabs = Slabs(num_pages, self._page_words, self._device)
        self._running: deque[_Launched] = deque()
        self._unawaited: deque[_Launched] = deque()
        self._num_done = 0

    @torch.inference_mode()
    def launch(self, copy: PageCopy) -> None:
        """It starts when the steps launched so far have ended, as they may still use its pages."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        move = self._save if copy.to_host else self._restore
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for pages, host_pages in self._stages(copy):
                move(pages, [self._slabs.page(page) for page in host_pages])
        launched = _Launched(copy, self._stream.record_event() if self._stream else None)
        self._running.append(launched)
        self._unawaited.append(launched)
        self.num_done()  # or on a rank that is never asked, the list would grow

    def num_done(self) -> int:
        while self._running and (not (event := self._running[0].done) or event.query()):
            self._num_done = self._running.popleft().copy.number
        return self._num_done

    def prepare_for(self, step: ForwardStep) -> None:
        self._slabs.note_step(len(step.pages))
        self.await_copy(step.after_copy)

    def await_copy(self, number: int) -> None:
        """Make the steps launched from now on wait for that copy. The host does not wait."""
        while self._unawaited and self._unawaited[0].copy.number <= number:
            copy, done = self._unawaited.popleft()
            if done:
                done.wait()
            if not copy.to_host:
                self._exchange_shards(copy)

    def _stages(self, copy: PageCopy) -> Iterator[tuple[Tensor, list[int]]]:
        (pages,) = upload(self._device, np.array(copy.pages))
        for start in range(0, len(pages), self._staged_pages):
            stage = slice(start, start + self._staged_pages)
            yield pages[stage], copy.host_pages[stage]

    def _save(self, pages: Tensor, host_pages: list[Tensor]) -> None:
        staged = torch.cat([bank.own[pages].flatten(1) for bank in self._banks], dim=1)
        for host_page, page in zip(host_pages, staged, strict=True):
            host_page.copy_(page, non_blocking=True)

    def _restore(self, pages: Tensor, host_pages: list[Tensor]) -> None:
        staged = pages.new_empty(len(pages), self._page_words, dtype=torch.int64)
        for host_page, page in zip(host_pages, staged, strict=True):
            page.copy_(host_page, non_blocking=True)
        for bank, words in zip(self._banks, staged.split(self._bank_words, dim=1), strict=True):
            bank.own[pages] = words.unflatten(1, bank.own.shape[1:])

    @torch.inference_mode()
    def _exchange_shards(self, copy: PageCopy) -> None:
        """On the steps' stream, because collectives on two streams can deadlock.

        A rank's own shard is left alone: a later copy may already be writing it.
        """
        for bank in self._banks:
            if bank.words.shape[2] == 1:
                continue
            for pages, _ in self._stages(copy):
                gathered = self._group.all_gather(bank.own[pages].contiguous())
                shards = gathered.unflatten(0, (self._group.size, -1)).movedim(0, 2)
                for others in (slice(bank.rank), slice(bank.rank + 1, None)):
                    bank.words[pages, :, others] = shards[:, :, others]
