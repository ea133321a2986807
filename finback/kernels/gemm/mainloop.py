"""One tile of x @ weight.T for a `Weight` of any kind: the loop of the dense and expert kernels."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from finback.kernels.device import INTERPRETED
from finback.kernels.gemm.epilogue import weight_rows
from finback.kernels.quant.fp8 import act_quant_group, as_bytes, from_fp8
from finback.kernels.quant.unpack4 import (
    FP4_GAIN,
    RUN,
    add_run,
    load_scales,
    load_words,
    stored_order,
)
from finback.kernels.quant.weight import Kind, Weight

PLAIN, FP8_ROWS, FP8_BLOCKS, INT4, FP4 = (tl.constexpr(int(kind)) for kind in Kind)


@dataclass(frozen=True)
class WeightLayout:
    """What a kernel is compiled for."""

    kind: int
    depth: int
    row: int  # elements from one row of the data to the next
    group: int
    scale_rows: int
    scale_row: int  # the strides of the scales
    scale_step: int


def matrix_arguments(weight: Weight) -> tuple[Any, ...]:
    data, scales = weight.data, weight.scales
    sizes = (weight.depth, data.stride(0), weight.group, weight.scale_rows)
    form = WeightLayout(int(weight.kind), *sizes, *((0, 0) if scales is None else scales.stride()))
    return data if act_quant_group(weight) else as_bytes(data), scales, weight.gains, form


@triton.jit
def wait_wgmma(acc: tl.tensor) -> tl.tensor:
    """End a loop's round only when its product has. One whose left operand is in registers must.

    Triton 3.6 lets the next round overwrite them: github.com/triton-lang/triton/issues/9433.
    """
    if not INTERPRETED:
        acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, True, 1)
    return acc


@triton.jit
def _read_ahead(w_rows: tl.tensor, start: tl.tensor, K: tl.constexpr, ROUND: tl.constexpr) -> None:
    """Fetch two rounds of each row together: memory is slower for 128 bytes of a row than for 256.

    `start` must be the round that is about to be loaded. Any later one costs more than it gains.
    """
    tl.static_assert(ROUND * w_rows.dtype.element_ty.primitive_bitwidth == 128 * 8)
    wanted = (start % (2 * ROUND) == 0) & (start + 2 * ROUND <= K)
    tl.inline_asm_elementwise(
        """{ .reg .pred wanted; setp.ne.u32 wanted, $2, 0; mov.u32 $0, 0;
        @wanted prefetch.global.L2 [$1]; @wanted prefetch.global.L2 [$1 + 128]; }""",
        "=r,l,r", [w_rows + start, wanted.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def plain_mainloop(x_rows: tl.tensor, live: tl.tensor, w_rows: tl.tensor, K: tl.constexpr,
            W_K_STRIDE: tl.constexpr, BLOCK_K: tl.constexpr, HOPPER: tl.constexpr = False,
            UNROLL: tl.constexpr = 1, AHEAD: tl.constexpr = 0) -> tl.tensor:  # fmt: skip
    """x @ w.T in float32, from pointers to the starts of their rows. `x` may be FP8 bytes."""
    # Hopper's matrix instruction is 64 rows tall, so few tokens go on its short side.
    SWAP: tl.constexpr = x_rows.shape[0] < 64 and x_rows.shape[0] < w_rows.shape[0]
    k = tl.arange(0, BLOCK_K)[None, :]
    xs, ws = x_rows[:, None] + k, w_rows[:, None] + k * W_K_STRIDE
    acc = tl.zeros((x_rows.shape[0], w_rows.shape[0]), tl.float32)
    if SWAP:
        acc = tl.trans(acc)
    for start in tl.range(0, K, BLOCK_K, loop_unroll_factor=UNROLL):
        if K % BLOCK_K == 0:
            x, w = tl.load(xs, live[:, None], 0.0), tl.load(ws)
        else:
            inside = k < K - start
            x, w = tl.load(xs, live[:, None] & inside, 0.0), tl.load(ws, inside, 0.0)
        if AHEAD:
            _read_ahead(w_rows, start + AHEAD * BLOCK_K, K, BLOCK_K)
        x = from_fp8(x, w.dtype, HOPPER)
        acc = tl.dot(w, tl.trans(x), acc) if SWAP else tl.dot(x, tl.trans(w), acc)
        if xs.dtype.element_ty == tl.uint8:
            acc = wait_wgmma(acc)
        xs += BLOCK_K
        ws += BLOCK_K * W_K_STRIDE
    if SWAP:
        acc = tl.trans(acc)
    return acc


@triton.jit
def _load(pointers: tl.tensor, live: tl.tensor, k: tl.tensor, K: tl.constexpr) -> tl.tensor:
    if tl.constexpr(K) % k.shape[1]:
        live &= k < K
    return tl.load(pointers + k, live, 0.0)


@triton.jit
def _block_scales(x_scales: tl.tensor, tokens: tl.tensor, live: tl.tensor, scales: tl.tensor,
                  n: tl.tensor, ends: tl.tensor, run: tl.tensor, FORM: tl.constexpr
                  ) -> tl.tensor:  # fmt: skip
    """[tokens, weight rows]. `ends` are the first two of the rows."""
    x_scale = tl.full((live.shape[0], 1), 1, tl.float32)
    if x_scales is not None:
        x_scale = tl.load(x_scales + run * tokens, live, 0.0)[:, None]
    if tl.constexpr(FORM.scale_rows) % n.shape[0]:
        return x_scale * tl.load(scales + run + n // FORM.scale_rows * FORM.scale_row)[None, :]
    else:  # the tile lies in one block, or its gate and up rows in one each
        even = tl.arange(0, n.shape[0])[None, :] % 2 == 0
        gate = tl.load(scales + run + ends[0] // FORM.scale_rows * FORM.scale_row)
        up = tl.load(scales + run + ends[1] // FORM.scale_rows * FORM.scale_row)
        return tl.where(even, x_scale * gate, x_scale * up)


@triton.jit
def hold_rows(x_rows: tl.tensor, live: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr
              ) -> tl.tensor:  # fmt: skip
    """Every round of shallow rows in FP8, for a program that multiplies them by several tiles."""
    held = ()  # type: tuple
    for start in tl.static_range(0, K, BLOCK_K):
        held += (_load(x_rows[:, None], live[:, None], start + tl.arange(0, BLOCK_K)[None, :], K),)
    return held


@triton.jit
def _fp8_round(x: tl.tensor, x_scales: tl.tensor, tokens: tl.tensor, live: tl.tensor, w: tl.tensor,
               scales: tl.tensor, n: tl.tensor, ends: tl.tensor, start: tl.tensor,
               FORM: tl.constexpr, SWAP: tl.constexpr, HOPPER: tl.constexpr
               ) -> tl.tensor:  # fmt: skip
    w_rows, every = (w + n.to(tl.int64) * FORM.row)[:, None], tl.full((n.shape[0], 1), 1, tl.int1)
    weights = _load(w_rows, every, start + tl.arange(0, x.shape[1])[None, :], FORM.depth)
    if x_scales is None:
        weights = from_fp8(weights, x.dtype, HOPPER)
    scale = None
    if FORM.kind == FP8_BLOCKS:
        scale = _block_scales(x_scales, tokens, live, scales, n, ends, start // RUN, FORM)
    sums = tl.dot(weights, tl.trans(x)) if SWAP else tl.dot(x, tl.trans(weights))
    if scale is not None:
        sums *= tl.trans(scale) if SWAP else scale
    return sums


@triton.jit
def _fp8_product(x_rows: tl.tensor, held: tl.tensor, x_scales: tl.tensor, tokens: tl.tensor,
                 live: tl.tensor, w: tl.tensor, scales: tl.tensor, n: tl.tensor, ends: tl.tensor,
                 first: tl.tensor, SPAN: tl.constexpr, FORM: tl.constexpr, BLOCK_K: tl.constexpr,
                 STAGES: tl.constexpr, UNROLL: tl.constexpr, HOPPER: tl.constexpr
                 ) -> tl.tensor:  # fmt: skip
    """Each round's sum is added in float32, as FP8 tensor cores keep too few digits."""
    SWAP: tl.constexpr = x_rows.shape[0] < 64 or x_scales is None
    acc = tl.zeros((x_rows.shape[0], n.shape[0]), tl.float32)
    if SWAP:
        acc = tl.trans(acc)
    if held is None:
        for offset in tl.range(0, SPAN, BLOCK_K, num_stages=STAGES, loop_unroll_factor=UNROLL):
            k = first + offset + tl.arange(0, BLOCK_K)[None, :]
            acc += _fp8_round(_load(x_rows[:, None], live[:, None], k, FORM.depth), x_scales,
                              tokens, live, w, scales, n, ends, first + offset, FORM, SWAP,
                              HOPPER)  # fmt: skip
    else:
        for i in tl.static_range(len(held)):
            acc += _fp8_round(held[i], x_scales, tokens, live, w, scales, n, ends, i * BLOCK_K,
                              FORM, SWAP, HOPPER)  # fmt: skip
    if SWAP:
        acc = tl.trans(acc)
    if FORM.kind == FP8_ROWS and x_scales is not None:
        acc *= tl.load(x_scales, live, 0.0)[:, None]
    return acc


@triton.jit
def _packed_product(x_rows: tl.tensor, live: tl.tensor, w: tl.tensor, scales: tl.tensor,
                    n: tl.tensor, first: tl.tensor, SPAN: tl.constexpr, FORM: tl.constexpr,
                    BLOCK_K: tl.constexpr, STAGES: tl.constexpr, UNROLL: tl.constexpr,
                    HOPPER: tl.constexpr) -> tl.tensor:  # fmt: skip
    """The weights are the left operand, which Hopper takes from registers."""
    acc = tl.zeros((n.shape[0], x_rows.shape[0]), tl.float32)
    if x_rows.shape[0] <= (8 if HOPPER else 16):
        acc = tl.reshape(acc, (n.shape[0] // 16, 16, x_rows.shape[0]))
    for offset in tl.range(0, SPAN, BLOCK_K, num_stages=STAGES, loop_unroll_factor=UNROLL):
        run = (first + offset) // RUN
        words = load_words(w, n, run, FORM.row, BLOCK_K // RUN, False)
        # A load is pipelined well only if it has an element for every thread.
        steps = load_scales(scales + n, run, FORM.scale_step, FORM.group, BLOCK_K // FORM.group, 2)
        for i in tl.static_range(len(words)):
            k = first + offset + i * RUN + tl.arange(0, RUN)[None, :]
            x = _load(x_rows[:, None], live[:, None], k, FORM.depth)
            acc = add_run(acc, words, steps, i, FORM.group, x)
        if BLOCK_K == RUN:  # with more, Triton waits for each run before it unpacks the next
            acc = wait_wgmma(acc)
    acc = tl.trans(tl.reshape(acc, (n.shape[0], x_rows.shape[0])))
    return acc * FP4_GAIN if FORM.kind == FP4 else acc


@triton.jit
def matrix_product(x: tl.tensor, x_scales: tl.tensor, tokens: tl.tensor, m: tl.tensor,
                   live: tl.tensor, w: tl.tensor, scales: tl.tensor, gains: tl.tensor,
                   base: tl.tensor, column: tl.tensor, split: tl.tensor, FORM: tl.constexpr,
                   X_ROW: tl.constexpr, N: tl.constexpr, GATED: tl.constexpr, SPLITS: tl.constexpr,
                   BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
                   UNROLL: tl.constexpr, HOPPER: tl.constexpr, held: tl.tensor = None,
                   AHEAD: tl.constexpr = 0) -> tl.tensor:  # fmt: skip
    """Rows `m` of x by the weight that begins at row `base`, for the tile that begins at `column`.

    It covers one of SPLITS equal parts of the depth.
    """
    n = base + weight_rows(column + tl.arange(0, BLOCK_N), N, GATED)
    SPAN: tl.constexpr = FORM.depth // SPLITS
    x_rows, first = x + m * X_ROW, split * SPAN if SPLITS > 1 else 0
    if FORM.kind == PLAIN:
        w_rows = w + n.to(tl.int64) * FORM.row
        acc = plain_mainloop(
            x_rows + first, live, w_rows + first, SPAN, 1, BLOCK_K, HOPPER, UNROLL, AHEAD
        )
    elif FORM.kind >= INT4:
        acc = _packed_product(x_rows, live, w, scales, stored_order(n, GATED), first, SPAN, FORM,
                              BLOCK_K, STAGES, UNROLL, HOPPER)  # fmt: skip
        acc = stored_order(acc, GATED)
    else:
        if x_scales is not None:
            x_scales += m
        ends = (base + weight_rows(column, N, GATED), base + weight_rows(column + 1, N, GATED))
        acc = _fp8_product(x_rows, held, x_scales, tokens, live, w, scales, n, ends, first, SPAN,
                           FORM, BLOCK_K, STAGES, UNROLL, HOPPER)  # fmt: skip
    if gains is not None:
        acc *= tl.load(gains + n)[None, :]
    return acc
