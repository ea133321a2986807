"""A model as finback sees it, whatever its family: a stack of layers, each with its own config."""

from dataclasses import dataclass, replace
from pathlib import Path

from finback.config.attention import AttentionConfig
from finback.config.engram import EngramConfig
from finback.config.files import StartupError
from finback.config.mlp import MLPConfig, MoEConfig, Routing
from finback.config.quantization import Quantization
from finback.config.rope import Rope
from finback.config.tensor_names import TensorNames
from finback.config.windows import PAGE, Window, table_order


@dataclass(frozen=True)
class LayerConfig:
    attention: AttentionConfig
    mlp: MLPConfig
    rope: Rope
    engram: EngramConfig | None = None  # it edits the residual before attention reads it

    def __post_init__(self) -> None:
        width = self.attention.rope_head_dim
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= width:
            raise StartupError(
                f"rope cannot rotate {self.rotary_dim} of a head's {width} values in pairs: "
                "check config.json's head widths and partial_rotary_factor"
            )

    @property
    def rotary_dim(self) -> int:
        """How many of a head's values are rotated."""
        return int(self.attention.rope_head_dim * self.rope.partial_rotary_factor)


@dataclass(frozen=True)
class HyperConfig:
    """Hyper-connections, with which the residual is several streams: see `layers.hyper`."""

    streams: int
    sinkhorn_iters: int
    eps: float
    pre_is_late: bool = False  # whether a block reads the streams by the last block's `pre`


@dataclass(frozen=True)
class DSparkConfig:
    """A drafter that guesses a block of tokens in one pass: see `models.dspark`."""

    stages: tuple[LayerConfig, ...]  # they are numbered after the model's layers
    taps: tuple[int, ...]  # the layers whose inputs it reads. The final norm counts as one more
    block: int  # tokens, in training
    noise_token: int  # it stands for each token of a block but the first
    markov_rank: int
    markov_names: tuple[str, str]  # of that head's embedding and output, within the last stage


@dataclass(frozen=True)
class ModelConfig:
    """What `read_config` makes of a checkpoint's settings."""

    model_type: str
    architectures: tuple[str, ...] | None
    dtype: str  # that the checkpoint declares
    overflows_float16: bool  # its trained activations do
    hidden_size: int
    vocab_size: int
    context_length: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    layers: tuple[LayerConfig, ...]
    mtp_layer: LayerConfig | None  # for multi-token prediction; it is numbered after the others
    quantization: Quantization | None
    eos_token_ids: tuple[int, ...]  # from config.json and generation_config.json, ascending
    tensor_names: TensorNames
    hyper_connections: HyperConfig | None
    trained_with_fp8_cache: bool
    # The last layers, of which no later token reads anything but the window. Prompts skip them.
    num_upper_layers: int = 0
    dspark: DSparkConfig | None = None  # only if the options ask for it
    max_drafts: int = 0  # from the options. A layer that keeps a state must be able to undo them
    tokenizer_folder: Path | None = None  # from the options too, and only for Engram

    @property
    def distinct_layers(self) -> dict[LayerConfig, list[int]]:
        """Each config, with the indices of the layers that have it. Those that draft count."""
        layers = (*self.layers, self.mtp_layer) if self.mtp_layer else self.layers
        layers += self.dspark.stages if self.dspark else ()
        indices: dict[LayerConfig, list[int]] = {}
        for index, layer in enumerate(layers):
            indices.setdefault(layer, []).append(index)
        return indices

    @property
    def without_drafter(self) -> "ModelConfig":
        return replace(self, mtp_layer=None, dspark=None)

    @property
    def upper_warmup(self) -> int | None:
        """How many tokens must run the upper layers before the last of those gets exact inputs.

        Whatever DSpark taps is exact by then too.
        """
        if not self.num_upper_layers:
            return None
        before_last = self.layers[-self.num_upper_layers : -1]
        return sum((layer.attention.window or 1) - 1 for layer in before_last)

    @property
    def index_top_k(self) -> int:
        """How many tokens an indexer's choice for a query stands for, or 0 in a dense model."""
        sparse = (layer.attention.sparse for layer in self.distinct_layers)
        return max((each.top_k * each.ratio for each in sparse if each), default=0)

    @property
    def windows(self) -> tuple[Window, ...]:
        """One for each page table."""
        attentions = (layer.attention for layer in self.distinct_layers)
        return table_order(window for attention in attentions for window in attention.windows)

    @property
    def page_tokens(self) -> int:
        """In a page of the full table."""
        return max((layer.attention.page_tokens for layer in self.distinct_layers), default=PAGE)

    @property
    def active_fraction(self) -> float:
        """The share of a layer's experts that one token uses, or 0 in a dense model."""
        return max((each.active_fraction for each in self.without_drafter.routings), default=0)

    @property
    def routings(self) -> list[Routing]:
        """Of the distinct layers that have experts. A dense model has none."""
        mlps = (layer.mlp for layer in self.distinct_layers)
        return [mlp.routing for mlp in mlps if isinstance(mlp, MoEConfig)]
