"""Paged decode attention for GQA, MQA and absorbed MLA.

A program serves a block of query heads from one read of their keys and values. That is 2 FLOPs a
byte for each head, so below about 128 heads the time is that of reading the cache once.

For MLA `values` is None and a key is a latent row followed by its rotary part: the latent is also
the value, and `q_rope` meets the rest. `scale` multiplies the scores.

An FP8 cache is read as 16-bit words, whose even and odd channels are multiplied apart, in float16.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.config import PAGE
from finback.kernels import device
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.decode_plan import ITEM_FIELDS
from finback.kernels.attention.merge import merge_parts, part_buffers
from finback.kernels.attention.mla_decode_hopper import wide_decode
from finback.kernels.attention.tiling import WIDE_ROWS
from finback.kernels.device import pdl_launch_and_wait, prefetch
from finback.kernels.quant.fp8 import from_fp8_pairs
from finback.kernels.quant.weight import FP8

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
def _channels(q: tl.tensor, PAIRED: tl.constexpr) -> tl.tensor:
    if PAIRED:
        return tl.split(tl.reshape(q.to(tl.float16), (q.shape[0], q.shape[1] // 2, 2)))
    else:
        return (q,)


@triton.jit
def _operands(cached: tl.tensor, HOPPER: tl.constexpr) -> tl.tensor:
    if cached.dtype == tl.int16:
        return from_fp8_pairs(cached, HOPPER)
    else:
        return (cached,)


@triton.jit
def _add_scores(s: tl.tensor, q: tl.tensor, k: tl.tensor, HOPPER: tl.constexpr) -> tl.tensor:
    k = _operands(tl.trans(k), HOPPER)
    for half in tl.static_range(len(q)):
        s = tl.dot(q[half], k[half], s)
    return s


@triton.jit
def _attend(q: tl.tensor, q_rope: tl.tensor, keys: tl.tensor, values: tl.tensor, pages: tl.tensor,
            page: tl.tensor, start: tl.tensor, ends: tl.tensor, SCALE: tl.constexpr,
            PAGE_STEP: tl.constexpr, ROW: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
            HOPPER: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Attention over the tokens from `start` to each row's end, and the log2 of its sum."""
    PAIRED: tl.constexpr = keys.dtype.element_ty == tl.int16
    WIDTH: tl.constexpr = q.shape[1] // (1 + PAIRED)
    qs, ropes = _channels(q, PAIRED), _channels(q_rope, PAIRED)
    n, d, end = tl.arange(0, BLOCK), tl.arange(0, WIDTH)[None, :], tl.max(ends)
    top = tl.full((q.shape[0],), -1e30, tl.float32)  # finite, as a row may have no token here
    total, acc = tl.zeros(top.shape, tl.float32), tl.zeros((q.shape[0], WIDTH), tl.float32)
    odd = acc
    for first in range(start, end, BLOCK):
        row = page.to(tl.int64) * PAGE_STEP + first % PAGE * ROW
        rows, live = n[:, None] * ROW, (first + n < end)[:, None]
        # Fetched a round ahead, so that the pipeline spends its stages on keys and values.
        page = tl.load(pages + (first + BLOCK) // PAGE, first + BLOCK < end, 0)
        k = tl.load(keys + row + (rows + d), live, 0.0)
        v = k if values is None else tl.load(values + row + (rows + d), live, 0.0)
        s = _add_scores(tl.zeros((q.shape[0], BLOCK), tl.float32), qs, k, HOPPER)
        if ROW > WIDTH:
            r = tl.load(keys + row + (rows + WIDTH + tl.arange(0, ROW - WIDTH)), live, 0.0)
            s = _add_scores(s, ropes, r, HOPPER)
        s = tl.where(first + n[None, :] < ends[:, None], s * SCALE, -float("inf"))
        new_top = tl.maximum(top, tl.max(s, 1))
        p, fade = tl.exp2(s - new_top[:, None]), tl.exp2(top - new_top)
        top, total, vs = new_top, total * fade + tl.sum(p, 1), _operands(v, HOPPER)
        acc = tl.dot(p.to(vs[0].dtype), vs[0], acc * fade[:, None])
        if PAIRED:
            odd = tl.dot(p.to(vs[1].dtype), vs[1], odd * fade[:, None])
    if PAIRED:
        acc = tl.reshape(tl.join(acc, odd), q.shape)
    total = tl.maximum(total, 1e-30)
    return (acc * (1 / total)[:, None]).to(q.dtype), top + tl.log2(total)


@triton.jit
def _decode(q: tl.tensor, q_rope: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor,
            parts: tl.tensor, part_sums: tl.tensor, pages: tl.tensor, shares: tl.tensor,
            items: tl.tensor, part_starts: tl.tensor, positions: tl.tensor, SCALE: tl.constexpr,
            Q_ROW: tl.constexpr, ROPE_ROW: tl.constexpr, ROPE_HEAD: tl.constexpr,
            HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr,
            ROW: tl.constexpr, PAGE: tl.constexpr, FIELDS: tl.constexpr, BLOCK_H: tl.constexpr,
            ROWS: tl.constexpr, BLOCK: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    r, d = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    head = tl.program_id(0) * BLOCK_H + r % BLOCK_H
    kv_head = tl.program_id(0) * BLOCK_H // (HEADS // KV_HEADS) * PAGE * ROW
    if values is not None:
        values += kv_head
    share = shares + tl.program_id(1)
    # A program with no items ends at once, and leaves its SM to the kernels that start early.
    for index in range(tl.load(share), tl.load(share + 1)):
        item = items + FIELDS * index
        query, live = tl.load(item) + r // BLOCK_H, r // BLOCK_H < tl.load(item + 1)
        base, start = tl.load(item + 2), tl.load(item + 3)
        ends = tl.minimum(tl.load(positions + query, live, -1) + 1, tl.load(item + 4))
        first_part = tl.load(part_starts + query, live, 0)
        whole = tl.load(part_starts + query + 1, live, 0) == first_part
        part = (first_part + tl.load(item + 5)) * HEADS + head
        query, page = query.to(tl.int64), tl.load(pages + base + start // PAGE)
        row = page.to(tl.int64) * (KV_HEADS * PAGE * ROW) + start % PAGE * ROW
        prefetch(keys + kv_head + row, 2 * BLOCK * ROW, HOPPER)  # or it would queue behind q
        pdl_launch_and_wait(HOPPER)
        main = tl.load(q + (query * Q_ROW + head * WIDTH)[:, None] + d, live[:, None], 0.0)
        rope = main
        if ROPE:
            ropes = q_rope + (query * ROPE_ROW + head * ROPE_HEAD)[:, None] + tl.arange(0, ROPE)
            rope = tl.load(ropes, live[:, None], 0.0)
        result, log_sum = _attend(main, rope, keys + kv_head, values, pages + base, page, start,
                                  ends, SCALE, KV_HEADS * PAGE * ROW, ROW, PAGE, BLOCK,
                                  HOPPER)  # fmt: skip
        tl.store(out + (query * HEADS + head)[:, None] * WIDTH + d, result, (live & whole)[:, None])
        tl.store(parts + part[:, None] * WIDTH + d, result, (live & ~whole)[:, None])
        tl.store(part_sums + part, log_sum, live & ~whole)
    if tl.program_id(1) == 0:
        pdl_launch_and_wait(HOPPER)


def attend_in_parts(
    q: Tensor, q_rope: Tensor | None, keys: Tensor, values: Tensor | None,
    out: Tensor, batch: Batch, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Queries that are in one piece go to `out`. Returns the `part_buffers` of the others."""
    (tokens, heads, width), tiling = q.shape, batch.layout.tiling.decode
    parts, rope = part_buffers(out, tiling.part_slots(tokens)), keys.shape[3] - width
    if keys.dtype == FP8:
        keys, values = keys.view(torch.int16), None if values is None else values.view(torch.int16)
    device.launch(
        wide_decode if q_rope is not None and tiling.rows == WIDE_ROWS else _decode,
        (heads // tiling.heads, tiling.programs),
        q, q_rope, keys, values, out, *parts,
        batch.pages, batch.shares, batch.items, batch.decode_parts.starts, batch.positions,
        scale / math.log(2), q.stride(0), *((0, 0) if q_rope is None else q_rope.stride()[:2]),
        heads, keys.shape[1], width, rope, keys.shape[3], PAGE, ITEM_FIELDS,
        tiling.heads, tiling.rows, tiling.block,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return parts


def decode_attention_triton(
    q: Tensor, q_rope: Tensor | None, keys: Tensor, values: Tensor | None,
    out: Tensor, batch: Batch, scale: float,
) -> None:  # fmt: skip
    if batch.other_decode:
        return batch.other_decode(q, q_rope, keys, values, out)
    parts = attend_in_parts(q, q_rope, keys, values, out, batch, scale)
    merge_parts(*parts, out, batch.decode_parts)


decode_attention = device.dispatch(decode_attention_triton, decode_attention_reference)
