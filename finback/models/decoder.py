"""The stack of pre-norm layers that Llama and DeepSeek share."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from finback.config import ModelShape
from finback.kernels.attention_tiling import Heads
from finback.kernels.batch import Batch
from finback.models.layers import Norm, Vocabulary
from finback.models.rotary import rotary_angles
from finback.models.weights import Weights


class Attention(Protocol):
    heads: Heads
    scale: float  # of the scores

    def __call__(self, x: Tensor, batch: Batch, angles: Tensor, cache: Tensor) -> Tensor: ...


FeedForward = Callable[[Tensor, Batch], Tensor]


class Layer:
    def __init__(
        self, weights: Weights, name: str, shape: ModelShape, attention: Attention, mlp: FeedForward
    ) -> None:
        self.attention, self.mlp = attention, mlp
        self.attention_norm = Norm(weights, f"{name}.input_layernorm", shape.hidden, shape.eps)
        self.mlp_norm = Norm(weights, f"{name}.post_attention_layernorm", shape.hidden, shape.eps)


class Decoder:
    def __init__(self, weights: Weights, shape: ModelShape, layers: list[Layer]) -> None:
        self.group, self.layers = weights.group, layers
        self.vocabulary = Vocabulary(weights, shape)
        self.norm = Norm(weights, "model.norm", shape.hidden, shape.eps)
        self.angles = rotary_angles(shape, weights.device)
        self.heads = layers[0].attention.heads

    def __call__(self, tokens: Tensor, batch: Batch, caches: Tensor) -> Tensor:
        """Final hidden states. `caches` is [layers, tensors, pages, heads, PAGE, width]."""
        x = self.vocabulary.embed(tokens)
        residual = torch.zeros_like(x)
        for layer, cache in zip(self.layers, caches, strict=True):
            # Each norm first adds the previous block's output to the residual, in place.
            x = layer.attention_norm(x, residual)
            x = self.group.sum(layer.attention(x, batch, self.angles, cache))
            x = layer.mlp_norm(x, residual)
            x = self.group.sum(layer.mlp(x, batch))
        return self.norm(x, residual)
