"""silu(gate) * up, for products too large for the kernel that fuses it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import await_inputs


def swiglu_reference(x: Tensor) -> Tensor:
    """`x` is [tokens, 2 * width]: the gate, then the up projection."""
    gate, up = x.float().chunk(2, dim=-1)
    return (torch.nn.functional.silu(gate) * up).to(x.dtype)


@triton.jit
def _swiglu(x: tl.tensor, out: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr,
            HOPPER: tl.constexpr) -> None:  # fmt: skip
    await_inputs(HOPPER)
    token = (tl.program_id(0) // tl.cdiv(N, BLOCK)).to(tl.int64)
    n = tl.program_id(0) % tl.cdiv(N, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + token * 2 * N + n, n < N).to(tl.float32)
    up = tl.load(x + token * 2 * N + N + n, n < N).to(tl.float32)
    tl.store(out + token * N + n, gate * tl.sigmoid(gate) * up, n < N)


def swiglu_triton(x: Tensor) -> Tensor:
    tokens, width, block = x.shape[0], x.shape[1] // 2, 2048
    out = x.new_empty(tokens, width)
    device.launch(_swiglu, (tokens * triton.cdiv(width, block),), x, out, width, block)
    return out
