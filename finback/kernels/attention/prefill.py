"""Causal attention of prompt chunks over their pages, the chunk's own tokens included.

A program takes 128 queries of one head, so it is bound by arithmetic.

For MLA `keys` and `values` are what `expand` made of the batch's prefill pages, and `latent` is
the cache, whose rows end in the rotary key that the tail of each query meets.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.config import PAGE
from finback.kernels import device
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.decode import gather_pages
from finback.kernels.attention.merge import merge_parts, part_buffers
from finback.kernels.attention.prefill_plan import PREFILL_TILE, TILE_FIELDS
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.quant.fp8 import as_bytes, from_fp8


def prefill_attention_reference(
    q: Tensor, keys: Tensor, values: Tensor, latent: Tensor | None,
    out: Tensor, batch: Batch, scale: float,
) -> None:  # fmt: skip
    """Fill the rows of `out` that the batch's tiles cover."""
    tiles = batch.tiles[: int(batch.tile_count)]
    for first, count, position, base in tiles[tiles[:, -1] == 0, :4].tolist():
        tokens = torch.arange(position + count, device=q.device)
        index = base + tokens[None, ::PAGE] // PAGE
        pages, length = batch.pages[index], tokens[-1:] + 1
        kv_pages = pages if latent is None else index - batch.prefill_range[0]
        k, v = gather_pages(keys, kv_pages, length), gather_pages(values, kv_pages, length)
        if latent is not None:
            rope = gather_pages(latent[..., k.shape[3] - q.shape[2] :], pages, length)
            k = torch.cat([k, rope.expand(-1, k.shape[1], -1, -1)], -1)
        result = torch.nn.functional.scaled_dot_product_attention(
            q[None, first : first + count].transpose(1, 2).float(),
            k[:, :, : len(tokens)],
            v[:, :, : len(tokens)],
            attn_mask=tokens[position:, None] >= tokens,
            scale=scale,
            enable_gqa=True,
        )
        out[first : first + count] = result[0].transpose(0, 1)


@triton.jit
def _attend(state: tl.tensor, q: tl.tensor, q_rope: tl.tensor, keys: tl.tensor, values: tl.tensor,
            ropes: tl.tensor, pages: tl.tensor, start: tl.tensor, end: tl.tensor,
            positions: tl.tensor, PAGE_STEP: tl.constexpr, LATENT_ROW: tl.constexpr,
            SCALE: tl.constexpr, PAGE: tl.constexpr, CAUSAL: tl.constexpr, HOPPER: tl.constexpr
            ) -> tl.tensor:  # fmt: skip
    """Take the pages from token `start` to `end` into the running softmax."""
    acc, top, total = state
    n = tl.arange(0, PAGE)
    page = tl.load(pages + start // PAGE, start < end, 0)
    for first in range(start, end, PAGE):
        cached = page.to(tl.int64)
        offset = cached * PAGE_STEP if LATENT_ROW == 0 else first // PAGE * PAGE_STEP
        # Fetched a round ahead, so that the pipeline spends its stages on keys and values.
        page = tl.load(pages + first // PAGE + 1, first + PAGE < end, 0)
        live = (first + n < end)[:, None] if CAUSAL else tl.full((PAGE, 1), 1, tl.int1)
        s = tl.dot(q, tl.trans(from_fp8(tl.load(keys + offset, live, 0.0), q.dtype, HOPPER)))
        if LATENT_ROW:
            r = from_fp8(tl.load(ropes + cached * PAGE * LATENT_ROW, live, 0.0), q.dtype, HOPPER)
            s = tl.dot(q_rope, tl.trans(r), s)
        if CAUSAL:
            s = tl.where(first + n[None, :] <= positions[:, None], s, -float("inf"))
        new_top = tl.maximum(top, tl.max(s, 1) * SCALE)
        p, fade = tl.exp2(s * SCALE - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(p, 1)
        v = from_fp8(tl.load(values + offset, live, 0.0), q.dtype, HOPPER)
        acc = tl.dot(p.to(q.dtype), v, acc * fade[:, None])
    return acc, top, total


@triton.jit(do_not_specialize=["group"])
def _prefill(q: tl.tensor, keys: tl.tensor, values: tl.tensor, latent: tl.tensor, out: tl.tensor,
             parts: tl.tensor, part_sums: tl.tensor, part_starts: tl.tensor, pages: tl.tensor,
             tiles: tl.tensor, tile_count: tl.tensor, prefill_range: tl.tensor, group: tl.tensor,
             kv_head_step: tl.tensor, SCALE: tl.constexpr, Q_ROW: tl.constexpr,
             OUT_ROW: tl.constexpr, PAGE_STEP: tl.constexpr, KV_ROW: tl.constexpr,
             LATENT_ROW: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr,
             VALUE: tl.constexpr, PAGE: tl.constexpr, TILE: tl.constexpr, FIELDS: tl.constexpr,
             HOPPER: tl.constexpr) -> None:  # fmt: skip
    head, m, n = tl.program_id(0), tl.arange(0, TILE), tl.arange(0, PAGE)[:, None]
    count = tl.load(tile_count)
    pdl_launch_and_wait(HOPPER)
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        tile = tiles + FIELDS * index
        token, size = tl.load(tile).to(tl.int64) + m[:, None], tl.load(tile + 1)
        position, base = tl.load(tile + 2), tl.load(tile + 3)
        queries, live = q + token * Q_ROW + head * (WIDTH + ROPE), m[:, None] < size
        main = tl.load(queries + tl.arange(0, WIDTH), live, 0.0)
        kv = head // group * kv_head_step
        rope, ropes = main, keys
        if ROPE:
            rope = tl.load(queries + WIDTH + tl.arange(0, ROPE), live, 0.0)
            ropes = latent + (n * LATENT_ROW + LATENT_ROW - ROPE + tl.arange(0, ROPE))
            kv += (base - tl.load(prefill_range)) * PAGE_STEP
        ks = keys + kv + (n * KV_ROW + tl.arange(0, WIDTH))
        vs = values + kv + (n * KV_ROW + tl.arange(0, VALUE))
        top = tl.full((TILE,), -float("inf"), tl.float32)
        state = (tl.zeros((TILE, VALUE), tl.float32), top, tl.zeros((TILE,), tl.float32))
        # Every query sees all of the pages before the first query's, so those need no mask.
        start, end, edge = tl.load(tile + 4), tl.load(tile + 5), position // PAGE * PAGE
        state = _attend(state, main, rope, ks, vs, ropes, pages + base, start,
                        tl.minimum(edge, end), position + m, PAGE_STEP, LATENT_ROW, SCALE, PAGE,
                        False, HOPPER)  # fmt: skip
        acc, top, total = _attend(state, main, rope, ks, vs, ropes, pages + base, edge, end,
                                  position + m, PAGE_STEP, LATENT_ROW, SCALE, PAGE,
                                  True, HOPPER)  # fmt: skip
        result, d = (acc * (1 / total)[:, None]).to(main.dtype), tl.arange(0, VALUE)
        slots = part_starts + tl.load(tile)
        cuts = tl.load(slots + 1) - tl.load(slots)
        if cuts == 0:
            tl.store(out + token * OUT_ROW + head * VALUE + d, result, live)
        else:
            part = (tl.load(slots) + m * cuts + tl.load(tile + 6)) * tl.num_programs(0) + head
            tl.store(parts + part[:, None] * VALUE + d, result, live)
            tl.store(part_sums + part, top + tl.log2(total), m < size)


def prefill_attention_triton(
    q: Tensor, keys: Tensor, values: Tensor, latent: Tensor | None,
    out: Tensor, batch: Batch, scale: float,
) -> None:  # fmt: skip
    (tokens, heads, width), card = q.shape, device.card()
    parts = part_buffers(out, batch.layout.prefill_part_slots)
    device.launch(
        _prefill, (heads, max(tokens // PREFILL_TILE + 4, card.sms // heads)),
        q, as_bytes(keys), as_bytes(values), None if latent is None else as_bytes(latent),
        out, *parts, batch.prefill_parts.starts, batch.pages, batch.tiles,
        batch.tile_count, batch.prefill_range, heads // keys.shape[1], keys.stride(1),
        scale / math.log(2), q.stride(0), out.stride(0), keys.stride(0), keys.stride(2),
        0 if latent is None else latent.shape[3], keys.shape[3], width - keys.shape[3],
        values.shape[3], PAGE, PREFILL_TILE, TILE_FIELDS,
        num_warps=8, num_stages=3 if card.shared_bytes > 128 * 1024 else 2,
    )  # fmt: skip
    merge_parts(*parts, out, batch.prefill_parts)


prefill_attention = device.dispatch(prefill_attention_triton, prefill_attention_reference)
