"""Dense products. With few tokens they only stream the weight, which our kernel does with the
activation fused and its launch overlapped; with more they go to cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.activation import swiglu_reference, swiglu_triton
from finback.kernels.device import await_inputs
from finback.kernels.tiles import Tile, finish, product, weight_rows

FEW_TOKENS = 32


def linear_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """x @ weight.T + bias, in `dtype` if one is given."""
    return torch.nn.functional.linear(x, weight, bias).to(dtype or x.dtype)


def gated_linear_reference(x: Tensor, weight: Tensor) -> Tensor:
    """silu(x @ gate.T) * (x @ up.T), where `weight` holds the gate's rows and then up's."""
    return swiglu_reference(x @ weight.T)


def head_linear_reference(x: Tensor, weight: Tensor, out: Tensor, count: Tensor) -> None:
    """out[t, h] = weight[h] @ x[t, h], for the first `count` tokens."""
    live = int(count)
    out[:live] = torch.einsum("thk,hnk->thn", x[:live], weight)


@triton.jit(do_not_specialize=["tokens"])
def _linear(x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, tokens: tl.tensor,
            X_ROW: tl.constexpr, N: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr,
            BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
            BLOCK_K: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    block, m = tl.program_id(0), tl.arange(0, BLOCK_M)
    n = weight_rows(block, N, BLOCK_N, GATED)
    await_inputs(HOPPER)
    acc = product(x + m * X_ROW, m < tokens, weight + n.to(tl.int64) * K, K, 1, BLOCK_K)
    if bias is not None:
        acc += tl.load(bias + n).to(tl.float32)[None, :]
    finish(out + m * N, m < tokens, acc, block, N, GATED)


def streaming_tile(tokens: int, rows: int) -> Tile:
    """Kernels that start early land on whichever SMs have room, often two on one. So unless there
    are programs enough to even that out, each asks for most of an SM's shared memory."""
    many = rows >= 128 * device.card().sms
    return Tile(max(triton.next_power_of_2(tokens), 16), 64, 128, warps=4, stages=4 if many else 8)


def _stream(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    rows, depth = weight.shape
    tile, width = streaming_tile(len(x), rows), out.shape[1]
    arguments = (x, weight, bias, out, len(x), x.stride(0), width, depth, width < rows)
    device.launch(_linear, (triton.cdiv(rows, tile.n),), *arguments, **tile.options())
    return out


def linear_triton(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    if len(x) <= FEW_TOKENS:
        return _stream(x, weight, bias, x.new_empty(len(x), len(weight), dtype=dtype))
    if dtype is not None and bias is None:
        return torch.mm(x, weight.T, out_dtype=dtype)
    return linear_reference(x, weight, bias, dtype)


def gated_linear_triton(x: Tensor, weight: Tensor) -> Tensor:
    if len(x) <= FEW_TOKENS:
        return _stream(x, weight, None, x.new_empty(len(x), len(weight) // 2))
    return swiglu_triton(x @ weight.T)


@triton.jit
def _head_linear(x: tl.tensor, weight: tl.tensor, out: tl.tensor, count: tl.tensor,
                 X_ROW: tl.constexpr, X_HEAD: tl.constexpr, W_HEAD: tl.constexpr,
                 W_ROW: tl.constexpr, W_STEP: tl.constexpr, HEADS: tl.constexpr, N: tl.constexpr,
                 K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
                 BLOCK_K: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    block, head, tokens = tl.program_id(0), tl.program_id(1), tl.load(count)
    # Wrapped, not clamped: the compiler must see that rows are adjacent in a transposed weight.
    w_rows = weight + head * W_HEAD + (block * BLOCK_N + tl.arange(0, BLOCK_N)) % N * W_ROW
    await_inputs(HOPPER)
    if tl.program_id(2) * BLOCK_M < tokens:
        m = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M).to(tl.int64)
        acc = product(x + m * X_ROW + head * X_HEAD, m < tokens, w_rows, K, W_STEP, BLOCK_K)
        finish(out + (m * HEADS + head) * N, m < tokens, acc, block, N, False)


def head_tile(tokens: int, depth: int) -> Tile:
    if tokens <= 64:
        return Tile(16, 32, min(triton.next_power_of_2(depth), 512), warps=4, stages=1)
    if tokens <= 256:
        return Tile(64, 64, 128, warps=4, stages=4)
    return Tile(64, 128, 64, warps=4, stages=3)


def head_linear_triton(x: Tensor, weight: Tensor, out: Tensor, count: Tensor) -> None:
    heads, width, depth = weight.shape
    tile = head_tile(len(x), depth)
    grid = (triton.cdiv(width, tile.n), heads, triton.cdiv(len(x), tile.m))
    sizes = (*x.stride()[:2], *weight.stride(), heads, width, depth)
    device.launch(_head_linear, grid, x, weight, out, count, *sizes, **tile.options())


linear = device.dispatch(linear_triton, linear_reference)
gated_linear = device.dispatch(gated_linear_triton, gated_linear_reference)
head_linear = device.dispatch(head_linear_triton, head_linear_reference)
