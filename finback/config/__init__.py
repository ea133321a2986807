"""Server options and the model's shape: frozen, typed and free of torch."""

from finback.config.files import StartupError, model_folder, read_json, read_text
from finback.config.model import Latent, ModelShape, MoE, Rope, Routing, read_shape
from finback.config.options import Options

PAGE = 64  # tokens in a page of the KV cache

__all__ = [
    "PAGE",
    "Latent",
    "MoE",
    "ModelShape",
    "Options",
    "Rope",
    "Routing",
    "StartupError",
    "model_folder",
    "read_json",
    "read_shape",
    "read_text",
]
