"""Allocating a rank's weights, and noting which shard of which stored weight fills each."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from finback.arrays import cdiv
from finback.config import Quantization, StartupError
from finback.distributed.groups import Group
from finback.kernels.quant.weight import Kind, Weight
from finback.weights.formats import Format, Fp8OnLoad, Indices, Verbatim, format_of
from finback.weights.host import NodeMemory
from finback.weights.shards import Shard
from finback.weights.source import Source

HOST_TASK_ROWS = 2**20  # so that a large table has many readers, and shows progress


class LoadTask(NamedTuple):
    """A shard goes to the rows of `whole` from `first_row` on. A tensor gets it dequantised."""

    shard: Shard
    format: Format
    whole: Tensor | Weight
    first_row: int

    @property
    def target(self) -> Tensor | Weight:
        rows = self.shard.size[0]
        if isinstance(self.whole, Weight):
            return self.whole.slice(self.first_row, rows)
        return self.whole[self.first_row : self.first_row + rows]


@dataclass
class WeightStore:
    """What layers ask for their weights. It gives empty memory, and keeps a task to fill it."""

    device: torch.device
    dtype: torch.dtype
    quantization: Quantization | None = None
    source: Source | None = None  # its tensors' names tell each module's format
    group: Group = field(default_factory=Group)  # the ranks that split the layer being built
    host: NodeMemory = field(default_factory=NodeMemory)
    tasks: list[LoadTask] = field(default_factory=list)
    _tensors: list[Tensor] = field(default_factory=list)
    _gemms: list[object] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors)

    def split_among(self, group: Group) -> "WeightStore":
        """The same store, for a layer that this group splits."""
        return replace(self, group=group)

    def column_parallel(
        self, module: str, out_features: int, in_features: int, block: int = 1
    ) -> Shard:
        """This rank's share of a projection's outputs."""
        whole = Shard.whole(f"{module}.weight", out_features, in_features)
        return whole.split(self.group.size, self.group.rank, block)

    def row_parallel(
        self, module: str, out_features: int, in_features: int, block: int = 1
    ) -> Shard:
        """This rank's share of a projection's inputs. Its result is a partial sum."""
        shape = (out_features, in_features)
        whole = Shard(f"{module}.weight", shape, axis=1, start=0, length=in_features)
        return whole.split(self.group.size, self.group.rank, block)

    def block_of(self, module: str) -> int:
        """How many of the module's inputs must stay on one rank."""
        return self.quantization.block_of(module) if self.quantization else 1

    def format(self, shard: Shard) -> Format:
        return format_of(shard, self.quantization, self.source)

    def tensor(self, *shards: Shard, dtype: torch.dtype | None = None) -> Tensor:
        """The rows of each shard in turn. No format quantises them."""
        rows = sum(shard.size[0] for shard in shards)
        tensor = self._empty(rows, *shards[0].size[1:], dtype=dtype or self.dtype)
        self._add_tasks(shards, Format(), tensor)
        return tensor

    def indices(self, shard: Shard, limit: int) -> Tensor:
        """A table of integers below `limit`, in int32."""
        tensor = self._empty(*shard.size, dtype=torch.int32)
        self._add_tasks([shard], Indices(limit), tensor)
        return tensor

    def host_table(self, whole: Shard, dtype: torch.dtype, stored_as: tuple[str, ...]) -> Tensor:
        """In the node's memory, where kernels read it. It is no part of `nbytes`."""
        table = self.host.allocate(whole.shape, dtype, self.device)
        own = whole.split(self.host.ranks, self.host.rank)
        pieces = cdiv(own.length, HOST_TASK_ROWS)
        shards = [own.split(pieces, index) for index in range(pieces)]
        self._add_tasks(shards, Verbatim(stored_as), table[own.start :])
        return table

    def bias(self, *shards: Shard) -> Tensor:
        """The biases of these shards of weights, in turn. It is zero where another rank adds it."""
        tensor = self._empty(sum(shard.size[0] for shard in shards), dtype=self.dtype).zero_()
        first_row = 0
        for shard in shards:
            own = shard.bias()
            offset = own.start if shard.axis == 1 else 0
            self._add_tasks([own], Format(), tensor[first_row + offset :])
            first_row += shard.size[0]
        return tensor

    def optional_scalar(self, *names: str) -> Tensor | None:
        """The first of these one-element tensors that the checkpoint has, in float32."""
        name = next((name for name in names if name in (self.source or ())), None)
        self._gemms.append(name is None)  # a kernel that reads it is compiled apart
        return self.tensor(Shard.whole(name, 1), dtype=torch.float32) if name else None

    def dequantized(self, shard: Shard) -> Tensor:
        """A weight in the model's dtype, however it is stored."""
        tensor = self._empty(*shard.size, dtype=self.dtype)
        stored_as = self.format(shard)
        self._add_tasks(
            [shard], Format() if isinstance(stored_as, Fp8OnLoad) else stored_as, tensor
        )
        return tensor

    def weight(self, *shards: Shard) -> Weight:
        """The rows of each shard in turn, in the checkpoint's format."""
        stored_as = self.format(shards[0])
        if other := next((shard for shard in shards if self.format(shard) != stored_as), None):
            raise StartupError(f"{shards[0].module} and {other.module} must have the same format")
        heights = [shard.size[0] for shard in shards]
        empty = partial(self._empty, dtype=self.dtype)
        weight = stored_as.allocate(heights, shards[0].size[1], empty)
        self._gemms.append((stored_as, weight.rows, weight.k))
        self._add_tasks(shards, stored_as, weight.data if weight.kind == Kind.PLAIN else weight)
        return weight

    def take_gemms(self) -> tuple[object, ...]:
        """The formats and sizes of each `weight` since the last call, and which scalars exist."""
        gemms = tuple(self._gemms)
        self._gemms.clear()
        return gemms

    def _empty(self, *size: int, dtype: torch.dtype) -> Tensor:
        self._tensors.append(torch.empty(size, dtype=dtype, device=self.device))
        return self._tensors[-1]

    def _add_tasks(
        self, shards: Sequence[Shard], stored_as: Format, whole: Tensor | Weight
    ) -> None:
        first_row = 0
        for shard in shards:
            self.tasks.append(LoadTask(shard, stored_as, whole, first_row))
            first_row += shard.size[0]
