"""The partial results of attention that was cut into pieces, weighted by their softmax sums."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.attention.batch import SplitKV
from finback.kernels.device import pdl_launch_and_wait


@triton.jit(do_not_specialize=["heads"])
def _merge(parts: tl.tensor, part_sums: tl.tensor, out: tl.tensor, part_starts: tl.tensor,
           splits: tl.tensor, split_count: tl.tensor, heads: tl.tensor, OUT_ROW: tl.constexpr,
           WIDTH: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK: tl.constexpr, HOPPER: tl.constexpr
           ) -> None:  # fmt: skip
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, count = column < heads * WIDTH, tl.load(split_count)
    # The weights are fetched for each run of 8 columns, which is one thread's load.
    head = tl.minimum((tl.program_id(0) * BLOCK + 8 * tl.arange(0, BLOCK // 8)) // WIDTH, heads - 1)
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        query = tl.load(splits + index)
        first, end = tl.load(part_starts + query), tl.load(part_starts + query + 1)
        pdl_launch_and_wait(HOPPER)
        top = tl.full(head.shape, -float("inf"), tl.float32)
        total = tl.zeros(head.shape, tl.float32)
        acc = tl.zeros((BLOCK // 8, 8), tl.float32)
        for start in range(first, end, BLOCK_P):
            part = start + tl.arange(0, BLOCK_P)[:, None]
            sums = tl.load(part_sums + part * heads + head, part < end, -float("inf"))
            x = tl.load(parts + part * heads * WIDTH + column, (part < end) & inside, 0.0)
            new_top = tl.maximum(top, tl.max(sums, 0))
            weights, fade = tl.exp2(sums - new_top), tl.exp2(top - new_top)
            top, total = new_top, total * fade + tl.sum(weights, 0)
            x = tl.reshape(x, (BLOCK_P, BLOCK // 8, 8)) * weights[:, :, None]
            acc = acc * fade[:, None] + tl.sum(x, 0)
        result = tl.reshape(acc / total[:, None], (BLOCK,))
        tl.store(out + query.to(tl.int64) * OUT_ROW + column, result, inside)
    if tl.program_id(1) == 0:
        pdl_launch_and_wait(HOPPER)


def part_buffers(out: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """Room for partial results, and for the log2 of their softmax sums."""
    parts = out.new_empty(slots, *out.shape[1:])
    return parts, out.new_empty(parts.shape[:2], dtype=torch.float32)


def merge_parts(parts: Tensor, part_sums: Tensor, out: Tensor, plan: SplitKV) -> None:
    tokens, heads, width = out.shape
    # Few queries are each cut into many parts, and many queries into few.
    block_parts, block = (64, 64) if tokens <= 4 else (8 if tokens <= 128 else 4, 1024)
    blocks = triton.cdiv(heads * width, block)
    grid = (blocks, min(tokens, triton.cdiv(16 * device.card().sms, blocks)))
    sizes = (heads, out.stride(0), width, block_parts, block)
    device.launch(_merge, grid, parts, part_sums, out, *plan, *sizes, num_stages=1)
