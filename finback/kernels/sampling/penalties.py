"""Repetition, presence and frequency penalties, from a table that stays on the device.

`seen` is int16 [rows, vocab]. An entry is 0 for a token that the row's sequence does not have, and
otherwise 1 more than the token's count in the output. So 1 stands for "only in the prompt".

One launch records each sequence's newly confirmed tokens and penalises its logits. A draft counts
for the samples after it but is never recorded, so a rejected one leaves nothing to undo.

The work is the same at any context length, and is bound by reading `seen`: two bytes for each token
of the vocabulary, half of what sampling reads. Only the logits of tokens that were seen are read.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait

BLOCK = 1024  # 256 rows of 152k take 104 µs on an H100, against 124 with 2,048
MAX_SEEN = torch.iinfo(torch.int16).max  # an entry saturates here


class PenaltyInputs(NamedTuple):
    """For each sequence with a penalty. Padding has no samples, and is skipped."""

    rows: Tensor  # in `seen`
    first_samples: Tensor  # in the logits
    sample_counts: Tensor
    repetition: Tensor
    presence: Tensor
    frequency: Tensor
    confirmed: Tensor  # [sequences, width]: output tokens that `seen` lacks, then -1
    drafts: Tensor  # [sequences, width]: the token between each sample and the next


def _increment_reference(entries: Tensor) -> Tensor:
    return entries.clamp(1, MAX_SEEN - 1) + 1


def apply_penalties_reference(logits: Tensor, seen: Tensor, inputs: PenaltyInputs) -> None:
    """Changes both the float32 logits, [samples, vocab], and `seen` in place."""
    for sequence in inputs.sample_counts.nonzero()[:, 0].tolist():
        entries = seen[int(inputs.rows[sequence])]
        for token in inputs.confirmed[sequence].tolist():
            if token >= 0:
                entries[token] = _increment_reference(entries[token])
        entries = entries.clone()
        repetition = inputs.repetition[sequence]
        for sample in range(int(inputs.sample_counts[sequence])):
            if sample > 0:
                draft = int(inputs.drafts[sequence, sample - 1])
                entries[draft] = _increment_reference(entries[draft])
            (tokens,) = entries.nonzero(as_tuple=True)
            counts = entries[tokens] - 1
            sample_logits = logits[int(inputs.first_samples[sequence]) + sample]
            x = sample_logits[tokens]
            x = torch.where(x > 0, x / repetition, x * repetition)
            penalty = inputs.presence[sequence] + inputs.frequency[sequence] * counts
            sample_logits[tokens] = torch.where(counts > 0, x - penalty, x)


@triton.jit
def _increment(entries: tl.tensor, found: tl.tensor, MAX_SEEN: tl.constexpr) -> tl.tensor:
    """Count one more occurrence in the output, for the entries that are `found`."""
    return tl.where(found, tl.minimum(tl.maximum(entries, 1) + 1, MAX_SEEN), entries)


@triton.jit
def _apply_penalties(
    logits: tl.tensor, seen: tl.tensor, rows: tl.tensor, first_samples: tl.tensor,
    sample_counts: tl.tensor, repetitions: tl.tensor, presences: tl.tensor, frequencies: tl.tensor,
    confirmed: tl.tensor, drafts: tl.tensor,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, MAX_SEEN: tl.constexpr, BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one block of one sequence's vocabulary to itself, so it needs no atomics."""
    pdl_launch_and_wait(HOPPER)
    sequence = tl.program_id(0)
    sample_count = tl.load(sample_counts + sequence)
    if sample_count > 0:
        token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        stored_at = seen + tl.load(rows + sequence).to(tl.int64) * VOCAB + token
        stored = tl.load(stored_at, token < VOCAB, 0).to(tl.int32)
        entries = stored
        for index in tl.static_range(WIDTH):
            newest = tl.load(confirmed + sequence * WIDTH + index)
            entries = _increment(entries, token == newest, MAX_SEEN)
        tl.store(stored_at, entries.to(tl.int16), entries != stored)

        repetition = tl.load(repetitions + sequence)
        presence = tl.load(presences + sequence)
        frequency = tl.load(frequencies + sequence)
        first_sample = tl.load(first_samples + sequence).to(tl.int64)
        for sample in range(sample_count):
            logit_at = logits + (first_sample + sample) * VOCAB + token
            x = tl.load(logit_at, entries > 0, 0.0)
            x = tl.where(x > 0, x / repetition, x * repetition)
            penalty = presence + frequency * (entries - 1).to(tl.float32)
            tl.store(logit_at, tl.where(entries > 1, x - penalty, x), entries > 0)
            draft = tl.load(drafts + sequence * WIDTH + sample)
            entries = _increment(entries, token == draft, MAX_SEEN)


def apply_penalties_triton(logits: Tensor, seen: Tensor, inputs: PenaltyInputs) -> None:
    vocab = logits.shape[1]
    sequences, width = inputs.confirmed.shape
    device.launch(
        _apply_penalties, (sequences, cdiv(vocab, BLOCK)), logits, seen, *inputs,
        VOCAB=vocab, WIDTH=width, MAX_SEEN=MAX_SEEN, BLOCK=BLOCK, num_warps=8,
    )  # fmt: skip


apply_penalties = device.dispatch(apply_penalties_triton, apply_penalties_reference, float32=True)
