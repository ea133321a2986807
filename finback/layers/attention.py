"""What the rest of finback knows of an attention layer, and the one place that tells the kinds."""

from typing import Protocol

import torch
from torch import Tensor

from finback.config import LayerConfig, ModelConfig
from finback.config.attention import CompressedConfig, MLAConfig, SharedRowsConfig
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.tiling import Heads
from finback.kernels.quant.fp8 import Activations
from finback.layers.cache import CacheSpec, LayerCache
from finback.layers.compressed import CompressedAttention
from finback.layers.gqa import GQA
from finback.layers.mla import MLA
from finback.layers.shared_rows import SharedRowsAttention
from finback.weights.store import WeightStore


class Attention(Protocol):
    heads: Heads
    scale: float  # of the scores
    act_quant_group: int  # in which it wants its input quantised; 0 for not at all

    def cache_specs(self, dtype: torch.dtype) -> tuple[CacheSpec, ...]:
        """What it caches, if the server keeps keys and values in `dtype`."""

    def __call__(self, x: Activations, batch: Batch, cache: LayerCache) -> Tensor:
        """Cache the batch's tokens and attend. Returns this rank's partial sum."""


def build_attention(
    weights: WeightStore, name: str, config: ModelConfig, layer: LayerConfig, angles: Tensor
) -> Attention:
    """`angles` is the layer's table from `rotary_angles`."""
    hidden_size = config.hidden_size
    if isinstance(layer.attention, MLAConfig):
        return MLA(weights, name, hidden_size, layer.attention, layer.rope, angles)
    if isinstance(layer.attention, SharedRowsConfig):
        return SharedRowsAttention(weights, name, config, layer.attention, angles)
    if isinstance(layer.attention, CompressedConfig):
        return CompressedAttention(weights, name, config, layer.attention, angles)
    return GQA(weights, name, hidden_size, layer.attention, angles, config.rms_norm_eps)
