"""Attention to a window's rows and to compressed rows, in one softmax with a sink.

    q, result  [tokens, heads, width]
    selected   [tokens, top_k]: the slots of each query's compressed rows, or None for all of them

A row is both key and value, so its rotary part reaches the result, which is rotated back by the
query's position. If the window has V4.1's fine rows, the result is then rounded as they are: that
model was trained so.

A program takes one query and a block of its heads, for prompts as for decodes. That is 2 FLOPs a
byte for each head, so it is bound by gathering rows, and by widening any that are rounded. In a
small step, several programs share each query's rows, and `finish` merges their results. In a large
one a program may take several queries, and treats all their heads as one block. Rounded rows have
a kernel of their own on Hopper, in `attend_hopper`.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.config import PAGE
from finback.kernels import device
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.compressed.attend_hopper import attend_rows_hopper
from finback.kernels.attention.compressed.finish import finish, merge_and_rotate
from finback.kernels.attention.compressed.rows import (
    FINE_ROWS,
    entry_at,
    layout_of,
    load_rows,
    read_rows_reference,
    rotate_tail_reference,
    round_as_window_reference,
)
from finback.kernels.attention.compressed.seen import (
    Tables,
    count_queries,
    entry_for,
    is_seen,
    share_of,
    slot_from,
)
from finback.kernels.attention.decode import REFERENCE_ELEMENTS
from finback.kernels.attention.partials import Partials
from finback.kernels.attention.sinks import add_sinks, softmax_with_sinks
from finback.kernels.attention.tiling import Heads, choose_compressed_tile
from finback.kernels.device import pdl_launch_and_wait


class Rows(NamedTuple):
    """What a layer's queries attend to."""

    window: Tensor
    compressed: Tensor | None
    selected: Tensor | None
    # Only for a `BlockBatch`. Its own rows take the compressed ones' place, and all are seen.
    window_ends: Tensor | None = None

    @property
    def rounds_result(self) -> bool:
        return self.window.dtype == FINE_ROWS


def _slots_reference(batch: Batch, window: int | None, positions: Tensor, seen: Tensor) -> Tensor:
    """Of [tokens, n] positions in each token's sequence, or -1 where they are not seen."""
    offsets = batch.by_window[window].page_offsets[:, None]
    pages = batch.pages[(offsets + positions // PAGE).where(seen, 0)]
    return torch.where(seen, pages * PAGE + positions % PAGE, -1)


def attend_rows_reference(
    q: Tensor, rows: Rows, sinks: Tensor, angles: Tensor, batch: Batch, heads: Heads, scale: float
) -> Tensor:
    assert heads.window
    width = q.shape[2]
    live = (batch.slots >= 0)[:, None]
    positions = batch.positions[:, None]
    newest = positions if rows.window_ends is None else rows.window_ends[:, None] - 1
    earlier = newest - torch.arange(heads.window, device=q.device)
    sources = [(rows.window, _slots_reference(batch, heads.window, earlier, live & (earlier >= 0)))]
    if rows.compressed is not None and rows.selected is not None:
        sources.append((rows.compressed, rows.selected.where(live, -1)))
    elif rows.compressed is not None and (ratio := heads.compress_ratio):
        group_ends = torch.arange(0, int(positions.max()) + 1, ratio, device=q.device) + ratio - 1
        slots = _slots_reference(batch, None, group_ends[None], group_ends <= positions)
        sources.append((rows.compressed, slots // ratio))

    unseen = torch.cat([slots < 0 for _, slots in sources], dim=1)
    out = torch.empty_like(q, dtype=torch.float32)
    size = max(REFERENCE_ELEMENTS // (unseen.shape[1] * width), 1)
    for some in torch.arange(len(q), device=q.device).split(size):
        k = torch.cat([read_rows_reference(each, slots[some], width) for each, slots in sources], 1)
        scores = (q[some].float() @ k.mT * scale).masked_fill(unseen[some, None], -torch.inf)
        out[some] = softmax_with_sinks(scores, sinks) @ k
    cos, sin = angles[batch.positions].chunk(2, dim=1)
    out = rotate_tail_reference(out, torch.cat([cos, -sin], dim=1))
    return (round_as_window_reference(out) if rows.rounds_result else out).to(q.dtype)


@triton.jit
def _slots(table: tl.tensor, first: tl.tensor, end: tl.tensor, live: tl.tensor, RATIO: tl.constexpr,
           PAGE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Of a block of rows. Past `end` the last repeats, so rows need no mask."""
    row = tl.minimum(first + tl.arange(0, BLOCK), end - 1)
    return slot_from(tl.load(entry_for(table, row, RATIO, PAGE), live, 0), row, RATIO, PAGE)


@triton.jit
def _attend_span(q: tl.tensor, acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor,
                 cache: tl.tensor, table: tl.tensor, start: tl.tensor, end: tl.tensor,
                 share: tl.tensor, query: tl.tensor, row_offset: tl.tensor, WINDOW: tl.constexpr,
                 LAYOUT: tl.constexpr, RATIO: tl.constexpr, SCALE: tl.constexpr, PAGE: tl.constexpr,
                 BLOCK: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Online softmax over the rows from `start` to `end`, which `_slots` finds.

    `row_offset` turns a row's number in this cache into its number in `share`.
    `query` gives each head's query, or is None if the program has only one.
    """
    slots = _slots(table, start, end, start < end, RATIO, PAGE, BLOCK)
    for first in range(start, end, BLOCK):
        k = load_rows(entry_at(cache, slots, LAYOUT), q.shape[1], q.dtype, HOPPER)
        # Fetched an iteration ahead, which leaves the pipeline's stages to the rows.
        slots = _slots(table, first + BLOCK, end, True, RATIO, PAGE, BLOCK)
        n = first + tl.arange(0, BLOCK)[None, :]
        seen = n < end
        if query is not None:
            seen &= is_seen(share, n + row_offset, query, WINDOW, RATIO)
        scores = tl.where(seen, tl.dot(q, tl.trans(k)) * SCALE, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(p, 1)
        acc = tl.dot(p.to(k.dtype), k, acc * rescale[:, None])
    return acc, row_max, row_sum


@triton.jit
def _attend_rows(q: tl.tensor, window_rows: tl.tensor, rows: tl.tensor, tables: tl.tensor,
                 sinks: tl.tensor, angles: tl.tensor, out: tl.tensor, partial_lse: tl.tensor,
                 WINDOW_LAYOUT: tl.constexpr, LAYOUT: tl.constexpr, SCALE: tl.constexpr,
                 HEADS: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr, WINDOW: tl.constexpr,
                 RATIO: tl.constexpr, TOP_K: tl.constexpr, PAGE: tl.constexpr,
                 ROUNDS: tl.constexpr, QUERIES: tl.constexpr, BLOCK_H: tl.constexpr,
                 BLOCK: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Grid: each token's blocks of heads, then splits. With several, `out` is partial results."""
    HEAD_BLOCKS: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    token = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64)
    num_queries = count_queries(tables, token, QUERIES)
    if num_queries == 0:
        return
    split = tl.program_id(1)
    head = tl.program_id(0) % HEAD_BLOCKS * BLOCK_H + tl.arange(0, BLOCK_H)
    live = head < num_queries * HEADS
    d = tl.arange(0, WIDTH)[None, :]
    angles += tl.load(tables.positions + token) * ROPE
    query = None
    if QUERIES > 1:
        query = tl.minimum(head // HEADS, num_queries - 1)[:, None]
        angles += query * ROPE
    share = share_of(tables, token, num_queries, WINDOW, RATIO, TOP_K, BLOCK)

    pdl_launch_and_wait(HOPPER)
    q_tile = tl.load(q + (token * HEADS + head)[:, None] * WIDTH + d, live[:, None], 0.0)
    acc = tl.zeros((BLOCK_H, WIDTH), tl.float32)
    row_max = tl.full((BLOCK_H,), -1e30, tl.float32)  # finite, as a split may have no row
    row_sum = tl.zeros((BLOCK_H,), tl.float32)
    acc, row_max, row_sum = _attend_span(
        q_tile, acc, row_max, row_sum, window_rows, share.window_table,
        share.window_start + share.start,
        share.window_start + tl.minimum(share.end, share.in_window),
        share, query, -share.window_start, WINDOW, WINDOW_LAYOUT, 1, SCALE, PAGE, BLOCK, HOPPER,
    )  # fmt: skip
    if rows is not None:
        acc, row_max, row_sum = _attend_span(
            q_tile, acc, row_max, row_sum, rows, share.table,
            tl.maximum(share.start - share.in_window, 0), share.end - share.in_window,
            share, query, share.in_window, WINDOW,
            LAYOUT, 0 if TOP_K else RATIO, SCALE, PAGE, BLOCK, HOPPER,
        )  # fmt: skip
    acc, row_max, row_sum = add_sinks(acc, row_max, row_sum, sinks + head % HEADS, split)
    row_sum = tl.maximum(row_sum, 1e-30)
    result = acc * (1 / row_sum)[:, None]
    places = (token * tl.num_programs(1) + split) * HEADS + head
    if partial_lse is None:
        result = finish(result, angles, ROPE, ROUNDS, HOPPER)
    else:
        tl.store(partial_lse + places, row_max + tl.log2(row_sum), live)
    tl.store(out + places[:, None] * WIDTH + d, result, live[:, None])


def attend_rows_triton(
    q: Tensor, rows: Rows, sinks: Tensor, angles: Tensor, batch: Batch, heads: Heads, scale: float
) -> Tensor:
    tokens, num_heads, width = q.shape
    is_rounded = rows.window.itemsize == 1
    tile = choose_compressed_tile(heads, tokens, is_rounded, is_sparse=rows.selected is not None)
    plan = batch.compressed_plans[heads] if tile.queries > 1 else None
    out = torch.empty_like(q)
    partials = Partials.empty(out, tokens * tile.splits) if tile.splits > 1 else None
    tables = Tables(
        rows.selected, rows.window_ends, batch.positions, batch.slots,
        batch.by_window[heads.window].page_offsets, batch.by_window[heads.windows[0]].page_offsets,
        batch.pages, *((plan.chunk_places, plan.chunk_rests) if plan else (None, None)),
    )  # fmt: skip
    device.launch(
        attend_rows_hopper if tile.hopper else _attend_rows,
        (tokens * cdiv(num_heads, tile.heads), tile.splits),
        q, rows.window, rows.compressed, tables, sinks, angles, *(partials or (out, None)),
        WINDOW_LAYOUT=layout_of(rows.window),
        LAYOUT=None if rows.compressed is None else layout_of(rows.compressed),
        SCALE=scale / math.log(2), HEADS=num_heads, WIDTH=width, ROPE=angles.shape[1],
        WINDOW=heads.window, RATIO=heads.compress_ratio,
        TOP_K=None if rows.selected is None else rows.selected.shape[1], PAGE=PAGE,
        ROUNDS=rows.rounds_result, QUERIES=tile.queries, BLOCK_H=tile.heads, BLOCK=tile.block,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if partials:
        merge_and_rotate(partials, angles, batch.positions, out, rows.rounds_result)
    return out


attend_rows = device.dispatch(attend_rows_triton, attend_rows_reference)
