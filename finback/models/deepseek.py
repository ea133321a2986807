"""DeepSeek-V2-Lite, V2, V3 and R1: multi-head latent attention and a mixture of experts."""

from torch import Tensor

from finback.config import Latent, ModelShape
from finback.kernels.attention_tiling import Heads
from finback.kernels.batch import Batch
from finback.kernels.expand import expand
from finback.kernels.fp8 import Activations
from finback.kernels.latent_decode import latent_decode
from finback.kernels.prefill_attention import prefill_attention
from finback.kernels.rope import rope_and_cache_latent
from finback.models.decoder import Decoder, DraftLayer, FeedForward, Layer
from finback.models.experts import Experts
from finback.models.layers import MLP, Linear, Norm
from finback.models.parallel import Groups
from finback.models.parts import Part
from finback.models.rotary import yarn_gain
from finback.models.weights import Weights

LATENT_EPS = 1e-6  # DeepSeek's own code does not pass rms_norm_eps to the two latent norms


class LatentAttention:
    """A token is cached as one row for all heads: its normed latent, then its rotary key."""

    def __init__(self, weights: Weights, name: str, shape: ModelShape, latent: Latent) -> None:
        hidden, query, row = shape.hidden, latent.nope + shape.rotary, latent.kv_rank + shape.rotary
        self.latent = latent
        self.heads = Heads(shape.heads // weights.group.size, 1, row, latent.nope + latent.value)
        if latent.q_rank:
            q = Part.whole(f"{name}.q_a_proj.weight", latent.q_rank, hidden)
            q_b = weights.rows(f"{name}.q_b_proj", shape.heads * query, latent.q_rank)
            self.q_norm = Norm(weights, f"{name}.q_a_layernorm", latent.q_rank, LATENT_EPS)
            self.q_b = Linear(weights, q_b)
        else:
            q = weights.rows(f"{name}.q_proj", shape.heads * query, hidden)
        self.q_kv = Linear(weights, q, Part.whole(f"{name}.kv_a_proj_with_mqa.weight", row, hidden))
        self.kv_norm = Norm(weights, f"{name}.kv_a_layernorm", latent.kv_rank, LATENT_EPS)
        expanded = shape.heads * (latent.nope + latent.value)
        kv_b = weights.dequantised(weights.rows(f"{name}.kv_b_proj", expanded, latent.kv_rank))
        self.kv_b = kv_b.view(self.heads.query, -1, latent.kv_rank)
        o = weights.columns(f"{name}.o_proj", hidden, shape.heads * latent.value)
        self.o = Linear(weights, o)
        self.scale = query**-0.5 * yarn_gain(shape.rope, shape.rope.mscale_all_dim) ** 2
        self.rounding = self.q_kv.rounding

    def __call__(self, x: Activations, batch: Batch, angles: Tensor, cache: Tensor) -> Tensor:
        (cache,), row = cache, cache.shape[-1]
        q_kv = self.q_kv(x)
        q, kv = q_kv[:, :-row], q_kv[:, -row:]
        if self.latent.q_rank:
            q = self.q_b(self.q_norm(q, None, self.q_b.rounding))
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


def build_layer(shape: ModelShape, weights: Weights, groups: Groups, index: int) -> Layer:
    assert shape.latent and shape.moe
    name, attending = f"model.layers.{index}", weights.over(groups.attention)
    mlp: FeedForward
    if index < shape.moe.first_layer:
        mlp = MLP(weights.over(groups.all), f"{name}.mlp", shape.hidden, shape.inner)
    else:
        mlp = Experts(weights, groups, f"{name}.mlp", shape.hidden, shape.moe)
    attention = LatentAttention(attending, f"{name}.self_attn", shape, shape.latent)
    return Layer(weights, name, shape, attention, mlp)


def build_draft_layer(shape: ModelShape, weights: Weights, groups: Groups) -> DraftLayer:
    name, hidden = f"model.layers.{shape.layers}", shape.hidden
    token_norm, hidden_norm, norm = (
        Norm(weights, f"{name}.{each}", hidden, shape.eps)
        for each in ("enorm", "hnorm", "shared_head.norm")
    )
    mix = Linear(
        weights, weights.over(groups.attention).columns(f"{name}.eh_proj", hidden, 2 * hidden)
    )
    layer = build_layer(shape, weights, groups, shape.layers)
    return DraftLayer(token_norm, hidden_norm, mix, layer, norm)


def build(shape: ModelShape, weights: Weights, groups: Groups) -> Decoder:
    layers = [build_layer(shape, weights, groups, index) for index in range(shape.layers)]
    draft_layer = build_draft_layer(shape, weights, groups) if shape.mtp else None
    return Decoder(weights, shape, groups, layers, draft_layer)
