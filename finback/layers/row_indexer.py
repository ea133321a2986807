"""The indexer that chooses among compressed rows. It scores as `layers.indexer` does."""

import torch
from torch import Tensor

from finback.config import ModelConfig, StartupError
from finback.config.attention import CompressedConfig
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.compressed.index_queries import index_queries
from finback.kernels.attention.compressed.plan import CompressedPlan
from finback.kernels.attention.compressed.rows import KEY_GROUP
from finback.kernels.quant.fp8 import Activations
from finback.kernels.quant.weight import FP8
from finback.layers.cache import CacheSpec
from finback.layers.indexer import INDEX_KEYS, ScoreHook, choose, own_queries
from finback.layers.linear import Linear
from finback.weights.shards import Shard
from finback.weights.store import WeightStore


class RowIndexer:
    """Its owner caches the keys, and applies `head_weights` in one GEMM with other projections."""

    def __init__(
        self,
        weights: WeightStore,
        name: str,
        model: ModelConfig,
        config: CompressedConfig,
        angles: Tensor,
        turns: bool,
    ) -> None:
        """With `turns`, rounding begins with a Hadamard matrix."""
        assert config.sparse
        self._group = weights.group
        self._angles = angles
        self._turns = turns
        self.width = config.sparse.index_head_dim
        heads = config.sparse.index_heads
        q_b = Shard.whole(f"{name}.wq_b.weight", heads * self.width, config.q_rank)
        self.q_b = Linear(weights, q_b)
        self.head_weights = Shard.whole(f"{name}.weights_proj.weight", heads, model.hidden_size)

    def key_spec(self, dtype: torch.dtype) -> CacheSpec:
        if dtype == FP8 and (self.width.bit_count() > 1 or self.width < KEY_GROUP.value):
            raise StartupError(
                f"an FP8 cache needs an index_head_dim that is a power of two from "
                f"{KEY_GROUP.value}: give --kv-cache-dtype bfloat16"
            )
        return CacheSpec(INDEX_KEYS, 1, self.width, dtype, replicated=True)

    def __call__(
        self,
        low_rank_q: Activations,
        head_weights: Tensor,
        keys: Tensor,
        batch: Batch,
        plan: CompressedPlan,
        on_scores: ScoreHook | None = None,
    ) -> Tensor:
        """[tokens, top_k] slots of rows."""
        sparsity = plan.tiling.heads.sparsity
        assert sparsity
        share = sparsity.share(len(head_weights))
        q = self.q_b(own_queries(low_rank_q, share)).unflatten(1, (-1, self.width))
        rounds = keys.dtype == FP8
        queries = index_queries(
            q, head_weights, self._angles, batch.positions, share, rounds, self._turns
        )
        return choose(queries, keys, plan.index_rounds, batch, sparsity, self._group, on_scores)
