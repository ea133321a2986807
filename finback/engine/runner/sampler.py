"""From a step's hidden states to its tokens and logprobs, all on the device.

A draft is accepted if it is the very token that is sampled at its position. The noise depends only
on seed and position, so drafts change neither the output's distribution nor a seeded output.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finback.arrays import Array
from finback.engine.runner.future_tokens import FutureTokens
from finback.engine.runner.graphs import Graphs, Work
from finback.engine.runner.penalties import Penaliser
from finback.engine.runner.transfer import stage, upload, views_like
from finback.engine.step import SampleStep
from finback.kernels.sampling.bitmask import apply_token_bitmask
from finback.kernels.sampling.sample import sample
from finback.layers.embedding import Vocabulary

SCORED_TOGETHER = 256  # prompt positions whose logits exist at one time


class Inputs(NamedTuple):
    """A `SampleStep`'s arrays on the device, all padded to one size."""

    rows: Tensor  # first, so that it is in the same place for every size
    at: Tensor
    settings: Tensor
    keys: Tensor
    samples: Tensor
    wanted: Tensor
    bases: Tensor
    lengths: Tensor


def _logprobs(log_softmax: Tensor, tokens: Tensor, top: int) -> list[Tensor]:
    values, ids = log_softmax.topk(min(top, log_softmax.shape[1]))
    return [log_softmax.gather(1, tokens[:, None].long().clamp(min=0))[:, 0], ids, values]


def _edit(logits: Tensor, draw: SampleStep) -> None:
    if draw.additions:
        samples, tokens, values = upload(logits.device, *draw.additions)
        logits.view(-1).index_add_(0, samples.long() * logits.shape[1] + tokens, values)
    if draw.masks:
        apply_token_bitmask(logits, *upload(logits.device, *draw.masks))


class Sampler:
    def __init__(
        self, vocabulary: Vocabulary, hidden: Tensor, carry: FutureTokens, penaliser: Penaliser,
        graphs: Graphs, pad: Callable[[int], int], most: int,
    ) -> None:  # fmt: skip
        self._penaliser = penaliser
        self._vocabulary, self._hidden, self._carry = vocabulary, hidden, carry
        self._graphs, self._pad, self._width = graphs, pad, carry.tokens.shape[1]
        self._buffer = carry.tokens.new_zeros((pad(most) + 4) * (10 + 2 * self._width))
        # For each sample; then for each sequence, its accepted drafts and its last valid input.
        self.tokens, self.accepted, self.last_at = carry.tokens.new_zeros(3, pad(most))
        self.inputs = cache(self._views)

    def _blank(self, size: int) -> list[Array]:
        ints, width = partial(np.zeros, dtype=np.int32), self._width
        drafting = (ints((size, width)), ints((size, width)) - 1, ints(size), ints(size))
        rows = ints(size) + self._carry.spare_row
        return [rows, ints(size), np.zeros((size, 4), np.float32), ints((size, 2)), *drafting]

    def _views(self, size: int) -> Inputs:
        return Inputs(*views_like(self._buffer, *self._blank(size)))

    def _load(self, size: int, *given: Array) -> None:
        arrays = self._blank(size)
        for array, values in zip(arrays, given, strict=False):
            array[: len(values)] = values
        staged = stage(self._hidden.device, *arrays)
        self._buffer[: len(staged)].copy_(staged, non_blocking=True)

    def __call__(self, draw: SampleStep) -> list[Tensor]:
        """Returns the logprobs. A draw with none, and no edits but penalties, may be a graph."""
        size, drafting = self._pad(len(draw.at)), draw.drafting[:4] if draw.drafting else ()
        self._load(size, draw.rows, draw.at, draw.settings, draw.keys, *drafting)
        if draw.histories:
            self._penaliser.restart_rows(draw.histories)
        if draw.penalties:
            self._penaliser.load(draw.penalties, size)
        if not (draw.additions or draw.masks or len(draw.logprob_samples)):
            self._graphs.run(*self._job(size, penalised=draw.penalties is not None))
            return []
        inputs, raw = self.inputs(size), None
        logits = self._logits(inputs.at)
        if len(draw.logprob_samples):  # the model's own, from before penalties and temperature
            (asking,) = upload(logits.device, draw.logprob_samples)
            raw = logits.index_select(0, asking).log_softmax(-1)
        if draw.penalties:
            self._penaliser.apply(logits)
        _edit(logits, draw)
        self._pick(logits, inputs)
        return [] if raw is None else _logprobs(raw, self.tokens[asking], draw.top_logprobs)

    def size_jobs(self, size: int) -> Iterator[tuple[Hashable, Work]]:
        """The graphs for draws of this size."""
        yield self._job(size, penalised=False)
        yield self._job(size, penalised=True)

    def _job(self, size: int, penalised: bool) -> tuple[Hashable, Work]:
        return ("sample", size, penalised), partial(self._sample, size, penalised)

    def _sample(self, size: int, penalised: bool) -> None:
        inputs = self.inputs(size)
        logits = self._logits(inputs.at)
        if penalised:
            self._penaliser.apply(logits)
        self._pick(logits, inputs)

    def _logits(self, at: Tensor) -> Tensor:
        return self._vocabulary.logits(self._hidden.index_select(0, at))

    def _pick(self, logits: Tensor, inputs: Inputs) -> None:
        tokens = self.tokens[: len(logits)].copy_(sample(logits, inputs.settings, inputs.keys))
        self._vocabulary.group.broadcast(tokens)
        last = self._accept(tokens, inputs) if self._width > 1 else tokens
        self._carry.tokens[inputs.rows, 0] = last.clamp(0, logits.shape[1] - 1)

    def _accept(self, tokens: Tensor, inputs: Inputs) -> Tensor:
        """Returns each sequence's last sample that counts."""
        drafted = inputs.wanted >= 0
        wrong = (tokens[inputs.samples] != inputs.wanted) | ~drafted  # as each row's last place is
        accepted = wrong.byte().argmax(1, keepdim=True)
        last = inputs.samples.gather(1, accepted)[:, 0]
        self.accepted[: len(last)], self.last_at[: len(last)] = accepted[:, 0], inputs.at[last]
        self._carry.moves[inputs.rows] = (drafted.sum(1, keepdim=True) - accepted).int()
        return tokens[last]

    def score(self, draw: SampleStep) -> list[Tensor]:
        pieces = []
        for first in range(0, len(draw.score_at), SCORED_TOGETHER):
            some = slice(first, first + SCORED_TOGETHER)
            places = np.resize(draw.score_at[some], self._pad(len(draw.score_at[some])))
            at, ids = upload(self._hidden.device, places, draw.score_tokens[some])
            logits = self._logits(at)[: len(ids)]
            pieces.append(_logprobs(logits.log_softmax(-1), ids, draw.top_logprobs))
        return [torch.cat(column) for column in zip(*pieces, strict=True)]
