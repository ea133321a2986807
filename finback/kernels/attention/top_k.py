"""An exact top-k of each row of index scores, as the cache slots of the chosen tokens.

    scores  [rows, columns] in float32. A row is as long as its token's context
    out     [rows, top_k] in int32: slots in the order of their positions, then -1

Of equal scores the earlier tokens win, so all ranks that see the same scores choose alike. A row
of no more than `top_k` takes all of its tokens, and its scores are not read.

A program takes a row, and reads it twice with no sort and no atomics:

1. It folds the row into 2 * top_k maxima. The k-th largest of those is a floor for the k-th score.
2. It lists the tokens that reach the floor. For scores in random order that is 1.4 * top_k.
3. It finds the k-th score among those, in registers, one bit at a time.

If the list overflows, further passes raise the floor until it fits. A long row is bound by the
prefix sums of step 2, and a short one by the barriers of the two searches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.config import PAGE
from finback.kernels import device
from finback.kernels.attention.index_plan import IndexRound
from finback.kernels.device import pdl_launch_and_wait

NO_TOKEN = tl.constexpr(-1)
LOWEST = tl.constexpr(-(2**31))  # a key below every score's
COUNT_BITS = tl.constexpr(16)  # two counts share one prefix sum, so a block has fewer than 2^15


def choose_top_k_reference(scores: Tensor, out: Tensor, plan: IndexRound) -> None:
    lengths = plan.positions[plan.tokens, None] + 1
    positions = torch.arange(int(lengths.max()), device=out.device)
    seen = scores[:, : len(positions)].masked_fill(positions >= lengths, -torch.inf)
    chosen = seen.argsort(descending=True, stable=True)[:, : out.shape[1]].sort().values
    is_token = chosen < lengths
    pages = plan.pages[plan.page_offsets[plan.tokens, None] + chosen * is_token // PAGE]
    out.fill_(NO_TOKEN.value)
    out[:, : chosen.shape[1]] = torch.where(is_token, pages * PAGE + chosen % PAGE, NO_TOKEN.value)


@triton.jit
def _keys(scores: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Integers in the order of the scores. Adding zero makes -0 equal to 0."""
    bits = (scores + 0.0).to(tl.int32, bitcast=True)
    return tl.where(live, bits ^ ((bits >> 31) & 0x7FFFFFFF), LOWEST)


@triton.jit
def _load_keys(row: tl.tensor, first: tl.tensor, length: tl.tensor, PAGE: tl.constexpr,
               BLOCK: tl.constexpr) -> tl.tensor:  # fmt: skip
    n = first + tl.arange(0, BLOCK)
    # Masked by whole pages, or each load would take a single score.
    return _keys(tl.load(row + n, n < tl.cdiv(length, PAGE) * PAGE), n < length)


@triton.jit
def _count(holds: tl.tensor) -> tl.tensor:
    return tl.sum(holds.to(tl.int32))


@triton.jit
def _threshold(keys: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The k-th largest key, or a lower value that only K keys reach."""
    threshold = tl.full((), LOWEST, tl.int32)
    bit = tl.full((), 31, tl.int32)
    while bit >= 0:
        trial = threshold ^ (1 << bit)  # the sign is cleared, and the other bits are set
        count = _count(keys >= trial)
        threshold = tl.where(count >= K, trial, threshold)
        bit = tl.where(count == K, -1, bit - 1)
    return threshold


@triton.jit
def _row_floor(row: tl.tensor, length: tl.tensor, K: tl.constexpr, PAGE: tl.constexpr,
               BLOCK: tl.constexpr) -> tl.tensor:  # fmt: skip
    """As `_threshold`, with a pass over the row for each bit. It ends once BLOCK keys are left."""
    floor = tl.full((), LOWEST, tl.int32)
    bit = tl.full((), 31, tl.int32)
    while bit >= 0:
        trial = floor ^ (1 << bit)
        counts = tl.zeros((BLOCK,), tl.int32)
        for first in range(0, length, BLOCK):
            counts += (_load_keys(row, first, length, PAGE, BLOCK) >= trial).to(tl.int32)
        count = tl.sum(counts)
        floor = tl.where(count >= K, trial, floor)
        bit = tl.where((count >= K) & (count <= BLOCK), -1, bit - 1)
    return floor


@triton.jit
def _compact(keys: tl.tensor, threshold: tl.tensor, max_ties: tl.tensor,
             num_above: tl.tensor, num_ties: tl.tensor) -> tl.tensor:  # fmt: skip
    """Keep the keys above the threshold, and the first `max_ties` that equal it.

    The counts are of earlier blocks. Gives what is kept, its places, and the new counts.
    """
    marks = tl.where(keys == threshold, 1 << COUNT_BITS, (keys > threshold).to(tl.int32))
    so_far = tl.cumsum(marks, 0)
    above = num_above + (so_far & (1 << COUNT_BITS) - 1)
    ties = num_ties + (so_far >> COUNT_BITS)
    kept = (keys > threshold) | ((keys == threshold) & (ties <= max_ties))
    total = tl.sum(marks)
    num_above += total & (1 << COUNT_BITS) - 1
    num_ties += total >> COUNT_BITS
    return kept, above + tl.minimum(ties, max_ties) - 1, num_above, num_ties


@triton.jit
def _list_candidates(row: tl.tensor, length: tl.tensor, floor: tl.tensor, candidates: tl.tensor,
                     K: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr
                     ) -> tl.tensor:  # fmt: skip
    """Store the first BLOCK positions that reach the floor, and count them all. K ties suffice."""
    num_above = 0
    num_ties = 0
    for first in tl.range(0, length, BLOCK, num_stages=2):
        keys = _load_keys(row, first, length, PAGE, BLOCK)
        kept, places, num_above, num_ties = _compact(keys, floor, K, num_above, num_ties)
        tl.store(candidates + places, first + tl.arange(0, BLOCK), kept & (places < BLOCK))
    tl.debug_barrier()  # other threads read them
    return num_above + tl.minimum(num_ties, K)


@triton.jit
def _slots(page_table: tl.tensor, positions: tl.tensor, live: tl.tensor, PAGE: tl.constexpr
           ) -> tl.tensor:  # fmt: skip
    pages = tl.load(page_table + positions // PAGE, live, 0)
    return tl.where(live, pages * PAGE + positions % PAGE, NO_TOKEN)


@triton.jit(do_not_specialize=["first_token", "token_step"])
def _top_k(scores: tl.tensor, out: tl.tensor, candidates: tl.tensor,
           positions: tl.tensor, page_offsets: tl.tensor, pages: tl.tensor,
           first_token: tl.tensor, token_step: tl.tensor,
           COLUMNS: tl.constexpr, K: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
           HOPPER: tl.constexpr) -> None:  # fmt: skip
    token = first_token + tl.program_id(0) * token_step
    length = tl.load(positions + token) + 1
    page_table = pages + tl.load(page_offsets + token)
    row = scores + tl.program_id(0) * COLUMNS
    out += tl.program_id(0) * K
    candidates += tl.program_id(0) * BLOCK
    i = tl.arange(0, BLOCK)
    pdl_launch_and_wait(HOPPER)
    if length <= K:
        tl.store(out + i, _slots(page_table, i, i < length, PAGE), i < K)
    else:
        # Neighbours, whose scores are alike, go to different maxima. That keeps the floor high.
        maxima = tl.full((BLOCK,), LOWEST, tl.int32)
        for first in tl.range(0, length, BLOCK, num_stages=3):
            maxima = tl.maximum(maxima, _load_keys(row, first, length, PAGE, BLOCK))
        count = _list_candidates(row, length, _threshold(maxima, K), candidates, K, PAGE, BLOCK)
        if count > BLOCK:
            floor = _row_floor(row, length, K, PAGE, BLOCK)
            count = _list_candidates(row, length, floor, candidates, K, PAGE, BLOCK)

        listed = tl.load(candidates + i, i < count, 0)
        keys = _keys(tl.load(row + listed), i < count)
        threshold = _threshold(keys, K)
        kept, places, _, _ = _compact(keys, threshold, K - _count(keys > threshold), 0, 0)
        tl.store(out + places, _slots(page_table, listed, kept, PAGE), kept)


def choose_top_k_triton(scores: Tensor, out: Tensor, plan: IndexRound) -> None:
    rows, top_k = out.shape
    # Above the exact k-th score lie fewer than top_k, and top_k ties are listed with them.
    block = 2 * triton.next_power_of_2(top_k)
    device.launch(
        _top_k, (rows,), scores, out, out.new_empty(rows, block),
        plan.positions, plan.page_offsets, plan.pages, plan.tokens.start, plan.tokens.step,
        COLUMNS=scores.stride(0), K=top_k, PAGE=PAGE, BLOCK=block,
        num_warps=min(max(block // 512, 1), 32),
    )  # fmt: skip


choose_top_k = device.dispatch(choose_top_k_triton, choose_top_k_reference, float32=True)
