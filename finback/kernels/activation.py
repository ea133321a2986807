"""silu(gate) * up, for products too large for the kernel that fuses it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.quant.fp8 import Activations, QuantizedActivations, row_block, store_rounded


def swiglu_reference(x: Tensor) -> Tensor:
    """`x` is [tokens, 2 * width]: the gate, then the up projection."""
    gate, up = x.float().chunk(2, dim=-1)
    return (torch.nn.functional.silu(gate) * up).to(x.dtype)


@triton.jit(do_not_specialize=["tokens"])
def _swiglu(x: tl.tensor, out: tl.tensor, scales: tl.tensor, tokens: tl.tensor, N: tl.constexpr,
            GROUP: tl.constexpr, BLOCK: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    pdl_launch_and_wait(HOPPER)
    token = (tl.program_id(0) // tl.cdiv(N, BLOCK)).to(tl.int64)
    first = tl.program_id(0) % tl.cdiv(N, BLOCK) * BLOCK
    n = first + tl.arange(0, BLOCK)
    gate = tl.load(x + token * 2 * N + n, n < N, 0.0).to(tl.float32)
    y = gate * tl.sigmoid(gate) * tl.load(x + token * 2 * N + N + n, n < N, 0.0).to(tl.float32)
    if GROUP:
        store_rounded(out, scales, y, token, tokens, first, N, GROUP, HOPPER)
    else:
        tl.store(out + token * N + n, y, n < N)


def swiglu_triton(x: Tensor, group: int = 0) -> Activations:
    """With a `group` it writes only the copy in FP8: the plain values are left unset."""
    tokens, width = x.shape[0], x.shape[1] // 2
    out, (block, warps) = x.new_empty(tokens, width), row_block(width, group)
    rounded = QuantizedActivations.room_for(out, group) if group else None
    arguments = (x, *(rounded.arguments() if rounded else (out, None)), tokens, width, group, block)
    device.launch(_swiglu, (tokens * triton.cdiv(width, block),), *arguments, num_warps=warps)
    return rounded or out
