"""Prefill attention on Hopper over a 16-bit cache, in Gluon. It takes what `prefill` takes.

The schedule is FlashAttention-3's. Each SM runs one program, and they take turns at tiles of 128
queries of one head. A producer warp loads blocks of two pages by TMA, and runs ahead from a tile
into the next. Two consumer warpgroups each take 64 of the queries.

The exponentials take half as long as the products, so they are hidden twice over. A consumer starts
a block's scores and the previous block's values together, and does the softmax while the second
product runs. And the consumers take turns to start their products (ping-pong).

The slots after a context's end may hold NaN, which a probability of zero would not cancel. So a
partial page is loaded from a negative row: TMA puts zeros first, and the live rows last.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from finback import config
from finback.kernels import device
from finback.kernels.attention.partials import Partials
from finback.kernels.attention.plan import AttentionPlan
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
from finback.kernels.attention.tiling import PREFILL_TILE
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.gluon_compat import tma_load
from finback.kernels.gluon_layouts import SWIZZLED, wgmma_layout

PAGE = gl.constexpr(config.PAGE)
ROWS = gl.constexpr(PREFILL_TILE // 2)  # one consumer's queries
BLOCK = gl.constexpr(2 * config.PAGE)  # keys
PANEL = gl.constexpr(64)  # columns of queries or keys that one copy takes: a swizzled row
STAGES = gl.constexpr(2)
PRODUCER = gl.constexpr(2)  # as a role; the consumers are 0 and 1
FIRST_TURN_BARRIER = gl.constexpr(8)  # of the SM's 16 named ones; Triton takes the lowest

# Layouts in registers, and then in shared memory.
SCORES = gl.constexpr(wgmma_layout(128))
PAGES = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=3)


@dataclass(frozen=True)
class Problem:
    """What the kernel is compiled for. It calls this `P`."""

    scale: float  # for exponentials in base 2
    panels: int  # of a query
    rope: bool  # whether the last panel of a key is MLA's rotary key
    v_width: int
    out_stride: int


class Operands(NamedTuple):
    q: gl.tensor
    k: gl.tensor  # these three are as `_by_page` describes them
    v: gl.tensor
    k_ropes: gl.tensor
    out: gl.tensor
    partials: gl.tensor
    partial_lse: gl.tensor
    partial_starts: gl.tensor
    pages: gl.tensor
    tiles: gl.tensor
    num_tiles: gl.tensor
    prefill_range: gl.tensor
    heads: gl.tensor
    heads_per_kv: gl.tensor
    page_stride: gl.tensor  # these two count pages of one head
    head_stride: gl.tensor


class Ring(NamedTuple):
    """Buffers in shared memory, with two barriers for each stage."""

    buffers: gl.tensor
    full: gl.tensor
    empty: gl.tensor


class Pipeline(NamedTuple):
    q: Ring  # one stage, with a buffer for each panel
    k: Ring  # a buffer for each stage and panel
    v: Ring  # a buffer for each stage and page


class Work(NamedTuple):
    """One tile of one head. Its blocks are taken from the last to the first."""

    tile: gl.tensor
    head: gl.tensor
    start: gl.tensor
    end: gl.tensor
    num_blocks: gl.tensor
    # Counted over all of the program's work:
    number: gl.tensor
    first_iteration: gl.tensor


@gluon.jit
def _ring(buffers: gl.tensor, SIZE: gl.constexpr) -> gl.tensor:
    full = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(SIZE):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=2)
    return Ring(buffers, full, empty)


@gluon.jit
def _await_empty(ring: gl.tensor, iteration: gl.tensor, BYTES: gl.constexpr) -> gl.tensor:
    """Returns the stage, whose full barrier now expects that many bytes."""
    SIZE: gl.constexpr = ring.full.shape[0]
    stage = iteration % SIZE
    mbarrier.wait(ring.empty.index(stage), phase=iteration // SIZE & 1 ^ 1)
    mbarrier.expect(ring.full.index(stage), BYTES)
    return stage


@gluon.jit
def _await_full(ring: gl.tensor, iteration: gl.tensor) -> gl.tensor:
    SIZE: gl.constexpr = ring.full.shape[0]
    stage = iteration % SIZE
    mbarrier.wait(ring.full.index(stage), phase=iteration // SIZE & 1)
    return stage


@gluon.jit
def _release(ring: gl.tensor, iteration: gl.tensor) -> None:
    mbarrier.arrive(ring.empty.index(iteration % ring.full.shape[0]))


@gluon.jit
def _first_key(work: gl.tensor, step: gl.tensor) -> gl.tensor:
    return work.start + (work.num_blocks - 1 - step) * BLOCK


@gluon.jit
def _dead_rows(work: gl.tensor, page_start: gl.tensor) -> gl.tensor:
    return gl.minimum(gl.maximum(page_start + PAGE - work.end, 0), PAGE)


@gluon.jit
def _locate_page(work: gl.tensor, page_start: gl.tensor, operands: gl.tensor, P: gl.constexpr
                 ) -> gl.tensor:  # fmt: skip
    """A page's number in the cache, its number among this head's keys, and its first row."""
    index = gl.load(work.tile + TILE_PAGE_OFFSET) + gl.minimum(page_start, work.end - 1) // PAGE
    page = gl.load(operands.pages + index)
    # Expanded keys and values lie in the order of their tokens.
    kv_page = index - gl.load(operands.prefill_range) if P.rope else page
    head_offset = work.head // operands.heads_per_kv * operands.head_stride
    return page, kv_page * operands.page_stride + head_offset, -_dead_rows(work, page_start)


@gluon.jit
def _locate_block(work: gl.tensor, step: gl.tensor, operands: gl.tensor, P: gl.constexpr
                  ) -> gl.tensor:  # fmt: skip
    first = _first_key(work, step)
    return _locate_page(work, first, operands, P), _locate_page(work, first + PAGE, operands, P)


@gluon.jit
def _load_keys(ring: gl.tensor, iteration: gl.tensor, block: gl.tensor, operands: gl.tensor,
               P: gl.constexpr) -> None:  # fmt: skip
    stage = _await_empty(ring, iteration, 2 * P.panels * operands.k.block_type.nbytes)
    full = ring.full.index(stage)
    for half in gl.static_range(2):
        page, kv_page, row = block[half]
        for panel in gl.static_range(gl.constexpr(P.panels)):
            target = ring.buffers.index(stage * P.panels + panel).slice(half, 1)
            if P.rope and panel == P.panels - 1:
                tma_load(operands.k_ropes, [page, row, 0], full, target)
            else:
                tma_load(operands.k, [kv_page, row, panel * PANEL], full, target)


@gluon.jit
def _load_values(ring: gl.tensor, iteration: gl.tensor, block: gl.tensor, operands: gl.tensor
                 ) -> None:  # fmt: skip
    stage = _await_empty(ring, iteration, 2 * operands.v.block_type.nbytes)
    for half in gl.static_range(2):
        _page, kv_page, row = block[half]
        target = ring.buffers.index(2 * stage + half)
        tma_load(operands.v, [kv_page, row, 0], ring.full.index(stage), target)


@gluon.jit
def _produce(work: gl.tensor, pipeline: gl.tensor, operands: gl.tensor, P: gl.constexpr) -> None:
    """Loads in the order in which the consumers free the buffers."""
    query = gl.load(work.tile + TILE_QUERY)
    block = _locate_block(work, 0, operands, P)
    _load_keys(pipeline.k, work.first_iteration, block, operands, P)
    _await_empty(pipeline.q, work.number, P.panels * operands.q.block_type.nbytes)
    for panel in gl.static_range(gl.constexpr(P.panels)):
        corner = [query, (work.head * P.panels + panel) * PANEL]
        tma_load(operands.q, corner, pipeline.q.full.index(0), pipeline.q.buffers.index(panel))
    for step in range(1, work.num_blocks):
        previous = block
        block = _locate_block(work, step, operands, P)
        _load_keys(pipeline.k, work.first_iteration + step, block, operands, P)
        _load_values(pipeline.v, work.first_iteration + step - 1, previous, operands)
    _load_values(pipeline.v, work.first_iteration + work.num_blocks - 1, block, operands)


@gluon.jit
def _turn_barrier(INSTRUCTION: gl.constexpr, ROLE: gl.constexpr) -> None:
    """A consumer waits for its turn with `bar.sync`, and the other grants it with `bar.arrive`."""
    number = gl.to_tensor(FIRST_TURN_BARRIER + ROLE)
    gl.inline_asm_elementwise(
        INSTRUCTION + " $1, 256;", "=r,n", [number], gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def _start_scores(pipeline: gl.tensor, stage: gl.tensor, ROLE: gl.constexpr, P: gl.constexpr
                  ) -> gl.tensor:  # fmt: skip
    scores = gl.zeros([ROWS, BLOCK], gl.float32, SCORES)
    for panel in gl.static_range(gl.constexpr(P.panels)):
        q = pipeline.q.buffers.index(panel).slice(ROLE * ROWS, ROWS)
        k = pipeline.k.buffers.index(stage * P.panels + panel).reshape([BLOCK, PANEL])
        scores = warpgroup_mma(q, k.permute((1, 0)), scores, use_acc=panel > 0, is_async=True)
    return scores


@gluon.jit
def _start_values(acc: gl.tensor, halves: gl.tensor, ring: gl.tensor, iteration: gl.tensor
                  ) -> gl.tensor:  # fmt: skip
    stage = _await_full(ring, iteration)
    for half in gl.static_range(2):
        v = ring.buffers.index(2 * stage + half)
        acc = warpgroup_mma(halves[half], v.reshape([PAGE, v.shape[2]]), acc, is_async=True)
    return acc


@gluon.jit
def _mask(scores: gl.tensor, work: gl.tensor, step: gl.tensor, positions: gl.tensor) -> gl.tensor:
    first = _first_key(work, step)
    n = gl.arange(0, BLOCK, gl.SliceLayout(0, SCORES))
    dead = gl.where(n < PAGE, _dead_rows(work, first), _dead_rows(work, first + PAGE))
    slot = (n % PAGE - dead).to(gl.uint32)  # so a dead row's is huge
    seen = (positions + 1 - first)[:, None]
    slots_seen = gl.where(n[None, :] < PAGE, gl.maximum(seen, 0), gl.maximum(seen - PAGE, 0))
    return gl.where(slot[None, :] < slots_seen.to(gl.uint32), scores, -float("inf"))


@gluon.jit
def _softmax(scores: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor, P: gl.constexpr
             ) -> gl.tensor:  # fmt: skip
    new_max = gl.maximum(row_max, gl.max(scores, 1) * P.scale)
    p = gl.exp2(scores * P.scale - new_max[:, None])
    rescale = gl.exp2(row_max - new_max)
    return p, rescale, new_max, row_sum * rescale + gl.sum(p, 1)


@gluon.jit
def _pack(p: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Each pair of columns, rounded, in the int32 of the first. The second is never read.

    A loop would carry 16-bit values in a register each, and pack them again in every iteration.
    """
    PAIR: gl.constexpr = "bf16x2" if DTYPE.is_bf16() else "f16x2"
    return gl.inline_asm_elementwise(
        "cvt.rn." + PAIR + ".f32 $0, $3, $2;", "=r,=r,f,f", [p], gl.int32, is_pure=True, pack=2
    )


@gluon.jit
def _by_half(packed: gl.tensor, acc: gl.tensor, v: gl.tensor) -> gl.tensor:
    """The probabilities of each page, as left operands. No value leaves its thread."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    p = gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r,r", [packed], v.dtype, is_pure=True, pack=2
    )
    first, second = gl.split(gl.permute(gl.reshape(p, (ROWS, 2, PAGE)), (0, 2, 1)))
    first = gl.convert_layout(first, OPERAND, assert_trivial=True)
    return first, gl.convert_layout(second, OPERAND, assert_trivial=True)


@gluon.jit
def _scale_rows(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout))[:, None]


@gluon.jit
def _attend(state: gl.tensor, work: gl.tensor, first_step: gl.tensor, end_step: gl.tensor,
            positions: gl.tensor, pipeline: gl.tensor, ROLE: gl.constexpr, P: gl.constexpr,
            CAUSAL: gl.constexpr) -> gl.tensor:  # fmt: skip
    """Each step takes a block's keys, and the values of the block before it."""
    acc, packed, rescale, row_max, row_sum = state
    for step in range(first_step, end_step):
        iteration = work.first_iteration + step
        halves = _by_half(packed, acc, pipeline.v.buffers)
        stage = _await_full(pipeline.k, iteration)
        _turn_barrier("bar.sync", ROLE)
        pending_scores = _start_scores(pipeline, stage, ROLE, P)
        acc = _scale_rows(acc, rescale)
        pending_acc = _start_values(acc, halves, pipeline.v, iteration - 1)
        _turn_barrier("bar.arrive", 1 - ROLE)
        scores = warpgroup_mma_wait(2, deps=[pending_scores])  # the values' two may run on
        _release(pipeline.k, iteration)
        if CAUSAL:
            scores = _mask(scores, work, step, positions)
        p, rescale, row_max, row_sum = _softmax(scores, row_max, row_sum, P)
        # The assembler would move the product's wait above the softmax. It moves none across a
        # loop, and this one ends at once.
        _await_full(pipeline.q, work.number)
        # The product reads `halves` until here. Naming `p` keeps LLVM from putting the softmax off.
        acc, _first, _second, p = warpgroup_mma_wait(0, deps=[pending_acc, halves[0], halves[1], p])
        _release(pipeline.v, iteration - 1)
        packed = _pack(p, halves[0].dtype)
    return acc, packed, rescale, row_max, row_sum


@gluon.jit
def _store(result: gl.tensor, lse: gl.tensor, work: gl.tensor, operands: gl.tensor,
           ROLE: gl.constexpr, P: gl.constexpr) -> None:  # fmt: skip
    ROW: gl.constexpr = gl.SliceLayout(1, result.type.layout)
    m = ROLE * ROWS + gl.arange(0, ROWS, ROW)
    live = m < gl.load(work.tile + TILE_NUM_QUERIES)
    query = gl.load(work.tile + TILE_QUERY)
    first_partial = gl.load(operands.partial_starts + query)
    # It is the same for all of the tile's queries.
    num_partials = gl.load(operands.partial_starts + query + 1) - first_partial
    if num_partials == 0:
        rows = operands.out + (query + m).to(gl.int64) * P.out_stride + work.head * P.v_width
    else:
        query_partial = first_partial + m * num_partials + gl.load(work.tile + TILE_PARTIAL)
        partial = query_partial * operands.heads + work.head
        gl.store(operands.partial_lse + partial, gl.convert_layout(lse, ROW), live)
        rows = operands.partials + partial * P.v_width
    d = gl.arange(0, P.v_width, gl.SliceLayout(0, result.type.layout))
    gl.store(rows[:, None] + d[None, :], result, live[:, None])


@gluon.jit
def _consume(work: gl.tensor, pipeline: gl.tensor, operands: gl.tensor, ROLE: gl.constexpr,
             P: gl.constexpr) -> None:  # fmt: skip
    V_WIDTH: gl.constexpr = P.v_width
    ACC: gl.constexpr = wgmma_layout(V_WIDTH)
    ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    DTYPE: gl.constexpr = operands.q.dtype
    position = gl.load(work.tile + TILE_POSITION)
    positions = position + ROLE * ROWS + gl.arange(0, ROWS, ROW)
    acc = gl.zeros([ROWS, V_WIDTH], gl.float32, ACC)
    row_max = gl.full([ROWS], -1e30, gl.float32, ROW)  # finite, as a row may see none of a block
    row_sum = gl.zeros([ROWS], gl.float32, ROW)

    _await_full(pipeline.q, work.number)
    stage = _await_full(pipeline.k, work.first_iteration)
    scores = warpgroup_mma_wait(0, deps=[_start_scores(pipeline, stage, ROLE, P)])
    _release(pipeline.k, work.first_iteration)
    p, rescale, row_max, row_sum = _softmax(_mask(scores, work, 0, positions), row_max, row_sum, P)

    # Every query sees all of the blocks that end by the first query, so those need no mask.
    masked = gl.maximum(work.num_blocks - (position + 1 - work.start) // BLOCK, 1)
    state = (acc, _pack(p, DTYPE), rescale, row_max, row_sum)
    state = _attend(state, work, 1, masked, positions, pipeline, ROLE, P, CAUSAL=True)
    acc, packed, rescale, row_max, row_sum = _attend(
        state, work, masked, work.num_blocks, positions, pipeline, ROLE, P, CAUSAL=False
    )
    _release(pipeline.q, work.number)

    last = work.first_iteration + work.num_blocks - 1
    halves = _by_half(packed, acc, pipeline.v.buffers)
    acc = _scale_rows(acc, rescale)
    pending_acc = _start_values(acc, halves, pipeline.v, last)
    acc, _first, _second = warpgroup_mma_wait(0, deps=[pending_acc, halves[0], halves[1]])
    _release(pipeline.v, last)
    result = _scale_rows(acc, 1 / row_sum).to(DTYPE)
    _store(result, row_max + gl.log2(row_sum), work, operands, ROLE, P)


@gluon.jit
def _partition(pipeline: gl.tensor, operands: gl.tensor, ROLE: gl.constexpr, P: gl.constexpr
               ) -> None:  # fmt: skip
    """One role's part in each of the program's tiles."""
    if ROLE == 1:
        _turn_barrier("bar.arrive", 0)
    count = gl.load(operands.num_tiles) * operands.heads
    programs = gl.num_programs(0)
    index = gl.program_id(0)
    number = 0
    iteration = 0
    while index < count:
        tile = operands.tiles + TILE_FIELDS * (index // operands.heads)
        start = gl.load(tile + TILE_KV_START)
        end = gl.load(tile + TILE_KV_END)
        num_blocks = gl.cdiv(end - start, BLOCK)
        work = Work(tile, index % operands.heads, start, end, num_blocks, number, iteration)
        if ROLE == PRODUCER:
            _produce(work, pipeline, operands, P)
        else:
            _consume(work, pipeline, operands, ROLE, P)
        iteration += num_blocks
        number += 1
        # The tiles get shorter, so dealing them back and forth evens out the programs' sums.
        index = 2 * number * programs - 1 - index


@gluon.jit(do_not_specialize=["heads", "heads_per_kv", "page_stride", "head_stride"])
def _prefill_hopper(
    q: gl.tensor, keys: gl.tensor, values: gl.tensor, k_ropes: gl.tensor, out: gl.tensor,
    partials: gl.tensor, partial_lse: gl.tensor, partial_starts: gl.tensor, pages: gl.tensor,
    tiles: gl.tensor, num_tiles: gl.tensor, prefill_range: gl.tensor, heads: gl.tensor,
    heads_per_kv: gl.tensor, page_stride: gl.tensor, head_stride: gl.tensor,
    P: gl.constexpr, HOPPER: gl.constexpr,
) -> None:  # fmt: skip
    q_buffers = gl.allocate_shared_memory(q.dtype, [P.panels, 2 * ROWS, PANEL], q.layout)
    k_buffers = gl.allocate_shared_memory(q.dtype, [STAGES * P.panels, 2, PAGE, PANEL], keys.layout)
    v_buffers = gl.allocate_shared_memory(q.dtype, [2 * STAGES, 1, PAGE, P.v_width], keys.layout)
    pipeline = Pipeline(_ring(q_buffers, 1), _ring(k_buffers, STAGES), _ring(v_buffers, STAGES))
    fence_async_shared()
    pdl_launch_and_wait(HOPPER)
    operands = Operands(
        q, keys, values, k_ropes, out, partials, partial_lse, partial_starts, pages,
        tiles, num_tiles, prefill_range, heads, heads_per_kv, page_stride, head_stride,
    )  # fmt: skip
    gl.warp_specialize(
        [
            (_partition, (pipeline, operands, gl.constexpr(0), P)),
            (_partition, (pipeline, operands, gl.constexpr(1), P)),
            (_partition, (pipeline, operands, PRODUCER, P)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


def _by_page(cache: Tensor, columns: int) -> TensorDescriptor:
    """[pages * heads, PAGE, width], in the order of memory. A copy takes `columns` of a page."""
    pages, heads, rows, width = cache.shape
    row_stride = cache.stride(2)
    shape = [pages * heads, rows, width]
    return TensorDescriptor(
        cache, shape, [rows * row_stride, row_stride, 1], [1, rows, columns], PAGES
    )


def prefill_hopper(
    q: Tensor, keys: Tensor, values: Tensor, latent_cache: Tensor | None,
    out: Tensor, partials: Partials, plan: AttentionPlan, scale: float,
) -> None:  # fmt: skip
    _, heads, width = q.shape
    panel = PANEL.value
    problem = Problem(
        scale=scale / math.log(2),
        panels=width // panel,
        rope=latent_cache is not None,
        v_width=values.shape[3],
        out_stride=out.stride(0),
    )
    k_ropes = keys if latent_cache is None else latent_cache[..., -panel:]
    page_elements = PAGE.value * keys.stride(2)
    device.launch(
        _prefill_hopper, (device.card().sms,),
        TensorDescriptor.from_tensor(q.flatten(1), [PREFILL_TILE, panel], SWIZZLED.value),
        _by_page(keys, panel), _by_page(values, problem.v_width), _by_page(k_ropes, panel),
        out, *partials, plan.prefill_splits.starts,
        plan.pages, plan.tiles, plan.num_tiles, plan.prefill_range,
        heads=heads, heads_per_kv=heads // keys.shape[1],
        page_stride=keys.stride(0) // page_elements, head_stride=keys.stride(1) // page_elements,
        P=problem, maxnreg=168,  # a third of an SM's
    )  # fmt: skip
