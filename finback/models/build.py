"""Building a model's layers from its config."""

from finback.config import ModelConfig
from finback.distributed.groups import Groups
from finback.layers.gqa import GQA
from finback.layers.linear import MLP, Linear, Norm
from finback.layers.mla import MLA
from finback.layers.moe import Experts
from finback.models.decoder import Decoder, DraftLayer, FeedForward, Layer
from finback.weights.store import WeightStore


def build_llama(shape: ModelConfig, weights: WeightStore, groups: Groups) -> Decoder:
    def layer(name: str) -> Layer:
        attention = GQA(weights.over(groups.attention), f"{name}.self_attn", shape)
        mlp = MLP(weights.over(groups.all), f"{name}.mlp", shape.hidden, shape.inner)
        return Layer(weights, name, shape, attention, mlp)

    return Decoder(
        weights, shape, groups, [layer(f"model.layers.{i}") for i in range(shape.layers)]
    )


def build_layer(shape: ModelConfig, weights: WeightStore, groups: Groups, index: int) -> Layer:
    assert shape.latent and shape.moe
    name, attending = f"model.layers.{index}", weights.over(groups.attention)
    mlp: FeedForward
    if index < shape.moe.first_layer:
        mlp = MLP(weights.over(groups.all), f"{name}.mlp", shape.hidden, shape.inner)
    else:
        mlp = Experts(weights, groups, f"{name}.mlp", shape.hidden, shape.moe)
    attention = MLA(attending, f"{name}.self_attn", shape, shape.latent)
    return Layer(weights, name, shape, attention, mlp)


def build_draft_layer(shape: ModelConfig, weights: WeightStore, groups: Groups) -> DraftLayer:
    name, hidden = f"model.layers.{shape.layers}", shape.hidden
    token_norm, hidden_norm, norm = (
        Norm(weights, f"{name}.{each}", hidden, shape.eps)
        for each in ("enorm", "hnorm", "shared_head.norm")
    )
    mix = Linear(
        weights, weights.over(groups.attention).columns(f"{name}.eh_proj", hidden, 2 * hidden)
    )
    layer = build_layer(shape, weights, groups, shape.layers)
    return DraftLayer(token_norm, hidden_norm, mix, layer, norm)


def build_deepseek(shape: ModelConfig, weights: WeightStore, groups: Groups) -> Decoder:
    layers = [build_layer(shape, weights, groups, index) for index in range(shape.layers)]
    draft_layer = build_draft_layer(shape, weights, groups) if shape.mtp else None
    return Decoder(weights, shape, groups, layers, draft_layer)
