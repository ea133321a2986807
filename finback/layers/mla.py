"""DeepSeek-V2-Lite, V2, V3 and R1: multi-head latent attention and a mixture of experts."""

from torch import Tensor

from finback.config import Latent, ModelConfig
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.mla_decode import latent_decode
from finback.kernels.attention.mla_expand import expand
from finback.kernels.attention.prefill import prefill_attention
from finback.kernels.attention.rope_cache import rope_and_cache_latent
from finback.kernels.attention.tiling import Heads
from finback.kernels.quant.fp8 import Activations
from finback.layers.linear import Linear, Norm
from finback.layers.rotary import yarn_gain
from finback.weights.shards import Shard
from finback.weights.store import WeightStore

LATENT_EPS = 1e-6  # DeepSeek's own code does not pass rms_norm_eps to the two latent norms


class MLA:
    """A token is cached as one row for all heads: its normed latent, then its rotary key."""

    def __init__(self, weights: WeightStore, name: str, shape: ModelConfig, latent: Latent) -> None:
        hidden, query, row = shape.hidden, latent.nope + shape.rotary, latent.kv_rank + shape.rotary
        self.latent = latent
        self.heads = Heads(shape.heads // weights.group.size, 1, row, latent.nope + latent.value)
        if latent.q_rank:
            q = Shard.whole(f"{name}.q_a_proj.weight", latent.q_rank, hidden)
            q_b = weights.rows(f"{name}.q_b_proj", shape.heads * query, latent.q_rank)
            self.q_norm = Norm(weights, f"{name}.q_a_layernorm", latent.q_rank, LATENT_EPS)
            self.q_b = Linear(weights, q_b)
        else:
            q = weights.rows(f"{name}.q_proj", shape.heads * query, hidden)
        self.q_kv = Linear(
            weights, q, Shard.whole(f"{name}.kv_a_proj_with_mqa.weight", row, hidden)
        )
        self.kv_norm = Norm(weights, f"{name}.kv_a_layernorm", latent.kv_rank, LATENT_EPS)
        expanded = shape.heads * (latent.nope + latent.value)
        kv_b = weights.dequantised(weights.rows(f"{name}.kv_b_proj", expanded, latent.kv_rank))
        self.kv_b = kv_b.view(self.heads.query, -1, latent.kv_rank)
        o = weights.columns(f"{name}.o_proj", hidden, shape.heads * latent.value)
        self.o = Linear(weights, o)
        self.scale = query**-0.5 * yarn_gain(shape.rope, shape.rope.mscale_all_dim) ** 2
        self.act_quant_group = self.q_kv.act_quant_group

    def __call__(self, x: Activations, batch: Batch, angles: Tensor, cache: Tensor) -> Tensor:
        (cache,), row = cache, cache.shape[-1]
        q_kv = self.q_kv(x)
        q, kv = q_kv[:, :-row], q_kv[:, -row:]
        if self.latent.q_rank:
            q = self.q_b(self.q_norm(q, None, self.q_b.act_quant_group))
        q = q.unflatten(1, (self.heads.query, -1))
        q_nope, q_rope = q[..., : self.latent.nope], q[..., self.latent.nope :]
        gain, eps = self.kv_norm.gain, self.kv_norm.eps
        rope_and_cache_latent(q_rope, kv, gain, eps, angles, batch.positions, batch.slots, cache)
        out = q.new_empty(*q.shape[:2], self.latent.value)
        latent_decode(q_nope, q_rope, cache, self.kv_b, out, batch, self.scale)
        if batch.layout.prefill_pages:
            self._expanded(q, cache, out, batch)
        return self.o(out.flatten(1))

    def _expanded(self, q: Tensor, cache: Tensor, out: Tensor, batch: Batch) -> None:
        """Prompt chunks rebuild their context's keys and values, a few heads at a time."""
        together, widths = batch.layout.prefill_heads, [self.latent.nope, self.latent.value]
        for first in range(0, self.heads.query, together):
            heads = slice(first, first + together)
            keys, values = expand(cache, self.kv_b[heads], batch).split(widths, 3)
            prefill_attention(q[:, heads], keys, values, cache, out[:, heads], batch, self.scale)
            del keys, values
