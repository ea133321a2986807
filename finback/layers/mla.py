"""Multi-head latent attention (MLA), from the DeepSeek-V2 paper.

A token is cached as one row that all heads share: a latent c of 512 values, then a rotary key of
64. Each head's key and value are linear in the latent:

    k = [W_UK c, k_rope]        v = W_UV c

`kv_b_proj` holds W_UK and W_UV. Attention can then be computed in two equal ways.

Expanded: rebuild k and v for the whole context, and run ordinary multi-head attention with keys of
192 and values of 128. The rebuilding costs the same however many queries there are.

Absorbed: since q . (W_UK c) = (W_UK^T q) . c, project the query instead, and attend to the cache
itself. That is multi-query attention with keys of 576 and values of 512, and W_UV is applied to
its result. Nothing is rebuilt, but each query and key cost 3.4 times the arithmetic.

So decodes and short chunks are absorbed, and long chunks are expanded. `Tiling.short_chunk` is the
boundary, and one step may hold both.

With sparse attention, each query sees only the tokens that an `Indexer` chose for it. Nothing
expanded could be shared, so a long chunk is absorbed too, once its context passes `top_k`.
"""

import torch
from torch import Tensor

from finback.config import Rope
from finback.config.attention import MLAConfig
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.mla_decode import mla_decode
from finback.kernels.attention.mla_expand import expand
from finback.kernels.attention.mla_inputs import mla_inputs
from finback.kernels.attention.plan import AttentionPlan
from finback.kernels.attention.prefill import prefill_attention
from finback.kernels.attention.tiling import Heads
from finback.kernels.quant.fp8 import Activations
from finback.layers.cache import CacheSpec, LayerCache
from finback.layers.indexer import Indexer, sparsity_of
from finback.layers.linear import Linear
from finback.layers.norm import RMSNorm
from finback.layers.rotary import yarn_mscale
from finback.weights.shards import Shard
from finback.weights.store import WeightStore

LATENT_EPS = 1e-6  # DeepSeek's own code does not pass rms_norm_eps to the two latent norms


class MLA:
    """Ranks split the heads. Each computes and caches the whole latent."""

    def __init__(
        self,
        weights: WeightStore,
        name: str,
        hidden_size: int,
        config: MLAConfig,
        rope: Rope,
        angles: Tensor,
    ) -> None:
        rank = config.kv_lora_rank
        q_size = config.num_heads * config.qk_head_dim
        self.config = config
        self.angles = angles
        self.scale = config.qk_head_dim**-0.5 * yarn_mscale(rope, rope.mscale_all_dim) ** 2
        sparse = config.sparse
        sparsity = sparsity_of(sparse, len(angles), weights.group) if sparse else None
        self.heads = Heads(
            query=config.num_heads // weights.group.size,
            kv=1,
            width=rank + config.rope_head_dim,
            expanded=config.qk_nope_head_dim + config.v_head_dim,
            sparsity=sparsity,
        )

        if config.q_lora_rank:
            q = Shard.whole(f"{name}.q_a_proj.weight", config.q_lora_rank, hidden_size)
            q_b = weights.column_parallel(f"{name}.q_b_proj", q_size, config.q_lora_rank)
            self.q_norm = RMSNorm(weights, f"{name}.q_a_layernorm", config.q_lora_rank, LATENT_EPS)
            self.q_b = Linear(weights, q_b)
        else:
            q = weights.column_parallel(f"{name}.q_proj", q_size, hidden_size)
        kv_a = Shard.whole(f"{name}.kv_a_proj_with_mqa.weight", self.heads.width, hidden_size)
        self.q_kv = Linear(weights, q, kv_a)
        self.act_quant_group = self.q_kv.act_quant_group
        self.kv_norm = RMSNorm(weights, f"{name}.kv_a_layernorm", rank, LATENT_EPS)

        kv_b_size = config.num_heads * self.heads.expanded
        kv_b = weights.column_parallel(f"{name}.kv_b_proj", kv_b_size, rank)
        self.kv_b = weights.dequantized(kv_b).view(self.heads.query, self.heads.expanded, rank)
        o_size = config.num_heads * config.v_head_dim
        self.o = Linear(weights, weights.row_parallel(f"{name}.o_proj", hidden_size, o_size))
        self.indexer = None
        if sparse and sparse.has_indexer:
            assert config.q_lora_rank
            self.indexer = Indexer(
                weights,
                f"{name}.indexer",
                hidden_size,
                config.q_lora_rank,
                sparse,
                self.heads,
                angles,
            )

    def cache_specs(self, dtype: torch.dtype) -> tuple[CacheSpec, ...]:
        latent = CacheSpec("latent", 1, self.heads.width, dtype, replicated=True)
        return (latent, self.indexer.cache_spec(dtype)) if self.indexer else (latent,)

    def __call__(self, x: Activations, batch: Batch, cache: LayerCache) -> Tensor:
        latent_cache = cache["latent"]
        plan = batch.plans[self.heads]
        q, kv = self.q_kv(x).tensor_split([-self.heads.width], dim=1)
        if self.config.q_lora_rank:
            q_latent = self.q_norm(q, act_quant_group=self.q_b.act_quant_group)
            if self.indexer:
                batch.selected[self.heads] = self.indexer(x, q_latent, batch, cache)
            q = self.q_b(q_latent)
        q = q.unflatten(1, (self.heads.query, -1))
        w_uk, w_uv = self.kv_b.tensor_split([self.config.qk_nope_head_dim], dim=1)
        q_absorbed = mla_inputs(
            q,
            kv,
            self.kv_norm.weight,
            self.kv_norm.eps,
            self.angles,
            batch.positions,
            batch.slots,
            latent_cache,
            w_uk,
            plan.num_decodes,
        )
        q_rope = q[..., self.config.qk_nope_head_dim :]
        out = q.new_empty(*q.shape[:2], self.config.v_head_dim)
        decode_plan = plan.over(batch.selected[self.heads]) if self.heads.sparsity else plan
        mla_decode(q_absorbed, q_rope, latent_cache, w_uv, out, decode_plan, self.scale)
        if plan.shape.prefill_pages:
            self._attend_expanded(q, latent_cache, out, plan)
        return self.o(out.flatten(1))

    def _attend_expanded(self, q: Tensor, cache: Tensor, out: Tensor, plan: AttentionPlan) -> None:
        """A few heads at a time, which bounds the memory that their keys and values take."""
        widths = [self.config.qk_nope_head_dim, self.config.v_head_dim]
        for first in range(0, self.heads.query, plan.shape.prefill_heads):
            heads = slice(first, first + plan.shape.prefill_heads)
            keys, values = expand(cache, self.kv_b[heads], plan).split(widths, dim=3)
            prefill_attention(q[:, heads], keys, values, cache, out[:, heads], plan, self.scale)
            del keys, values  # before the next are allocated
