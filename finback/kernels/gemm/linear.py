"""Dense GEMMs: x of [tokens, k] by a `Weight` of [rows, k], transposed.

With few tokens the time is that of reading the weight. Our kernels do that with the activation
fused and their launch overlapped. With more tokens it is compute-bound, and goes to cuBLAS if that
knows the format, or if unpacking the weight for it pays. `tiling.choose_dense` decides.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.config.mlp import ClampedSwiGLU
from finback.kernels import device
from finback.kernels.activation import swiglu_reference, swiglu_triton
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.gemm.epilogue import epilogue, load_bias, split_k_reduce
from finback.kernels.gemm.gemv import gemv
from finback.kernels.gemm.mainloop import mainloop, weight_arguments
from finback.kernels.gemm.skinny import skinny_gemm
from finback.kernels.gemm.tiling import (
    GemvTile,
    SkinnyTile,
    Tile,
    choose_dense,
    may_fuse_activation,
)
from finback.kernels.quant.dequantize import dequantize_triton
from finback.kernels.quant.fp8 import Activations, act_quant_group, gemm_operand, plain
from finback.kernels.quant.weight import Kind, Weight
from finback.kernels.streams import on_side_stream

GROUP_M = 8  # tiles of tokens that run side by side, so that both operands stay in L2

Projections = tuple[Weight, Weight]  # an MLP's: gate and up, then down


def linear_reference(
    x: Activations, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """x @ weight.T + bias, in `dtype` if one is given."""
    x = plain(x)
    return torch.nn.functional.linear(x, weight.dequantize(x.dtype), bias).to(dtype or x.dtype)


def gated_linear_reference(
    x: Activations, weight: Weight, out_group: int = 0, clamped: ClampedSwiGLU | None = None
) -> Activations:
    """silu(x @ gate.T) * (x @ up.T), where `weight` holds the gate's rows and then up's.

    `out_group` is the `act_quant_group` of the weight that comes next.
    """
    return swiglu_reference(linear_reference(x, weight), clamped)


@triton.jit(do_not_specialize=["tokens"])
def _gemm(x: tl.tensor, x_scales: tl.tensor,
          w: tl.tensor, scales: tl.tensor, channel_scales: tl.tensor, W: tl.constexpr,
          partials: tl.tensor, arrivals: tl.tensor, bias: tl.tensor, out: tl.tensor,
          tokens: tl.tensor, X_STRIDE: tl.constexpr, N: tl.constexpr, GATED: tl.constexpr,
          SPLITS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
          STAGES: tl.constexpr, CLAMPED: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Grid: a group's tiles of tokens, then blocks of columns with their splits, then groups."""
    block_n = tl.program_id(1) // SPLITS
    split = tl.program_id(1) % SPLITS
    block_m = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    m = (block_m * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    pdl_launch_and_wait(HOPPER)
    if block_m * BLOCK_M < tokens:
        acc = mainloop(
            x, x_scales, tokens, m, m < tokens, w, scales, channel_scales, W,
            first_row=0, first_column=block_n * BLOCK_N, split=split,
            X_STRIDE=X_STRIDE, N=N, GATED=GATED, SPLITS=SPLITS,
            BLOCK_N=BLOCK_N, BLOCK_K=BLOCK_K, STAGES=STAGES, HOPPER=HOPPER,
        )  # fmt: skip
        tile = block_m * (tl.num_programs(1) // SPLITS) + block_n
        acc, live = split_k_reduce(acc, m < tokens, partials, arrivals, tile, split, SPLITS)
        if bias is not None:
            acc += load_bias(bias, block_n, N, GATED, BLOCK_N).to(tl.float32)[None, :]
        epilogue(out + m * N, live, acc, block_n, N, GATED, CLAMPED=CLAMPED)


@cache
def _split_k_arrivals(where: torch.device) -> Tensor:
    """For each of the two streams, a counter for each tile. Every launch leaves them at zero."""
    return torch.zeros(2, 2**14, dtype=torch.int32, device=where)


def _ours(
    x: Activations, weight: Weight, bias: Tensor | None, dtype: torch.dtype,
    tile: Tile | GemvTile | SkinnyTile, gated: bool, clamped: ClampedSwiGLU | None = None,
) -> Tensor:  # fmt: skip
    tokens = x.shape[0]
    width = weight.rows // 2 if gated else weight.rows
    out = torch.empty(tokens, width, dtype=dtype, device=x.device)
    if isinstance(tile, GemvTile):
        gemv(plain(x), weight, bias, out, tile, gated, clamped)
        return out
    if isinstance(tile, SkinnyTile):
        skinny_gemm(x, weight, bias, out, tile, gated, clamped)
        return out
    data, x_scales = gemm_operand(x, weight)
    blocks_m = cdiv(tokens, tile.m)
    blocks_n = cdiv(weight.rows, tile.n)
    partials = None
    arrivals = None
    if tile.splits > 1:
        shape = (blocks_m * blocks_n, tile.splits, tile.m, tile.n)
        partials = out.new_empty(shape, dtype=torch.float32)
        arrivals = _split_k_arrivals(out.device)[int(on_side_stream(out.device))]
    device.launch(
        _gemm, (min(blocks_m, GROUP_M), blocks_n * tile.splits, cdiv(blocks_m, GROUP_M)),
        data, x_scales, *weight_arguments(weight), partials, arrivals, bias, out, tokens,
        X_STRIDE=data.stride(0), N=width, GATED=gated, CLAMPED=clamped, SPLITS=tile.splits,
        **tile.options(weight),
    )  # fmt: skip
    return out


def forbid_cublas_split_k() -> None:
    """For the whole process. Only cuBLASLt has this setting, so all GEMMs move to it."""
    torch.backends.cuda.preferred_blas_library("cublaslt")
    # Each is a pair: (allow 16-bit partial sums, allow split-K).
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)


def _cublas(
    x: Activations, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    if weight.is_packed:
        weight = Weight.plain(dequantize_triton(weight, x.dtype))
    data, x_scales = gemm_operand(x, weight)
    if x_scales is None:
        if dtype is None:
            return linear_reference(data, weight, bias)
        out = torch.mm(data, weight.data.T, out_dtype=dtype)
        return out if bias is None else out.add_(bias)
    _, w_scales = weight.tensors
    w_scales = w_scales.T if weight.kind == Kind.FP8_BLOCKS else w_scales[None]
    x_scales = x_scales.T if len(x_scales) > 1 else x_scales.view(-1, 1)
    out = torch._scaled_mm(data, weight.data.T, x_scales, w_scales, out_dtype=torch.bfloat16)
    if bias is not None:
        out += bias
    return out.to(dtype)


def linear_triton(
    x: Activations, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    choice = choose_dense(x.shape[0], x.dtype, weight, gated=False)
    if isinstance(choice, str):
        return _cublas(x, weight, bias, dtype)
    return _ours(x, weight, bias, dtype or x.dtype, choice, gated=False)


def gated_linear_triton(
    x: Activations, weight: Weight, out_group: int = 0, clamped: ClampedSwiGLU | None = None
) -> Activations:
    if not may_fuse_activation(weight):
        return swiglu_triton(linear_triton(x, weight), out_group, clamped)
    choice = choose_dense(x.shape[0], x.dtype, weight, gated=True)
    if isinstance(choice, str):
        return swiglu_triton(_cublas(x, weight), out_group, clamped)
    return _ours(x, weight, None, x.dtype, choice, gated=True, clamped=clamped)


linear = device.dispatch(linear_triton, linear_reference)
gated_linear = device.dispatch(gated_linear_triton, gated_linear_reference)


def gated_mlp(
    x: Activations, projections: Projections, clamped: ClampedSwiGLU | None = None
) -> Tensor:
    gate_up, down = projections
    return linear(gated_linear(x, gate_up, act_quant_group(down), clamped), down)
