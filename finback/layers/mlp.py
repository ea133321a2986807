"""A dense, gated MLP."""

from typing import NamedTuple

from torch import Tensor

from finback.config.mlp import GATE_UP_DOWN, ClampedSwiGLU, ProjectionNames
from finback.kernels.gemm.linear import gated_mlp
from finback.kernels.quant.fp8 import Activations, act_quant_group
from finback.weights.shards import Shard
from finback.weights.store import WeightStore


class MLPTokens(NamedTuple):
    """What an MLP knows of the tokens that it serves: see `Boundary.for_mlp`."""

    slots: Tensor  # negative for padding
    ids: Tensor | None  # only in a model that routes by them


def channel_block(weights: WeightStore, name: str, projection_names: ProjectionNames) -> int:
    """How many of an MLP's intermediate channels must stay on one rank."""
    *_, down = projection_names
    return weights.block_of(f"{name}.{down}")


def mlp_shards(
    weights: WeightStore,
    name: str,
    hidden_size: int,
    intermediate_size: int,
    projection_names: ProjectionNames,
    block: int,
) -> tuple[Shard, Shard, Shard]:
    """This rank's share of the gate, up and down projections, in whole blocks of channels."""
    gate, up, down = projection_names
    return (
        weights.column_parallel(f"{name}.{gate}", intermediate_size, hidden_size, block),
        weights.column_parallel(f"{name}.{up}", intermediate_size, hidden_size, block),
        weights.row_parallel(f"{name}.{down}", hidden_size, intermediate_size, block),
    )


class MLP:
    """Each rank has a share of the intermediate channels. Gate and up are one GEMM."""

    def __init__(
        self,
        weights: WeightStore,
        name: str,
        hidden_size: int,
        intermediate_size: int,
        projection_names: ProjectionNames = GATE_UP_DOWN,
        activation: ClampedSwiGLU | None = None,
    ) -> None:
        block = channel_block(weights, name, projection_names)
        gate, up, down = mlp_shards(
            weights, name, hidden_size, intermediate_size, projection_names, block
        )
        self._activation = activation
        gate_up = weights.weight(gate, up)
        self.projections = (gate_up, weights.weight(down))
        self.act_quant_group = act_quant_group(gate_up)

    def __call__(self, x: Activations, tokens: MLPTokens) -> Tensor:
        return gated_mlp(x, self.projections, self._activation)
