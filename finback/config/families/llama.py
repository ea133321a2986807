"""Llama 2 to 3.3, and the models that use their architecture: GQA and a dense MLP."""

from finback.config.attention import GQAConfig
from finback.config.families.base import Family
from finback.config.mlp import DenseConfig, MLPConfig
from finback.config.model import LayerConfig
from finback.config.rope import Rope
from finback.config.settings import Settings


def read_gqa(settings: Settings) -> GQAConfig:
    size = settings.size
    num_heads = size("num_attention_heads")
    return GQAConfig(
        num_heads=num_heads,
        num_kv_heads=size("num_key_value_heads", num_heads),
        head_dim=size("head_dim", size("hidden_size") // num_heads),
    )


class Llama(Family):
    def layers(self, count: int, rope: Rope) -> list[LayerConfig]:
        return [LayerConfig(self._attention(), self._mlp(), rope)] * count

    def _mlp(self) -> MLPConfig:
        return DenseConfig(self.settings.size("intermediate_size"))

    def _attention(self) -> GQAConfig:
        return read_gqa(self.settings)
