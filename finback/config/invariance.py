"""What `--enable-deterministic-inference` covers."""

from finback.config.model import ModelConfig

FORMATS = ("fp8", "fp8_blocks", "fp8_on_load")


def uncovered_feature(config: ModelConfig) -> str | None:
    """The first of the model's features whose kernels have no batch-invariant rules."""
    if config.index_top_k or config.hyper_connections:
        return "sparse or compressed attention"
    if config.windows != (None,):
        return "sliding windows"
    if config.quantization and config.quantization.format not in FORMATS:
        return f"{config.quantization.format} weights"
    return None
