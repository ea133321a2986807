"""A dense, gated MLP."""

from torch import Tensor

from finback.kernels.gemm.linear import gated_linear, linear
from finback.kernels.quant.fp8 import Activations, act_quant_group
from finback.weights.store import WeightStore


class MLP:
    def __init__(self, weights: WeightStore, name: str, hidden: int, inner: int) -> None:
        halves = (weights.rows(f"{name}.{half}_proj", inner, hidden) for half in ("gate", "up"))
        down = weights.columns(f"{name}.down_proj", hidden, inner)
        self.projections = weights.matrix(*halves), weights.matrix(down)
        self.act_quant_group = act_quant_group(self.projections[0])

    def __call__(self, x: Activations, slots: Tensor) -> Tensor:
        gate_up, down = self.projections
        return linear(gated_linear(x, gate_up, act_quant_group(down)), down)
