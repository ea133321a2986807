"""gpt-oss: GQA with sinks and, in alternate layers, a window; experts with biases and a clamp."""

from dataclasses import replace
from typing import ClassVar, Literal

from finback.config.families.base import Family
from finback.config.families.llama import read_gqa
from finback.config.files import StartupError
from finback.config.mlp import ClampedSwiGLU, MoEConfig, Routing
from finback.config.model import LayerConfig
from finback.config.rope import Rope

LayerType = Literal["sliding_attention", "full_attention"]


class GptOss(Family):
    defaults: ClassVar = {
        "torch_dtype": "bfloat16",  # the published configs name none
        "attention_bias": True,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "sliding_window": 128,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    }

    def layers(self, count: int, rope: Rope) -> list[LayerConfig]:
        if rope.rope_type != "yarn":  # where a config gives none, transformers makes one up
            raise StartupError("gpt-oss needs rope_scaling of the type yarn")
        has_bias = self.settings.get("attention_bias", bool)
        full = replace(read_gqa(self.settings), qkv_bias=has_bias, o_bias=has_bias, has_sinks=True)
        attentions = {
            "full_attention": full,
            "sliding_attention": replace(full, window=self.settings.size("sliding_window")),
        }
        types = self._layer_types()
        moe = self._moe()
        return [LayerConfig(attentions[types[i % len(types)]], moe, rope) for i in range(count)]

    def _layer_types(self) -> list[LayerType]:
        num_layers = self.settings.size("num_hidden_layers")
        alternating = ["sliding_attention", "full_attention"] * num_layers
        types = self.settings.get("layer_types", list[LayerType], alternating)
        if len(types) < num_layers:
            raise StartupError(f"config.json has {len(types)} layer_types for {num_layers} layers")
        return types

    def _moe(self) -> MoEConfig:
        settings = self.settings
        routing = Routing(
            num_experts=settings.size("num_local_experts"),
            top_k=settings.size("num_experts_per_tok"),
            num_shared_experts=0,
            has_logit_bias=True,
            renormalize=True,  # which equals its softmax over the chosen logits
        )
        activation = ClampedSwiGLU(
            limit=settings.get("swiglu_limit", float), alpha=settings.get("swiglu_alpha", float)
        )
        return MoEConfig(
            routing,
            settings.size("intermediate_size"),
            router_name="router",
            activation=activation,
            has_expert_biases=True,
            is_stacked=True,
        )
