"""Kimi-K2.5 and later: K2, which is DeepSeek-V3 at other sizes, beside a vision tower."""

from finback.config.families.base import flatten_text_config
from finback.config.families.deepseek import DeepSeekV3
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
    text_settings = staticmethod(flatten_text_config)
