"""MLA decode on Hopper for 64 rows of queries and heads, where it is compute-bound.

It takes the arguments and the plan of the kernel in `decode`.

The accumulator of 64 x 512 needs two warpgroups. Plain Triton has both compute all of the scores.
Here, in Gluon, each computes half, and they exchange the probabilities through shared memory. The
queries and two pages fill that memory, so one page loads while the other is multiplied. Two pages
in FP8 leave room to convert one of them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from finback.kernels.attention.decode_plan import (
    ITEM_FIELDS,
    ITEM_KV_END,
    ITEM_KV_START,
    ITEM_NUM_QUERIES,
    ITEM_PAGE_OFFSET,
    ITEM_PARTIAL,
    ITEM_QUERY,
)
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.gluon_compat import barrier, cp_async
from finback.kernels.quant.fp8 import from_fp8

# Layouts in registers, and then in shared memory.
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
RESULT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))
SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
SHARED_FP8 = gl.constexpr(gl.SwizzledSharedLayout(16, 1, 1, [1, 0]))


@gluon.jit
def _element_pointers(tile: gl.tensor, rows: gl.tensor) -> gl.tensor:
    return rows[:, None] + gl.arange(0, tile.shape[1], gl.SliceLayout(0, COPY))[None, :]


@gluon.jit
def _fetch(tile: gl.tensor, rows: gl.tensor, live: gl.tensor) -> None:
    """Start to copy the live rows into shared memory. The others become zeros."""
    cp_async(tile, _element_pointers(tile, rows), live[:, None])


@gluon.jit
def _load_slots(chosen: gl.tensor, first: gl.tensor, length: gl.tensor, PAGE: gl.constexpr
                ) -> gl.tensor:  # fmt: skip
    """A page's worth of the indexer's choice, with -1 past `length`."""
    token = first + gl.arange(0, PAGE, gl.SliceLayout(1, COPY))
    return gl.load(chosen + token, token < length, -1)


@gluon.jit
def _fetch_page(latents: gl.tensor, k_ropes: gl.tensor, cache: gl.tensor, page: gl.tensor,
                num_tokens: gl.tensor, SPARSE: gl.constexpr) -> None:  # fmt: skip
    """If SPARSE, `page` is from `_load_slots`."""
    STRIDE: gl.constexpr = latents.shape[1] + k_ropes.shape[1]
    if SPARSE:
        rows = cache + page.to(gl.int64) * STRIDE
        _fetch(latents, rows, page >= 0)
        _fetch(k_ropes, rows + latents.shape[1], page >= 0)
    else:
        source = cache + page.to(gl.int64) * latents.shape[0] * STRIDE
        token = gl.arange(0, latents.shape[0], gl.SliceLayout(1, COPY))
        _fetch(latents, source + token * STRIDE, token < num_tokens)
        _fetch(k_ropes, source + token * STRIDE + latents.shape[1], token < num_tokens)
    async_copy.commit_group()


@gluon.jit
def _tile_from_fp8(tile: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    values = from_fp8(tile.load(COPY), DTYPE, HOPPER=True)
    return gl.allocate_shared_memory(DTYPE, tile.shape, SHARED, values)


@gluon.jit
def _attend(q: gl.tensor, q_rope: gl.tensor, cache: gl.tensor, page_table: gl.tensor,
            length: gl.tensor, row_lengths: gl.tensor, SCALE: gl.constexpr, PAGE: gl.constexpr,
            SPARSE: gl.constexpr) -> gl.tensor:  # fmt: skip
    """Online softmax over `length` tokens, the largest of `row_lengths`. Gives result and lse."""
    ROWS: gl.constexpr = q.shape[0]
    WIDTH: gl.constexpr = q.shape[1]
    IS_FP8: gl.constexpr = cache.dtype.element_ty != q.dtype
    LAYOUT: gl.constexpr = SHARED_FP8 if IS_FP8 else SHARED
    latents = gl.allocate_shared_memory(cache.dtype.element_ty, [2, PAGE, WIDTH], LAYOUT)
    k_ropes = gl.allocate_shared_memory(cache.dtype.element_ty, [2, PAGE, q_rope.shape[1]], LAYOUT)
    probabilities = gl.allocate_shared_memory(q.dtype, [ROWS, PAGE], SHARED)
    first_page = _load_slots(page_table, 0, length, PAGE) if SPARSE else gl.load(page_table)
    _fetch_page(latents.index(0), k_ropes.index(0), cache, first_page, length, SPARSE)
    n = gl.arange(0, PAGE, gl.SliceLayout(0, SCORES))[None, :]
    row_max = gl.full([ROWS], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
    sums = gl.zeros([ROWS, PAGE], gl.float32, SCORES)  # the warpgroups add them up only at the end
    acc = gl.zeros([ROWS, WIDTH], gl.float32, RESULT)
    for i in range(gl.cdiv(length, PAGE)):
        remaining = length - i * PAGE
        latent = latents.index(i % 2)
        k_rope = k_ropes.index(i % 2)
        if SPARSE:
            next_page = _load_slots(page_table, (i + 1) * PAGE, length, PAGE)
        else:
            next_page = gl.load(page_table + i + 1, remaining > PAGE, 0)
        async_copy.wait_group(0)
        fence_async_shared()
        barrier()  # this page has landed, and nobody reads the other any more
        if IS_FP8:
            latent = _tile_from_fp8(latent, q.dtype)
            k_rope = _tile_from_fp8(k_rope, q.dtype)
            fence_async_shared()
            barrier()
        scores = gl.zeros([ROWS, PAGE], gl.float32, SCORES)
        scores = warpgroup_mma(q, latent.permute((1, 0)), scores, use_acc=False, is_async=True)
        scores = warpgroup_mma(q_rope, k_rope.permute((1, 0)), scores, is_async=True)
        other = 1 - i % 2
        _fetch_page(
            latents.index(other), k_ropes.index(other), cache, next_page, remaining - PAGE, SPARSE
        )
        visible = n < (row_lengths - i * PAGE)[:, None]
        scores = gl.where(visible, warpgroup_mma_wait(0, deps=[scores]) * SCALE, -float("inf"))
        new_max = gl.maximum(row_max, gl.max(scores, 1))
        p = gl.exp2(scores - new_max[:, None])
        rescale = gl.exp2(row_max - new_max)
        row_max = new_max
        sums = sums * rescale[:, None] + p
        probabilities.store(p.to(q.dtype))
        acc *= gl.convert_layout(rescale, gl.SliceLayout(1, RESULT))[:, None]
        fence_async_shared()
        barrier()
        acc = warpgroup_mma(probabilities, latent, acc)
    async_copy.wait_group(0)
    barrier()
    row_sum = gl.sum(sums, 1)
    acc *= gl.convert_layout(1 / gl.maximum(row_sum, 1e-30), gl.SliceLayout(1, RESULT))[:, None]
    return acc.to(q.dtype), row_max + gl.log2(row_sum)


@gluon.jit
def _rows(item: gl.tensor, partial_starts: gl.tensor, HEADS: gl.constexpr, BLOCK_H: gl.constexpr,
          ROWS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:  # fmt: skip
    """Each row's query and head, whether it is live, and its partial result's place or -1."""
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    query = gl.load(item + ITEM_QUERY) + row // BLOCK_H
    live = row // BLOCK_H < gl.load(item + ITEM_NUM_QUERIES)
    head = gl.program_id(0) * BLOCK_H + row % BLOCK_H
    first = gl.load(partial_starts + query, live, 0)
    end = gl.load(partial_starts + query + 1, live, 0)
    partial = gl.where(first < end, (first + gl.load(item + ITEM_PARTIAL)) * HEADS + head, -1)
    return query.to(gl.int64), head, live, partial


@gluon.jit
def mla_decode_hopper(
    q: gl.tensor, q_rope: gl.tensor, keys: gl.tensor, values: gl.tensor, out: gl.tensor,
    partials: gl.tensor, partial_lse: gl.tensor, pages: gl.tensor, item_starts: gl.tensor,
    items: gl.tensor, partial_starts: gl.tensor, positions: gl.tensor,
    sinks: gl.tensor, value_scale: gl.tensor,
    SCALE: gl.constexpr, Q_STRIDE: gl.constexpr, ROPE_STRIDE: gl.constexpr,
    ROPE_HEAD_STRIDE: gl.constexpr, KV_STRIDE: gl.constexpr,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, WIDTH: gl.constexpr, ROPE: gl.constexpr,
    PAGE: gl.constexpr, BLOCK_H: gl.constexpr, ROWS: gl.constexpr, BLOCK: gl.constexpr,
    WINDOW: gl.constexpr, SPARSE: gl.constexpr, HOPPER: gl.constexpr,
) -> None:  # fmt: skip
    gl.static_assert(WINDOW is None and sinks is None and value_scale is None)
    if keys.dtype.element_ty == gl.int16:
        keys = keys.to(gl.pointer_type(gl.uint8))
    q_tile = gl.allocate_shared_memory(q.dtype.element_ty, [ROWS, WIDTH], SHARED)
    rope_tile = gl.allocate_shared_memory(q.dtype.element_ty, [ROWS, ROPE], SHARED)
    share = item_starts + gl.program_id(1)
    pdl_launch_and_wait(HOPPER)
    for index in range(gl.load(share), gl.load(share + 1)):
        item = items + ITEM_FIELDS * index
        query, head, live, _ = _rows(item, partial_starts, HEADS, BLOCK_H, ROWS, COPY)
        _fetch(q_tile, q + query * Q_STRIDE + head * WIDTH, live)
        _fetch(rope_tile, q_rope + query * ROPE_STRIDE + head * ROPE_HEAD_STRIDE, live)
        page_offset = gl.load(item + ITEM_PAGE_OFFSET)
        start = gl.load(item + ITEM_KV_START)
        end = gl.load(item + ITEM_KV_END)

        # The same rows again, in the layout of the scores.
        s_query, _head, s_live, s_partial = _rows(
            item, partial_starts, HEADS, BLOCK_H, ROWS, SCORES
        )
        row_ends = gl.minimum(gl.load(positions + s_query, s_live, -1) + 1, end)
        last = positions + gl.load(item + ITEM_QUERY) + gl.load(item + ITEM_NUM_QUERIES) - 1
        end = gl.minimum(gl.load(last) + 1, end)
        page_table = pages + page_offset + (start if SPARSE else start // PAGE)
        result, lse = _attend(
            q_tile, rope_tile, keys, page_table, end - start, row_ends - start, SCALE, PAGE, SPARSE
        )
        gl.store(partial_lse + s_partial, lse, s_partial >= 0)

        q_tile.store(result)  # through shared memory, to be written in whole lines
        barrier()
        query, head, live, partial = _rows(item, partial_starts, HEADS, BLOCK_H, ROWS, COPY)
        target = gl.where(
            partial < 0, out + (query * HEADS + head) * WIDTH, partials + partial * WIDTH
        )
        gl.store(_element_pointers(q_tile, target), q_tile.load(COPY), live[:, None])
        barrier()
