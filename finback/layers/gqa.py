"""Grouped-query attention (GQA)."""

import torch
from torch import Tensor

from finback.config.attention import GQAConfig
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.decode import decode_attention
from finback.kernels.attention.prefill import prefill_attention
from finback.kernels.attention.rope_cache import rope_and_cache
from finback.kernels.attention.tiling import Heads
from finback.kernels.quant.fp8 import Activations
from finback.layers.cache import CacheSpec, LayerCache
from finback.layers.linear import Linear
from finback.weights.shards import Shard
from finback.weights.store import WeightStore


class GQA:
    def __init__(
        self, weights: WeightStore, name: str, hidden_size: int, config: GQAConfig, angles: Tensor
    ) -> None:
        self.angles = angles
        group, width = weights.group, config.head_dim
        kv_shards = min(config.num_kv_heads, group.size)  # further ranks hold copies
        q = weights.rows(f"{name}.q_proj", config.num_heads * width, hidden_size)
        size, shard = (
            (config.num_kv_heads * width, hidden_size),
            group.rank * kv_shards // group.size,
        )
        k, v = (Shard.whole(f"{name}.{x}_proj.weight", *size).split(kv_shards, shard) for x in "kv")
        self.qkv = Linear(weights, q, k, v, bias=config.qkv_bias)
        self.o = Linear(weights, weights.columns(f"{name}.o_proj", hidden_size, q.shape[0]))
        self.heads = Heads(q.length // width, k.length // width, width)
        self.scale, self.act_quant_group = width**-0.5, self.qkv.act_quant_group

    def cache_specs(self, dtype: torch.dtype) -> tuple[CacheSpec, ...]:
        return (
            CacheSpec("keys", self.heads.kv, self.heads.width, dtype),
            CacheSpec("values", self.heads.kv, self.heads.width, dtype),
        )

    def __call__(self, x: Activations, batch: Batch, cache: LayerCache) -> Tensor:
        keys = cache["keys"]
        values = cache["values"]
        qkv = self.qkv(x).unflatten(1, (-1, self.heads.width))
        rope_and_cache(qkv, self.angles, batch.positions, batch.slots, keys, values)
        q = qkv[:, : self.heads.query]
        out = q.new_empty(q.shape)
        decode_attention(q, None, keys, values, out, batch, self.scale)
        if batch.layout.prefill_pages:
            prefill_attention(q, keys, values, None, out, batch, self.scale)
        return self.o(out.flatten(1))
