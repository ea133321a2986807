"""Mistral: Llama, with one sliding window in every layer if the config gives one."""

from dataclasses import replace
from typing import ClassVar

from finback.config.attention import GQAConfig
from finback.config.families.llama import Llama


class Mistral(Llama):
    defaults: ClassVar = {"sliding_window": 4096}  # so only a null turns it off

    def _attention(self) -> GQAConfig:
        settings = self.settings
        settings.require("layer_types", None)  # Ministral's, whose layers differ
        window = settings.size("sliding_window") if "sliding_window" in settings.values else None
        return replace(super()._attention(), window=window)
