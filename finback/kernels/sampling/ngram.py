"""N-gram drafts (prompt lookup): what followed when the sequence last ended as it does now.

The longest match wins, up to `MAX_NGRAM` tokens, and of those the latest. If the tokens that
followed it reach the present, they repeat. With no match, the newest token repeats.

    history        [slots]              the token in each slot of the KV cache
    pages          [pages]              page tables, end to end
    page_offsets   [sequences]          where each sequence's table begins
    lengths        [sequences]          its tokens in `history`
    rows           [sequences]          its row of `future_tokens`
    future_tokens  [rows, 1 + drafts]   the newest token, then the drafts, which are the output

One program reads all of a sequence's history, so the longest context sets the time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.config import PAGE
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait

MAX_NGRAM = 4
BLOCK = 2048
DRAFT_BLOCK = tl.constexpr(16)  # a power of two that no count of drafts exceeds
# A candidate's score is an int32, with its match's length above these bits and its position below.
POSITION_BITS = tl.constexpr(28)


def ngram_drafts_reference(
    history: Tensor, pages: Tensor, page_offsets: Tensor, lengths: Tensor,
    rows: Tensor, future_tokens: Tensor,
) -> None:  # fmt: skip
    lengths = lengths[:, None].long()
    newest = future_tokens[rows, :1]

    def tokens_at(positions: Tensor) -> Tensor:
        stored = (positions >= 0) & (positions < lengths)
        page = pages[(page_offsets[:, None] + positions // PAGE).where(stored, 0)].where(stored, 0)
        tokens = history[page * PAGE + positions % PAGE]
        return tokens.where(stored, newest).where(positions >= 0, -1)

    ends = torch.arange(max(int(lengths.max()), 1), device=history.device)[None]
    same = [tokens_at(ends - back) == tokens_at(lengths - back) for back in range(MAX_NGRAM)]
    match_lengths = torch.stack(same).cumprod(0).sum(0)
    scores = (match_lengths * 2**32 + ends).where(ends < lengths, 0)
    first = scores.argmax(1, keepdim=True) + 1
    period = (lengths + 1 - first).clamp(min=1)
    draft = torch.arange(future_tokens.shape[1] - 1, device=history.device)
    future_tokens[rows, 1:] = tokens_at(first + draft % period)


@triton.jit
def _tokens_at(
    history: tl.tensor, pages: tl.tensor, positions: tl.tensor, length: tl.tensor,
    newest: tl.tensor, PAGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One sequence's tokens: -1 before its start, and `newest` at `length`."""
    stored = (positions >= 0) & (positions < length)
    slots = tl.load(pages + positions // PAGE, stored, 0) * PAGE + positions % PAGE
    return tl.where(positions < length, tl.load(history + slots, stored, -1), newest)


@triton.jit
def _ngram(
    history: tl.tensor, pages: tl.tensor, page_offsets: tl.tensor, lengths: tl.tensor,
    rows: tl.tensor, future_tokens: tl.tensor,
    WIDTH: tl.constexpr, MAX_NGRAM: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:  # fmt: skip
    """A program scores each position of one sequence as the end of a match, and drafts."""
    pdl_launch_and_wait(HOPPER)
    pages += tl.load(page_offsets + tl.program_id(0))
    length = tl.load(lengths + tl.program_id(0))
    row = future_tokens + tl.load(rows + tl.program_id(0)) * WIDTH
    newest = tl.load(row)
    best = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, length, BLOCK):
        ends = start + tl.arange(0, BLOCK)
        same = ends < length
        score = ends
        for back in tl.static_range(MAX_NGRAM):
            earlier = _tokens_at(history, pages, ends - back, length, newest, PAGE)
            same &= earlier == _tokens_at(history, pages, length - back, length, newest, PAGE)
            score += same.to(tl.int32) << POSITION_BITS
        best = tl.maximum(best, tl.where(ends < length, score, 0))
    first = tl.max(best) % 2**POSITION_BITS + 1
    draft = tl.arange(0, DRAFT_BLOCK)
    positions = first + draft % tl.maximum(length + 1 - first, 1)
    target = row + 1 + draft
    tl.store(target, _tokens_at(history, pages, positions, length, newest, PAGE), draft < WIDTH - 1)


def ngram_drafts_triton(
    history: Tensor, pages: Tensor, page_offsets: Tensor, lengths: Tensor,
    rows: Tensor, future_tokens: Tensor,
) -> None:  # fmt: skip
    device.launch(
        _ngram, (len(rows),), history, pages, page_offsets, lengths, rows, future_tokens,
        WIDTH=future_tokens.shape[1], MAX_NGRAM=MAX_NGRAM, PAGE=PAGE, BLOCK=BLOCK, num_warps=16,
    )  # fmt: skip


ngram_drafts = device.dispatch(ngram_drafts_triton, ngram_drafts_reference, float32=True)
