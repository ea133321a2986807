"""The grouped product, for any format and card: a program for each tile of an expert's pairs.

The second product does not wait for the whole of the first, whose last programs would leave most
SMs idle. Each tile waits until its own expert's rows are written.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait, pdl_launch_dependents, pdl_wait
from finback.kernels.gemm.epilogue import epilogue
from finback.kernels.gemm.mainloop import hold_rows, matrix_arguments, matrix_product
from finback.kernels.gemm.tiling import expert_tile
from finback.kernels.quant.fp8 import Activations, operand
from finback.kernels.quant.weight import Weight


class Pairs(NamedTuple):
    lists: Tensor  # each expert's pairs. Without counts nothing was sorted: each pair's expert
    counts: Tensor | None = None
    written: Tensor | None = None  # how many of each expert's outputs the first product has stored


@triton.jit
def _expert_at(place: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """Experts run from the last one down, first every second one and then the rest.

    The shared ones are last, and bound by arithmetic. So each runs beside others' reading.
    """
    expert = EXPERTS - 1 - 2 * place
    return tl.where(expert < 0, expert + (EXPERTS - 1 | 1), expert)


@triton.jit
def _sizes(counts: tl.tensor, EXPERTS: tl.constexpr, BINS: tl.constexpr) -> tl.tensor:
    places = tl.arange(0, BINS)
    return tl.load(counts + _expert_at(places, EXPERTS), places < EXPERTS, 0)


@triton.jit
def _find_tile(lists: tl.tensor, counts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr,
               BINS: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tensor:  # fmt: skip
    """A tile's expert, its first place in that expert's list and among all pairs, and its pairs."""
    if counts is None:
        expert = tl.load(lists + tile)
        return expert, 0, tile, (expert >= 0).to(tl.int32)
    else:
        sizes = _sizes(counts, EXPERTS, BINS)
        ends = tl.cumsum(tl.cdiv(sizes, BLOCK_M))
        before = tl.sum((ends <= tile).to(tl.int32))
        first = (tile - tl.max(tl.where(ends <= tile, ends, 0))) * BLOCK_M
        expert = _expert_at(before, EXPERTS)
        left = tl.load(counts + expert, before < EXPERTS, 0) - first
        return expert, first, tl.sum(tl.where(ends <= tile, sizes, 0)) + first, left


@triton.jit
def _begin(written: tl.tensor, FIRST: tl.constexpr, HOPPER: tl.constexpr) -> None:
    """The second product starts only once every program of the first has, so it blocks none."""
    if written is None:
        pdl_launch_and_wait(HOPPER)
    else:
        if FIRST:
            pdl_wait(HOPPER)
        pdl_launch_dependents(HOPPER)


@triton.jit
def _announce(written: tl.tensor, outputs: tl.tensor) -> None:
    tl.debug_barrier()  # one thread speaks for the stores of all
    tl.atomic_add(written, outputs, sem="release")


@triton.jit
def _await_outputs(written: tl.tensor, outputs: tl.tensor) -> None:
    while tl.atomic_add(written, 0, sem="acquire") < outputs:
        pass


@triton.jit(do_not_specialize=["tokens"])
def _grouped(x: tl.tensor, x_scales: tl.tensor, w: tl.tensor, scales: tl.tensor, gains: tl.tensor,
             FORM: tl.constexpr, out: tl.tensor, weights: tl.tensor, lists: tl.tensor,
             counts: tl.tensor, written: tl.tensor, tokens: tl.tensor, EXPERTS: tl.constexpr,
             BINS: tl.constexpr, PER_TOKEN: tl.constexpr, N: tl.constexpr, BLOCK_M: tl.constexpr,
             BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
             SPREAD: tl.constexpr, REPEAT: tl.constexpr, TAIL: tl.constexpr, AHEAD: tl.constexpr,
             HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Without `weights`: from tokens to sorted pairs, gated. With: from those back to pairs."""
    GATED: tl.constexpr = weights is None
    ROWS: tl.constexpr = 2 * N if GATED else N
    LANES: tl.constexpr = (ROWS + BLOCK_N - 1) // BLOCK_N // REPEAT
    # With no loop over the depth, the loop over tiles side by side is the one that is pipelined.
    UNROLL: tl.constexpr = (FORM.depth + BLOCK_K - 1) // BLOCK_K if REPEAT > 1 else 1
    _begin(written, GATED, HOPPER)
    program, turns = tl.program_id(0), 1
    # The grid fits the expected share of the pairs. Further turns cover an unlucky one.
    if SPREAD > 1 and counts is not None:
        needed = tl.sum(tl.cdiv(_sizes(counts, EXPERTS, BINS), BLOCK_M)) * LANES
        turns = tl.cdiv(needed - program, tl.num_programs(0))
    for turn in range(turns):
        tile = (program + turn * tl.num_programs(0)) // LANES
        expert, first, place, left = _find_tile(lists, counts, tile, EXPERTS, BINS, BLOCK_M)
        for short in tl.static_range(2 if TAIL else 1):
            if (left > 0) & ((left <= TAIL) == short):
                m = tl.arange(0, TAIL if short else BLOCK_M)
                live, places = m < left, (place + m).to(tl.int64)
                pair = places
                if counts is not None:
                    pair = tl.load(lists + expert * tokens + first + m, live, 0).to(tl.int64)
                if GATED:
                    source, sources, target, weight = pair // PER_TOKEN, tokens, places, 1.0
                else:
                    source, sources, target = places, tokens * PER_TOKEN, pair
                    weight = tl.load(weights + pair, live)[:, None]
                    if written is not None:
                        _await_outputs(written + expert, (first + left) * FORM.depth)
                held = None
                if REPEAT > 1 and x_scales is not None:
                    held = hold_rows(x + source * FORM.depth, live, FORM.depth, BLOCK_K)
                for step in tl.range(REPEAT, num_stages=STAGES):
                    block = program % LANES * REPEAT + step
                    acc = matrix_product(
                        x, x_scales, sources, source, live, w, scales, gains, expert * ROWS,
                        block * BLOCK_N, 0, FORM, FORM.depth, N, GATED, 1, BLOCK_N, BLOCK_K,
                        STAGES, UNROLL, HOPPER, held, AHEAD,
                    )  # fmt: skip
                    epilogue(out + target * N, live, acc * weight, block, N, GATED, KEEP=GATED)
                if GATED and written is not None:
                    SPAN: tl.constexpr = REPEAT * BLOCK_N // 2
                    columns = tl.minimum(SPAN, N - program % LANES * SPAN)
                    _announce(written + expert, tl.minimum(left, BLOCK_M) * columns)
    if not GATED and written is not None and program == tl.num_programs(0) - 1:
        pdl_wait(HOPPER)  # the next kernel waits only for this one


def grouped_product(
    x: Activations, bank: Weight, out: Tensor, weights: Tensor | None, chosen: Pairs,
    tokens: int, count: int, spread: int,
) -> None:  # fmt: skip
    (pairs, width), tile = out.shape, expert_tile(len(out) // spread, count, bank)
    lanes = triton.cdiv(bank.rows // count, tile.n * tile.repeat)
    tiles = pairs if chosen.counts is None else min(pairs, pairs // (tile.m * spread) + count)
    device.launch(
        _grouped, (tiles * lanes,), *operand(x, bank), *matrix_arguments(bank),
        out, weights, *chosen, tokens, count, triton.next_power_of_2(count), pairs // tokens, width,
        SPREAD=spread, REPEAT=tile.repeat, TAIL=tile.tail, AHEAD=tile.ahead, **tile.options(bank),
    )  # fmt: skip
