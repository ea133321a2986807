"""RMS norm, fused with the residual addition, the sum over a token's experts and quantisation.

    x         [tokens, width], or [tokens, terms, width] with the terms still to be summed
    residual  [tokens, width]

A program takes one token. It is bound by memory, or with few tokens by its launch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.quant.fp8 import Activations, QuantizedActivations, store_quantized


class NormOutput(NamedTuple):
    """Room for a norm's result, under the names that the kernels take it by."""

    out: Tensor
    out_fp8: Tensor | None
    scales: Tensor | None
    GROUP: int


def new_norm_output(like: Tensor, width: int, group: int) -> tuple[Activations, NormOutput]:
    """The result as the next layer reads it, and as the kernel writes it.

    One token needs no copy in FP8, as the GEMV reads 16 bits. Batch invariance has no GEMV.
    """
    out = like.new_empty(len(like), width)
    if not group or (len(out) == 1 and not device.batch_invariant):
        return out, NormOutput(out, None, None, 0)
    quantized = QuantizedActivations.beside(out, group)
    return quantized, NormOutput(out, *quantized.arguments(), group)


def rms_norm_reference(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, act_quant_group: int = 0
) -> Tensor:
    """Normalise `x`, or add it to `residual` in place and normalise that.

    Given an `act_quant_group`, the kernel may also write a copy in FP8.
    """
    total = x.float().sum(1) if x.ndim == 3 else x.float()
    if residual is not None:
        total = total + residual
        residual.copy_(total)
    return (total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


@triton.jit
def add_and_normalize(total: tl.tensor, w: tl.tensor, residual: tl.tensor, out: tl.tensor,
                      out_fp8: tl.tensor, scales: tl.tensor, token: tl.tensor, EPS: tl.constexpr,
                      N: tl.constexpr, GROUP: tl.constexpr,
                      HOPPER: tl.constexpr) -> None:  # fmt: skip
    """`total` is one token's input in FP32, and zero past `N`."""
    n = tl.arange(0, total.shape[0])
    if residual is not None:
        total += tl.load(residual + token * N + n, n < N, 0.0).to(tl.float32)
        tl.store(residual + token * N + n, total, n < N)
    inverse_rms = tl.rsqrt(tl.sum(total * total) / N + EPS)
    y = total * inverse_rms * w.to(tl.float32)
    tl.store(out + token * N + n, y, n < N)
    if GROUP:
        tokens = tl.num_programs(0)
        store_quantized(out_fp8, scales, y, token, tokens, 0, N, GROUP, HOPPER, ADJACENT=8)


@triton.jit
def _rms_norm(x: tl.tensor, weight: tl.tensor, residual: tl.tensor, out: tl.tensor,
              out_fp8: tl.tensor, scales: tl.tensor,
              EPS: tl.constexpr, X_STRIDE: tl.constexpr, TERMS: tl.constexpr, N: tl.constexpr,
              GROUP: tl.constexpr, BLOCK: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    n = tl.arange(0, BLOCK)
    w = tl.load(weight + n, n < N, 0.0)
    pdl_launch_and_wait(HOPPER)
    total = tl.zeros((BLOCK,), tl.float32)
    for term in tl.static_range(TERMS):
        total += tl.load(x + token * X_STRIDE + term * N + n, n < N, 0.0).to(tl.float32)
    add_and_normalize(total, w, residual, out, out_fp8, scales, token, EPS, N, GROUP, HOPPER)


def choose_norm_block(width: int) -> tuple[int, int]:
    """The block that holds a token, and its warps."""
    block = triton.next_power_of_2(width)
    # No two warps may share an element: one could read the residual after the other wrote it.
    return block, min(max(block // 256, 1), 8 if block <= 4096 else 16)


def rms_norm_triton(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, act_quant_group: int = 0
) -> Activations:
    width = len(weight)
    block, warps = choose_norm_block(width)
    result, output = new_norm_output(x, width, act_quant_group)
    device.launch(
        _rms_norm, (len(x),), x, weight, residual, **output._asdict(),
        EPS=eps, X_STRIDE=x.stride(0), TERMS=x.shape[1] if x.ndim == 3 else 1, N=width,
        BLOCK=block, num_warps=warps,
    )  # fmt: skip
    return result


rms_norm = device.dispatch(rms_norm_triton, rms_norm_reference)
