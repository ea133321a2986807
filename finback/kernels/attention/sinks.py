"""Attention sinks: each head has a learnt logit that joins its softmax, and has no value.

The logit is not scaled as the scores are. Where a context is split, only a query's first partial
result takes it in, so `merge` needs to know nothing of it.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(1 / math.log(2))


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """`scores` is [..., keys], and `sinks` broadcasts to the rest of its shape."""
    if sinks is None:
        return scores.softmax(-1)
    logits = torch.cat([scores, sinks.expand(scores.shape[:-1])[..., None]], -1)
    return logits.softmax(-1)[..., :-1]


@triton.jit
def join_sinks(row_max: tl.tensor, row_sum: tl.tensor, sinks: tl.tensor, partial: tl.tensor
               ) -> tl.tensor:  # fmt: skip
    """The last step of an online softmax in base 2. `sinks` points to each row's, or to all's.

    Returns the factor for each row's weighted sum, and its new maximum and sum.
    """
    logit = tl.where(partial == 0, tl.load(sinks) * LOG2_E, -float("inf"))
    new_max = tl.maximum(row_max, logit)
    rescale = tl.exp2(row_max - new_max)
    return rescale, new_max, row_sum * rescale + tl.exp2(logit - new_max)


@triton.jit
def add_sinks(acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, sinks: tl.tensor,
              partial: tl.tensor) -> tl.tensor:  # fmt: skip
    """`join_sinks`, for an `acc` of [rows, width]."""
    rescale, row_max, row_sum = join_sinks(row_max, row_sum, sinks, partial)
    return acc * rescale[:, None], row_max, row_sum
