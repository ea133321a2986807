"""Llama 2 to 3.3, and the models that use their architecture: GQA and a dense MLP."""

from finback.config.attention import GQAConfig
from finback.config.families.base import Family
from finback.config.mlp import DenseConfig
from finback.config.model import LayerConfig
from finback.config.rope import Rope


class Llama(Family):
    def layers(self, count: int, rope: Rope) -> list[LayerConfig]:
        mlp = DenseConfig(self.settings.size("intermediate_size"))
        return [LayerConfig(self._attention(), mlp, rope)] * count

    def _attention(self) -> GQAConfig:
        size = self.settings.size
        num_heads = size("num_attention_heads")
        return GQAConfig(
            num_heads=num_heads,
            num_kv_heads=size("num_key_value_heads", num_heads),
            head_dim=size("head_dim", size("hidden_size") // num_heads),
        )
