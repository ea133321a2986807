"""A decoder-only transformer: the embedding, a stack of layers and a final norm."""

from collections.abc import Sequence

import torch
from torch import Tensor

from finback.config import ModelConfig
from finback.distributed.boundary import boundary_for
from finback.distributed.groups import ALONE, Groups
from finback.kernels.attention.batch import Batch
from finback.layers.attention import Attention
from finback.layers.cache import CacheSpec, LayerCache
from finback.layers.embedding import Vocabulary
from finback.layers.hyper import Streams
from finback.layers.mlp import MLPTokens
from finback.layers.row_attention import RowAttention
from finback.models.dspark import DSpark
from finback.models.layer import (
    DecoderLayer,
    ForwardContext,
    LayerState,
    RotaryTables,
    residual_norm,
)
from finback.models.mtp import MTP
from finback.weights.store import WeightStore


class Decoder:
    """One rank's shard of a model. Building it allocates the weights, and does not read them."""

    def __init__(self, config: ModelConfig, weights: WeightStore, groups: Groups = ALONE) -> None:
        self.groups = groups
        self.load_tasks = weights.tasks  # they fill the weights in place, so graphs stay valid
        self.page_tokens = config.page_tokens
        hyper = config.hyper_connections
        num_streams = hyper.streams if hyper and config.mtp_layer else 0
        self.output_width = (1 + num_streams) * config.hidden_size
        # An MTP layer reads every output, and attention groups must bring their MLPs equal counts.
        self.can_drop_tokens = not (config.mtp_layer or hyper) and groups.dp.size == 1
        self._routes_by_token = any(routing.by_token for routing in config.routings)
        self._boundary = boundary_for(groups)
        rotary_tables = RotaryTables(config.context_length, weights.device)
        self.layers = [
            DecoderLayer(config, layer, index, weights, groups, rotary_tables)
            for index, layer in enumerate(config.layers)
        ]
        self._engrams = {layer.index: layer.engram for layer in self.layers if layer.engram}
        self.mtp = MTP(config, weights, groups, rotary_tables) if config.mtp_layer else None
        self.vocabulary = Vocabulary(weights.split_among(groups.attn_tp), config)
        self.final_norm = residual_norm(
            config, weights, config.tensor_names.final_norm, "hc_head", is_final=True
        )
        self.dspark = None
        if config.dspark:
            self.dspark = DSpark(config, weights, groups, rotary_tables, self.vocabulary)
        self._taps = config.dspark.taps if config.dspark else ()
        self._num_layers = len(config.layers)
        self._last_lower = self._num_layers - config.num_upper_layers - 1

    @property
    def _all_layers(self) -> list[DecoderLayer]:
        """By their indices. Those that draft are the last."""
        if self.dspark:
            return [*self.layers, *self.dspark.stages]
        return [*self.layers, self.mtp.layer] if self.mtp else self.layers

    @property
    def attentions(self) -> list[Attention]:
        return [layer.attention for layer in self._all_layers]

    def cache_specs(self, dtype: torch.dtype) -> list[tuple[CacheSpec, ...]]:
        return [layer.cache_specs(dtype) for layer in self._all_layers]

    def __call__(
        self, tokens: Tensor, batch: Batch, cache: Sequence[LayerCache], kept: Tensor | None = None
    ) -> Tensor:
        """[tokens, output_width]. `vocabulary` makes logits of the first `hidden_size` columns.

        No cache depends on the last layer's MLP. So given the indices `kept`, only those tokens go
        through it, and the result has only their rows.
        """
        context = self._context(tokens, batch, cache)
        embedded = self.vocabulary.embed(context.tokens)
        state = LayerState(embedded, self.final_norm.new_residual(embedded))
        means = None
        if self.dspark:  # zeros, as start-up runs only some of the layers
            means = embedded.new_zeros(len(embedded), len(self._taps), embedded.shape[1])
        for layer in self.layers:
            self._tap(layer.index, state, means)
            state = layer(state, context, kept if layer is self.layers[-1] else None)
        self._tap(self._num_layers, state, means)
        final = state.finish(self._boundary, self.final_norm)
        if self.dspark and means is not None:
            self.dspark.cache_context(means, batch, cache)
        return state.with_streams(final) if self.mtp else final

    def run_shallow(self, tokens: Tensor, batch: Batch, cache: Sequence[LayerCache]) -> None:
        """Fill the caches of all but the upper layers, and give no output."""
        context = self._context(tokens, batch, cache)
        embedded = self.vocabulary.embed(context.tokens)
        state = LayerState(embedded, self.final_norm.new_residual(embedded))
        for layer in self.layers:
            if layer.index < self._last_lower:
                state = layer(state, context)
            elif layer.index == self._last_lower:
                layer.cache_only(state, context)
            else:  # a tail's first tokens read these rows, and stale bytes might not be finite
                assert isinstance(layer.attention, RowAttention)
                zeros = embedded.new_zeros(len(tokens), layer.attention.heads.width)
                layer.attention.cache_window(zeros, batch, cache[layer.index])

    def _tap(self, index: int, state: LayerState, means: Tensor | None) -> None:
        """A layer's input exists only within its first norm, so that is asked for the mean."""
        if means is not None and index in self._taps:
            assert isinstance(state.residual, Streams)
            state.residual.mean_out = means[:, self._taps.index(index)]

    def draft(
        self, tokens: Tensor, outputs: Tensor, batch: Batch, cache: Sequence[LayerCache]
    ) -> Tensor:
        """Run the MTP layer. `tokens` are those that follow the positions of `outputs`."""
        assert self.mtp
        context = self._context(tokens, batch, cache)
        return self.mtp(self.vocabulary.embed(context.tokens), outputs, context)

    def _context(self, tokens: Tensor, batch: Batch, cache: Sequence[LayerCache]) -> ForwardContext:
        for_mlp = self._boundary.for_mlp
        ids = for_mlp(tokens) if self._routes_by_token else None
        edits = {i: engram.start(tokens, batch, cache[i]) for i, engram in self._engrams.items()}
        return ForwardContext(tokens, batch, cache, MLPTokens(for_mlp(batch.slots), ids), edits)
