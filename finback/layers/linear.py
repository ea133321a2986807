"""A linear layer, which may fuse several projections of one input."""

from itertools import groupby

import torch
from torch import Tensor

from finback.kernels.gemm.linear import linear
from finback.kernels.quant.fp8 import Activations, act_quant_group
from finback.kernels.quant.weight import Weight
from finback.weights.shards import Shard
from finback.weights.store import WeightStore


class Linear:
    """One GEMM for all the projections, or one for each format among them."""

    def __init__(self, weights: WeightStore, *shards: Shard, bias: bool = False) -> None:
        self._gemms: list[tuple[Weight, Tensor | None]] = []
        self._widths: list[list[int]] = []  # of each GEMM's projections
        for _, group in groupby(shards, weights.format):
            fused = list(group)
            weight = weights.weight(*fused)
            self._gemms.append((weight, weights.bias(*fused) if bias else None))
            self._widths.append([shard.size[0] for shard in fused])
        self.act_quant_group = max(act_quant_group(weight) for weight, _ in self._gemms)

    def __call__(self, x: Activations) -> Tensor:
        outputs = self._outputs(x)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    def apart(self, x: Activations) -> list[Tensor]:
        """Each projection's output. Where their formats differ, this saves joining them."""
        outputs = zip(self._outputs(x), self._widths, strict=True)
        return [part for output, widths in outputs for part in output.split(widths, dim=1)]

    def _outputs(self, x: Activations) -> list[Tensor]:
        return [linear(x, weight, bias) for weight, bias in self._gemms]
