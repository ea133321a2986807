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
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.gemm.mainloop import wait_wgmma
from finback.kernels.norm import add_and_normalize, choose_norm_block, rms_norm_reference
from finback.kernels.quant.fp8 import Activations, QuantizedActivations

SUMS = tl.constexpr(32)
BLOCK_K = 32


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


@triton.jit(do_not_specialize=["tokens"])
def _update_streams(x: tl.tensor, streams: tl.tensor, mixing: tl.tensor, fn: tl.tensor,
                    out: tl.tensor, sums: tl.tensor, tokens: tl.tensor,
                    X_STRIDE: tl.constexpr, TERMS: tl.constexpr, STREAMS: tl.constexpr,
                    N: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, BLOCK_M: tl.constexpr,
                    BLOCK_K: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Grid: tiles of tokens, then splits of SPAN channels."""
    m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    row = tl.arange(0, SUMS)[None, :]
    acc = tl.zeros((BLOCK_M, SUMS), tl.float32)
    squares = tl.zeros((BLOCK_M,), tl.float32)
    pdl_launch_and_wait(HOPPER)
    factors = ()  # type: tuple
    for cell in tl.static_range((1 + STREAMS) * STREAMS):
        factors += (tl.load(mixing + m * ((1 + STREAMS) * STREAMS) + cell, m < tokens, 0.0),)
    for first in range(0, SPAN, BLOCK_K):
        k = tl.program_id(1) * SPAN + first + tl.arange(0, BLOCK_K)
        live = (m < tokens) & (k < N)[None, :]
        y = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
        for term in tl.static_range(TERMS):
            y += tl.load(x + m * X_STRIDE + term * N + k[None, :], live, 0.0).to(tl.float32)
        places = m * (STREAMS * N) + k[None, :]
        sources = (y,)  # type: tuple
        for i in tl.static_range(STREAMS):
            sources += (tl.load(streams + places + i * N, live, 0.0).to(tl.float32),)
        for j in tl.static_range(STREAMS):
            stream = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
            for i in tl.static_range(1 + STREAMS):
                stream += sources[i] * factors[i * STREAMS + j]
            stored = stream.to(out.dtype.element_ty)
            tl.store(out + places + j * N, stored, live)
            stream = stored.to(tl.float32)
            squares += tl.sum(stream * stream, 1)
            w_places = fn + row * (STREAMS * N) + j * N + k[:, None]
            acc = tl.dot(stream, tl.load(w_places, (row < ROWS) & (k < N)[:, None], 0.0), acc)
        acc = wait_wgmma(acc)
    acc = tl.where(row == SUMS - 1, squares[:, None], acc)
    tl.store(sums + (m * tl.num_programs(1) + tl.program_id(1)) * SUMS + row, acc, m < tokens)


def _choose_span(tokens: int, width: int) -> int:
    """A program's channels. The fewer the tokens, the more programs must share the width."""
    splits = 64 if tokens <= 512 else 16 if tokens <= 2048 else 4
    return cdiv(width, splits * BLOCK_K) * BLOCK_K


def update_streams_triton(
    x: Tensor, streams: Tensor, mixing: Tensor, fn: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, num_streams, width = streams.shape
    span = _choose_span(tokens, width)
    splits = cdiv(width, span)
    # With fewer rows than 16 for each warp, the warps repeat each other's work.
    block_m = 16 if tokens <= 64 else 64
    out = torch.empty_like(streams)
    sums = fn.new_empty(tokens, splits, SUMS.value)
    device.launch(
        _update_streams, (cdiv(tokens, block_m), splits), x, streams, mixing, fn, out, sums, tokens,
        X_STRIDE=x.stride(0), TERMS=x.shape[1] if x.ndim == 3 else 1, STREAMS=num_streams,
        N=width, ROWS=len(fn), SPAN=span, BLOCK_M=block_m, BLOCK_K=BLOCK_K,
        num_stages=3,
    )  # fmt: skip
    return out, sums


@triton.jit
def _total(sums: tl.tensor, columns: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """Of these columns, over a token's splits."""
    split = tl.arange(0, triton.next_power_of_2(SPLITS))[:, None]
    return tl.sum(tl.load(sums + split * SUMS + columns[None, :], split < SPLITS, 0.0), 0)


@triton.jit
def _logits(sums: tl.tensor, base: tl.tensor, scale: tl.tensor, rows: tl.tensor,
            inverse_rms: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:  # fmt: skip
    return _total(sums, rows, SPLITS) * inverse_rms * tl.load(scale) + tl.load(base + rows)


@triton.jit
def _sinkhorn(logits: tl.tensor, ITERS: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    b = tl.exp(logits - tl.max(logits, 1)[:, None])
    b = b / tl.sum(b, 1)[:, None] + EPS
    b /= tl.sum(b, 0)[None, :] + EPS
    for _ in range(ITERS - 1):
        b /= tl.sum(b, 1)[:, None] + EPS
        b /= tl.sum(b, 0)[None, :] + EPS
    return b


@triton.jit
def _collapse_and_norm(streams: tl.tensor, sums: tl.tensor, base: tl.tensor, scale: tl.tensor,
                       weight: tl.tensor, mixing: tl.tensor, out: tl.tensor, out_fp8: tl.tensor,
                       scales: tl.tensor, late_pre: tl.tensor, EPS: tl.constexpr,
                       HC_EPS: tl.constexpr, ITERS: tl.constexpr, STREAMS: tl.constexpr,
                       SPLITS: tl.constexpr, N: tl.constexpr, GROUP: tl.constexpr,
                       BLOCK: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """A token has two programs, so that its norm does not wait for Sinkhorn's iterations."""
    token = tl.program_id(0).to(tl.int64)
    sums += token * (SPLITS * SUMS)
    stream = tl.arange(0, STREAMS)
    pdl_launch_and_wait(HOPPER)
    squares = tl.sum(_total(sums, tl.full((1,), SUMS - 1, tl.int32), SPLITS))
    inverse_rms = tl.rsqrt(squares / (STREAMS * N) + EPS)
    if tl.program_id(1) == 0:
        n = tl.arange(0, BLOCK)
        pre = tl.sigmoid(_logits(sums, base, scale, stream, inverse_rms, SPLITS)) + HC_EPS
        if late_pre is not None:
            places = late_pre + token * STREAMS + stream
            last_pre = tl.load(places)
            tl.debug_barrier()  # every warp reads it
            tl.store(places, pre)
            pre = last_pre
        total = tl.zeros((BLOCK,), tl.float32)
        for i in tl.static_range(STREAMS):
            values = tl.load(streams + (token * STREAMS + i) * N + n, n < N, 0.0)
            total += values.to(tl.float32) * tl.sum(tl.where(stream == i, pre, 0.0))
        w = tl.load(weight + n, n < N, 0.0)
        add_and_normalize(total, w, None, out, out_fp8, scales, token, EPS, N, GROUP, HOPPER)
    elif mixing is not None:
        factors = mixing + token * ((1 + STREAMS) * STREAMS)
        post = _logits(sums, base, scale + 1, STREAMS + stream, inverse_rms, SPLITS)
        tl.store(factors + stream, 2 * tl.sigmoid(post))
        cell = tl.arange(0, STREAMS * STREAMS)
        b = _logits(sums, base, scale + 2, 2 * STREAMS + cell, inverse_rms, SPLITS)
        b = _sinkhorn(tl.reshape(b, (STREAMS, STREAMS)), ITERS, HC_EPS)
        tl.store(factors + STREAMS + cell, tl.reshape(b, cell.shape))


def collapse_and_norm_triton(
    streams: Tensor, sums: Tensor, weights: HyperWeights, config: HyperConfig,
    norm_weight: Tensor, eps: float, act_quant_group: int = 0, late_pre: Tensor | None = None,
) -> tuple[Activations, Tensor | None]:  # fmt: skip
    tokens, n, width = streams.shape
    block, warps = choose_norm_block(width)
    out = streams.new_empty(tokens, width)
    quantized = QuantizedActivations.beside(out, act_quant_group) if act_quant_group else None
    mixing = sums.new_empty(tokens, 1 + n, n) if len(weights.base) > n else None
    device.launch(
        _collapse_and_norm, (tokens, 1 if mixing is None else 2),
        streams, sums, weights.base, weights.scale, norm_weight, mixing, out,
        *(quantized.arguments() if quantized else (None, None)), late_pre,
        EPS=eps, HC_EPS=config.eps, ITERS=config.sinkhorn_iters, STREAMS=n, SPLITS=sums.shape[1],
        N=width, GROUP=act_quant_group, BLOCK=block, num_warps=warps,
    )  # fmt: skip
    return quantized or out, mixing


update_streams = device.dispatch(update_streams_triton, update_streams_reference)
collapse_and_norm = device.dispatch(collapse_and_norm_triton, collapse_and_norm_reference)
