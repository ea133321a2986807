"""Layers that every model uses. Each returns its rank's share; the decoder adds the shares."""

import torch
from torch import Tensor

from finback.config import ModelShape
from finback.kernels.batch import Batch
from finback.kernels.linear import gated_linear, linear
from finback.kernels.norm import rms_norm
from finback.models.weights import Part, Weights


class Norm:
    def __init__(self, weights: Weights, name: str, width: int, eps: float) -> None:
        self.gain, self.eps = weights.stack(Part.whole(f"{name}.weight", width)), eps

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return rms_norm(x, self.gain, self.eps, residual)


class Linear:
    """One product for all the projections of an input."""

    def __init__(self, weights: Weights, *parts: Part, bias: bool = False) -> None:
        self.weight = weights.stack(*parts)
        self.bias = weights.stack(*(part.bias() for part in parts)) if bias else None

    def __call__(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return linear(x, self.weight, self.bias, dtype)

    def gated(self, x: Tensor) -> Tensor:
        return gated_linear(x, self.weight)


class MLP:
    def __init__(self, weights: Weights, name: str, shape: ModelShape) -> None:
        size = (shape.inner, shape.hidden)
        gate, up = (weights.rows(f"{name}.{half}_proj", *size) for half in ("gate", "up"))
        self.gate_up = Linear(weights, gate, up)
        self.down = Linear(weights, weights.columns(f"{name}.down_proj", shape.hidden, shape.inner))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down(self.gate_up.gated(x))


class Vocabulary:
    """The embedding and the head. Each rank holds an equal run of their rows."""

    def __init__(self, weights: Weights, shape: ModelShape) -> None:
        self.group, self.size = weights.group, shape.vocab
        self.rows = -(-shape.vocab // self.group.size)
        self.first = self.group.rank * self.rows
        held = min(self.rows, shape.vocab - self.first)

        def table(name: str) -> Tensor:
            return weights.stack(Part(name, (shape.vocab, shape.hidden), 0, self.first, held))

        self.embedding = table("model.embed_tokens.weight")
        self.head = self.embedding if shape.tied else table("lm_head.weight")

    def embed(self, tokens: Tensor) -> Tensor:
        if self.group.size == 1:
            return self.embedding.index_select(0, tokens)
        rows = (tokens - self.first).clamp(0, len(self.embedding) - 1)
        mine = rows == tokens - self.first
        return self.group.sum(self.embedding.index_select(0, rows) * mine[:, None])

    def logits(self, hidden: Tensor) -> Tensor:
        logits = linear(hidden, self.head, None, torch.float32)
        if len(self.head) < self.rows:
            logits = torch.nn.functional.pad(logits, (0, self.rows - len(self.head)))
        return self.group.gather_columns(logits)[:, : self.size].contiguous()
