"""Causal attention of prompt chunks over their pages, the chunk's own tokens included.

    q             [tokens, heads, width]
    keys, values  [pages, kv_heads, PAGE, width]
    out           [tokens, heads, width of a value]
    sinks         [heads] in float32, or None
    value_scale   [1] in float32, or None: what the cached values were divided by

It is FlashAttention. A program takes 128 queries of one head, so it is compute-bound. On Hopper,
`fits_prefill_hopper` sends the common cases to the kernel in `prefill_hopper`.

For MLA `keys` and `values` are what `expand` made of the plan's prefill pages. `latent_cache` then
supplies the rotary key that ends each of its rows, which the end of each query meets. A key whose
width is no power of two is multiplied in two parts, of WIDTH and of TAIL columns.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from finback.config import PAGE
from finback.config.attention import split_width
from finback.kernels import device
from finback.kernels.attention.decode import gather_pages
from finback.kernels.attention.merge import merge_partials
from finback.kernels.attention.partials import Partials
from finback.kernels.attention.plan import AttentionPlan
from finback.kernels.attention.prefill_hopper import prefill_hopper
from finback.kernels.attention.prefill_plan import (
    TILE_FIELDS,
    TILE_KV_END,
    TILE_KV_START,
    TILE_NUM_QUERIES,
    TILE_PAGE_OFFSET,
    TILE_PARTIAL,
    TILE_POSITION,
    TILE_QUERY,
)
from finback.kernels.attention.sinks import add_sinks, softmax_with_sinks
from finback.kernels.attention.tiling import PREFILL_TILE, choose_prefill_tile, fits_prefill_hopper
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.quant.fp8 import as_bytes, from_fp8


def _attend_reference(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """Each is [1, heads, tokens, width], and `seen` is [queries, keys]."""
    if sinks is None:  # the library's keeps no scores in memory
        return scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = (q @ k.mT * scale).masked_fill(~seen, -torch.inf)
    return softmax_with_sinks(scores, sinks[:, None]) @ v


def prefill_attention_reference(
    q: Tensor, keys: Tensor, values: Tensor, latent_cache: Tensor | None,
    out: Tensor, plan: AttentionPlan, scale: float,
    sinks: Tensor | None = None, value_scale: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill the rows of `out` that the plan's tiles cover."""
    tiles = plan.tiles[: int(plan.num_tiles)]
    first_pieces = tiles[tiles[:, TILE_PARTIAL.value] == 0]
    window = plan.shape.tiling.heads.window or torch.inf
    for first, count, position, page_offset, start, *_ in first_pieces.tolist():
        tokens = torch.arange(start, position + count, device=q.device)
        length = tokens[-1:] + 1 - start
        distances = tokens[-count:, None] - tokens
        page_indices = page_offset + tokens[None, ::PAGE] // PAGE
        pages = plan.pages[page_indices]
        kv_pages = pages if latent_cache is None else page_indices - plan.prefill_range[0]
        k = gather_pages(keys, kv_pages, length)
        v = gather_pages(values, kv_pages, length)
        if latent_cache is not None:
            rotary_dim = q.shape[2] - k.shape[3]
            k_rope = gather_pages(latent_cache[..., -rotary_dim:], pages, length)
            k = torch.cat([k, k_rope.expand(-1, k.shape[1], -1, -1)], -1)
        queries = q[None, first : first + count].transpose(1, 2).float()
        seen = (distances >= 0) & (distances < window)
        result = _attend_reference(
            queries, k[:, :, : len(tokens)], v[:, :, : len(tokens)], seen, scale, sinks
        )
        if value_scale is not None:
            result *= value_scale
        out[first : first + count] = result[0].transpose(0, 1)


@triton.jit
def _attend(state: tl.tensor, qs: tl.tensor, ks: tl.tensor, values: tl.tensor,
            page_table: tl.tensor, start: tl.tensor, end: tl.tensor, positions: tl.tensor,
            PAGE_STRIDE: tl.constexpr, LATENT_STRIDE: tl.constexpr, SCALE: tl.constexpr,
            TAIL: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr, HOPPER: tl.constexpr,
            MASKED: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Take the pages from token `start` to `end` into the online softmax."""
    acc, row_max, row_sum = state
    q, q_tail, q_rope = qs
    keys, k_tails, k_ropes = ks
    n = tl.arange(0, PAGE)
    next_page = tl.load(page_table + start // PAGE, start < end, 0)
    for first in range(start, end, PAGE):
        page = next_page.to(tl.int64)
        # Expanded keys and values lie in the order of their tokens.
        offset = page * PAGE_STRIDE if LATENT_STRIDE == 0 else first // PAGE * PAGE_STRIDE
        # Fetched an iteration ahead, so that the pipeline spends its stages on keys and values.
        next_page = tl.load(page_table + first // PAGE + 1, first + PAGE < end, 0)
        live = (first + n < end)[:, None] if MASKED else tl.full((PAGE, 1), 1, tl.int1)
        k = from_fp8(tl.load(keys + offset, live, 0.0), q.dtype, HOPPER)
        scores = tl.dot(q, tl.trans(k))
        if TAIL:
            k_tail = from_fp8(tl.load(k_tails + offset, live, 0.0), q.dtype, HOPPER)
            scores = tl.dot(q_tail, tl.trans(k_tail), scores)
        if LATENT_STRIDE:
            k_rope = tl.load(k_ropes + page * PAGE * LATENT_STRIDE, live, 0.0)
            scores = tl.dot(q_rope, tl.trans(from_fp8(k_rope, q.dtype, HOPPER)), scores)
        if MASKED:
            seen = first + n[None, :] <= positions[:, None]
            if WINDOW:
                seen &= first + n[None, :] > positions[:, None] - WINDOW
            scores = tl.where(seen, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
        p = tl.exp2(scores * SCALE - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(p, 1)
        v = from_fp8(tl.load(values + offset, live, 0.0), q.dtype, HOPPER)
        acc = tl.dot(p.to(q.dtype), v, acc * rescale[:, None])
    return acc, row_max, row_sum


@triton.jit(do_not_specialize=["heads_per_kv"])
def _prefill(q: tl.tensor, keys: tl.tensor, values: tl.tensor, latent_cache: tl.tensor,
             out: tl.tensor, partials: tl.tensor, partial_lse: tl.tensor, partial_starts: tl.tensor,
             pages: tl.tensor, tiles: tl.tensor, num_tiles: tl.tensor, prefill_range: tl.tensor,
             sinks: tl.tensor, value_scale: tl.tensor,
             heads_per_kv: tl.tensor, kv_head_stride: tl.tensor,
             SCALE: tl.constexpr, Q_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
             PAGE_STRIDE: tl.constexpr, KV_STRIDE: tl.constexpr, LATENT_STRIDE: tl.constexpr,
             WIDTH: tl.constexpr, TAIL: tl.constexpr, ROPE: tl.constexpr, V_WIDTH: tl.constexpr,
             PAGE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_V: tl.constexpr, WINDOW: tl.constexpr,
             HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Grid: heads, programs that take the tiles in turn, then blocks of a value's columns."""
    head = tl.program_id(0)
    m = tl.arange(0, BLOCK_M)
    n = tl.arange(0, PAGE)[:, None]
    first_column = 0 if BLOCK_V == V_WIDTH else tl.program_id(2) * BLOCK_V
    count = tl.load(num_tiles)
    pdl_launch_and_wait(HOPPER)
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        tile = tiles + TILE_FIELDS * index
        query = tl.load(tile + TILE_QUERY).to(tl.int64) + m[:, None]
        num_queries = tl.load(tile + TILE_NUM_QUERIES)
        position = tl.load(tile + TILE_POSITION)
        page_offset = tl.load(tile + TILE_PAGE_OFFSET)
        q_rows = q + query * Q_STRIDE + head * (WIDTH + TAIL + ROPE)
        live = m[:, None] < num_queries
        q_tile = tl.load(q_rows + tl.arange(0, WIDTH), live, 0.0)
        kv_offset = head // heads_per_kv * kv_head_stride
        rope_tile = q_tile  # these two are unused without ROPE
        k_ropes = keys
        if ROPE:
            rope_tile = tl.load(q_rows + WIDTH + TAIL + tl.arange(0, ROPE), live, 0.0)
            k_ropes = latent_cache + (n * LATENT_STRIDE + LATENT_STRIDE - ROPE + tl.arange(0, ROPE))
            kv_offset += (page_offset - tl.load(prefill_range)) * PAGE_STRIDE
        ks = keys + kv_offset + (n * KV_STRIDE + tl.arange(0, WIDTH))
        vs = values + kv_offset + (n * KV_STRIDE + first_column + tl.arange(0, BLOCK_V))
        tail_tile = q_tile  # and these two without TAIL
        k_tails = keys
        if TAIL:
            tail_tile = tl.load(q_rows + WIDTH + tl.arange(0, TAIL), live, 0.0)
            k_tails = keys + kv_offset + (n * KV_STRIDE + WIDTH + tl.arange(0, TAIL))
        q_parts = (q_tile, tail_tile, rope_tile)
        k_parts = (ks, k_tails, k_ropes)

        # Finite with a window, as a row may then see none of the first page.
        row_max = tl.full((BLOCK_M,), -1e30 if WINDOW else -float("inf"), tl.float32)
        acc = tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
        row_sum = tl.zeros((BLOCK_M,), tl.float32)
        start = tl.load(tile + TILE_KV_START)
        end = tl.load(tile + TILE_KV_END)
        # Only the pages that the window's edge or the diagonal crosses need a mask.
        diagonal = position // PAGE * PAGE
        page_table = pages + page_offset
        state = (acc, row_max, row_sum)
        if WINDOW:
            edge_end = tl.cdiv(position + num_queries - WINDOW, PAGE) * PAGE
            edge_end = tl.maximum(tl.minimum(edge_end, tl.minimum(diagonal, end)), start)
            state = _attend(
                state, q_parts, k_parts, vs, page_table, start, edge_end, position + m,
                PAGE_STRIDE, LATENT_STRIDE, SCALE, TAIL, PAGE, WINDOW, HOPPER, MASKED=True,
            )  # fmt: skip
            start = edge_end
        state = _attend(
            state, q_parts, k_parts, vs, page_table, start, tl.minimum(diagonal, end), position + m,
            PAGE_STRIDE, LATENT_STRIDE, SCALE, TAIL, PAGE, WINDOW, HOPPER, MASKED=False,
        )  # fmt: skip
        acc, row_max, row_sum = _attend(
            state, q_parts, k_parts, vs, page_table, diagonal, end, position + m,
            PAGE_STRIDE, LATENT_STRIDE, SCALE, TAIL, PAGE, WINDOW, HOPPER, MASKED=True,
        )  # fmt: skip

        if sinks is not None:
            piece = tl.load(tile + TILE_PARTIAL)
            acc, row_max, row_sum = add_sinks(acc, row_max, row_sum, sinks + head, piece)
        if value_scale is not None:
            acc *= tl.load(value_scale)
        result = (acc * (1 / row_sum)[:, None]).to(q_tile.dtype)
        d = first_column + tl.arange(0, BLOCK_V)
        starts = partial_starts + tl.load(tile + TILE_QUERY)
        num_partials = tl.load(starts + 1) - tl.load(starts)  # the same for all of its queries
        if num_partials == 0:
            tl.store(out + query * OUT_STRIDE + head * V_WIDTH + d, result, live)
        else:
            query_partial = tl.load(starts) + m * num_partials + tl.load(tile + TILE_PARTIAL)
            partial = query_partial * tl.num_programs(0) + head
            tl.store(partials + partial[:, None] * V_WIDTH + d, result, live)
            tl.store(partial_lse + partial, row_max + tl.log2(row_sum), m < num_queries)


def _prefill_any_card(
    q: Tensor, keys: Tensor, values: Tensor, latent_cache: Tensor | None,
    out: Tensor, partials: Partials, plan: AttentionPlan, scale: float,
    sinks: Tensor | None, value_scale: Tensor | None,
) -> None:  # fmt: skip
    tokens, heads, width = q.shape
    latent_bytes = None if latent_cache is None else as_bytes(latent_cache)
    v_width = values.shape[3]
    main, tail = split_width(keys.shape[3])
    tile = choose_prefill_tile(width, v_width)
    programs = max(tokens // PREFILL_TILE + 4, device.card().sms // heads)
    grid = (heads, programs, v_width // tile.values)
    device.launch(
        _prefill, grid, q, as_bytes(keys), as_bytes(values), latent_bytes,
        out, *partials, plan.prefill_splits.starts,
        plan.pages, plan.tiles, plan.num_tiles, plan.prefill_range, sinks, value_scale,
        heads_per_kv=heads // keys.shape[1], kv_head_stride=keys.stride(1),
        SCALE=scale / math.log(2), Q_STRIDE=q.stride(0), OUT_STRIDE=out.stride(0),
        PAGE_STRIDE=keys.stride(0), KV_STRIDE=keys.stride(2),
        LATENT_STRIDE=0 if latent_cache is None else latent_cache.shape[3],
        WIDTH=main, TAIL=tail, ROPE=width - keys.shape[3], V_WIDTH=v_width,
        PAGE=PAGE, BLOCK_M=PREFILL_TILE, BLOCK_V=tile.values, WINDOW=plan.shape.tiling.heads.window,
        num_warps=8, num_stages=tile.stages,
    )  # fmt: skip


def prefill_attention_triton(
    q: Tensor, keys: Tensor, values: Tensor, latent_cache: Tensor | None,
    out: Tensor, plan: AttentionPlan, scale: float,
    sinks: Tensor | None = None, value_scale: Tensor | None = None,
) -> None:  # fmt: skip
    cache = keys if latent_cache is None else latent_cache
    width = keys.shape[3]
    on_hopper = fits_prefill_hopper(
        plan.shape.tiling.heads, width, values.shape[3], q.shape[2] - width, cache.itemsize
    )
    partials = Partials.empty(out, plan.shape.max_prefill_partials)
    if on_hopper:
        prefill_hopper(q, keys, values, latent_cache, out, partials, plan, scale)
    else:
        _prefill_any_card(
            q, keys, values, latent_cache, out, partials, plan, scale, sinks, value_scale
        )
    merge_partials(partials, out, plan.prefill_splits)


prefill_attention = device.dispatch(prefill_attention_triton, prefill_attention_reference)
