"""Filling a rank's weights from whole tensors that arrive one by one, in any order."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from finback.config import ModelConfig, StartupError
from finback.weights.loader import KV_SCALE_ENDINGS, check_tensor, fill, is_unused
from finback.weights.shards import StoredSlice
from finback.weights.store import LoadTask


class Arrivals:
    """Runs each load task once all of its tensors are there, and knows which are still owed.

    A round begins with the first tensor that the model cannot do without, and ends with the last.
    In between, the weights are a mixture of old and new.
    """

    def __init__(
        self, tasks: Sequence[LoadTask], config: ModelConfig, expert_parallel: bool
    ) -> None:
        self._tasks = tasks
        self._config = config
        self._expert_parallel = expert_parallel
        self._stored = [task.format.stored(task.shard) for task in tasks]
        self._readers = defaultdict[str, list[tuple[int, StoredSlice]]](list)  # tasks, by tensor
        for index, slices in enumerate(self._stored):
            for stored in slices:
                self._readers[stored.name].append((index, stored))
        self._required = {name for name in self._readers if not self._is_optional(name)}
        self._owed: set[str] = set()
        # By task, the slices that wait for the rest, as a quantised weight does for its scales.
        self._early: dict[int, dict[str, Tensor]] = {}

    def _is_optional(self, name: str) -> bool:
        """Trainers calibrate no KV scales, and many leave out the layers that only draft."""
        layer = self._config.tensor_names.layer_of(name)
        only_drafts = layer is not None and layer >= len(self._config.layers)
        return only_drafts or name.endswith(KV_SCALE_ENDINGS)

    def check(self, name: str, shape: tuple[int, ...], dtype: str) -> None:
        """Refuse a tensor before it arrives. `dtype` is as safetensors spells it."""
        if readers := self._readers.get(name):
            _, stored = readers[0]
            check_tensor(stored, shape, dtype)
        elif not is_unused(name, self._config, self._expert_parallel):
            raise StartupError(f"the model has no place for {name}")

    def add(self, name: str, tensor: Tensor) -> None:
        """It must have passed `check`."""
        if name in self._required:
            if not self._owed:
                self._owed = set(self._required)
            self._owed.discard(name)
        for index, stored in self._readers.get(name, ()):
            slices = self._early.setdefault(index, {})
            slices[name] = tensor[stored.where] if stored.where else tensor.reshape(-1)
            if len(slices) == len(self._stored[index]):
                del self._early[index]
                fill(self._tasks[index], [slices[each.name] for each in self._stored[index]])

    def offload(self) -> None:
        """Move what waits to the host. If all scales come last, that is as large as the model."""
        for slices in self._early.values():
            for name, values in slices.items():
                slices[name] = values.cpu()

    def lacking(self) -> str | None:
        """A tensor without which the model must not run."""
        halves = (
            stored.name
            for index, slices in self._early.items()
            for stored in self._stored[index]
            if stored.name not in slices
        )
        return min(self._owed, default=None) or next(halves, None)

    def restart(self) -> None:
        """Count nothing that has come so far, as another version follows."""
        self._owed = set(self._required)
        self._early.clear()

    def clear(self) -> None:
        """Every weight has been filled in another way."""
        self._owed.clear()
        self._early.clear()
