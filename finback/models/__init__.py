"""The networks, their layers, and how their weights are sharded and loaded."""

from finback.config import ModelShape
from finback.models import deepseek, llama
from finback.models.decoder import Decoder
from finback.models.parallel import ALONE, Groups
from finback.models.weights import Weights


def build_model(shape: ModelShape, weights: Weights, groups: Groups = ALONE) -> Decoder:
    """The model with its weights allocated but not yet read."""
    return (deepseek if shape.latent else llama).build(shape, weights, groups)
