"""Routing by token id (hash routing): a table names the experts, and the router only weighs them.

    logits        [tokens, experts], in float32
    table         [vocabulary, top_k], in int32
    ids, weights  [tokens, top_k], as `routing` gives them

The experts' kernels need a token's experts to differ. So one that the table names twice gets both
weights in its first place, and its other place gets expert -1.

One warp takes a token, so the time is the launch's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.config import Routing
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.moe.routing import scores_reference, sqrt_softplus


def route_by_token_reference(
    logits: Tensor, table: Tensor, tokens: Tensor, slots: Tensor,
    routing: Routing, local_experts: range,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    ids = table[tokens]
    scores = scores_reference(logits, routing).gather(1, ids.long())
    same = ids[:, :, None] == ids[:, None, :]
    weights = scores * same.sum(2) / (scores.sum(1, keepdim=True) + 1e-20)
    is_local = (ids >= local_experts.start) & (ids < local_experts.stop)
    is_used = is_local & ~same.tril(-1).any(2) & (slots >= 0)[:, None]
    return torch.where(is_used, ids - local_experts.start, -1), weights * routing.scaling_factor


@triton.jit
def _route_by_token(logits: tl.tensor, table: tl.tensor, tokens: tl.tensor, slots: tl.tensor,
                    ids: tl.tensor, weights: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
                    SCALE: tl.constexpr, FIRST_LOCAL: tl.constexpr, NUM_LOCAL: tl.constexpr,
                    BLOCK: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    token = tl.program_id(0)
    place = tl.arange(0, BLOCK)
    real = place < TOP_K
    pdl_launch_and_wait(HOPPER)
    expert = tl.load(table + tl.load(tokens + token) * TOP_K + place, real, -1)
    scores = sqrt_softplus(tl.load(logits + token * EXPERTS + expert, real, -float("inf")))
    same = expert[:, None] == expert[None, :]
    weight = scores * tl.sum(same.to(tl.float32), 1) / (tl.sum(scores) + 1e-20)
    is_first = tl.min(tl.where(same, place[None, :], BLOCK), 1) == place
    is_local = (expert >= FIRST_LOCAL) & (expert < FIRST_LOCAL + NUM_LOCAL)
    is_used = is_local & is_first & (tl.load(slots + token) >= 0)
    tl.store(ids + token * TOP_K + place, tl.where(is_used, expert - FIRST_LOCAL, -1), real)
    tl.store(weights + token * TOP_K + place, weight * SCALE, real)


def route_by_token_triton(
    logits: Tensor, table: Tensor, tokens: Tensor, slots: Tensor,
    routing: Routing, local_experts: range,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    assert routing.scoring == "sqrtsoftplus" and routing.renormalize
    weights = logits.new_empty(len(logits), routing.top_k)
    ids = torch.empty_like(weights, dtype=torch.int32)
    device.launch(
        _route_by_token, (len(logits),), logits, table, tokens, slots, ids, weights,
        EXPERTS=routing.num_experts, TOP_K=routing.top_k, SCALE=routing.scaling_factor,
        FIRST_LOCAL=local_experts.start, NUM_LOCAL=len(local_experts),
        BLOCK=triton.next_power_of_2(routing.top_k), num_warps=1,
    )  # fmt: skip
    return ids, weights


route_by_token = device.dispatch(route_by_token_triton, route_by_token_reference, float32=True)
