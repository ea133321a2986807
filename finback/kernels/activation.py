"""The gated activation of every MLP: SwiGLU, which is silu(gate) * up, or its clamped form.

Our GEMM kernels apply `gated_activation` in their epilogues. The kernel here follows cuBLAS, and
is bound by memory. It takes [tokens, 2 * width], the gate first, and gives [tokens, width].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.config.mlp import ClampedSwiGLU
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.quant.fp8 import (
    Activations,
    QuantizedActivations,
    choose_row_block,
    store_quantized,
)


def swiglu_reference(x: Tensor, clamped: ClampedSwiGLU | None = None) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    if clamped:
        gate = gate.clamp(max=clamped.limit)
        up = up.clamp(-clamped.limit, clamped.limit)
        return (gate * (clamped.alpha * gate).sigmoid() * (up + clamped.up_offset)).to(x.dtype)
    return (torch.nn.functional.silu(gate) * up).to(x.dtype)


@triton.jit
def gated_activation(gate: tl.tensor, up: tl.tensor, CLAMPED: tl.constexpr = None) -> tl.tensor:
    if CLAMPED is None:
        return gate * tl.sigmoid(gate) * up
    else:
        gate = tl.minimum(gate, CLAMPED.limit)
        up = tl.maximum(tl.minimum(up, CLAMPED.limit), -CLAMPED.limit)
        return gate * tl.sigmoid(gate * CLAMPED.alpha) * (up + CLAMPED.up_offset)


@triton.jit(do_not_specialize=["tokens"])
def _swiglu(x: tl.tensor, out: tl.tensor, scales: tl.tensor, tokens: tl.tensor, N: tl.constexpr,
            CLAMPED: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
            HOPPER: tl.constexpr) -> None:  # fmt: skip
    pdl_launch_and_wait(HOPPER)
    token = (tl.program_id(0) // tl.cdiv(N, BLOCK)).to(tl.int64)
    first = tl.program_id(0) % tl.cdiv(N, BLOCK) * BLOCK
    n = first + tl.arange(0, BLOCK)
    gate = tl.load(x + token * 2 * N + n, n < N, 0.0).to(tl.float32)
    up = tl.load(x + token * 2 * N + N + n, n < N, 0.0).to(tl.float32)
    y = gated_activation(gate, up, CLAMPED)
    if GROUP:
        store_quantized(out, scales, y, token, tokens, first, N, GROUP, HOPPER)
    else:
        tl.store(out + token * N + n, y, n < N)


def swiglu_triton(
    x: Tensor, act_quant_group: int = 0, clamped: ClampedSwiGLU | None = None
) -> Activations:
    """With an `act_quant_group` it writes only FP8."""
    tokens = x.shape[0]
    width = x.shape[1] // 2
    out: Activations
    targets: tuple[Tensor, Tensor | None]
    if act_quant_group:
        out = QuantizedActivations.empty(x, (tokens, width), act_quant_group)
        targets = out.arguments()
    else:
        out = x.new_empty(tokens, width)
        targets = (out, None)
    block, warps = choose_row_block(width, act_quant_group)
    device.launch(
        _swiglu, (tokens * cdiv(width, block),), x, *targets, tokens,
        N=width, CLAMPED=clamped, GROUP=act_quant_group, BLOCK=block, num_warps=warps,
    )  # fmt: skip
    return out
