"""A mixture of experts (MoE): a router, routed experts, and perhaps a shared MLP."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from finback.config import MoEConfig
from finback.distributed.groups import Groups
from finback.kernels.gemm.linear import Projections, linear
from finback.kernels.moe.combine import combine
from finback.kernels.moe.experts import NO_BIASES, Biases, experts, experts_with_shared_mlp
from finback.kernels.moe.routing import route
from finback.kernels.moe.token_routing import route_by_token
from finback.kernels.quant.fp8 import Activations, act_quant_group
from finback.kernels.quant.weight import Weight
from finback.layers.mlp import MLP, MLPTokens, channel_block, mlp_shards
from finback.weights.shards import Shard, Stack
from finback.weights.store import WeightStore


class _Expert(NamedTuple):
    """One of the equal pieces that a stored MLP is cut into. A routed expert is the only one."""

    mlp: str
    pieces: int = 1
    piece: int = 0
    stacks: tuple[Stack | None, ...] = (None, None, None)  # that hold its gate, up and down


def _routed_expert(name: str, index: int, config: MoEConfig) -> _Expert:
    mlp = f"{name}.experts.{index}"
    if not config.is_stacked:
        return _Expert(mlp)
    num_experts = config.routing.num_experts
    gate = Stack(f"{name}.experts.gate_up_proj", num_experts, index, row_step=2)
    down = Stack(f"{name}.experts.down_proj", num_experts, index)
    return _Expert(mlp, stacks=(gate, gate._replace(first_row=1), down))


def _can_fuse_shared(weights: WeightStore, name: str, config: MoEConfig) -> bool:
    """Whether the shared MLP can be cut into experts like the routed ones."""

    def formats(mlp: str) -> list[object]:
        modules = (f"{name}.{mlp}.{projection}" for projection in config.projection_names[1:])
        return [weights.format(Shard.whole(f"{module}.weight", 1)) for module in modules]

    block = weights.quantization.group_size if weights.quantization else 1
    is_alike = formats("experts.0") == formats("shared_experts")
    return is_alike and config.intermediate_size % block == 0 and not config.shared_is_apart


def _banks(
    weights: WeightStore, local: list[_Expert], hidden_size: int, config: MoEConfig
) -> tuple[Projections, Biases]:
    names = config.projection_names
    block = channel_block(weights, local[0].mlp, names)
    gate_up = []
    down = []
    for expert in local:
        size = expert.pieces * config.intermediate_size
        shards = mlp_shards(weights, expert.mlp, hidden_size, size, names, block)
        own_gate, own_up, own_down = (
            shard.split(expert.pieces, expert.piece)._replace(stack=stack)
            for shard, stack in zip(shards, expert.stacks, strict=True)
        )
        gate_up += [own_gate, own_up]
        down.append(own_down)
    banks = (weights.weight(*gate_up), weights.weight(*down))
    if config.has_expert_biases:
        return banks, (weights.bias(*gate_up), weights.bias(*down))
    return banks, NO_BIASES


class MoE:
    """A rank holds a shard of each expert (TP), or of each expert in its own set (EP).

    Every rank routes every token, so there is no all-to-all: the ranks' results are summed.
    Where it can be, the shared MLP is cut into experts that every token uses.
    """

    def __init__(
        self,
        weights: WeightStore,
        groups: Groups,
        name: str,
        hidden_size: int,
        config: MoEConfig,
        vocab_size: int,
    ) -> None:
        routing = config.routing
        self.ep_size = groups.ep_size
        self._is_alone = groups.tp.size == 1
        router = Shard.whole(
            f"{name}.{config.router_name}.weight", routing.num_experts, hidden_size
        )
        self.router = Weight.plain(weights.tensor(router))
        self.logit_bias = weights.bias(router) if routing.has_logit_bias else None
        bias = Shard.whole(f"{router.module}.{config.bias_name}", routing.num_experts)
        self.bias = weights.tensor(bias, dtype=torch.float32) if routing.has_bias else None
        self.expert_table = None
        if routing.by_token:
            table = Shard.whole(f"{router.module}.tid2eid", vocab_size, routing.top_k)
            self.expert_table = weights.indices(table, routing.num_experts)

        shared_name = f"{name}.shared_experts"
        fuses = self.ep_size == 1 and _can_fuse_shared(weights, name, config)
        self.shared: MLP | None = None
        if routing.num_shared_experts and not fuses:
            size = config.shared_intermediate_size
            self.shared = MLP(
                weights.split_among(groups.tp),
                shared_name,
                hidden_size,
                size,
                config.projection_names,
                config.activation,
            )
            routing = replace(routing, num_shared_experts=0)
        self.routing = routing

        num_local = routing.num_experts // self.ep_size
        self.local_experts = range(groups.ep_rank * num_local, (groups.ep_rank + 1) * num_local)
        num_shared = routing.num_shared_experts
        local = [_routed_expert(name, index, config) for index in self.local_experts]
        local += [_Expert(shared_name, num_shared, index) for index in range(num_shared)]
        moe_weights = weights.split_among(groups.moe_tp)
        self.banks, self.expert_biases = _banks(moe_weights, local, hidden_size, config)
        self.activation = config.activation
        self.act_quant_group = act_quant_group(self.banks[0])

    def __call__(self, x: Activations, tokens: MLPTokens) -> Tensor:
        """[tokens, terms, hidden_size]. The next norm adds the terms up as it reads them."""
        logits = linear(x, self.router, dtype=torch.float32)
        route_tokens = partial(self._route, logits, tokens)
        if self.shared:
            total = experts_with_shared_mlp(
                x,
                self.banks,
                self.shared.projections,
                route_tokens,
                self.routing.top_k,
                self.ep_size,
                self.activation,
            )
            terms = total[:, None]
        else:
            ids, weights = route_tokens()
            terms = experts(
                x, self.banks, ids, weights, self.ep_size, self.expert_biases, self.activation
            )
            if not self._is_alone:  # the all-reduce should carry one term
                terms = combine(terms, ids, None)[:, None]
        return terms

    def _route(self, logits: Tensor, tokens: MLPTokens) -> tuple[Tensor, Tensor]:
        slots, ids = tokens
        if self.expert_table is None:
            return route(
                logits, self.bias, slots, self.routing, self.local_experts, self.logit_bias
            )
        assert self.shared and ids is not None  # `combine` then skips a repeated expert's place
        return route_by_token(
            logits, self.expert_table, ids, slots, self.routing, self.local_experts
        )
