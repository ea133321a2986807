"""DeepSeek-V3.2: V3 with an indexer in each layer, for sparse attention."""

from dataclasses import replace
from typing import ClassVar

from finback.config.attention import MLAConfig, SparseConfig
from finback.config.families.deepseek import DeepSeekV3
from finback.config.files import StartupError
from finback.config.mlp import MoEConfig
from finback.config.model import LayerConfig
from finback.config.rope import Rope


class DeepSeekV32(DeepSeekV3):
    defaults: ClassVar = {
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.5,
        "q_lora_rank": 1536,
        "index_topk": 2048,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "indexer_rope_interleave": False,
    }

    def layers(self, count: int, rope: Rope) -> list[LayerConfig]:
        layers = super().layers(count, rope)
        stated = self.settings.get("mlp_layer_types", list[str], [])
        for index, (layer, kind) in enumerate(zip(layers[:-1], stated, strict=False)):
            if kind != ("sparse" if isinstance(layer.mlp, MoEConfig) else "dense"):
                raise StartupError(
                    f"config.json's mlp_layer_types makes layer {index} {kind!r}, "
                    "which contradicts first_k_dense_replace"
                )
        return [
            replace(layer, attention=self._sparse_attention(has_indexer))
            for layer, has_indexer in zip(layers, self._have_indexers(count), strict=True)
        ]

    def _have_indexers(self, count: int) -> list[bool]:
        return [True] * count

    def _sparse_attention(self, has_indexer: bool) -> MLAConfig:
        settings = self.settings
        dense = self._attention()
        assert isinstance(dense, MLAConfig)
        sparse = SparseConfig(
            top_k=settings.size("index_topk"),
            index_heads=settings.size("index_n_heads"),
            index_head_dim=settings.size("index_head_dim"),
            rope_interleave=settings.get("indexer_rope_interleave", bool),
            has_indexer=has_indexer,
        )
        if sparse.index_head_dim < dense.rope_head_dim:
            raise StartupError(
                f"config.json's index_head_dim of {sparse.index_head_dim} has no room for the "
                f"{dense.rope_head_dim} values that rope rotates"
            )
        # The indexer's queries come from the queries' latent, so there must be one.
        return replace(dense, q_lora_rank=settings.size("q_lora_rank"), sparse=sparse)
