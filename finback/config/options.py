"""The server's options."""

from dataclasses import dataclass, field, fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_origin

from finback.config.files import StartupError
from finback.config.hub import model_folder
from finback.config.invariance import uncovered_feature
from finback.config.model import ModelConfig
from finback.config.parallel import ParallelConfig
from finback.config.quantization import with_flag
from finback.config.reader import read_config

NO_MTP = (
    "this checkpoint has no MTP layer to draft with: try --speculative-algorithm NGRAM, "
    "or DSPARK if it has that"
)
NO_DSPARK = (
    "this checkpoint has no DSpark to draft with: try --speculative-algorithm NGRAM, "
    "or NEXTN if it has an MTP layer"
)
DEFAULT_DRAFTS = 3

T = TypeVar("T")
# For what may differ between nodes: where files and ports are, and what only node 0 uses.
PerNode = Annotated[T, "per node"]


@dataclass(frozen=True)
class Options:
    """Each field is the flag of the same name, with its default. None means "work it out"."""

    model_path: PerNode[str]
    tokenizer_path: PerNode[str | None] = None
    revision: str | None = None
    download_dir: PerNode[str | None] = None
    json_model_override_args: dict[str, Any] = field(default_factory=dict)
    load_format: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    device: str | None = None
    tp_size: int = 1
    ep_size: int = 1
    dp_size: int = 1
    enable_dp_attention: bool = False
    disable_custom_all_reduce: bool = False
    enable_nccl_nvls: bool = False
    nnodes: int = 1
    node_rank: PerNode[int] = 0
    dist_init_addr: PerNode[str | None] = None
    dist_timeout: PerNode[float] = 600.0
    base_gpu_id: PerNode[int] = 0
    attention_backend: str = "triton"

    host: PerNode[str] = "127.0.0.1"
    port: PerNode[int] = 30000
    served_model_name: PerNode[str | None] = None
    chat_template: PerNode[str | None] = None
    tool_call_parser: PerNode[str] = "auto"
    reasoning_parser: PerNode[str] = "auto"
    enable_cache_report: PerNode[bool] = False
    api_key: PerNode[tuple[str, ...]] = field(default=(), repr=False)
    log_requests: PerNode[bool] = False
    sampling_defaults: PerNode[str] = "model"
    allow_auto_truncate: PerNode[bool] = False
    stream_interval: PerNode[int] = 1
    log_level: PerNode[str] = "info"
    log_level_http: PerNode[str | None] = None
    decode_log_interval: PerNode[int | None] = None
    metrics_prefix: PerNode[str] = "finback"

    context_length: int | None = None
    max_total_tokens: int | None = None
    mem_fraction_static: float | None = None
    chunked_prefill_size: int | None = None
    max_prefill_tokens: int = 16384
    max_running_requests: int = 2048
    max_queued_requests: PerNode[int | None] = 65_536  # None: no bound
    schedule_conservativeness: float = 1.0
    disable_radix_cache: bool = False
    enable_hierarchical_cache: bool | None = None  # None: on with a GPU, and off without
    hicache_ratio: float | None = None
    hicache_size: float = 0.0
    disable_cuda_graph: bool = False
    watchdog_timeout: PerNode[float] = 300.0
    random_seed: PerNode[int | None] = None

    speculative_algorithm: str | None = None
    speculative_num_steps: int | None = None

    enable_deterministic_inference: bool = False
    enable_weight_updates: bool = False

    def shared_by_nodes(self) -> dict[str, Any]:
        """The fields on which all nodes must agree."""
        shared = (each.name for each in fields(self) if get_origin(each.type) is not Annotated)
        return {name: getattr(self, name) for name in shared}

    def folder(self, weights: bool = False) -> Path:
        return model_folder(self.model_path, self.revision, self.download_dir, weights)

    @property
    def parallel(self) -> ParallelConfig:
        return ParallelConfig(
            self.tp_size, self.ep_size, self.dp_size if self.enable_dp_attention else 1
        )

    @property
    def replicas(self) -> int:
        return 1 if self.enable_dp_attention else self.dp_size

    @property
    def num_ranks(self) -> int:
        """Of all replicas, on all nodes."""
        return self.tp_size * self.replicas

    @property
    def processes(self) -> range:
        """Those of this node, numbered through all ranks of each replica in turn."""
        count = self.num_ranks // self.nnodes
        return range(self.node_rank * count, (self.node_rank + 1) * count)

    def tries_fused_all_reduce(self, config: ModelConfig) -> bool:
        """The fused kernel adds to a single residual stream, and hyper-connections have several.

        Batch invariance needs one kind of sum at every size, and it takes only small steps.
        """
        is_off = self.disable_custom_all_reduce or self.enable_deterministic_inference
        return not is_off and not config.hyper_connections

    def tokenizer_folder(self) -> Path:
        path = self.tokenizer_path
        return model_folder(path, download_dir=self.download_dir) if path else self.folder()

    def model_config(self) -> ModelConfig:
        """The model's config, checked against these options. An unused MTP layer is left out."""
        with_dspark = self.speculative_algorithm == "DSPARK"
        config = read_config(self.folder(), self.json_model_override_args, with_dspark)
        if with_dspark and not config.dspark:
            raise StartupError(NO_DSPARK)
        if self.speculative_algorithm != "NEXTN":
            config = replace(config, mtp_layer=None)
        elif not config.mtp_layer:
            raise StartupError(NO_MTP)
        config = replace(config, quantization=with_flag(config.quantization, self.quantization))
        if self.speculative_algorithm:
            default = config.dspark.block if config.dspark else DEFAULT_DRAFTS
            config = replace(config, max_drafts=self.speculative_num_steps or default)
        if any(layer.engram for layer in config.layers):
            config = replace(config, tokenizer_folder=self.tokenizer_folder())
        self.parallel.check(config)
        if self.context_length and self.context_length > config.context_length:
            raise StartupError(
                f"--context-length {self.context_length} is more than the model's "
                f"{config.context_length}"
            )
        if self.enable_deterministic_inference and (feature := uncovered_feature(config)):
            raise StartupError(
                f"--enable-deterministic-inference does not cover {feature}, "
                f"which this {config.model_type} checkpoint has"
            )
        if fault := self._nodes_fault() or self._backend_fault():
            raise StartupError(fault)
        return config

    def _nodes_fault(self) -> str | None:
        if self.node_rank >= self.nnodes:
            return f"--node-rank must be below --nnodes, which is {self.nnodes}"
        if self.nnodes == 1:
            return None
        if not self.dist_init_addr:
            return "--nnodes needs --dist-init-addr HOST:PORT, an address of node 0"
        if self.replicas > 1:
            return "replicas cannot span nodes: add --enable-dp-attention, or run a server on each"
        return "--nnodes must divide --tp" if self.tp_size % self.nnodes else None

    def _backend_fault(self) -> str | None:
        if self.attention_backend != "flashinfer":
            return None
        if self.enable_deterministic_inference:
            return "--enable-deterministic-inference needs --attention-backend triton"
        if not find_spec("flashinfer"):
            return (
                "--attention-backend flashinfer needs FlashInfer: install finback[flashinfer], "
                "or leave the flag out to use finback's own kernels"
            )
        if self.kv_cache_dtype == "fp8_e4m3" or self.speculative_algorithm:
            return "an FP8 cache and speculation each need --attention-backend triton"
        return None
