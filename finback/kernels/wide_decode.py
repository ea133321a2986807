"""MLA decode on Hopper for 64 heads at a time, where arithmetic binds rather than memory.

The accumulator of 64 x 512 needs two warpgroups. Plain Triton has both compute all of the scores;
here, in Gluon, each computes half and they share the weights through shared memory. The queries
and two pages fill that memory, so one page loads while the other is multiplied.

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

from finback.kernels.device import await_inputs

WIDE_HEADS = 64

COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
RESULT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))
SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # its name in Triton 3.6


@gluon.jit
def _offsets(tile: gl.tensor, STEP: gl.constexpr) -> gl.tensor:
    row = gl.arange(0, tile.shape[0], gl.SliceLayout(1, COPY))[:, None]
    return row, row * STEP + gl.arange(0, tile.shape[1], gl.SliceLayout(0, COPY))[None, :]


@gluon.jit
def _fetch(tile: gl.tensor, source: gl.tensor, STEP: gl.constexpr, rows: gl.tensor) -> None:
    """Start to copy `rows` rows into shared memory. The others become zeros."""
    row, offsets = _offsets(tile, STEP)
    async_copy.async_copy_global_to_shared(tile, source + offsets, row < rows)


@gluon.jit
def _fetch_page(latents: gl.tensor, ropes: gl.tensor, cache: gl.tensor, page: gl.tensor,
                rows: gl.tensor) -> None:  # fmt: skip
    ROW: gl.constexpr = latents.shape[1] + ropes.shape[1]
    source = cache + page.to(gl.int64) * latents.shape[0] * ROW
    _fetch(latents, source, ROW, rows)
    _fetch(ropes, source + latents.shape[1], ROW, rows)
    async_copy.commit_group()


@gluon.jit
def _attend(q: gl.tensor, q_rope: gl.tensor, cache: gl.tensor, pages: gl.tensor, length: gl.tensor,
            SCALE: gl.constexpr, PAGE: gl.constexpr) -> gl.tensor:  # fmt: skip
    HEADS: gl.constexpr = q.shape[0]
    WIDTH: gl.constexpr = q.shape[1]
    latents = gl.allocate_shared_memory(q.dtype, [2, PAGE, WIDTH], SHARED)
    ropes = gl.allocate_shared_memory(q.dtype, [2, PAGE, q_rope.shape[1]], SHARED)
    weights = gl.allocate_shared_memory(q.dtype, [HEADS, PAGE], SHARED)
    _fetch_page(latents.index(0), ropes.index(0), cache, gl.load(pages), length)
    n = gl.arange(0, PAGE, gl.SliceLayout(0, SCORES))[None, :]
    top = gl.full([HEADS], -float("inf"), gl.float32, gl.SliceLayout(1, SCORES))
    totals = gl.zeros([HEADS, PAGE], gl.float32, SCORES)
    acc = gl.zeros([HEADS, WIDTH], gl.float32, RESULT)
    for i in range(gl.cdiv(length, PAGE)):
        left, latent = length - i * PAGE, latents.index(i % 2)
        following = gl.load(pages + i + 1, left > PAGE, 0)
        async_copy.wait_group(0)
        fence_async_shared()
        barrier()  # this page has landed, and nobody reads the other any more
        s = gl.zeros([HEADS, PAGE], gl.float32, SCORES)
        s = warpgroup_mma(q, latent.permute((1, 0)), s, use_acc=False, is_async=True)
        s = warpgroup_mma(q_rope, ropes.index(i % 2).permute((1, 0)), s, is_async=True)
        _fetch_page(latents.index(1 - i % 2), ropes.index(1 - i % 2), cache, following, left - PAGE)
        s = gl.where(n < left, warpgroup_mma_wait(0, deps=[s]) * SCALE, -float("inf"))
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
    acc *= gl.convert_layout(1 / total, gl.SliceLayout(1, RESULT))[:, None]
    return acc.to(q.dtype), top + gl.log2(total)


@gluon.jit
def wide_decode(q: gl.tensor, q_rope: gl.tensor, keys: gl.tensor, values: gl.tensor, out: gl.tensor,
                parts: gl.tensor, part_sums: gl.tensor, pages: gl.tensor, shares: gl.tensor,
                items: gl.tensor, part_starts: gl.tensor, SCALE: gl.constexpr, Q_ROW: gl.constexpr,
                ROPE_ROW: gl.constexpr, ROPE_HEAD: gl.constexpr, HEADS: gl.constexpr,
                KV_HEADS: gl.constexpr, WIDTH: gl.constexpr, ROPE: gl.constexpr, PAGE: gl.constexpr,
                BLOCK_H: gl.constexpr, ROWS: gl.constexpr, BLOCK: gl.constexpr, EARLY: gl.constexpr
                ) -> None:  # fmt: skip
    main = gl.allocate_shared_memory(q.dtype.element_ty, [BLOCK_H, WIDTH], SHARED)
    rope = gl.allocate_shared_memory(q.dtype.element_ty, [BLOCK_H, ROPE], SHARED)
    head, share = gl.program_id(0) * BLOCK_H, shares + gl.program_id(1)
    await_inputs(EARLY)
    for index in range(gl.load(share), gl.load(share + 1)):
        item = items + 6 * index
        query, base = gl.load(item).to(gl.int64), gl.load(item + 2)
        start, end = gl.load(item + 3), gl.load(item + 4)
        first_part, end_part = gl.load(part_starts + query), gl.load(part_starts + query + 1)
        part = (first_part + gl.load(item + 5)).to(gl.int64) * HEADS + head
        _fetch(main, q + query * Q_ROW + head * WIDTH, WIDTH, BLOCK_H)
        _fetch(rope, q_rope + query * ROPE_ROW + head * ROPE_HEAD, ROPE_HEAD, BLOCK_H)
        own_pages = pages + base + start // PAGE
        result, log_sum = _attend(main, rope, keys, own_pages, end - start, SCALE, PAGE)
        main.store(result)  # through shared memory, to be written in whole lines
        barrier()
        _, offsets = _offsets(main, WIDTH)
        if first_part == end_part:
            gl.store(out + (query * HEADS + head) * WIDTH + offsets, main.load(COPY))
        else:
            gl.store(parts + part * WIDTH + offsets, main.load(COPY))
            gl.store(part_sums + part + gl.arange(0, BLOCK_H, gl.SliceLayout(1, SCORES)), log_sum)
        barrier()
