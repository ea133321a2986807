"""Products for one token, with the weight held in registers.

A program loads its rows before it waits for the token. The small kernels ahead of it leave memory
idle, and the card's registers hold some 20 MB, so a weight up to that size has arrived by then.
Each row's depth is dealt out to lanes. The token is never rounded to FP8.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.gemm.epilogue import epilogue, weight_rows
from finback.kernels.gemm.mainloop import FP4, INT4, matrix_arguments
from finback.kernels.quant.fp8 import as_bytes, from_fp8
from finback.kernels.quant.unpack4 import (
    FP4_GAIN,
    RUN,
    add_run,
    load_scales,
    load_words,
    stored_order,
)
from finback.kernels.quant.weight import Kind, Weight

EACH = tl.constexpr(8)  # adjacent values that a thread loads at once
# A tensor core's tile: the most lanes in a packed row, and a program's rows times its lanes.
PACKED_LANES, PACKED_PIECES = map(tl.constexpr, (16, 64))
HELD_BYTES, MOST_DEPTH = 24e6, 2**15


class Share(NamedTuple):
    """About how much of a weight a thread takes."""

    registers: int  # of an unpacked one that is too large to be held whole
    runs: int  # of a packed one. Each needs some 20 registers, with its scales and the token


DENSE_SHARE = Share(registers=20, runs=2)


@triton.jit
def _load(rows: tl.tensor, first: tl.tensor, K: tl.constexpr, WEIGHT: tl.constexpr) -> tl.tensor:
    """16-bit values stay in pairs, or the compiler would give each a register at once."""
    places, each = (rows + first)[:, None], tl.arange(0, EACH)
    if places.dtype.element_ty != tl.uint8:
        places, each = places.to(tl.pointer_type(tl.int32)), tl.arange(0, EACH // 2)
    policy: tl.constexpr = "evict_first" if WEIGHT else ""  # it is read only once
    return tl.load(places + each, (first < K)[:, None], 0, eviction_policy=policy)


@triton.jit
def _values(held: tl.tensor, DTYPE: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:
    if held.dtype == tl.uint8:
        values = from_fp8(held, tl.float16, HOPPER)
    elif tl.bfloat16 == DTYPE:
        values = tl.interleave(held << 16, held & -0x10000).to(tl.float32, bitcast=True)
    else:
        values = tl.interleave(held, held >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def _hold_unpacked(w: tl.tensor, scales: tl.tensor, rows: tl.tensor, FORM: tl.constexpr,
                   LANES: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Rows and lanes share an axis, so that all loads get the same layout."""
    K: tl.constexpr = FORM.depth
    n = tl.reshape(tl.broadcast_to(rows[:, None], (rows.numel, LANES)), (rows.numel * LANES,))
    first = tl.arange(0, n.numel) % LANES * EACH
    data, factors = (), ()  # type: tuple, tuple
    for start in tl.static_range(0, K, LANES * EACH):
        data += (_load(w + n.to(tl.int64) * K, first + start, K, True),)
        if scales is not None:
            run = tl.minimum(first + start, K - 1) // RUN
            factors += (tl.load(scales + n // FORM.scale_rows * FORM.scale_row + run),)
    return data, factors


@triton.jit
def _unpacked_sums(x: tl.tensor, data: tl.tensor, factors: tl.tensor, FORM: tl.constexpr,
                   LANES: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:  # fmt: skip
    """With no tensor core."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    PIECES: tl.constexpr = data[0].shape[0]
    THREADS: tl.constexpr = min(max(LANES, 128), PIECES)
    acc, first = tl.zeros((PIECES,), tl.float32), tl.arange(0, THREADS) % LANES * EACH
    for i in tl.static_range(len(data)):
        token = _values(_load(x, first + i * LANES * EACH, FORM.depth, False), DTYPE, HOPPER)
        weights = tl.reshape(_values(data[i], DTYPE, HOPPER), (PIECES // THREADS, THREADS, EACH))
        sums = tl.reshape(tl.sum(weights * token, 2), acc.shape)
        acc += sums * factors[i] if len(factors) else sums
    return tl.sum(tl.reshape(acc, (PIECES // LANES, LANES)), 1)


@triton.jit
def _hold_packed(w: tl.tensor, scales: tl.tensor, rows: tl.tensor, FORM: tl.constexpr,
                 LANES: tl.constexpr) -> tl.tensor:  # fmt: skip
    RUNS: tl.constexpr = (FORM.depth + RUN - 1) // RUN
    pairs = tl.broadcast_to(tl.reshape(rows, (rows.numel // 2, 1, 2)), (rows.numel // 2, LANES, 2))
    n, lane = tl.reshape(pairs, (pairs.numel,)), tl.arange(0, pairs.numel) // 2 % LANES
    words, steps = (), ()  # type: tuple, tuple
    for first in tl.static_range(0, RUNS, LANES):
        run = tl.minimum(lane + first, RUNS - 1)  # past the end it meets only zeros
        words += (load_words(w, n, run, FORM.row, 1, True),)
        steps += (load_scales(scales + n, run, FORM.scale_step, FORM.group, RUN // FORM.group),)
    return words, steps


@triton.jit
def _packed_sums(x: tl.tensor, words: tl.tensor, steps: tl.tensor, FORM: tl.constexpr,
                 LANES: tl.constexpr) -> tl.tensor:  # fmt: skip
    """A tensor core multiplies each lane of the rows by every lane of the token. Of those sums,
    the ones whose lanes match are kept."""
    lane, column = tl.arange(0, PACKED_PIECES) // 2 % LANES, tl.arange(0, PACKED_LANES)
    token = ()  # type: tuple
    for i in tl.static_range(len(words)):
        k = (column[:, None] + i * LANES) * RUN + tl.arange(0, RUN)[None, :]
        token += (tl.load(x + k, (column[:, None] < LANES) & (k < FORM.depth), 0.0),)
    acc = tl.zeros((PACKED_PIECES, PACKED_LANES), tl.float32)
    for i in tl.static_range(len(words)):
        acc = add_run(acc, words[i], steps[i], 0, FORM.group, token[i])
    sums = tl.sum(tl.where(lane[:, None] == column[None, :], acc, 0.0), 1)
    sums = tl.sum(tl.reshape(sums, (PACKED_PIECES // LANES // 2, LANES, 2)), 1)
    return tl.reshape(sums, (sums.numel,)) * (FP4_GAIN if FORM.kind == FP4 else 1.0)


@triton.jit
def hold(w: tl.tensor, scales: tl.tensor, gains: tl.tensor, rows: tl.tensor, FORM: tl.constexpr,
         GATED: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Start to load these rows, for `multiply`."""
    gain = tl.full(rows.shape, 1, tl.float32) if gains is None else tl.load(gains + rows)
    if FORM.kind >= INT4:
        data, factors = _hold_packed(w, scales, stored_order(rows, GATED), FORM, LANES)
    else:
        data, factors = _hold_unpacked(w, scales, rows, FORM, LANES)
    return data, factors, gain


@triton.jit
def multiply(x: tl.tensor, held: tl.tensor, FORM: tl.constexpr, GATED: tl.constexpr,
             LANES: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Wait for the token, and return each held row's sum."""
    data, factors, gain = held
    pdl_launch_and_wait(HOPPER)
    if FORM.kind >= INT4:
        sums = stored_order(_packed_sums(x, data, factors, FORM, LANES), GATED)
    else:
        sums = _unpacked_sums(x, data, factors, FORM, LANES, HOPPER)
    return sums * gain


@triton.jit
def vector_block(x: tl.tensor, bias: tl.tensor, factor: tl.tensor, out: tl.tensor, w: tl.tensor,
                 scales: tl.tensor, gains: tl.tensor, FORM: tl.constexpr, base: tl.tensor,
                 block: tl.tensor, N: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr,
                 LANES: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """One block of outputs, from the weight that begins at row `base`."""
    n = base + weight_rows(block * ROWS + tl.arange(0, ROWS), N, GATED)
    offset = 0.0 if bias is None else tl.load(bias + n)
    sums = multiply(x, hold(w, scales, gains, n, FORM, GATED, LANES), FORM, GATED, LANES, HOPPER)
    y = (sums * factor + offset)[None, :]
    epilogue(out + tl.arange(0, 1), tl.full((1,), 1, tl.int1), y, block, N, GATED)


@triton.jit
def _vector(x: tl.tensor, bias: tl.tensor, out: tl.tensor, w: tl.tensor, scales: tl.tensor,
            gains: tl.tensor, FORM: tl.constexpr, N: tl.constexpr, GATED: tl.constexpr,
            ROWS: tl.constexpr, LANES: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    vector_block(x, bias, 1.0, out, w, scales, gains, FORM, 0, tl.program_id(0), N, GATED, ROWS,
                 LANES, HOPPER)  # fmt: skip


def suits_vector(weight: Weight) -> bool:
    return weight.depth % 16 == 0 and weight.depth <= MOST_DEPTH


def vector_options(weight: Weight, rows: int, gated: bool, share: Share) -> dict[str, int]:
    """For a launch that reads this many rows."""
    if weight.kind >= Kind.INT4:
        lanes = triton.next_power_of_2(triton.cdiv(weight.depth, share.runs * RUN.value))
        lanes = min(lanes, PACKED_LANES.value)
        return {"ROWS": PACKED_PIECES.value // lanes, "LANES": lanes, "num_warps": 4}
    loads, size = weight.depth // EACH.value, weight.data.itemsize
    # A lane takes about four loads, or adding the lanes up would cost more than they do.
    lanes = min(max(triton.next_power_of_2(loads) // 4, 8), 128 if loads <= 1024 else 256)
    threads = max(lanes, 128)
    registers = 40 if rows * weight.depth * size <= HELD_BYTES else share.registers
    room = registers * 4 * threads // (triton.cdiv(loads, lanes) * lanes * EACH.value * size)
    most = max(min(room, rows // device.card().sms), 1 + gated)
    return {"ROWS": 1 << most.bit_length() - 1, "LANES": lanes, "num_warps": threads // 32}


def vector_arguments(weight: Weight) -> tuple[Any, ...]:
    data, *rest = matrix_arguments(weight)
    return as_bytes(data), *rest


def vector_product(x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor) -> Tensor:
    width, gated = out.shape[1], out.shape[1] < weight.rows
    options = vector_options(weight, weight.rows, gated, DENSE_SHARE)
    grid = (triton.cdiv(weight.rows, options["ROWS"]),)
    device.launch(_vector, grid, x, bias, out, *vector_arguments(weight), width, gated, **options)
    return out
