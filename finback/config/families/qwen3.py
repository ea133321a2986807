"""Qwen3: Llama with norms on the queries and keys, and with a dense MLP or with experts."""

from dataclasses import replace
from typing import ClassVar

from finback.config.attention import GQAConfig
from finback.config.families.llama import Llama
from finback.config.mlp import MoEConfig, Routing


class Qwen3(Llama):
    defaults: ClassVar = {"head_dim": 128}

    def _attention(self) -> GQAConfig:
        return replace(super()._attention(), qk_norm=True)


class Qwen3MoE(Qwen3):
    """Every layer has experts, and none of them is shared."""

    defaults: ClassVar = {}

    def _mlp(self) -> MoEConfig:
        settings = self.settings
        settings.require("decoder_sparse_step", 1)
        settings.require("mlp_only_layers", [])
        # transformers 5 saves the published key under another name.
        key = "num_local_experts" if "num_local_experts" in settings.values else "num_experts"
        routing = Routing(
            num_experts=settings.size(key),
            top_k=settings.size("num_experts_per_tok"),
            num_shared_experts=0,
            renormalize=settings.get("norm_topk_prob", bool, False),
        )
        return MoEConfig(routing, settings.size("moe_intermediate_size"))
