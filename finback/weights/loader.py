"""Filling a rank's weights in place from a `Source`. A rank reads only its own slices."""

import math
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from finback.config import ModelConfig, StartupError
from finback.kernels.quant.weight import Weight
from finback.weights.formats import Format, Verbatim
from finback.weights.shards import StoredSlice
from finback.weights.source import Source, SourceTensor
from finback.weights.store import LoadTask

READERS = 8
PIECE_BYTES = 16 * 2**20  # bounds the pinned memory that a reader holds
KV_SCALE_ENDINGS = (".k_scale", ".v_scale", ".kv_scale")
# Published checkpoints also hold rope's frequencies, shapes, and scales that may go unread.
UNUSED_ENDINGS = (".inv_freq", ".weight_shape", ".input_scale", ".q_scale", *KV_SCALE_ENDINGS)


def is_unused(name: str, config: ModelConfig, expert_parallel: bool) -> bool:
    """Other ranks' experts, an MTP layer and a tied head may be there too."""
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
    endings = UNUSED_ENDINGS + names.unused_endings
    skipped = name.startswith(names.unused_prefixes) or name.endswith(endings)
    return past_the_end or tied or elsewhere or skipped


def _check_has_no_effect(name: str, tensor: SourceTensor, config: ModelConfig) -> None:
    """GPTQ's exporters store each input's group, and zeros for a bias that the model lacks."""
    if config.quantization and name.endswith((".g_idx", ".weight_g_idx")):
        groups = tensor.read(()).flatten()
        if (groups != torch.arange(len(groups)) // config.quantization.group_size).any():
            raise StartupError(
                f"{name} reorders the inputs (act-order), which is not supported: "
                "use an export with neither desc_act nor actorder=group"
            )
    elif not name.endswith(".bias") or tensor.read(()).any():
        raise StartupError(f"the checkpoint holds {name}, which config.json gives no place")


def check_tensor(stored: StoredSlice, shape: tuple[int, ...], dtype: str) -> None:
    if dtype not in stored.dtypes:
        raise StartupError(f"{stored.name} is stored as {dtype}, not {' or '.join(stored.dtypes)}")
    if shape not in stored.shapes:
        implied = " or ".join(map(str, stored.shapes))
        raise StartupError(f"{stored.name} has shape {shape}, but config.json implies {implied}")


def check_source(
    source: Source, tasks: Collection[LoadTask], config: ModelConfig, expert_parallel: bool
) -> None:
    """Refuse a source that does not match the model. With `expert_parallel` it has more experts."""
    wanted = {each.name: each for task in tasks for each in task.format.stored(task.shard)}
    for name, stored in wanted.items():
        if name not in source:
            raise StartupError(f"the checkpoint lacks {name}")
        check_tensor(stored, source[name].shape, source[name].dtype)
    for name in sorted(source.keys() - wanted.keys()):
        if not is_unused(name, config, expert_parallel):
            _check_has_no_effect(name, source[name], config)


def _read(source: Source, stored: StoredSlice) -> Tensor:
    tensor = source[stored.name].read(stored.where)
    return tensor if stored.where else tensor.reshape(-1)


def _copy(values: Tensor, target: Tensor) -> Tensor:
    if values.is_cuda:
        return target.copy_(values)
    row_bytes = values.element_size() * math.prod(values.shape[1:])
    rows = max(PIECE_BYTES // row_bytes, 1)
    for piece, place in zip(values.split(rows), target.split(rows), strict=True):
        if place.is_cuda:  # threads fill pinned memory side by side; plain copies take turns
            piece = torch.empty(piece.shape, dtype=piece.dtype, pin_memory=True).copy_(piece)
        place.copy_(piece)
    return target


def fill(task: LoadTask, tensors: list[Tensor]) -> None:
    """From the slices that the task's format reads, in its order."""
    target = task.target
    if isinstance(target, Tensor) and type(task.format) in (Format, Verbatim):
        _copy(tensors[0], target.T if task.shard.is_transposed else target)
        return
    device = target.data.device
    on_device = (_copy(each, each.new_empty(each.shape, device=device)) for each in tensors)
    weight = task.format.convert(task.shard, *on_device)
    if isinstance(target, Weight):
        target.copy_from(weight)
    else:
        target.copy_(weight.dequantize(target.dtype))


def _run_task(source: Source, task: LoadTask) -> None:
    fill(task, [_read(source, each) for each in task.format.stored(task.shard)])


def load(source: Source, tasks: Collection[LoadTask]) -> Iterator[None]:
    """Run the tasks, and yield as each one ends."""
    with ThreadPoolExecutor(READERS) as pool:
        yield from pool.map(partial(_run_task, source), tasks)
