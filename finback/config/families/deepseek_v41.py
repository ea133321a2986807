"""DeepSeek-V4.1: V4 with rows and choices that layers share, and Engram. Only text is served."""

from dataclasses import replace
from typing import ClassVar

from finback.config.attention import Candidates, SharedRowsConfig
from finback.config.engram import read_engrams
from finback.config.families.base import flatten_text_config
from finback.config.families.deepseek_v4 import DeepSeekV4
from finback.config.files import StartupError
from finback.config.model import HyperConfig, LayerConfig
from finback.config.rope import Rope
from finback.config.settings import Settings


class DeepSeekV41(DeepSeekV4):
    ratios = (0, 1, 2)
    dspark_taps_outputs = False
    markov_names = ("markov_head.embed", "markov_head.head")
    defaults: ClassVar = DeepSeekV4.defaults | {
        "q_lora_rank": 1280,
        "index_n_heads": 32,
        "rms_norm_eps": 1e-20,
    }
    text_settings = staticmethod(flatten_text_config)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.tensor_names = replace(
            self.tensor_names,
            unused_prefixes=("mtp.", "vision.", "aligner.", "image_"),
            unused_endings=(".gate.bias_vl",),  # it routes an image's tokens
        )
        self._row_makers = settings.get("kv_source_layer_ids", list[int])
        self._choosers = settings.get("index_source_layer_ids", list[int])

    def layers(self, count: int, rope: Rope) -> list[LayerConfig]:
        ratios = self._ratios()
        self._check_sources(ratios[: self._num_layers])
        engrams = read_engrams(self.settings)
        moe = self._moe(by_token=False)
        return [
            LayerConfig(
                self._shared_attention(index, ratio),
                moe,
                self._rope(rope, ratio),
                engrams.get(index),
            )
            for index, ratio in enumerate(ratios[:count])
        ]

    def has_mtp_layer(self) -> bool:
        """It drafts with DSpark."""
        return False

    def num_upper_layers(self) -> int:
        """Those after the last that caches compressed rows, or an Engram's token classes."""
        caching = (*self._row_makers, *read_engrams(self.settings))
        last = max((index for index in caching if index < self._num_layers), default=0)
        return self._num_layers - 1 - last

    def hyper_connections(self) -> HyperConfig:
        return replace(super().hyper_connections(), pre_is_late=True)

    def _expert_dtype(self) -> str:
        return self.settings.section("quantization_config").require("expert_dtype", "fp8", "fp4")

    def _check_sources(self, ratios: list[int]) -> None:
        latest_ratio = 0
        for index, ratio in enumerate(ratios):
            if index in self._row_makers:
                if not ratio or index not in self._choosers:
                    raise StartupError(
                        f"layer {index} is in config.json's kv_source_layer_ids, so it needs a "
                        "compress ratio and a place in index_source_layer_ids"
                    )
                latest_ratio = ratio
            elif ratio and ratio != latest_ratio:
                raise StartupError(
                    f"layer {index} needs rows of ratio {ratio}, which the last of "
                    "config.json's kv_source_layer_ids before it does not make"
                )

    def _shared_attention(self, index: int, ratio: int) -> SharedRowsConfig:
        own = SharedRowsConfig(**vars(self._attention(ratio)))
        if not ratio:
            return own
        chooses = index in self._choosers
        return replace(
            own,
            sparse=replace(self._indexer(ratio), has_indexer=chooses),
            makes_rows=index in self._row_makers,
            candidates=self._candidates(index) if chooses else None,
        )

    def _candidates(self, index: int) -> Candidates | None:
        settings = self.settings
        source = settings.get("candidate_source_layer_id", int)
        if not 0 <= source <= index:
            return None
        if source != max(self._row_makers):
            raise StartupError(
                "config.json's candidate_source_layer_id must be the last of kv_source_layer_ids"
            )
        num_blocks = settings.size("candidate_topk_blocks")
        block = settings.require("candidate_block_size", 8)
        # The newest block may hold a single row.
        if (num_blocks - 1) * block + 1 < settings.size("index_topk"):
            raise StartupError(
                "config.json's candidate_topk_blocks hold fewer than index_topk rows"
            )
        return Candidates(num_blocks, block)
