"""A product with its own weight for each head: MLA's way to the latent's space and back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait, pdl_launch_dependents
from finback.kernels.gemm.epilogue import epilogue
from finback.kernels.gemm.mainloop import plain_mainloop
from finback.kernels.gemm.tiling import Tile


def head_linear_reference(x: Tensor, weight: Tensor, out: Tensor, count: Tensor) -> None:
    """out[t, h] = weight[h] @ x[t, h], for the first `count` tokens."""
    live = int(count)
    out[:live] = torch.einsum("thk,hnk->thn", x[:live], weight)


@triton.jit
def _head_linear(x: tl.tensor, weight: tl.tensor, out: tl.tensor, count: tl.tensor,
                 X_ROW: tl.constexpr, X_HEAD: tl.constexpr, W_HEAD: tl.constexpr,
                 W_ROW: tl.constexpr, W_STEP: tl.constexpr, HEADS: tl.constexpr, N: tl.constexpr,
                 K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
                 BLOCK_K: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    block, head, tokens = tl.program_id(0), tl.program_id(1), tl.load(count)
    # Wrapped, not clamped: the compiler must see that rows are adjacent in a transposed weight.
    w_rows = weight + head * W_HEAD + (block * BLOCK_N + tl.arange(0, BLOCK_N)) % N * W_ROW
    k, needed = tl.arange(0, BLOCK_K)[None, :], tl.program_id(2) * BLOCK_M < tokens
    if K == BLOCK_K:  # one round, so the weight can arrive while earlier kernels run
        pdl_launch_dependents(HOPPER)
        w = tl.load(w_rows[:, None] + k * W_STEP, needed, 0.0)
    pdl_launch_and_wait(HOPPER)
    if needed:
        m = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M).to(tl.int64)
        x_rows = x + m * X_ROW + head * X_HEAD
        if K == BLOCK_K:
            acc = tl.dot(tl.load(x_rows[:, None] + k, (m < tokens)[:, None], 0.0), tl.trans(w))
        else:
            acc = plain_mainloop(x_rows, m < tokens, w_rows, K, W_STEP, BLOCK_K)
        epilogue(out + (m * HEADS + head) * N, m < tokens, acc, block, N)


def head_tile(tokens: int, depth: int) -> Tile:
    if tokens <= 16:
        depth = min(triton.next_power_of_2(depth), 512)
        return Tile(16, 128 if depth <= 128 else 16, depth, warps=4, stages=1)
    if tokens <= 256:
        return Tile(64, 64, 128, warps=4, stages=4)
    return Tile(64, 128, 64, warps=4, stages=3)


def head_linear_triton(x: Tensor, weight: Tensor, out: Tensor, count: Tensor) -> None:
    heads, width, depth = weight.shape
    tile = head_tile(len(x), depth)
    grid = (triton.cdiv(width, tile.n), heads, triton.cdiv(len(x), tile.m))
    sizes = (*x.stride()[:2], *weight.stride(), heads, width, depth)
    device.launch(_head_linear, grid, x, weight, out, count, *sizes, **tile.options())
