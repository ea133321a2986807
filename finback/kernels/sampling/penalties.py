"""Repetition, presence and frequency penalties, from a table that stays on the device.

`seen` is int16 [rows, vocab]. An entry is 0 for a token that the row's sequence does not have, and
otherwise 1 more than the token's count in the output. So 1 stands for "only in the prompt".

One launch enters each sequence's newly confirmed tokens and penalises its logits. A draft counts
for the samples after it but is never entered, so a rejected one leaves nothing to undo.

The work is the same at any context. It reads two bytes of `seen` for each token of the vocabulary,
half of what sampling reads, and touches only the logits of tokens that were seen.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait

BLOCK = 1024  # 256 rows of 152k take 104 µs on an H100, against 124 with 2,048
MOST_SEEN = torch.iinfo(torch.int16).max  # an entry stops here


class Penalised(NamedTuple):
    """For each sequence with a penalty. Padding has no samples, and is skipped."""

    rows: Tensor  # in `seen`
    first_samples: Tensor  # in the logits
    sample_counts: Tensor
    repetition: Tensor
    presence: Tensor
    frequency: Tensor
    confirmed: Tensor  # [sequences, width]: output tokens that `seen` lacks, then -1
    drafts: Tensor  # [sequences, width]: the token between each sample and the next


def _one_more(entries: Tensor) -> Tensor:
    return entries.clamp(1, MOST_SEEN - 1) + 1


def penalise_reference(logits: Tensor, seen: Tensor, sequences: Penalised) -> None:
    """Changes both the float32 logits and `seen` in place."""
    for index in sequences.sample_counts.nonzero()[:, 0].tolist():
        entries = seen[int(sequences.rows[index])]
        for token in sequences.confirmed[index].tolist():
            if token >= 0:
                entries[token] = _one_more(entries[token])
        entries = entries.clone()
        repetition = sequences.repetition[index]
        for place in range(int(sequences.sample_counts[index])):
            if place:
                draft = int(sequences.drafts[index, place - 1])
                entries[draft] = _one_more(entries[draft])
            (tokens,) = entries.nonzero(as_tuple=True)
            counts = entries[tokens] - 1
            sample = logits[int(sequences.first_samples[index]) + place]
            x = sample[tokens]
            x = torch.where(x > 0, x / repetition, x * repetition)
            penalty = sequences.presence[index] + sequences.frequency[index] * counts
            sample[tokens] = torch.where(counts > 0, x - penalty, x)


@triton.jit
def _enter(entries: tl.tensor, found: tl.tensor, MOST_SEEN: tl.constexpr) -> tl.tensor:
    return tl.where(found, tl.minimum(tl.maximum(entries, 1) + 1, MOST_SEEN), entries)


@triton.jit
def _penalise(logits: tl.tensor, seen: tl.tensor, rows: tl.tensor, first_samples: tl.tensor,
              sample_counts: tl.tensor, repetitions: tl.tensor, presences: tl.tensor,
              frequencies: tl.tensor, confirmed: tl.tensor, drafts: tl.tensor,
              VOCAB: tl.constexpr, WIDTH: tl.constexpr, MOST_SEEN: tl.constexpr,
              BLOCK: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """One block of the vocabulary for one sequence. No other program touches it, so no atomics."""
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
            entries = _enter(entries, token == newest, MOST_SEEN)
        tl.store(stored_at, entries.to(tl.int16), entries != stored)

        repetition = tl.load(repetitions + sequence)
        presence = tl.load(presences + sequence)
        frequency = tl.load(frequencies + sequence)
        first_sample = tl.load(first_samples + sequence).to(tl.int64)
        for place in range(sample_count):
            logit_at = logits + (first_sample + place) * VOCAB + token
            x = tl.load(logit_at, entries > 0, 0.0)
            x = tl.where(x > 0, x / repetition, x * repetition)
            penalty = presence + frequency * (entries - 1).to(tl.float32)
            tl.store(logit_at, tl.where(entries > 1, x - penalty, x), entries > 0)
            draft = tl.load(drafts + sequence * WIDTH + place)
            entries = _enter(entries, token == draft, MOST_SEEN)


def penalise_triton(logits: Tensor, seen: Tensor, sequences: Penalised) -> None:
    vocab = logits.shape[1]
    count, width = sequences.confirmed.shape
    device.launch(
        _penalise, (count, triton.cdiv(vocab, BLOCK)), logits, seen, *sequences,
        VOCAB=vocab, WIDTH=width, MOST_SEEN=MOST_SEEN, BLOCK=BLOCK, num_warps=8,
    )  # fmt: skip


penalise = device.dispatch(penalise_triton, penalise_reference, float32=True)
