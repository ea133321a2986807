"""RMS norm, fused with the residual addition and the sum over a token's experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.quant.fp8 import Activations, QuantizedActivations, store_rounded


def rms_norm_reference(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, group: int = 0
) -> Tensor:
    """Normalise `x`, or add it to `residual` in place and normalise that.

    `x` is [tokens, width], or [tokens, parts, width] with the parts still to be summed. Given
    a `group`, the kernel adds a copy in FP8.
    """
    total = x.float().sum(1) if x.ndim == 3 else x.float()
    if residual is not None:
        total = total + residual
        residual.copy_(total)
    return (total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


@triton.jit
def _rms_norm(x: tl.tensor, weight: tl.tensor, residual: tl.tensor, out: tl.tensor,
              data: tl.tensor, scales: tl.tensor, EPS: tl.constexpr, X_ROW: tl.constexpr,
              PARTS: tl.constexpr, N: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
              HOPPER: tl.constexpr) -> None:  # fmt: skip
    token, n = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    gain = tl.load(weight + n, n < N, 0.0)
    pdl_launch_and_wait(HOPPER)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(x + token * X_ROW + part * N + n, n < N, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + token * N + n, n < N, 0.0).to(tl.float32)
        tl.store(residual + token * N + n, total, n < N)
    scale = tl.rsqrt(tl.sum(total * total) / N + EPS)
    y = total * scale * gain.to(tl.float32)
    tl.store(out + token * N + n, y, n < N)
    if GROUP:
        store_rounded(data, scales, y, token, tl.num_programs(0), 0, N, GROUP, HOPPER)


def rms_norm_triton(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, group: int = 0
) -> Activations:
    width, parts = len(weight), x.shape[1] if x.ndim == 3 else 1
    out, block = x.new_empty(len(x), width), triton.next_power_of_2(width)
    # No two warps may share an element: one could read the residual after the other wrote it.
    warps = min(max(block // 256, 1), 8 if block <= 4096 else 16)
    rounded = QuantizedActivations.room_for(out, group) if group else None
    tensors = (x, weight, residual, out, *(rounded.arguments() if rounded else (None, None)))
    sizes = (x.stride(0), parts, width, group, block)
    device.launch(_rms_norm, (len(x),), *tensors, eps, *sizes, num_warps=warps)
    return rounded or out


rms_norm = device.dispatch(rms_norm_triton, rms_norm_reference)
