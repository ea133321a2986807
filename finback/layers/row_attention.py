"""What the attention of DeepSeek-V4 and of V4.1 have in common.

A position has one row of 512 values, which is both key and value for every head. A query takes one
softmax, with a sink, over a sliding window's rows and some compressed ones. A compressed row is
seen once its last token is. The output projection has two stages, and in the first each group of
heads has its own matrix.
"""

from abc import ABC, abstractmethod
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from finback.config import ModelConfig
from finback.config.attention import CompressedConfig
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.compressed.attend import Rows, attend_rows
from finback.kernels.attention.compressed.blocks import BlockBatch
from finback.kernels.attention.compressed.rope_cache import rope_and_cache_rows
from finback.kernels.attention.tiling import Heads
from finback.kernels.quant.fp8 import Activations
from finback.kernels.quant.weight import FP8, Weight
from finback.kernels.streams import on_two_streams
from finback.layers.cache import CacheSpec, LayerCache
from finback.layers.indexer import sparsity_of
from finback.layers.linear import Linear
from finback.layers.norm import RMSNorm
from finback.weights.shards import Shard
from finback.weights.store import WeightStore

WINDOW_ROWS = "window_rows"
COMPRESSED_ROWS = "compressed_rows"


class RowAttention(ABC):
    """Ranks split the groups of heads. Each computes and caches every row."""

    norms_q: ClassVar[bool]  # each head, with no weight
    _projection: Weight | None = None  # one GEMM for any compressors, and an indexer's head weights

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

        sparse = config.sparse
        self.heads = Heads(
            query=sinks.length,
            kv=1,
            width=width,
            window=config.window,
            has_sinks=True,
            sparsity=sparsity_of(sparse, len(angles), group) if sparse else None,
            compress_ratio=config.ratio,
        )

    def cache_specs(self, dtype: torch.dtype) -> tuple[CacheSpec, ...]:
        heads = self.heads
        rows = CacheSpec(WINDOW_ROWS, 1, heads.width, dtype, replicated=True, window=heads.window)
        if dtype == FP8:
            rows = self._rounded(rows)
        return (rows, *self._compressed_specs(rows._replace(name=COMPRESSED_ROWS), dtype))

    def __call__(self, x: Activations, batch: Batch, cache: LayerCache) -> Tensor:
        heads = self.heads
        window_rows = cache[WINDOW_ROWS]
        if isinstance(batch, BlockBatch):
            own_rows = window_rows.new_empty(len(batch.slots), 1, 1, window_rows.shape[3])
            rows = Rows(window_rows, own_rows, batch.block_slots, batch.window_ends)
        else:
            own_rows = window_rows
            rows = Rows(window_rows, None, None)
        queries = partial(self._queries, x, batch, own_rows)
        if self._projection:
            compress = partial(self._compress, x, batch, cache)
            query_pair, head_weights = on_two_streams(x.device, queries, compress)
        else:
            query_pair = queries()
            head_weights = None
        q, low_rank_q = query_pair
        if heads.compress_ratio:
            rows = Rows(window_rows, *self._choose(low_rank_q, head_weights, batch, cache))
        out = attend_rows(q, rows, self.sinks, self.angles, batch, heads, self.scale)
        groups = out.flatten(1).chunk(len(self.o_a), dim=1)
        outputs = [project(each) for project, each in zip(self.o_a, groups, strict=True)]
        return self.o_b(outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1))

    def cache_only(self, x: Activations, batch: Batch, cache: LayerCache) -> None:
        """For inputs that ask no query. This is all that a layer with only a window caches."""
        self.cache_window(self.q_kv(x)[:, -self.heads.width :], batch, cache)

    def cache_window(self, kv: Tensor, batch: Batch, cache: LayerCache) -> None:
        no_queries = kv.new_empty(len(kv), 0, self.heads.width)
        self._rope_and_cache(no_queries, kv, batch, cache[WINDOW_ROWS])

    def _queries(self, x: Activations, batch: Batch, rows: Tensor) -> tuple[Tensor, Activations]:
        """Cache the tokens' KV in `rows`. Returns the rotated queries and their low-rank form."""
        q, kv = self.q_kv(x).tensor_split([-self.heads.width], dim=1)
        low_rank_q = self.q_norm(q, act_quant_group=self.q_b.act_quant_group)
        q = self.q_b(low_rank_q).unflatten(1, (self.heads.query, -1))
        self._rope_and_cache(q, kv, batch, rows)
        return q, low_rank_q

    def _rope_and_cache(self, q: Tensor, kv: Tensor, batch: Batch, rows: Tensor) -> None:
        slots = batch.by_window[self.heads.window].slots
        norm = self.kv_norm
        rope_and_cache_rows(
            q, kv, norm.weight, norm.eps, self.angles, batch.positions, slots, rows, self.norms_q
        )

    @abstractmethod
    def _rounded(self, rows: CacheSpec) -> CacheSpec:
        """The same rows in an FP8 cache."""

    @abstractmethod
    def _compressed_specs(self, rows: CacheSpec, dtype: torch.dtype) -> tuple[CacheSpec, ...]:
        """All that it caches beside the window. `rows` has its compressed rows' name and type."""

    @abstractmethod
    def _compress(self, x: Activations, batch: Batch, cache: LayerCache) -> Tensor | None:
        """Apply `_projection`, and cache its rows and keys. Returns any indexer's head weights."""

    @abstractmethod
    def _choose(
        self, low_rank_q: Activations, head_weights: Tensor | None, batch: Batch, cache: LayerCache
    ) -> tuple[Tensor, Tensor | None]:
        """The compressed rows, and any indexer's choice among them."""
