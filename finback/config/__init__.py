"""Server options and the model's shape: frozen, typed and free of torch."""

from finback.config.files import StartupError, read_json, read_text
from finback.config.hub import model_folder
from finback.config.model import Latent, ModelShape, MoE, Routing, read_shape
from finback.config.options import Options
from finback.config.parallel import Split
from finback.config.quantization import Quantisation
from finback.config.rope import Rope

PAGE = 64  # tokens in a page of the KV cache

__all__ = [
    "PAGE",
    "Latent",
    "MoE",
    "ModelShape",
    "Options",
    "Quantisation",
    "Rope",
    "Routing",
    "Split",
    "StartupError",
    "model_folder",
    "read_json",
    "read_shape",
    "read_text",
]
