"""The multi-token prediction (MTP) layer of DeepSeek and GLM: it gives the token after the next."""

import torch
from torch import Tensor

from finback.config import ModelConfig
from finback.distributed.boundary import boundary_for
from finback.distributed.groups import Groups
from finback.kernels.quant.fp8 import plain
from finback.layers.linear import Linear
from finback.layers.norm import RMSNorm
from finback.models.layer import DecoderLayer, ForwardContext, LayerState, RotaryTables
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

        def norm(name: str) -> RMSNorm:
            return RMSNorm(weights, names.in_layer(index, name), hidden_size, config.rms_norm_eps)

        self._attn_tp = groups.attn_tp
        self._boundary = boundary_for(groups)
        self.embedding_norm = norm("enorm")
        self.hidden_norm = norm("hnorm")
        self.final_norm = norm("shared_head.norm")
        eh_proj = weights.split_among(groups.attn_tp).row_parallel(
            names.in_layer(index, "eh_proj"), hidden_size, 2 * hidden_size
        )
        self.eh_proj = Linear(weights, eh_proj)
        self.layer = DecoderLayer(config, config.mtp_layer, index, weights, groups, rotary_tables)

    def __call__(self, embedded: Tensor, hidden: Tensor, context: ForwardContext) -> Tensor:
        """From each position's final hidden state and the next token, the next position's.

        `embedded` is that token's embedding, as this rank's partial sum.
        """
        embedded = plain(self._boundary.reduce_norm(embedded, None, self.embedding_norm))
        joined = torch.cat([embedded, plain(self.hidden_norm(hidden))], dim=1)
        local_columns = joined.chunk(self._attn_tp.size, dim=1)[self._attn_tp.rank]
        state = LayerState.from_embedding(self.eh_proj(local_columns))
        return self.layer(state, context).finish(self._boundary, self.final_norm)
