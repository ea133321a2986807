"""Candidates: the blocks of rows that one indexer likes best, to which later ones must keep.

    scores      [rows, columns] in float32, as `index_scores` leaves them
    candidates  [rows, blocks] in int32: the blocks' numbers, unsorted, then -1

A block's score is its best key's, and the newest block is always a candidate. A row with no more
blocks than that loses nothing, and its scores are not touched.

A program takes a row, so a long one is bound by what one SM can read or write.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.config import PAGE
from finback.kernels import device
from finback.kernels.attention.index_plan import IndexRound
from finback.kernels.attention.top_k import choose_top_k
from finback.kernels.device import pdl_launch_and_wait

TILE = 8192  # scores in one iteration
WARPS = 16


def _long_rows(plan: IndexRound, max_length: int) -> list[tuple[int, int]]:
    """Each with its length. For the references."""
    return [each for each in enumerate(plan.lengths().tolist()) if each[1] > max_length]


def score_blocks_reference(
    scores: Tensor, out: Tensor, plan: IndexRound, num_blocks: int, block: int
) -> None:
    for row, length in _long_rows(plan, num_blocks * block):
        newest = (length - 1) // block
        out[row, :newest] = scores[row, : newest * block].view(newest, block).amax(1)
        out[row, newest] = torch.inf


def keep_candidates_reference(
    scores: Tensor, candidates: Tensor, plan: IndexRound, block: int
) -> None:
    """Every other score becomes minus infinity."""
    for row, length in _long_rows(plan, candidates.shape[1] * block):
        blocks = torch.arange(length, device=scores.device) // block
        scores[row, :length].masked_fill_(~torch.isin(blocks, candidates[row]), -torch.inf)


@triton.jit
def _row_length(positions: tl.tensor, first_token: tl.tensor, token_step: tl.tensor,
                RATIO: tl.constexpr) -> tl.tensor:  # fmt: skip
    return (tl.load(positions + first_token + tl.program_id(0) * token_step) + 1) // RATIO


@triton.jit(do_not_specialize=["first_token", "token_step"])
def _score_blocks(scores: tl.tensor, out: tl.tensor, positions: tl.tensor, first_token: tl.tensor,
                  token_step: tl.tensor, COLUMNS: tl.constexpr, OUT_COLUMNS: tl.constexpr,
                  RATIO: tl.constexpr, NUM_BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
                  TILE: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    newest = tl.cdiv(_row_length(positions, first_token, token_step, RATIO), BLOCK) - 1
    scores += tl.program_id(0) * COLUMNS
    out += tl.program_id(0) * OUT_COLUMNS
    pdl_launch_and_wait(HOPPER)
    if newest >= NUM_BLOCKS:
        for first in tl.range(0, newest + 1, TILE // BLOCK, num_stages=3):
            blocks = first + tl.arange(0, TILE // BLOCK)
            places = scores + blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
            best = tl.max(tl.load(places, (blocks < newest)[:, None], 0.0), 1)
            tl.store(out + blocks, tl.where(blocks < newest, best, float("inf")), blocks <= newest)


@triton.jit(do_not_specialize=["first_token", "token_step"])
def _keep_candidates(scores: tl.tensor, candidates: tl.tensor, positions: tl.tensor,
                     first_token: tl.tensor, token_step: tl.tensor, COLUMNS: tl.constexpr,
                     RATIO: tl.constexpr, NUM_BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
                     TILE: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """The candidates' scores wait in registers while the row is wiped."""
    end = tl.cdiv(_row_length(positions, first_token, token_step, RATIO), BLOCK) * BLOCK
    scores += tl.program_id(0) * COLUMNS
    candidates += tl.program_id(0) * NUM_BLOCKS
    pdl_launch_and_wait(HOPPER)
    if end > NUM_BLOCKS * BLOCK:
        index = tl.arange(0, triton.next_power_of_2(NUM_BLOCKS))[:, None]
        live = index < NUM_BLOCKS
        blocks = tl.load(candidates + index, live, 0)
        places = scores + blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
        kept = tl.load(places, live)
        tl.debug_barrier()
        for first in range(0, end, TILE):
            columns = first + tl.arange(0, TILE)
            tl.store(scores + columns, -float("inf"), columns < end)
        tl.debug_barrier()
        tl.store(places, kept, live)


def score_blocks_triton(
    scores: Tensor, out: Tensor, plan: IndexRound, num_blocks: int, block: int
) -> None:
    device.launch(
        _score_blocks, (len(scores),), scores, out,
        plan.positions, plan.tokens.start, plan.tokens.step,
        COLUMNS=scores.stride(0), OUT_COLUMNS=out.stride(0), RATIO=plan.ratio,
        NUM_BLOCKS=num_blocks, BLOCK=block, TILE=TILE, num_warps=WARPS,
    )  # fmt: skip


def keep_candidates_triton(
    scores: Tensor, candidates: Tensor, plan: IndexRound, block: int
) -> None:
    device.launch(
        _keep_candidates, (len(scores),), scores, candidates,
        plan.positions, plan.tokens.start, plan.tokens.step,
        COLUMNS=scores.stride(0), RATIO=plan.ratio, NUM_BLOCKS=candidates.shape[1], BLOCK=block,
        TILE=TILE, num_warps=WARPS,
    )  # fmt: skip


score_blocks = device.dispatch(score_blocks_triton, score_blocks_reference, float32=True)
keep_candidates = device.dispatch(keep_candidates_triton, keep_candidates_reference, float32=True)


def choose_candidates(scores: Tensor, candidates: Tensor, plan: IndexRound, block: int) -> None:
    columns = cdiv(scores.shape[1], block * PAGE) * PAGE  # the top-k reads whole pages
    block_scores = scores.new_empty(len(scores), columns)
    score_blocks(scores, block_scores, plan, candidates.shape[1], block)
    choose_top_k(block_scores, candidates, plan, span=block)
