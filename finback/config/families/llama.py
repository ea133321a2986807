"""Llama 2 to 3.3, and the models that use their architecture: GQA and a dense MLP."""

from finback.config.attention import GQAConfig
from finback.config.families.base import Family
from finback.config.mlp import DenseConfig
from finback.config.model import LayerConfig
from finback.config.rope import Rope


class Llama(Family):
    qkv_bias = False

    def layers(self, count: int, rope: Rope) -> list[LayerConfig]:
        size = self.settings.size
        num_heads = size("num_attention_heads")
        attention = GQAConfig(
            num_heads=num_heads,
            num_kv_heads=size("num_key_value_heads", num_heads),
            head_dim=size("head_dim", size("hidden_size") // num_heads),
            qkv_bias=self.qkv_bias,
        )
        return [LayerConfig(attention, DenseConfig(size("intermediate_size")), rope)] * count
