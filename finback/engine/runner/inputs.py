"""Putting forward steps into the one device buffer that kernels and graphs read them from."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from finback.arrays import NOTHING
from finback.engine.limits import Limits
from finback.engine.runner.sizes import DECODE_SIZES, MIXED_SIZES, buffer_tokens, covering
from finback.engine.runner.transfer import pinned_words
from finback.engine.step import Extent, ForwardStep
from finback.kernels.attention.batch import Batch, BatchShape
from finback.kernels.attention.plan import prefill_pages
from finback.kernels.attention.tiling import Tiling

GRAPH_PREFILL_PAGES = 512  # a step whose chunks attend to more runs without a graph
EMPTY_STEP = ForwardStep(NOTHING, NOTHING, NOTHING, NOTHING)


class StagedBatch(NamedTuple):
    """The step that the buffer holds. Its views take time to make, and a graph needs none."""

    shape: BatchShape
    buffer: Tensor

    def view(self) -> Batch:
        return self.shape.view(self.buffer)


class InputBuffer:
    """Chooses each step's shape, plans its attention, and copies it to the device."""

    def __init__(
        self,
        limits: Limits,
        tilings: tuple[Tiling, ...],
        pad: Callable[[int], int],
        device: torch.device,
    ) -> None:
        self.pad = pad
        self.max_tokens = pad(limits.step_tokens)
        self.captured_shapes: list[BatchShape] = []
        self._tilings = tilings
        largest = self.shape(buffer_tokens(limits.step_tokens), prefill_pages=0)
        size = largest.pages_start + len(limits.windows) * limits.running * limits.sequence_pages
        self.buffer = torch.zeros(size, dtype=torch.int32, device=device)

    def shape(self, tokens: int, prefill_pages: int) -> BatchShape:
        return BatchShape(tokens, prefill_pages, self._tilings)

    def graph_shapes(self) -> list[BatchShape]:
        """In the order in which a step tries them."""
        sizes = [(size, 0) for size in covering(DECODE_SIZES, self.max_tokens)]
        sizes += [(size, GRAPH_PREFILL_PAGES) for size in covering(MIXED_SIZES, self.max_tokens)]
        return [self.shape(tokens, pages) for tokens, pages in sorted(sizes)]

    def extent(self, step: ForwardStep) -> Extent:
        pages = max(prefill_pages(step, tiling) for tiling in self._tilings)
        return Extent(len(step.tokens), pages)

    def stage(self, step: ForwardStep, shape: BatchShape | None = None) -> StagedBatch:
        """Unless a shape is given, the step takes the first captured one that holds it."""
        if shape is None:
            extent = step.padded_to or self.extent(step)
            needed = self.shape(self.pad(extent.tokens), extent.prefill_pages)
            shape = next((each for each in self.captured_shapes if each.holds(needed)), needed)
        host = pinned_words(self.buffer.device, shape.pages_start + len(step.pages))
        shape.write(host.numpy(), step)
        self.buffer[: len(host)].copy_(host, non_blocking=True)
        return StagedBatch(shape, self.buffer)
