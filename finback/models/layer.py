"""A pre-norm transformer layer, and the state that passes from one layer to the next."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from finback.config import LayerConfig, ModelConfig, MoEConfig, Rope
from finback.distributed.boundary import Boundary, boundary_for
from finback.distributed.groups import Groups
from finback.kernels.attention.batch import Batch
from finback.kernels.quant.fp8 import Activations, plain
from finback.layers.attention import build_attention
from finback.layers.cache import CacheSpec, LayerCache
from finback.layers.engram import Engram
from finback.layers.hyper import HyperNorm, StreamEdit, Streams
from finback.layers.mlp import MLP, MLPTokens
from finback.layers.moe import MoE
from finback.layers.norm import RMSNorm
from finback.layers.rotary import rotary_angles
from finback.layers.row_attention import RowAttention
from finback.weights.store import WeightStore


class ForwardContext(NamedTuple):
    """What every layer of one forward pass may read."""

    tokens: Tensor  # their ids, with no placeholders left
    batch: Batch
    cache: Sequence[LayerCache]  # by the layers' indices
    mlp_tokens: MLPTokens
    edits: Mapping[int, StreamEdit]  # to the residual, before the layers that have an `Engram`


ResidualNorm = RMSNorm | HyperNorm


def residual_norm(
    config: ModelConfig, weights: WeightStore, name: str, hyper_name: str, is_final: bool = False
) -> ResidualNorm:
    """A norm that first adds the last block's output to the residual."""
    norm = RMSNorm(weights, name, config.hidden_size, config.rms_norm_eps)
    if hyper := config.hyper_connections:
        return HyperNorm(weights, hyper_name, norm, hyper, is_final)
    return norm


class LayerState(NamedTuple):
    """A block's output is added to the residual only by the next norm, which saves a kernel."""

    hidden: Tensor  # the last block's output: this rank's partial sum, as `rms_norm` takes it
    residual: Tensor | Streams

    def finish(self, boundary: Boundary, norm: ResidualNorm) -> Tensor:
        """The final hidden states, after the last layer."""
        return plain(boundary.reduce_norm(self.hidden, self.residual, norm))

    def with_streams(self, final: Tensor) -> Tensor:
        """What an MTP layer reads: the result of `finish`, and beside it any streams."""
        if isinstance(self.residual, Streams):
            return torch.cat([final, self.residual.values.flatten(1)], dim=1)
        return final


class FeedForward(Protocol):
    """A dense MLP or a mixture of experts."""

    act_quant_group: int  # in which it wants its input quantised; 0 for not at all

    def __call__(self, x: Activations, tokens: MLPTokens) -> Tensor:
        """This rank's partial sum."""


class RotaryTables:
    """A model's tables of rotary angles. Layers that rotate alike share one."""

    def __init__(self, context_length: int, device: torch.device) -> None:
        self._context_length = context_length
        self._device = device
        self._tables: dict[tuple[Rope, int], Tensor] = {}

    def for_layer(self, layer: LayerConfig) -> Tensor:
        key = (layer.rope, layer.rotary_dim)
        if key not in self._tables:
            self._tables[key] = rotary_angles(*key, self._context_length, self._device)
        return self._tables[key]


class DecoderLayer:
    """Attention and then an MLP, each after a norm. `index` names its tensors and its cache."""

    def __init__(
        self,
        config: ModelConfig,
        layer: LayerConfig,
        index: int,
        weights: WeightStore,
        groups: Groups,
        rotary_tables: RotaryTables,
    ) -> None:
        names = config.tensor_names
        hidden_size = config.hidden_size

        def norm(name: str, block: str) -> ResidualNorm:
            hyper_name = names.in_layer(index, f"hc_{block}")
            return residual_norm(config, weights, names.in_layer(index, name), hyper_name)

        self.index = index
        self.boundary = boundary_for(groups)
        self.mlp: FeedForward
        mlp_name = names.in_layer(index, names.mlp)
        if isinstance(layer.mlp, MoEConfig):
            self.mlp = MoE(weights, groups, mlp_name, hidden_size, layer.mlp, config.vocab_size)
        else:
            intermediate_size = layer.mlp.intermediate_size
            self.mlp = MLP(weights.split_among(groups.tp), mlp_name, hidden_size, intermediate_size)
        self.attention = build_attention(
            weights.split_among(groups.attn_tp),
            names.in_layer(index, names.attention),
            config,
            layer,
            rotary_tables.for_layer(layer),
        )
        self.attention_norm = norm(names.attention_norm, names.attention)
        self.mlp_norm = norm(names.mlp_norm, names.mlp)
        self.engram = None
        if layer.engram:
            assert layer.attention.window
            name = names.in_layer(index, "engram")
            self.engram = Engram(weights, name, config, layer.engram, layer.attention.window)
        # Layers with the same config and the same formats of weights launch the same kernels.
        self.kernel_key = (layer, weights.take_gemms())

    def cache_specs(self, dtype: torch.dtype) -> tuple[CacheSpec, ...]:
        specs = self.attention.cache_specs(dtype)
        return (*specs, self.engram.cache_spec) if self.engram else specs

    def __call__(
        self, state: LayerState, context: ForwardContext, kept: Tensor | None = None
    ) -> LayerState:
        """Given the indices `kept`, the other tokens are dropped after attention."""
        residual = state.residual
        boundary = self.boundary
        x = self._attention_input(state, context)
        hidden = self.attention(x, context.batch, context.cache[self.index])
        mlp_tokens = context.mlp_tokens
        if kept is not None:
            assert isinstance(residual, Tensor) and mlp_tokens.ids is None
            hidden = hidden.index_select(0, kept)
            residual = residual.index_select(0, kept)
            mlp_tokens = MLPTokens(mlp_tokens.slots.index_select(0, kept), None)
        x = boundary.enter_mlp(hidden, residual, self.mlp_norm, self.mlp.act_quant_group)
        hidden = boundary.leave_mlp(self.mlp(x, mlp_tokens))
        return LayerState(hidden, residual)

    def cache_only(self, state: LayerState, context: ForwardContext) -> None:
        """For tokens whose output nothing reads."""
        assert isinstance(self.attention, RowAttention)
        x = self._attention_input(state, context)
        self.attention.cache_only(x, context.batch, context.cache[self.index])

    def _attention_input(self, state: LayerState, context: ForwardContext) -> Activations:
        hidden, residual = state
        if self.engram:
            assert isinstance(residual, Streams)
            residual.edit = context.edits[self.index]
        group = self.attention.act_quant_group
        return self.boundary.reduce_norm(hidden, residual, self.attention_norm, group)
