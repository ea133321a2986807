"""Random weights, for `--load-format dummy`.

Embeddings dominate the residual, so routing uses every expert, as in a trained model.
"""

from collections.abc import Iterator

import torch

from finback.kernels.quant.weight import E2M1, Kind, Weight
from finback.weights.shards import Shard
from finback.weights.store import WeightStore

INT4_SPREAD, FP4_SPREAD = 4.64, (sum(level**2 for level in E2M1) / len(E2M1)) ** 0.5
UNIT_FP4_SCALES = 0xB0B0B0B0B0B0B0B0 - 2**64


def randomise(matrix: Weight, std: float, generator: torch.Generator) -> None:
    data, factors = matrix.data, matrix.tensors[1]
    if matrix.kind < Kind.INT4:
        data.copy_(torch.empty_like(data, dtype=torch.float16).normal_(generator=generator))
        factors.fill_(std)
        return
    data.random_(-(2**15), 2**15, generator=generator)
    if matrix.kind == Kind.FP4:
        factors.fill_(std / FP4_SPREAD)
        matrix.tensors[2].fill_(UNIT_FP4_SCALES)
    else:  # zero points of 7 and 8 centre the codes
        step = int(torch.tensor(std / INT4_SPREAD).half().view(torch.int16))
        factors.random_(7, 9, generator=generator).mul_(2**16).add_(step)


def _spread(part: Shard) -> float:
    if "embed" in part.name:
        return 1
    writes_residual, asks = part.axis == 1, part.module.endswith(("q_proj", "q_b_proj"))
    return part.shape[-1] ** -0.5 * (0.2 if writes_residual else 3 if asks else 1)


def load_random(weights: WeightStore) -> Iterator[None]:
    generator = torch.Generator(weights.device).manual_seed(0)
    for fill in weights.fills:
        part, target = fill.part, fill.target
        std = _spread(part)
        if isinstance(target, Weight):
            randomise(target, std, generator)
        elif target.ndim == 1:
            mean, std = (0, 0.02) if part.name.endswith("bias") else (1, 0.1)
            target.normal_(mean, std, generator=generator)
        else:
            target.normal_(std=std, generator=generator)
        yield
