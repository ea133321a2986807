"""A linear layer, which may join several projections of one input."""

from itertools import groupby

import torch
from torch import Tensor

from finback.kernels.gemm.linear import linear
from finback.kernels.quant.fp8 import Activations, act_quant_group
from finback.weights.shards import Shard
from finback.weights.store import WeightStore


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
