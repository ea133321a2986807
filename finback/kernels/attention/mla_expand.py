"""MLA's up-projection for prefill: cached latents become each head's keys and values.

    cache   [pages, 1, PAGE, kv_lora_rank + rotary_dim]
    kv_b    [heads, width, kv_lora_rank], where the width is a key's and a value's together
    result  [prefill pages, heads, PAGE, width]

It is a compute-bound GEMM whose rows are gathered through the page tables.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.config import PAGE
from finback.kernels import device
from finback.kernels.attention.mla_expand_hopper import expand_hopper
from finback.kernels.attention.plan import AttentionPlan
from finback.kernels.attention.tiling import choose_expand_tile, expand_grid, fits_expand_hopper
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.gemm.epilogue import epilogue, weight_rows
from finback.kernels.gemm.mainloop import plain_mainloop
from finback.kernels.quant.fp8 import as_bytes


def expand_reference(cache: Tensor, kv_b: Tensor, plan: AttentionPlan) -> Tensor:
    first, end = plan.prefill_range.tolist()
    latents = cache[plan.pages[first:end], 0, :, : kv_b.shape[2]].to(kv_b.dtype)
    return torch.einsum("ptk,hnk->phtn", latents, kv_b)


@triton.jit
def _expand(cache: tl.tensor, kv_b: tl.tensor, out: tl.tensor, pages: tl.tensor,
            prefill_range: tl.tensor, out_head_stride: tl.tensor,
            CACHE_STRIDE: tl.constexpr, N: tl.constexpr, K: tl.constexpr, PAGE: tl.constexpr,
            BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
            HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Grid: blocks of columns, heads, then programs that take the tiles of tokens in turn."""
    block = tl.program_id(0)
    head = tl.program_id(1)
    first_page = tl.load(prefill_range)
    tokens = (tl.load(prefill_range + 1) - first_page) * PAGE
    w_rows = kv_b + (head * N + weight_rows(block * BLOCK_N + tl.arange(0, BLOCK_N), N)) * K
    pdl_launch_and_wait(HOPPER)
    for first in range(tl.program_id(2) * BLOCK_M, tokens, tl.num_programs(2) * BLOCK_M):
        m = first + tl.arange(0, BLOCK_M)
        page = tl.load(pages + first_page + m // PAGE, m < tokens, 0).to(tl.int64)
        latents = cache + (page * PAGE + m % PAGE) * CACHE_STRIDE
        acc = plain_mainloop(latents, m < tokens, w_rows, K, BLOCK_K, HOPPER=HOPPER)
        epilogue(out + head * out_head_stride + m * N, m < tokens, acc, block, N)


def expand_triton(cache: Tensor, kv_b: Tensor, plan: AttentionPlan) -> Tensor:
    heads, width, rank = kv_b.shape
    out = kv_b.new_empty(heads, plan.shape.prefill_pages, PAGE, width)
    if fits_expand_hopper(width, rank, cache.itemsize):
        expand_hopper(cache, kv_b, out, plan)
        return out.transpose(0, 1)
    tile = choose_expand_tile()
    grid = expand_grid(heads, cdiv(width, tile.n))
    device.launch(
        _expand, grid, as_bytes(cache), kv_b, out, plan.pages, plan.prefill_range, out.stride(0),
        CACHE_STRIDE=cache.shape[3], N=width, K=rank, PAGE=PAGE, **tile.options(),
    )  # fmt: skip
    return out.transpose(0, 1)


expand = device.dispatch(expand_triton, expand_reference)
