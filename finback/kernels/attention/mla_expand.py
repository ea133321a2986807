"""MLA's up-projection for prefill: cached latent rows become each head's keys and values.

Absorbed attention costs 3.4 times the arithmetic for each query and key, so for more than a few
queries it pays to expand the whole context once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.config import PAGE
from finback.kernels import device
from finback.kernels.attention.batch import Batch
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.gemm.epilogue import epilogue, weight_rows
from finback.kernels.gemm.mainloop import plain_mainloop
from finback.kernels.gemm.tiling import Tile
from finback.kernels.quant.fp8 import as_bytes


def expand_reference(cache: Tensor, weight: Tensor, batch: Batch) -> Tensor:
    """[prefill pages, heads, PAGE, width], from a `weight` of [heads, width, rank]."""
    first, end = batch.prefill_range.tolist()
    latent = cache[batch.pages[first:end], 0, :, : weight.shape[2]].to(weight.dtype)
    return torch.einsum("ptk,hnk->phtn", latent, weight)


@triton.jit
def _expand(cache: tl.tensor, weight: tl.tensor, out: tl.tensor, pages: tl.tensor,
            prefill_range: tl.tensor, head_step: tl.tensor, ROW: tl.constexpr, N: tl.constexpr,
            K: tl.constexpr, PAGE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
            BLOCK_K: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    block, head = tl.program_id(0), tl.program_id(1)
    first_page = tl.load(prefill_range)
    tokens = (tl.load(prefill_range + 1) - first_page) * PAGE
    w_rows = weight + (head * N + weight_rows(block * BLOCK_N + tl.arange(0, BLOCK_N), N)) * K
    pdl_launch_and_wait(HOPPER)
    for first in range(tl.program_id(2) * BLOCK_M, tokens, tl.num_programs(2) * BLOCK_M):
        m = first + tl.arange(0, BLOCK_M)
        page = tl.load(pages + first_page + m // PAGE, m < tokens, 0).to(tl.int64)
        latents = cache + (page * PAGE + m % PAGE) * ROW
        acc = plain_mainloop(latents, m < tokens, w_rows, K, 1, BLOCK_K, HOPPER)
        epilogue(out + head * head_step + m * N, m < tokens, acc, block, N)


def expand_tile() -> Tile:
    return Tile(128, 256 if device.card().hopper else 128, 64, warps=8, stages=3)


def expand_triton(cache: Tensor, weight: Tensor, batch: Batch) -> Tensor:
    (heads, width, rank), tile = weight.shape, expand_tile()
    out = weight.new_empty(heads, batch.layout.prefill_pages, PAGE, width)
    blocks = triton.cdiv(width, tile.n)
    grid = (blocks, heads, max(device.card().sms // (blocks * heads), 1))
    tensors = (as_bytes(cache), weight, out, batch.pages, batch.prefill_range)
    sizes = (out.stride(0), cache.shape[3], width, rank, PAGE)
    device.launch(_expand, grid, *tensors, *sizes, **tile.options())
    return out.transpose(0, 1)


expand = device.dispatch(expand_triton, expand_reference)
