"""A dense, gated MLP."""

from torch import Tensor

from finback.kernels.gemm.linear import gated_mlp
from finback.kernels.quant.fp8 import Activations, act_quant_group
from finback.weights.shards import Shard
from finback.weights.store import WeightStore


def mlp_shards(
    weights: WeightStore, name: str, hidden_size: int, intermediate_size: int, block: int = 1
) -> tuple[Shard, Shard, Shard]:
    """This rank's share of the gate, up and down projections, in whole blocks of channels."""
    return (
        weights.column_parallel(f"{name}.gate_proj", intermediate_size, hidden_size, block),
        weights.column_parallel(f"{name}.up_proj", intermediate_size, hidden_size, block),
        weights.row_parallel(f"{name}.down_proj", hidden_size, intermediate_size, block),
    )


class MLP:
    """Each rank has a share of the intermediate channels. Gate and up are one GEMM."""

    def __init__(
        self, weights: WeightStore, name: str, hidden_size: int, intermediate_size: int
    ) -> None:
        gate, up, down = mlp_shards(weights, name, hidden_size, intermediate_size)
        gate_up = weights.weight(gate, up)
        self.projections = (gate_up, weights.weight(down))
        self.act_quant_group = act_quant_group(gate_up)

    def __call__(self, x: Activations, slots: Tensor) -> Tensor:
        return gated_mlp(x, self.projections)
