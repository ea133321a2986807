"""Runs steps on one rank: through a CUDA graph if one fits, and never waiting for the device."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finback.config import PAGE
from finback.engine.sampler import Pending, Sampler
from finback.engine.scheduler import Limits
from finback.engine.sizes import DECODE_SIZES, MIXED_SIZES, covering, padded
from finback.engine.step import Step
from finback.kernels.attention_tiling import attention_tiling
from finback.kernels.batch import DecodeKernel, Layout, Sequences
from finback.kernels.device import runs_triton
from finback.models.decoder import Decoder

GRAPH_PREFILL_PAGES = 512  # a step whose chunks attend to more runs without a graph
NO_SEQUENCES = Sequences(*np.zeros((3, 0), int))


class Graph(NamedTuple):
    layout: Layout
    graph: torch.cuda.CUDAGraph


class Runner:
    def __init__(
        self, model: Decoder, limits: Limits, cache_dtype: torch.dtype | None = None
    ) -> None:
        embedding = model.vocabulary.embedding
        self.model, self.limits = model, limits
        self.device, self.dtype = embedding.device, embedding.dtype
        self._cache_dtype = cache_dtype or self.dtype
        self.tiling = attention_tiling(model.heads, item_bytes=min(self._cache_dtype.itemsize, 2))
        self._pad = padded if runs_triton(self.device, self.dtype) else int
        self.sampler = Sampler(model.vocabulary, limits.running, self._pad)
        self.most_tokens = self._pad(limits.step_tokens)
        sequences = limits.running * -(-limits.max_length // PAGE)
        size = Layout(max(self.most_tokens, MIXED_SIZES[-1]), 0, self.tiling).size(sequences)
        # Graphs hold the addresses of these two, and of the cache.
        self._batch = torch.zeros(size, dtype=torch.int32, device=self.device)
        self._hidden = embedding.new_empty(MIXED_SIZES[-1], embedding.shape[1])
        self.graphs: list[Graph] = []
        self._other_decode: Callable[[int, Sequences], DecodeKernel] | None = None
        self.allocate_cache(pages=1)

    def use_flashinfer(self) -> None:
        from finback.kernels.flashinfer_decode import FlashInfer

        scale = self.model.layers[0].attention.scale
        pages = MIXED_SIZES[-1] * -(-self.limits.max_length // PAGE)
        self._other_decode = FlashInfer(self.tiling, scale, self._hidden, pages).plan

    def _plan_other(self, layout: Layout, sequences: Sequences) -> DecodeKernel | None:
        """Larger steps are nearly all prompt, and keep our kernel for their few decodes."""
        if self._other_decode and layout.tokens <= MIXED_SIZES[-1]:
            return self._other_decode(layout.tokens, sequences)
        return None

    def allocate_cache(self, pages: int) -> None:
        _, heads, width, latent = self.model.heads
        tensors = 1 if latent else 2  # a latent row is both key and value
        shape = (len(self.model.layers), tensors, pages, heads, PAGE, width)
        self.cache = torch.empty(shape, dtype=self._cache_dtype, device=self.device)

    def graph_layouts(self) -> list[Layout]:
        """In the order in which a step tries them."""
        sizes = [(size, 0) for size in covering(DECODE_SIZES, self.most_tokens)]
        sizes += [(size, GRAPH_PREFILL_PAGES) for size in covering(MIXED_SIZES, self.most_tokens)]
        return [Layout(*size, self.tiling) for size in sorted(sizes)]

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        """Largest first, so that the others fit in its memory."""
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            layouts = self.graph_layouts()
            self.forward_nothing(layouts[-1])  # cuBLAS sets up a stream on first use
            for layout in reversed(layouts):
                graph, other = torch.cuda.CUDAGraph(), self._plan_other(layout, NO_SEQUENCES)
                graph.capture_begin(pool, capture_error_mode="thread_local")
                self._hidden[: layout.tokens] = self._forward(layout, other)
                graph.capture_end()
                self.graphs.insert(0, Graph(layout, graph))
        torch.cuda.synchronize()

    @torch.inference_mode()
    def launch(self, step: Step, layout: Layout | None = None) -> Pending:
        """A `layout` forces the step to run without a graph, padded to it."""
        sequences = Sequences(step.starts, step.counts, step.pages)
        needed = Layout(
            self._pad(len(step.tokens)), sequences.prefill_pages(self.tiling), self.tiling
        )
        graph = None if layout else next((g for g in self.graphs if g.layout.holds(needed)), None)
        layout = graph.layout if graph else layout or needed
        # The pinned allocator does not reuse this block until the copy from it has finished.
        size, pinned = layout.size(len(step.pages)), self.device.type == "cuda"
        staged = torch.empty(size, dtype=torch.int32, pin_memory=pinned)
        layout.write(staged.numpy(), step.tokens, sequences)
        self._batch[:size].copy_(staged, non_blocking=True)
        other = self._plan_other(layout, sequences)
        if graph:
            graph.graph.replay()
        return self.sampler(self._hidden if graph else self._forward(layout, other), step)

    @torch.inference_mode()
    def forward_nothing(self, layout: Layout) -> None:
        """Launch the body's kernels for a step that is all padding."""
        self._batch.zero_()
        self._forward(layout, self._plan_other(layout, NO_SEQUENCES))

    def _forward(self, layout: Layout, other: DecodeKernel | None) -> Tensor:
        batch = layout.view(self._batch, other)
        return self.model(self.sampler.resolve(batch.tokens), batch, self.cache)
