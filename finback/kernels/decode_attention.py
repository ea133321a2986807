"""Paged decode attention for GQA, MQA and absorbed MLA.

A program serves a block of query heads from one read of their keys and values. That is 2 FLOPs a
byte for each head, so below about 128 heads the time is that of reading the cache once.

For MLA `values` is None and a key is a latent row followed by its rotary part: the latent is also
the value, and `q_rope` meets the rest. `scale` multiplies the scores.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.config import PAGE
from finback.kernels import device
from finback.kernels.batch import Batch
from finback.kernels.decode_plan import DecodeTiling
from finback.kernels.device import await_inputs
from finback.kernels.merge import merge_parts

REFERENCE_ELEMENTS = 2**24  # of cache that the reference gathers at once


def gather_pages(cache: Tensor, pages: Tensor, lengths: Tensor) -> Tensor:
    """[sequences, heads, tokens, width] in float32, with zeros past each length."""
    rows = cache[pages].transpose(1, 2).flatten(2, 3).float()
    unused = torch.arange(rows.shape[2], device=rows.device) >= lengths[:, None]
    return rows.masked_fill_(unused[:, None, :, None], 0)


def decode_attention_reference(
    q: Tensor, q_rope: Tensor | None, keys: Tensor, values: Tensor | None,
    out: Tensor, batch: Batch, scale: float,
) -> None:  # fmt: skip
    """Fill the first `batch.decodes` rows of `out`. Like `q` it is [tokens, heads, width]."""
    queries = q if q_rope is None else torch.cat([q, q_rope], -1)
    lengths = batch.positions[: int(batch.decodes)] + 1
    if not len(lengths):
        return
    together = max(REFERENCE_ELEMENTS // (keys[0].numel() * -(-int(lengths.max()) // PAGE)), 1)
    for rows in lengths.argsort().split(together):
        last = (lengths[rows, None] - 1) // PAGE
        page = torch.arange(int(last.max()) + 1, device=q.device).minimum(last)
        pages = batch.pages[batch.bases[rows, None] + page]
        k = gather_pages(keys, pages, lengths[rows])
        v = k[..., : q.shape[2]] if values is None else gather_pages(values, pages, lengths[rows])
        scores = queries[rows].float().unflatten(1, (keys.shape[1], -1)) @ k.mT * scale
        unused = torch.arange(k.shape[2], device=q.device) >= lengths[rows, None, None, None]
        weights = scores.masked_fill(unused, -torch.inf).softmax(-1)
        out[rows] = (weights @ v).flatten(1, 2).to(out.dtype)


@triton.jit
def _attend(q: tl.tensor, q_rope: tl.tensor, keys: tl.tensor, values: tl.tensor, pages: tl.tensor,
            start: tl.tensor, end: tl.tensor, SCALE: tl.constexpr, KV_HEADS: tl.constexpr,
            ROPE: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr, SWAP: tl.constexpr
            ) -> tl.tensor:  # fmt: skip
    """Attention over the tokens from `start` to `end`, and the log2 of its softmax's sum."""
    ROWS: tl.constexpr = q.shape[0]
    WIDTH: tl.constexpr = q.shape[1]
    TOKENS: tl.constexpr = 0 if SWAP else 1  # the axis of the scores that runs over tokens
    n, d = tl.arange(0, BLOCK), tl.arange(0, WIDTH)[None, :]
    top, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((WIDTH, ROWS) if SWAP else (ROWS, WIDTH), tl.float32)
    page = tl.load(pages + start // PAGE)
    for first in range(start, end, BLOCK):
        row = (page.to(tl.int64) * KV_HEADS * PAGE + first % PAGE) * (WIDTH + ROPE)
        rows, live = n[:, None] * (WIDTH + ROPE), first + n < end
        # Fetched a round ahead, so that the pipeline spends its stages on keys and values.
        page = tl.load(pages + (first + BLOCK) // PAGE, first + BLOCK < end, 0)
        k = tl.load(keys + row + (rows + d), live[:, None], 0.0)
        v = k if values is None else tl.load(values + row + (rows + d), live[:, None], 0.0)
        s = tl.dot(k, tl.trans(q)) if SWAP else tl.dot(q, tl.trans(k))
        if ROPE:
            r = tl.load(keys + row + (rows + WIDTH + tl.arange(0, ROPE)), live[:, None], 0.0)
            s = tl.dot(r, tl.trans(q_rope), s) if SWAP else tl.dot(q_rope, tl.trans(r), s)
        s = tl.where(tl.expand_dims(live, 1 - TOKENS), s * SCALE, -float("inf"))
        new_top = tl.maximum(top, tl.max(s, TOKENS))
        p, fade = tl.exp2(s - tl.expand_dims(new_top, TOKENS)), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(p, TOKENS)
        acc *= tl.expand_dims(fade, TOKENS)
        acc = tl.dot(tl.trans(v), p.to(v.dtype), acc) if SWAP else tl.dot(p.to(v.dtype), v, acc)
    acc = (acc * tl.expand_dims(1 / total, TOKENS)).to(q.dtype)
    if SWAP:
        acc = tl.trans(acc)
    return acc, top + tl.log2(total)


@triton.jit
def _decode(q: tl.tensor, q_rope: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor,
            parts: tl.tensor, part_sums: tl.tensor, pages: tl.tensor, shares: tl.tensor,
            items: tl.tensor, part_starts: tl.tensor, SCALE: tl.constexpr, Q_ROW: tl.constexpr,
            ROPE_ROW: tl.constexpr, ROPE_HEAD: tl.constexpr, HEADS: tl.constexpr,
            KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr,
            BLOCK_H: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SWAP: tl.constexpr,
            EARLY: tl.constexpr) -> None:  # fmt: skip
    r, d = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    head = tl.program_id(0) * BLOCK_H + r % BLOCK_H
    kv_head = tl.program_id(0) * BLOCK_H // (HEADS // KV_HEADS) * PAGE * (WIDTH + ROPE)
    if values is not None:
        values += kv_head
    first_item, end_item = (
        tl.load(shares + tl.program_id(1)),
        tl.load(shares + tl.program_id(1) + 1),
    )
    if first_item == end_item and tl.program_id(1) > 0:
        return  # at once, which leaves its shared memory to the kernels that start early
    await_inputs(EARLY)
    for index in range(first_item, end_item):
        item = items + 6 * index
        query, live = tl.load(item) + r // BLOCK_H, r // BLOCK_H < tl.load(item + 1)
        base, start, end = tl.load(item + 2), tl.load(item + 3), tl.load(item + 4)
        first_part = tl.load(part_starts + query, live, 0)
        whole = tl.load(part_starts + query + 1, live, 0) == first_part
        part = (first_part + tl.load(item + 5)) * HEADS + head
        query = query.to(tl.int64)
        main = tl.load(q + (query * Q_ROW + head * WIDTH)[:, None] + d, live[:, None], 0.0)
        rope = main
        if ROPE:
            ropes = q_rope + (query * ROPE_ROW + head * ROPE_HEAD)[:, None] + tl.arange(0, ROPE)
            rope = tl.load(ropes, live[:, None], 0.0)
        result, log_sum = _attend(main, rope, keys + kv_head, values, pages + base, start, end,
                                  SCALE, KV_HEADS, ROPE, PAGE, BLOCK, SWAP)  # fmt: skip
        tl.store(out + (query * HEADS + head)[:, None] * WIDTH + d, result, (live & whole)[:, None])
        tl.store(parts + part[:, None] * WIDTH + d, result, (live & ~whole)[:, None])
        tl.store(part_sums + part, log_sum, live & ~whole)


def decode_tiling(heads: int, kv_heads: int, width: int) -> DecodeTiling:
    """`width` is that of a cached key."""
    card, group, latent = device.card(), heads // kv_heads, width > 256
    rows = 64 if group >= 64 and card.hopper else 16
    block_heads = max(n for n in range(1, rows + 1) if group % n == 0)
    if not latent:
        per_sm, block, warps, stages = 2, 64, 4, 3
    elif rows == 64:
        per_sm, block, warps, stages = 1, 64, 8, 2
    else:
        per_sm, block, warps, stages = 2, 32, 4, 3
    programs = max(per_sm * card.sms // (heads // block_heads), 1)
    return DecodeTiling(programs, block_heads, rows // block_heads, rows, block, warps, stages)


SWAP = False


def decode_attention_triton(
    q: Tensor, q_rope: Tensor | None, keys: Tensor, values: Tensor | None,
    out: Tensor, batch: Batch, scale: float,
) -> None:  # fmt: skip
    (tokens, heads, width), tiling = q.shape, batch.layout.tiling
    parts = q.new_empty(tiling.part_slots(tokens), heads, width)
    part_sums = q.new_empty(parts.shape[:2], dtype=torch.float32)
    device.launch(
        _decode, (heads // tiling.heads, tiling.programs),
        q, q_rope, keys, values, out, parts, part_sums,
        batch.pages, batch.shares, batch.items, batch.part_starts,
        scale / math.log(2), q.stride(0), *((0, 0) if q_rope is None else q_rope.stride()[:2]),
        heads, keys.shape[1], width, keys.shape[3] - width, PAGE,
        tiling.heads, tiling.rows, tiling.block, SWAP,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    merge_parts(parts, part_sums, out, batch)


decode_attention = device.dispatch(decode_attention_triton, decode_attention_reference)
