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
from finback.kernels.wide_decode import WIDE_HEADS, wide_decode

ROWS = 16  # of the tile of queries: the fewest that a tensor core takes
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
            page: tl.tensor, start: tl.tensor, end: tl.tensor, SCALE: tl.constexpr,
            KV_HEADS: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr
            ) -> tl.tensor:  # fmt: skip
    """Attention over the tokens from `start` to `end`, and the log2 of its softmax's sum."""
    WIDTH: tl.constexpr = q.shape[1]
    n, d = tl.arange(0, BLOCK), tl.arange(0, WIDTH)[None, :]
    top = tl.full((q.shape[0],), -float("inf"), tl.float32)
    total, acc = tl.zeros(top.shape, tl.float32), tl.zeros(q.shape, tl.float32)
    for first in range(start, end, BLOCK):
        row = (page.to(tl.int64) * KV_HEADS * PAGE + first % PAGE) * (WIDTH + ROPE)
        rows, live = n[:, None] * (WIDTH + ROPE), first + n < end
        # Fetched a round ahead, so that the pipeline spends its stages on keys and values.
        page = tl.load(pages + (first + BLOCK) // PAGE, first + BLOCK < end, 0)
        k = tl.load(keys + row + (rows + d), live[:, None], 0.0)
        v = k if values is None else tl.load(values + row + (rows + d), live[:, None], 0.0)
        s = tl.dot(q, tl.trans(k))
        if ROPE:
            r = tl.load(keys + row + (rows + WIDTH + tl.arange(0, ROPE)), live[:, None], 0.0)
            s = tl.dot(q_rope, tl.trans(r), s)
        s = tl.where(live[None, :], s * SCALE, -float("inf"))
        new_top = tl.maximum(top, tl.max(s, 1))
        p, fade = tl.exp2(s - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), v, acc * fade[:, None])
    return (acc * (1 / total)[:, None]).to(q.dtype), top + tl.log2(total)


@triton.jit
def _decode(q: tl.tensor, q_rope: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor,
            parts: tl.tensor, part_sums: tl.tensor, pages: tl.tensor, shares: tl.tensor,
            items: tl.tensor, part_starts: tl.tensor, SCALE: tl.constexpr, Q_ROW: tl.constexpr,
            ROPE_ROW: tl.constexpr, ROPE_HEAD: tl.constexpr, HEADS: tl.constexpr,
            KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr,
            BLOCK_H: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
            EARLY: tl.constexpr) -> None:  # fmt: skip
    r, d = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    head = tl.program_id(0) * BLOCK_H + r % BLOCK_H
    kv_head = tl.program_id(0) * BLOCK_H // (HEADS // KV_HEADS) * PAGE * (WIDTH + ROPE)
    if values is not None:
        values += kv_head
    share = shares + tl.program_id(1)
    # A program with no items ends at once, and leaves its SM to the kernels that start early.
    for index in range(tl.load(share), tl.load(share + 1)):
        item = items + 6 * index
        query, live = tl.load(item) + r // BLOCK_H, r // BLOCK_H < tl.load(item + 1)
        base, start, end = tl.load(item + 2), tl.load(item + 3), tl.load(item + 4)
        first_part = tl.load(part_starts + query, live, 0)
        whole = tl.load(part_starts + query + 1, live, 0) == first_part
        part = (first_part + tl.load(item + 5)) * HEADS + head
        query, page = query.to(tl.int64), tl.load(pages + base + start // PAGE)
        await_inputs(EARLY)
        main = tl.load(q + (query * Q_ROW + head * WIDTH)[:, None] + d, live[:, None], 0.0)
        rope = main
        if ROPE:
            ropes = q_rope + (query * ROPE_ROW + head * ROPE_HEAD)[:, None] + tl.arange(0, ROPE)
            rope = tl.load(ropes, live[:, None], 0.0)
        result, log_sum = _attend(main, rope, keys + kv_head, values, pages + base, page, start,
                                  end, SCALE, KV_HEADS, ROPE, PAGE, BLOCK)  # fmt: skip
        tl.store(out + (query * HEADS + head)[:, None] * WIDTH + d, result, (live & whole)[:, None])
        tl.store(parts + part[:, None] * WIDTH + d, result, (live & ~whole)[:, None])
        tl.store(part_sums + part, log_sum, live & ~whole)
    if tl.program_id(1) == 0:
        await_inputs(EARLY)


def decode_tiling(heads: int, kv_heads: int, width: int) -> DecodeTiling:
    """`width` is that of a cached key."""
    card, group, latent = device.card(), heads // kv_heads, width > 256
    if card.hopper and width == 576 and group % WIDE_HEADS == 0:
        programs = card.sms // (heads // WIDE_HEADS)
        return DecodeTiling(programs, WIDE_HEADS, 1, PAGE, warps=8, stages=2)
    block_heads, block = max(n for n in range(1, ROWS + 1) if group % n == 0), 32 if latent else 64
    # Two programs on each SM hide each other's stalls. Each keeps up to three rounds in flight.
    programs = max(2 * card.sms // (heads // block_heads), 1)
    room, round_bytes = card.shared_bytes // 2 - 48 * width, 2 * block * width * (2 - latent)
    stages = 1 + min(max(room // round_bytes, 1), 3)
    return DecodeTiling(programs, block_heads, ROWS // block_heads, block, warps=4, stages=stages)


def decode_attention_triton(
    q: Tensor, q_rope: Tensor | None, keys: Tensor, values: Tensor | None,
    out: Tensor, batch: Batch, scale: float,
) -> None:  # fmt: skip
    (tokens, heads, width), tiling = q.shape, batch.layout.tiling
    parts = q.new_empty(tiling.part_slots(tokens), heads, width)
    part_sums = q.new_empty(parts.shape[:2], dtype=torch.float32)
    device.launch(
        wide_decode if tiling.heads == WIDE_HEADS else _decode,
        (heads // tiling.heads, tiling.programs),
        q, q_rope, keys, values, out, parts, part_sums,
        batch.pages, batch.shares, batch.items, batch.part_starts,
        scale / math.log(2), q.stride(0), *((0, 0) if q_rope is None else q_rope.stride()[:2]),
        heads, keys.shape[1], width, keys.shape[3] - width, PAGE,
        tiling.heads, max(tiling.heads, ROWS), tiling.block,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    merge_parts(parts, part_sums, out, batch)


decode_attention = device.dispatch(decode_attention_triton, decode_attention_reference)
