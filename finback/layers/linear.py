"""Layers that every model uses. Each returns its rank's share; the decoder adds the shares."""

from itertools import groupby

import torch
from torch import Tensor

from finback.config import ModelConfig
from finback.kernels.gemm.linear import gated_linear, linear
from finback.kernels.norm import rms_norm
from finback.kernels.quant.fp8 import Activations, act_quant_group
from finback.kernels.quant.weight import Weight
from finback.weights.shards import Shard
from finback.weights.store import WeightStore
from finback.weights.tying import table_names


class Norm:
    def __init__(self, weights: WeightStore, name: str, width: int, eps: float) -> None:
        self.gain, self.eps = weights.stack(Shard.whole(f"{name}.weight", width)), eps

    def __call__(self, x: Tensor, residual: Tensor | None = None, group: int = 0) -> Activations:
        """`group` is the `act_quant_group` of the layer that reads the result."""
        return rms_norm(x, self.gain, self.eps, residual, group)


class Linear:
    """One product for all the projections of an input, or one for each format among them."""

    def __init__(self, weights: WeightStore, *parts: Shard, bias: bool = False) -> None:
        self.products = [
            (weights.matrix(*run), weights.stack(*map(Shard.bias, run)) if bias else None)
            for run in (list(run) for _, run in groupby(parts, weights.format))
        ]
        self.act_quant_group = max(act_quant_group(weight) for weight, _ in self.products)

    def __call__(self, x: Activations) -> Tensor:
        outputs = [linear(x, weight, bias) for weight, bias in self.products]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


class MLP:
    def __init__(self, weights: WeightStore, name: str, hidden: int, inner: int) -> None:
        halves = (weights.rows(f"{name}.{half}_proj", inner, hidden) for half in ("gate", "up"))
        down = weights.columns(f"{name}.down_proj", hidden, inner)
        self.projections = weights.matrix(*halves), weights.matrix(down)
        self.act_quant_group = act_quant_group(self.projections[0])

    def __call__(self, x: Activations, slots: Tensor) -> Tensor:
        gate_up, down = self.projections
        return linear(gated_linear(x, gate_up, act_quant_group(down)), down)


class Vocabulary:
    """The embedding and the head. Each rank holds an equal run of their rows."""

    def __init__(self, weights: WeightStore, shape: ModelConfig) -> None:
        self.group, self.size = weights.group, shape.vocab
        self.rows = -(-shape.vocab // self.group.size)
        self.first = self.group.rank * self.rows
        held = min(self.rows, shape.vocab - self.first)

        def table(name: str) -> Tensor:
            return weights.stack(Shard(name, (shape.vocab, shape.hidden), 0, self.first, held))

        embedding, head = table_names(shape, weights.names)
        self.embedding = table(embedding)
        self.head = self.embedding if head == embedding else table(head)

    def embed(self, tokens: Tensor) -> Tensor:
        if self.group.size == 1:
            return self.embedding.index_select(0, tokens)
        rows = (tokens - self.first).clamp(0, len(self.embedding) - 1)
        mine = rows == tokens - self.first
        return self.group.sum(self.embedding.index_select(0, rows) * mine[:, None])

    def _own_logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, Weight.plain(self.head), None, torch.float32)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._own_logits(hidden)
        if len(self.head) < self.rows:
            logits = torch.nn.functional.pad(logits, (0, self.rows - len(self.head)))
        return self.group.all_gather_columns(logits)[:, : self.size].contiguous()

    def best(self, hidden: Tensor) -> Tensor:
        """Each row's likeliest token. Ranks exchange only their own best, not their logits."""
        top, token = self._own_logits(hidden).max(1)
        own = torch.stack([top, (token + self.first).float()])
        tops, tokens = self.group.all_gather(own[None]).unbind(1)
        return tokens.gather(0, tops.argmax(0, keepdim=True))[0].int()
