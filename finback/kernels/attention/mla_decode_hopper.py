"""MLA decode on Hopper for 64 rows of queries and heads, where it is compute-bound. It is in Gluon.

It takes the arguments and the plan of the kernel in `decode`.

The accumulator of 64 x 512 needs two warpgroups, which each hold half of its columns. If both made
scores, both would read all the queries, and shared memory would be the limit. So the scorer makes
them all, and the loader fetches the pages and widens those in FP8.

The queries and two pages fill shared memory, so one page loads while the other is multiplied. A
page's probabilities reach the loader in the place of its rotary keys, which are then done with.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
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
from finback.kernels.device import pdl_launch_dependents, pdl_wait
from finback.kernels.gluon_compat import barrier, cp_async
from finback.kernels.gluon_layouts import SWIZZLED, UNSWIZZLED, wgmma_layout
from finback.kernels.quant.fp8 import from_fp8

SIDE = gl.constexpr(64)  # the rows of a tile, the tokens of a page, and the width of a rotary key
HALF = gl.constexpr(256)  # of a latent
ROW = gl.constexpr(576)  # of the cache

# Layouts in registers, and then in shared memory.
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
SCORES = gl.constexpr(wgmma_layout(SIDE.value))
RESULT = gl.constexpr(wgmma_layout(HALF.value))


class Problem(NamedTuple):
    """What the kernel is compiled for. It calls this `P`."""

    scale: gl.constexpr
    q_stride: gl.constexpr
    rope_stride: gl.constexpr
    rope_head_stride: gl.constexpr
    heads: gl.constexpr
    block_heads: gl.constexpr
    sparse: gl.constexpr


class Operands(NamedTuple):
    q: gl.tensor
    q_rope: gl.tensor
    cache: gl.tensor
    out: gl.tensor
    partials: gl.tensor
    partial_lse: gl.tensor
    pages: gl.tensor
    share: gl.tensor  # where this program's items begin and end
    items: gl.tensor
    partial_starts: gl.tensor
    positions: gl.tensor


class Buffers(NamedTuple):
    """In shared memory. All but the queries have two stages, which the pages take in turn."""

    q: gl.tensor  # two halves
    q_rope: gl.tensor
    latents: gl.tensor  # two halves a stage
    k_rope: gl.tensor
    rescale: gl.tensor
    inverse_sum: gl.tensor  # of each row's probabilities so far
    full: gl.tensor  # barriers: the page has landed,
    scored: gl.tensor  # its probabilities are there,
    empty: gl.tensor  # and the scorer has finished with it


@gluon.jit
def _context(item: gl.tensor, operands: gl.tensor) -> gl.tensor:
    """The item's first token, its length for the last of its queries, and its pages."""
    start = gl.load(item + ITEM_KV_START)
    last_query = gl.load(item + ITEM_QUERY) + gl.load(item + ITEM_NUM_QUERIES) - 1
    end = gl.minimum(gl.load(operands.positions + last_query) + 1, gl.load(item + ITEM_KV_END))
    # Rejected drafts may leave no token. One page of zeros then keeps the warpgroups in step.
    return start, end - start, gl.maximum(gl.cdiv(end - start, SIDE), 1)


@gluon.jit
def _rows(item: gl.tensor, LAYOUT: gl.constexpr, P: gl.constexpr) -> gl.tensor:
    """Each row's query and head, and whether it is live."""
    row = gl.arange(0, SIDE, gl.SliceLayout(1, LAYOUT))
    query = gl.load(item + ITEM_QUERY) + row // P.block_heads
    live = row // P.block_heads < gl.load(item + ITEM_NUM_QUERIES)
    return query.to(gl.int64), gl.program_id(0) * P.block_heads + row % P.block_heads, live


@gluon.jit
def _partial_rows(item: gl.tensor, operands: gl.tensor, LAYOUT: gl.constexpr, P: gl.constexpr
                  ) -> gl.tensor:  # fmt: skip
    """The place of each row's partial result, or -1 if its query is not split."""
    query, head, live = _rows(item, LAYOUT, P)
    first = gl.load(operands.partial_starts + query, live, 0)
    end = gl.load(operands.partial_starts + query + 1, live, 0)
    return gl.where(first < end, (first + gl.load(item + ITEM_PARTIAL)) * P.heads + head, -1)


@gluon.jit
def _elements(rows: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    return rows[:, None] + gl.arange(0, WIDTH, gl.SliceLayout(0, COPY))[None, :]


@gluon.jit
def _store_half(acc: gl.tensor, item: gl.tensor, operands: gl.tensor, buffers: gl.tensor,
                WHICH: gl.constexpr, P: gl.constexpr) -> None:  # fmt: skip
    """By way of the queries' memory, to be written in whole lines."""
    query, head, live = _rows(item, COPY, P)
    partial = _partial_rows(item, operands, COPY, P)
    whole = operands.out + (query * P.heads + head) * (2 * HALF)
    rows = gl.where(partial < 0, whole, operands.partials + partial * (2 * HALF))
    tile = buffers.q.index(WHICH)
    tile.store(acc.to(tile.dtype))
    barrier()
    gl.store(_elements(rows + WHICH * HALF, HALF), tile.load(COPY), live[:, None])
    barrier()


@gluon.jit
def _scores(buffers: gl.tensor, stage: gl.tensor) -> gl.tensor:
    scores = gl.zeros([SIDE, SIDE], gl.float32, SCORES)
    for half in gl.static_range(2):
        keys = buffers.latents.index(2 * stage + half).permute((1, 0))
        scores = warpgroup_mma(buffers.q.index(half), keys, scores, use_acc=half > 0, is_async=True)
    k_rope = buffers.k_rope.index(stage).permute((1, 0))
    scores = warpgroup_mma(buffers.q_rope, k_rope, scores, is_async=True)
    return warpgroup_mma_wait(0, deps=[scores])


@gluon.jit
def _scorer(operands: gl.tensor, buffers: gl.tensor, stored: gl.tensor, P: gl.constexpr) -> None:
    """The online softmax, and the first half of the result."""
    n = gl.arange(0, SIDE, gl.SliceLayout(0, SCORES))[None, :]
    iteration = 0
    for index in range(gl.load(operands.share), gl.load(operands.share + 1)):
        item = operands.items + ITEM_FIELDS * index
        start, length, pages = _context(item, operands)
        query, _, live = _rows(item, SCORES, P)
        row_lengths = gl.minimum(gl.load(operands.positions + query, live, -1) + 1 - start, length)
        row_max = gl.full([SIDE], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
        row_sum = gl.zeros([SIDE], gl.float32, gl.SliceLayout(1, SCORES))
        acc = gl.zeros([SIDE, HALF], gl.float32, RESULT)
        for page in range(pages):
            stage = iteration % 2
            mbarrier.wait(buffers.full.index(stage), phase=iteration // 2 & 1)
            fence_async_shared()
            visible = n < (row_lengths - page * SIDE)[:, None]
            scores = gl.where(visible, _scores(buffers, stage) * P.scale, -float("inf"))
            new_max = gl.maximum(row_max, gl.max(scores, 1))
            p = gl.exp2(scores - new_max[:, None])
            rescale = gl.exp2(row_max - new_max)
            row_max = new_max
            row_sum = row_sum * rescale + gl.sum(p, 1)
            p = p.to(buffers.q.dtype)
            barrier()  # every warp has read the rotary keys
            buffers.k_rope.index(stage).store(p)
            buffers.rescale.index(stage).store(rescale)
            if page == pages - 1:
                buffers.inverse_sum.store(1 / gl.maximum(row_sum, 1e-30))
            fence_async_shared()
            barrier()
            mbarrier.arrive(buffers.scored.index(stage))
            acc *= gl.convert_layout(rescale, gl.SliceLayout(1, RESULT))[:, None]
            p = gl.convert_layout(p, gl.DotOperandLayout(0, RESULT, 2))
            acc = warpgroup_mma(p, buffers.latents.index(2 * stage), acc)
            barrier()
            mbarrier.arrive(buffers.empty.index(stage))
            iteration += 1
        partial = _partial_rows(item, operands, SCORES, P)
        gl.store(operands.partial_lse + partial, row_max + gl.log2(row_sum), partial >= 0)
        acc *= buffers.inverse_sum.load(gl.SliceLayout(1, RESULT))[:, None]
        _store_half(acc, item, operands, buffers, 0, P)
        mbarrier.arrive(stored)


@gluon.jit
def _page_rows(cache: gl.tensor, table: gl.tensor, page: gl.tensor, length: gl.tensor,
               P: gl.constexpr) -> gl.tensor:  # fmt: skip
    """Where each of a page's tokens lies, and whether it is live."""
    token = gl.arange(0, SIDE, gl.SliceLayout(1, COPY))
    live = page * SIDE + token < length
    if P.sparse:
        slots = gl.load(table + page * SIDE + token, live, -1)
        return cache + slots.to(gl.int64) * ROW, slots >= 0
    else:
        number = gl.load(table + page, page * SIDE < length, 0)
        return cache + number.to(gl.int64) * SIDE * ROW + token * ROW, live


@gluon.jit
def _read_ahead(rows: gl.tensor, live: gl.tensor) -> gl.tensor:
    """While a page's stage is still in use, bring FP8 as far as registers."""
    if rows.dtype.element_ty == gl.uint8:
        first = gl.load(_elements(rows, HALF), live[:, None], 0)
        second = gl.load(_elements(rows + HALF, HALF), live[:, None], 0)
        return first, second, gl.load(_elements(rows + 2 * HALF, SIDE), live[:, None], 0)
    else:
        return ()


@gluon.jit
def _fill_stage(rows: gl.tensor, live: gl.tensor, read: gl.tensor, buffers: gl.tensor,
                iteration: gl.tensor) -> None:  # fmt: skip
    """With a page, once the scorer has finished with the one before. Dead rows become zeros."""
    stage = iteration % 2
    latents = buffers.latents
    tiles = (latents.index(2 * stage), latents.index(2 * stage + 1), buffers.k_rope.index(stage))
    mbarrier.wait(buffers.empty.index(stage), phase=iteration // 2 & 1 ^ 1)
    barrier()  # and so have all of the loader's warps
    for part in gl.static_range(3):
        tile = tiles[part]
        if rows.dtype.element_ty == gl.uint8:
            tile.store(from_fp8(read[part], tile.dtype, HOPPER=True))
        else:
            cp_async(tile, _elements(rows + part * HALF, tile.shape[1]), live[:, None])
    if rows.dtype.element_ty == gl.uint8:
        fence_async_shared()
    async_copy.mbarrier_arrive(buffers.full.index(stage))
    barrier()  # every thread's copies must count before the one arrival that follows
    mbarrier.arrive(buffers.full.index(stage))


@gluon.jit
def _fetch_queries(item: gl.tensor, operands: gl.tensor, buffers: gl.tensor, P: gl.constexpr
                   ) -> None:  # fmt: skip
    query, head, live = _rows(item, COPY, P)
    rows = operands.q + query * P.q_stride + head * (2 * HALF)
    pdl_wait(HOPPER=True)  # so far only the plan was read, and the scorer waits for a page
    for half in gl.static_range(2):
        cp_async(buffers.q.index(half), _elements(rows + half * HALF, HALF), live[:, None])
    rows = operands.q_rope + query * P.rope_stride + head * P.rope_head_stride
    cp_async(buffers.q_rope, _elements(rows, SIDE), live[:, None])


@gluon.jit
def _loader(operands: gl.tensor, buffers: gl.tensor, stored: gl.tensor, P: gl.constexpr) -> None:
    """Keeps two pages ahead, and makes the second half of the result."""
    first_index = gl.load(operands.share)
    first_iteration = 0
    for index in range(first_index, gl.load(operands.share + 1)):
        item = operands.items + ITEM_FIELDS * index
        start, length, pages = _context(item, operands)
        table = operands.pages + gl.load(item + ITEM_PAGE_OFFSET)
        table += start if P.sparse else start // SIDE
        mbarrier.wait(stored, phase=index - first_index & 1 ^ 1)
        _fetch_queries(item, operands, buffers, P)
        acc = gl.zeros([SIDE, HALF], gl.float32, RESULT)
        for page in range(-2, pages):
            iteration = first_iteration + page
            rows, live = _page_rows(operands.cache, table, page + 2, length, P)
            read = _read_ahead(rows, live)
            if page >= 0:
                stage = iteration % 2
                mbarrier.wait(buffers.scored.index(stage), phase=iteration // 2 & 1)
                acc *= buffers.rescale.index(stage).load(gl.SliceLayout(1, RESULT))[:, None]
                p = buffers.k_rope.index(stage)
                acc = warpgroup_mma(p, buffers.latents.index(2 * stage + 1), acc)
            if page + 2 < pages:
                _fill_stage(rows, live, read, buffers, iteration + 2)
        first_iteration += pages
        acc *= buffers.inverse_sum.load(gl.SliceLayout(1, RESULT))[:, None]
        _store_half(acc, item, operands, buffers, 1, P)
    if gl.program_id(1) == 0:  # other programs with no items leave their SMs at once
        pdl_wait(HOPPER=True)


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
    gl.static_assert(ROWS == SIDE and PAGE == SIDE and ROPE == SIDE and WIDTH == 2 * HALF)
    DTYPE: gl.constexpr = q.dtype.element_ty
    if keys.dtype.element_ty == gl.int16:
        keys = keys.to(gl.pointer_type(gl.uint8))
    buffers = Buffers(
        gl.allocate_shared_memory(DTYPE, [2, SIDE, HALF], SWIZZLED),
        gl.allocate_shared_memory(DTYPE, [SIDE, SIDE], SWIZZLED),
        gl.allocate_shared_memory(DTYPE, [4, SIDE, HALF], SWIZZLED),
        gl.allocate_shared_memory(DTYPE, [2, SIDE, SIDE], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [2, SIDE], UNSWIZZLED),
        gl.allocate_shared_memory(gl.float32, [SIDE], UNSWIZZLED),
        gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout()),
    )
    # The scorer has stored an item's result, so the next item's queries may take its place.
    stored = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(stored, count=1)
    for stage in gl.static_range(2):
        mbarrier.init(buffers.full.index(stage), count=1)
        mbarrier.init(buffers.scored.index(stage), count=1)
        mbarrier.init(buffers.empty.index(stage), count=1)
    share = item_starts + gl.program_id(1)
    operands = Operands(
        q, q_rope, keys, out, partials, partial_lse, pages, share, items, partial_starts, positions
    )
    P: gl.constexpr = Problem(
        SCALE, Q_STRIDE, ROPE_STRIDE, ROPE_HEAD_STRIDE, HEADS, BLOCK_H, SPARSE
    )
    pdl_launch_dependents(HOPPER)
    gl.warp_specialize(
        [(_loader, (operands, buffers, stored, P)), (_scorer, (operands, buffers, stored, P))],
        worker_num_warps=[4],
        worker_num_regs=[240],
    )
