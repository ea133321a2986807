"""Speculative decoding's proposers. They draft on the device, straight after a step is sampled."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from finback.engine.runner.future_tokens import FutureTokens
from finback.engine.runner.graphs import Graphs, Job
from finback.engine.runner.inputs import InputBuffer, StagedBatch
from finback.engine.runner.kv_cache import Bank, KVCache
from finback.engine.runner.sampler import Sampler
from finback.engine.runner.sizes import DECODE_SIZES
from finback.engine.runner.transfer import upload
from finback.engine.step import ForwardStep, SampleStep
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.compressed.blocks import block_batch
from finback.kernels.sampling.ngram import ngram_drafts
from finback.models.decoder import Decoder

# With more sequences a step is compute-bound, and DSpark's pass is unlikely to pay for itself.
MAX_DSPARK_SEQUENCES = DECODE_SIZES[-1]


class Drafter(ABC):
    """Writes each sampled row's drafts to `FutureTokens`, after the token that was sampled."""

    def __init__(
        self,
        model: Decoder,
        outputs: Tensor,
        inputs: InputBuffer,
        future: FutureTokens,
        sampler: Sampler,
        graphs: Graphs,
    ) -> None:
        self._model = model
        self._page_tokens = model.page_tokens
        self._outputs = outputs
        self._inputs = inputs
        self._future = future
        self._sampler = sampler
        self._graphs = graphs
        self._argument = future.tokens.new_zeros(1)  # of `_write_drafts`, where a graph can read it

    @abstractmethod
    def use_cache(self, cache: KVCache) -> None: ...

    def banks(self) -> list[Bank]:
        """What it keeps for each page, outside the KV cache."""
        return []

    def observe(self, tokens: Tensor, batch: Batch) -> None:  # noqa: B027 (it is optional)
        """See a step's tokens, before the model runs them."""

    def forward_jobs(self, staged: StagedBatch) -> Iterator[Job]:
        """The graphs that it needs for a forward step of this shape."""
        return iter(())

    def sample_job(self, size: int) -> Job:
        """The graph that it needs for this many samples."""
        return Job(("drafts", size), partial(self._write_drafts, size))

    def small_step_jobs(self, most_samples: int) -> Iterator[Job]:
        """Jobs that the largest step may skip. Start-up measures their memory separately."""
        return iter(())

    def propose(self, forward: ForwardStep, staged: StagedBatch, step: SampleStep) -> Tensor:
        """Returns the drafts of the step's rows too, for the host."""
        self._draft(forward, staged, step)
        rows = self._sampler.inputs.views(self._inputs.pad(len(step.rows))).rows
        return self._future.tokens[rows[: len(step.rows)], 1:]

    def _run_sample_job(self, count: int, argument: int) -> None:
        if count:
            self._argument.fill_(argument)
            self._graphs.run(self.sample_job(self._inputs.pad(count)))

    @abstractmethod
    def _draft(self, forward: ForwardStep, staged: StagedBatch, step: SampleStep) -> None: ...

    @abstractmethod
    def _write_drafts(self, size: int) -> None: ...


class NgramDrafter(Drafter):
    """Prompt lookup. Each slot's token id is kept beside its KV, so prefix hits need no care."""

    def use_cache(self, cache: KVCache) -> None:
        self._history = self._future.tokens.new_zeros(cache.num_pages * self._page_tokens + 1)

    def banks(self) -> list[Bank]:
        return [Bank(self._history[:-1].view(-1, 1, self._page_tokens).view(torch.int64))]

    def observe(self, tokens: Tensor, batch: Batch) -> None:
        self._history[batch.slots] = tokens  # padding's -1 is the spare slot at the end

    def _draft(self, forward: ForwardStep, staged: StagedBatch, step: SampleStep) -> None:
        self._run_sample_job(len(step.token_indices), argument=staged.shape.pages_start)

    def _write_drafts(self, size: int) -> None:
        """The argument is where the page tables begin in the input buffer."""
        inputs = self._sampler.inputs.views(size)
        page_offsets = inputs.page_offsets + self._argument
        lengths = inputs.history_lengths + self._sampler.num_accepted[:size]
        pages = self._inputs.buffer
        ngram_drafts(self._history, pages, page_offsets, lengths, inputs.rows, self._future.tokens)


class MTPDrafter(Drafter):
    """The MTP layer, which takes a pass for each draft.

    The first pass runs the step's own batch, with each token replaced by its successor, and so
    also fills the layer's KV cache. Each later pass runs the draft before it.
    """

    def use_cache(self, cache: KVCache) -> None:
        self._cache = cache.layers

    def forward_jobs(self, staged: StagedBatch) -> Iterator[Job]:
        yield self._forward_job(staged)

    def _forward_job(self, staged: StagedBatch) -> Job:
        return Job(("mtp", staged.shape), partial(self._forward, staged))

    def _draft(self, forward: ForwardStep, staged: StagedBatch, step: SampleStep) -> None:
        assert forward.next_tokens is not None and step.verify
        tokens = staged.view().tokens
        next_tokens, sampled = upload(tokens.device, forward.next_tokens, step.token_indices)
        tokens[: len(next_tokens)] = next_tokens
        samples = self._sampler.tokens[: len(sampled)]
        tokens[sampled] = samples.clamp(0, self._model.vocabulary.size - 1)
        self._run_pass(staged, len(step.rows), column=1)
        for column, later in enumerate(step.verify.mtp_steps, start=2):
            self._run_pass(self._inputs.stage(later), len(step.rows), column)

    def _run_pass(self, staged: StagedBatch, num_sequences: int, column: int) -> None:
        self._graphs.run(self._forward_job(staged))
        self._run_sample_job(num_sequences, argument=column)

    def _forward(self, staged: StagedBatch) -> None:
        batch = staged.view()
        tokens = self._future.resolve(batch)
        outputs = self._outputs[: len(tokens)]
        outputs.copy_(self._model.draft(tokens, outputs, batch, self._cache))

    def _write_drafts(self, size: int) -> None:
        """The argument is the drafts' column in `FutureTokens`."""
        rows = self._sampler.inputs.views(size).rows
        last_token_indices = self._sampler.last_token_indices[:size]
        # The next pass has one token for each sequence, and finds their hidden states in order.
        self._outputs[:size] = self._outputs.index_select(0, last_token_indices)
        torch.arange(size, out=last_token_indices)
        vocabulary = self._model.vocabulary
        drafts = vocabulary.argmax(self._outputs[:size, : vocabulary.head.shape[1]])
        self._future.tokens[rows, self._argument] = drafts


class DSparkDrafter(Drafter):
    """One pass makes all drafts. It writes no KV, so the scheduler plans no pages for it.

    A step with too many sequences leaves their old drafts, which are then rejected like any others.
    """

    def use_cache(self, cache: KVCache) -> None:
        assert self._model.dspark
        self._dspark = self._model.dspark
        self._window = self._dspark.stages[0].attention.heads.window
        self._cache = cache.layers
        # For each of a step's tokens. Its batch has them too, but at places that vary by shape.
        self._positions = self._future.tokens.new_zeros(len(self._outputs))
        self._page_offsets = torch.zeros_like(self._positions)  # within the input buffer

    def observe(self, tokens: Tensor, batch: Batch) -> None:
        page_offsets = batch.by_window[self._window].page_offsets
        self._positions[: len(tokens)] = batch.positions
        self._page_offsets[: len(tokens)] = page_offsets + batch.pages.storage_offset()

    def small_step_jobs(self, most_samples: int) -> Iterator[Job]:
        yield self.sample_job(self._inputs.pad(min(most_samples, MAX_DSPARK_SEQUENCES)))

    def _draft(self, forward: ForwardStep, staged: StagedBatch, step: SampleStep) -> None:
        assert step.verify
        if step.verify.draft_batch_size <= MAX_DSPARK_SEQUENCES:
            self._run_sample_job(step.verify.draft_batch_size, argument=len(step.rows))

    def _write_drafts(self, size: int) -> None:
        """The argument is the number of sequences. Past it, the sampler's arrays may be stale."""
        assert self._window
        future = self._future
        is_live = torch.arange(size, device=self._argument.device) < self._argument
        rows = self._sampler.inputs.views(size).rows.where(is_live, future.padding_row)
        last_tokens = self._sampler.last_token_indices[:size]
        starts = (self._positions[last_tokens] + 1).where(is_live, 0)
        tokens = rows.new_full((size, self._dspark.block), self._dspark.config.noise_token)
        tokens[:, 0] = future.tokens[rows, 0]
        page_offsets = self._page_offsets[last_tokens]
        batch = block_batch(tokens, starts, page_offsets, self._inputs.buffer, self._window)
        future.tokens[rows, 1:] = self._dspark(batch, self._cache)


def drafter_kind(model: Decoder) -> type[Drafter]:
    """A model is built with drafting layers only if they are to be used."""
    if model.dspark:
        return DSparkDrafter
    return MTPDrafter if model.mtp else NgramDrafter
