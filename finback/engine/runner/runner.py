"""Runs steps on one rank: through CUDA graphs where they fit, and never waiting for the device."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from finback.arrays import Array
from finback.engine.limits import Limits
from finback.engine.runner.drafters import Drafter, drafter_kind
from finback.engine.runner.future_tokens import FutureTokens
from finback.engine.runner.graphs import Graphs, Job
from finback.engine.runner.host_cache import HostCache
from finback.engine.runner.inputs import EMPTY_STEP, InputBuffer, StagedBatch
from finback.engine.runner.kv_cache import Bank, KVCache
from finback.engine.runner.sampler import Sampler
from finback.engine.runner.sizes import (
    DECODE_SIZES,
    MAX_GRAPH_TOKENS,
    buffer_tokens,
    covering,
    padded,
    unpadded,
)
from finback.engine.runner.transfer import PendingOutput, upload
from finback.engine.step import ForwardStep, PageCopy, SampleStep
from finback.kernels.attention.batch import Batch, BatchShape
from finback.kernels.attention.tiling import DecodeBounds, Tiling, choose_tiling, with_backend
from finback.kernels.device import runs_triton
from finback.models.decoder import Decoder


class Runner:
    """One rank's model, KV cache and graphs. It knows nothing of requests, only steps.

    `forward` leaves the final hidden states in `hidden`, where `sample` finds them.
    """

    def __init__(
        self,
        model: Decoder,
        limits: Limits,
        cache_dtype: torch.dtype | None = None,
        attention_backend: str = "triton",
    ) -> None:
        embedding = model.vocabulary.embedding
        self.model = model
        self.limits = limits
        self.device = embedding.device
        self.dtype = embedding.dtype
        self.device_name = torch.cuda.get_device_name() if embedding.is_cuda else "CPU"
        self.on_triton = runs_triton(self.device, self.dtype)
        self.cache_dtype = cache_dtype or self.dtype

        pad = padded if self.on_triton else unpadded
        self.graphs = Graphs()
        max_tokens = buffer_tokens(limits.step_tokens)
        tilings = self._tilings(attention_backend, max_tokens)
        self.inputs = InputBuffer(limits, tilings, pad, self.device)
        self.future = FutureTokens(limits, self.device)
        self._outputs = embedding.new_zeros(max_tokens, model.output_width)
        self.hidden = self._outputs[:, : embedding.shape[1]]
        self.sampler = Sampler(model.vocabulary, self.hidden, self.future, self.graphs, limits, pad)
        self.drafter: Drafter | None = None
        if limits.drafts:
            self.drafter = drafter_kind(model)(
                model, self._outputs, self.inputs, self.future, self.sampler, self.graphs
            )
        self.allocate_cache(num_pages=1)  # enough to measure what memory is left

    def _tilings(self, backend: str, max_tokens: int) -> tuple[Tiling, ...]:
        """One for each kind of attention in the model."""
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        item_bytes = min(self.cache_dtype.itemsize, 2)  # float32 runs no kernel
        scales = {attention.heads: attention.scale for attention in self.model.attentions}
        pages = self.limits.sequence_pages
        bounds = DecodeBounds(pages, self.limits.decode_kernel_pages, max_tokens)
        tilings = []
        for heads, scale in scales.items():
            tiling = choose_tiling(heads, self.limits.drafts + 1, item_bytes, bounds)
            tilings.append(with_backend(tiling, backend, scale, like, MAX_GRAPH_TOKENS, pages))
        return tuple(tilings)

    def allocate_cache(self, num_pages: int) -> None:
        self.cache = KVCache(self.model.cache_specs(self.cache_dtype), num_pages, self.device)
        if self.drafter:
            self.drafter.use_cache(self.cache)
        self.allocate_host_cache(num_pages=0)

    @property
    def banks(self) -> list[Bank]:
        """All that a page consists of."""
        return self.cache.banks + (self.drafter.banks() if self.drafter else [])

    def allocate_host_cache(self, num_pages: int) -> None:
        self.host_cache = HostCache(self.banks, num_pages, self.model.groups.attn_tp)

    def copy(self, copy: PageCopy) -> None:
        self.host_cache.launch(copy)

    def copies_done(self) -> int:
        return self.host_cache.num_done()

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        self.graphs.capture(self._graph_jobs())
        self.inputs.captured_shapes = self.inputs.graph_shapes()

    def _graph_jobs(self) -> Iterator[Job]:
        for shape in reversed(self.inputs.graph_shapes()):
            staged = self.inputs.stage(EMPTY_STEP, shape)
            yield self.forward_job(staged)
            if self.drafter:
                yield from self.drafter.forward_jobs(staged)
        for size in reversed(covering(DECODE_SIZES, self.limits.samples)):
            yield from self.sampler.graph_jobs(size)
            if self.drafter:
                yield self.drafter.sample_job(size)

    @torch.inference_mode()
    def forward(self, step: ForwardStep, shape: BatchShape | None = None) -> None:
        """Launch the first half of a step, padded to `shape` if one is given."""
        self.host_cache.prepare_for(step)
        self._forward_step = step
        if step.shallow:
            self._staged = self.inputs.stage(step.shallow, shape)
            self.model.run_shallow(*self._resolve(self._staged), self.cache.layers)
            if not len(step.tokens):
                return
        self._staged = self.inputs.stage(step, shape)
        job = self.forward_job(self._staged)
        has_graph = job.key in self.graphs.captured
        if step.read_tokens is None or has_graph or not self.model.can_drop_tokens:
            self.graphs.run(job)
        else:
            self._forward_dropping(self._staged, step.read_tokens)

    def forward_job(self, staged: StagedBatch) -> Job:
        return Job(("forward", staged.shape), partial(self._forward, staged))

    def _forward(self, staged: StagedBatch) -> None:
        tokens, batch = self._resolve(staged)
        self._outputs[: len(tokens)] = self.model(tokens, batch, self.cache.layers)

    def _forward_dropping(self, staged: StagedBatch, read_tokens: Array) -> None:
        """Only the `read_tokens` get outputs. A graph cannot do so, as their count varies."""
        count = len(read_tokens)
        (kept,) = upload(self.device, np.resize(read_tokens, self.inputs.pad(max(count, 1))))
        outputs = self.model(*self._resolve(staged), self.cache.layers, kept)
        self._outputs[kept[:count]] = outputs[:count]

    def _resolve(self, staged: StagedBatch) -> tuple[Tensor, Batch]:
        batch = staged.view()
        tokens = self.future.resolve(batch)
        if self.drafter:
            self.drafter.observe(tokens, batch)
        return tokens, batch

    @torch.inference_mode()
    def sample(self, step: SampleStep) -> PendingOutput:
        """Launch the second half."""
        prompt_logprobs = self.sampler.prompt_logprobs(step)
        logprobs = self.sampler(step)
        drafts = None
        num_accepted = None
        if self.drafter:
            drafts = self.drafter.propose(self._forward_step, self._staged, step)
            num_accepted = self.sampler.num_accepted[: len(step.rows)]
        tokens = self.sampler.tokens[: len(step.token_indices)]
        return PendingOutput(tokens, logprobs, prompt_logprobs, num_accepted, drafts)
