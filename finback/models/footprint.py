"""One rank's `Costs`, from building one layer of each kind with no memory behind it."""

from collections.abc import Iterator
from dataclasses import astuple, replace

import torch

from finback.config import PAGE, LayerConfig, ModelConfig, MoEConfig, ParallelConfig
from finback.config.attention import AttentionConfig, SharedRowsConfig
from finback.config.roofline import Costs
from finback.distributed.groups import Groups
from finback.kernels.quant.weight import FP8, Weight
from finback.layers.cache import CacheSpec
from finback.models.decoder import Decoder
from finback.models.dspark import DSpark
from finback.models.layer import DecoderLayer, RotaryTables
from finback.models.mtp import MTP
from finback.weights.formats import Verbatim
from finback.weights.store import WeightStore

META = torch.device("meta")


class _Footprint:
    """Builds pieces of a model as its first rank would, each in a store of its own."""

    def __init__(
        self,
        config: ModelConfig,
        parallel: ParallelConfig,
        dtype: torch.dtype,
        cache_dtype: torch.dtype,
    ) -> None:
        self._config = config
        self._parallel = parallel
        self._dtype = dtype
        self._cache_dtype = cache_dtype
        self._groups = Groups.unconnected(parallel)
        self._rotary_tables = RotaryTables(config.context_length, META)

    def pieces(self) -> Iterator[Costs]:
        """The costs of each layer, and of what lies outside the layers."""
        config = self._config
        weights = self._new_store()
        outer = Decoder(replace(config.without_drafter, layers=()), weights, self._groups)
        yield self._outer_costs(weights)
        for layer, indices in config.without_drafter.distinct_layers.items():
            yield from self._costs_of_layers(layer, indices)
        if config.mtp_layer:
            weights = self._new_store()
            mtp = MTP(config, weights, self._groups, self._rotary_tables)
            yield self._layer_costs(config.mtp_layer, mtp.layer, weights)
        if config.dspark:
            weights = self._new_store()
            dspark = DSpark(config, weights, self._groups, self._rotary_tables, outer.vocabulary)
            yield from self._dspark_costs(dspark, weights)

    def _dspark_costs(self, dspark: DSpark, weights: WeightStore) -> Iterator[Costs]:
        """Its pass costs the same however many tokens a step has, so no arithmetic is counted."""
        stages = dspark.config.stages
        costs = self._layer_costs(stages[0], dspark.stages[0], weights)  # with all of its weights
        yield Costs(
            weight_bytes=costs.weight_bytes,
            always_bytes=costs.always_bytes - dspark.markov_embedding.nbytes,
            expert_bytes=costs.expert_bytes,
        )
        for stage, built in zip(stages, dspark.stages, strict=True):
            yield replace(self._attention_costs(stage, built), window_pair_flops=0)

    def _new_store(self) -> WeightStore:
        return WeightStore(META, self._dtype, self._config.quantization)

    def _costs_of_layers(self, layer: LayerConfig, indices: list[int]) -> Iterator[Costs]:
        """Layers with one config cost the same, unless the checkpoint quantises them unalike."""
        names = self._config.tensor_names
        quantization = self._config.quantization
        modules: list[str] = []  # named within a layer

        def quantized(index: int) -> tuple[bool, ...]:
            if not quantization:
                return ()
            return tuple(quantization.covers(names.in_layer(index, name)) for name in modules)

        known: dict[tuple[bool, ...], Costs] = {}
        for index in indices:
            if quantized(index) not in known:
                weights = self._new_store()
                built = DecoderLayer(
                    self._config, layer, index, weights, self._groups, self._rotary_tables
                )
                modules = [
                    task.shard.module.removeprefix(names.in_layer(index, ""))
                    for task in weights.tasks
                    if names.expert_of(task.shard.name) in (None, 0)  # experts share one format
                ]
                known[quantized(index)] = self._layer_costs(layer, built, weights)
            yield known[quantized(index)]

    def _outer_costs(self, weights: WeightStore) -> Costs:
        """A step reads the whole head, and only a few rows of an embedding that is not the head."""
        names = self._config.tensor_names
        head_name = names.embedding if self._config.tie_word_embeddings else names.head
        head = next(task.shard for task in weights.tasks if task.shard.name == head_name)
        head_elements = head.size[0] * head.size[1]
        return Costs(
            weight_bytes=weights.nbytes,
            always_bytes=(head_elements + self._config.hidden_size) * self._dtype.itemsize,
            head_flops=2 * head_elements,
        )

    def _layer_costs(self, layer: LayerConfig, built: DecoderLayer, weights: WeightStore) -> Costs:
        names = self._config.tensor_names
        mlp_prefix = names.in_layer(built.index, f"{names.mlp}.")
        always_bytes = 0
        expert_bytes = 0
        token_flops = 0.0
        token_fp8_flops = 0.0
        for task in weights.tasks:
            if isinstance(task.format, Verbatim):  # a step reads only a few of its rows
                continue
            shard = task.shard
            target = task.target
            tensors = target.tensors if isinstance(target, Weight) else [target]
            nbytes = sum(tensor.nbytes for tensor in tensors)
            flops = 2.0 * shard.size[0] * shard.size[1] if len(shard.shape) == 2 else 0.0
            if shard.name.startswith(mlp_prefix):  # it serves the tokens of every attention group
                flops *= self._parallel.attn_dp_size
            if names.expert_of(shard.name) is None:
                always_bytes += nbytes
            else:
                assert isinstance(layer.mlp, MoEConfig)
                expert_bytes += nbytes
                flops *= layer.mlp.routing.active_fraction
            if tensors[0].dtype == FP8:
                token_fp8_flops += flops
            else:
                token_flops += flops
        return replace(
            self._attention_costs(layer, built),
            weight_bytes=weights.nbytes,
            host_weight_bytes=weights.host.nbytes,
            always_bytes=always_bytes,
            expert_bytes=expert_bytes,
            token_flops=token_flops,
            token_fp8_flops=token_fp8_flops,
        )

    def _attention_costs(self, layer: LayerConfig, built: DecoderLayer) -> Costs:
        specs = built.cache_specs(self._cache_dtype)
        in_window = [spec for spec in specs if spec.window]
        in_full = [spec for spec in specs if not spec.window]
        ratio = built.attention.heads.compress_ratio or 1
        has_context = None in layer.attention.windows
        costs = self._full_costs(layer.attention, in_full, ratio) if has_context else Costs()
        if has_context and isinstance(layer.attention, SharedRowsConfig):
            costs = self._with_shared_rows(costs, layer.attention, window_rows=specs[0])
        if not in_window:
            return costs
        read_bytes = sum(spec.page_bytes for spec in in_window if spec.entries == PAGE)
        return replace(
            costs,
            window_pair_flops=layer.attention.pair_flops / self._parallel.attn_tp_size,
            window_kv_bytes=read_bytes / PAGE,
            window_pool_bytes=self._pool_bytes(in_window),
            window_host_bytes=self._host_bytes(in_window),
        )

    def _full_costs(self, attention: AttentionConfig, specs: list[CacheSpec], ratio: int) -> Costs:
        """All are by token, where a cached entry may stand for `ratio` of them."""
        share = 1 / (self._parallel.attn_tp_size * ratio)
        costs = Costs(
            pair_flops=attention.pair_flops * share,
            context_flops=attention.context_flops * share,
            full_kv_bytes=self._pool_bytes(specs),
            full_host_bytes=self._host_bytes(specs),
        )
        sparse = attention.sparse
        if not sparse and self._config.index_top_k:
            kv_bytes = costs.full_kv_bytes
            return replace(
                costs, unindexed_pair_flops=costs.pair_flops, unindexed_kv_bytes=kv_bytes
            )
        if not sparse:
            return costs
        costs = replace(costs, chosen_pair_flops=attention.decode_pair_flops * share)
        if not sparse.has_indexer:
            return costs
        key_bytes = sparse.index_head_dim * self._cache_dtype.itemsize
        costs = replace(costs, index_kv_bytes=key_bytes / ratio)
        if self._cache_dtype == FP8:
            return replace(costs, index_fp8_pair_flops=sparse.index_pair_flops / ratio)
        return replace(costs, index_pair_flops=sparse.index_pair_flops / ratio)

    def _with_shared_rows(
        self, costs: Costs, attention: SharedRowsConfig, window_rows: CacheSpec
    ) -> Costs:
        """It reads rows like its window's, whichever layer caches them."""
        assert attention.sparse
        # `Costs.top_k` counts tokens, and is that of the layers with the highest ratio.
        rows_per_token = attention.sparse.top_k / self._config.index_top_k
        read_bytes = rows_per_token * window_rows.page_bytes / PAGE + costs.index_kv_bytes
        return replace(
            costs,
            chosen_pair_flops=costs.chosen_pair_flops * attention.ratio * rows_per_token,
            shared_kv_bytes=read_bytes - costs.full_kv_bytes,
        )

    def _pool_bytes(self, specs: list[CacheSpec]) -> float:
        """For each token that a page counts as."""
        return sum(spec.page_bytes for spec in specs) / self._config.page_tokens

    def _host_bytes(self, specs: list[CacheSpec]) -> float:
        ranks = self._parallel.attn_tp_size
        return sum(self._pool_bytes([spec]) / (ranks if spec.replicated else 1) for spec in specs)


def rank_costs(
    config: ModelConfig,
    parallel: ParallelConfig,
    dtype: torch.dtype,
    cache_dtype: torch.dtype | None = None,
) -> Costs:
    pieces = _Footprint(config, parallel, dtype, cache_dtype or dtype).pieces()
    total = Costs(*map(sum, zip(*map(astuple, pieces), strict=True)))
    # For each token of this rank's attention group, every other group routes one too.
    expert_share = 1 - (1 - config.active_fraction) ** parallel.attn_dp_size
    window = max(layer.attention.window or 0 for layer in config.distinct_layers)
    return replace(
        total,
        expert_share=expert_share,
        window=window,
        top_k=config.index_top_k,
        index_ranks=parallel.attn_tp_size,
    )
