"""Multi-head latent attention (MLA)."""

import torch
from torch import Tensor

from finback.config import Rope
from finback.config.attention import MLAConfig
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.mla_decode import latent_decode
from finback.kernels.attention.mla_expand import expand
from finback.kernels.attention.prefill import prefill_attention
from finback.kernels.attention.rope_cache import rope_and_cache_latent
from finback.kernels.attention.tiling import Heads
from finback.kernels.quant.fp8 import Activations
from finback.layers.cache import CacheSpec, LayerCache
from finback.layers.linear import Linear
from finback.layers.norm import RMSNorm
from finback.layers.rotary import yarn_gain
from finback.weights.shards import Shard
from finback.weights.store import WeightStore

LATENT_EPS = 1e-6  # DeepSeek's own code does not pass rms_norm_eps to the two latent norms


class MLA:
    """A token is cached as one row for all heads: its normed latent, then its rotary key."""

    def __init__(
        self,
        weights: WeightStore,
        name: str,
        hidden_size: int,
        config: MLAConfig,
        rope: Rope,
        angles: Tensor,
    ) -> None:
        query, row = config.qk_head_dim, config.kv_lora_rank + config.rotary_dim
        self.config = config
        self.angles = angles
        self.heads = Heads(
            config.num_heads // weights.group.size,
            1,
            row,
            config.qk_nope_head_dim + config.v_head_dim,
        )
        if config.q_lora_rank:
            q = Shard.whole(f"{name}.q_a_proj.weight", config.q_lora_rank, hidden_size)
            q_b = weights.rows(f"{name}.q_b_proj", config.num_heads * query, config.q_lora_rank)
            self.q_norm = RMSNorm(weights, f"{name}.q_a_layernorm", config.q_lora_rank, LATENT_EPS)
            self.q_b = Linear(weights, q_b)
        else:
            q = weights.rows(f"{name}.q_proj", config.num_heads * query, hidden_size)
        self.q_kv = Linear(
            weights, q, Shard.whole(f"{name}.kv_a_proj_with_mqa.weight", row, hidden_size)
        )
        self.kv_norm = RMSNorm(weights, f"{name}.kv_a_layernorm", config.kv_lora_rank, LATENT_EPS)
        expanded = config.num_heads * (config.qk_nope_head_dim + config.v_head_dim)
        kv_b = weights.dequantised(weights.rows(f"{name}.kv_b_proj", expanded, config.kv_lora_rank))
        self.kv_b = kv_b.view(self.heads.query, -1, config.kv_lora_rank)
        o = weights.columns(f"{name}.o_proj", hidden_size, config.num_heads * config.v_head_dim)
        self.o = Linear(weights, o)
        self.scale = query**-0.5 * yarn_gain(rope, rope.mscale_all_dim) ** 2
        self.act_quant_group = self.q_kv.act_quant_group

    def cache_specs(self, dtype: torch.dtype) -> tuple[CacheSpec, ...]:
        return (CacheSpec("latent", 1, self.heads.width, dtype),)

    def __call__(self, x: Activations, batch: Batch, cache: LayerCache) -> Tensor:
        latent_cache = cache["latent"]
        row = latent_cache.shape[-1]
        q_kv = self.q_kv(x)
        q, kv = q_kv[:, :-row], q_kv[:, -row:]
        if self.config.q_lora_rank:
            q = self.q_b(self.q_norm(q, None, self.q_b.act_quant_group))
        q = q.unflatten(1, (self.heads.query, -1))
        q_nope, q_rope = (
            q[..., : self.config.qk_nope_head_dim],
            q[..., self.config.qk_nope_head_dim :],
        )
        gain, eps = self.kv_norm.weight, self.kv_norm.eps
        rope_and_cache_latent(
            q_rope, kv, gain, eps, self.angles, batch.positions, batch.slots, latent_cache
        )
        out = q.new_empty(*q.shape[:2], self.config.v_head_dim)
        latent_decode(q_nope, q_rope, latent_cache, self.kv_b, out, batch, self.scale)
        if batch.layout.prefill_pages:
            self._expanded(q, latent_cache, out, batch)
        return self.o(out.flatten(1))

    def _expanded(self, q: Tensor, cache: Tensor, out: Tensor, batch: Batch) -> None:
        """Prompt chunks rebuild their context's keys and values, a few heads at a time."""
        together, widths = (
            batch.layout.prefill_heads,
            [self.config.qk_nope_head_dim, self.config.v_head_dim],
        )
        for first in range(0, self.heads.query, together):
            heads = slice(first, first + together)
            keys, values = expand(cache, self.kv_b[heads], batch).split(widths, 3)
            prefill_attention(q[:, heads], keys, values, cache, out[:, heads], batch, self.scale)
            del keys, values
