"""The experts of a MoE layer: sort by expert, then two grouped products, the first one gated.

A pair is one token's use of one expert. Up to about 300 pairs an expert the time is that of
reading the chosen experts' weights once; beyond that it is arithmetic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import await_inputs
from finback.kernels.fp8 import Activations, operand, plain
from finback.kernels.linear import gated_linear_reference, linear_reference
from finback.kernels.matrix import Matrix
from finback.kernels.product_tiling import expert_tile, split_experts
from finback.kernels.products import matrix_arguments, matrix_product
from finback.kernels.tiles import finish, join_splits

# So few tokens rarely meet at a routed expert, so each pair is a tile and nothing is sorted.
UNSORTED_TOKENS = 2


def experts_reference(
    x: Activations, gate_up: Matrix, down: Matrix, ids: Tensor, weights: Tensor, spread: int = 1
) -> Tensor:
    """Each pair's weighted output, [tokens, experts a token, width].

    A token's experts must differ. Expert -1 leaves its output unset. About one pair in `spread`
    has an expert here.
    """
    x, width, rows = plain(x), gate_up.depth, 2 * down.depth
    out = x.new_zeros(*ids.shape, width)
    for expert in ids[ids >= 0].unique().tolist():
        token, place = torch.where(ids == expert)
        hidden = gated_linear_reference(x[token], gate_up.slice(expert * rows, rows))
        y = linear_reference(hidden, down.slice(expert * width, width))
        out[token, place] = (y * weights[token, place, None]).to(x.dtype)
    return out


@triton.jit(do_not_specialize=["tokens"])
def _sort(ids: tl.tensor, lists: tl.tensor, counts: tl.tensor, tokens: tl.tensor,
          PER_TOKEN: tl.constexpr, PLACES: tl.constexpr, BLOCK: tl.constexpr, HOPPER: tl.constexpr
          ) -> None:  # fmt: skip
    """One program for each expert lists and counts its pairs."""
    await_inputs(HOPPER)
    expert, place, count = tl.program_id(0), tl.arange(0, PLACES)[None, :], 0
    for start in range(0, tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)[:, None]
        pairs = token * PER_TOKEN + place
        chosen = tl.load(ids + pairs, (token < tokens) & (place < PER_TOKEN), -1)
        pair = tl.max(tl.where(chosen == expert, pairs, -1), 1)
        found = (pair >= 0).to(tl.int32)
        tl.store(lists + expert * tokens + count + tl.cumsum(found) - 1, pair, pair >= 0)
        count += tl.sum(found)
    tl.store(counts + expert, count)


@triton.jit
def _find_tile(lists: tl.tensor, counts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr,
               BINS: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tensor:  # fmt: skip
    """A tile's expert, its first place in that expert's list and among all pairs, and its pairs."""
    if counts is None:
        expert = tl.load(lists + tile)
        return expert, 0, tile, (expert >= 0).to(tl.int32)
    else:
        experts = tl.arange(0, BINS)
        sizes = tl.load(counts + experts, experts < EXPERTS, 0)
        ends = tl.cumsum(tl.cdiv(sizes, BLOCK_M))
        expert = tl.sum((ends <= tile).to(tl.int32))
        first = (tile - tl.max(tl.where(ends <= tile, ends, 0))) * BLOCK_M
        left = tl.load(counts + expert, expert < EXPERTS, 0) - first
        return expert, first, tl.sum(tl.where(ends <= tile, sizes, 0)) + first, left


@triton.jit(do_not_specialize=["tokens"])
def _grouped(x: tl.tensor, x_scales: tl.tensor, w: tl.tensor, scales: tl.tensor, gains: tl.tensor,
             FORM: tl.constexpr, partials: tl.tensor, arrivals: tl.tensor, SPLITS: tl.constexpr,
             out: tl.tensor, weights: tl.tensor, lists: tl.tensor, counts: tl.tensor,
             tokens: tl.tensor, EXPERTS: tl.constexpr, BINS: tl.constexpr, PER_TOKEN: tl.constexpr,
             N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
             STAGES: tl.constexpr, SPREAD: tl.constexpr, REPEAT: tl.constexpr, TAIL: tl.constexpr,
             HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Without `weights`: from tokens to sorted pairs, gated. With: from those back to pairs.

    Without `counts` nothing was sorted, and `lists` holds each pair's expert.
    """
    GATED: tl.constexpr = weights is None
    ROWS: tl.constexpr = 2 * N if GATED else N
    LANES: tl.constexpr = (ROWS + BLOCK_N - 1) // BLOCK_N // REPEAT
    # With no loop over the depth, the loop over tiles side by side is the one that is pipelined.
    UNROLL: tl.constexpr = (FORM.depth + BLOCK_K - 1) // BLOCK_K if REPEAT > 1 else 1
    await_inputs(HOPPER)
    program, split = tl.program_id(0), tl.program_id(1)
    # The grid fits the expected share of the pairs. Further turns cover an unlucky one.
    for turn in range(SPREAD):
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
                for step in tl.range(REPEAT, num_stages=STAGES):
                    block = program % LANES * REPEAT + step
                    acc = matrix_product(
                        x, x_scales, sources, source, live, w, scales, gains, expert * ROWS,
                        block * BLOCK_N, split, FORM, FORM.depth, N, GATED, SPLITS, BLOCK_N,
                        BLOCK_K, STAGES, UNROLL, HOPPER,
                    )  # fmt: skip
                    acc, done = join_splits(acc, live, partials, arrivals, program, split, SPLITS)
                    finish(out + target * N, done, acc * weight, block, N, GATED)


def _sorted(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    tokens, per_token = ids.shape
    lists, counts = ids.new_empty(experts, tokens), ids.new_empty(experts)
    block, warps = (128, 4) if tokens <= 256 else (1024, 16)
    sizes = (tokens, per_token, triton.next_power_of_2(per_token), block)
    device.launch(_sort, (experts,), ids, lists, counts, *sizes, num_warps=warps)
    return lists, counts


def experts_triton(
    x: Activations, gate_up: Matrix, down: Matrix, ids: Tensor, weights: Tensor, spread: int = 1
) -> Tensor:
    (tokens, per_token), pairs, count = ids.shape, ids.numel(), down.rows // gate_up.depth
    unsorted = tokens <= UNSORTED_TOKENS
    order = (ids, None) if unsorted else _sorted(ids, count)

    def multiply(source: Activations, bank: Matrix, scales: Tensor | None, width: int) -> Tensor:
        out, tile = plain(x).new_empty(pairs, width), expert_tile(pairs // spread, count, bank)
        tiles = pairs if unsorted else min(pairs, pairs // (tile.m * spread) + count)
        tiles *= triton.cdiv(bank.rows // count, tile.n * tile.repeat)
        tile = split_experts(tile, max(tiles // spread, 1), bank) if unsorted else tile
        device.launch(
            _grouped, (tiles, tile.splits),
            *operand(source, bank), *matrix_arguments(bank), *tile.meeting(tiles, out),
            out, scales, *order, tokens, count, triton.next_power_of_2(count), per_token, width,
            SPREAD=1 if unsorted else spread, REPEAT=tile.repeat, TAIL=tile.tail,
            **tile.options(bank),
        )  # fmt: skip
        return out

    hidden = multiply(x, gate_up, None, down.depth)
    return multiply(hidden, down, weights, gate_up.depth).view(tokens, per_token, -1)


experts = device.dispatch(experts_triton, experts_reference)
