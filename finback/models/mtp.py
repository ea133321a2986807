"""The multi-token prediction (MTP) layer of DeepSeek and GLM: it gives the token after the next."""

import torch
from torch import Tensor

from finback.config import ModelConfig
from finback.distributed.boundary import boundary_for
from finback.distributed.groups import Groups
from finback.kernels.quant.fp8 import plain
from finback.layers.hyper import Streams
from finback.layers.linear import Linear
from finback.layers.norm import RMSNorm
from finback.models.layer import (
    DecoderLayer,
    ForwardContext,
    LayerState,
    RotaryTables,
    residual_norm,
)
from finback.weights.shards import Shard
from finback.weights.store import WeightStore


class MTP:
    """One more decoder layer, with its own cache. It uses the model's embedding and head."""

    def __init__(
        self, config: ModelConfig, weights: WeightStore, groups: Groups, rotary_tables: RotaryTables
    ) -> None:
        assert config.mtp_layer
        index = len(config.layers)
        names = config.tensor_names
        hidden_size = config.hidden_size

        def named(name: str) -> str:
            return names.in_layer(index, name)

        self._attn_tp = groups.attn_tp
        self._boundary = boundary_for(groups)
        self.embedding_norm = RMSNorm(weights, named("enorm"), hidden_size, config.rms_norm_eps)
        self.hidden_norm = RMSNorm(weights, named("hnorm"), hidden_size, config.rms_norm_eps)
        self.final_norm = residual_norm(
            config, weights, named(names.mtp_final_norm), named("hc_head"), is_final=True
        )
        if config.hyper_connections:
            self.e_proj, self.h_proj = (
                Linear(weights, Shard.whole(named(name), hidden_size, hidden_size))
                for name in ("e_proj.weight", "h_proj.weight")
            )
        else:
            eh_proj = weights.split_among(groups.attn_tp).row_parallel(
                named("eh_proj"), hidden_size, 2 * hidden_size
            )
            self.eh_proj = Linear(weights, eh_proj)
        self.layer = DecoderLayer(config, config.mtp_layer, index, weights, groups, rotary_tables)

    def __call__(self, embedded: Tensor, outputs: Tensor, context: ForwardContext) -> Tensor:
        """From each position's `Decoder` output and the next token, the next position's.

        `embedded` is that token's embedding, as this rank's partial sum.
        """
        embedded = plain(self._boundary.reduce_norm(embedded, None, self.embedding_norm))
        residual = self.final_norm.new_residual(embedded)
        if isinstance(residual, Streams):
            state = self._from_streams(embedded, outputs[:, embedded.shape[1] :], residual)
        else:
            joined = torch.cat([embedded, plain(self.hidden_norm(outputs))], dim=1)
            local_columns = joined.chunk(self._attn_tp.size, dim=1)[self._attn_tp.rank]
            state = LayerState(self.eh_proj(local_columns), residual)
        state = self.layer(state, context)
        return state.with_streams(state.finish(self._boundary, self.final_norm))

    def _from_streams(self, embedded: Tensor, streams: Tensor, residual: Streams) -> LayerState:
        """Each stream is projected alone, and the embedding's projection is added to all."""
        normed = self.hidden_norm(streams.reshape(-1, embedded.shape[1]))
        projected = self.h_proj(normed).view_as(residual.values)
        residual.values = projected + self.e_proj(embedded)[:, None]
        return LayerState(torch.zeros_like(embedded), residual)
