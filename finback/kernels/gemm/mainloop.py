"""The loop over k for one tile of x @ weight.T, which the dense and the grouped GEMM share.

There is one for each way to read a weight: plain, FP8 and packed 4-bit. All give a float32
accumulator of [tokens, weight rows]. Hopper's matrix instruction (wgmma) is 64 rows tall, so with
fewer tokens the operands are swapped, and the tokens go on its short side.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from finback.kernels.device import INTERPRETED, prefetch_lines
from finback.kernels.gemm.epilogue import weight_rows
from finback.kernels.quant.fp8 import act_quant_group, as_bytes, from_fp8
from finback.kernels.quant.unpack4 import (
    FP4_RESCALE,
    RUN,
    dot_run,
    load_scales,
    load_words,
    stored_order,
)
from finback.kernels.quant.weight import Kind, Weight

PLAIN = tl.constexpr(int(Kind.PLAIN))
FP8_ROWS = tl.constexpr(int(Kind.FP8_ROWS))
FP8_BLOCKS = tl.constexpr(int(Kind.FP8_BLOCKS))
INT4 = tl.constexpr(int(Kind.INT4))
FP4 = tl.constexpr(int(Kind.FP4))


@dataclass(frozen=True)
class WeightLayout:
    """What a kernel is compiled for, of a `Weight`. Kernels call it `W`."""

    kind: int
    k: int
    stride: int  # from one row of the data to the next
    group: int
    scale_rows: int
    scale_n_stride: int
    scale_k_stride: int


class WeightArguments(NamedTuple):
    """A `Weight` as a kernel takes it."""

    w: Tensor
    scales: Tensor | None
    channel_scales: Tensor | None
    layout: WeightLayout


def weight_arguments(weight: Weight) -> WeightArguments:
    scale_strides = (0, 0) if weight.scales is None else weight.scales.stride()
    layout = WeightLayout(
        kind=int(weight.kind),
        k=weight.k,
        stride=weight.data.stride(0),
        group=weight.group,
        scale_rows=weight.scale_rows,
        scale_n_stride=scale_strides[0],
        scale_k_stride=scale_strides[1],
    )
    data = weight.data if act_quant_group(weight) else as_bytes(weight.data)
    return WeightArguments(data, weight.scales, weight.channel_scales, layout)


@triton.jit
def wait_wgmma(acc: tl.tensor) -> tl.tensor:
    """End an iteration only when its wgmma has. One whose left operand is in registers must.

    Triton 3.6 lets the next iteration overwrite them: github.com/triton-lang/triton/issues/9433.
    """
    if not INTERPRETED:
        acc = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=f,f", [acc], tl.float32, is_pure=True, pack=1
        )
    return acc


@triton.jit
def _prefetch_rows(w_rows: tl.tensor, start: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr
                   ) -> None:  # fmt: skip
    """Fetch two blocks of each row together: memory is slower for 128 bytes of a row than for 256.

    `start` must be the block that is about to be loaded. Any later one costs more than it gains.
    """
    tl.static_assert(BLOCK_K * w_rows.dtype.element_ty.primitive_bitwidth == 128 * 8)
    wanted = (start % (2 * BLOCK_K) == 0) & (start + 2 * BLOCK_K <= K)
    prefetch_lines(w_rows + start, wanted)
    prefetch_lines(w_rows + start + BLOCK_K, wanted)


@triton.jit
def plain_mainloop(x_rows: tl.tensor, live: tl.tensor, w_rows: tl.tensor, K: tl.constexpr,
                   BLOCK_K: tl.constexpr, W_K_STRIDE: tl.constexpr = 1, UNROLL: tl.constexpr = 1,
                   PREFETCH: tl.constexpr = 0, HOPPER: tl.constexpr = False
                   ) -> tl.tensor:  # fmt: skip
    """From pointers to the starts of the rows. `x` may be FP8 bytes."""
    SWAP: tl.constexpr = x_rows.shape[0] < 64 and x_rows.shape[0] < w_rows.shape[0]
    k = tl.arange(0, BLOCK_K)[None, :]
    xs = x_rows[:, None] + k
    ws = w_rows[:, None] + k * W_K_STRIDE
    acc = tl.zeros((x_rows.shape[0], w_rows.shape[0]), tl.float32)
    if SWAP:
        acc = tl.trans(acc)
    for start in tl.range(0, K, BLOCK_K, loop_unroll_factor=UNROLL):
        if K % BLOCK_K == 0:
            x = tl.load(xs, live[:, None], 0.0)
            w = tl.load(ws)
        else:
            inside = k < K - start
            x = tl.load(xs, live[:, None] & inside, 0.0)
            w = tl.load(ws, inside, 0.0)
        if PREFETCH:
            _prefetch_rows(w_rows, start + PREFETCH * BLOCK_K, K, BLOCK_K)
        x = from_fp8(x, w.dtype, HOPPER)
        acc = tl.dot(w, tl.trans(x), acc) if SWAP else tl.dot(x, tl.trans(w), acc)
        if xs.dtype.element_ty == tl.uint8:
            acc = wait_wgmma(acc)
        xs += BLOCK_K
        ws += BLOCK_K * W_K_STRIDE
    if SWAP:
        acc = tl.trans(acc)
    return acc


@triton.jit
def _load_block(rows: tl.tensor, live: tl.tensor, k: tl.tensor, K: tl.constexpr) -> tl.tensor:
    if tl.constexpr(K) % k.shape[1]:
        live &= k < K
    return tl.load(rows + k, live, 0.0)


@triton.jit
def load_all_blocks(x_rows: tl.tensor, live: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr
                    ) -> tl.tensor:  # fmt: skip
    """A tuple of short FP8 rows' blocks, for a program that multiplies them by several tiles."""
    blocks = ()  # type: tuple
    for start in tl.static_range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        blocks += (_load_block(x_rows[:, None], live[:, None], k, K),)
    return blocks


@triton.jit
def _block_scales(x_scales: tl.tensor, tokens: tl.tensor, live: tl.tensor, scales: tl.tensor,
                  n: tl.tensor, first_rows: tl.tensor, run: tl.tensor, W: tl.constexpr
                  ) -> tl.tensor:  # fmt: skip
    """The scales of x times the weight's, for one run. `first_rows` are the first two of `n`."""
    x_scale = tl.full((live.shape[0], 1), 1, tl.float32)
    if x_scales is not None:
        x_scale = tl.load(x_scales + run * tokens, live, 0.0)[:, None]
    if tl.constexpr(W.scale_rows) % n.shape[0]:
        return x_scale * tl.load(scales + run + n // W.scale_rows * W.scale_n_stride)[None, :]
    else:  # the tile lies in one block, or its gate and up rows in one each
        is_even = tl.arange(0, n.shape[0])[None, :] % 2 == 0
        even = tl.load(scales + run + first_rows[0] // W.scale_rows * W.scale_n_stride)
        odd = tl.load(scales + run + first_rows[1] // W.scale_rows * W.scale_n_stride)
        return tl.where(is_even, x_scale * even, x_scale * odd)


@triton.jit
def _fp8_block(x: tl.tensor, x_scales: tl.tensor, tokens: tl.tensor, live: tl.tensor,
               w: tl.tensor, scales: tl.tensor, n: tl.tensor, first_rows: tl.tensor,
               start: tl.tensor, W: tl.constexpr, SWAP: tl.constexpr, HOPPER: tl.constexpr
               ) -> tl.tensor:  # fmt: skip
    """The sums over the inputs from `start`, of which `x` is the loaded block."""
    w_rows = (w + n.to(tl.int64) * W.stride)[:, None]
    every_row = tl.full((n.shape[0], 1), 1, tl.int1)
    weights = _load_block(w_rows, every_row, start + tl.arange(0, x.shape[1])[None, :], W.k)
    if x_scales is None:  # the card has no FP8 tensor cores
        weights = from_fp8(weights, x.dtype, HOPPER)
    scale = None
    if W.kind == FP8_BLOCKS:
        scale = _block_scales(x_scales, tokens, live, scales, n, first_rows, start // RUN, W)
    sums = tl.dot(weights, tl.trans(x)) if SWAP else tl.dot(x, tl.trans(weights))
    if scale is not None:
        sums *= tl.trans(scale) if SWAP else scale
    return sums


@triton.jit
def _fp8_mainloop(x_rows: tl.tensor, x_blocks: tl.tensor, x_scales: tl.tensor, tokens: tl.tensor,
                  live: tl.tensor, w: tl.tensor, scales: tl.tensor, n: tl.tensor,
                  first_rows: tl.tensor, first_k: tl.tensor, SPLIT_K: tl.constexpr,
                  W: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
                  UNROLL: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Each block's sum is added in float32, as FP8 tensor cores keep too few digits."""
    SWAP: tl.constexpr = x_rows.shape[0] < 64 or x_scales is None
    acc = tl.zeros((x_rows.shape[0], n.shape[0]), tl.float32)
    if SWAP:
        acc = tl.trans(acc)
    if x_blocks is None:
        for offset in tl.range(0, SPLIT_K, BLOCK_K, num_stages=STAGES, loop_unroll_factor=UNROLL):
            k = first_k + offset + tl.arange(0, BLOCK_K)[None, :]
            x = _load_block(x_rows[:, None], live[:, None], k, W.k)
            acc += _fp8_block(x, x_scales, tokens, live, w, scales, n, first_rows,
                              first_k + offset, W, SWAP, HOPPER)  # fmt: skip
    else:
        for i in tl.static_range(len(x_blocks)):
            acc += _fp8_block(x_blocks[i], x_scales, tokens, live, w, scales, n, first_rows,
                              i * BLOCK_K, W, SWAP, HOPPER)  # fmt: skip
    if SWAP:
        acc = tl.trans(acc)
    if W.kind == FP8_ROWS and x_scales is not None:
        acc *= tl.load(x_scales, live, 0.0)[:, None]
    return acc


@triton.jit
def _packed_mainloop(x_rows: tl.tensor, live: tl.tensor, w: tl.tensor, scales: tl.tensor,
                     n: tl.tensor, first_k: tl.tensor, SPLIT_K: tl.constexpr, W: tl.constexpr,
                     BLOCK_K: tl.constexpr, STAGES: tl.constexpr, UNROLL: tl.constexpr,
                     HOPPER: tl.constexpr) -> tl.tensor:  # fmt: skip
    """The weights are always the left operand, which Hopper takes from registers."""
    ROW_RUNS: tl.constexpr = (W.k + RUN - 1) // RUN
    # A last block that would overhang the row moves back by so many runs, and skips them.
    REPEATED: tl.constexpr = -ROW_RUNS % (BLOCK_K // RUN)
    acc = tl.zeros((n.shape[0], x_rows.shape[0]), tl.float32)
    if x_rows.shape[0] <= (8 if HOPPER else 16):
        acc = tl.reshape(acc, (n.shape[0] // 16, 16, x_rows.shape[0]))  # see `dot_run`
    for offset in tl.range(0, SPLIT_K, BLOCK_K, num_stages=STAGES, loop_unroll_factor=UNROLL):
        start = first_k + offset
        if REPEATED:
            start = tl.minimum(start // RUN, ROW_RUNS - BLOCK_K // RUN) * RUN
        run = start // RUN
        runs = load_words(w, n, run, W.stride, RUNS=BLOCK_K // RUN, EVICT=False)
        # A load is pipelined well only if it has an element for every thread.
        group_scales = load_scales(
            scales + n, run, W.scale_k_stride, W.group, GROUPS=BLOCK_K // W.group, MIN_GROUPS=2
        )
        for i in tl.static_range(len(runs)):
            k = start + i * RUN + tl.arange(0, RUN)[None, :]
            wanted = live & (start == first_k + offset) if i < REPEATED else live
            x = _load_block(x_rows[:, None], wanted[:, None], k, W.k)
            acc = dot_run(acc, runs, group_scales, i, W.group, x)
        if BLOCK_K == RUN:  # with more, Triton waits for each run before it unpacks the next
            acc = wait_wgmma(acc)
    acc = tl.trans(tl.reshape(acc, (n.shape[0], x_rows.shape[0])))
    return acc * FP4_RESCALE if W.kind == FP4 else acc


@triton.jit
def mainloop(x: tl.tensor, x_scales: tl.tensor, tokens: tl.tensor, m: tl.tensor, live: tl.tensor,
             w: tl.tensor, scales: tl.tensor, channel_scales: tl.tensor, W: tl.constexpr,
             first_row: tl.tensor, first_column: tl.tensor, split: tl.tensor,
             X_STRIDE: tl.constexpr, N: tl.constexpr, GATED: tl.constexpr, SPLITS: tl.constexpr,
             BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
             HOPPER: tl.constexpr, x_blocks: tl.tensor = None, UNROLL: tl.constexpr = 1,
             PREFETCH: tl.constexpr = 0) -> tl.tensor:  # fmt: skip
    """Rows `m` of x by the weight that begins at `first_row`, for the tile at `first_column`.

    It covers one of SPLITS equal parts of k. `x_blocks` may give the rows, from `load_all_blocks`.
    """
    SPLIT_K: tl.constexpr = W.k // SPLITS
    n = first_row + weight_rows(first_column + tl.arange(0, BLOCK_N), N, GATED)
    x_rows = x + m * X_STRIDE
    first_k = split * SPLIT_K if SPLITS > 1 else 0
    if W.kind == PLAIN:
        w_rows = w + n.to(tl.int64) * W.stride
        acc = plain_mainloop(x_rows + first_k, live, w_rows + first_k, SPLIT_K, BLOCK_K,
                             UNROLL=UNROLL, PREFETCH=PREFETCH, HOPPER=HOPPER)  # fmt: skip
    elif W.kind >= INT4:
        acc = _packed_mainloop(x_rows, live, w, scales, stored_order(n, GATED), first_k, SPLIT_K, W,
                               BLOCK_K, STAGES, UNROLL, HOPPER)  # fmt: skip
        acc = stored_order(acc, GATED)
    else:
        if x_scales is not None:
            x_scales += m
        even_row = first_row + weight_rows(first_column, N, GATED)
        odd_row = first_row + weight_rows(first_column + 1, N, GATED)
        acc = _fp8_mainloop(x_rows, x_blocks, x_scales, tokens, live, w, scales, n,
                            (even_row, odd_row), first_k, SPLIT_K, W, BLOCK_K, STAGES, UNROLL,
                            HOPPER)  # fmt: skip
    if channel_scales is not None:
        acc *= tl.load(channel_scales + n)[None, :]
    return acc
