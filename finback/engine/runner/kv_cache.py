"""The KV cache's memory. Which request has which page is the scheduler's business."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from finback.config import PAGE
from finback.layers.cache import CacheSpec


class Bank(NamedTuple):
    """Cache tensors of one size, viewed as int64, so that one operation moves a page of each."""

    words: Tensor  # int64 [pages, tensors, words]
    replicated: bool = False  # see `CacheSpec`


def _banks(memory: Tensor, specs: list[CacheSpec], num_pages: int) -> list[Bank]:
    banks = []
    words = memory.view(torch.int64)
    runs = groupby(specs, key=lambda spec: (PAGE * spec.bytes_per_token, spec.replicated))
    for (page_bytes, replicated), run in runs:
        count = len(list(run))
        size = count * num_pages * page_bytes // words.itemsize
        banks.append(Bank(words[:size].view(count, num_pages, -1).transpose(0, 1), replicated))
        words = words[size:]
    return banks


class KVCache:
    """One allocation, carved into the tensors that the layers' specs ask for.

    A page's number is the same in every tensor, so one page table serves all layers.
    """

    def __init__(
        self, specs: Sequence[Sequence[CacheSpec]], num_pages: int, device: torch.device
    ) -> None:
        """`specs` holds each layer's, as `Decoder.cache_specs` gives them."""
        self.num_pages = num_pages
        all_specs = [spec for layer in specs for spec in layer]
        page_bytes = [PAGE * spec.bytes_per_token for spec in all_specs]
        self.bytes_per_page = sum(page_bytes)
        memory = torch.empty(self.nbytes, dtype=torch.uint8, device=device)
        regions = iter(memory.split([num_pages * size for size in page_bytes]))

        def carve(spec: CacheSpec) -> Tensor:
            return next(regions).view(spec.dtype).view(num_pages, spec.heads, PAGE, spec.width)

        self.layers = [{spec.name: carve(spec) for spec in layer} for layer in specs]
        self.banks = _banks(memory, all_specs, num_pages)

    @property
    def nbytes(self) -> int:
        return self.num_pages * self.bytes_per_page

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for layer in self.layers for tensor in layer.values()]
