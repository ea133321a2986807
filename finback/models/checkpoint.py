"""Filling a rank's weights from safetensors files. It reads only its own slices."""

import math
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from finback.config import ModelShape, StartupError, read_json
from finback.models.weights import Part, Weights

READERS = 8
PIECE_BYTES = 16 * 2**20  # bounds the pinned memory that a reader holds
FLOAT_TYPES = ("BF16", "F16", "F32")


def _shard_paths(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        names = read_json(index).get("weight_map")
        if not isinstance(names, dict):
            raise StartupError(f"{index} lacks its weight_map")
        return [folder / name for name in sorted(set(names.values()))]
    single = folder / "model.safetensors"
    paths = [single] if single.exists() else sorted(folder.glob("[!.]*.safetensors"))
    if not paths:
        raise StartupError(f"{folder} holds no safetensors files")
    return paths


def _open_tensors(folder: Path, files: ExitStack) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for path in _shard_paths(folder):
        try:
            shard = files.enter_context(safe_open(path, "pt"))
        except (OSError, SafetensorError) as error:
            raise StartupError(f"the shard {path} is missing or damaged: {error}") from error
        for name in shard.keys():  # noqa: SIM118 (a shard is not iterable)
            if name in tensors:
                raise StartupError(f"{name} is stored twice, the second time in {path}")
            tensors[name] = shard.get_slice(name)
    return tensors


def _is_unused(name: str, shape: ModelShape) -> bool:
    """Published checkpoints also hold a draft layer, rope's frequencies, or a tied head."""
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    past_the_end = layer is not None and int(layer[1]) >= shape.layers
    return past_the_end or name.endswith("inv_freq") or (shape.tied and name == "lm_head.weight")


def _check(tensors: dict[str, Any], weights: Weights, shape: ModelShape) -> None:
    wanted = {part.name: part.shape for part, _ in weights.targets}
    for name, size in wanted.items():
        if name not in tensors:
            raise StartupError(f"the checkpoint lacks {name}")
        if (found := tuple(tensors[name].get_shape())) != size:
            raise StartupError(f"{name} has shape {found}, but config.json implies {size}")
        if (dtype := tensors[name].get_dtype()) not in FLOAT_TYPES:
            raise StartupError(f"{name} is stored as {dtype}, which finback cannot load")
    for name in sorted(tensors.keys() - wanted.keys()):
        if not _is_unused(name, shape):
            raise StartupError(f"the checkpoint holds {name}, which config.json gives no place")


def _copy(stored: Any, part: Part, target: Tensor) -> int:
    source = stored[(*[slice(None)] * part.axis, slice(part.start, part.start + part.length))]
    rows = max(PIECE_BYTES // (source.element_size() * math.prod(source.shape[1:])), 1)
    for piece, place in zip(source.split(rows), target.split(rows), strict=True):
        if place.is_cuda:  # threads fill pinned memory side by side; plain copies take turns
            piece = torch.empty(piece.shape, dtype=piece.dtype, pin_memory=True).copy_(piece)
        place.copy_(piece)
    return target.nbytes


def load_checkpoint(folder: Path, weights: Weights, shape: ModelShape) -> Iterator[int]:
    """Check the files against the model, then fill it. Yields byte counts as they land."""
    with ExitStack() as files:
        tensors = _open_tensors(folder, files)
        _check(tensors, weights, shape)
        with ThreadPoolExecutor(READERS) as pool:
            yield from pool.map(lambda job: _copy(tensors[job[0].name], *job), weights.targets)


def load_random(weights: Weights) -> Iterator[int]:
    """Random weights whose embeddings dominate the residual, so routing uses every expert."""
    generator = torch.Generator(weights.device).manual_seed(0)
    for part, target in weights.targets:
        if part.name.endswith("bias"):
            target.zero_()
        elif target.ndim == 1:
            target.fill_(1)
        else:
            writes_residual = part.axis == 1
            std = 1 if "embed" in part.name else part.shape[1] ** -0.5
            target.normal_(std=std * (0.2 if writes_residual else 1), generator=generator)
        yield target.nbytes
