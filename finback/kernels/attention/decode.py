"""Paged decode attention for GQA, MQA and absorbed MLA: FlashDecoding over `decode_plan`'s items.

    q, out        [tokens, heads, width]
    keys, values  [pages, kv_heads, PAGE, width]
    sinks         [heads] in float32, or None
    value_scale   [1] in float32, or None: what the cached values were divided by

A program serves a block of query heads from one read of their keys and values. That is 2 FLOPs a
byte for each head, so below about 128 heads the time is that of reading the cache once.

For MLA `values` is None and a key is a latent followed by its rotary part: the latent is also the
value, and `q_rope` meets the rest. `scale` multiplies the scores.

With sparse attention the plan's `pages` are the indexer's choice, and each row of a block is
gathered from its own slot. MLA's rows are over 500 bytes, so little of a cache line is wasted.

An FP8 cache is read as 16-bit words, whose even and odd channels are multiplied apart, in float16.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.config import PAGE
from finback.kernels import device
from finback.kernels.attention.decode_plan import (
    ITEM_FIELDS,
    ITEM_KV_END,
    ITEM_KV_START,
    ITEM_NUM_QUERIES,
    ITEM_PAGE_OFFSET,
    ITEM_PARTIAL,
    ITEM_QUERY,
)
from finback.kernels.attention.merge import merge_partials
from finback.kernels.attention.mla_decode_hopper import mla_decode_hopper
from finback.kernels.attention.partials import Partials
from finback.kernels.attention.plan import AttentionPlan
from finback.kernels.attention.sinks import add_sinks, softmax_with_sinks
from finback.kernels.device import pdl_launch_and_wait, pdl_launch_dependents, pdl_wait, prefetch
from finback.kernels.quant.fp8 import from_fp8_pairs
from finback.kernels.quant.weight import FP8

REFERENCE_ELEMENTS = 2**24  # of cache that the reference gathers at once


def gather_pages(cache: Tensor, pages: Tensor, lengths: Tensor) -> Tensor:
    """[sequences, heads, tokens, width] in float32, with zeros past each length."""
    rows = cache[pages].transpose(1, 2).flatten(2, 3).float()
    unused = torch.arange(rows.shape[2], device=rows.device) >= lengths[:, None]
    return rows.masked_fill_(unused[:, None, :, None], 0)


def _attend_chosen_reference(
    queries: Tensor, cache: Tensor, out: Tensor, selected: Tensor, scale: float
) -> None:
    """For MLA. `selected` is [queries, top_k] slots, with -1 for none."""
    size = max(REFERENCE_ELEMENTS // (selected.shape[1] * cache.shape[3]), 1)
    for rows in torch.arange(len(selected), device=out.device).split(size):
        unused = selected[rows] < 0
        k = cache.flatten(0, 2)[selected[rows]].float().masked_fill_(unused[..., None], 0)
        scores = (queries[rows].float() @ k.mT * scale).masked_fill(unused[:, None], -torch.inf)
        out[rows] = (scores.softmax(-1) @ k[..., : out.shape[2]]).to(out.dtype)


def decode_attention_reference(
    q: Tensor, q_rope: Tensor | None, keys: Tensor, values: Tensor | None,
    out: Tensor, plan: AttentionPlan, scale: float,
    sinks: Tensor | None = None, value_scale: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill the first `plan.num_decodes` rows of `out`. See `SparsePlan` for an exception."""
    queries = q if q_rope is None else torch.cat([q, q_rope], -1)
    lengths = plan.positions[: int(plan.num_decodes)] + 1
    if not len(lengths):
        return
    if plan.shape.tiling.heads.sparsity:
        _attend_chosen_reference(queries, keys, out, plan.pages[: len(lengths)], scale)
        return
    window = plan.shape.tiling.heads.window
    starts = (lengths - window).clamp(min=0) if window else torch.zeros_like(lengths)
    # From here on, tokens count from the first page that each query sees.
    skipped_pages = starts // PAGE
    page_offsets = plan.page_offsets[: len(lengths)] + skipped_pages
    starts -= skipped_pages * PAGE
    lengths -= skipped_pages * PAGE
    sinks = None if sinks is None else sinks.view(keys.shape[1], -1)
    context_elements = keys[0].numel() * cdiv(int(lengths.max()), PAGE)
    for rows in lengths.argsort().split(max(REFERENCE_ELEMENTS // context_elements, 1)):
        last_page = (lengths[rows, None] - 1) // PAGE
        page = torch.arange(int(last_page.max()) + 1, device=q.device).minimum(last_page)
        pages = plan.pages[page_offsets[rows, None] + page]
        k = gather_pages(keys, pages, lengths[rows])
        v = k[..., : q.shape[2]] if values is None else gather_pages(values, pages, lengths[rows])
        scores = queries[rows].float().unflatten(1, (keys.shape[1], -1)) @ k.mT * scale
        tokens = torch.arange(k.shape[2], device=q.device)
        unseen = (tokens < starts[rows, None]) | (tokens >= lengths[rows, None])
        weights = softmax_with_sinks(scores.masked_fill(unseen[:, None, None], -torch.inf), sinks)
        result = (weights @ v).flatten(1, 2)
        out[rows] = (result if value_scale is None else result * value_scale).to(out.dtype)


@triton.jit
def _query_operands(q: tl.tensor, FP8_PAIRS: tl.constexpr) -> tl.tensor:
    """A tuple that matches `_cache_operands`: the even and the odd channels, or all together."""
    if FP8_PAIRS:
        return tl.split(tl.reshape(q.to(tl.float16), (q.shape[0], q.shape[1] // 2, 2)))
    else:
        return (q,)


@triton.jit
def _cache_operands(cached: tl.tensor, HOPPER: tl.constexpr) -> tl.tensor:
    if cached.dtype == tl.int16:
        return from_fp8_pairs(cached, HOPPER)
    else:
        return (cached,)


@triton.jit
def _add_scores(scores: tl.tensor, qs: tl.tensor, k: tl.tensor, HOPPER: tl.constexpr) -> tl.tensor:
    ks = _cache_operands(tl.trans(k), HOPPER)
    for half in tl.static_range(len(qs)):
        scores = tl.dot(qs[half], ks[half], scores)
    return scores


@triton.jit
def _load_slots(chosen: tl.tensor, first: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr
                ) -> tl.tensor:  # fmt: skip
    """A block of the indexer's choice. Past `end` it repeats the last, so rows need no mask."""
    return tl.load(chosen + tl.minimum(first + tl.arange(0, BLOCK), end - 1))


@triton.jit
def _attend(q: tl.tensor, q_rope: tl.tensor, keys: tl.tensor, values: tl.tensor,
            page_table: tl.tensor, page: tl.tensor, start: tl.tensor,
            row_starts: tl.tensor, row_ends: tl.tensor,
            SCALE: tl.constexpr, PAGE_STRIDE: tl.constexpr, KV_STRIDE: tl.constexpr,
            PAGE: tl.constexpr, BLOCK: tl.constexpr, SPARSE: tl.constexpr, HOPPER: tl.constexpr
            ) -> tl.tensor:  # fmt: skip
    """Online softmax from token `start`, in `page`, to each row's end.

    Gives the weighted sum, and each row's maximum and sum. `row_starts` is None without a window.
    If SPARSE, `page` is the slots of the first block.
    """
    FP8_PAIRS: tl.constexpr = keys.dtype.element_ty == tl.int16
    WIDTH: tl.constexpr = q.shape[1] // 2 if FP8_PAIRS else q.shape[1]
    qs = _query_operands(q, FP8_PAIRS)
    q_ropes = _query_operands(q_rope, FP8_PAIRS)
    n = tl.arange(0, BLOCK)
    d = tl.arange(0, WIDTH)[None, :]
    end = tl.max(row_ends)
    row_max = tl.full((q.shape[0],), -1e30, tl.float32)  # finite, as a row may have no token here
    row_sum = tl.zeros(row_max.shape, tl.float32)
    acc = tl.zeros((q.shape[0], WIDTH), tl.float32)
    odd_acc = acc
    for first in range(start, end, BLOCK):
        # `page` is fetched an iteration ahead, which leaves the pipeline's stages to the cache.
        if SPARSE:
            # A benchmark's rank has no peers, and finds -1 in the choices that they would make.
            block = tl.maximum(page, 0).to(tl.int64)[:, None] * KV_STRIDE
            rows = 0
            live = True
            page = _load_slots(page_table, first + BLOCK, end, BLOCK)
        else:
            block = page.to(tl.int64) * PAGE_STRIDE + first % PAGE * KV_STRIDE
            rows = n[:, None] * KV_STRIDE
            live = (first + n < end)[:, None]
            page = tl.load(page_table + (first + BLOCK) // PAGE, first + BLOCK < end, 0)
        k = tl.load(keys + block + (rows + d), live, 0.0)
        v = k if values is None else tl.load(values + block + (rows + d), live, 0.0)
        scores = _add_scores(tl.zeros((q.shape[0], BLOCK), tl.float32), qs, k, HOPPER)
        if KV_STRIDE > WIDTH:
            k_rope_places = keys + block + (rows + WIDTH + tl.arange(0, KV_STRIDE - WIDTH))
            scores = _add_scores(scores, q_ropes, tl.load(k_rope_places, live, 0.0), HOPPER)
        scores = tl.where(first + n[None, :] < row_ends[:, None], scores * SCALE, -float("inf"))
        if row_starts is not None:
            scores = tl.where(first + n[None, :] >= row_starts[:, None], scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(p, 1)
        vs = _cache_operands(v, HOPPER)
        acc = tl.dot(p.to(vs[0].dtype), vs[0], acc * rescale[:, None])
        if FP8_PAIRS:
            odd_acc = tl.dot(p.to(vs[1].dtype), vs[1], odd_acc * rescale[:, None])
    if FP8_PAIRS:
        acc = tl.reshape(tl.join(acc, odd_acc), q.shape)
    return acc, row_max, tl.maximum(row_sum, 1e-30)


@triton.jit
def _decode(q: tl.tensor, q_rope: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor,
            partials: tl.tensor, partial_lse: tl.tensor, pages: tl.tensor, item_starts: tl.tensor,
            items: tl.tensor, partial_starts: tl.tensor, positions: tl.tensor,
            sinks: tl.tensor, value_scale: tl.tensor,
            SCALE: tl.constexpr, Q_STRIDE: tl.constexpr, ROPE_STRIDE: tl.constexpr,
            ROPE_HEAD_STRIDE: tl.constexpr, KV_STRIDE: tl.constexpr,
            HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr,
            PAGE: tl.constexpr, BLOCK_H: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
            WINDOW: tl.constexpr, SPARSE: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Grid: blocks of heads, then shares of the items. A tile has BLOCK_H rows for each query."""
    PAGE_STRIDE: tl.constexpr = KV_HEADS * PAGE * KV_STRIDE
    row = tl.arange(0, ROWS)
    d = tl.arange(0, WIDTH)[None, :]
    head = tl.program_id(0) * BLOCK_H + row % BLOCK_H
    kv_head_offset = tl.program_id(0) * BLOCK_H // (HEADS // KV_HEADS) * PAGE * KV_STRIDE
    if values is not None:
        values += kv_head_offset
    share = item_starts + tl.program_id(1)
    # A program with no items ends at once, and leaves its SM to the kernels that start early.
    for index in range(tl.load(share), tl.load(share + 1)):
        item = items + ITEM_FIELDS * index
        query = tl.load(item + ITEM_QUERY) + row // BLOCK_H
        live = row // BLOCK_H < tl.load(item + ITEM_NUM_QUERIES)
        page_offset = tl.load(item + ITEM_PAGE_OFFSET)
        start = tl.load(item + ITEM_KV_START)
        lengths = tl.load(positions + query, live, -1) + 1
        row_ends = tl.minimum(lengths, tl.load(item + ITEM_KV_END))
        row_starts = None
        if WINDOW:
            row_starts = lengths - WINDOW
            # The plan allows for any rollback, so it may begin with a page that has been freed.
            first_seen = tl.load(positions + tl.load(item + ITEM_QUERY)) + 1 - WINDOW
            start = tl.maximum(start, first_seen // BLOCK * BLOCK)
        first_partial = tl.load(partial_starts + query, live, 0)
        unsplit = tl.load(partial_starts + query + 1, live, 0) == first_partial
        partial = (first_partial + tl.load(item + ITEM_PARTIAL)) * HEADS + head
        query = query.to(tl.int64)
        if SPARSE:
            pdl_launch_and_wait(HOPPER)  # the choice is no part of the plan
            page = _load_slots(pages + page_offset, start, tl.max(row_ends), BLOCK)
        else:
            page = tl.load(pages + page_offset + start // PAGE)
            first_block = page.to(tl.int64) * PAGE_STRIDE + start % PAGE * KV_STRIDE
            # Or the first keys would queue behind the queries.
            prefetch(keys + kv_head_offset + first_block, 2 * BLOCK * KV_STRIDE, HOPPER)
            if values is None:  # for GQA, see below
                pdl_launch_dependents(HOPPER)
            pdl_wait(HOPPER)

        q_tile = tl.load(q + (query * Q_STRIDE + head * WIDTH)[:, None] + d, live[:, None], 0.0)
        rope_tile = q_tile
        if ROPE:
            rope_rows = q_rope + (query * ROPE_STRIDE + head * ROPE_HEAD_STRIDE)[:, None]
            rope_tile = tl.load(rope_rows + tl.arange(0, ROPE), live[:, None], 0.0)
        acc, row_max, row_sum = _attend(
            q_tile, rope_tile, keys + kv_head_offset, values, pages + page_offset, page, start,
            row_starts, row_ends, SCALE, PAGE_STRIDE, KV_STRIDE, PAGE, BLOCK, SPARSE, HOPPER,
        )  # fmt: skip
        if values is not None:  # any sooner, and GQA's reads would queue behind the next weights
            pdl_launch_dependents(HOPPER)
        if sinks is not None:
            piece = tl.load(item + ITEM_PARTIAL)
            acc, row_max, row_sum = add_sinks(acc, row_max, row_sum, sinks + head, piece)
        if value_scale is not None:
            acc *= tl.load(value_scale)
        result = (acc * (1 / row_sum)[:, None]).to(q_tile.dtype)
        lse = row_max + tl.log2(row_sum)
        out_places = out + (query * HEADS + head)[:, None] * WIDTH + d
        tl.store(out_places, result, (live & unsplit)[:, None])
        tl.store(partials + partial[:, None] * WIDTH + d, result, (live & ~unsplit)[:, None])
        tl.store(partial_lse + partial, lse, live & ~unsplit)
    if tl.program_id(1) == 0:
        pdl_launch_and_wait(HOPPER)


def attend_split_kv(
    q: Tensor, q_rope: Tensor | None, keys: Tensor, values: Tensor | None,
    out: Tensor, plan: AttentionPlan, scale: float,
    sinks: Tensor | None = None, value_scale: Tensor | None = None,
) -> Partials:  # fmt: skip
    """Queries that are not split go to `out`. Returns the partial results of the others."""
    tokens, heads, width = q.shape
    tiling = plan.shape.tiling.decode
    if tiling.cuts:
        partials = tiling.cuts.partials.for_rows_of(out)
    else:
        partials = Partials.empty(out, tiling.max_partials(tokens))
    rotary_dim = keys.shape[3] - width
    rope_strides = (0, 0) if q_rope is None else q_rope.stride()
    if keys.dtype == FP8:
        keys = keys.view(torch.int16)
        values = None if values is None else values.view(torch.int16)
    device.launch(
        mla_decode_hopper if tiling.hopper_mla else _decode,
        (heads // tiling.heads, tiling.programs),
        q, q_rope, keys, values, out, *partials,
        plan.pages, plan.item_starts, plan.items, plan.decode_splits.starts, plan.positions,
        sinks, value_scale,
        SCALE=scale / math.log(2), Q_STRIDE=q.stride(0), ROPE_STRIDE=rope_strides[0],
        ROPE_HEAD_STRIDE=rope_strides[1], KV_STRIDE=keys.shape[3],
        HEADS=heads, KV_HEADS=keys.shape[1], WIDTH=width, ROPE=rotary_dim, PAGE=PAGE,
        BLOCK_H=tiling.heads, ROWS=tiling.rows, BLOCK=tiling.block,
        WINDOW=plan.shape.tiling.heads.window, SPARSE=bool(plan.shape.tiling.heads.sparsity),
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return partials


def decode_attention_triton(
    q: Tensor, q_rope: Tensor | None, keys: Tensor, values: Tensor | None,
    out: Tensor, plan: AttentionPlan, scale: float,
    sinks: Tensor | None = None, value_scale: Tensor | None = None,
) -> None:  # fmt: skip
    if library := plan.shape.tiling.library_for(len(q)):
        library.attend(q, q_rope, keys, values, out)
    else:
        partials = attend_split_kv(q, q_rope, keys, values, out, plan, scale, sinks, value_scale)
        merge_partials(partials, out, plan.decode_splits)


decode_attention = device.dispatch(decode_attention_triton, decode_attention_reference)
