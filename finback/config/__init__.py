"""The server's options and the model's config: frozen, typed and free of torch."""

from finback.config.files import StartupError, read_json, read_text
from finback.config.hub import model_folder
from finback.config.mlp import DenseConfig, MoEConfig, Routing
from finback.config.model import LayerConfig, ModelConfig
from finback.config.options import Options
from finback.config.parallel import ParallelConfig
from finback.config.quantization import Quantization
from finback.config.reader import read_config
from finback.config.rope import Rope
from finback.config.windows import PAGE

__all__ = [
    "PAGE",
    "DenseConfig",
    "LayerConfig",
    "MoEConfig",
    "ModelConfig",
    "Options",
    "ParallelConfig",
    "Quantization",
    "Rope",
    "Routing",
    "StartupError",
    "model_folder",
    "read_config",
    "read_json",
    "read_text",
]
