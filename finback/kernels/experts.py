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
from finback.kernels.linear import gated_linear_reference
from finback.kernels.tiles import Tile, finish, product, weight_rows

# So few tokens rarely meet at a routed expert, so each pair is a tile and nothing is sorted.
UNSORTED_TOKENS = 2


def experts_reference(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """Each pair's weighted output, [tokens, experts a token, width].

    A token's experts must differ. Expert -1 leaves its output unset.
    """
    out = x.new_zeros(*ids.shape, x.shape[1])
    for expert in ids[ids >= 0].unique().tolist():
        token, place = torch.where(ids == expert)
        y = gated_linear_reference(x[token], gate_up[expert]) @ down[expert].T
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
def _find_tile(counts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, BINS: tl.constexpr,
               BLOCK_M: tl.constexpr) -> tl.tensor:  # fmt: skip
    """A tile's expert, its first place in that expert's list and among all pairs, and its pairs."""
    experts = tl.arange(0, BINS)
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    ends = tl.cumsum(tl.cdiv(sizes, BLOCK_M))
    expert = tl.sum((ends <= tile).to(tl.int32))
    first = (tile - tl.max(tl.where(ends <= tile, ends, 0))) * BLOCK_M
    left = tl.load(counts + expert, expert < EXPERTS, 0) - first
    return expert, first, tl.sum(tl.where(ends <= tile, sizes, 0)) + first, left


@triton.jit(do_not_specialize=["tokens"])
def _grouped(x: tl.tensor, bank: tl.tensor, out: tl.tensor, weights: tl.tensor, lists: tl.tensor,
             counts: tl.tensor, tokens: tl.tensor, EXPERTS: tl.constexpr, BINS: tl.constexpr,
             PER_TOKEN: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr,
             BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, HOPPER: tl.constexpr
             ) -> None:  # fmt: skip
    """Without `weights`: from tokens to sorted pairs, gated. With: from those back to pairs.

    Without `counts` nothing was sorted, and `lists` holds each pair's expert.
    """
    GATED: tl.constexpr = weights is None
    ROWS: tl.constexpr = 2 * N if GATED else N
    BLOCKS: tl.constexpr = (ROWS + BLOCK_N - 1) // BLOCK_N
    await_inputs(HOPPER)
    tile, block, m = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS, tl.arange(0, BLOCK_M)
    if counts is None:
        expert, place = tl.load(lists + tile), tile
        left = (expert >= 0).to(tl.int32)
    else:
        expert, first, place, left = _find_tile(counts, tile, EXPERTS, BINS, BLOCK_M)
    if left <= 0:
        return
    live, places = m < left, (place + m).to(tl.int64)
    if counts is None:
        pair = places
    else:
        pair = tl.load(lists + expert * tokens + first + m, live, 0).to(tl.int64)
    w_rows = bank + expert.to(tl.int64) * ROWS * K + weight_rows(block, N, BLOCK_N, GATED) * K
    if GATED:
        acc = product(x + pair // PER_TOKEN * K, live, w_rows, K, 1, BLOCK_K)
        finish(out + places * N, live, acc, block, N, True)
    else:
        weight = tl.load(weights + pair, live)
        acc = product(x + places * K, live, w_rows, K, 1, BLOCK_K)
        finish(out + pair * N, live, acc * weight[:, None], block, N, False)


def expert_tile(pairs: int, experts: int) -> Tile:
    """Tall enough that most experts' weights are read once."""
    if pairs <= 8 * experts:
        return Tile(16, 64, 128, warps=4, stages=4)
    if pairs <= 64 * experts:
        return Tile(64, 128, 64, warps=4, stages=3)
    return Tile(128, 256 if device.card().hopper else 128, 64, warps=8, stages=4)


def _sorted(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    tokens, per_token = ids.shape
    lists, counts = ids.new_empty(experts, tokens), ids.new_empty(experts)
    block, warps = (128, 4) if tokens <= 256 else (1024, 16)
    sizes = (tokens, per_token, triton.next_power_of_2(per_token), block)
    device.launch(_sort, (experts,), ids, lists, counts, *sizes, num_warps=warps)
    return lists, counts


def experts_triton(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    (tokens, per_token), (count, width, inner), pairs = ids.shape, down.shape, ids.numel()
    tile = expert_tile(pairs, count)
    order: tuple[Tensor, Tensor | None]
    if tokens <= UNSORTED_TOKENS:
        tiles, order = pairs, (ids, None)
    else:
        tiles, order = min(pairs, pairs // tile.m + count), _sorted(ids, count)
    hidden, out = x.new_empty(pairs, inner), x.new_empty(tokens, per_token, width)
    for source, bank, target, scales in (x, gate_up, hidden, None), (hidden, down, out, weights):
        device.launch(
            _grouped, (tiles * triton.cdiv(bank.shape[1], tile.n),),
            source, bank, target, scales, *order, tokens, count, triton.next_power_of_2(count),
            per_token, target.shape[-1], bank.shape[2], **tile.options(),
        )  # fmt: skip
    return out


experts = device.dispatch(experts_triton, experts_reference)
