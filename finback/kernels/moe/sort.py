"""Listing a step's pairs by expert. The kernel is bound by its launch."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait


class SortedPairs(NamedTuple):
    lists: Tensor  # [experts, tokens]: each expert's pairs, as indices into the flattened ids
    counts: Tensor  # [experts]
    written: Tensor  # [experts], zeroed: for the gated projection to count the outputs it stores
    taken: Tensor  # [2], zeroed: for each projection's persistent kernel to count the tiles taken


@triton.jit(do_not_specialize=["tokens"])
def _sort(ids: tl.tensor, lists: tl.tensor, counts: tl.tensor, written: tl.tensor,
          taken: tl.tensor, tokens: tl.tensor, PAIRS_PER_TOKEN: tl.constexpr, BLOCK_P: tl.constexpr,
          BLOCK_M: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """One program for each expert reads all the ids."""
    pdl_launch_and_wait(HOPPER)
    expert = tl.program_id(0)
    place = tl.arange(0, BLOCK_P)[None, :]
    count = 0
    for start in range(0, tokens, BLOCK_M):
        token = start + tl.arange(0, BLOCK_M)[:, None]
        pairs = token * PAIRS_PER_TOKEN + place
        chosen = tl.load(ids + pairs, (token < tokens) & (place < PAIRS_PER_TOKEN), -1)
        pair = tl.max(tl.where(chosen == expert, pairs, -1), 1)  # a token has at most one here
        found = (pair >= 0).to(tl.int32)
        tl.store(lists + expert * tokens + count + tl.cumsum(found) - 1, pair, pair >= 0)
        count += tl.sum(found)
    tl.store(counts + expert, count)
    tl.store(written + expert, 0)
    tl.store(taken + tl.arange(0, 2), 0, expert == 0)


def sort_pairs(ids: Tensor, experts: int) -> SortedPairs:
    tokens, pairs_per_token = ids.shape
    out = SortedPairs(
        lists=ids.new_empty(experts, tokens),
        counts=ids.new_empty(experts),
        written=ids.new_empty(experts),
        taken=ids.new_empty(2),
    )
    is_small = tokens <= 256
    device.launch(
        _sort, (experts,), ids, *out, tokens,
        PAIRS_PER_TOKEN=pairs_per_token, BLOCK_P=triton.next_power_of_2(pairs_per_token),
        BLOCK_M=128 if is_small else 1024, num_warps=4 if is_small else 16,
    )  # fmt: skip
    return out
