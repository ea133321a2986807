"""Random weights, for `--load-format dummy`.

Embeddings dominate the residual, so routing uses every expert, as in a trained model.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from finback.kernels.quant.weight import E2M1, Kind, Weight
from finback.weights.formats import Indices, Verbatim
from finback.weights.shards import Shard
from finback.weights.store import WeightStore

# The standard deviations of random codes.
INT4_STD = 4.64
FP4_STD = (sum(level**2 for level in E2M1) / len(E2M1)) ** 0.5
DISTINCT_HOST_ROWS = 2**16
UNIT_FP4_SCALES = 0xB0B0B0B0B0B0B0B0 - 2**64


def randomize(weight: Weight, std: float, generator: torch.Generator) -> None:
    """For a quantised weight."""
    data, scales, *fp4_group_scales = weight.tensors
    if not weight.is_packed:
        data.copy_(torch.empty_like(data, dtype=torch.float16).normal_(generator=generator))
        scales.fill_(std)
        return
    data.random_(-(2**15), 2**15, generator=generator)
    if weight.kind == Kind.FP4:
        scales.fill_(std / FP4_STD)
        fp4_group_scales[0].fill_(UNIT_FP4_SCALES)
    else:  # zero points of 7 and 8 centre the codes
        scale_bits = int(torch.tensor(std / INT4_STD).half().view(torch.int16))
        scales.random_(7, 9, generator=generator).mul_(2**16).add_(scale_bits)


def _fill_host_table(table: Tensor, generator: torch.Generator) -> None:
    """Its rows repeat, as drawing all of them would take minutes. Its scales are 1."""
    shape = (min(len(table), DISTINCT_HOST_ROWS), table.shape[1])
    rows = torch.randn(shape, generator=generator, device=generator.device).cpu()
    if table.dtype == torch.float8_e8m0fnu:
        rows.fill_(1)
    rows = rows.to(table.dtype)
    for piece in table.split(len(rows)):
        piece.copy_(rows[: len(piece)])


def _std(shard: Shard) -> float:
    if "embed" in shard.name:
        return 1
    unit = shard.shape[-1] ** -0.5
    if shard.axis == 1:  # it writes to the residual
        return 0.2 * unit
    if shard.module.endswith(("q_proj", "q_b_proj")):  # so that attention is not uniform
        return 3 * unit
    return unit


def load_random(weights: WeightStore) -> Iterator[None]:
    """Yields once for each task."""
    generator = torch.Generator(weights.device).manual_seed(0)
    for task in weights.tasks:
        target = task.target
        if isinstance(target, Weight):
            randomize(target, _std(task.shard), generator)
        elif isinstance(task.format, Indices):
            target.random_(task.format.limit, generator=generator)
        elif isinstance(task.format, Verbatim):
            _fill_host_table(target, generator)
        elif target.ndim > 1:
            target.normal_(std=_std(task.shard), generator=generator)
        elif task.shard.name.endswith("bias"):
            target.normal_(0, 0.02, generator=generator)
        else:  # a norm's
            target.normal_(1, 0.1, generator=generator)
        yield
