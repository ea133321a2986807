"""RMS norm, fused with the residual addition and the sum over a token's experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import await_inputs


def rms_norm_reference(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
) -> Tensor:
    """Normalise `x`, or add it to `residual` in place and normalise that.

    `x` is [tokens, width], or [tokens, parts, width] with the parts still to be summed.
    """
    total = x.float().sum(1) if x.ndim == 3 else x.float()
    if residual is not None:
        total = total + residual
        residual.copy_(total)
    return (total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


@triton.jit
def _rms_norm(x: tl.tensor, weight: tl.tensor, residual: tl.tensor, out: tl.tensor,
              EPS: tl.constexpr, X_ROW: tl.constexpr, PARTS: tl.constexpr, N: tl.constexpr,
              BLOCK: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    token, n = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    gain = tl.load(weight + n, n < N)
    await_inputs(HOPPER)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(x + token * X_ROW + part * N + n, n < N, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + token * N + n, n < N, 0.0).to(tl.float32)
        tl.store(residual + token * N + n, total, n < N)
    scale = tl.rsqrt(tl.sum(total * total) / N + EPS)
    tl.store(out + token * N + n, total * scale * gain.to(tl.float32), n < N)


def rms_norm_triton(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
) -> Tensor:
    width, parts = len(weight), x.shape[1] if x.ndim == 3 else 1
    out, block = x.new_empty(len(x), width), triton.next_power_of_2(width)
    # No two warps may share an element: one could read the residual after the other wrote it.
    warps = min(max(block // 256, 1), 8)
    arguments = (x, weight, residual, out, eps, x.stride(0), parts, width, block)
    device.launch(_rms_norm, (len(x),), *arguments, num_warps=warps)
    return out


rms_norm = device.dispatch(rms_norm_triton, rms_norm_reference)
