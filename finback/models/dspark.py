"""DSpark, the drafter of DeepSeek-V4.1 and the later V4s. One pass guesses a block of tokens.

Its stages are decoder layers that have only a window. What they cache for a position is made from
the model's own streams there, and not from the stages' input. So a prompt never runs through them.

A block is a sequence's newest token, and then noise tokens. Each sees the window before the block
and the whole block, and gives logits for the token after it. Those do not depend on the other
guesses. So, from left to right, a Markov head adds a bias for the guess before.

The checkpoint's confidence head is not loaded, as a step is planned before its drafts exist.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from finback.config import ModelConfig
from finback.distributed.boundary import boundary_for
from finback.distributed.groups import Groups
from finback.kernels.attention.batch import Batch
from finback.kernels.gemm.linear import linear
from finback.kernels.quant.fp8 import plain
from finback.kernels.quant.weight import Weight
from finback.layers.cache import LayerCache
from finback.layers.embedding import Vocabulary
from finback.layers.linear import Linear
from finback.layers.mlp import MLPTokens
from finback.layers.norm import RMSNorm
from finback.layers.row_attention import RowAttention
from finback.models.layer import (
    DecoderLayer,
    ForwardContext,
    LayerState,
    RotaryTables,
    residual_norm,
)
from finback.weights.shards import Shard
from finback.weights.store import WeightStore


class DSpark:
    """Its stages are numbered after the model's layers. It uses the model's embedding and head."""

    def __init__(
        self,
        config: ModelConfig,
        weights: WeightStore,
        groups: Groups,
        rotary_tables: RotaryTables,
        vocabulary: Vocabulary,
    ) -> None:
        assert config.dspark
        self.config = config.dspark
        # A shorter block than it was trained on would only guess worse.
        self.block = max(self.config.block, config.max_drafts)
        self._num_drafts = config.max_drafts
        self._vocabulary = vocabulary
        self._boundary = boundary_for(groups)
        self.stages = [
            DecoderLayer(config, stage, index, weights, groups, rotary_tables)
            for index, stage in enumerate(self.config.stages, start=len(config.layers))
        ]
        hidden_size = config.hidden_size
        first = config.tensor_names.in_layer(self.stages[0].index, "")
        last = config.tensor_names.in_layer(self.stages[-1].index, "")

        name = f"{first}main_proj"
        block = weights.block_of(name)
        inputs = len(self.config.taps) * hidden_size
        shard = weights.split_among(groups.attn_tp).row_parallel(name, hidden_size, inputs, block)
        self._own_inputs = slice(shard.start, shard.start + shard.length)
        self.main_proj = Linear(weights, shard)
        self.main_norm = RMSNorm(weights, f"{first}main_norm", hidden_size, config.rms_norm_eps)
        self.final_norm = residual_norm(
            config, weights, f"{last}norm", f"{last}hc_head", is_final=True
        )

        embedding, head = (
            Shard.whole(f"{last}{name}.weight", config.vocab_size, self.config.markov_rank)
            for name in self.config.markov_names
        )
        # Every rank has the whole of this small table, which saves a sum for each draft.
        self.markov_embedding = weights.tensor(embedding)
        own_rows = head._replace(start=vocabulary.first_token, length=len(vocabulary.head))
        self.markov_head = Weight.plain(weights.tensor(own_rows))

    def cache_context(self, means: Tensor, batch: Batch, cache: Sequence[LayerCache]) -> None:
        """`means` is [tokens, taps, hidden_size]: that of the model's streams, at each tap."""
        projected = self.main_proj(means.flatten(1)[:, self._own_inputs])
        context = plain(self._boundary.reduce_norm(projected, None, self.main_norm))
        for stage in self.stages:
            assert isinstance(stage.attention, RowAttention)
            stage.attention.cache_only(context, batch, cache[stage.index])

    def __call__(self, batch: Batch, cache: Sequence[LayerCache]) -> Tensor:
        """[sequences, drafts] token ids, from a `BlockBatch`."""
        vocabulary = self._vocabulary
        mlp_tokens = MLPTokens(self._boundary.for_mlp(batch.slots), None)
        context = ForwardContext(batch.tokens, batch, cache, mlp_tokens, edits={})
        embedded = vocabulary.embed(batch.tokens)
        state = LayerState(embedded, self.final_norm.new_residual(embedded))
        for stage in self.stages:
            state = stage(state, context)
        hidden = state.finish(self._boundary, self.final_norm)

        all_logits = vocabulary.local_logits(hidden).unflatten(0, (-1, self.block))
        guess = batch.tokens[:: self.block]
        drafts = []
        for logits in all_logits.unbind(1)[: self._num_drafts]:
            previous = self.markov_embedding.index_select(0, guess)
            bias = linear(previous, self.markov_head, dtype=torch.float32)
            logits[:, : bias.shape[1]] += bias
            guess = vocabulary.argmax_of_local(logits)
            drafts.append(guess)
        return torch.stack(drafts, dim=1)
