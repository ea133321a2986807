"""MLA decode on Hopper for 64 rows of queries and heads, where arithmetic binds rather than memory.

The accumulator of 64 x 512 needs two warpgroups. Plain Triton has both compute all of the scores;
here, in Gluon, each computes half and they share the weights through shared memory. The queries
and two pages fill that memory, so one page loads while the other is multiplied. Two pages in FP8
leave room to widen one of them.

It takes the arguments and the plan of the kernel in `decode_attention`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.gluon_compat import barrier, load_rows
from finback.kernels.quant.fp8 import from_fp8

COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
RESULT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))
SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
BYTES = gl.constexpr(gl.SwizzledSharedLayout(16, 1, 1, [1, 0]))


@gluon.jit
def _spread(tile: gl.tensor, rows: gl.tensor) -> gl.tensor:
    """Pointers to the elements of a tile, from those to its rows."""
    return rows[:, None] + gl.arange(0, tile.shape[1], gl.SliceLayout(0, COPY))[None, :]


@gluon.jit
def _fetch(tile: gl.tensor, rows: gl.tensor, live: gl.tensor) -> None:
    """Start to copy the live rows into shared memory. The others become zeros."""
    load_rows(tile, _spread(tile, rows), live[:, None])


@gluon.jit
def _fetch_page(latents: gl.tensor, ropes: gl.tensor, cache: gl.tensor, page: gl.tensor,
                rows: gl.tensor) -> None:  # fmt: skip
    ROW: gl.constexpr = latents.shape[1] + ropes.shape[1]
    source = cache + page.to(gl.int64) * latents.shape[0] * ROW
    row = gl.arange(0, latents.shape[0], gl.SliceLayout(1, COPY))
    _fetch(latents, source + row * ROW, row < rows)
    _fetch(ropes, source + row * ROW + latents.shape[1], row < rows)
    async_copy.commit_group()


@gluon.jit
def _widened(tile: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    return gl.allocate_shared_memory(
        DTYPE, tile.shape, SHARED, from_fp8(tile.load(COPY), DTYPE, True)
    )


@gluon.jit
def _attend(q: gl.tensor, q_rope: gl.tensor, cache: gl.tensor, pages: gl.tensor, length: gl.tensor,
            lengths: gl.tensor, SCALE: gl.constexpr, PAGE: gl.constexpr) -> gl.tensor:  # fmt: skip
    """`length` is the largest of the rows' `lengths`."""
    HEADS: gl.constexpr = q.shape[0]
    WIDTH: gl.constexpr = q.shape[1]
    NARROW: gl.constexpr = cache.dtype.element_ty != q.dtype
    LAYOUT: gl.constexpr = BYTES if NARROW else SHARED
    latents = gl.allocate_shared_memory(cache.dtype.element_ty, [2, PAGE, WIDTH], LAYOUT)
    ropes = gl.allocate_shared_memory(cache.dtype.element_ty, [2, PAGE, q_rope.shape[1]], LAYOUT)
    weights = gl.allocate_shared_memory(q.dtype, [HEADS, PAGE], SHARED)
    _fetch_page(latents.index(0), ropes.index(0), cache, gl.load(pages), length)
    n = gl.arange(0, PAGE, gl.SliceLayout(0, SCORES))[None, :]
    top = gl.full([HEADS], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
    totals = gl.zeros([HEADS, PAGE], gl.float32, SCORES)
    acc = gl.zeros([HEADS, WIDTH], gl.float32, RESULT)
    for i in range(gl.cdiv(length, PAGE)):
        left, latent, rope = length - i * PAGE, latents.index(i % 2), ropes.index(i % 2)
        following = gl.load(pages + i + 1, left > PAGE, 0)
        async_copy.wait_group(0)
        fence_async_shared()
        barrier()  # this page has landed, and nobody reads the other any more
        if NARROW:
            latent, rope = _widened(latent, q.dtype), _widened(rope, q.dtype)
            fence_async_shared()
            barrier()
        s = gl.zeros([HEADS, PAGE], gl.float32, SCORES)
        s = warpgroup_mma(q, latent.permute((1, 0)), s, use_acc=False, is_async=True)
        s = warpgroup_mma(q_rope, rope.permute((1, 0)), s, is_async=True)
        _fetch_page(latents.index(1 - i % 2), ropes.index(1 - i % 2), cache, following, left - PAGE)
        seen = n < (lengths - i * PAGE)[:, None]
        s = gl.where(seen, warpgroup_mma_wait(0, deps=[s]) * SCALE, -float("inf"))
        new_top = gl.maximum(top, gl.max(s, 1))
        p, fade = gl.exp2(s - new_top[:, None]), gl.exp2(top - new_top)
        top, totals = new_top, totals * fade[:, None] + p
        weights.store(p.to(q.dtype))
        acc *= gl.convert_layout(fade, gl.SliceLayout(1, RESULT))[:, None]
        fence_async_shared()
        barrier()
        acc = warpgroup_mma(weights, latent, acc)
    async_copy.wait_group(0)
    barrier()
    total = gl.sum(totals, 1)
    acc *= gl.convert_layout(1 / gl.maximum(total, 1e-30), gl.SliceLayout(1, RESULT))[:, None]
    return acc.to(q.dtype), top + gl.log2(total)


@gluon.jit
def _rows(item: gl.tensor, part_starts: gl.tensor, HEADS: gl.constexpr, BLOCK_H: gl.constexpr,
          ROWS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:  # fmt: skip
    """Each row's query and head, whether it is live, and its partial result's place or -1."""
    r = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    query, live = gl.load(item) + r // BLOCK_H, r // BLOCK_H < gl.load(item + 1)
    head = gl.program_id(0) * BLOCK_H + r % BLOCK_H
    first, end = gl.load(part_starts + query, live, 0), gl.load(part_starts + query + 1, live, 0)
    part = gl.where(first < end, (first + gl.load(item + 5)) * HEADS + head, -1)
    return query.to(gl.int64), head, live, part


@gluon.jit
def wide_decode(q: gl.tensor, q_rope: gl.tensor, keys: gl.tensor, values: gl.tensor, out: gl.tensor,
                parts: gl.tensor, part_sums: gl.tensor, pages: gl.tensor, shares: gl.tensor,
                items: gl.tensor, part_starts: gl.tensor, positions: gl.tensor, SCALE: gl.constexpr,
                Q_ROW: gl.constexpr, ROPE_ROW: gl.constexpr, ROPE_HEAD: gl.constexpr,
                HEADS: gl.constexpr, KV_HEADS: gl.constexpr, WIDTH: gl.constexpr,
                ROPE: gl.constexpr, ROW: gl.constexpr, PAGE: gl.constexpr, FIELDS: gl.constexpr,
                BLOCK_H: gl.constexpr, ROWS: gl.constexpr, BLOCK: gl.constexpr,
                HOPPER: gl.constexpr) -> None:  # fmt: skip
    if keys.dtype.element_ty == gl.int16:
        keys = keys.to(gl.pointer_type(gl.uint8))
    main = gl.allocate_shared_memory(q.dtype.element_ty, [ROWS, WIDTH], SHARED)
    rope = gl.allocate_shared_memory(q.dtype.element_ty, [ROWS, ROPE], SHARED)
    share = shares + gl.program_id(1)
    pdl_launch_and_wait(HOPPER)
    for index in range(gl.load(share), gl.load(share + 1)):
        item = items + FIELDS * index
        query, head, live, _ = _rows(item, part_starts, HEADS, BLOCK_H, ROWS, COPY)
        _fetch(main, q + query * Q_ROW + head * WIDTH, live)
        _fetch(rope, q_rope + query * ROPE_ROW + head * ROPE_HEAD, live)
        base, start, end = gl.load(item + 2), gl.load(item + 3), gl.load(item + 4)
        scored, _head, used, place = _rows(item, part_starts, HEADS, BLOCK_H, ROWS, SCORES)
        ends = gl.minimum(gl.load(positions + scored, used, -1) + 1, end)
        end = gl.minimum(gl.load(positions + gl.load(item) + gl.load(item + 1) - 1) + 1, end)
        result, log_sum = _attend(main, rope, keys, pages + base + start // PAGE, end - start,
                                  ends - start, SCALE, PAGE)  # fmt: skip
        gl.store(part_sums + place, log_sum, place >= 0)
        main.store(result)  # through shared memory, to be written in whole lines
        barrier()
        query, head, live, part = _rows(item, part_starts, HEADS, BLOCK_H, ROWS, COPY)
        target = gl.where(part < 0, out + (query * HEADS + head) * WIDTH, parts + part * WIDTH)
        gl.store(_spread(main, target), main.load(COPY), live[:, None])
        barrier()
