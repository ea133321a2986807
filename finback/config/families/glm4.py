"""GLM-4.5 to 4.7: DeepSeek-V3's experts and MTP layer, with MLA or with GQA."""

from dataclasses import replace
from typing import ClassVar

from finback.config.attention import GQAConfig
from finback.config.families.deepseek import DeepSeekV3
from finback.config.families.llama import read_gqa


class Glm4MoELite(DeepSeekV3):
    """GLM-4.7-Flash, which has V3's MLA too."""

    overflows_float16 = False
    defaults: ClassVar = {
        "rms_norm_eps": 1e-5,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    }


class Glm4MoE(Glm4MoELite):
    """Its GQA rotates only the first half of each head."""

    defaults: ClassVar = Glm4MoELite.defaults | {
        "routed_scaling_factor": 1.0,
        "attention_bias": False,
        "partial_rotary_factor": 0.5,
    }

    def _attention(self) -> GQAConfig:
        return replace(
            read_gqa(self.settings),
            qkv_bias=self.settings.get("attention_bias", bool, False),  # o_proj never has one
            qk_norm=self.settings.get("use_qk_norm", bool, False),
        )
