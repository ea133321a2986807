"""The stack of pre-norm layers that Llama and DeepSeek share."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from finback.config import ModelConfig
from finback.distributed.groups import Groups
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.tiling import Heads
from finback.kernels.quant.fp8 import Activations, plain
from finback.layers.linear import Linear, Norm, Vocabulary
from finback.layers.rotary import rotary_angles
from finback.weights.store import WeightStore


class Attention(Protocol):
    heads: Heads
    scale: float  # of the scores
    act_quant_group: int  # of its input: see `kernels.fp8`

    def __call__(self, x: Activations, batch: Batch, angles: Tensor, cache: Tensor) -> Tensor: ...


class FeedForward(Protocol):
    act_quant_group: int

    def __call__(self, x: Activations, slots: Tensor) -> Tensor:
        """Tokens with a negative slot are padding."""


class Layer:
    def __init__(
        self,
        weights: WeightStore,
        name: str,
        shape: ModelConfig,
        attention: Attention,
        mlp: FeedForward,
    ) -> None:
        self.attention, self.mlp, self.forms = attention, mlp, weights.take_forms()
        self.attention_norm = Norm(weights, f"{name}.input_layernorm", shape.hidden, shape.eps)
        self.mlp_norm = Norm(weights, f"{name}.post_attention_layernorm", shape.hidden, shape.eps)


class DraftLayer(NamedTuple):
    """DeepSeek's MTP layer, which predicts the token after the next."""

    token_norm: Norm
    hidden_norm: Norm
    mix: Linear
    layer: Layer
    norm: Norm


class Decoder:
    def __init__(
        self, weights: WeightStore, shape: ModelConfig, groups: Groups, layers: list[Layer],
        draft_layer: DraftLayer | None = None,
    ) -> None:  # fmt: skip
        self.draft_layer = draft_layer
        self.groups, self.layers, self.heads = groups, layers, layers[0].attention.heads
        self.vocabulary = Vocabulary(weights.over(groups.attention), shape)
        self.norm = Norm(weights, "model.norm", shape.hidden, shape.eps)
        self.angles = rotary_angles(shape, weights.device)

    def __call__(self, tokens: Tensor, batch: Batch, caches: Tensor) -> Tensor:
        """Final hidden states. `caches` is [layers, tensors, pages, heads, PAGE, width]."""
        return self._run(self.vocabulary.embed(tokens), self.layers, self.norm, batch, caches)

    def draft(self, tokens: Tensor, hidden: Tensor, batch: Batch, caches: Tensor) -> Tensor:
        """From each position's final hidden state and the token after it, the next one's."""
        assert self.draft_layer
        mtp, group = self.draft_layer, self.groups.attention
        halves = mtp.token_norm(self.vocabulary.embed(tokens)), mtp.hidden_norm(hidden)
        mine = torch.cat(list(map(plain, halves)), dim=1).chunk(group.size, dim=1)[group.rank]
        return self._run(group.sum(mtp.mix(mine)), [mtp.layer], mtp.norm, batch, caches)

    def _run(
        self, x: Tensor, layers: list[Layer], norm: Norm, batch: Batch, caches: Tensor
    ) -> Tensor:
        groups = self.groups
        slots, residual = groups.peers.all_gather(batch.slots), torch.zeros_like(x)
        for layer, cache in zip(layers, caches, strict=False):
            # Each norm first adds the previous block's output to the residual, in place.
            y = layer.attention_norm(x, residual, layer.attention.act_quant_group)
            x = groups.attention.sum(layer.attention(y, batch, self.angles, cache))
            y = layer.mlp_norm(x, residual, layer.mlp.act_quant_group)
            if groups.peers.size > 1:  # every rank's MLP serves all attention groups
                y = groups.peers.all_gather(plain(y))
            x = groups.attention.sum(groups.peers.reduce_scatter(layer.mlp(y, slots)))
        return plain(norm(x, residual))
