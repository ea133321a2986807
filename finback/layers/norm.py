"""RMS norm."""

import torch
from torch import Tensor

from finback.kernels.norm import rms_norm
from finback.kernels.quant.fp8 import Activations
from finback.weights.shards import Shard
from finback.weights.store import WeightStore


class RMSNorm:
    def __init__(self, weights: WeightStore, name: str, width: int, eps: float) -> None:
        self.weight = weights.tensor(Shard.whole(f"{name}.weight", width))
        self.eps = eps

    def new_residual(self, like: Tensor) -> Tensor:
        """What the first block's output is added to."""
        return torch.zeros_like(like)

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, act_quant_group: int = 0
    ) -> Activations:
        """`act_quant_group` is that of the layer that reads the result."""
        return rms_norm(x, self.weight, self.eps, residual, act_quant_group)
