"""The KV cache's memory. Which request has which page is the scheduler's business."""

from collections.abc import Sequence

import torch
from torch import Tensor

from finback.config import PAGE
from finback.layers.cache import CacheSpec


class KVCache:
    """One allocation, carved into the tensors that the layers' specs ask for.

    A page's number is the same in every tensor, so one page table serves all layers.
    """

    def __init__(
        self, specs: Sequence[Sequence[CacheSpec]], num_pages: int, device: torch.device
    ) -> None:
        """`specs` holds each layer's, as `Decoder.cache_specs` gives them."""
        self.num_pages = num_pages
        page_bytes = [PAGE * spec.bytes_per_token for layer in specs for spec in layer]
        self.bytes_per_page = sum(page_bytes)
        memory = torch.empty(self.nbytes, dtype=torch.uint8, device=device)
        regions = iter(memory.split([num_pages * size for size in page_bytes]))

        def carve(spec: CacheSpec) -> Tensor:
            return next(regions).view(spec.dtype).view(num_pages, spec.heads, PAGE, spec.width)

        self.layers = [{spec.name: carve(spec) for spec in layer} for layer in specs]

    @property
    def nbytes(self) -> int:
        return self.num_pages * self.bytes_per_page

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for layer in self.layers for tensor in layer.values()]
