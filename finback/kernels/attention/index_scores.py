"""The indexer's scores: for a query and a cached key, the sum over heads of w * ReLU(q . k).

    scores   [rows, columns] in float32, by the key's position
    q        [rows, heads, width]
    weights  [rows, heads] in float32
    keys     [pages, 1, entries, width]: PAGE a page, or a multiple where the pages are wide

Only rows of more than `top_k` keys are scored. Past a row's context it may hold anything.

A tile has a page's keys as its rows, and the heads of a few queries as its columns. So the sum over
heads stays nearly within a thread, and a key that is not in use spoils only its own score.

V3.2 spends 16,384 FLOPs on a key of 256 bytes, or 128 in FP8. A decode is thus bound by reading
the keys. A chunk's queries share them four at a time on Hopper, and are bound by the tensor cores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.config import PAGE
from finback.kernels import device
from finback.kernels.attention.decode import REFERENCE_ELEMENTS
from finback.kernels.attention.index_plan import (
    INDEX_END_PAGE,
    INDEX_FIELDS,
    INDEX_FIRST_PAGE,
    INDEX_NUM_ROWS,
    INDEX_PAGE_OFFSET,
    INDEX_ROW,
    IndexRound,
)
from finback.kernels.attention.tiling import choose_index_tile
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.quant.fp8 import as_bytes, from_fp8
from finback.kernels.quant.weight import FP8


def index_scores_reference(
    q: Tensor, weights: Tensor, keys: Tensor, scores: Tensor, plan: IndexRound
) -> None:
    lengths = plan.lengths()
    entries = keys.shape[2]
    page_offsets = plan.page_offsets[plan.tokens]
    for offset in page_offsets[lengths > plan.top_k].unique().tolist():
        sequence_rows = torch.nonzero(page_offsets == offset)[:, 0]
        length = int(lengths[sequence_rows].max())
        slots = plan.slots(offset, torch.arange(length, device=keys.device))
        k = keys[slots // entries, 0, slots % entries].float()
        for rows in sequence_rows.split(max(REFERENCE_ELEMENTS // (q.shape[1] * length), 1)):
            products = (q.float()[rows] @ k.T).relu()
            scores[rows, :length] = (weights[rows, :, None] * products).sum(1)


@triton.jit
def _score_item(q: tl.tensor, weights: tl.tensor, keys: tl.tensor, scores: tl.tensor,
                pages: tl.tensor, item: tl.tensor, COLUMNS: tl.constexpr, HEADS: tl.constexpr,
                WIDTH: tl.constexpr, PAGE: tl.constexpr, BLOCK_Q: tl.constexpr,
                BLOCK_H: tl.constexpr, RATIO: tl.constexpr, ENTRIES: tl.constexpr,
                PAGE_STRIDE: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """The item's pages are of PAGE keys, so each takes RATIO entries of the page table."""
    first_row = tl.load(item + INDEX_ROW)
    num_rows = tl.load(item + INDEX_NUM_ROWS)
    page_table = pages + tl.load(item + INDEX_PAGE_OFFSET)
    start = tl.load(item + INDEX_FIRST_PAGE)
    end = tl.load(item + INDEX_END_PAGE)
    page = tl.load(page_table + start * RATIO)

    n = tl.arange(0, PAGE)[:, None]
    d = tl.arange(0, WIDTH)
    column = tl.arange(0, BLOCK_Q * BLOCK_H)
    live = (column // BLOCK_H < num_rows) & (column % BLOCK_H < HEADS)
    heads = (first_row + column // BLOCK_H) * HEADS + column % BLOCK_H
    # Loaded transposed. With `tl.trans`, Triton 3.9 stores it to shared memory in every iteration.
    q_tile = tl.load(q + heads[None, :] * WIDTH + d[:, None], live[None, :], 0.0)
    w = tl.load(weights + heads, live, 0.0)
    row = tl.arange(0, BLOCK_Q)[None, :]
    places = scores + first_row * COLUMNS + (row * COLUMNS + n)
    for index in range(start, end):
        if ENTRIES * RATIO == PAGE:
            block = keys + page.to(tl.int64) * PAGE_STRIDE
        else:
            TABLE_ENTRIES: tl.constexpr = ENTRIES * RATIO // PAGE  # that a page of the cache takes
            block = keys + (page // TABLE_ENTRIES).to(tl.int64) * PAGE_STRIDE
            block += page % TABLE_ENTRIES * (PAGE // RATIO * WIDTH)
        k = tl.load(block + (n * WIDTH + d[None, :]))
        # Fetched an iteration ahead, so that the pipeline spends its stages on keys.
        page = tl.load(page_table + index * RATIO + RATIO, index + 1 < end, 0)
        products = tl.dot(from_fp8(k, q_tile.dtype, HOPPER), q_tile)
        weighted = tl.maximum(products, 0.0) * w[None, :]
        sums = tl.sum(tl.reshape(weighted, (PAGE, BLOCK_Q, BLOCK_H)), 2)
        tl.store(places + index * PAGE, sums, row < num_rows)


@triton.jit(do_not_specialize_on_alignment=["weights", "item_starts"])
def _index_scores(q: tl.tensor, weights: tl.tensor, keys: tl.tensor, scores: tl.tensor,
                  pages: tl.tensor, item_starts: tl.tensor, items: tl.tensor,
                  COLUMNS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
                  PAGE: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_H: tl.constexpr,
                  RATIO: tl.constexpr, ENTRIES: tl.constexpr, PAGE_STRIDE: tl.constexpr,
                  HOPPER: tl.constexpr) -> None:  # fmt: skip
    """A program takes one share of the items."""
    first_item = tl.load(item_starts + tl.program_id(0))
    end_item = tl.load(item_starts + tl.program_id(0) + 1)
    pdl_launch_and_wait(HOPPER)
    for index in range(first_item, end_item):
        item = items + INDEX_FIELDS * index
        # In a full tile, a decode would be bound by the columns that it leaves empty.
        if BLOCK_Q == 1 or tl.load(item + INDEX_NUM_ROWS) == 1:
            _score_item(
                q, weights, keys, scores, pages, item,
                COLUMNS, HEADS, WIDTH, PAGE, 1, BLOCK_H, RATIO, ENTRIES, PAGE_STRIDE, HOPPER,
            )  # fmt: skip
        else:
            _score_item(
                q, weights, keys, scores, pages, item,
                COLUMNS, HEADS, WIDTH, PAGE, BLOCK_Q, BLOCK_H, RATIO, ENTRIES, PAGE_STRIDE, HOPPER,
            )  # fmt: skip


def index_scores_triton(
    q: Tensor, weights: Tensor, keys: Tensor, scores: Tensor, plan: IndexRound
) -> None:
    _, heads, width = q.shape
    tile = choose_index_tile(heads)
    device.launch(
        _index_scores, (tile.programs,),
        q, weights, keys if q.dtype == FP8 else as_bytes(keys), scores,
        plan.pages, plan.item_starts, plan.items,
        COLUMNS=scores.stride(0), HEADS=heads, WIDTH=width, PAGE=PAGE,
        RATIO=plan.ratio, ENTRIES=keys.shape[2], PAGE_STRIDE=keys.stride(0),
        BLOCK_Q=tile.queries, BLOCK_H=tile.heads, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


index_scores = device.dispatch(index_scores_triton, index_scores_reference)
