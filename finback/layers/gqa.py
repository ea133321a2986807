"""Grouped-query attention (GQA)."""

import torch
from torch import Tensor

from finback.config import StartupError
from finback.config.attention import GQAConfig
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.decode import decode_attention
from finback.kernels.attention.prefill import prefill_attention
from finback.kernels.attention.rope_cache import KVScales, QKNorm, rope_and_cache
from finback.kernels.attention.tiling import Heads
from finback.kernels.quant.fp8 import Activations
from finback.kernels.quant.weight import FP8
from finback.layers.cache import CacheSpec, LayerCache
from finback.layers.linear import Linear
from finback.weights.shards import Shard
from finback.weights.store import WeightStore


def _kv_scales(weights: WeightStore, name: str) -> KVScales | None:
    """Under ModelOpt's names, under compressed-tensors', or as the one scale of older exports."""
    keys, values = (
        weights.optional_scalar(
            f"{name}.{kind}_proj.{kind}_scale", f"{name}.{kind}_scale", f"{name}.kv_scale"
        )
        for kind in "kv"
    )
    if keys is None and values is None:
        return None
    if keys is None or values is None:
        raise StartupError(f"the checkpoint gives {name} only one of k_scale and v_scale")
    return KVScales(keys, values)


class GQA:
    """Ranks split the heads. Where there are more ranks than KV heads, several hold each one."""

    def __init__(
        self,
        weights: WeightStore,
        name: str,
        hidden_size: int,
        config: GQAConfig,
        angles: Tensor,
        norm_eps: float,
    ) -> None:
        group = weights.group
        head_dim = config.head_dim
        q_size = config.num_heads * head_dim
        kv_shards = min(config.num_kv_heads, group.size)

        def kv_shard(module: str) -> Shard:
            whole = Shard.whole(f"{module}.weight", config.num_kv_heads * head_dim, hidden_size)
            return whole.split(kv_shards, group.rank * kv_shards // group.size)

        q = weights.column_parallel(f"{name}.q_proj", q_size, hidden_size)
        k = kv_shard(f"{name}.k_proj")
        v = kv_shard(f"{name}.v_proj")
        self.qkv = Linear(weights, q, k, v, bias=config.qkv_bias)
        o = weights.row_parallel(f"{name}.o_proj", hidden_size, q_size)
        self.o = Linear(weights, o, bias=config.o_bias)
        self.angles = angles
        self.qk_norm = None
        if config.qk_norm:
            norms = (
                Shard.whole(f"{name}.{norm}.weight", head_dim) for norm in ("q_norm", "k_norm")
            )
            self.qk_norm = QKNorm(weights.tensor(*norms), norm_eps)
        self.sinks = None
        if config.has_sinks:
            sinks = Shard.whole(f"{name}.sinks", config.num_heads).split(group.size, group.rank)
            self.sinks = weights.tensor(sinks, dtype=torch.float32)
        self.kv_scales = _kv_scales(weights, name)
        self.heads = Heads(
            query=q.length // head_dim,
            kv=k.length // head_dim,
            width=head_dim,
            window=config.window,
            has_sinks=config.has_sinks,
        )
        self.scale = head_dim**-0.5
        self.act_quant_group = self.qkv.act_quant_group

    def cache_specs(self, dtype: torch.dtype) -> tuple[CacheSpec, ...]:
        keys = CacheSpec("keys", self.heads.kv, self.heads.width, dtype, window=self.heads.window)
        return keys, keys._replace(name="values")

    def __call__(self, x: Activations, batch: Batch, cache: LayerCache) -> Tensor:
        keys = cache["keys"]
        values = cache["values"]
        plan = batch.plans[self.heads]
        qkv = self.qkv(x).unflatten(1, (-1, self.heads.width))
        slots = batch.by_window[self.heads.window].slots
        scales = self.kv_scales if keys.dtype == FP8 else None
        value_scale = scales.values if scales else None
        rope_and_cache(qkv, self.angles, batch.positions, slots, keys, values, self.qk_norm, scales)
        q = qkv[:, : self.heads.query]
        out = q.new_empty(q.shape)
        decode_attention(q, None, keys, values, out, plan, self.scale, self.sinks, value_scale)
        if plan.shape.prefill_pages:
            prefill_attention(q, keys, values, None, out, plan, self.scale, self.sinks, value_scale)
        return self.o(out.flatten(1))
