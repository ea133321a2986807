"""A skinny GEMM: a few tokens of [tokens, k] by a small `Weight` of [rows, k], held in registers.

As in `gemv`, a program loads its rows while the kernels before it still run. Its warps then split
k among them, and each multiplies its share on a tensor core. So nothing passes through shared
memory until their sums are added, where a pipelined mainloop would pay for a barrier every block.
"""

import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.config.mlp import ClampedSwiGLU
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.gemm.epilogue import epilogue, weight_rows
from finback.kernels.gemm.mainloop import FP8_BLOCKS, FP8_ROWS, weight_arguments
from finback.kernels.gemm.tiling import SkinnyTile
from finback.kernels.quant.fp8 import Activations, gemm_operand
from finback.kernels.quant.unpack4 import RUN
from finback.kernels.quant.weight import Weight

WARP_X_BITS = tl.constexpr(64 * 32 * 32)  # x may take 64 registers of each of a warp's 32 threads


@triton.jit
def _load_runs(matrix: tl.tensor, rows: tl.tensor, live: tl.tensor, first_run: tl.tensor,
               STRIDE: tl.constexpr, K: tl.constexpr, WARPS: tl.constexpr, EVICT: tl.constexpr
               ) -> tl.tensor:  # fmt: skip
    """[WARPS, rows, RUN]: a run of each row for each warp, with its inputs shuffled.

    A tensor core wants 8 rows in a warp, each over 4 threads. The load has that shape, so every
    thread reads its own operands, 16 bytes at a time. Both operands are shuffled alike.
    """
    PER_REGISTER: tl.constexpr = 32 // matrix.dtype.element_ty.primitive_bitwidth
    PIECE: tl.constexpr = 16 * PER_REGISTER  # what a row's 4 threads load at once
    PIECES: tl.constexpr = RUN // PIECE
    OCTETS: tl.constexpr = rows.numel // 8
    run = first_run + tl.arange(0, WARPS)[None, None, :, None]
    piece = run * PIECES + tl.arange(0, PIECES)[:, None, None, None]
    row, piece = tl.broadcast(tl.reshape(rows, (1, OCTETS, 1, 8)), piece)
    wanted = tl.reshape(live, (1, OCTETS, 1, 8)) & (piece < K // PIECE)
    starts = matrix + tl.ravel(row) * STRIDE + tl.ravel(piece) * PIECE
    POLICY: tl.constexpr = "evict_first" if EVICT else ""
    places = starts[:, None] + tl.arange(0, PIECE)[None, :]
    values = tl.load(places, tl.ravel(wanted)[:, None], 0.0, eviction_policy=POLICY)
    values = tl.reshape(values, (PIECES, OCTETS, WARPS, 8, 4, 4, PER_REGISTER))
    return tl.reshape(tl.permute(values, (2, 1, 3, 0, 5, 4, 6)), (WARPS, rows.numel, RUN))


@triton.jit(do_not_specialize=["tokens"])
def _skinny(x: tl.tensor, x_scales: tl.tensor,
            w: tl.tensor, scales: tl.tensor, channel_scales: tl.tensor, W: tl.constexpr,
            bias: tl.tensor, out: tl.tensor, tokens: tl.tensor, X_STRIDE: tl.constexpr,
            N: tl.constexpr, GATED: tl.constexpr, CLAMPED: tl.constexpr, BLOCK_M: tl.constexpr,
            ROWS: tl.constexpr, WARPS: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    RUNS: tl.constexpr = W.k // RUN
    X_RUN_BITS: tl.constexpr = BLOCK_M * RUN * x.dtype.element_ty.primitive_bitwidth
    TOGETHER: tl.constexpr = WARP_X_BITS // X_RUN_BITS  # runs of x that a warp loads at one time
    block = tl.program_id(0)
    m = tl.arange(0, BLOCK_M)
    n = weight_rows(block * ROWS + tl.arange(0, ROWS), N, GATED)
    warp = tl.arange(0, WARPS)[:, None, None]
    weights = ()  # type: tuple
    block_scales = ()  # type: tuple
    for first in tl.static_range(0, RUNS, WARPS):
        weights += (_load_runs(w, n, n >= 0, first, W.stride, W.k, WARPS, EVICT=True),)
        if W.kind == FP8_BLOCKS:
            row_scales = scales + (n // W.scale_rows * W.scale_n_stride)[None, :, None]
            block_scales += (tl.load(row_scales + tl.minimum(first + warp, RUNS - 1)),)
    factor = 1.0 if channel_scales is None else tl.load(channel_scales + n)[None, :]
    offset = 0.0 if bias is None else tl.load(bias + n)[None, :]
    pdl_launch_and_wait(HOPPER)

    acc = tl.zeros((WARPS, ROWS, BLOCK_M), tl.float32)
    token = tl.minimum(m, tokens - 1)
    if W.kind == FP8_ROWS:
        factor *= tl.load(x_scales + token)[:, None]
    for first in tl.static_range(0, len(weights), TOGETHER):
        inputs = ()  # type: tuple
        input_scales = ()  # type: tuple
        for i in tl.static_range(first, min(first + TOGETHER, len(weights))):
            inputs += (_load_runs(x, m, m < tokens, i * WARPS, X_STRIDE, W.k, WARPS, EVICT=False),)
            if W.kind == FP8_BLOCKS:
                run = tl.minimum(i * WARPS + warp, RUNS - 1)
                input_scales += (tl.load(x_scales + run * tokens + token[None, None, :]),)
        # Always true. Without a branch, the assembler waits for each load before the next starts.
        if tokens > 0:
            for i in tl.static_range(len(inputs)):
                sums = tl.dot(weights[first + i], tl.permute(inputs[i], (0, 2, 1)))
                if W.kind == FP8_BLOCKS:
                    sums *= block_scales[first + i] * input_scales[i]
                acc += sums
    y = tl.trans(tl.sum(acc, 0)) * factor + offset
    epilogue(out + m * N, m < tokens, y, block, N, GATED, CLAMPED=CLAMPED)


def skinny_gemm(
    x: Activations, weight: Weight, bias: Tensor | None, out: Tensor, tile: SkinnyTile, gated: bool,
    clamped: ClampedSwiGLU | None,
) -> None:  # fmt: skip
    data, x_scales = gemm_operand(x, weight)
    device.launch(
        _skinny, (cdiv(weight.rows, tile.rows),),
        data, x_scales, *weight_arguments(weight), bias, out, len(out),
        X_STRIDE=data.stride(0), N=out.shape[1], GATED=gated, CLAMPED=clamped, **tile.options(),
    )  # fmt: skip
