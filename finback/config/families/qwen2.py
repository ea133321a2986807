"""Qwen2 and 2.5: Llama with a bias on the query, key and value, which no setting declares."""

from dataclasses import replace

from finback.config.attention import GQAConfig
from finback.config.families.llama import Llama


class Qwen2(Llama):
    def _attention(self) -> GQAConfig:
        return replace(super()._attention(), qkv_bias=True)
