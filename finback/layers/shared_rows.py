"""DeepSeek-V4.1's attention: a `RowAttention` whose layers share their compressed context.

A layer that has more than its window is of one of three kinds:

    full     caches a row and an index key for each token or pair, and chooses among them
    reindex  chooses anew among the last full layer's rows
    reuse    attends to the rows that were last chosen

The last full layer also names candidates, and the layers after it choose only among those.
"""

import torch
from torch import Tensor

from finback.config import ModelConfig, StartupError
from finback.config.attention import SharedRowsConfig
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.compressed.candidates import choose_candidates, keep_candidates
from finback.kernels.attention.compressed.plan import CompressedPlan
from finback.kernels.attention.compressed.rows import FINE_ROWS, WINDOW_GROUP, fine_row_bytes
from finback.kernels.attention.compressed.shared_rows import (
    SharedCache,
    cache_shared_rows,
    pool_rows,
)
from finback.kernels.gemm.linear import linear
from finback.kernels.quant.fp8 import Activations
from finback.kernels.quant.weight import Weight
from finback.layers.cache import CacheSpec, LayerCache
from finback.layers.indexer import INDEX_KEYS, ScoreHook
from finback.layers.norm import RMSNorm
from finback.layers.row_attention import COMPRESSED_ROWS, RowAttention
from finback.layers.row_indexer import RowIndexer
from finback.weights.shards import Shard
from finback.weights.store import WeightStore

STATES = "compressor_states"
# In `CompressedPlan.latest`, beside the two caches:
SELECTED = "selected"
CANDIDATES = "candidates"


class SharedCompressor:
    """Its owner applies `projections` to the layer's input. Every rank computes all rows."""

    def __init__(
        self,
        weights: WeightStore,
        name: str,
        model: ModelConfig,
        config: SharedRowsConfig,
        angles: Tensor,
    ) -> None:
        assert config.sparse
        self._config = config
        self._angles = angles
        self._ring = model.max_drafts + 1
        width = config.head_dim
        key_width = config.sparse.index_head_dim
        parts = ("wkv", "wgate") if config.ratio > 1 else ("wkv",)
        self.projections = [
            Shard.whole(f"{name}.compressor.{part}.weight", width, model.hidden_size)
            for part in parts
        ]
        self.norm = RMSNorm(weights, f"{name}.compressor.norm", width, model.rms_norm_eps)
        wk = Shard.whole(f"{name}.indexer.wk.weight", key_width, width)
        self.wk = Weight.plain(weights.tensor(wk))
        self.key_norm = RMSNorm(weights, f"{name}.indexer.k_norm", key_width, model.rms_norm_eps)

    def cache_specs(self, rows: CacheSpec, keys: CacheSpec) -> tuple[CacheSpec, ...]:
        config = self._config
        entries = config.page_tokens // config.ratio
        specs = tuple(each._replace(window=None, entries=entries) for each in (rows, keys))
        states = rows._replace(
            name=STATES, width=2 * config.head_dim, dtype=torch.float32, entries=self._ring
        )
        return (*specs, states) if config.ratio > 1 else specs

    def __call__(
        self, projected: Tensor, batch: Batch, plan: CompressedPlan, cache: LayerCache
    ) -> None:
        assert plan.tiling.max_rollback < self._ring
        own = SharedCache(cache[COMPRESSED_ROWS], cache[INDEX_KEYS], cache.get(STATES))
        eps = self.norm.eps
        pooled = pool_rows(self.norm.weight, eps, projected, own.states, batch, plan)
        raw_keys = linear(pooled, self.wk)
        cache_shared_rows(
            pooled, raw_keys, projected, self.key_norm.weight, eps, self._angles, own, batch, plan
        )


class SharedRowsAttention(RowAttention):
    norms_q = False

    def __init__(
        self,
        weights: WeightStore,
        name: str,
        model: ModelConfig,
        config: SharedRowsConfig,
        angles: Tensor,
    ) -> None:
        super().__init__(weights, name, model, config, angles)
        self._candidates = config.candidates
        self.compressor = None
        self.indexer = None
        if not (config.sparse and config.sparse.has_indexer):
            return
        if config.makes_rows:
            self.compressor = SharedCompressor(weights, name, model, config, angles)
        self.indexer = RowIndexer(weights, f"{name}.indexer", model, config, angles, turns=False)
        shards = self.compressor.projections if self.compressor else []
        self._projection = Weight.plain(weights.tensor(*shards, self.indexer.head_weights))

    def _rounded(self, rows: CacheSpec) -> CacheSpec:
        if rows.width % WINDOW_GROUP.value:
            raise StartupError(
                f"an FP8 cache needs a head_dim that {WINDOW_GROUP.value} divides: "
                "give --kv-cache-dtype bfloat16"
            )
        return rows._replace(width=fine_row_bytes(rows.width), dtype=FINE_ROWS)

    def _compressed_specs(self, rows: CacheSpec, dtype: torch.dtype) -> tuple[CacheSpec, ...]:
        if not (self.compressor and self.indexer):
            return ()
        return self.compressor.cache_specs(rows, self.indexer.key_spec(dtype))

    def cache_only(self, x: Activations, batch: Batch, cache: LayerCache) -> None:
        super().cache_only(x, batch, cache)
        if self.compressor:
            self._compress(x, batch, cache)

    def _compress(self, x: Activations, batch: Batch, cache: LayerCache) -> Tensor:
        assert self._projection and self.indexer
        projected = linear(x, self._projection, dtype=torch.float32)
        for_rows, head_weights = projected.tensor_split([-self.indexer.head_weights.length], dim=1)
        if self.compressor:
            self.compressor(for_rows, batch, batch.compressed_plans[self.heads], cache)
        return head_weights

    def _choose(
        self, low_rank_q: Activations, head_weights: Tensor | None, batch: Batch, cache: LayerCache
    ) -> tuple[Tensor, Tensor | None]:
        plan = batch.compressed_plans[self.heads]
        latest = plan.latest
        if self.compressor:
            latest.update({name: cache[name] for name in (COMPRESSED_ROWS, INDEX_KEYS)})
        if self.indexer:
            assert head_weights is not None
            keys = latest[INDEX_KEYS]
            hook = self._candidates_hook(batch, plan)
            latest[SELECTED] = self.indexer(low_rank_q, head_weights, keys, batch, plan, hook)
        return latest[COMPRESSED_ROWS], latest[SELECTED]

    def _candidates_hook(self, batch: Batch, plan: CompressedPlan) -> ScoreHook | None:
        """A rank chooses for the same tokens in every layer, so it needs only their candidates."""
        if not self._candidates:
            return None
        block = self._candidates.block
        if self.compressor:
            num_rows = sum(len(each.tokens) for each in plan.index_rounds)
            plan.latest[CANDIDATES] = batch.slots.new_empty(num_rows, self._candidates.num_blocks)
        candidates = plan.latest[CANDIDATES]
        apply = choose_candidates if self.compressor else keep_candidates
        return lambda scores, each: apply(scores, candidates[each.rows], each, block)
