"""Mistral: Llama, with one sliding window in every layer if the config gives one."""

from dataclasses import replace

from finback.config.attention import GQAConfig
from finback.config.families.llama import Llama

DEFAULT_WINDOW = 4096  # as in transformers, where only a null turns the window off


class Mistral(Llama):
    def _attention(self) -> GQAConfig:
        settings = self.settings
        settings.require("layer_types", None)  # Ministral's, whose layers differ
        if "sliding_window" in settings.nulls:
            return super()._attention()
        return replace(super()._attention(), window=settings.size("sliding_window", DEFAULT_WINDOW))
