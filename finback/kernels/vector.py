"""Products for one token, dense or with its experts, with the weight held in registers.

A program loads its rows before it waits for the token. The small kernels ahead of it leave memory
idle, and the card's registers hold some 20 MB, so a weight up to that size has arrived by then.
Each row's depth is dealt out to lanes. The token is never rounded to FP8.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import await_earlier, await_inputs
from finback.kernels.fp8 import as_bytes, widen
from finback.kernels.matrix import Kind, Matrix
from finback.kernels.nibbles import FP4_GAIN, add_run, load_scales, load_words, stored_order
from finback.kernels.products import FP4, INT4, RUN, matrix_arguments
from finback.kernels.tiles import finish, weight_rows

EACH = tl.constexpr(8)  # adjacent values that a thread loads at once
PACKED_LANES = tl.constexpr(16)  # the most: a tensor core's columns
HELD_BYTES, MOST_DEPTH = 24e6, 2**15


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
        values = widen(held, tl.float16, HOPPER)
    elif tl.bfloat16 == DTYPE:
        values = tl.interleave(held << 16, held & -0x10000).to(tl.float32, bitcast=True)
    else:
        values = tl.interleave(held, held >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def _sums(x: tl.tensor, w: tl.tensor, scales: tl.tensor, rows: tl.tensor, FORM: tl.constexpr,
          LANES: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:  # fmt: skip
    """With no tensor core. Rows and lanes share an axis, so that all loads get the same layout."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    K: tl.constexpr = FORM.depth
    THREADS: tl.constexpr = min(max(LANES, 128), rows.numel * LANES)
    n = tl.reshape(tl.broadcast_to(rows[:, None], (rows.numel, LANES)), (rows.numel * LANES,))
    first = tl.arange(0, n.numel) % LANES * EACH
    held, factors = (), ()  # type: tuple, tuple
    for start in tl.static_range(0, K, LANES * EACH):
        held += (_load(w + n.to(tl.int64) * K, first + start, K, True),)
        if scales is not None:
            run = tl.minimum(first + start, K - 1) // RUN
            factors += (tl.load(scales + n // FORM.scale_rows * FORM.scale_row + run),)
    await_inputs(HOPPER)
    acc, first = tl.zeros(n.shape, tl.float32), tl.arange(0, THREADS) % LANES * EACH
    for i in tl.static_range(len(held)):
        token = _values(_load(x, first + i * LANES * EACH, K, False), DTYPE, HOPPER)
        weights = tl.reshape(_values(held[i], DTYPE, HOPPER), (n.numel // THREADS, THREADS, EACH))
        sums = tl.reshape(tl.sum(weights * token, 2), n.shape)
        acc += sums if scales is None else sums * factors[i]
    return tl.sum(tl.reshape(acc, (rows.numel, LANES)), 1)


@triton.jit
def _packed_sums(x: tl.tensor, w: tl.tensor, scales: tl.tensor, rows: tl.tensor,
                 FORM: tl.constexpr, LANES: tl.constexpr, HOPPER: tl.constexpr
                 ) -> tl.tensor:  # fmt: skip
    """A tensor core multiplies each lane of the rows by every lane of the token. Of those sums,
    the ones whose lanes match are kept."""
    RUNS: tl.constexpr = (FORM.depth + RUN - 1) // RUN
    GROUP: tl.constexpr = FORM.group
    pairs = tl.broadcast_to(tl.reshape(rows, (rows.numel // 2, 1, 2)), (rows.numel // 2, LANES, 2))
    n, column = tl.reshape(pairs, (pairs.numel,)), tl.arange(0, PACKED_LANES)
    lane = tl.arange(0, n.numel) // 2 % LANES
    words, steps, token = (), (), ()  # type: tuple, tuple, tuple
    for first in tl.static_range(0, RUNS, LANES):
        run = tl.minimum(lane + first, RUNS - 1)  # past the end it meets only zeros
        words += (load_words(w, n, run, FORM.row, 1, True),)
        steps += (load_scales(scales + n, run, FORM.scale_step, GROUP, RUN // GROUP),)
    await_inputs(HOPPER)
    for first in tl.static_range(0, RUNS, LANES):
        k = (column[:, None] + first) * RUN + tl.arange(0, RUN)[None, :]
        token += (tl.load(x + k, (column[:, None] < LANES) & (k < FORM.depth), 0.0),)
    acc = tl.zeros((n.numel, PACKED_LANES), tl.float32)
    for i in tl.static_range(len(token)):
        acc = add_run(acc, words[i], steps[i], 0, GROUP, token[i])
    sums = tl.sum(tl.where(lane[:, None] == column[None, :], acc, 0.0), 1)
    sums = tl.reshape(tl.sum(tl.reshape(sums, pairs.shape), 1), rows.shape)
    return sums * FP4_GAIN if FORM.kind == FP4 else sums


@triton.jit
def _multiply(x: tl.tensor, w: tl.tensor, scales: tl.tensor, gains: tl.tensor, base: tl.tensor,
              bias: tl.tensor, factor: tl.tensor, out: tl.tensor, FORM: tl.constexpr,
              N: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
              HOPPER: tl.constexpr) -> None:  # fmt: skip
    """By this program's rows of the weight that begins at row `base`."""
    n = base + weight_rows(tl.program_id(0) * ROWS + tl.arange(0, ROWS), N, GATED)
    gain = 1.0 if gains is None else tl.load(gains + n)
    offset = 0.0 if bias is None else tl.load(bias + n)
    if FORM.kind >= INT4:
        sums = _packed_sums(x, w, scales, stored_order(n, GATED), FORM, LANES, HOPPER)
        sums = stored_order(sums, GATED)
    else:
        sums = _sums(x, w, scales, n, FORM, LANES, HOPPER)
    y = (sums * gain * factor + offset)[None, :]
    finish(out + tl.arange(0, 1), tl.full((1,), 1, tl.int1), y, tl.program_id(0), N, GATED)


@triton.jit
def _vector(x: tl.tensor, bias: tl.tensor, out: tl.tensor, w: tl.tensor, scales: tl.tensor,
            gains: tl.tensor, FORM: tl.constexpr, N: tl.constexpr, GATED: tl.constexpr,
            ROWS: tl.constexpr, LANES: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    _multiply(x, w, scales, gains, 0, bias, 1.0, out, FORM, N, GATED, ROWS, LANES, HOPPER)


@triton.jit
def _pairs(x: tl.tensor, ids: tl.tensor, weights: tl.tensor, out: tl.tensor, w: tl.tensor,
           scales: tl.tensor, gains: tl.tensor, FORM: tl.constexpr, PAIRS: tl.constexpr,
           BINS: tl.constexpr, PER_TOKEN: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr,
           LANES: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Without `weights`: from tokens to pairs, gated. With: from those to the pairs' outputs."""
    GATED: tl.constexpr = weights is None
    if GATED:  # so the second product starts after the routing, and can load its rows at once
        await_earlier(HOPPER)
        await_inputs(HOPPER)
    place = tl.arange(0, BINS)
    # Until a program has waited, its L1 may still hold an earlier layer's routing.
    experts = tl.load(ids + place, place < PAIRS, -1, cache_modifier="" if GATED else ".cg")
    here = tl.cumsum((experts >= 0).to(tl.int32))
    for turn in tl.range(tl.program_id(1), tl.max(here), tl.num_programs(1), disable_licm=True):
        pair = tl.sum((here <= turn).to(tl.int32))
        base = tl.sum(tl.where(place == pair, experts, 0)) * N * (2 if GATED else 1)
        source = x + (pair // PER_TOKEN if GATED else pair) * FORM.depth
        factor = 1.0 if GATED else tl.load(weights + pair, cache_modifier=".cg")
        _multiply(source, w, scales, gains, base, None, factor, out + pair * N, FORM, N, GATED,
                  ROWS, LANES, HOPPER)  # fmt: skip
    if tl.program_id(0) == 0:
        await_inputs(HOPPER)


def suits_vector(weight: Matrix) -> bool:
    return weight.depth % 16 == 0 and weight.depth <= MOST_DEPTH


def _options(weight: Matrix, rows: int, gated: bool, streamed: int) -> dict[str, int]:
    """For a launch that reads this many rows. If they cannot all be held, a thread takes about
    `streamed` registers of them."""
    if weight.kind >= Kind.INT4:  # two runs for each lane
        lanes = triton.next_power_of_2(triton.cdiv(weight.depth, 2 * RUN.value))
        lanes = min(lanes, PACKED_LANES.value)
        return {"ROWS": 64 // lanes, "LANES": lanes, "num_warps": 4}
    loads, size = weight.depth // EACH.value, weight.data.itemsize
    # A lane takes about four loads, or adding the lanes up would cost more than they do.
    lanes = min(max(triton.next_power_of_2(loads) // 4, 8), 128 if loads <= 1024 else 256)
    threads = max(lanes, 128)
    registers = 40 if rows * weight.depth * size <= HELD_BYTES else streamed
    room = registers * 4 * threads // (triton.cdiv(loads, lanes) * lanes * EACH.value * size)
    most = max(min(room, rows // device.card().sms), 1 + gated)
    return {"ROWS": 1 << most.bit_length() - 1, "LANES": lanes, "num_warps": threads // 32}


def _arguments(weight: Matrix) -> tuple[Any, ...]:
    data, *rest = matrix_arguments(weight)
    return as_bytes(data), *rest


def vector_product(x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor) -> Tensor:
    width, gated = out.shape[1], out.shape[1] < weight.rows
    options = _options(weight, weight.rows, gated, streamed=20)
    grid = (triton.cdiv(weight.rows, options["ROWS"]),)
    device.launch(_vector, grid, x, bias, out, *_arguments(weight), width, gated, **options)
    return out


def pair_products(
    x: Tensor, bank: Matrix, out: Tensor, weights: Tensor | None, ids: Tensor, spread: int
) -> None:
    """Each pair by itself. The grid fits the expected share of them, and takes turns at more."""
    (pairs, width), gated = out.shape, weights is None
    rows, together = width * (1 + gated), triton.cdiv(pairs, spread)
    options = _options(bank, rows * together, gated, streamed=80)  # finding an expert takes time
    device.launch(
        _pairs, (triton.cdiv(rows, options["ROWS"]), together), x, ids, weights, out,
        *_arguments(bank), pairs, triton.next_power_of_2(pairs), ids.shape[1], width,
        num_stages=1, **options,
    )  # fmt: skip
