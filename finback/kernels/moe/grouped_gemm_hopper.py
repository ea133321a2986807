"""The grouped GEMM on Hopper for experts with many pairs each, in Gluon.

A program for each tile would leave the tensor cores and the memory idle while it starts and stores.
So the kernel is persistent: each SM runs one program, over tiles of 128 pairs by 256 weight rows.
It is also warp-specialised. One warpgroup, the producer, only loads, and runs ahead from a tile
into the next. Two consumers each multiply 64 of the pairs.

Programs take their tiles from a counter. Tiles differ in cost, and in fixed turns the programs
would drift apart, and no longer share an expert's weights in L2.

A tile's weight rows are two halves: the gate's and up's, or else neighbours. A gated projection's
last tile may be half as wide, which saves a quarter of the work for experts of 192 channels.

The arguments are as in `grouped_gemm`. It takes 16-bit weights, and for the down projection also
FP8 with a scale for each row. With FP8 blocks it gains nothing.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from finback.arrays import cdiv
from finback.config.mlp import ClampedSwiGLU
from finback.kernels import device
from finback.kernels.activation import gated_activation
from finback.kernels.device import pdl_wait, prefetch_lines
from finback.kernels.gluon_compat import barrier, cp_async, tma_load
from finback.kernels.gluon_layouts import UNSWIZZLED, store_layout, wgmma_layout
from finback.kernels.moe.overlap import expert_at, pdl_begin, signal_written, wait_written
from finback.kernels.moe.sort import SortedPairs
from finback.kernels.quant.fp8 import Activations, gemm_operand
from finback.kernels.quant.weight import Weight

HALF_M = gl.constexpr(64)  # one consumer's pairs
HALF_N = gl.constexpr(128)
ROW_BYTES = gl.constexpr(128)  # of each operand in one iteration: what a swizzle spans
STAGES = gl.constexpr(4)
PRODUCER = gl.constexpr(2)  # as a role; the consumers are 0 and 1

LINE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.constexpr_function
def _acc_layout(half: int, block_k: int) -> gl.NVMMADistributedLayout:
    """An iteration is four wgmma instructions, in 16 bits and in FP8."""
    return wgmma_layout(2 * half, block_k // 4)


@dataclass(frozen=True)
class Problem:
    """What the kernel is compiled for. It calls this `P`."""

    experts: int
    pairs_per_token: int
    n: int  # the output's width
    k: int
    block_k: int
    k_blocks: int
    last_half: int  # the width of each half of an expert's last tile
    gated: bool
    clamped: ClampedSwiGLU | None


class Operands(NamedTuple):
    x: gl.tensor
    x_scales: gl.tensor
    w: gl.tensor  # a descriptor for TMA
    w_pointer: gl.tensor
    channel_scales: gl.tensor
    bias: gl.tensor
    out: gl.tensor
    weights: gl.tensor
    lists: gl.tensor
    counts: gl.tensor
    written: gl.tensor
    taken: gl.tensor
    tokens: gl.tensor


class Pipeline(NamedTuple):
    """A ring of STAGES buffers in shared memory, each with two barriers."""

    x: gl.tensor
    w: gl.tensor
    full: gl.tensor
    empty: gl.tensor
    index: gl.tensor  # of the tile whose first iteration is in the stage


class WorkTile(NamedTuple):
    expert: gl.tensor
    count: gl.tensor  # of all its expert's pairs
    pairs: gl.tensor  # where its own begin in the lists
    first_sorted: gl.tensor  # its first pair's place among all
    remaining: gl.tensor  # pairs from there to its expert's last
    first_column: gl.tensor  # of the output
    first_row: gl.tensor  # of the weight
    first_iteration: gl.tensor  # counted over all of the program's tiles


@gluon.jit
def _prefetch_rows(operands: gl.tensor, first_row: gl.tensor, start: gl.tensor, HALF: gl.constexpr,
                   P: gl.constexpr) -> None:  # fmt: skip
    """Two blocks of HALF rows, into L2: memory is slower for 128 bytes of a row than for 256."""
    thread = gl.arange(0, HALF_N, LINE)
    for first in gl.static_range(0, HALF, HALF_N // 2):
        row = first_row + first + thread // 2
        places = operands.w_pointer + row.to(gl.int64) * P.k + start + thread % 2 * P.block_k
        prefetch_lines(places, row < operands.w.shape[0])


@gluon.jit
def _produce(tile: gl.tensor, pipeline: gl.tensor, operands: gl.tensor, HALF: gl.constexpr,
             P: gl.constexpr) -> None:  # fmt: skip
    BLOCK_K: gl.constexpr = P.block_k
    BOX: gl.constexpr = P.last_half  # the weight rows of one copy
    COPY: gl.constexpr = gl.BlockedLayout([1, BLOCK_K // 8], [4, 8], [4, 1], [1, 0])
    m = gl.arange(0, 2 * HALF_M, gl.SliceLayout(1, COPY))
    k = gl.arange(0, BLOCK_K, gl.SliceLayout(0, COPY))[None, :]
    if P.gated:
        x_rows = gl.load(tile.pairs + m, m < tile.remaining, 0) // P.pairs_per_token
    else:
        x_rows = tile.first_sorted + m
    xs = operands.x + x_rows.to(gl.int64)[:, None] * P.k + k
    second_row = tile.first_row + (P.n if P.gated else HALF)
    is_memory_bound = tile.count <= 2 * HALF_M
    if operands.written is not None and not P.gated:
        wait_written(operands.written + tile.expert, tile.count * P.k)
    for block in range(P.k_blocks):
        start = block * BLOCK_K
        iteration = tile.first_iteration + block
        live = (m < tile.remaining)[:, None]
        if gl.constexpr(P.k) % BLOCK_K:
            live &= k < P.k - start
        stage = iteration % STAGES
        full = pipeline.full.index(stage)
        w = pipeline.w.index(stage)
        mbarrier.wait(pipeline.empty.index(stage), phase=iteration // STAGES & 1 ^ 1)
        if is_memory_bound & (block % 2 == 0) & (start + 2 * BLOCK_K <= P.k):
            _prefetch_rows(operands, tile.first_row, start, HALF, P)
            _prefetch_rows(operands, second_row, start, HALF, P)
        cp_async(pipeline.x.index(stage), xs + start, live)
        async_copy.mbarrier_arrive(full)
        barrier()  # every thread's copies must count before the one arrival that follows
        mbarrier.expect(full, 2 * HALF * ROW_BYTES)
        for row in gl.static_range(0, HALF, BOX):
            tma_load(operands.w, [tile.first_row + row, start], full, w.slice(row, BOX))
            tma_load(operands.w, [second_row + row, start], full, w.slice(HALF + row, BOX))


@gluon.jit
def _load_by_row(values: gl.tensor, tile: gl.tensor, HALF: gl.constexpr, P: gl.constexpr
                 ) -> gl.tensor:  # fmt: skip
    """A bias or a scale for each of the tile's weight rows, to go with the accumulator."""
    n = gl.arange(0, 2 * HALF, gl.SliceLayout(0, _acc_layout(HALF, P.block_k)))
    column = n % HALF if P.gated else n
    row = column + n // HALF * P.n if P.gated else n
    loaded = gl.load(values + tile.first_row + row, tile.first_column + column < P.n, 0.0)
    return loaded.to(gl.float32)[None, :]


@gluon.jit
def _mainloop(tile: gl.tensor, pipeline: gl.tensor, bias: gl.tensor, ROLE: gl.constexpr,
              HALF: gl.constexpr, P: gl.constexpr) -> gl.tensor:  # fmt: skip
    """One consumer's accumulator. Its last iteration runs on until `_finish`."""
    acc = gl.zeros([HALF_M, 2 * HALF], gl.float32, _acc_layout(HALF, P.block_k))
    if bias is not None:  # as the sum's first term, it takes no registers of its own
        acc += _load_by_row(bias, tile, HALF, P)
    end = tile.first_iteration + P.k_blocks
    for iteration in range(tile.first_iteration, end):
        stage = iteration % STAGES
        mbarrier.wait(pipeline.full.index(stage), phase=iteration // STAGES & 1)
        x = pipeline.x.index(stage).slice(ROLE * HALF_M, HALF_M)
        w = pipeline.w.index(stage).slice(0, 2 * HALF)
        acc = warpgroup_mma(x, w.permute((1, 0)), acc, is_async=True)
        acc = warpgroup_mma_wait(1, deps=[acc])  # for the iteration before this one
        previous = pipeline.empty.index((iteration + STAGES - 1) % STAGES)
        mbarrier.arrive(previous, pred=iteration > tile.first_iteration)
    return acc


@gluon.jit
def _finish(acc: gl.tensor, tile: gl.tensor, pipeline: gl.tensor, P: gl.constexpr) -> gl.tensor:
    acc = warpgroup_mma_wait(0, deps=[acc])
    mbarrier.arrive(pipeline.empty.index((tile.first_iteration + P.k_blocks - 1) % STAGES))
    return acc


@gluon.jit
def _halves(acc: gl.tensor) -> gl.tensor:
    return gl.split(gl.permute(gl.reshape(acc, (HALF_M, 2, acc.shape[1] // 2)), (0, 2, 1)))


@gluon.jit
def _store(out: gl.tensor, rows: gl.tensor, first_column: gl.tensor, y: gl.tensor, P: gl.constexpr
           ) -> None:  # fmt: skip
    """Negative `rows` are left out."""
    STORE: gl.constexpr = store_layout(y.shape[1])
    rows = rows.to(gl.int64)[:, None]
    n = first_column + gl.arange(0, y.shape[1], gl.SliceLayout(0, STORE))[None, :]
    y = gl.convert_layout(y.to(out.dtype.element_ty), STORE)
    gl.store(out + rows * P.n + n, y, (rows >= 0) & (n < P.n))


@gluon.jit
def _consume_gated(tile: gl.tensor, pipeline: gl.tensor, operands: gl.tensor, ROLE: gl.constexpr,
                   HALF: gl.constexpr, P: gl.constexpr) -> None:  # fmt: skip
    CLAMPED: gl.constexpr = P.clamped
    acc = _mainloop(tile, pipeline, operands.bias, ROLE, HALF, P)
    gate, up = _halves(_finish(acc, tile, pipeline, P))
    m = ROLE * HALF_M + gl.arange(0, HALF_M, gl.SliceLayout(1, store_layout(HALF)))
    rows = gl.where(m < tile.remaining, tile.first_sorted + m, -1)
    _store(operands.out, rows, tile.first_column, gated_activation(gate, up, CLAMPED), P)
    if operands.written is not None:
        height = gl.minimum(tile.remaining - ROLE * HALF_M, HALF_M)
        width = gl.minimum(P.n - tile.first_column, HALF)
        signal_written(operands.written + tile.expert, height * width)


@gluon.jit
def _consume_down(tile: gl.tensor, pipeline: gl.tensor, operands: gl.tensor, ROLE: gl.constexpr,
                  P: gl.constexpr) -> None:  # fmt: skip
    stored = ROLE * HALF_M + gl.arange(0, HALF_M, gl.SliceLayout(1, store_layout(HALF_N)))
    m = ROLE * HALF_M + gl.arange(0, HALF_M, gl.SliceLayout(1, _acc_layout(HALF_N, P.block_k)))
    rows = gl.load(tile.pairs + stored, stored < tile.remaining, -1)
    pairs = gl.load(tile.pairs + m, m < tile.remaining, -1)
    acc = _mainloop(tile, pipeline, operands.bias, ROLE, HALF_N, P)
    # Before the mainloop, this load would keep the tensor cores waiting for the one above.
    weight = gl.load(operands.weights + pairs, pairs >= 0, 0.0)
    if operands.x_scales is not None:
        x_scale = gl.load(operands.x_scales + tile.first_sorted + m, pairs >= 0, 0.0)
        w_scale = _load_by_row(operands.channel_scales, tile, HALF_N, P)
    acc = _finish(acc, tile, pipeline, P)
    if operands.x_scales is not None:
        acc *= w_scale
        weight *= x_scale
    halves = _halves(acc * weight[:, None])
    for half in gl.static_range(2):
        _store(operands.out, rows, tile.first_column + half * HALF_N, halves[half], P)


@gluon.jit
def _skip(tile: gl.tensor, pipeline: gl.tensor, P: gl.constexpr) -> None:
    """A consumer with no pairs in a tile still releases its stages."""
    for iteration in range(tile.first_iteration, tile.first_iteration + P.k_blocks):
        mbarrier.wait(pipeline.full.index(iteration % STAGES), phase=iteration // STAGES & 1)
        mbarrier.arrive(pipeline.empty.index(iteration % STAGES))


@gluon.jit
def _take_part(tile: gl.tensor, pipeline: gl.tensor, operands: gl.tensor, ROLE: gl.constexpr,
               HALF: gl.constexpr, P: gl.constexpr) -> None:  # fmt: skip
    if ROLE == PRODUCER:
        _produce(tile, pipeline, operands, HALF, P)
    elif tile.remaining <= ROLE * HALF_M:
        _skip(tile, pipeline, P)
    elif P.gated:
        _consume_gated(tile, pipeline, operands, ROLE, HALF, P)
    else:
        _consume_down(tile, pipeline, operands, ROLE, P)


@gluon.jit
def _next_index(iteration: gl.tensor, pipeline: gl.tensor, taken: gl.tensor, ROLE: gl.constexpr
                ) -> gl.tensor:  # fmt: skip
    """The producer takes a tile, and the consumers learn of it with its first stage."""
    stage = iteration % STAGES
    if ROLE == PRODUCER:
        index = gl.num_programs(0) + gl.atomic_add(taken, 1, sem="relaxed")
        mbarrier.wait(pipeline.empty.index(stage), phase=iteration // STAGES & 1 ^ 1)
        pipeline.index.index(stage).store(gl.full([1], index, gl.int32, LINE))
    else:
        mbarrier.wait(pipeline.full.index(stage), phase=iteration // STAGES & 1)
        index = gl.sum(pipeline.index.index(stage).load(LINE), 0)
    return index


@gluon.jit
def _warpgroup(pipeline: gl.tensor, operands: gl.tensor, ROLE: gl.constexpr, P: gl.constexpr
               ) -> None:  # fmt: skip
    """One warpgroup's part in each of the program's tiles."""
    COLUMNS: gl.constexpr = HALF_N if P.gated else 2 * HALF_N  # of a tile's output
    BLOCKS_N: gl.constexpr = (COLUMNS - 1 + P.n) // COLUMNS
    EXPERT_ROWS: gl.constexpr = 2 * P.n if P.gated else P.n
    index = gl.program_id(0)  # of the next tile, among all
    tiles_before = 0
    pairs_before = 0
    iteration = 0
    for place in range(P.experts):
        expert = expert_at(place, P.experts)
        count = gl.load(operands.counts + expert)
        tiles = gl.cdiv(count, 2 * HALF_M) * BLOCKS_N
        while index < tiles_before + tiles:
            first = (index - tiles_before) // BLOCKS_N * 2 * HALF_M
            column = (index - tiles_before) % BLOCKS_N * COLUMNS
            pairs = operands.lists + expert * operands.tokens + first
            row = expert * EXPERT_ROWS + column
            tile = WorkTile(
                expert, count, pairs, pairs_before + first, count - first, column, row, iteration
            )
            if P.last_half != HALF_N and column + COLUMNS > P.n:
                _take_part(tile, pipeline, operands, ROLE, P.last_half, P)
            else:
                _take_part(tile, pipeline, operands, ROLE, HALF_N, P)
            iteration += P.k_blocks
            index = _next_index(iteration, pipeline, operands.taken, ROLE)
        tiles_before += tiles
        pairs_before += count
    if ROLE == PRODUCER:  # the last stage has only an index, which is past the last tile
        barrier()
        mbarrier.arrive(pipeline.full.index(iteration % STAGES))


@gluon.jit(do_not_specialize=["tokens"])
def _grouped_gemm_hopper(x: gl.tensor, x_scales: gl.tensor, w: gl.tensor, w_pointer: gl.tensor,
                         channel_scales: gl.tensor, bias: gl.tensor,
                         out: gl.tensor, weights: gl.tensor, lists: gl.tensor, counts: gl.tensor,
                         written: gl.tensor, taken: gl.tensor, tokens: gl.tensor,
                         P: gl.constexpr, HOPPER: gl.constexpr) -> None:  # fmt: skip
    pipeline = Pipeline(
        gl.allocate_shared_memory(w.dtype, [STAGES, 2 * HALF_M, P.block_k], w.layout),
        gl.allocate_shared_memory(w.dtype, [STAGES, 2 * HALF_N, P.block_k], w.layout),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int32, [STAGES, 1], UNSWIZZLED),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(pipeline.full.index(stage), count=1)
        mbarrier.init(pipeline.empty.index(stage), count=2)
    fence_async_shared()
    pdl_begin(written, P.gated, HOPPER)
    taken += 0 if P.gated else 1
    operands = Operands(x, x_scales, w, w_pointer, channel_scales, bias, out, weights, lists,
                        counts, written, taken, tokens)  # fmt: skip
    gl.warp_specialize(
        [
            (_warpgroup, (pipeline, operands, PRODUCER, P)),
            (_warpgroup, (pipeline, operands, gl.constexpr(0), P)),
            (_warpgroup, (pipeline, operands, gl.constexpr(1), P)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[216, 216],
    )
    if written is not None and not P.gated:
        pdl_wait(HOPPER)  # the next kernel waits only for this one


def grouped_gemm_hopper(
    x: Activations, bank: Weight, out: Tensor, weights: Tensor | None, by_expert: SortedPairs,
    overlaps: bool, bias: Tensor | None, clamped: ClampedSwiGLU | None,
) -> None:  # fmt: skip
    experts, tokens = by_expert.lists.shape
    gated = weights is None
    block_k = ROW_BYTES.value // bank.data.itemsize
    whole_tiles, rest = divmod(out.shape[1], HALF_N.value)
    # Triton 3.6 fails to compile a kernel whose only tile is narrow.
    ends_narrow = gated and whole_tiles > 0 and 0 < rest <= HALF_N.value // 2
    problem = Problem(
        experts=experts,
        pairs_per_token=len(out) // tokens,
        n=out.shape[1],
        k=bank.k,
        block_k=block_k,
        k_blocks=cdiv(bank.k, block_k),
        last_half=HALF_N.value // 2 if ends_narrow else HALF_N.value,
        gated=gated,
        clamped=clamped,
    )
    shared = gl.NVMMASharedLayout(ROW_BYTES.value, element_bitwidth=8 * bank.data.itemsize)
    w = TensorDescriptor.from_tensor(bank.data, [problem.last_half, block_k], shared)
    device.launch(
        _grouped_gemm_hopper, (device.card().sms,),
        *gemm_operand(x, bank), w, bank.data, bank.channel_scales, bias, out, weights,
        by_expert.lists, by_expert.counts, by_expert.written if overlaps else None,
        by_expert.taken, tokens,
        P=problem, maxnreg=168,  # a third of an SM's
    )  # fmt: skip
