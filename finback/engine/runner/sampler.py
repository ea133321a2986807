"""From a step's hidden states to its tokens and logprobs, all on the device.

A draft is accepted if it is the very token that is sampled at its position. The noise depends only
on seed and position, so drafts change neither the output's distribution nor a seeded output.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finback.arrays import Array
from finback.engine.limits import Limits
from finback.engine.runner.future_tokens import FutureTokens
from finback.engine.runner.graphs import Graphs, Job
from finback.engine.runner.penalties import Penalizer
from finback.engine.runner.transfer import LogprobTensors, StaticInputs, upload
from finback.engine.step import NO_DRAFT, NUM_SAMPLING_PARAMS, SampleStep
from finback.kernels.sampling.bitmask import apply_token_bitmask
from finback.kernels.sampling.drafts import Drafted, Verdicts, verify
from finback.kernels.sampling.sample import has_filters, sample, sample_sharded
from finback.layers.embedding import Vocabulary

PROMPT_LOGPROB_BATCH = 256  # prompt positions whose logits exist at one time
ALIGNED_LOGITS = 4  # in the 16 bytes that torch's softmax loads at once


class SampleInputs(NamedTuple):
    """Fields of a `SampleStep` and of its `VerifyInputs` on the device, all padded to one size."""

    rows: Tensor  # first, so that it is in the same place for every size
    token_indices: Tensor
    sampling_params: Tensor
    noise_keys: Tensor
    sample_indices: Tensor
    drafts: Tensor
    page_offsets: Tensor
    history_lengths: Tensor


def _log_softmax(logits: Tensor) -> Tensor:
    """On a GPU, the order of a row's sum depends on its address. So all rows are aligned alike."""
    vocab = logits.shape[1]
    if missing := -vocab % ALIGNED_LOGITS:
        logits = torch.nn.functional.pad(logits, (0, missing), value=-torch.inf)
    return logits.log_softmax(-1)[:, :vocab]


def _logprobs_of(log_softmax: Tensor, tokens: Tensor, top: int) -> LogprobTensors:
    top_values, top_tokens = log_softmax.topk(min(top, log_softmax.shape[1]))
    values = log_softmax.gather(1, tokens[:, None].long().clamp(min=0))[:, 0]
    return LogprobTensors(values, top_tokens, top_values)


def _edit_logits(logits: Tensor, step: SampleStep) -> None:
    if step.logit_edits:
        samples, tokens, values = upload(logits.device, *step.logit_edits)
        logits.view(-1).index_add_(0, samples.long() * logits.shape[1] + tokens, values)
    if step.masks:
        apply_token_bitmask(logits, *upload(logits.device, *step.masks))


class Sampler:
    """Samples and verifies. Each row's newest token goes to `FutureTokens` for the next step."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        hidden: Tensor,
        future: FutureTokens,
        graphs: Graphs,
        limits: Limits,
        pad: Callable[[int], int],
    ) -> None:
        self._vocabulary = vocabulary
        self._hidden = hidden
        self._future = future
        self._graphs = graphs
        self._max_drafts = limits.drafts
        self._pad = pad
        max_samples = pad(limits.samples)
        self._penalizer = Penalizer(limits, max_samples, hidden.device)
        self.inputs = StaticInputs(SampleInputs, self._padding, max_samples, hidden.device)

        self.tokens = future.tokens.new_zeros(max_samples)  # for each sample
        # For each sequence, if it verifies:
        self.num_accepted = torch.zeros_like(self.tokens)
        self.last_token_indices = torch.zeros_like(self.tokens)  # of its last sample that counts

    def _padding(self, size: int) -> list[Array]:
        columns = self._max_drafts + 1
        arrays = {
            "rows": np.full(size, self._future.padding_row, np.int32),
            "token_indices": np.zeros(size, np.int32),
            "sampling_params": np.zeros((size, NUM_SAMPLING_PARAMS), np.float32),
            "noise_keys": np.zeros((size, 2), np.int32),
            "sample_indices": np.zeros((size, columns), np.int32),
            "drafts": np.full((size, columns), NO_DRAFT, np.int32),
            "page_offsets": np.zeros(size, np.int32),
            "history_lengths": np.zeros(size, np.int32),
        }
        return [arrays[name] for name in SampleInputs._fields]

    def _load(self, step: SampleStep, size: int) -> None:
        arrays = [step.rows, step.token_indices, step.sampling_params, step.noise_keys]
        if step.verify:
            arrays += [step.verify.sample_indices, step.verify.drafts]
            arrays += [step.verify.page_offsets, step.verify.history_lengths]
        self.inputs.load(size, arrays)
        if step.histories:
            self._penalizer.restart_rows(step.histories)
        if step.penalties:
            self._penalizer.load(step.penalties, size)

    def __call__(self, step: SampleStep) -> LogprobTensors | None:
        """A step with no logprobs, and no edits but penalties, may be a graph."""
        if not len(step.token_indices):
            return None
        size = self._pad(len(step.token_indices))
        self._load(step, size)
        wants_logprobs = len(step.logprob_samples) > 0
        if not (wants_logprobs or step.logit_edits or step.masks):
            self._graphs.run(self._unedited_job(step, size))
            return None

        inputs = self.inputs.views(size)
        logits = self._logits(inputs.token_indices)
        if wants_logprobs:  # the model's own, from before penalties and temperature
            (samples,) = upload(logits.device, step.logprob_samples)
            log_softmax = _log_softmax(logits.index_select(0, samples))
        if step.penalties:
            self._penalizer.apply(logits)
        _edit_logits(logits, step)
        self._sample(logits, inputs)
        if not wants_logprobs:
            return None
        return _logprobs_of(log_softmax, self.tokens[samples], step.top_logprobs)

    def graph_jobs(self, size: int) -> Iterator[Job]:
        yield self._job(size, penalized=False)
        yield self._job(size, penalized=True)
        if self._vocabulary.group.size > 1:
            yield self._sharded_job(size)

    def _unedited_job(self, step: SampleStep, size: int) -> Job:
        vocabulary = self._vocabulary
        if step.penalties:
            return self._job(size, penalized=True)
        if vocabulary.group.size == 1 or has_filters(step.sampling_params, vocabulary.size):
            return self._job(size, penalized=False)
        return self._sharded_job(size)

    def _sharded_job(self, size: int) -> Job:
        return Job(("sample shards", size), partial(self._sample_sharded, size))

    def _sample_sharded(self, size: int) -> None:
        """All ranks choose among the same winners, so they need no broadcast to agree."""
        inputs = self.inputs.views(size)
        vocabulary = self._vocabulary
        logits = vocabulary.local_logits(self._hidden.index_select(0, inputs.token_indices))
        self.tokens[:size] = sample_sharded(
            logits, inputs.sampling_params, inputs.noise_keys, vocabulary.shard
        )
        self._pass_on(self.tokens[:size], inputs)

    def _job(self, size: int, penalized: bool) -> Job:
        return Job(("sample", size, penalized), partial(self._sample_unedited, size, penalized))

    def _sample_unedited(self, size: int, penalized: bool) -> None:
        inputs = self.inputs.views(size)
        logits = self._logits(inputs.token_indices)
        if penalized:
            self._penalizer.apply(logits)
        self._sample(logits, inputs)

    def _logits(self, token_indices: Tensor) -> Tensor:
        return self._vocabulary.logits(self._hidden.index_select(0, token_indices))

    def _sample(self, logits: Tensor, inputs: SampleInputs) -> None:
        tokens = self.tokens[: len(logits)]
        tokens.copy_(sample(logits, inputs.sampling_params, inputs.noise_keys))
        self._vocabulary.group.broadcast(tokens)
        self._pass_on(tokens, inputs)

    def _pass_on(self, tokens: Tensor, inputs: SampleInputs) -> None:
        future = self._future
        if self._max_drafts:
            drafted = Drafted(
                inputs.rows, inputs.sample_indices, inputs.drafts, inputs.token_indices
            )
            verdicts = Verdicts(
                self.num_accepted, self.last_token_indices, future.tokens, future.rollbacks
            )
            verify(tokens, drafted, verdicts)
        else:
            future.tokens[inputs.rows, 0] = tokens.clamp(0, self._vocabulary.size - 1)

    def prompt_logprobs(self, step: SampleStep) -> LogprobTensors | None:
        pieces = []
        for first in range(0, len(step.prompt_logprob_indices), PROMPT_LOGPROB_BATCH):
            piece = slice(first, first + PROMPT_LOGPROB_BATCH)
            indices = step.prompt_logprob_indices[piece]
            padded = np.resize(indices, self._pad(len(indices)))
            token_indices, tokens = upload(
                self._hidden.device, padded, step.prompt_logprob_tokens[piece]
            )
            logits = self._logits(token_indices)[: len(tokens)]
            pieces.append(_logprobs_of(_log_softmax(logits), tokens, step.top_logprobs))
        return LogprobTensors(*map(torch.cat, zip(*pieces, strict=True))) if pieces else None
