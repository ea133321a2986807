"""Putting steps into the one device buffer that kernels and graphs read them from."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from finback.arrays import NOTHING
from finback.engine.limits import Limits
from finback.engine.runner.sizes import DECODE_SIZES, MIXED_SIZES, covering
from finback.engine.runner.transfer import staging
from finback.engine.step import ForwardStep
from finback.kernels.attention.batch import Batch, BatchShape, DecodeKernel, Sequences
from finback.kernels.attention.tiling import attention_tiling
from finback.layers.attention import Attention

GRAPH_PREFILL_PAGES = 512  # a step whose chunks attend to more runs without a graph
NO_STEP = ForwardStep(NOTHING, NOTHING, NOTHING, NOTHING)


class StagedBatch(NamedTuple):
    """The step that the buffer holds."""

    layout: BatchShape
    buffer: Tensor
    other_decode: DecodeKernel | None

    def batch(self) -> Batch:
        return self.layout.view(self.buffer, self.other_decode)


def _sequences(step: ForwardStep) -> Sequences:
    return Sequences(step.starts, step.counts, step.pages)


class InputBuffer:
    def __init__(
        self,
        limits: Limits,
        attention: Attention,
        backend: str,
        dtype: torch.dtype,
        cache_dtype: torch.dtype,
        pad: Callable[[int], int],
        device: torch.device,
    ) -> None:
        """One plan serves all layers, so they must all attend as `attention` does."""
        tiling = attention_tiling(attention.heads, limits.drafts + 1, min(cache_dtype.itemsize, 2))
        self.tiling, self.pad, self.most_tokens = tiling, pad, pad(limits.step_tokens)
        largest = BatchShape(max(self.most_tokens, MIXED_SIZES[-1]), 0, tiling)
        size = largest.size(limits.running * limits.sequence_pages)
        self.buffer = torch.zeros(size, dtype=torch.int32, device=device)
        self.preferred: list[BatchShape] = []  # those that have graphs
        self.other_decode: Callable[[int, Sequences], DecodeKernel] | None = None
        if backend == "flashinfer":
            from finback.kernels.attention.flashinfer import FlashInfer

            like = torch.empty(0, dtype=dtype, device=device)
            pages = MIXED_SIZES[-1] * limits.sequence_pages
            self.other_decode = FlashInfer(tiling, attention.scale, like, pages).plan

    def graph_layouts(self) -> list[BatchShape]:
        """In the order in which a step tries them."""
        sizes = [(size, 0) for size in covering(DECODE_SIZES, self.most_tokens)]
        sizes += [(size, GRAPH_PREFILL_PAGES) for size in covering(MIXED_SIZES, self.most_tokens)]
        return [BatchShape(*size, self.tiling) for size in sorted(sizes)]

    def extent(self, step: ForwardStep) -> list[int]:
        """What decides a step's layout: its tokens, and the pages that its long chunks read."""
        return [len(step.tokens), _sequences(step).prefill_pages(self.tiling)]

    def load(self, step: ForwardStep, layout: BatchShape | None = None) -> StagedBatch:
        if layout is None:
            tokens, pages = step.padded_to or self.extent(step)
            needed = BatchShape(self.pad(tokens), pages, self.tiling)
            layout = next((each for each in self.preferred if each.holds(needed)), needed)
        sequences = _sequences(step)
        staged = staging(self.buffer.device, layout.size(len(step.pages)))
        layout.write(staged.numpy(), step.tokens, sequences)
        self.buffer[: len(staged)].copy_(staged, non_blocking=True)
        # Steps beyond the graphs are nearly all prompt, and keep our kernel for their few decodes.
        plan = self.other_decode if layout.tokens <= MIXED_SIZES[-1] else None
        return StagedBatch(layout, self.buffer, plan(layout.tokens, sequences) if plan else None)
