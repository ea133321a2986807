"""DeepSeek-V4: compressed attention, four residual streams, and experts in every layer."""

from dataclasses import replace
from typing import ClassVar

from finback.config.attention import CompressedConfig, SparseConfig
from finback.config.families.base import Family
from finback.config.files import StartupError
from finback.config.mlp import ClampedSwiGLU, MoEConfig, Routing
from finback.config.model import DSparkConfig, HyperConfig, LayerConfig
from finback.config.quantization import Quantization
from finback.config.rope import Rope
from finback.config.settings import Settings
from finback.config.tensor_names import TensorNames

INDEXED_RATIO = 4  # these layers have an indexer, and pool overlapping groups
DSPARK_STAGES = 3  # V4's num_nextn_predict_layers does not count them
NAMES = TensorNames(
    embedding="embed.weight",
    head="head.weight",
    final_norm="norm",
    layers="layers",
    unused_prefixes=("mtp.",),
    attention_norm="attn_norm",
    attention="attn",
    mlp_norm="ffn_norm",
    mlp="ffn",
    mtp_final_norm="norm",
)


class DeepSeekV4(Family):
    ratios: ClassVar[tuple[int, int, int]] = (0, 4, 128)
    dspark_taps_outputs = True  # of its target layers, and not their inputs
    markov_names = ("markov_head.markov_w1", "markov_head.markov_w2")
    overflows_float16 = True
    trained_with_fp8_cache = True
    defaults: ClassVar = {
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "compress_rope_theta": 160_000,
        "index_topk": 512,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "num_hash_layers": 3,
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 10.0,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
    }

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._num_layers = settings.size("num_hidden_layers")
        drafting = tuple((self._num_layers + i, f"mtp.{i}") for i in range(DSPARK_STAGES))
        self.tensor_names = replace(NAMES, own_prefixes=drafting)

    def layers(self, count: int, rope: Rope) -> list[LayerConfig]:
        num_hashed = self.settings.get("num_hash_layers", int)
        return [
            LayerConfig(
                self._attention(ratio),
                self._moe(by_token=index < min(num_hashed, self._num_layers)),
                self._rope(rope, ratio),
            )
            for index, ratio in enumerate(self._ratios()[:count])
        ]

    def has_mtp_layer(self) -> bool:
        """Later releases keep DSpark under the same names, and still count it as one layer."""
        return self.settings.get("num_nextn_predict_layers", int, 0) > 0 and not self._has_dspark

    @property
    def _has_dspark(self) -> bool:
        return "dspark_block_size" in self.settings.values

    def dspark(self, rope: Rope) -> DSparkConfig | None:
        if not self._has_dspark:
            return None
        settings = self.settings
        targets = sorted(set(settings.get("dspark_target_layer_ids", list[int])))
        if not targets or targets[0] < 0 or targets[-1] >= self._num_layers:
            raise StartupError(
                f"config.json's dspark_target_layer_ids must be among its {self._num_layers} layers"
            )
        noise_token = settings.get("dspark_noise_token_id", int)
        if not 0 <= noise_token < settings.size("vocab_size"):
            raise StartupError("config.json's dspark_noise_token_id is outside the vocabulary")
        *_, stage = self.layers(self._num_layers + 1, rope)
        moe = self._moe(by_token=False)
        routing = replace(
            moe.routing,
            num_experts=settings.size("dspark_n_routed_experts", moe.routing.num_experts),
            top_k=settings.size("dspark_num_experts_per_tok", moe.routing.top_k),
        )
        stage = LayerConfig(stage.attention, replace(moe, routing=routing), stage.rope)
        return DSparkConfig(
            stages=(stage,) * DSPARK_STAGES,
            taps=tuple(index + 1 if self.dspark_taps_outputs else index for index in targets),
            block=settings.size("dspark_block_size"),
            noise_token=noise_token,
            markov_rank=settings.size("dspark_markov_rank"),
            markov_names=self.markov_names,
        )

    def hyper_connections(self) -> HyperConfig:
        return HyperConfig(
            streams=self.settings.require("hc_mult", 4),
            sinkhorn_iters=self.settings.size("hc_sinkhorn_iters"),
            eps=self.settings.get("hc_eps", float),
        )

    def quantization(self, declared: Quantization | None) -> Quantization | None:
        if declared is None:
            return None
        if declared.format != "fp8_blocks":
            raise StartupError(
                f"this checkpoint is stored as {declared.format}; finback loads DeepSeek-V4 "
                "unquantised or as published, in FP8 blocks with FP8 or MXFP4 experts"
            )
        return replace(declared, has_mxfp4_experts=self._expert_dtype() == "fp4")

    def _expert_dtype(self) -> str:
        return self.settings.require("expert_dtype", "fp8", "fp4")

    def _rope(self, rope: Rope, ratio: int) -> Rope:
        if not ratio:
            return Rope(rope_theta=rope.rope_theta)
        theta = self.settings.get("compress_rope_theta", float)
        if not theta > 1:
            raise StartupError(f"config.json needs a compress_rope_theta above 1, not {theta}")
        # YaRN stretches the angles here, and scales nothing.
        return replace(rope, rope_theta=theta, attention_factor=rope.attention_factor or 1)

    def _ratios(self) -> list[int]:
        """Each layer's, and then that of a layer that drafts, which has only a window."""
        for key in ("layer_types", "mlp_layer_types", "compress_rates"):
            if key in self.settings.values:
                raise StartupError(
                    f"config.json has {key}, as transformers saves it, with tensors under other "
                    "names: finback loads DeepSeek-V4 in its published layout"
                )
        ratios = self.settings.get("compress_ratios", list[int])[: self._num_layers]
        if len(ratios) < self._num_layers or not set(ratios) <= set(self.ratios):
            allowed = "{}, {} or {}".format(*self.ratios)
            raise StartupError(
                f"config.json's compress_ratios must be {allowed} for each of "
                f"{self._num_layers} layers"
            )
        return [*ratios, 0]

    def _indexer(self, ratio: int) -> SparseConfig:
        size = self.settings.size
        return SparseConfig(
            top_k=size("index_topk"),
            index_heads=size("index_n_heads"),
            index_head_dim=size("index_head_dim"),
            rope_interleave=True,
            ratio=ratio,
        )

    def _attention(self, ratio: int) -> CompressedConfig:
        size = self.settings.size
        self.settings.require("num_key_value_heads", 1)
        return CompressedConfig(
            num_heads=size("num_attention_heads"),
            head_dim=size("head_dim"),
            rope_head_dim=size("qk_rope_head_dim"),
            q_rank=size("q_lora_rank"),
            o_groups=size("o_groups"),
            o_rank=size("o_lora_rank"),
            window=size("sliding_window"),
            ratio=ratio,
            overlaps=ratio == INDEXED_RATIO,
            sparse=self._indexer(ratio) if ratio == INDEXED_RATIO else None,
        )

    def _moe(self, by_token: bool) -> MoEConfig:
        settings = self.settings
        settings.require("topk_method", "noaux_tc")
        routing = Routing(
            num_experts=settings.size("n_routed_experts"),
            top_k=settings.size("num_experts_per_tok"),
            num_shared_experts=settings.require("n_shared_experts", 1),
            scoring=settings.require("scoring_func", "sqrtsoftplus"),
            has_bias=not by_token,
            renormalize=settings.require("norm_topk_prob", True),
            scaling_factor=settings.get("routed_scaling_factor", float),
            by_token=by_token,
        )
        limit = settings.get("swiglu_limit", float)
        if not limit > 0:  # DeepSeek's code would not clamp, and transformers would
            raise StartupError(f"config.json needs a swiglu_limit above 0, not {limit}")
        return MoEConfig(
            routing,
            settings.size("moe_intermediate_size"),
            bias_name="bias",
            projection_names=("w1", "w3", "w2"),
            activation=ClampedSwiGLU(limit, alpha=1.0, up_offset=0),
            shared_is_apart=True,
        )
