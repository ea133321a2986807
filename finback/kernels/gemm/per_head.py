"""A batched GEMM with a weight for each head: MLA's way into the latent space and back.

    x       [tokens, heads, k]
    weight  [heads, n, k], which may be a transposed view
    out     [tokens, heads, n]

The weights are small, so with few tokens the time is the launch's and one read of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait, pdl_launch_dependents
from finback.kernels.gemm.epilogue import epilogue
from finback.kernels.gemm.mainloop import plain_mainloop
from finback.kernels.gemm.tiling import choose_per_head_tile


def head_linear_reference(x: Tensor, weight: Tensor, out: Tensor, num_tokens: Tensor) -> None:
    """out[t, h] = weight[h] @ x[t, h], for the first `num_tokens` tokens."""
    live = int(num_tokens)
    out[:live] = torch.einsum("thk,hnk->thn", x[:live], weight)


@triton.jit
def _head_linear(x: tl.tensor, weight: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
                 X_STRIDE: tl.constexpr, X_HEAD_STRIDE: tl.constexpr, W_HEAD_STRIDE: tl.constexpr,
                 W_N_STRIDE: tl.constexpr, W_K_STRIDE: tl.constexpr,
                 HEADS: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
                 BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
                 HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Grid: blocks of columns, heads, tiles of tokens."""
    block = tl.program_id(0)
    head = tl.program_id(1)
    tokens = tl.load(num_tokens)
    w_head = weight + head * W_HEAD_STRIDE
    # Wrapped, not clamped: the compiler must see that rows are adjacent in a transposed weight.
    w_rows = w_head + (block * BLOCK_N + tl.arange(0, BLOCK_N)) % N * W_N_STRIDE
    k = tl.arange(0, BLOCK_K)[None, :]
    has_tokens = tl.program_id(2) * BLOCK_M < tokens
    if K == BLOCK_K:  # one iteration, so the weight can arrive while earlier kernels run
        pdl_launch_dependents(HOPPER)
        w = tl.load(w_rows[:, None] + k * W_K_STRIDE, has_tokens, 0.0)
    pdl_launch_and_wait(HOPPER)
    if has_tokens:
        m = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M).to(tl.int64)
        x_rows = x + m * X_STRIDE + head * X_HEAD_STRIDE
        if K == BLOCK_K:
            acc = tl.dot(tl.load(x_rows[:, None] + k, (m < tokens)[:, None], 0.0), tl.trans(w))
        else:
            acc = plain_mainloop(x_rows, m < tokens, w_rows, K, BLOCK_K, W_K_STRIDE=W_K_STRIDE)
        epilogue(out + (m * HEADS + head) * N, m < tokens, acc, block, N)


def head_linear_triton(x: Tensor, weight: Tensor, out: Tensor, num_tokens: Tensor) -> None:
    heads, n, k = weight.shape
    tile = choose_per_head_tile(len(x), k)
    device.launch(
        _head_linear, (cdiv(n, tile.n), heads, cdiv(len(x), tile.m)), x, weight, out, num_tokens,
        X_STRIDE=x.stride(0), X_HEAD_STRIDE=x.stride(1), W_HEAD_STRIDE=weight.stride(0),
        W_N_STRIDE=weight.stride(1), W_K_STRIDE=weight.stride(2), HEADS=heads, N=n, K=k,
        **tile.options(),
    )  # fmt: skip
