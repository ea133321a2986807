"""Llama 2 to 3.3, and Qwen2 and 2.5, which add a bias to the query, key and value."""

from torch import Tensor

from finback.config import ModelConfig
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.decode import decode_attention
from finback.kernels.attention.prefill import prefill_attention
from finback.kernels.attention.rope_cache import rope_and_cache
from finback.kernels.attention.tiling import Heads
from finback.kernels.quant.fp8 import Activations
from finback.layers.linear import Linear
from finback.weights.shards import Shard
from finback.weights.store import WeightStore


class GQA:
    def __init__(self, weights: WeightStore, name: str, shape: ModelConfig) -> None:
        group, width = weights.group, shape.rotary
        kv_shards = min(shape.kv_heads, group.size)  # further ranks hold copies
        q = weights.rows(f"{name}.q_proj", shape.heads * width, shape.hidden)
        size, shard = (shape.kv_heads * width, shape.hidden), group.rank * kv_shards // group.size
        k, v = (Shard.whole(f"{name}.{x}_proj.weight", *size).split(kv_shards, shard) for x in "kv")
        self.qkv = Linear(weights, q, k, v, bias=shape.qkv_bias)
        self.o = Linear(weights, weights.columns(f"{name}.o_proj", shape.hidden, q.shape[0]))
        self.heads = Heads(q.length // width, k.length // width, width)
        self.scale, self.act_quant_group = width**-0.5, self.qkv.act_quant_group

    def __call__(self, x: Activations, batch: Batch, angles: Tensor, cache: Tensor) -> Tensor:
        keys, values = cache
        qkv = self.qkv(x).unflatten(1, (-1, self.heads.width))
        rope_and_cache(qkv, angles, batch.positions, batch.slots, keys, values)
        q = qkv[:, : self.heads.query]
        out = q.new_empty(q.shape)
        decode_attention(q, None, keys, values, out, batch, self.scale)
        if batch.layout.prefill_pages:
            prefill_attention(q, keys, values, None, out, batch, self.scale)
        return self.o(out.flatten(1))
