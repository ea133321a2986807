"""DeepSeek-V4's compressor. `kernels.attention.compressed.compress` has what it computes."""

import torch
from torch import Tensor

from finback.config import ModelConfig
from finback.config.attention import CompressedConfig
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.compressed.compress import (
    CompressorCache,
    CompressorWeights,
    compress,
)
from finback.kernels.attention.compressed.plan import CompressedPlan
from finback.layers.cache import CacheSpec, LayerCache
from finback.weights.shards import Shard
from finback.weights.store import WeightStore


class Compressor:
    """Caches a row of `width` for every `ratio` tokens. Every rank computes all of them.

    Its owner applies `projections` to the layer's input, in one GEMM with any others.
    """

    def __init__(
        self,
        weights: WeightStore,
        name: str,
        model: ModelConfig,
        config: CompressedConfig,
        width: int,
        angles: Tensor,
    ) -> None:
        self._config = config
        self._width = width
        self._sides = 2 if config.overlaps else 1
        self._ring = model.max_drafts + 1
        size = self._sides * width
        self.projections = [
            Shard.whole(f"{name}.{part}.weight", size, model.hidden_size)
            for part in ("wkv", "wgate")
        ]
        gate_bias = Shard.whole(f"{name}.ape", config.ratio, size)
        self._weights = CompressorWeights(
            gate_bias=weights.tensor(gate_bias, dtype=torch.float32),
            norm=weights.tensor(Shard.whole(f"{name}.norm.weight", width)),
            eps=model.rms_norm_eps,
            angles=angles,
        )

    def cache_specs(self, rows: CacheSpec) -> tuple[CacheSpec, ...]:
        """`rows` gives the name and the type of what it makes. Its state lies with the window."""
        config = self._config
        rows = rows._replace(window=None, entries=config.page_tokens // config.ratio)
        pool = rows._replace(width=2 * self._width, dtype=torch.float32, window=config.window)
        states = pool._replace(
            name=f"{rows.name} states", width=self._sides * pool.width, entries=self._ring
        )
        carries = pool._replace(name=f"{rows.name} carries", entries=1)
        return (rows, states, carries) if config.overlaps else (rows, states)

    def __call__(
        self, projected: Tensor, batch: Batch, plan: CompressedPlan, cache: LayerCache, name: str
    ) -> None:
        """`name` is that of its rows' cache."""
        assert plan.tiling.max_rollback < self._ring
        own = CompressorCache(cache[name], cache[f"{name} states"], cache.get(f"{name} carries"))
        compress(projected, self._weights, own, batch, plan)
