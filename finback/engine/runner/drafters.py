"""Guessing each sequence's next tokens on the device, straight after its draw."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from functools import partial

import torch
from torch import Tensor

from finback.config import PAGE
from finback.engine.runner.future_tokens import FutureTokens
from finback.engine.runner.graphs import Graphs, Work
from finback.engine.runner.inputs import InputBuffer, StagedBatch
from finback.engine.runner.kv_cache import KVCache
from finback.engine.runner.sampler import Sampler
from finback.engine.runner.transfer import upload
from finback.engine.step import ForwardStep, SampleStep
from finback.kernels.attention.batch import Batch
from finback.kernels.sampling.ngram import ngram_drafts
from finback.models.decoder import Decoder

Jobs = Iterator[tuple[Hashable, Work]]


class Drafter(ABC):
    def __init__(
        self, model: Decoder, hidden: Tensor, batches: InputBuffer, carry: FutureTokens,
        sampler: Sampler,
        graphs: Graphs,
    ) -> None:  # fmt: skip
        self._model, self._hidden, self._batches = model, hidden, batches
        self._carry, self._sampler, self._graphs = carry, sampler, graphs
        self._place = carry.tokens.new_zeros(1)  # an argument that graphs can read

    @abstractmethod
    def use_cache(self, cache: KVCache) -> None: ...

    def observe(self, tokens: Tensor, batch: Batch) -> None:  # noqa: B027 (it is optional)
        """See a step's tokens, before the model runs them."""

    def layout_jobs(self, loaded: StagedBatch) -> Jobs:
        """The graphs that it needs for each layout of a step, beside those for each draw's size."""
        return iter(())

    def size_jobs(self, size: int) -> Jobs:
        yield ("guess", size), partial(self._guess, size)

    def propose(self, step: ForwardStep, loaded: StagedBatch, draw: SampleStep) -> Tensor:
        """Leave drafts for the draw's rows in the carry, and return them."""
        self._draft(step, loaded, draw)
        rows = self._sampler.inputs(self._batches.pad(len(draw.rows))).rows
        return self._carry.tokens[rows[: len(draw.rows)], 1:]

    def _run_guess(self, place: int, count: int) -> None:
        if count:
            size = self._batches.pad(count)
            self._place.fill_(place)
            self._graphs.run(("guess", size), partial(self._guess, size))

    @abstractmethod
    def _draft(self, step: ForwardStep, loaded: StagedBatch, draw: SampleStep) -> None: ...

    @abstractmethod
    def _guess(self, size: int) -> None: ...


class NgramDrafter(Drafter):
    """Each slot's token id is kept beside its KV, so prefix hits need no further care."""

    def use_cache(self, cache: KVCache) -> None:
        self._history = self._carry.tokens.new_zeros(cache.num_pages * PAGE + 1)

    def observe(self, tokens: Tensor, batch: Batch) -> None:
        self._history[batch.slots] = tokens  # padding's -1 is the spare slot at the end

    def _draft(self, step: ForwardStep, loaded: StagedBatch, draw: SampleStep) -> None:
        self._run_guess(loaded.layout.offsets["pages"], len(draw.at))

    def _guess(self, size: int) -> None:
        inputs = self._sampler.inputs(size)
        bases, lengths = inputs.bases + self._place, inputs.lengths + self._sampler.accepted[:size]
        ngram_drafts(
            self._history, self._batches.buffer, bases, lengths, inputs.rows, self._carry.tokens
        )


class LayerDrafter(Drafter):
    """DeepSeek's MTP layer. It first runs the step's own batch, each token replaced by the next."""

    def use_cache(self, cache: KVCache) -> None:
        self._cache = cache.layers

    def layout_jobs(self, loaded: StagedBatch) -> Jobs:
        yield ("draft", loaded.layout), partial(self._forward, loaded)

    def _draft(self, step: ForwardStep, loaded: StagedBatch, draw: SampleStep) -> None:
        assert step.following is not None and draw.drafting
        tokens, sampler = loaded.batch().tokens, self._sampler
        following, at = upload(tokens.device, step.following, draw.at)
        tokens[: len(following)] = following
        tokens[at] = sampler.tokens[: len(at)].clamp(0, self._model.vocabulary.size - 1)
        for place in range(1, len(draw.drafting.further) + 2):
            if place > 1:
                loaded = self._batches.load(draw.drafting.further[place - 2])
            self._graphs.run(("draft", loaded.layout), partial(self._forward, loaded))
            self._run_guess(place, len(draw.rows))

    def _forward(self, loaded: StagedBatch) -> None:
        batch = loaded.batch()
        tokens, hidden = self._carry.resolve(batch), self._hidden[: loaded.layout.tokens]
        hidden.copy_(self._model.draft(tokens, hidden, batch, self._cache))

    def _guess(self, size: int) -> None:
        """It leaves each sequence's state in that sequence's place, for a further step."""
        last_at, rows = self._sampler.last_at[:size], self._sampler.inputs(size).rows
        self._hidden[:size] = self._hidden.index_select(0, last_at)
        torch.arange(size, out=last_at)
        self._carry.tokens[rows, self._place] = self._model.vocabulary.argmax(self._hidden[:size])
