"""The lightning indexer of DeepSeek-V3.2, which chooses the cached tokens that a query sees.

It is a small multi-query attention with no values. A token caches one key k, and a query has a
vector q_h and a weight w_h for each head:

    score = sum over h of w_h ReLU(q_h . k)

The `top_k` best tokens are chosen, for all of the layer's heads. The paper's positive factors and
DeepSeek's Hadamard rotation of q and k leave that order as it is, so they are left out.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from finback.arrays import cdiv
from finback.config.attention import SparseConfig
from finback.distributed.groups import Group
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.index_plan import IndexRound
from finback.kernels.attention.index_rope_cache import IndexQueries, index_rope_and_cache
from finback.kernels.attention.index_scores import index_scores
from finback.kernels.attention.sparse_plan import SparsePlan
from finback.kernels.attention.tiling import Heads, Sparsity
from finback.kernels.attention.top_k import choose_top_k
from finback.kernels.quant.fp8 import Activations, plain
from finback.layers.cache import CacheSpec, LayerCache
from finback.layers.linear import Linear
from finback.weights.shards import Shard
from finback.weights.store import WeightStore

INDEX_KEYS = "index_keys"  # its cache's name

ScoreHook = Callable[[Tensor, IndexRound], None]  # it may read or change a round's scores


def sparsity_of(config: SparseConfig, max_length: int, group: Group) -> Sparsity:
    return Sparsity(
        config.top_k, config.index_heads, max_length, group.rank, group.size, config.ratio
    )


def own_queries(x: Activations, share: range) -> Activations:
    """The rows of the tokens that this rank chooses for."""
    return plain(x)[share.start :: share.step].contiguous() if share.step > 1 else x


def choose(
    queries: IndexQueries,
    keys: Tensor,
    rounds: list[IndexRound],
    batch: Batch,
    sparsity: Sparsity,
    group: Group,
    on_scores: ScoreHook | None = None,
) -> Tensor:
    """From this rank's queries, every token's [top_k] slots, as `choose_top_k` gives them."""
    q, weights = queries
    tokens = len(batch.positions)
    share = sparsity.share(tokens)
    # The ranks' shares may differ by a row, but must be gathered at one size.
    selected = batch.slots.new_empty(cdiv(tokens, share.step), sparsity.top_k)
    # Sized by the step and not by the share, so that the largest step needs the most memory.
    scores = weights.new_empty(min(tokens, sparsity.round_queries), sparsity.score_columns)
    for each in rounds:
        round_scores = scores[: len(each.tokens)]
        index_scores(q[each.rows], weights[each.rows], keys, round_scores, each)
        if on_scores:
            on_scores(round_scores, each)
        choose_top_k(round_scores, selected[: len(share)][each.rows], each)
    if share.step > 1:  # side by side, the ranks' rows are in the order of their tokens
        return group.all_gather_columns(selected).view(-1, sparsity.top_k)[:tokens]
    return selected


class Indexer:
    """Every rank has all of its weights and keys. In a large step the ranks split the queries."""

    def __init__(
        self,
        weights: WeightStore,
        name: str,
        hidden_size: int,
        compressed_size: int,
        config: SparseConfig,
        heads: Heads,
        angles: Tensor,
    ) -> None:
        assert heads.sparsity
        self._config = config
        self._heads = heads
        self._sparsity = heads.sparsity
        self._angles = angles
        self._group = weights.group

        index_heads = config.index_heads
        width = config.index_head_dim
        wq_b = Shard.whole(f"{name}.wq_b.weight", index_heads * width, compressed_size)
        wk = Shard.whole(f"{name}.wk.weight", width, hidden_size)
        weights_proj = Shard.whole(f"{name}.weights_proj.weight", index_heads, hidden_size)
        norm = [Shard.whole(f"{name}.k_norm.{part}", width) for part in ("weight", "bias")]
        self.q_b = Linear(weights, wq_b)
        self.key_weights = Linear(weights, wk, weights_proj)
        self.key_norm = weights.tensor(*norm, dtype=torch.float32)

    def cache_spec(self, dtype: torch.dtype) -> CacheSpec:
        return CacheSpec(INDEX_KEYS, 1, self._config.index_head_dim, dtype, replicated=True)

    def __call__(
        self, x: Activations, compressed_q: Activations, batch: Batch, cache: LayerCache
    ) -> Tensor:
        """Cache the batch's keys, and `choose`.

        Both inputs are normed: the layer's own, and the low-rank one that its queries come from.
        """
        plan = batch.plans[self._heads]
        assert isinstance(plan, SparsePlan)
        keys = cache[INDEX_KEYS]
        share = self._sparsity.share(len(batch.positions))
        q = self.q_b(own_queries(compressed_q, share))
        new_keys, head_weights = self.key_weights.apart(x)
        queries = index_rope_and_cache(
            q.unflatten(1, (self._config.index_heads, -1)),
            new_keys,
            head_weights,
            self.key_norm,
            self._angles,
            batch.positions,
            batch.slots,
            keys,
            share,
            self._config.rope_interleave,
        )
        return choose(queries, keys, plan.index_rounds, batch, self._sparsity, self._group)
