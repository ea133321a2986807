"""Dense products. With few tokens they only stream the weight, which our kernel does with the
activation fused and its launch overlapped. With more they go to cuBLAS, if it knows the format."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.torch_version import TorchVersion

from finback.kernels import device
from finback.kernels.activation import swiglu_reference, swiglu_triton
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.gemm.epilogue import epilogue, split_k_reduce, weight_rows
from finback.kernels.gemm.gemv import suits_vector, vector_product
from finback.kernels.gemm.mainloop import matrix_arguments, matrix_product
from finback.kernels.gemm.tiling import dense_tile
from finback.kernels.quant.fp8 import Activations, act_quant_group, operand, plain
from finback.kernels.quant.weight import RUN, Kind, Weight

FEW_TOKENS = 32
BAND = 8  # tiles of tokens that run side by side, so that both operands stay in L2
# cuBLAS has taken a scale for each block of FP8 weights since CUDA 12.9.
CUBLAS_SCALES_BLOCKS = TorchVersion(torch.version.cuda or "0") >= "12.9"


def linear_reference(
    x: Activations, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """x @ weight.T + bias, in `dtype` if one is given."""
    x = plain(x)
    return torch.nn.functional.linear(x, weight.value(x.dtype), bias).to(dtype or x.dtype)


def gated_linear_reference(x: Activations, weight: Weight, group: int = 0) -> Activations:
    """silu(x @ gate.T) * (x @ up.T), where `weight` holds the gate's rows and then up's.

    `group` is the `act_quant_group` of the weight that comes next.
    """
    return swiglu_reference(linear_reference(x, weight))


@triton.jit(do_not_specialize=["tokens"])
def _linear(x: tl.tensor, x_scales: tl.tensor, w: tl.tensor, scales: tl.tensor, gains: tl.tensor,
            FORM: tl.constexpr, partials: tl.tensor, arrivals: tl.tensor, SPLITS: tl.constexpr,
            bias: tl.tensor, out: tl.tensor, tokens: tl.tensor, X_ROW: tl.constexpr,
            N: tl.constexpr, GATED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
            BLOCK_K: tl.constexpr, STAGES: tl.constexpr, HOPPER: tl.constexpr
            ) -> None:  # fmt: skip
    block, split = tl.program_id(1) // SPLITS, tl.program_id(1) % SPLITS
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    m = (tile * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    pdl_launch_and_wait(HOPPER)
    if tile * BLOCK_M < tokens:
        acc = matrix_product(x, x_scales, tokens, m, m < tokens, w, scales, gains, 0,
                             block * BLOCK_N, split, FORM, X_ROW, N, GATED, SPLITS, BLOCK_N,
                             BLOCK_K, STAGES, 1, HOPPER)  # fmt: skip
        number = tile * (tl.num_programs(1) // SPLITS) + block
        acc, live = split_k_reduce(acc, m < tokens, partials, arrivals, number, split, SPLITS)
        if bias is not None:
            n = weight_rows(block * BLOCK_N + tl.arange(0, BLOCK_N), N, GATED)
            acc += tl.load(bias + n).to(tl.float32)[None, :]
        epilogue(out + m * N, live, acc, block, N, GATED)


def _ours(x: Activations, weight: Weight, bias: Tensor | None, out: Tensor) -> Tensor:
    if len(out) == 1 and suits_vector(weight):
        return vector_product(plain(x), weight, bias, out)
    (tokens, width), (data, scales) = out.shape, operand(x, weight)
    tile = dense_tile(tokens, weight)
    tiles, blocks = triton.cdiv(tokens, tile.m), triton.cdiv(weight.rows, tile.n)
    device.launch(
        _linear, (min(tiles, BAND), blocks * tile.splits, triton.cdiv(tiles, BAND)),
        data, scales, *matrix_arguments(weight), *tile.meeting(tiles * blocks, out),
        bias, out, tokens, data.stride(0), width, width < weight.rows, **tile.options(weight),
    )  # fmt: skip
    return out


def _suits_cublas(x: Tensor, weight: Weight) -> bool:
    if not act_quant_group(weight):
        return weight.kind == Kind.PLAIN and len(x) > FEW_TOKENS
    # In FP8 it takes tiles of 128 x 128 and never splits them, so small products leave SMs idle.
    if len(x) <= 2 * FEW_TOKENS or len(x) * weight.rows < 128 * 128 * device.card().sms // 4:
        return False
    aligned = len(x) % 4 == weight.rows % 16 == weight.depth % 16 == 0
    # It reads a row of block scales four at a time.
    blocks = CUBLAS_SCALES_BLOCKS and weight.scale_rows == RUN and weight.depth % (4 * RUN) == 0
    return aligned and x.dtype == torch.bfloat16 and (weight.kind == Kind.FP8_ROWS or blocks)


def _cublas(
    x: Activations, weight: Weight, bias: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    data, scales = operand(x, weight)
    if scales is None:
        if dtype is not None and bias is None:
            return torch.mm(data, weight.data.T, out_dtype=dtype)
        return linear_reference(data, weight, bias, dtype)
    theirs = weight.tensors[1].T if weight.kind == Kind.FP8_BLOCKS else weight.tensors[1][None]
    ours = scales.T if len(scales) > 1 else scales.view(-1, 1)
    out = torch._scaled_mm(data, weight.data.T, ours, theirs, out_dtype=torch.bfloat16)
    return (out if bias is None else out.add_(bias)).to(dtype)


def linear_triton(
    x: Activations, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    if _suits_cublas(plain(x), weight):
        return _cublas(x, weight, bias, dtype)
    return _ours(x, weight, bias, plain(x).new_empty(len(plain(x)), weight.rows, dtype=dtype))


def gated_linear_triton(x: Activations, weight: Weight, group: int = 0) -> Activations:
    if _suits_cublas(plain(x), weight):
        return swiglu_triton(_cublas(x, weight, None, None), group)
    return _ours(x, weight, None, plain(x).new_empty(len(plain(x)), weight.rows // 2))


linear = device.dispatch(linear_triton, linear_reference)
gated_linear = device.dispatch(gated_linear_triton, gated_linear_reference)
