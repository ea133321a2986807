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
    """Each pair's weighted output, [tokens, experts a token, width]. Expert -1 leaves it unset."""
    out = x.new_zeros(*ids.shape, x.shape[1])
    for expert in ids[ids >= 0].unique().tolist():
        token, place = torch.where(ids == expert)
        y = gated_linear_reference(x[token], gate_up[expert]) @ down[expert].T
        out[token, place] = (y * weights[token, place, None]).to(x.dtype)
    return out


@triton.jit(do_not_specialize=["pairs", "tile_count", "tile_pairs"])
def _sort(ids: tl.tensor, order: tl.tensor, tiles: tl.tensor, pairs: tl.tensor,
          tile_count: tl.tensor, tile_pairs: tl.tensor, BINS: tl.constexpr, BLOCK: tl.constexpr,
          EARLY: tl.constexpr) -> None:  # fmt: skip
    """One program for each expert lists its pairs, and its tiles as (expert, first, end)."""
    await_inputs(EARLY)
    expert, lane, bins = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, BINS)
    counts = tl.zeros((BINS,), tl.int32)
    for start in range(0, pairs, BLOCK):
        chosen = tl.load(ids + start + lane, start + lane < pairs, -1)
        counts += tl.histogram(tl.where(chosen < 0, BINS - 1, chosen), BINS)
    first = tl.sum(tl.where(bins < expert, counts, 0))
    first_tile = tl.sum(tl.where(bins < expert, tl.cdiv(counts, tile_pairs), 0))
    end = first
    for start in range(0, pairs, BLOCK):
        mine = (tl.load(ids + start + lane, start + lane < pairs, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(mine) - 1, start + lane, mine != 0)
        end += tl.sum(mine)
    # The last expert also writes the spare tiles, which are empty as they begin past its end.
    last = expert == tl.num_programs(0) - 1
    count = tl.where(last, tile_count - first_tile, tl.cdiv(end - first, tile_pairs))
    for start in range(0, count, BINS):
        i = start + bins
        tl.store(tiles + 3 * (first_tile + i), expert, i < count)
        tl.store(tiles + 3 * (first_tile + i) + 1, first + i * tile_pairs, i < count)
        tl.store(tiles + 3 * (first_tile + i) + 2, end, i < count)


@triton.jit
def _grouped(x: tl.tensor, bank: tl.tensor, out: tl.tensor, weights: tl.tensor, order: tl.tensor,
             tiles: tl.tensor, PER_TOKEN: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
             BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
             EARLY: tl.constexpr) -> None:  # fmt: skip
    """Without `weights`: from tokens to sorted pairs, gated. With: from those back to pairs."""
    GATED: tl.constexpr = weights is None
    ROWS: tl.constexpr = 2 * N if GATED else N
    BLOCKS: tl.constexpr = (ROWS + BLOCK_N - 1) // BLOCK_N
    await_inputs(EARLY)
    tile, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    if order is None:
        expert, first = tl.load(tiles + tile), tile
        end = tl.where(expert < 0, first, first + 1)
    else:
        expert, first = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1)
        end = tl.load(tiles + 3 * tile + 2)
    if first >= end:
        return
    place = (first + tl.arange(0, BLOCK_M)).to(tl.int64)
    live = place < end
    pair = place if order is None else tl.load(order + place, live, 0).to(tl.int64)
    w_rows = bank + expert.to(tl.int64) * ROWS * K + weight_rows(block, N, BLOCK_N, GATED) * K
    if GATED:
        acc = product(x + pair // PER_TOKEN * K, live, w_rows, K, 1, BLOCK_K)
        finish(out + place * N, live, acc, block, N, True)
    else:
        weight = tl.load(weights + pair, live)
        acc = product(x + place * K, live, w_rows, K, 1, BLOCK_K)
        finish(out + pair * N, live, acc * weight[:, None], block, N, False)


def expert_tiles(pairs: int, experts: int) -> tuple[Tile, Tile]:
    """Tiles for the two products: tall enough that most experts' weights are read once."""
    load = pairs / experts
    if load <= 12:
        return Tile(16, 64, 128, 4, 4), Tile(16, 64, 128, 4, 4)
    if load <= 28:
        return Tile(32, 128, 128, 4, 3), Tile(32, 128, 128, 4, 3)
    if load <= 64:
        return Tile(64, 128, 64, 4, 4), Tile(64, 128, 64, 4, 4)
    return Tile(128, 256, 64, 8, 4), Tile(128, 256, 64, 8, 4)


def _sorted_tiles(ids: Tensor, experts: int, tile_pairs: int) -> tuple[Tensor, Tensor]:
    pairs = ids.numel()
    count = min(pairs, pairs // tile_pairs + experts)
    order, tiles = ids.new_empty(pairs), ids.new_empty(count, 3)
    block = 512 if pairs <= 1024 else 4096
    arguments = (ids, order, tiles, pairs, count, tile_pairs, triton.next_power_of_2(experts + 1))
    device.launch(_sort, (experts,), *arguments, block, num_warps=4 if block == 512 else 16)
    return order, tiles


def experts_triton(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    (tokens, per_token), (count, width, inner) = ids.shape, down.shape
    up_tile, down_tile = expert_tiles(ids.numel(), count)
    order, tiles = None, ids.flatten()
    if tokens > UNSORTED_TOKENS:
        order, tiles = _sorted_tiles(ids, count, up_tile.m)
    hidden, out = x.new_empty(ids.numel(), inner), x.new_empty(tokens, per_token, width)
    products = [(x, gate_up, hidden, None, up_tile), (hidden, down, out, weights, down_tile)]
    for source, bank, target, scales, tile in products:
        grid = (len(tiles) * triton.cdiv(bank.shape[1], tile.n),)
        arguments = (source, bank, target, scales, order, tiles, per_token, target.shape[-1])
        device.launch(_grouped, grid, *arguments, bank.shape[2], **tile.options())
    return out


experts = device.dispatch(experts_triton, experts_reference)
