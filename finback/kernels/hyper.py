"""Hyper-connections, in two launches between one block and the next. `layers.hyper` has the idea.

    x        [tokens, width], or [tokens, terms, width] with the terms still to be summed
    streams  [tokens, streams, width]
    mixing   [tokens, 1 + streams, streams] in float32: post, then B
    sums     [tokens, splits, SUMS] in float32: parts of fn . X, and in the last column of X . X

With m = fn . RMS(X) cut in three, and each part scaled and shifted:

    pre = sigmoid(m) + eps      post = 2 sigmoid(m)      B = Sinkhorn(softmax of each row of m)

The first launch writes the new streams and projects them, so it reads them only once. It is bound
by memory, and with few tokens by reading the 1.5 MB of `fn`, which is why programs split the width.
It multiplies in TF32. The second sums the streams by `pre` and normalises that.

Given a `late_pre` of [tokens, streams], it sums by that, and leaves its own `pre` in its place.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.config.model import HyperConfig
from finback.kernels import device
from finback.kernels.device import INTERPRETED, pdl_launch_and_wait, prefetch_lines
from finback.kernels.gemm.mainloop import wait_wgmma
from finback.kernels.norm import (
    add_and_normalize,
    choose_norm_block,
    new_norm_output,
    rms_norm_reference,
)
from finback.kernels.quant.fp8 import Activations

SUMS = tl.constexpr(32)
MIXED_SPLITS = 128  # of `sums`, over all the tokens that one program mixes for


class HyperWeights(NamedTuple):
    """In float32. Before the final norm they have only `pre`'s rows."""

    fn: Tensor  # [rows, streams * width]: pre's, post's, then B's by row
    base: Tensor  # [rows]
    scale: Tensor  # one for each of the three parts


def update_streams_reference(
    x: Tensor, streams: Tensor, mixing: Tensor, fn: Tensor
) -> tuple[Tensor, Tensor]:
    """The new streams, and their sums."""
    y = x.float().sum(1) if x.ndim == 3 else x.float()
    updated = (mixing.mT @ torch.cat([y[:, None], streams.float()], dim=1)).to(streams.dtype)
    flat = updated.flatten(1).float()
    sums = flat.new_zeros(len(flat), 1, SUMS.value)
    sums[:, 0, : len(fn)] = flat @ fn.T
    sums[:, 0, -1] = flat.square().sum(1)
    return updated, sums


def collapse_and_norm_reference(
    streams: Tensor, sums: Tensor, weights: HyperWeights, config: HyperConfig,
    norm_weight: Tensor, eps: float, act_quant_group: int = 0, late_pre: Tensor | None = None,
) -> tuple[Activations, Tensor | None]:  # fmt: skip
    """The next block's input, and the mixing for its output if `weights` has those rows."""
    _, n, width = streams.shape
    totals = sums.sum(1)
    m = totals[:, : len(weights.base)] * torch.rsqrt(totals[:, -1:] / (n * width) + eps)

    def logits(part: int, rows: slice) -> Tensor:
        return m[:, rows] * weights.scale[part] + weights.base[rows]

    pre = logits(0, slice(n)).sigmoid() + config.eps
    collapsed = ((pre if late_pre is None else late_pre)[..., None] * streams).sum(1)
    if late_pre is not None:
        late_pre.copy_(pre)
    normed = rms_norm_reference(collapsed, norm_weight, eps).to(streams.dtype)
    if len(weights.base) == n:
        return normed, None
    post = 2 * logits(1, slice(n, 2 * n)).sigmoid()
    b = logits(2, slice(2 * n, None)).unflatten(1, (n, n)).softmax(2) + config.eps
    b = b / (b.sum(1, keepdim=True) + config.eps)
    for _ in range(config.sinkhorn_iters - 1):
        b = b / (b.sum(2, keepdim=True) + config.eps)
        b = b / (b.sum(1, keepdim=True) + config.eps)
    return normed, torch.cat([post[:, None], b], dim=1)


@triton.jit
def _computed_once(x: tl.tensor) -> tl.tensor:
    """Or Triton would compute these 16-bit values again, in the layout of the dot's operand."""
    if not INTERPRETED:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, pack=2)
    return x


@triton.jit(do_not_specialize=["tokens"])
def _update_streams(x: tl.tensor, streams: tl.tensor, mixing: tl.tensor, fn: tl.tensor,
                    out: tl.tensor, sums: tl.tensor, tokens: tl.tensor,
                    X_STRIDE: tl.constexpr, TERMS: tl.constexpr, STREAMS: tl.constexpr,
                    N: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, OWN: tl.constexpr,
                    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, HOPPER: tl.constexpr
                    ) -> None:  # fmt: skip
    """Grid: splits, then tiles of tokens. A split writes SPAN channels of OWN streams."""
    m = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    first_stream = tl.program_id(0) % (STREAMS // OWN) * OWN
    start = tl.program_id(0) // (STREAMS // OWN) * SPAN
    row = tl.arange(0, SUMS)[None, :]
    fn += row * (STREAMS * N) + first_stream * N
    if HOPPER:  # the first block of `fn`, while the kernel before still runs
        line = start + tl.arange(0, BLOCK_K // 32)[:, None] * 32
        prefetch_lines(fn + line, (row < ROWS) & (line < N) & (tl.program_id(1) == 0))
    pdl_launch_and_wait(HOPPER)
    mixing += first_stream
    factors = ()  # type: tuple
    for cell in tl.static_range((1 + STREAMS) * OWN):
        place = m * ((1 + STREAMS) * STREAMS) + cell // OWN * STREAMS + cell % OWN
        factors += (tl.load(mixing + place, m < tokens, 0.0),)
    acc = tl.zeros((BLOCK_M, SUMS), tl.float32)
    squares = tl.zeros((BLOCK_M,), tl.float32)
    for first in range(0, SPAN, BLOCK_K):
        k = start + first + tl.arange(0, BLOCK_K)
        live = (m < tokens) & (k < N)[None, :]
        y = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
        for term in tl.static_range(TERMS):
            y += tl.load(x + m * X_STRIDE + term * N + k[None, :], live, 0.0).to(tl.float32)
        places = m * (STREAMS * N) + k[None, :]
        sources = (y,)  # type: tuple
        for i in tl.static_range(STREAMS):
            sources += (tl.load(streams + places + i * N, live, 0.0).to(tl.float32),)
        for j in tl.static_range(OWN):
            w = tl.load(fn + j * N + k[:, None], (row < ROWS) & (k < N)[:, None], 0.0)
            stream = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
            for i in tl.static_range(1 + STREAMS):
                stream += sources[i] * factors[i * OWN + j]
            stored = stream.to(out.dtype.element_ty)
            tl.store(out + places + (first_stream + j) * N, stored, live)
            stream = _computed_once(stored).to(tl.float32)
            squares += tl.sum(stream * stream, 1)
            acc = tl.dot(stream, w, acc)
        acc = wait_wgmma(acc)
    acc = tl.where(row == SUMS - 1, squares[:, None], acc)
    tl.store(sums + (m * tl.num_programs(0) + tl.program_id(0)) * SUMS + row, acc, m < tokens)


class StreamsTile(NamedTuple):
    tokens: int
    block: int  # channels in one iteration
    spans: int  # the most that the width is cut into
    warps: int
    stages: int
    splits_streams: bool = False  # whether each new stream has programs of its own
    registers: int | None = None


def choose_streams_tile(tokens: int) -> StreamsTile:
    """The fewer the tokens, the more programs must share each."""
    if tokens <= 64:
        height = 16 if tokens <= 16 else 32
        # Without a count of registers, ptxas saves some by serialising the loads.
        return StreamsTile(height, 128, 64, warps=8, stages=1, splits_streams=True, registers=128)
    if tokens <= 512:
        return StreamsTile(64, 32, spans=64, warps=4, stages=3)
    spans = 16 if tokens <= 2048 else 4
    if device.card().hopper:  # its shared memory has room for whole cache lines
        return StreamsTile(64, 64, spans, warps=8, stages=3)
    return StreamsTile(64, 32, spans, warps=4, stages=3)


def update_streams_triton(
    x: Tensor, streams: Tensor, mixing: Tensor, fn: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, num_streams, width = streams.shape
    tile = choose_streams_tile(tokens)
    span = cdiv(width, tile.spans * tile.block) * tile.block
    own = 1 if tile.splits_streams else num_streams
    splits = cdiv(width, span) * num_streams // own
    out = torch.empty_like(streams)
    sums = fn.new_empty(tokens, splits, SUMS.value)
    device.launch(
        _update_streams, (splits, cdiv(tokens, tile.tokens)),
        x, streams, mixing, fn, out, sums, tokens,
        X_STRIDE=x.stride(0), TERMS=x.shape[1] if x.ndim == 3 else 1, STREAMS=num_streams,
        N=width, ROWS=len(fn), SPAN=span, OWN=own, BLOCK_M=tile.tokens, BLOCK_K=tile.block,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers,
    )  # fmt: skip
    return out, sums


@triton.jit
def _load_sums(sums: tl.tensor, tokens: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """These tokens' parts, as [tokens, splits, SUMS]."""
    split = tl.arange(0, triton.next_power_of_2(SPLITS))[None, :, None]
    places = (tokens[:, None, None] * SPLITS + split) * SUMS + tl.arange(0, SUMS)[None, None, :]
    return tl.load(sums + places, split < SPLITS, 0.0)


@triton.jit
def _logits(parts: tl.tensor, scale: tl.tensor, base: tl.tensor, COUNT: tl.constexpr,
            EPS: tl.constexpr) -> tl.tensor:  # fmt: skip
    """[tokens, SUMS], for all rows of `fn`. COUNT is how many values a token's streams have."""
    totals = tl.sum(parts, 1)
    squares = tl.sum(tl.where(tl.arange(0, SUMS)[None, :] == SUMS - 1, totals, 0.0), 1)
    return totals * tl.rsqrt(squares / COUNT + EPS)[:, None] * scale + base


@triton.jit
def _sinkhorn(logits: tl.tensor, live: tl.tensor, ITERS: tl.constexpr, EPS: tl.constexpr
              ) -> tl.tensor:  # fmt: skip
    """Of each token's rows that are `live`."""
    b = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    b = tl.where(live, b / tl.sum(b, 2, keep_dims=True) + EPS, 0.0)
    b /= tl.sum(b, 1, keep_dims=True) + EPS
    for _ in range(ITERS - 1):
        b /= tl.sum(b, 2, keep_dims=True) + tl.where(live, EPS, 1.0)
        b /= tl.sum(b, 1, keep_dims=True) + EPS
    return b


@triton.jit
def _collapse_and_norm(streams: tl.tensor, sums: tl.tensor, base: tl.tensor, scale: tl.tensor,
                       weight: tl.tensor, mixing: tl.tensor, late_pre: tl.tensor, out: tl.tensor,
                       out_fp8: tl.tensor, scales: tl.tensor, EPS: tl.constexpr,
                       HC_EPS: tl.constexpr, ITERS: tl.constexpr, STREAMS: tl.constexpr,
                       ROWS: tl.constexpr, SPLITS: tl.constexpr, MIXED: tl.constexpr,
                       N: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
                       HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Grid: tokens, then the norm and the mixing, so that no norm waits for Sinkhorn's iterations.

    One program mixes for MIXED tokens. Each starts all of its loads before it uses any.
    """
    token = tl.program_id(0).to(tl.int64)
    row = tl.arange(0, SUMS)[None, :]
    row_scale = tl.load(scale + tl.minimum(row // STREAMS, 2), row < ROWS, 0.0)
    row_base = tl.load(base + row, row < ROWS, 0.0)
    if tl.program_id(1) == 0:
        n = tl.arange(0, BLOCK)
        w = tl.load(weight + n, n < N, 0.0)
        pdl_launch_and_wait(HOPPER)
        parts = _load_sums(sums, token + tl.arange(0, 1), SPLITS)
        values = ()  # type: tuple
        for i in tl.static_range(STREAMS):
            values += (tl.load(streams + (token * STREAMS + i) * N + n, n < N, 0.0),)
        if late_pre is not None:
            last_pre = tl.load(late_pre + token * STREAMS + row, row < STREAMS, 0.0)
        pre = tl.sigmoid(_logits(parts, row_scale, row_base, STREAMS * N, EPS)) + HC_EPS
        if late_pre is not None:
            tl.debug_barrier()  # every warp reads it
            tl.store(late_pre + token * STREAMS + row, pre, row < STREAMS)
            pre = last_pre
        total = tl.zeros((BLOCK,), tl.float32)
        for i in tl.static_range(STREAMS):
            total += values[i].to(tl.float32) * tl.sum(tl.sum(tl.where(row == i, pre, 0.0), 1))
        add_and_normalize(total, w, None, out, out_fp8, scales, token, EPS, N, GROUP, HOPPER)
    elif mixing is not None and token * MIXED < tl.num_programs(0):
        tokens = tl.minimum(token * MIXED + tl.arange(0, MIXED), tl.num_programs(0) - 1)
        pdl_launch_and_wait(HOPPER)
        logits = _logits(_load_sums(sums, tokens, SPLITS), row_scale, row_base, STREAMS * N, EPS)
        logits = tl.reshape(logits, (MIXED, SUMS // STREAMS, STREAMS))
        part = tl.arange(0, SUMS // STREAMS)[None, :, None]  # pre, post, then B's rows
        b = _sinkhorn(logits, (part >= 2) & (part < 2 + STREAMS), ITERS, HC_EPS)
        factors = tl.reshape(tl.where(part == 1, 2 * tl.sigmoid(logits), b), (MIXED, SUMS))
        places = mixing + tokens[:, None] * (ROWS - STREAMS) + (row - STREAMS)
        tl.store(places, factors, (row >= STREAMS) & (row < ROWS))


def collapse_and_norm_triton(
    streams: Tensor, sums: Tensor, weights: HyperWeights, config: HyperConfig,
    norm_weight: Tensor, eps: float, act_quant_group: int = 0, late_pre: Tensor | None = None,
) -> tuple[Activations, Tensor | None]:  # fmt: skip
    tokens, n, width = streams.shape
    block, warps = choose_norm_block(width)
    result, output = new_norm_output(streams, width, act_quant_group)
    mixing = sums.new_empty(tokens, 1 + n, n) if len(weights.base) > n else None
    splits = sums.shape[1]
    mixed = max(MIXED_SPLITS // triton.next_power_of_2(splits), 1)
    device.launch(
        _collapse_and_norm, (tokens, 1 if mixing is None else 2),
        streams, sums, weights.base, weights.scale, norm_weight, mixing, late_pre,
        **output._asdict(),
        EPS=eps, HC_EPS=config.eps, ITERS=config.sinkhorn_iters, STREAMS=n, SPLITS=splits,
        MIXED=mixed, ROWS=len(weights.base), N=width, BLOCK=block, num_warps=warps,
        maxnreg=64,  # without it, ptxas saves registers by serialising the loads
    )  # fmt: skip
    return result, mixing


update_streams = device.dispatch(update_streams_triton, update_streams_reference)
collapse_and_norm = device.dispatch(collapse_and_norm_triton, collapse_and_norm_reference)
