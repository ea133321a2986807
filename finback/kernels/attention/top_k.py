"""An exact top-k of each row of index scores, as the cache slots of the chosen tokens.

    scores  [rows, columns] in float32. A row is as long as its token's context, in keys
    out     [rows, top_k] in int32: the slots, unsorted, then -1

Of equal scores the earlier tokens win, so all ranks that see the same scores choose alike. A row
of no more than `top_k` takes all of its tokens, and its scores are not read.

With a `span` above 1, a score stands for a block of so many keys, and `out` numbers the blocks.

A program takes a row, and reads it twice, with no sort and no atomics:

1. It folds the row into 2 * top_k lanes. The k-th largest of their maxima is a floor for the k-th
   score.
2. It lists the tokens that reach the floor. For scores in random order that is about 1.5 * top_k.
3. It finds the k-th among those, in registers, by an interpolation search.

If the list overflows, further passes raise the floor until it fits. A long row is bound by what
one SM can read and compare, and a short one by the barriers of the two searches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.config import PAGE
from finback.kernels import device
from finback.kernels.attention.index_plan import IndexRound
from finback.kernels.attention.tiling import choose_top_k_tile
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.float_bits import flip_negatives

NO_TOKEN = tl.constexpr(-1)
INT32_MAX = tl.constexpr(2**31 - 1)
WORD_BITS = tl.constexpr(32)
MAX_GUESSES = tl.constexpr(16)  # of a search, which usually needs 4 to 7
STAGES = tl.constexpr(4)  # of a pass over a row, which only its own SM's loads can hide


def choose_top_k_reference(scores: Tensor, out: Tensor, plan: IndexRound, span: int = 1) -> None:
    lengths = (plan.lengths()[:, None] + span - 1) // span
    positions = torch.arange(int(lengths.max()), device=out.device)
    seen = scores[:, : len(positions)].masked_fill(positions >= lengths, -torch.inf)
    chosen = seen.argsort(descending=True, stable=True)[:, : out.shape[1]].sort().values
    is_token = chosen < lengths
    if span == 1:
        chosen = plan.slots(plan.page_offsets[plan.tokens, None], chosen * is_token)
    out.fill_(NO_TOKEN.value)
    out[:, : chosen.shape[1]] = torch.where(is_token, chosen, NO_TOKEN.value)


@triton.jit
def _keys(scores: tl.tensor, positions: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Integers that order tokens by score, and then the earlier first. So no two are equal."""
    bits = (scores + 0.0).to(tl.int32, bitcast=True)  # adding zero makes -0 equal to 0
    ordered = tl.where(live, flip_negatives(bits), -INT32_MAX - 1)
    return (ordered.to(tl.int64) << 32) | (positions ^ INT32_MAX).to(tl.uint32).to(tl.int64)


@triton.jit
def _load_block(row: tl.tensor, first: tl.tensor, length: tl.tensor, PAGE: tl.constexpr,
                BLOCK: tl.constexpr) -> tl.tensor:  # fmt: skip
    """The arguments of `_keys`, for BLOCK scores."""
    lanes = tl.arange(0, BLOCK)
    # Masked by whole pages, or each load would take a single score.
    scores = tl.load(row + first + lanes, lanes < tl.cdiv(length - first, PAGE) * PAGE)
    return scores, first + lanes, lanes < length - first


@triton.jit
def _score_of(key: tl.tensor) -> tl.tensor:
    return flip_negatives((key >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Rounded up, and with no overflow."""
    return (low | high) - ((low ^ high) >> 1)


@triton.jit
def _log_error(count: tl.tensor, K: tl.constexpr, MOST: tl.constexpr) -> tl.tensor:
    """How far a count is above the middle of those that would do. It is finite for 0 too."""
    return tl.log2(tl.cast(2 * count + 1, tl.float32) * (1 / (K + MOST + 1)))


@triton.jit
def _threshold(keys: tl.tensor, live: tl.tensor, num_live: tl.tensor, K: tl.constexpr,
               MOST: tl.constexpr) -> tl.tensor:  # fmt: skip
    """A value that from K to MOST of the keys reach. One lies from `low` to `high` throughout.

    In a tail, the logarithm of the count falls about linearly with the score. So it guesses by
    false position, in the Illinois form. What ties and infinities leave over is bisected.
    """
    scores = (keys >> 32).to(tl.int32)
    low = tl.min(tl.where(live, scores, INT32_MAX)).to(tl.int64) << 32
    high = tl.max(scores).to(tl.int64) << 32 | INT32_MAX
    low_count = num_live
    low_error = _log_error(num_live, K, MOST)
    high_error = _log_error(0, K, MOST)
    last_error = 0.0
    guesses = 0
    while (low_count > MOST) & (low < high):
        fraction = low_error / (low_error - high_error)
        score = _score_of(low) + fraction * (_score_of(high) - _score_of(low))
        trial = flip_negatives(score.to(tl.int32, bitcast=True)).to(tl.int64) << 32
        is_useful = (guesses < MAX_GUESSES) & (low < trial) & (trial <= high)
        trial = tl.where(is_useful, trial, _middle(low, high))
        count = tl.sum((keys >= trial).to(tl.int32))
        error = _log_error(count, K, MOST)
        damping = tl.where(error * last_error >= 0, 0.5, 1.0)  # of an end that stays twice
        if count >= K:
            low = trial
            low_count = count
            low_error = error
            high_error *= damping
        else:
            high = trial - 1
            high_error = error
            low_error *= damping
        last_error = error
        guesses += 1
    return low


@triton.jit
def _row_floor(row: tl.tensor, length: tl.tensor, K: tl.constexpr, PAGE: tl.constexpr,
               BLOCK: tl.constexpr) -> tl.tensor:  # fmt: skip
    """As `_threshold` with a MOST of BLOCK, for a whole row. It takes a pass for each bit."""
    bit = tl.full((), 63, tl.int64)
    floor = tl.full((), 1, tl.int64) << bit  # the lowest key. Flipping any bit raises it
    while bit >= 0:
        trial = floor ^ (tl.full((), 1, tl.int64) << bit)
        counts = tl.zeros((BLOCK,), tl.int32)
        for first in range(0, length, BLOCK):
            counts += (_keys(*_load_block(row, first, length, PAGE, BLOCK)) >= trial).to(tl.int32)
        count = tl.sum(counts)
        floor = tl.where(count >= K, trial, floor)
        bit = tl.where((count >= K) & (count <= BLOCK), -1, bit - 1)
    return floor


@triton.jit
def _list_candidates(row: tl.tensor, length: tl.tensor, floor: tl.tensor, candidates: tl.tensor,
                     PAGE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Count the tokens that reach a score or a key, and store the positions of BLOCK of them.

    Prefix sums are costly. So a lane first notes 32 blocks in one word.
    """
    lanes = tl.arange(0, BLOCK)
    total = 0
    for start in range(0, length, WORD_BITS * BLOCK):
        words = tl.zeros((BLOCK,), tl.int32)
        counts = tl.zeros((BLOCK,), tl.int32)
        block_bit = tl.full((), 1, tl.int32)
        end = tl.minimum(start + WORD_BITS * BLOCK, length)
        for first in tl.range(start, end, BLOCK, num_stages=STAGES):
            scores, positions, live = _load_block(row, first, length, PAGE, BLOCK)
            values = scores if floor.dtype == tl.float32 else _keys(scores, positions, live)
            reaches = live & (values >= floor)
            words = tl.where(reaches, words | block_bit, words)
            counts = tl.where(reaches, counts + 1, counts)
            block_bit <<= 1
        places = total + tl.cumsum(counts, 0) - counts
        total += tl.sum(counts)
        for _ in range(tl.max(counts)):
            lowest_bit = words & -words
            exponent = (lowest_bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127
            listed = start + exponent * BLOCK + lanes
            tl.store(candidates + places, listed, (words != 0) & (places < BLOCK))
            words ^= lowest_bit
            places += 1
    tl.debug_barrier()  # other threads read them
    return total


@triton.jit
def _slots(page_table: tl.tensor, keys: tl.tensor, live: tl.tensor, PAGE: tl.constexpr,
           RATIO: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:  # fmt: skip
    if SPAN > 1:
        return tl.where(live, keys, NO_TOKEN)
    else:
        positions = keys * RATIO
        pages = tl.load(page_table + positions // PAGE, live, 0)
        return tl.where(live, (pages * PAGE + positions % PAGE) // RATIO, NO_TOKEN)


@triton.jit(do_not_specialize=["first_token", "token_step"])
def _top_k(scores: tl.tensor, out: tl.tensor, candidates: tl.tensor,
           positions: tl.tensor, page_offsets: tl.tensor, pages: tl.tensor,
           first_token: tl.tensor, token_step: tl.tensor,
           COLUMNS: tl.constexpr, K: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
           RATIO: tl.constexpr, SPAN: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    token = first_token + tl.program_id(0) * token_step
    length = (tl.load(positions + token) + 1) // RATIO
    if SPAN > 1:
        length = tl.cdiv(length, SPAN)
    page_table = pages + tl.load(page_offsets + token)
    row = scores + tl.program_id(0) * COLUMNS
    out += tl.program_id(0) * K
    candidates += tl.program_id(0) * BLOCK
    lanes = tl.arange(0, BLOCK)
    pdl_launch_and_wait(HOPPER)
    if length <= K:
        targets = out + lanes
        tl.store(targets, _slots(page_table, lanes, lanes < length, PAGE, RATIO, SPAN), lanes < K)
    else:
        # Neighbours, whose scores are alike, go to different lanes. That keeps the floor high.
        maxima = tl.full((BLOCK,), -float("inf"), tl.float32)
        for first in tl.range(0, length, BLOCK, num_stages=STAGES):
            block, _positions, live = _load_block(row, first, length, PAGE, BLOCK)
            maxima = tl.where(live & (block > maxima), block, maxima)
        keys = _keys(maxima, lanes, lanes < length)
        # The slack saves rounds.
        is_high = keys >= _threshold(keys, lanes < length, tl.minimum(length, BLOCK), K, K + K // 8)
        floor = tl.min(tl.where(is_high, maxima, float("inf")))
        count = _list_candidates(row, length, floor, candidates, PAGE, BLOCK)
        if (count > BLOCK) | (count < K):  # too few only among NaNs, which reach no score
            floor_key = _row_floor(row, length, K, PAGE, BLOCK)
            count = _list_candidates(row, length, floor_key, candidates, PAGE, BLOCK)

        listed = tl.load(candidates + lanes, lanes < count, 0)
        slots = _slots(page_table, listed, lanes < count, PAGE, RATIO, SPAN)  # beside the scores
        keys = _keys(tl.load(row + listed), listed, lanes < count)
        kept = (keys >= _threshold(keys, lanes < count, count, K, K)) & (lanes < count)
        places = tl.cumsum(kept.to(tl.int32), 0) - 1
        tl.store(out + places, slots, kept)


def choose_top_k_triton(scores: Tensor, out: Tensor, plan: IndexRound, span: int = 1) -> None:
    rows, top_k = out.shape
    tile = choose_top_k_tile(top_k)
    device.launch(
        _top_k, (rows,), scores, out, out.new_empty(rows, tile.lanes),
        plan.positions, plan.page_offsets, plan.pages, plan.tokens.start, plan.tokens.step,
        COLUMNS=scores.stride(0), K=top_k, PAGE=PAGE, BLOCK=tile.lanes, RATIO=plan.ratio,
        SPAN=span, num_warps=tile.warps,
    )  # fmt: skip


choose_top_k = device.dispatch(choose_top_k_triton, choose_top_k_reference, float32=True)
