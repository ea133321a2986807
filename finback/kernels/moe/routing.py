"""Routing in one launch: scores, biases, group limit, top-k and weights.

    logits        [tokens, routed experts], in float32
    ids, weights  [tokens, top_k + shared experts]

Each token gets `top_k` routed experts, then the shared ones, which are numbered after the routed
and weigh 1. A token whose `slots` entry is negative is padding, and gets expert -1. If a rank holds
only some experts, it gets those numbered from 0, and the others as -1.

One warp takes a token, so the time is the launch's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.config import Routing
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.float_bits import flip_negatives

DROPPED = tl.constexpr(-(2**31))


def scores_reference(logits: Tensor, routing: Routing) -> Tensor:
    if routing.scoring == "sqrtsoftplus":
        return torch.nn.functional.softplus(logits).sqrt()
    return logits.sigmoid() if routing.scoring == "sigmoid" else logits.softmax(-1)


def route_reference(
    logits: Tensor, bias: Tensor | None, slots: Tensor, routing: Routing, local_experts: range,
    logit_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`logit_bias` is the router's own. It is added here so that the logits stay in float32."""
    if logit_bias is not None:
        logits = logits + logit_bias
    scores = scores_reference(logits, routing)
    biased = (scores if bias is None else scores + bias).unflatten(-1, (routing.num_groups, -1))
    group_scores = biased.topk(2 if routing.group_score == "top2_sum" else 1).values.sum(-1)
    kept = torch.zeros_like(group_scores, dtype=torch.bool)
    kept.scatter_(1, group_scores.topk(routing.topk_groups).indices, True)
    ids = biased.masked_fill(~kept[..., None], -torch.inf).flatten(1).topk(routing.top_k).indices
    weights = scores.gather(1, ids)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    is_local = (ids >= local_experts.start) & (ids < local_experts.stop)
    ids = torch.where(is_local, ids - local_experts.start, -1)
    shared = len(local_experts) + torch.arange(routing.num_shared_experts, device=ids.device)
    shared = shared.expand(len(ids), -1)
    ids = torch.cat([ids, shared], 1).int()
    ids[slots < 0] = -1
    return ids, torch.cat([weights * routing.scaling_factor, torch.ones_like(shared)], 1)


@triton.jit
def sqrt_softplus(z: tl.tensor) -> tl.tensor:
    e = tl.exp(-tl.abs(z))
    # 1 + e would lose the digits of a small e, so that takes the series of the logarithm.
    log1p = tl.where(e < 2.0**-5, e * (1 - e * (1 / 2 - e * (1 / 3 - e / 4))), tl.log(1 + e))
    return tl.sqrt(tl.maximum(z, 0.0) + log1p)


@triton.jit
def _drop_groups(biased: tl.tensor, TOPK_GROUPS: tl.constexpr, TOP2_SUM: tl.constexpr) -> tl.tensor:
    """`biased` is [groups, experts in each]. Among groups that tie, the first is kept."""
    group = tl.arange(0, biased.shape[0])
    member = tl.arange(0, biased.shape[1])[None, :]
    score = tl.max(biased, 1)
    if TOP2_SUM:
        best = tl.min(tl.where(biased == score[:, None], member, biased.shape[1]), 1)
        score += tl.max(tl.where(member == best[:, None], -float("inf"), biased), 1)
    wins_tie = (score[None, :] == score[:, None]) & (group[None, :] < group[:, None])
    num_better = tl.sum(((score[None, :] > score[:, None]) | wins_tie).to(tl.int32), 1)
    return tl.where(num_better[:, None] < TOPK_GROUPS, biased, -float("inf"))


@triton.jit
def _top_k_ranks(biased: tl.tensor, real: tl.tensor, expert: tl.tensor, TOP_K: tl.constexpr
                 ) -> tl.tensor:  # fmt: skip
    """Each expert's place among the best, or -1. Even NaNs give TOP_K distinct, real experts."""
    # As integers that sort like the floats, a warp finds the maximum in one instruction.
    bits = biased.to(tl.int32, bitcast=True)
    keys = tl.where(real, tl.maximum(flip_negatives(bits), DROPPED + 1), DROPPED)
    ranks = tl.full(keys.shape, -1, tl.int32)
    for rank in tl.static_range(TOP_K):
        is_best = real & (expert == tl.min(tl.where(keys == tl.max(keys), expert, 2**30)))
        ranks = tl.where(is_best, rank, ranks)
        keys = tl.where(is_best, DROPPED, keys)
    return ranks


@triton.jit
def _route(logits: tl.tensor, logit_bias: tl.tensor, bias: tl.tensor, slots: tl.tensor,
           ids: tl.tensor, weights: tl.tensor,
           EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr,
           GROUPS: tl.constexpr, TOPK_GROUPS: tl.constexpr, TOP2_SUM: tl.constexpr,
           SCORING: tl.constexpr, RENORMALIZE: tl.constexpr, SCALE: tl.constexpr,
           FIRST_LOCAL: tl.constexpr, NUM_LOCAL: tl.constexpr,
           BLOCK_G: tl.constexpr, BLOCK_E: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Experts lie in BLOCK_G groups of BLOCK_E, both padded to powers of two."""
    token = tl.program_id(0)
    lane = tl.arange(0, BLOCK_G * BLOCK_E)
    real = (lane // BLOCK_E < GROUPS) & (lane % BLOCK_E < EXPERTS // GROUPS)
    expert = lane // BLOCK_E * (EXPERTS // GROUPS) + lane % BLOCK_E
    live = tl.load(slots + token) >= 0
    offsets = tl.load(bias + expert, real) if bias is not None else 0.0
    if logit_bias is not None:
        logit_offsets = tl.load(logit_bias + expert, real, 0.0)
    pdl_launch_and_wait(HOPPER)
    z = tl.load(logits + token * EXPERTS + expert, real, -float("inf"))
    if logit_bias is not None:
        z += logit_offsets
    if SCORING == "sigmoid":
        scores = tl.sigmoid(z)
    elif SCORING == "sqrtsoftplus":
        scores = sqrt_softplus(z)
    else:
        scores = tl.exp(z - tl.max(z))
        scores /= tl.sum(scores)
    biased = tl.where(real, scores + offsets, -float("inf"))
    if TOPK_GROUPS < GROUPS:
        biased = _drop_groups(tl.reshape(biased, (BLOCK_G, BLOCK_E)), TOPK_GROUPS, TOP2_SUM)
        biased = tl.reshape(biased, lane.shape)
    ranks = _top_k_ranks(biased, real, expert, TOP_K)
    if RENORMALIZE:
        scores /= tl.sum(tl.where(ranks >= 0, scores, 0.0)) + 1e-20
    first = token * (TOP_K + SHARED)
    is_local = live & (expert >= FIRST_LOCAL) & (expert < FIRST_LOCAL + NUM_LOCAL)
    tl.store(ids + first + ranks, tl.where(is_local, expert - FIRST_LOCAL, -1), ranks >= 0)
    tl.store(weights + first + ranks, scores * SCALE, ranks >= 0)
    for shared in tl.static_range(SHARED):
        tl.store(ids + first + TOP_K + shared, tl.where(live, NUM_LOCAL + shared, -1))
        tl.store(weights + first + TOP_K + shared, 1.0)


def route_triton(
    logits: Tensor, bias: Tensor | None, slots: Tensor, routing: Routing, local_experts: range,
    logit_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    weights = logits.new_empty(len(logits), routing.top_k + routing.num_shared_experts)
    ids = torch.empty_like(weights, dtype=torch.int32)
    device.launch(
        _route, (len(logits),), logits, logit_bias, bias, slots, ids, weights,
        EXPERTS=routing.num_experts, TOP_K=routing.top_k, SHARED=routing.num_shared_experts,
        GROUPS=routing.num_groups, TOPK_GROUPS=routing.topk_groups,
        TOP2_SUM=routing.group_score == "top2_sum", SCORING=routing.scoring,
        RENORMALIZE=routing.renormalize, SCALE=routing.scaling_factor,
        FIRST_LOCAL=local_experts.start, NUM_LOCAL=len(local_experts),
        BLOCK_G=triton.next_power_of_2(routing.num_groups),
        BLOCK_E=triton.next_power_of_2(routing.num_experts // routing.num_groups), num_warps=1,
    )  # fmt: skip
    return ids, weights


route = device.dispatch(route_triton, route_reference, float32=True)
