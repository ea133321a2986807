"""The networks, their layers, and how their weights are sharded and loaded."""

from finback.config import ModelConfig
from finback.distributed.groups import ALONE, Groups
from finback.models.build import build_deepseek, build_llama
from finback.models.decoder import Decoder
from finback.weights.store import WeightStore


def build_model(shape: ModelConfig, weights: WeightStore, groups: Groups = ALONE) -> Decoder:
    """The model with its weights allocated but not yet read."""
    return (build_deepseek if shape.latent else build_llama)(shape, weights, groups)
