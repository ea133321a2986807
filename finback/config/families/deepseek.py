"""DeepSeek-V2-Lite, V2, V3 and R1: MLA, and experts in all layers but the first few."""

from dataclasses import replace

from finback.config.attention import AttentionConfig, MLAConfig
from finback.config.families.base import Family
from finback.config.mlp import DenseConfig, MoEConfig, Routing
from finback.config.model import LayerConfig
from finback.config.rope import Rope


class DeepSeekV2(Family):
    # Trained activations pass 65,504, though the configs of the AWQ exports say float16.
    overflows_float16 = True

    def layers(self, count: int, rope: Rope) -> list[LayerConfig]:
        settings = self.settings
        settings.require("moe_layer_freq", 1)
        attention = self._attention()
        dense = DenseConfig(settings.size("intermediate_size"))
        moe = MoEConfig(self._routing(), settings.size("moe_intermediate_size"))
        num_dense = settings.get("first_k_dense_replace", int, 0)
        return [
            LayerConfig(attention, dense if index < num_dense else moe, rope)
            for index in range(count)
        ]

    def has_mtp_layer(self) -> bool:
        return self.settings.get("num_nextn_predict_layers", int, 0) > 0

    def _attention(self) -> AttentionConfig:
        self.settings.require("rope_interleave", True)
        size = self.settings.size
        num_heads = size("num_attention_heads")
        return MLAConfig(
            num_heads=num_heads,
            q_lora_rank=self.settings.get("q_lora_rank", int, None),
            kv_lora_rank=size("kv_lora_rank"),
            qk_nope_head_dim=size("qk_nope_head_dim"),
            rope_head_dim=size("qk_rope_head_dim", size("hidden_size") // num_heads),
            v_head_dim=size("v_head_dim"),
        )

    def _routing(self) -> Routing:
        self.settings.require("scoring_func", "softmax")
        method = self.settings.require("topk_method", "greedy", "group_limited_greedy")
        # Implementations disagree on what normalising means for V2, and no V2 checkpoint asks.
        self.settings.require("norm_topk_prob", False)
        return self._softmax_routing(grouped=method != "greedy")

    def _softmax_routing(self, grouped: bool) -> Routing:
        settings = self.settings
        return Routing(
            num_experts=settings.size("n_routed_experts"),
            top_k=settings.size("num_experts_per_tok"),
            num_shared_experts=settings.get("n_shared_experts", int, 0),
            num_groups=settings.size("n_group") if grouped else 1,
            topk_groups=settings.size("topk_group") if grouped else 1,
            scaling_factor=settings.get("routed_scaling_factor", float, 1.0),
        )


class DeepSeekV3(DeepSeekV2):
    """Only its router differs."""

    def _routing(self) -> Routing:
        self.settings.require("scoring_func", "sigmoid")
        self.settings.require("topk_method", "noaux_tc")
        return replace(
            self._softmax_routing(grouped=True),
            scoring="sigmoid",
            has_bias=True,
            group_score="top2_sum",
            renormalize=self.settings.require("norm_topk_prob", True, False),
        )
