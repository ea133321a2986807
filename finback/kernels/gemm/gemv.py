"""GEMV: one token of [1, k] by a `Weight` of [rows, k], with the weight held in registers.

The time is that of reading the weight, so a program loads its rows while the kernels before it
still run (programmatic dependent launch), and only then waits for the token. Those kernels are
small and leave memory idle. The card's registers hold some 20 MB, so a weight up to that size has
arrived by the time that the token does.

Each row's inputs are dealt out to lanes, and a piece is one lane of one row. The token is never
quantised.
"""

import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.config.mlp import ClampedSwiGLU
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.float_bits import bfloat16_pairs
from finback.kernels.gemm.epilogue import epilogue, weight_rows
from finback.kernels.gemm.mainloop import FP4, INT4, WeightArguments, weight_arguments
from finback.kernels.gemm.tiling import GEMV_LOAD, GEMV_PACKED_LANES, GEMV_PACKED_PIECES, GemvTile
from finback.kernels.quant.fp8 import as_bytes, from_fp8
from finback.kernels.quant.unpack4 import (
    FP4_RESCALE,
    RUN,
    dot_run,
    load_scales,
    load_words,
    stored_order,
)
from finback.kernels.quant.weight import Weight

LOAD = tl.constexpr(GEMV_LOAD)
PACKED_LANES = tl.constexpr(GEMV_PACKED_LANES)
PACKED_PIECES = tl.constexpr(GEMV_PACKED_PIECES)


@triton.jit
def _load_raw(rows: tl.tensor, first: tl.tensor, K: tl.constexpr, EVICT: tl.constexpr) -> tl.tensor:
    """16-bit values stay in pairs, or the compiler would give each a register at once."""
    places = (rows + first)[:, None]
    offsets = tl.arange(0, LOAD)
    if places.dtype.element_ty != tl.uint8:
        places = places.to(tl.pointer_type(tl.int32))
        offsets = tl.arange(0, LOAD // 2)
    POLICY: tl.constexpr = "evict_first" if EVICT else ""
    return tl.load(places + offsets, (first < K)[:, None], 0, eviction_policy=POLICY)


@triton.jit
def _raw_to_float(raw: tl.tensor, DTYPE: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:
    if raw.dtype == tl.uint8:
        values = from_fp8(raw, tl.float16, HOPPER)
    elif tl.bfloat16 == DTYPE:
        values = tl.interleave(*bfloat16_pairs(raw))
    else:
        values = tl.interleave(raw, raw >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def _load_unpacked(w: tl.tensor, scales: tl.tensor, rows: tl.tensor, W: tl.constexpr,
                   LANES: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Rows and lanes share an axis, so that all loads get the same layout."""
    K: tl.constexpr = W.k
    n = tl.reshape(tl.broadcast_to(rows[:, None], (rows.numel, LANES)), (rows.numel * LANES,))
    first = tl.arange(0, n.numel) % LANES * LOAD
    blocks = ()  # type: tuple
    block_scales = ()  # type: tuple
    for start in tl.static_range(0, K, LANES * LOAD):
        blocks += (_load_raw(w + n.to(tl.int64) * K, first + start, K, EVICT=True),)
        if scales is not None:
            run = tl.minimum(first + start, K - 1) // RUN
            block_scales += (tl.load(scales + n // W.scale_rows * W.scale_n_stride + run),)
    return blocks, block_scales


@triton.jit
def _dot_unpacked(x: tl.tensor, blocks: tl.tensor, block_scales: tl.tensor, W: tl.constexpr,
                  LANES: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:  # fmt: skip
    """With no tensor core."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    PIECES: tl.constexpr = blocks[0].shape[0]
    THREADS: tl.constexpr = min(max(LANES, 128), PIECES)
    acc = tl.zeros((PIECES,), tl.float32)
    first = tl.arange(0, THREADS) % LANES * LOAD
    for i in tl.static_range(len(blocks)):
        raw_token = _load_raw(x, first + i * LANES * LOAD, W.k, EVICT=False)
        token = _raw_to_float(raw_token, DTYPE, HOPPER)
        weights = _raw_to_float(blocks[i], DTYPE, HOPPER)
        weights = tl.reshape(weights, (PIECES // THREADS, THREADS, LOAD))
        sums = tl.reshape(tl.sum(weights * token, 2), acc.shape)
        acc += sums * block_scales[i] if len(block_scales) else sums
    return tl.sum(tl.reshape(acc, (PIECES // LANES, LANES)), 1)


@triton.jit
def _load_packed(w: tl.tensor, scales: tl.tensor, rows: tl.tensor, W: tl.constexpr,
                 LANES: tl.constexpr) -> tl.tensor:  # fmt: skip
    """A lane takes whole runs. The two rows of a stored pair stay neighbours."""
    RUNS: tl.constexpr = (W.k + RUN - 1) // RUN
    pairs = tl.broadcast_to(tl.reshape(rows, (rows.numel // 2, 1, 2)), (rows.numel // 2, LANES, 2))
    n = tl.reshape(pairs, (pairs.numel,))
    lane = tl.arange(0, pairs.numel) // 2 % LANES
    blocks = ()  # type: tuple
    block_scales = ()  # type: tuple
    for first in tl.static_range(0, RUNS, LANES):
        run = tl.minimum(lane + first, RUNS - 1)  # past the end it meets only zeros
        blocks += (load_words(w, n, run, W.stride, RUNS=1, EVICT=True),)
        block_scales += (load_scales(scales + n, run, W.scale_k_stride, W.group, RUN // W.group),)
    return blocks, block_scales


@triton.jit
def _dot_packed(x: tl.tensor, blocks: tl.tensor, block_scales: tl.tensor, W: tl.constexpr,
                LANES: tl.constexpr) -> tl.tensor:  # fmt: skip
    """A tensor core multiplies each piece by every lane of the token, and its own lane is kept."""
    lane = tl.arange(0, PACKED_PIECES) // 2 % LANES
    token_lane = tl.arange(0, PACKED_LANES)
    token = ()  # type: tuple
    for i in tl.static_range(len(blocks)):
        k = (token_lane[:, None] + i * LANES) * RUN + tl.arange(0, RUN)[None, :]
        token += (tl.load(x + k, (token_lane[:, None] < LANES) & (k < W.k), 0.0),)
    acc = tl.zeros((PACKED_PIECES, PACKED_LANES), tl.float32)
    for i in tl.static_range(len(blocks)):
        acc = dot_run(acc, blocks[i], block_scales[i], 0, W.group, token[i])
    sums = tl.sum(tl.where(lane[:, None] == token_lane[None, :], acc, 0.0), 1)
    sums = tl.sum(tl.reshape(sums, (PACKED_PIECES // LANES // 2, LANES, 2)), 1)
    return tl.reshape(sums, (sums.numel,)) * (FP4_RESCALE if W.kind == FP4 else 1.0)


@triton.jit
def load_rows(w: tl.tensor, scales: tl.tensor, channel_scales: tl.tensor, W: tl.constexpr,
              rows: tl.tensor, LANES: tl.constexpr, GATED: tl.constexpr = False
              ) -> tl.tensor:  # fmt: skip
    """Start to load these rows into registers, for `dot_rows`."""
    if channel_scales is None:
        row_scales = tl.full(rows.shape, 1, tl.float32)
    else:
        row_scales = tl.load(channel_scales + rows)
    if W.kind >= INT4:
        blocks, block_scales = _load_packed(w, scales, stored_order(rows, GATED), W, LANES)
    else:
        blocks, block_scales = _load_unpacked(w, scales, rows, W, LANES)
    return blocks, block_scales, row_scales


@triton.jit
def dot_rows(x: tl.tensor, loaded: tl.tensor, W: tl.constexpr, LANES: tl.constexpr,
             HOPPER: tl.constexpr, GATED: tl.constexpr = False) -> tl.tensor:  # fmt: skip
    """Wait for the token, and return its dot product with each loaded row."""
    blocks, block_scales, row_scales = loaded
    pdl_launch_and_wait(HOPPER)
    if W.kind >= INT4:
        sums = stored_order(_dot_packed(x, blocks, block_scales, W, LANES), GATED)
    else:
        sums = _dot_unpacked(x, blocks, block_scales, W, LANES, HOPPER)
    return sums * row_scales


@triton.jit
def gemv_block(x: tl.tensor, out: tl.tensor,
               w: tl.tensor, scales: tl.tensor, channel_scales: tl.tensor, W: tl.constexpr,
               block: tl.tensor, N: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr,
               LANES: tl.constexpr, HOPPER: tl.constexpr, first_row: tl.tensor = 0,
               factor: tl.tensor = 1.0, bias: tl.tensor = None, CLAMPED: tl.constexpr = None
               ) -> None:  # fmt: skip
    """One block of factor * (x @ weight.T + bias), for the weight that begins at `first_row`."""
    n = first_row + weight_rows(block * ROWS + tl.arange(0, ROWS), N, GATED)
    offset = None if bias is None else tl.load(bias + n)
    loaded = load_rows(w, scales, channel_scales, W, n, LANES, GATED)
    sums = dot_rows(x, loaded, W, LANES, HOPPER, GATED)
    # The bias is first used here, or the weights' loads would wait for it.
    y = sums * factor + (0.0 if offset is None else offset.to(tl.float32) * factor)
    live = tl.full((1,), 1, tl.int1)
    epilogue(out + tl.arange(0, 1), live, y[None, :], block, N, GATED, CLAMPED=CLAMPED)


@triton.jit
def _gemv(x: tl.tensor, bias: tl.tensor, out: tl.tensor,
          w: tl.tensor, scales: tl.tensor, channel_scales: tl.tensor, W: tl.constexpr,
          N: tl.constexpr, GATED: tl.constexpr, CLAMPED: tl.constexpr, ROWS: tl.constexpr,
          LANES: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    block = tl.program_id(0)
    gemv_block(
        x, out, w, scales, channel_scales, W, block, N, GATED, ROWS, LANES, HOPPER,
        bias=bias, CLAMPED=CLAMPED,
    )  # fmt: skip


def gemv_arguments(weight: Weight) -> WeightArguments:
    """FP8 comes as bytes on every card."""
    return weight_arguments(weight)._replace(w=as_bytes(weight.data))


def gemv(
    x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor, tile: GemvTile, gated: bool,
    clamped: ClampedSwiGLU | None,
) -> None:  # fmt: skip
    device.launch(
        _gemv, (cdiv(weight.rows, tile.rows),), x, bias, out, *gemv_arguments(weight),
        N=out.shape[1], GATED=gated, CLAMPED=clamped, **tile.options(),
    )  # fmt: skip
