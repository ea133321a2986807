"""A batched GEMM with a weight for each head: MLA's way into the latent space and back.

    x       [tokens, heads, k]
    weight  [heads, n, k], which may be a transposed view
    out     [tokens, heads, n]

The weights are small, so with few tokens the time is the launch's and one read of them.
"""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class HeadLayout:
    """The shapes and strides that a kernel is compiled for. It calls them `L`."""

    heads: int
    n: int
    k: int
    w_head_stride: int
    w_n_stride: int
    w_k_stride: int
    x_stride: int
    x_head_stride: int


def head_layout(x: Tensor, weight: Tensor) -> HeadLayout:
    return HeadLayout(*weight.shape, *weight.stride(), *x.stride()[:2])


@triton.jit
def head_block(x: tl.tensor, weight: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
               L: tl.constexpr, block: tl.tensor, head: tl.tensor, first_token: tl.tensor,
               BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
               HOPPER: tl.constexpr) -> None:  # fmt: skip
    """One block of a head's columns, for one tile of tokens."""
    tokens = tl.load(num_tokens)
    w_head = weight + head * L.w_head_stride
    # Wrapped, not clamped: the compiler must see that rows are adjacent in a transposed weight.
    w_rows = w_head + (block * BLOCK_N + tl.arange(0, BLOCK_N)) % L.n * L.w_n_stride
    k = tl.arange(0, BLOCK_K)[None, :]
    has_tokens = first_token < tokens
    if L.k == BLOCK_K:  # one iteration, so the weight can arrive while earlier kernels run
        pdl_launch_dependents(HOPPER)
        w = tl.load(w_rows[:, None] + k * L.w_k_stride, has_tokens, 0.0)
    pdl_launch_and_wait(HOPPER)
    if has_tokens:
        m = first_token + tl.arange(0, BLOCK_M).to(tl.int64)
        x_rows = x + m * L.x_stride + head * L.x_head_stride
        if L.k == BLOCK_K:
            acc = tl.dot(tl.load(x_rows[:, None] + k, (m < tokens)[:, None], 0.0), tl.trans(w))
        else:
            acc = plain_mainloop(x_rows, m < tokens, w_rows, L.k, BLOCK_K, W_K_STRIDE=L.w_k_stride)
        epilogue(out + (m * L.heads + head) * L.n, m < tokens, acc, block, L.n)


@triton.jit
def _head_linear(x: tl.tensor, weight: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
                 L: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
                 BLOCK_K: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Grid: blocks of columns, heads, tiles of tokens."""
    head_block(x, weight, out, num_tokens, L, tl.program_id(0), tl.program_id(1),
               tl.program_id(2) * BLOCK_M, BLOCK_M, BLOCK_N, BLOCK_K, HOPPER)  # fmt: skip


def head_linear_triton(x: Tensor, weight: Tensor, out: Tensor, num_tokens: Tensor) -> None:
    heads, n, k = weight.shape
    tile = choose_per_head_tile(len(x), k)
    device.launch(
        _head_linear, (cdiv(n, tile.n), heads, cdiv(len(x), tile.m)), x, weight, out, num_tokens,
        L=head_layout(x, weight), **tile.options(),
    )  # fmt: skip
