"""DeepSeek-V4's attention: a sliding window, and beyond it a context that is compressed.

A position has one row of 512 values, which is both key and value for every head. A query takes one
softmax, with a sink, over the window's rows and some compressed ones. Layers are of three kinds:

    ratio 0    only the window
    ratio 4    compressed sparse attention (CSA): an indexer chooses `top_k` of the rows
    ratio 128  heavily compressed attention (HCA): all of the rows

A compressed row is seen once its last token is. The indexer scores as `layers.indexer` does, and
its keys come from a compressor of its own. The output projection has two stages, and in the first
each group of heads has its own matrix.
"""

import torch
from torch import Tensor

from finback.config import ModelConfig, StartupError
from finback.config.attention import CompressedConfig
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.compressed.attend import Rows, attend_rows
from finback.kernels.attention.compressed.index_queries import index_queries
from finback.kernels.attention.compressed.plan import CompressedPlan
from finback.kernels.attention.compressed.rope_cache import rope_and_cache_rows
from finback.kernels.attention.compressed.rows import GROUP, KEY_GROUP, rounded_row_bytes
from finback.kernels.attention.tiling import Heads
from finback.kernels.gemm.linear import linear
from finback.kernels.quant.fp8 import Activations
from finback.kernels.quant.weight import FP8, Weight
from finback.layers.cache import CacheSpec, LayerCache
from finback.layers.compressor import Compressor
from finback.layers.indexer import INDEX_KEYS, choose, own_queries, sparsity_of
from finback.layers.linear import Linear
from finback.layers.norm import RMSNorm
from finback.weights.shards import Shard
from finback.weights.store import WeightStore

WINDOW_ROWS = "window_rows"
COMPRESSED_ROWS = "compressed_rows"


class CompressedIndexer:
    """As an `Indexer`, every rank has all of its weights and keys."""

    def __init__(
        self,
        weights: WeightStore,
        name: str,
        model: ModelConfig,
        config: CompressedConfig,
        angles: Tensor,
    ) -> None:
        assert config.sparse
        self._group = weights.group
        self._angles = angles
        self._width = width = config.sparse.index_head_dim
        self.sparsity = sparsity_of(config.sparse, len(angles), weights.group)
        heads = config.sparse.index_heads
        self.q_b = Linear(weights, Shard.whole(f"{name}.wq_b.weight", heads * width, config.q_rank))
        self.compressor = Compressor(weights, f"{name}.compressor", model, config, width, angles)
        head_weights = Shard.whole(f"{name}.weights_proj.weight", heads, model.hidden_size)
        self.projections = [*self.compressor.projections, head_weights]

    def cache_specs(self, dtype: torch.dtype) -> tuple[CacheSpec, ...]:
        if dtype == FP8 and (self._width.bit_count() > 1 or self._width < KEY_GROUP.value):
            raise StartupError(
                f"an FP8 cache needs an index_head_dim that is a power of two from "
                f"{KEY_GROUP.value}: give --kv-cache-dtype bfloat16"
            )
        keys = CacheSpec(INDEX_KEYS, 1, self._width, dtype, replicated=True)
        return self.compressor.cache_specs(keys)

    def __call__(
        self,
        projected: Tensor,
        low_rank_q: Activations,
        batch: Batch,
        plan: CompressedPlan,
        cache: LayerCache,
    ) -> Tensor:
        """Cache the keys that the batch completes, and choose: [tokens, top_k] slots of rows."""
        sparsity = self.sparsity
        projected, head_weights = projected.tensor_split([-sparsity.index_heads], dim=1)
        keys = self.compressor(projected, batch, plan, cache, INDEX_KEYS)
        share = sparsity.share(len(projected))
        q = self.q_b(own_queries(low_rank_q, share)).unflatten(1, (-1, self._width))
        rounds = keys.dtype == FP8
        queries = index_queries(q, head_weights, self._angles, batch.positions, share, rounds)
        return choose(queries, keys, plan.index_rounds, batch, sparsity, self._group)


class CompressedAttention:
    """Ranks split the groups of heads. Each computes and caches every row."""

    def __init__(
        self,
        weights: WeightStore,
        name: str,
        model: ModelConfig,
        config: CompressedConfig,
        angles: Tensor,
    ) -> None:
        group = weights.group
        hidden_size = model.hidden_size
        width = config.head_dim
        q_size = config.num_heads * width
        self.angles = angles
        self.scale = width**-0.5

        q_a = Shard.whole(f"{name}.wq_a.weight", config.q_rank, hidden_size)
        self.q_kv = Linear(weights, q_a, Shard.whole(f"{name}.wkv.weight", width, hidden_size))
        self.act_quant_group = self.q_kv.act_quant_group
        self.q_norm = RMSNorm(weights, f"{name}.q_norm", config.q_rank, model.rms_norm_eps)
        self.kv_norm = RMSNorm(weights, f"{name}.kv_norm", width, model.rms_norm_eps)
        self.q_b = Linear(weights, weights.column_parallel(f"{name}.wq_b", q_size, config.q_rank))
        sinks = Shard.whole(f"{name}.attn_sink", config.num_heads).split(group.size, group.rank)
        self.sinks = weights.tensor(sinks, dtype=torch.float32)

        o_size = config.o_groups * config.o_rank
        o_a = weights.column_parallel(f"{name}.wo_a", o_size, q_size // config.o_groups)
        own_groups = config.o_groups // group.size
        self.o_a = [Linear(weights, o_a.split(own_groups, index)) for index in range(own_groups)]
        self.o_b = Linear(weights, weights.row_parallel(f"{name}.wo_b", hidden_size, o_size))

        self.compressor = None
        self.indexer = None
        if config.sparse:
            self.indexer = CompressedIndexer(weights, f"{name}.indexer", model, config, angles)
        if config.ratio:
            self.compressor = Compressor(
                weights, f"{name}.compressor", model, config, width, angles
            )
            own = self.compressor.projections
            self._compressor_columns = sum(shard.length for shard in own)
            indexers = self.indexer.projections if self.indexer else []
            self._projection = Weight.plain(weights.tensor(*own, *indexers))
        self.heads = Heads(
            query=sinks.length,
            kv=1,
            width=width,
            window=config.window,
            has_sinks=True,
            sparsity=self.indexer.sparsity if self.indexer else None,
            compress_ratio=config.ratio,
        )

    def cache_specs(self, dtype: torch.dtype) -> tuple[CacheSpec, ...]:
        width = self.heads.width
        rows = CacheSpec(WINDOW_ROWS, 1, width, dtype, replicated=True, window=self.heads.window)
        if dtype == FP8:
            if self.angles.shape[1] != GROUP.value or width % GROUP.value:
                raise StartupError(
                    f"an FP8 cache needs a qk_rope_head_dim of {GROUP.value} that divides "
                    "head_dim: give --kv-cache-dtype bfloat16"
                )
            rows = rows._replace(width=rounded_row_bytes(width), dtype=torch.uint8)
        specs: tuple[CacheSpec, ...] = (rows,)
        if self.compressor:
            specs += self.compressor.cache_specs(rows._replace(name=COMPRESSED_ROWS))
        return specs + self.indexer.cache_specs(dtype) if self.indexer else specs

    def __call__(self, x: Activations, batch: Batch, cache: LayerCache) -> Tensor:
        heads = self.heads
        q, kv = self.q_kv(x).tensor_split([-heads.width], dim=1)
        low_rank_q = self.q_norm(q, act_quant_group=self.q_b.act_quant_group)
        q = self.q_b(low_rank_q).unflatten(1, (heads.query, -1))
        window_rows = cache[WINDOW_ROWS]
        slots = batch.by_window[heads.window].slots
        norm = self.kv_norm
        rope_and_cache_rows(
            q, kv, norm.weight, norm.eps, self.angles, batch.positions, slots, window_rows
        )
        rows = Rows(window_rows, *self._compress_and_choose(x, low_rank_q, batch, cache))
        out = attend_rows(q, rows, self.sinks, self.angles, batch, heads, self.scale)
        groups = out.flatten(1).chunk(len(self.o_a), dim=1)
        outputs = [project(each) for project, each in zip(self.o_a, groups, strict=True)]
        return self.o_b(outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1))

    def _compress_and_choose(
        self, x: Activations, low_rank_q: Activations, batch: Batch, cache: LayerCache
    ) -> tuple[Tensor | None, Tensor | None]:
        """The compressed rows, and the indexer's choice among them."""
        if not self.compressor:
            return None, None
        plan = batch.compressed_plans[self.heads]
        projected = linear(x, self._projection, dtype=torch.float32)
        own, indexers = projected.tensor_split([self._compressor_columns], dim=1)
        rows = self.compressor(own, batch, plan, cache, COMPRESSED_ROWS)
        if not self.indexer:
            return rows, None
        return rows, self.indexer(indexers, low_rank_q, batch, plan, cache)
