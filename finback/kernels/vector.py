"""A dense product for one token, with the weight held in registers.

A program loads its rows before it waits for the token. The small kernels ahead of it leave memory
idle, and the card's registers hold some 20 MB, so a weight up to that size has arrived by then.
No tensor core is used, so the token is not rounded to FP8.
"""

import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import await_inputs
from finback.kernels.fp8 import as_bytes, widen
from finback.kernels.matrix import Kind, Matrix
from finback.kernels.products import RUN
from finback.kernels.tiles import finish, weight_rows

EACH = tl.constexpr(8)  # adjacent values that a thread loads at once
HELD_BYTES, MOST_DEPTH = 24e6, 2**15


@triton.jit
def _load(rows: tl.tensor, START: tl.constexpr, K: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """16-bit values stay in pairs, or the compiler would give each a register at once."""
    if rows.dtype.element_ty == tl.uint8:
        k = tl.max_contiguous(tl.arange(0, LANES * EACH), EACH)[None, :]
        return tl.load(rows + START + k, k < K - START, 0)
    else:
        k = tl.arange(0, LANES * EACH // 2)[None, :]
        return tl.load((rows + START).to(tl.pointer_type(tl.int32)) + k, k < (K - START) // 2, 0)


@triton.jit
def _values(held: tl.tensor, DTYPE: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:
    if held.dtype == tl.uint8:
        values = widen(held, tl.float16, HOPPER)
    elif tl.bfloat16 == DTYPE:
        values = tl.interleave(held << 16, held & -0x10000).to(tl.float32, bitcast=True)
    else:
        values = tl.interleave(held, held >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def _vector(x: tl.tensor, w: tl.tensor, scales: tl.tensor, gains: tl.tensor, bias: tl.tensor,
            out: tl.tensor, N: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr,
            SCALE_ROWS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, HOPPER: tl.constexpr
            ) -> None:  # fmt: skip
    DTYPE: tl.constexpr = x.dtype.element_ty
    n = weight_rows(tl.program_id(0) * ROWS + tl.arange(0, ROWS), N, GATED)
    held, factors = (), ()  # type: tuple, tuple
    if scales is not None:
        for start in tl.static_range(0, K, LANES * EACH):
            run = tl.minimum(tl.arange(0, LANES) * EACH + start, K - 1)[None, :] // RUN
            factors += (tl.load(scales + n[:, None] // SCALE_ROWS * tl.cdiv(K, RUN) + run),)
    for start in tl.static_range(0, K, LANES * EACH):
        held += (_load(w + n.to(tl.int64)[:, None] * K, start, K, LANES),)
    gain = 1.0 if gains is None else tl.load(gains + n)
    offset = 0.0 if bias is None else tl.load(bias + n)
    await_inputs(HOPPER)
    acc = tl.zeros((ROWS, LANES), tl.float32)
    for i in tl.static_range(len(held)):
        token = _values(_load(x, i * LANES * EACH, K, LANES), DTYPE, HOPPER)
        sums = tl.sum(tl.reshape(_values(held[i], DTYPE, HOPPER) * token, (ROWS, LANES, EACH)), 2)
        acc += sums if scales is None else sums * factors[i]
    y = (tl.sum(acc, 1) * gain + offset)[None, :]
    finish(out + tl.arange(0, 1), tl.full((1,), 1, tl.int1), y, tl.program_id(0), N, GATED)


def suits_vector(x: Tensor, weight: Matrix) -> bool:
    fits = weight.depth % 16 == 0 and weight.depth <= MOST_DEPTH
    return len(x) == 1 and weight.kind < Kind.INT4 and fits


def _rows(weight: Matrix, padded_depth: int, warps: int) -> int:
    """Of one program. A weight that cannot all be held streams better in smaller pieces."""
    registers = 40 if weight.data.nbytes <= HELD_BYTES else 20  # of a thread
    room = registers * 4 * 32 * warps // (padded_depth * weight.data.itemsize)
    return 1 << max(min(room, weight.rows // device.card().sms), 1).bit_length() - 1


def vector_product(x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor) -> Tensor:
    width, loads = out.shape[1], weight.depth // EACH.value
    gated, warps = width < weight.rows, 4 if loads <= 1024 else 8
    lanes = min(triton.next_power_of_2(loads), 32 * warps)
    rows = max(_rows(weight, triton.cdiv(loads, lanes) * lanes * EACH.value, warps), 1 + gated)
    tensors = (x, as_bytes(weight.data), weight.scales, weight.gains, bias, out)
    sizes = (width, weight.depth, gated, weight.scale_rows, rows, lanes)
    device.launch(_vector, (triton.cdiv(weight.rows, rows),), *tensors, *sizes, num_warps=warps)
    return out
