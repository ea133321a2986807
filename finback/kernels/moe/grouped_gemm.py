"""The grouped GEMM, for any format and card: a program for each tile of an expert's pairs.

The gated projection gathers tokens, and writes rows in the order of the sorted pairs. The down
projection reads those, and scatters weighted rows back to the pairs. `experts` gives the shapes.

The down projection need not wait for the whole of the gated one, whose last programs would leave
most SMs idle. Each of its tiles waits until its own expert's rows are written.

A few tokens are not sorted. Each pair then has a tile, with a row for each token, and the last pair
at an expert does the work of all. Rows stay in the order of the pairs.
"""

import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.config.mlp import ClampedSwiGLU
from finback.kernels import device
from finback.kernels.device import pdl_wait
from finback.kernels.gemm.epilogue import epilogue, load_bias
from finback.kernels.gemm.mainloop import load_all_blocks, mainloop, weight_arguments
from finback.kernels.moe.overlap import expert_at, pdl_begin, signal_written, wait_written
from finback.kernels.moe.sort import SortedPairs
from finback.kernels.moe.tiling import choose_expert_tile
from finback.kernels.quant.fp8 import Activations, gemm_operand
from finback.kernels.quant.weight import Weight


@triton.jit
def _counts_in_order(counts: tl.tensor, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr) -> tl.tensor:
    places = tl.arange(0, BLOCK_E)
    return tl.load(counts + expert_at(places, EXPERTS), places < EXPERTS, 0)


@triton.jit
def _sorted_tile(counts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr,
                 BLOCK_M: tl.constexpr) -> tl.tensor:  # fmt: skip
    """A tile's expert, its start in that expert's list and among all pairs, and the pairs left."""
    sizes = _counts_in_order(counts, EXPERTS, BLOCK_E)
    tile_ends = tl.cumsum(tl.cdiv(sizes, BLOCK_M))
    experts_before = tl.sum((tile_ends <= tile).to(tl.int32))
    first = (tile - tl.max(tl.where(tile_ends <= tile, tile_ends, 0))) * BLOCK_M
    expert = expert_at(experts_before, EXPERTS)
    remaining = tl.load(counts + expert, experts_before < EXPERTS, 0) - first
    pairs_before = tl.sum(tl.where(tile_ends <= tile, sizes, 0))
    return expert, first, pairs_before + first, remaining


@triton.jit
def _unsorted_tile(ids: tl.tensor, tokens: tl.tensor, pair: tl.tensor,
                   PAIRS_PER_TOKEN: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_M: tl.constexpr
                   ) -> tl.tensor:  # fmt: skip
    """Returns the pair's expert, each token's pair at that expert or -1, and whether to run.

    Only the expert's last pair runs, so that its weights are read once.
    """
    token = tl.arange(0, BLOCK_M)[:, None]
    place = tl.arange(0, BLOCK_P)[None, :]
    every_pair = token * PAIRS_PER_TOKEN + place
    chosen = tl.load(ids + every_pair, (token < tokens) & (place < PAIRS_PER_TOKEN), -1)
    expert = tl.load(ids + pair)
    pairs = tl.max(tl.where(chosen == expert, every_pair, -1), 1)
    return expert, pairs, ((expert >= 0) & (tl.max(pairs) == pair)).to(tl.int32)


@triton.jit(do_not_specialize=["tokens"])
def _grouped_gemm(x: tl.tensor, x_scales: tl.tensor,
                  w: tl.tensor, scales: tl.tensor, channel_scales: tl.tensor, W: tl.constexpr,
                  bias: tl.tensor, out: tl.tensor, weights: tl.tensor,
                  lists: tl.tensor, counts: tl.tensor, written: tl.tensor, tokens: tl.tensor,
                  EXPERTS: tl.constexpr, EP_SIZE: tl.constexpr, PAIRS_PER_TOKEN: tl.constexpr,
                  N: tl.constexpr, CLAMPED: tl.constexpr,
                  BLOCK_E: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_M: tl.constexpr,
                  BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
                  REPEAT: tl.constexpr, TAIL: tl.constexpr, PREFETCH: tl.constexpr,
                  UNROLL: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """The gated projection is the one without `weights`. `Tile` explains the last constants."""
    GATED: tl.constexpr = weights is None
    EXPERT_ROWS: tl.constexpr = 2 * N if GATED else N
    PROGRAMS_N: tl.constexpr = (EXPERT_ROWS + BLOCK_N - 1) // BLOCK_N // REPEAT  # for each tile
    # The mainloop hides the latency of the bias, but a tall tile has no registers to hold it.
    BIAS_FIRST: tl.constexpr = BLOCK_M < 64
    pdl_begin(written, GATED, HOPPER)
    program = tl.program_id(0)
    turns = 1
    # The grid fits the expected share of the pairs. Further turns cover an unlucky one.
    if EP_SIZE > 1 and counts is not None:
        tiles = tl.sum(tl.cdiv(_counts_in_order(counts, EXPERTS, BLOCK_E), BLOCK_M))
        turns = tl.cdiv(tiles * PROGRAMS_N - program, tl.num_programs(0))
    for turn in range(turns):
        tile = (program + turn * tl.num_programs(0)) // PROGRAMS_N
        if counts is None:  # nothing was sorted: `lists` holds each pair's expert
            expert, pairs, remaining = _unsorted_tile(
                lists, tokens, tile, PAIRS_PER_TOKEN, BLOCK_P, BLOCK_M
            )
        else:
            expert, first, first_sorted, remaining = _sorted_tile(
                counts, tile, EXPERTS, BLOCK_E, BLOCK_M
            )
        # The body is compiled for both heights, and one of them runs.
        for is_tail in tl.static_range(2 if TAIL else 1):
            if (remaining > 0) & ((remaining <= TAIL) == is_tail):
                if counts is None:
                    live = pairs >= 0
                    pair = tl.maximum(pairs, 0).to(tl.int64)
                    sorted_rows = pair
                else:
                    m = tl.arange(0, TAIL if is_tail else BLOCK_M)
                    live = m < remaining
                    sorted_rows = (first_sorted + m).to(tl.int64)
                    pair = tl.load(lists + expert * tokens + first + m, live, 0).to(tl.int64)
                if GATED:
                    x_rows = pair // PAIRS_PER_TOKEN
                    x_height = tokens
                    out_rows = sorted_rows
                    weight = 1.0
                else:
                    x_rows = sorted_rows
                    x_height = tokens * PAIRS_PER_TOKEN
                    out_rows = pair
                    weight = tl.load(weights + pair, live)[:, None]
                    if written is not None:
                        wait_written(written + expert, (first + remaining) * W.k)
                x_blocks = None
                if REPEAT > 1 and x_scales is not None:
                    x_blocks = load_all_blocks(x + x_rows * W.k, live, W.k, BLOCK_K)
                for repeat in tl.range(REPEAT, num_stages=STAGES):
                    block = program % PROGRAMS_N * REPEAT + repeat
                    if bias is not None and BIAS_FIRST:
                        offset = load_bias(bias + expert * EXPERT_ROWS, block, N, GATED, BLOCK_N)
                    acc = mainloop(
                        x, x_scales, x_height, x_rows, live, w, scales, channel_scales, W,
                        first_row=expert * EXPERT_ROWS, first_column=block * BLOCK_N, split=0,
                        X_STRIDE=W.k, N=N, GATED=GATED, SPLITS=1,
                        BLOCK_N=BLOCK_N, BLOCK_K=BLOCK_K, STAGES=STAGES, HOPPER=HOPPER,
                        x_blocks=x_blocks, UNROLL=UNROLL, PREFETCH=PREFETCH,
                    )  # fmt: skip
                    if bias is not None and not BIAS_FIRST:
                        offset = load_bias(bias + expert * EXPERT_ROWS, block, N, GATED, BLOCK_N)
                    if bias is not None:
                        acc += offset.to(tl.float32)[None, :]
                    epilogue(
                        out + out_rows * N, live, acc * weight, block, N, GATED,
                        KEEP_IN_L2=GATED, CLAMPED=CLAMPED,
                    )  # fmt: skip
                if GATED and written is not None:
                    COLUMNS: tl.constexpr = REPEAT * BLOCK_N // 2
                    columns = tl.minimum(COLUMNS, N - program % PROGRAMS_N * COLUMNS)
                    signal_written(written + expert, tl.minimum(remaining, BLOCK_M) * columns)
    if not GATED and written is not None and program == tl.num_programs(0) - 1:
        pdl_wait(HOPPER)  # the next kernel waits only for this one


def grouped_gemm(
    x: Activations, bank: Weight, out: Tensor, weights: Tensor | None, ids: Tensor,
    by_expert: SortedPairs | None, ep_size: int, overlaps: bool,
    bias: Tensor | None, clamped: ClampedSwiGLU | None,
) -> None:  # fmt: skip
    """One projection. Without `by_expert`, a tile has a row for each token."""
    pairs, width = out.shape
    expert_rows = 2 * width if weights is None else width
    experts = bank.rows // expert_rows
    tile = choose_expert_tile(pairs // ep_size, experts, bank, ep_size)
    lists: tuple[Tensor | None, ...] = (ids, None, None)
    tiles = pairs
    if by_expert:
        lists = (by_expert.lists, by_expert.counts, by_expert.written if overlaps else None)
        tiles = min(pairs, pairs // (tile.m * ep_size) + experts)
    # With no loop over k, the loop over tiles side by side is the one that is pipelined.
    unroll = cdiv(bank.k, tile.k) if tile.repeat > 1 else tile.unroll
    device.launch(
        _grouped_gemm, (tiles * cdiv(expert_rows, tile.n * tile.repeat),),
        *gemm_operand(x, bank), *weight_arguments(bank), bias, out, weights, *lists, len(ids),
        EXPERTS=experts, EP_SIZE=ep_size, PAIRS_PER_TOKEN=ids.shape[1], N=width, CLAMPED=clamped,
        BLOCK_E=triton.next_power_of_2(experts), BLOCK_P=triton.next_power_of_2(ids.shape[1]),
        REPEAT=tile.repeat, TAIL=tile.tail, PREFETCH=tile.prefetch, UNROLL=unroll,
        **tile.options(bank),
    )  # fmt: skip
