"""Attention to rounded rows on Hopper, in Gluon. It takes the arguments of `attend`'s kernel.

A rank has as few as 8 heads, so the rows go on the tensor core's tall side and the heads on its
short one. Scores are thus [rows, heads], and the result is [width, heads].

A block of rows is widened once, into shared memory, where both products read it. The next block
waits in registers meanwhile. Products are in float16, which FP8 converts to in one instruction.
A third program on an SM gains nothing, so the bound is its shared memory and not latency.

A tile of 64 heads takes two warpgroups. They split the heads for the scores, and the width for the
result.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from finback.kernels.attention.compressed.finish import finish
from finback.kernels.attention.compressed.rows import FINE_GROUP, GROUP, entry_at
from finback.kernels.attention.compressed.seen import (
    count_queries,
    entry_for,
    is_seen,
    share_of,
    slot_from,
)
from finback.kernels.attention.sinks import join_sinks
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.float_bits import bfloat16_pairs
from finback.kernels.gluon_compat import barrier
from finback.kernels.gluon_layouts import SWIZZLED, wgmma_layout


@gluon.constexpr_function
def _piece_layout(warps: int) -> gl.BlockedLayout:
    """Of GROUP values of each row, as [rows, threads, words]. A thread's values share a scale."""
    return gl.BlockedLayout([1, 1, 4], [8, 4, 1], [warps, 1, 1], [2, 1, 0])


@gluon.jit
def _entries(share: gl.tensor, index: gl.tensor, RATIO: gl.constexpr, PAGE: gl.constexpr
             ) -> gl.tensor:  # fmt: skip
    """The tables' entries for these rows, which are numbered as in `seen`."""
    in_window = entry_for(share.window_table, share.window_start + index, 1, PAGE)
    compressed = entry_for(share.table, index - share.in_window, RATIO, PAGE)
    return gl.load(gl.where(index < share.in_window, in_window, compressed), index < share.end, 0)


@gluon.jit
def _row_starts(window_rows: gl.tensor, rows: gl.tensor, share: gl.tensor, index: gl.tensor,
                entries: gl.tensor, WINDOW_LAYOUT: gl.constexpr, LAYOUT: gl.constexpr,
                RATIO: gl.constexpr, PAGE: gl.constexpr) -> gl.tensor:  # fmt: skip
    slots = slot_from(entries, share.window_start + index, 1, PAGE)
    starts = entry_at(window_rows, slots, WINDOW_LAYOUT)
    if rows is not None:
        slots = slot_from(entries, index - share.in_window, RATIO, PAGE)
        starts = gl.where(index < share.in_window, starts, entry_at(rows, slots, LAYOUT))
    return gl.multiple_of(starts, 16)


@gluon.jit
def _words(COUNT: gl.constexpr) -> gl.tensor:
    PIECE: gl.constexpr = _piece_layout(gl.num_warps())
    return gl.arange(0, COUNT, gl.SliceLayout(0, gl.SliceLayout(1, PIECE)))[None, None, :]


@gluon.jit
def _load_words(starts: gl.tensor, live: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    """As narrower values, each would take a register of its own while it waits."""
    return gl.load(starts.to(gl.pointer_type(gl.int32)) + _words(COUNT), live, 0)


@gluon.jit
def _load_block(starts: gl.tensor, live: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """Each piece's codes, and extras: each one's fine scales, or V4's rotary part and scales."""
    PIECE: gl.constexpr = _piece_layout(gl.num_warps())
    IS_FINE: gl.constexpr = starts.dtype.element_ty == gl.int8
    CODES: gl.constexpr = WIDTH if IS_FINE else WIDTH - GROUP
    thread = gl.arange(0, GROUP // FINE_GROUP, gl.SliceLayout(0, gl.SliceLayout(2, PIECE)))
    column = thread[None, :, None] * FINE_GROUP
    starts = starts[:, None, None]
    live = live[:, None, None]
    after_codes = (starts + CODES).to(gl.pointer_type(gl.bfloat16))
    codes = ()  # type: tuple
    extras = ()  # type: tuple
    if not IS_FINE:
        rotary = _load_words(after_codes + column, live, 8)
        extras = (rotary, _load_words(after_codes + GROUP, live, 4))
    for first in gl.static_range(0, CODES, GROUP):
        codes += (_load_words(starts + (first + column), live, 4),)
        if IS_FINE:
            extras += (gl.load(after_codes + (first + column) // FINE_GROUP, live, 0.0),)
    return codes, extras


@gluon.jit
def _to_half(x: gl.tensor) -> gl.tensor:
    return x.to(gl.float32).to(gl.float16)


@gluon.jit
def _scaled(words: gl.tensor, scales: gl.tensor) -> gl.tensor:
    """Each word's four codes, times a scale."""
    first, second, third, fourth = gl.inline_asm_elementwise(
        """{ .reg .b16 low, high; .reg .b32 a, b, scale;
        mov.b32 {low, high}, $4; mov.b32 scale, {$5, $5};
        cvt.rn.f16x2.e4m3x2 a, low; mul.f16x2 a, a, scale; mov.b32 {$0, $1}, a;
        cvt.rn.f16x2.e4m3x2 b, high; mul.f16x2 b, b, scale; mov.b32 {$2, $3}, b; }""",
        "=h,=h,=h,=h,r,h", [words, scales], (gl.float16, gl.float16, gl.float16, gl.float16),
        is_pure=True, pack=1,
    )  # fmt: skip
    return gl.join(gl.join(first, third), gl.join(second, fourth))


@gluon.jit
def _widen(codes: gl.tensor, extras: gl.tensor, block: gl.tensor) -> None:
    """From what `_load_block` gave."""
    PIECES: gl.constexpr = block.shape[1] // GROUP
    for i in gl.static_range(PIECES):
        if len(codes) == PIECES:  # fine rows
            values = _scaled(codes[i], _to_half(extras[i]))
        elif i < len(codes):
            word = gl.sum(gl.where(_words(4) == i // 2, extras[1], 0), 2)[:, :, None]
            values = _scaled(codes[i], bfloat16_pairs(word)[i % 2].to(gl.float16))
        else:  # the rotary part
            values = gl.join(*bfloat16_pairs(extras[0])).to(gl.float16)
        block.slice(i * GROUP, GROUP, dim=1).store(gl.reshape(values, (block.shape[0], GROUP)))


@gluon.jit
def _scale_heads(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return acc * gl.convert_layout(factors, gl.SliceLayout(0, acc.type.layout))[None, :]


@gluon.jit
def attend_rows_hopper(
    q: gl.tensor, window_rows: gl.tensor, rows: gl.tensor, tables: gl.tensor,
    sinks: gl.tensor, angles: gl.tensor, out: gl.tensor, partial_lse: gl.tensor,
    WINDOW_LAYOUT: gl.constexpr, LAYOUT: gl.constexpr, SCALE: gl.constexpr,
    HEADS: gl.constexpr, WIDTH: gl.constexpr, ROPE: gl.constexpr, WINDOW: gl.constexpr,
    RATIO: gl.constexpr, TOP_K: gl.constexpr, PAGE: gl.constexpr,
    ROUNDS: gl.constexpr, QUERIES: gl.constexpr, BLOCK_H: gl.constexpr, BLOCK: gl.constexpr,
    HOPPER: gl.constexpr,
) -> None:  # fmt: skip
    WARPS: gl.constexpr = gl.num_warps()
    BY_ROW: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(2, _piece_layout(WARPS)))
    BY_HEAD: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [WARPS, 1], [1, 0])
    SCORES: gl.constexpr = wgmma_layout(BLOCK_H, column_groups=WARPS // 4)
    RESULT: gl.constexpr = wgmma_layout(BLOCK_H, row_groups=WARPS // 4)
    HEAD_BLOCKS: gl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    TABLE_RATIO: gl.constexpr = 0 if TOP_K else RATIO
    token = (gl.program_id(0) // HEAD_BLOCKS).to(gl.int64)
    num_queries = count_queries(tables, token, QUERIES)
    if num_queries == 0:
        return
    num_heads = num_queries * HEADS
    first_head = gl.program_id(0) % HEAD_BLOCKS * BLOCK_H
    head = first_head + gl.arange(0, BLOCK_H, gl.SliceLayout(1, BY_HEAD))[:, None]
    d = gl.arange(0, WIDTH, gl.SliceLayout(0, BY_HEAD))[None, :]
    angles += gl.load(tables.positions + token) * ROPE
    share = share_of(tables, token, num_queries, WINDOW, RATIO, TOP_K, BLOCK)
    index = share.start + gl.arange(0, BLOCK, BY_ROW)

    pdl_launch_and_wait(HOPPER)
    entries = _entries(share, index, TABLE_RATIO, PAGE)
    own_q = gl.load(q + (token * HEADS + head) * WIDTH + d, head < num_heads, 0.0)
    starts = _row_starts(
        window_rows, rows, share, index, entries, WINDOW_LAYOUT, LAYOUT, TABLE_RATIO, PAGE
    )
    codes, extras = _load_block(starts, index < share.end, WIDTH)
    entries = _entries(share, index + BLOCK, TABLE_RATIO, PAGE)
    queries = gl.allocate_shared_memory(gl.float16, own_q.shape, SWIZZLED, _to_half(own_q))
    blocks = gl.allocate_shared_memory(gl.float16, [1, BLOCK, WIDTH], SWIZZLED)
    p_by_head = gl.allocate_shared_memory(gl.float16, [BLOCK_H, BLOCK], SWIZZLED)
    probabilities = p_by_head.permute((1, 0))

    n = gl.arange(0, BLOCK, gl.SliceLayout(1, SCORES))[:, None]
    own_head = first_head + gl.arange(0, BLOCK_H, gl.SliceLayout(0, SCORES))
    acc = gl.zeros([WIDTH, BLOCK_H], gl.float32, RESULT)
    head_max = gl.full([BLOCK_H], -1e30, gl.float32, gl.SliceLayout(0, SCORES))
    sums = gl.zeros([BLOCK, BLOCK_H], gl.float32, SCORES)  # added over the warps only at the end
    for first in range(share.start, share.end, BLOCK):
        # Index 0. Were it a constant, ptxas would hold all of wgmma's descriptors, and spill.
        block = blocks.index(first >> 30)
        _widen(codes, extras, block)
        fence_async_shared()
        index += BLOCK
        starts = _row_starts(
            window_rows, rows, share, index, entries, WINDOW_LAYOUT, LAYOUT, TABLE_RATIO, PAGE
        )
        codes, extras = _load_block(starts, index < share.end, WIDTH)
        entries = _entries(share, index + BLOCK, TABLE_RATIO, PAGE)
        barrier()
        scores = warpgroup_mma(block, queries.permute((1, 0)), gl.zeros_like(sums), use_acc=False)
        seen = n < share.end - first
        if QUERIES > 1:
            seen &= is_seen(share, first + n, own_head[None, :] // HEADS, WINDOW, RATIO)
        scores = gl.where(seen, scores * SCALE, -float("inf"))
        new_max = gl.maximum(head_max, gl.max(scores, 0))
        p = gl.exp2(scores - new_max[None, :])
        rescale = gl.exp2(head_max - new_max)
        head_max = new_max
        sums = sums * rescale[None, :] + p
        probabilities.store(p.to(gl.float16))
        fence_async_shared()
        barrier()
        acc = warpgroup_mma(block.permute((1, 0)), probabilities, _scale_heads(acc, rescale))
        barrier()  # every warp has read the block

    # From here on it is as in `attend`, once the result is transposed.
    sinks += own_head % HEADS
    factor, head_max, head_sum = join_sinks(head_max, gl.sum(sums, 0), sinks, gl.program_id(1))
    head_sum = gl.maximum(head_sum, 1e-30)
    result = gl.convert_layout(gl.permute(_scale_heads(acc, factor / head_sum), (1, 0)), BY_HEAD)
    place = (token * gl.num_programs(1) + gl.program_id(1)) * HEADS
    if partial_lse is None:
        if QUERIES > 1:
            angles += gl.minimum(gl.arange(0, BLOCK_H)[:, None] // HEADS, num_queries - 1) * ROPE
        result = finish(result, angles, ROPE, ROUNDS, HOPPER, gl.arange(0, WIDTH // 2))
        result = gl.convert_layout(result, BY_HEAD)
    else:
        gl.store(partial_lse + place + own_head, head_max + gl.log2(head_sum), own_head < HEADS)
    gl.store(out + (place + head) * WIDTH + d, result.to(out.dtype.element_ty), head < num_heads)
