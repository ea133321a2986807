"""Verifying drafts, and moving the next step back over those that were rejected.

Each is a handful of lookups. In torch they are 25 and 10 launches, which a small step would notice.
`FutureTokens` explains the tables of tokens and rollbacks.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.config import PAGE
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait, pdl_wait

BLOCK = 128


class Drafted(NamedTuple):
    """A step's sequences. Each has a sample before each of its drafts, and one after the last."""

    rows: Tensor  # [sequences]
    sample_indices: Tensor  # [sequences, columns]
    drafts: Tensor  # [sequences, columns]: negative where there is none, as in the last column
    token_indices: Tensor  # [samples]


class Verdicts(NamedTuple):
    num_accepted: Tensor  # [sequences]
    last_token_indices: Tensor  # [sequences]: of the last sample that counts
    future_tokens: Tensor  # [rows, columns]: that sample goes to the first column
    rollbacks: Tensor  # [rows, columns]: how many drafts were rejected, in every column


def verify_reference(samples: Tensor, drafted: Drafted, out: Verdicts) -> None:
    """Accept each sequence's drafts up to the first that differs from its sample."""
    size = len(drafted.rows)
    is_draft = drafted.drafts >= 0
    ends_here = (samples[drafted.sample_indices] != drafted.drafts) | ~is_draft
    num_accepted = ends_here.byte().argmax(1, keepdim=True)
    last_samples = drafted.sample_indices.gather(1, num_accepted)[:, 0]
    out.num_accepted[:size] = num_accepted[:, 0]
    out.last_token_indices[:size] = drafted.token_indices[last_samples]
    out.future_tokens[drafted.rows, 0] = samples[last_samples].clamp(min=0)  # -1 if it failed
    out.rollbacks[drafted.rows] = (is_draft.sum(1, keepdim=True) - num_accepted).int()


@triton.jit
def _verify(samples: tl.tensor, drafted: tl.tensor, out: tl.tensor, COLUMNS: tl.constexpr,
            BLOCK: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """A program takes one sequence."""
    sequence = tl.program_id(0)
    column = tl.arange(0, BLOCK)
    inside = column < COLUMNS
    pdl_launch_and_wait(HOPPER)
    row = tl.load(drafted.rows + sequence)
    index = tl.load(drafted.sample_indices + sequence * COLUMNS + column, inside, 0)
    draft = tl.load(drafted.drafts + sequence * COLUMNS + column, inside, -1)
    sample = tl.load(samples + index)
    token_index = tl.load(drafted.token_indices + index)
    num_accepted = tl.min(tl.where((sample != draft) | (draft < 0), column, BLOCK))
    is_last = column == num_accepted
    tl.store(out.num_accepted + sequence, num_accepted)
    tl.store(out.last_token_indices + sequence, tl.sum(tl.where(is_last, token_index, 0)))
    tl.store(out.future_tokens + row * COLUMNS, tl.max(tl.where(is_last & (sample > 0), sample, 0)))
    num_rejected = tl.sum((draft >= 0).to(tl.int32)) - num_accepted
    tl.store(out.rollbacks + row * COLUMNS + column, num_rejected, inside)


def verify_triton(samples: Tensor, drafted: Drafted, out: Verdicts) -> None:
    sequences, columns = drafted.drafts.shape
    device.launch(
        _verify, (sequences,), samples, drafted, out,
        COLUMNS=columns, BLOCK=triton.next_power_of_2(columns), num_warps=1,
    )  # fmt: skip


def roll_back_reference(
    tokens: Tensor, rollbacks: Tensor, positions: Tensor, pages: Tensor,
    windows: tuple[tuple[Tensor, Tensor], ...],
) -> None:  # fmt: skip
    """Correct `positions` in place, and the slots of each window's `TokenPages`."""
    positions.sub_(rollbacks.index_select(0, tokens))
    for page_offsets, slots in windows:
        page = pages.index_select(0, page_offsets + positions // PAGE)
        torch.where(slots < 0, slots, page * PAGE + positions % PAGE, out=slots)


@triton.jit(do_not_specialize=["count"])
def _roll_back(tokens: tl.tensor, rollbacks: tl.tensor, positions: tl.tensor, pages: tl.tensor,
               windows: tl.tensor, count: tl.tensor, PAGE: tl.constexpr, BLOCK: tl.constexpr,
               HOPPER: tl.constexpr) -> None:  # fmt: skip
    pdl_wait(HOPPER)  # and no kernel may start early, as they take the step's plan to be final
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = i < count
    position = tl.load(positions + i, live, 0) - tl.load(rollbacks + tl.load(tokens + i, live, 0))
    tl.store(positions + i, position, live)
    for window in tl.static_range(len(windows)):
        page_offsets, slots = windows[window]
        has_slot = tl.load(slots + i, live, -1) >= 0
        page = tl.load(pages + tl.load(page_offsets + i, live, 0) + position // PAGE, has_slot)
        tl.store(slots + i, page * PAGE + position % PAGE, has_slot)


def roll_back_triton(
    tokens: Tensor, rollbacks: Tensor, positions: Tensor, pages: Tensor,
    windows: tuple[tuple[Tensor, Tensor], ...],
) -> None:  # fmt: skip
    device.launch(
        _roll_back, (cdiv(len(tokens), BLOCK),), tokens, rollbacks, positions, pages, windows,
        len(tokens), PAGE=PAGE, BLOCK=BLOCK,
        num_warps=BLOCK // 32,  # a token for each thread, as it is written in place
    )  # fmt: skip


verify = device.dispatch(verify_triton, verify_reference, float32=True)
roll_back = device.dispatch(roll_back_triton, roll_back_reference, float32=True)
