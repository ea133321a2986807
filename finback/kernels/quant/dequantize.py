"""Unpacking a whole 4-bit weight into 16 bits, for cuBLAS. It is bound by memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.quant.unpack4 import FP4_RESCALE, RUN, load_scales, load_words, unpack_run
from finback.kernels.quant.weight import Weight

BLOCK_N = tl.constexpr(64)


@triton.jit
def _dequantize(w: tl.tensor, scales: tl.tensor, channel_scales: tl.tensor, out: tl.tensor,
                N: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr, GROUP: tl.constexpr,
                SCALE_STRIDE: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Grid: runs, then blocks of rows."""
    run = tl.program_id(0)
    row = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    n = tl.minimum(row, N - 1)
    words = load_words(w, n, run, STRIDE, RUNS=1, EVICT=True)
    group_scales = load_scales(scales + n, run, SCALE_STRIDE, GROUP, RUN // GROUP)
    values = unpack_run(words, group_scales, 0, GROUP, out.dtype.element_ty)
    if channel_scales is not None:  # only FP4 has them
        values *= tl.load(channel_scales + n)[:, None] * FP4_RESCALE
    pdl_launch_and_wait(HOPPER)  # an earlier kernel may still be using the memory of `out`
    k = run * RUN + tl.arange(0, RUN)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * K + k, values, (row < N)[:, None] & (k < K))


def dequantize_triton(weight: Weight, dtype: torch.dtype) -> Tensor:
    """Its reference is `Weight.dequantize`."""
    assert weight.is_packed and weight.scales is not None
    out = weight.data.new_empty(weight.rows, weight.k, dtype=dtype)
    device.launch(
        _dequantize, (cdiv(weight.k, RUN.value), cdiv(weight.rows, BLOCK_N.value)),
        weight.data, weight.scales, weight.channel_scales, out,
        N=weight.rows, K=weight.k, STRIDE=weight.data.stride(0), GROUP=weight.group,
        SCALE_STRIDE=weight.scales.stride(1),
    )  # fmt: skip
    return out
