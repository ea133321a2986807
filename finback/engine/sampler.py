"""From a step's hidden states to its tokens and logprobs, all on the device."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finback.arrays import Array
from finback.engine.step import Logprobs, Sampled, Step
from finback.kernels.sampling import sample
from finback.models.layers import Vocabulary

SCORED_TOGETHER = 256  # prompt positions whose logits exist at one time


def upload(device: torch.device, *arrays: Array) -> list[Tensor]:
    """Int32 or float32 copies of the arrays, in one transfer that the host does not wait for."""
    sizes = [-(-array.size // 4) * 4 for array in arrays]  # kernels want 16-byte alignment
    host = torch.empty(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
    words, start = host.numpy(), 0
    for array, size in zip(arrays, sizes, strict=True):
        typed = words.view(np.float32) if array.dtype.kind == "f" else words
        typed[start : start + array.size] = array.ravel()
        start += size
    pieces = zip(host.to(device, non_blocking=True).split(sizes), arrays, strict=True)
    return [
        (piece.view(torch.float32) if a.dtype.kind == "f" else piece)[: a.size].view(a.shape)
        for piece, a in pieces
    ]


class Pending(NamedTuple):
    """A launched step's results, on their way to the host."""

    tokens: Tensor
    logprobs: list[Tensor]
    scores: list[Tensor]
    copied: torch.cuda.Event | None

    def result(self) -> Sampled:
        if self.copied:
            self.copied.synchronize()
        logprobs, scores = (
            Logprobs(*(tensor.numpy() for tensor in group)) if group else None
            for group in (self.logprobs, self.scores)
        )
        return Sampled(self.tokens.numpy(), logprobs, scores)


def _logprobs(log_softmax: Tensor, tokens: Tensor, top: int) -> list[Tensor]:
    values, ids = log_softmax.topk(min(top, log_softmax.shape[1]))
    return [log_softmax.gather(1, tokens[:, None].long())[:, 0], ids, values]


class Sampler:
    def __init__(self, vocabulary: Vocabulary, rows: int, pad: Callable[[int], int]) -> None:
        self.vocabulary, self.device, self._pad = vocabulary, vocabulary.head.device, pad
        # What each code of `Step.tokens` stands for: ids for themselves, then the last samples.
        self._codes = torch.arange(vocabulary.size + rows, dtype=torch.int32, device=self.device)
        self._last_samples = self._codes[vocabulary.size :].zero_()

    def resolve(self, codes: Tensor) -> Tensor:
        return self._codes.index_select(0, codes)

    def __call__(self, hidden: Tensor, step: Step) -> Pending:
        scores = self._score(hidden, step) if len(step.score_at) else []
        tokens, logprobs = (
            self._sample(hidden, step) if len(step.sample_at) else (hidden[:0, 0], [])
        )
        tokens = tokens.int().to("cpu", non_blocking=True)
        logprobs, scores = ([t.to("cpu", non_blocking=True) for t in g] for g in (logprobs, scores))
        copied = torch.cuda.current_stream().record_event() if hidden.is_cuda else None
        return Pending(tokens, logprobs, scores, copied)

    def _padded(self, indices: Array) -> Array:
        return np.append(indices, np.zeros(self._pad(len(indices)) - len(indices), int))

    def _sample(self, hidden: Tensor, step: Step) -> tuple[Tensor, list[Tensor]]:
        arrays = (step.sample_rows, step.settings, step.keys, step.logprob_samples)
        at, rows, settings, keys, asking = upload(
            self.device, self._padded(step.sample_at), *arrays
        )
        logits = self.vocabulary.logits(hidden.index_select(0, at))[: len(rows)]
        # Logprobs are the model's own, from before penalties and temperature.
        raw = logits.index_select(0, asking).log_softmax(-1) if len(asking) else None
        self._edit(logits, step)
        tokens = sample(logits, settings, keys)
        self.vocabulary.group.copy_from_first(tokens)
        self._last_samples[rows] = tokens
        return tokens, [] if raw is None else _logprobs(raw, tokens[asking], step.top_logprobs)

    def _edit(self, logits: Tensor, step: Step) -> None:
        def locate(edits: tuple[Array, ...]) -> tuple[Tensor, Tensor]:
            samples, codes, values = upload(self.device, *edits)
            return samples.long() * logits.shape[1] + self.resolve(codes), values

        flat = logits.view(-1)
        # An assignment writes the same value for each repeat of a token, so it counts once.
        if step.repetition:
            places, penalties = locate(step.repetition)
            seen = flat[places]
            flat[places] = torch.where(seen > 0, seen / penalties, seen * penalties)
        if step.presence:
            places, values = locate(step.presence)
            flat[places] = flat[places] + values
        if step.additions:
            flat.index_add_(0, *locate(step.additions))

    def _score(self, hidden: Tensor, step: Step) -> list[Tensor]:
        pieces = []
        for first in range(0, len(step.score_at), SCORED_TOGETHER):
            some = slice(first, first + SCORED_TOGETHER)
            at, ids = upload(
                self.device, self._padded(step.score_at[some]), step.score_tokens[some]
            )
            logits = self.vocabulary.logits(hidden.index_select(0, at))[: len(ids)]
            pieces.append(_logprobs(logits.log_softmax(-1), ids, step.top_logprobs))
        return [torch.cat(column) for column in zip(*pieces, strict=True)]
