"""DeepSeek-V4's attention: a `RowAttention` in which each layer compresses its own context.

    ratio 0    only the window
    ratio 4    compressed sparse attention (CSA): an indexer chooses `top_k` of the rows
    ratio 128  heavily compressed attention (HCA): all of the rows

The indexer's keys come from a compressor of its own.
"""

import torch
from torch import Tensor

from finback.config import ModelConfig, StartupError
from finback.config.attention import CompressedConfig
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.compressed.rows import GROUP, rounded_row_bytes
from finback.kernels.gemm.linear import linear
from finback.kernels.quant.fp8 import Activations
from finback.kernels.quant.weight import Weight
from finback.layers.cache import CacheSpec, LayerCache
from finback.layers.compressor import Compressor
from finback.layers.indexer import INDEX_KEYS
from finback.layers.row_attention import COMPRESSED_ROWS, RowAttention
from finback.layers.row_indexer import RowIndexer
from finback.weights.store import WeightStore


class CompressedAttention(RowAttention):
    norms_q = True

    def __init__(
        self,
        weights: WeightStore,
        name: str,
        model: ModelConfig,
        config: CompressedConfig,
        angles: Tensor,
    ) -> None:
        super().__init__(weights, name, model, config, angles)
        self.indexer = None
        if not config.ratio:
            return

        def compressor(owner: str, width: int) -> Compressor:
            return Compressor(weights, f"{owner}.compressor", model, config, width, angles)

        self.compressor = compressor(name, config.head_dim)
        shards = [*self.compressor.projections]
        self._row_columns = sum(shard.length for shard in shards)
        if config.sparse:
            self.indexer = RowIndexer(weights, f"{name}.indexer", model, config, angles, turns=True)
            self.key_compressor = compressor(f"{name}.indexer", self.indexer.width)
            shards += [*self.key_compressor.projections, self.indexer.head_weights]
        self._projection = Weight.plain(weights.tensor(*shards))

    def _rounded(self, rows: CacheSpec) -> CacheSpec:
        if self.angles.shape[1] != GROUP.value or rows.width % GROUP.value:
            raise StartupError(
                f"an FP8 cache needs a qk_rope_head_dim of {GROUP.value} that divides "
                "head_dim: give --kv-cache-dtype bfloat16"
            )
        return rows._replace(width=rounded_row_bytes(rows.width), dtype=torch.uint8)

    def _compressed_specs(self, rows: CacheSpec, dtype: torch.dtype) -> tuple[CacheSpec, ...]:
        specs = self.compressor.cache_specs(rows) if self.heads.compress_ratio else ()
        if self.indexer:
            specs += self.key_compressor.cache_specs(self.indexer.key_spec(dtype))
        return specs

    def _compress(self, x: Activations, batch: Batch, cache: LayerCache) -> Tensor | None:
        assert self._projection
        plan = batch.compressed_plans[self.heads]
        projected = linear(x, self._projection, dtype=torch.float32)
        for_rows, rest = projected.tensor_split([self._row_columns], dim=1)
        self.compressor(for_rows, batch, plan, cache, COMPRESSED_ROWS)
        if not self.indexer:
            return None
        for_keys, head_weights = rest.tensor_split([-self.indexer.head_weights.length], dim=1)
        self.key_compressor(for_keys, batch, plan, cache, INDEX_KEYS)
        return head_weights

    def _choose(
        self, low_rank_q: Activations, head_weights: Tensor | None, batch: Batch, cache: LayerCache
    ) -> tuple[Tensor, Tensor | None]:
        rows = cache[COMPRESSED_ROWS]
        if not self.indexer:
            return rows, None
        assert head_weights is not None
        plan = batch.compressed_plans[self.heads]
        return rows, self.indexer(low_rank_q, head_weights, cache[INDEX_KEYS], batch, plan)
