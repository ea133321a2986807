"""Filling a rank's weights from safetensors files. It reads only its own slices."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from finback.config import ModelConfig, StartupError, read_json
from finback.kernels.quant.weight import Weight
from finback.weights.formats import Format
from finback.weights.shards import Stored
from finback.weights.store import LoadTask, WeightStore

READERS = 8
PIECE_BYTES = 16 * 2**20  # bounds the pinned memory that a reader holds
# Published checkpoints also hold rope's frequencies, and scales that finback does without.
UNUSED_ENDINGS = (".inv_freq", ".input_scale", ".k_scale", ".v_scale", ".kv_scale")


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


def open_checkpoint(folder: Path, files: ExitStack) -> dict[str, Any]:
    """The shard that holds each tensor."""
    tensors: dict[str, Any] = {}
    for path in _shard_paths(folder):
        try:
            shard = files.enter_context(safe_open(path, "pt"))
        except (OSError, SafetensorError) as error:
            raise StartupError(f"the shard {path} is missing or damaged: {error}") from error
        for name in shard.keys():  # noqa: SIM118 (a shard is not iterable)
            if name in tensors:
                raise StartupError(f"{name} is stored twice, the second time in {path}")
            tensors[name] = shard
    return tensors


def _is_unused(name: str, config: ModelConfig, expert_parallel: bool) -> bool:
    """Other ranks' experts, a draft layer and a tied head may be there too."""
    names = config.tensor_names
    layer = names.layer_of(name)
    past_the_end = layer is not None and layer >= len(config.layers)
    tied = config.tie_word_embeddings and name == names.head
    expert = names.expert_of(name)
    elsewhere = (
        expert_parallel
        and expert is not None
        and any(expert < routing.num_experts for routing in config.routings)
    )
    return past_the_end or tied or elsewhere or name.endswith(UNUSED_ENDINGS)


def _check(
    shards: dict[str, Any], weights: WeightStore, config: ModelConfig, expert_parallel: bool
) -> None:
    wanted = {each.name: each for fill in weights.fills for each in fill.format.stored(fill.part)}
    for name, stored in wanted.items():
        if name not in shards:
            raise StartupError(f"the checkpoint lacks {name}")
        header = shards[name].get_slice(name)
        if (dtype := header.get_dtype()) not in stored.dtypes:
            raise StartupError(f"{name} is stored as {dtype}, not {' or '.join(stored.dtypes)}")
        if (found := tuple(header.get_shape())) not in stored.shapes:
            implied = " or ".join(map(str, stored.shapes))
            raise StartupError(f"{name} has shape {found}, but config.json implies {implied}")
    for name in sorted(shards.keys() - wanted.keys()):
        if not _is_unused(name, config, expert_parallel):
            raise StartupError(f"the checkpoint holds {name}, which config.json gives no place")


def _read(shards: dict[str, Any], stored: Stored) -> Tensor:
    shard = shards[stored.name]
    if not stored.where:
        return shard.get_tensor(stored.name).reshape(-1)
    return shard.get_slice(stored.name)[stored.where]


def _copy(source: Tensor, target: Tensor) -> Tensor:
    rows = max(PIECE_BYTES // (source.element_size() * math.prod(source.shape[1:])), 1)
    for piece, place in zip(source.split(rows), target.split(rows), strict=True):
        if place.is_cuda:  # threads fill pinned memory side by side; plain copies take turns
            piece = torch.empty(piece.shape, dtype=piece.dtype, pin_memory=True).copy_(piece)
        place.copy_(piece)
    return target


def _fill(shards: dict[str, Any], fill: LoadTask, device: torch.device) -> None:
    sources, target = [_read(shards, each) for each in fill.format.stored(fill.part)], fill.target
    if isinstance(target, Tensor) and fill.format == Format():
        _copy(sources[0], target)
        return
    moved = (_copy(each, each.new_empty(each.shape, device=device)) for each in sources)
    matrix = fill.format.convert(fill.part, *moved)
    if isinstance(target, Weight):
        target.copy_from(matrix)
    else:
        target.copy_(matrix.value(target.dtype))


def load_checkpoint(
    shards: dict[str, Any], weights: WeightStore, config: ModelConfig, expert_parallel: bool
) -> Iterator[None]:
    """Check the files against the model, then fill it. Yields once for each part.

    `expert_parallel` says that other ranks hold some of the experts.
    """
    _check(shards, weights, config, expert_parallel)
    with ThreadPoolExecutor(READERS) as pool:
        yield from pool.map(lambda fill: _fill(shards, fill, weights.device), weights.fills)
