"""The KV cache's memory. Which request has which page is the scheduler's business."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from finback.arrays import cdiv
from finback.config import PAGE
from finback.config.windows import Window
from finback.layers.cache import CacheSpec

ALIGNMENT = 128  # bytes, of a tensor's part of a page: a line of the GPU's caches


class Bank(NamedTuple):
    """Cache tensors of one size, viewed as int64, so that one operation moves a page of each."""

    words: Tensor  # int64 [pages, tensors, words]
    replicated: bool = False  # see `CacheSpec`


def _banks(memory: Tensor, specs: list[CacheSpec], num_pages: int) -> list[Bank]:
    banks = []
    words = memory.view(torch.int64)
    runs = groupby(specs, key=lambda spec: (spec.page_bytes, spec.replicated))
    for (page_bytes, replicated), run in runs:
        tensors = len(list(run))
        size = tensors * num_pages * page_bytes // words.itemsize
        banks.append(Bank(words[:size].view(tensors, num_pages, -1).transpose(0, 1), replicated))
        words = words[size:]
    return banks


class _Place(NamedTuple):
    """One tensor of the allocation."""

    spec: CacheSpec  # without its window
    number: int  # among those of that spec


def _places(specs: Sequence[Sequence[CacheSpec]]) -> list[list[_Place]]:
    """Each layer's. The n-th layer of one window shares its tensors with the n-th of another."""
    numbers: defaultdict[CacheSpec, Iterator[int]] = defaultdict(count)
    return [
        [_Place(spec._replace(window=None), next(numbers[spec])) for spec in layer]
        for layer in specs
    ]


class KVCache:
    """One allocation, carved into the tensors that the layers' specs ask for.

    A page's number is the same in every tensor, so one page table serves all layers that have the
    same window. A page is in one table at a time, so layers with different windows can share a
    tensor, and the pool needs no fixed share for each.

    That takes tables whose tensors are alike. With compressed caches they are not, so there each
    page lies in one piece, which every table carves in its own way.
    """

    def __init__(
        self, specs: Sequence[Sequence[CacheSpec]], num_pages: int, device: torch.device
    ) -> None:
        """`specs` holds each layer's, as `Decoder.cache_specs` gives them."""
        self.num_pages = num_pages
        if all(spec.entries == PAGE for layer in specs for spec in layer):
            self._carve_by_tensor(specs, device)
        else:
            self._carve_by_page(specs, device)

    def _carve_by_tensor(self, specs: Sequence[Sequence[CacheSpec]], device: torch.device) -> None:
        num_pages = self.num_pages
        layers = _places(specs)
        places = list(dict.fromkeys(place for layer in layers for place in layer))
        # Only neighbouring tensors of one size can form a `Bank`.
        places.sort(key=lambda place: place.spec.page_bytes)
        page_bytes = [place.spec.page_bytes for place in places]
        self.bytes_per_page = sum(page_bytes)
        memory = torch.empty(self.nbytes, dtype=torch.uint8, device=device)
        regions = memory.split([num_pages * size for size in page_bytes])
        self.tensors = [
            region.view(spec.dtype).view(num_pages, spec.heads, PAGE, spec.width)
            for (spec, _), region in zip(places, regions, strict=True)
        ]
        tensor_at = dict(zip(places, self.tensors, strict=True))
        self.layers = [{place.spec.name: tensor_at[place] for place in layer} for layer in layers]
        self.banks = _banks(memory, [place.spec for place in places], num_pages)

    def _carve_by_page(self, specs: Sequence[Sequence[CacheSpec]], device: torch.device) -> None:
        used: defaultdict[Window, int] = defaultdict(int)  # bytes, of each table's page
        placed: list[list[tuple[CacheSpec, int]]] = []
        for layer in specs:
            placed.append([])
            for spec in layer:
                placed[-1].append((spec, used[spec.window]))
                used[spec.window] += cdiv(spec.page_bytes, ALIGNMENT) * ALIGNMENT
        self.bytes_per_page = max(used.values())
        memory = torch.empty(self.nbytes, dtype=torch.uint8, device=device)

        def tensor(spec: CacheSpec, offset: int) -> Tensor:
            item_bytes = spec.dtype.itemsize
            shape = (self.num_pages, spec.heads, spec.entries, spec.width)
            strides = (self.bytes_per_page // item_bytes, spec.entries * spec.width, spec.width, 1)
            return memory.view(spec.dtype).as_strided(shape, strides, offset // item_bytes)

        self.layers = [{spec.name: tensor(spec, at) for spec, at in layer} for layer in placed]
        self.tensors = [each for layer in self.layers for each in layer.values()]
        replicated = all(spec.replicated for layer in specs for spec in layer)
        self.banks = [Bank(memory.view(torch.int64).view(self.num_pages, 1, -1), replicated)]

    @property
    def nbytes(self) -> int:
        return self.num_pages * self.bytes_per_page
