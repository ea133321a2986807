"""One rank's `Costs`, from building a few of its layers with no memory behind them."""

from dataclasses import astuple, replace

import torch

from finback.config import ModelConfig, ParallelConfig
from finback.config.roofline import Costs
from finback.distributed.groups import Groups
from finback.kernels.quant.weight import FP8, Weight
from finback.models import build_model
from finback.weights.store import WeightStore


def _of_layers(
    shape: ModelConfig, split: ParallelConfig, dtype: torch.dtype, cache: torch.dtype
) -> Costs:
    weights = WeightStore(torch.device("meta"), dtype, shape.quantization)
    heads = build_model(shape, weights, Groups.apart(split)).heads
    share = shape.moe.routing.top_k / shape.moe.routing.experts if shape.moe else 0
    sizes, flops, head = [0.0, 0.0], [0.0, 0.0], 0.0
    for fill in weights.fills:
        name, target = fill.part.name, fill.target
        tensors = target.tensors if isinstance(target, Weight) else [target]
        routed, work = ".experts." in name, 2 * fill.part.size[0] * fill.part.size[-1]
        if name == ("model.embed_tokens.weight" if shape.tied else "lm_head.weight"):
            head = work
        elif "embed_tokens" in name:
            continue
        elif len(fill.part.shape) == 2:
            # An MLP serves the tokens of every attention group.
            uses = (share if routed else 1) * (split.groups if ".mlp." in name else 1)
            flops[tensors[0].dtype == FP8] += uses * work
        sizes[routed] += sum(tensor.nbytes for tensor in tensors)
    pair = heads.query * (heads.expanded + shape.rotary if heads.expanded else 2 * heads.width)
    kv = heads.cached_tensors * heads.kv * heads.width * cache.itemsize
    per_token = (2 * pair * shape.layers, kv * shape.layers)
    any_group = 1 - (1 - share) ** split.groups
    return Costs(
        weights.nbytes, sizes[0], sizes[1], flops[0], flops[1], head, *per_token, any_group
    )


def rank_costs(
    shape: ModelConfig, split: ParallelConfig, dtype: torch.dtype, cache: torch.dtype | None = None
) -> Costs:
    """All layers after the dense ones are taken to be like the second of them."""
    few = (shape.moe.first_layer if shape.moe else 0) + 1
    first, second = (
        astuple(_of_layers(replace(shape, layers=layers), split, dtype, cache or dtype))
        for layers in (min(few, shape.layers), few + 1)
    )
    more = max(shape.layers - few, 0)
    return Costs(*(a + (b - a) * more for a, b in zip(first, second, strict=True)))
