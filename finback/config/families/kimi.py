"""Kimi-K2.5 and later: K2, which is DeepSeek-V3 at other sizes, beside a vision tower."""

from typing import Any

from finback.config.families.deepseek import DeepSeekV3
from finback.config.settings import Settings
from finback.config.tensor_names import TensorNames


class KimiK25(DeepSeekV3):
    """Only its text model is served."""

    architecture_suffix = "ForConditionalGeneration"
    tensor_names = TensorNames(
        embedding="language_model.model.embed_tokens.weight",
        head="language_model.lm_head.weight",
        final_norm="language_model.model.norm",
        layers="language_model.model.layers",
        unused_prefixes=("vision_tower.", "mm_projector."),
    )

    @staticmethod
    def text_settings(values: dict[str, Any]) -> dict[str, Any]:
        """A key that is given at both levels is the outer one, unless that is null."""
        outer = Settings(values)
        return values | outer.get("text_config", dict, {}) | outer.values
