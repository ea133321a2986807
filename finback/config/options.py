"""The server's options. Each field is the flag of the same name; None means "work it out"."""

from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from finback.config.files import StartupError, model_folder
from finback.config.model import ModelShape, read_shape
from finback.config.quantisation import with_flag
from finback.config.split import Split


@dataclass(frozen=True)
class Options:
    model_path: str
    tokenizer_path: str | None = None
    revision: str | None = None
    download_dir: str | None = None
    json_model_override_args: dict[str, Any] = field(default_factory=dict)
    load_format: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    device: str | None = None
    tp_size: int = 1
    base_gpu_id: int = 0
    attention_backend: str = "triton"

    host: str = "127.0.0.1"
    port: int = 30000
    served_model_name: str | None = None
    chat_template: str | None = None
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    enable_cache_report: bool = False
    api_key: str | None = field(default=None, repr=False)
    log_requests: bool = False
    sampling_defaults: str = "model"
    log_level: str = "info"
    log_level_http: str | None = None

    context_length: int | None = None
    max_total_tokens: int | None = None
    mem_fraction_static: float | None = None
    chunked_prefill_size: int | None = None
    max_prefill_tokens: int = 16384
    max_running_requests: int = 2048
    max_queued_requests: int | None = None
    schedule_conservativeness: float = 1.0
    disable_radix_cache: bool = False
    disable_cuda_graph: bool = False
    watchdog_timeout: float = 300.0
    random_seed: int | None = None

    def folder(self, weights: bool = False) -> Path:
        return model_folder(self.model_path, self.revision, self.download_dir, weights)

    @property
    def split(self) -> Split:
        return Split(self.tp_size)

    def shape(self) -> ModelShape:
        """The model's shape, checked against these options."""
        shape = read_shape(self.folder(), self.json_model_override_args)
        shape = replace(shape, quantisation=with_flag(shape.quantisation, self.quantization))
        self.split.check(shape)
        if self.context_length and self.context_length > shape.context:
            raise StartupError(
                f"--context-length {self.context_length} is more than the model's {shape.context}"
            )
        if self.attention_backend == "flashinfer" and not find_spec("flashinfer"):
            raise StartupError(
                "--attention-backend flashinfer needs FlashInfer: install finback[flashinfer], "
                "or leave the flag out to use finback's own kernels"
            )
        if self.attention_backend == "flashinfer" and self.kv_cache_dtype != "auto":
            raise StartupError("--kv-cache-dtype fp8_e4m3 needs --attention-backend triton")
        return shape
