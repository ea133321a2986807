"""Runs steps on one rank: through CUDA graphs where they fit, and never waiting for the device."""

from collections.abc import Hashable, Iterator
from functools import partial

import torch
from torch import Tensor

from finback.engine.limits import Limits
from finback.engine.runner.drafters import Drafter, LayerDrafter, NgramDrafter
from finback.engine.runner.future_tokens import FutureTokens
from finback.engine.runner.graphs import Graphs, Work
from finback.engine.runner.inputs import NO_STEP, InputBuffer, StagedBatch
from finback.engine.runner.kv_cache import KVCache
from finback.engine.runner.penalties import Penaliser
from finback.engine.runner.sampler import Sampler
from finback.engine.runner.sizes import DECODE_SIZES, MIXED_SIZES, covering, padded
from finback.engine.runner.transfer import Pending
from finback.engine.step import ForwardStep, SampleStep
from finback.kernels.attention.batch import BatchShape
from finback.kernels.device import runs_triton
from finback.models.decoder import Decoder


class Runner:
    def __init__(
        self,
        model: Decoder,
        limits: Limits,
        cache_dtype: torch.dtype | None = None,
        attention_backend: str = "triton",
    ) -> None:
        embedding = model.vocabulary.embedding
        self.model, self.limits, self.graphs = model, limits, Graphs()
        self.device, self.dtype = embedding.device, embedding.dtype
        self.device_name = torch.cuda.get_device_name() if embedding.is_cuda else "CPU"
        self.on_triton = runs_triton(self.device, self.dtype)
        self._cache_dtype, pad = cache_dtype or self.dtype, padded if self.on_triton else int
        self.batches = InputBuffer(
            limits,
            model.layers[0].attention,
            attention_backend,
            self.dtype,
            self._cache_dtype,
            pad,
            self.device,
        )
        self.carry = FutureTokens(limits, self.device)
        rows = max(self.batches.most_tokens, MIXED_SIZES[-1])
        self.hidden = embedding.new_zeros(rows, embedding.shape[1])
        penaliser = Penaliser(limits, pad(limits.samples), self.device)
        self.sampler = Sampler(
            model.vocabulary, self.hidden, self.carry, penaliser, self.graphs, pad, limits.samples
        )
        self.drafter: Drafter | None = None
        if limits.drafts:
            kind = LayerDrafter if limits.draft_layer else NgramDrafter
            self.drafter = kind(
                model, self.hidden, self.batches, self.carry, self.sampler, self.graphs
            )
        self.allocate_cache(num_pages=1)

    def allocate_cache(self, num_pages: int) -> None:
        self.cache = KVCache(self.model.cache_specs(self._cache_dtype), num_pages, self.device)
        if self.drafter:
            self.drafter.use_cache(self.cache)

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        self.graphs.capture(self._graph_jobs())
        self.batches.preferred = self.batches.graph_layouts()

    def _graph_jobs(self) -> Iterator[tuple[Hashable, Work]]:
        for layout in reversed(self.batches.graph_layouts()):
            loaded = self.batches.load(NO_STEP, layout)
            yield ("forward", layout), partial(self._forward, loaded)
            yield from self.drafter.layout_jobs(loaded) if self.drafter else ()
        for size in reversed(covering(DECODE_SIZES, self.limits.samples)):
            yield from self.sampler.size_jobs(size)
            yield from self.drafter.size_jobs(size) if self.drafter else ()

    @torch.inference_mode()
    def forward(self, step: ForwardStep, layout: BatchShape | None = None) -> None:
        """Launch the first half of a step, padded to `layout` if one is given."""
        self._step, self._loaded = step, self.batches.load(step, layout)
        self.graphs.run(("forward", self._loaded.layout), partial(self._forward, self._loaded))

    def _forward(self, loaded: StagedBatch) -> None:
        batch = loaded.batch()
        tokens = self.carry.resolve(batch)
        if self.drafter:
            self.drafter.observe(tokens, batch)
        self.hidden[: len(tokens)] = self.model(tokens, batch, self.cache.layers)

    @torch.inference_mode()
    def draw(self, draw: SampleStep) -> Pending:
        """Launch the second half."""
        scores, logprobs = self.sampler.score(draw), self.sampler(draw) if len(draw.at) else []
        drafting: list[Tensor] = []
        if self.drafter:
            drafts = self.drafter.propose(self._step, self._loaded, draw)
            drafting = [self.sampler.accepted[: len(draw.rows)], drafts]
        return Pending.of(self.sampler.tokens[: len(draw.at)], logprobs, scores, drafting)
