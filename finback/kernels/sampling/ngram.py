"""Drafts from a sequence's own past: what followed the last place that ends as it now does.

`history` holds each slot's token. A sequence has `lengths` tokens at `pages[bases:]`, and then
its newest in `carry[rows, 0]`; the drafts go after that. The longest match wins, and of those the
latest. A run that reaches the present repeats, and with no match the newest token does.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.config import PAGE
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait

LONGEST, BLOCK = 4, 2048


def ngram_drafts_reference(
    history: Tensor, pages: Tensor, bases: Tensor, lengths: Tensor, rows: Tensor, carry: Tensor
) -> None:
    lengths, newest = lengths[:, None].long(), carry[rows, :1]

    def tokens(positions: Tensor) -> Tensor:
        stored = (positions >= 0) & (positions < lengths)
        page = pages[(bases[:, None] + positions // PAGE) * stored] * stored
        return (
            history[page * PAGE + positions % PAGE].where(stored, newest).where(positions >= 0, -1)
        )

    ends = torch.arange(max(int(lengths.max()), 1), device=carry.device)[None]
    same = torch.stack([tokens(ends - i) == tokens(lengths - i) for i in range(LONGEST)])
    scores = (same.cumprod(0).sum(0) * 2**32 + ends).where(ends < lengths, 0)
    first = scores.argmax(1, keepdim=True) + 1
    steps = torch.arange(carry.shape[1] - 1, device=carry.device)
    carry[rows, 1:] = tokens(first + steps % (lengths + 1 - first).clamp(min=1))


@triton.jit
def _tokens(history: tl.tensor, pages: tl.tensor, positions: tl.tensor, length: tl.tensor,
            newest: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:  # fmt: skip
    stored = (positions >= 0) & (positions < length)
    slots = tl.load(pages + positions // PAGE, stored, 0) * PAGE + positions % PAGE
    return tl.where(positions < length, tl.load(history + slots, stored, -1), newest)


@triton.jit
def _ngram(history: tl.tensor, pages: tl.tensor, bases: tl.tensor, lengths: tl.tensor,
           rows: tl.tensor, carry: tl.tensor, WIDTH: tl.constexpr, LONGEST: tl.constexpr,
           PAGE: tl.constexpr, BLOCK: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    pdl_launch_and_wait(HOPPER)
    pages += tl.load(bases + tl.program_id(0))
    length = tl.load(lengths + tl.program_id(0))
    own = carry + tl.load(rows + tl.program_id(0)) * WIDTH
    newest, best = tl.load(own), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, length, BLOCK):
        ends = start + tl.arange(0, BLOCK)
        same, score = ends < length, ends
        for i in tl.static_range(LONGEST):
            then = _tokens(history, pages, ends - i, length, newest, PAGE)
            same &= then == _tokens(history, pages, length - i, length, newest, PAGE)
            score += same.to(tl.int32) << 28
        best = tl.maximum(best, tl.where(ends < length, score, 0))
    first, step = tl.max(best) % 2**28 + 1, tl.arange(0, 16)
    positions = first + step % tl.maximum(length + 1 - first, 1)
    tl.store(
        own + 1 + step, _tokens(history, pages, positions, length, newest, PAGE), step < WIDTH - 1
    )


def ngram_drafts_triton(
    history: Tensor, pages: Tensor, bases: Tensor, lengths: Tensor, rows: Tensor, carry: Tensor
) -> None:
    tensors, sizes = (history, pages, bases, lengths, rows, carry), (LONGEST, PAGE, BLOCK)
    device.launch(_ngram, (len(rows),), *tensors, carry.shape[1], *sizes, num_warps=16)


ngram_drafts = device.dispatch(ngram_drafts_triton, ngram_drafts_reference, float32=True)
