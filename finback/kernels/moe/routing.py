"""DeepSeek's three routers in one launch: scores, bias, group limit, top-k and weights.

Each token gets `top_k` routed experts, then the shared ones, which are numbered after the routed
and weigh 1. A token whose `slots` entry is negative is padding, and gets expert -1. If a rank holds
only some experts, it gets those numbered from 0, and the others as -1.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.config import Routing
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait

DROPPED = tl.constexpr(-(2**31))


def route_reference(
    logits: Tensor, bias: Tensor | None, slots: Tensor, rule: Routing, held: range
) -> tuple[Tensor, Tensor]:
    """Return expert ids and float32 weights, each [tokens, top_k + shared]."""
    scores = logits.sigmoid() if rule.scoring == "sigmoid" else logits.softmax(-1)
    choice = (scores if bias is None else scores + bias).unflatten(-1, (rule.num_groups, -1))
    group_scores = choice.topk(2 if rule.group_score == "top2_sum" else 1).values.sum(-1)
    kept = torch.zeros_like(group_scores, dtype=torch.bool)
    kept.scatter_(1, group_scores.topk(rule.topk_groups).indices, True)
    ids = choice.masked_fill(~kept[..., None], -torch.inf).flatten(1).topk(rule.top_k).indices
    weights = scores.gather(1, ids)
    if rule.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    ids = torch.where((ids >= held.start) & (ids < held.stop), ids - held.start, -1)
    shared = (len(held) + torch.arange(rule.num_shared_experts, device=ids.device)).expand(
        len(ids), -1
    )
    ids = torch.cat([ids, shared], 1).int()
    ids[slots < 0] = -1
    return ids, torch.cat([weights * rule.scaling_factor, torch.ones_like(shared)], 1)


@triton.jit
def _drop_groups(choice: tl.tensor, KEPT: tl.constexpr, TWO_BEST: tl.constexpr) -> tl.tensor:
    group, member = tl.arange(0, choice.shape[0]), tl.arange(0, choice.shape[1])[None, :]
    score = tl.max(choice, 1)
    if TWO_BEST:
        first = tl.min(tl.where(choice == score[:, None], member, choice.shape[1]), 1)
        score += tl.max(tl.where(member == first[:, None], -float("inf"), choice), 1)
    tied = (score[None, :] == score[:, None]) & (group[None, :] < group[:, None])
    better = tl.sum(((score[None, :] > score[:, None]) | tied).to(tl.int32), 1)
    return tl.where(better[:, None] < KEPT, choice, -float("inf"))


@triton.jit
def _ranks(choice: tl.tensor, real: tl.tensor, expert: tl.tensor, TOP_K: tl.constexpr
           ) -> tl.tensor:  # fmt: skip
    """Each expert's place among the best, or -1. Even NaNs give TOP_K distinct, real experts."""
    # As integers that sort like the floats, a warp finds the maximum in one instruction.
    bits = choice.to(tl.int32, bitcast=True)
    keys = tl.where(real, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), DROPPED + 1), DROPPED)
    ranks = tl.full(keys.shape, -1, tl.int32)
    for rank in tl.static_range(TOP_K):
        best = real & (expert == tl.min(tl.where(keys == tl.max(keys), expert, 2**30)))
        ranks, keys = tl.where(best, rank, ranks), tl.where(best, DROPPED, keys)
    return ranks


@triton.jit
def _route(logits: tl.tensor, bias: tl.tensor, slots: tl.tensor, ids: tl.tensor,
           weights: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr,
           GROUPS: tl.constexpr, KEPT: tl.constexpr, SIGMOID: tl.constexpr, TWO_BEST: tl.constexpr,
           NORMALISE: tl.constexpr, SCALE: tl.constexpr, FIRST: tl.constexpr, HELD: tl.constexpr,
           BLOCK_G: tl.constexpr, BLOCK_E: tl.constexpr, HOPPER: tl.constexpr
           ) -> None:  # fmt: skip
    token, lane = tl.program_id(0), tl.arange(0, BLOCK_G * BLOCK_E)
    real = (lane // BLOCK_E < GROUPS) & (lane % BLOCK_E < EXPERTS // GROUPS)
    expert = lane // BLOCK_E * (EXPERTS // GROUPS) + lane % BLOCK_E
    live = tl.load(slots + token) >= 0
    offsets = tl.load(bias + expert, real) if bias is not None else 0.0
    pdl_launch_and_wait(HOPPER)
    z = tl.load(logits + token * EXPERTS + expert, real, -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(z)
    else:
        scores = tl.exp(z - tl.max(z))
        scores /= tl.sum(scores)
    choice = tl.where(real, scores + offsets, -float("inf"))
    if KEPT < GROUPS:
        choice = _drop_groups(tl.reshape(choice, (BLOCK_G, BLOCK_E)), KEPT, TWO_BEST)
        choice = tl.reshape(choice, lane.shape)
    ranks = _ranks(choice, real, expert, TOP_K)
    if NORMALISE:
        scores /= tl.sum(tl.where(ranks >= 0, scores, 0.0)) + 1e-20
    first = token * (TOP_K + SHARED)
    here = live & (expert >= FIRST) & (expert < FIRST + HELD)
    tl.store(ids + first + ranks, tl.where(here, expert - FIRST, -1), ranks >= 0)
    tl.store(weights + first + ranks, scores * SCALE, ranks >= 0)
    for shared in tl.static_range(SHARED):
        tl.store(ids + first + TOP_K + shared, tl.where(live, HELD + shared, -1))
        tl.store(weights + first + TOP_K + shared, 1.0)


def route_triton(
    logits: Tensor, bias: Tensor | None, slots: Tensor, rule: Routing, held: range
) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty(len(logits), rule.top_k + rule.num_shared_experts)
    ids = torch.empty_like(weights, dtype=torch.int32)
    sizes = (
        rule.num_experts,
        rule.top_k,
        rule.num_shared_experts,
        rule.num_groups,
        rule.topk_groups,
    )
    blocks = map(triton.next_power_of_2, (rule.num_groups, rule.num_experts // rule.num_groups))
    scoring = (rule.scoring == "sigmoid", rule.group_score == "top2_sum", rule.renormalize)
    constants = (*sizes, *scoring, rule.scaling_factor, held.start, len(held), *blocks)
    tensors = (logits, bias, slots, ids, weights)
    device.launch(_route, (len(logits),), *tensors, *constants, num_warps=1)
    return ids, weights


route = device.dispatch(route_triton, route_reference, float32=True)
