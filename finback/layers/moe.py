"""DeepSeek's mixture of experts: a router, routed experts, and a shared MLP."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from finback.config import MoEConfig
from finback.distributed.groups import Groups
from finback.kernels.gemm.linear import linear
from finback.kernels.moe.combine import combine
from finback.kernels.moe.experts import experts, suits_token_experts, token_experts
from finback.kernels.moe.routing import route
from finback.kernels.quant.fp8 import Activations, act_quant_group, plain
from finback.kernels.quant.weight import Weight
from finback.kernels.streams import side_by_side
from finback.layers.mlp import MLP
from finback.weights.shards import Shard
from finback.weights.store import WeightStore


def _can_fold(weights: WeightStore, name: str, inner: int) -> bool:
    """Whether the shared MLP can be cut into experts like the routed ones."""

    def formats(mlp: str) -> list[object]:
        parts = (Shard.whole(f"{name}.{mlp}.{each}_proj.weight", 1) for each in ("up", "down"))
        return list(map(weights.format, parts))

    block = weights.quantization.group_size if weights.quantization else 1
    return formats("experts.0") == formats("shared_experts") and inner % block == 0


class Experts:
    """Where it can be, the shared MLP is cut into experts that every token uses."""

    def __init__(
        self, weights: WeightStore, groups: Groups, name: str, hidden: int, moe: MoEConfig
    ) -> None:
        rule, self.spread = moe.routing, groups.ep_size
        self.router = Weight.plain(
            weights.stack(Shard.whole(f"{name}.gate.weight", rule.num_experts, hidden))
        )
        bias = Shard.whole(f"{name}.gate.e_score_correction_bias", rule.num_experts)
        self.bias = weights.stack(bias, dtype=torch.float32) if rule.has_bias else None
        count, number = rule.num_experts // self.spread, groups.ep_rank
        self.held, self.shared = range(number * count, (number + 1) * count), None
        if rule.num_shared_experts and not (
            self.spread == 1 and _can_fold(weights, name, moe.intermediate_size)
        ):
            inner, rule = moe.shared_intermediate_size, replace(rule, num_shared_experts=0)
            self.shared = MLP(weights.over(groups.tp), f"{name}.shared_experts", hidden, inner)
        mlps = [(f"{name}.experts.{i}", 1, 0) for i in self.held]
        mlps += [
            (f"{name}.shared_experts", rule.num_shared_experts, i)
            for i in range(rule.num_shared_experts)
        ]
        self.banks = _banks(weights.over(groups.moe_tp), mlps, hidden, moe.intermediate_size)
        self.rule, self.act_quant_group = rule, act_quant_group(self.banks[0])
        self._alone = groups.tp.size == 1

    def __call__(self, x: Activations, slots: Tensor) -> Tensor:
        logits = linear(x, self.router, None, torch.float32)
        choose = partial(route, logits, self.bias, slots, self.rule, self.held)

        def routed() -> tuple[Tensor, Tensor]:
            ids, gains = choose()
            return experts(x, *self.banks, ids, gains, self.spread), ids

        if not self.shared:
            pairs, ids = routed()
            # With no other rank, the next norm sums them as it reads.
            return pairs if self._alone else combine(pairs, ids, None)
        both = self.banks, self.shared.projections
        if len(slots) == 1 and suits_token_experts(self.rule.top_k, self.spread, *both):
            return token_experts(plain(x), *both, *choose(), self.spread)
        chosen, shared = side_by_side(slots, routed, partial(self.shared, x, slots))
        return combine(*chosen, shared)


def _banks(
    weights: WeightStore, mlps: list[tuple[str, int, int]], hidden: int, inner: int
) -> tuple[Weight, Weight]:
    """From each expert's name, the pieces that it is cut into, and which of those it is."""
    gate_up, down = [], []
    for mlp, pieces, i in mlps:
        for half in ("gate", "up"):
            gate_up.append(
                weights.rows(f"{mlp}.{half}_proj", pieces * inner, hidden).split(pieces, i)
            )
        down.append(weights.columns(f"{mlp}.down_proj", hidden, pieces * inner).split(pieces, i))
    return weights.matrix(*gate_up), weights.matrix(*down)
