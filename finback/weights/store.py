"""Allocating a rank's weights, and noting which part of which stored weight fills each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finback.config import Quantization, StartupError
from finback.distributed.groups import Group
from finback.kernels.quant.weight import Weight
from finback.weights.formats import Format, Fp8OnLoad, format_of
from finback.weights.shards import Shard


class LoadTask(NamedTuple):
    """A part goes to the rows of `whole` from `first` on. A tensor gets its plain value."""

    part: Shard
    format: Format
    whole: Tensor | Weight
    first: int

    @property
    def target(self) -> Tensor | Weight:
        if isinstance(self.whole, Weight):
            return self.whole.slice(self.first, self.part.size[0])
        return self.whole[self.first :][: self.part.size[0]]


@dataclass
class WeightStore:
    device: torch.device
    dtype: torch.dtype
    quantization: Quantization | None = None
    names: Mapping[str, Any] | None = None  # of the checkpoint's tensors, each with its shard
    group: Group = field(default_factory=Group)
    fills: list[LoadTask] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    forms: list[object] = field(default_factory=list)

    def take_forms(self) -> tuple[object, ...]:
        """The formats and sizes of the matrices since the last call."""
        forms, self.forms[:] = tuple(self.forms), []
        return forms

    def over(self, group: Group) -> "WeightStore":
        """The same store, for a layer that this group splits."""
        return replace(self, group=group)

    def rows(self, name: str, rows: int, columns: int) -> Shard:
        """This rank's share of a projection's outputs."""
        return Shard.whole(f"{name}.weight", rows, columns).split(self.group.size, self.group.rank)

    def columns(self, name: str, rows: int, columns: int) -> Shard:
        """This rank's share of a projection's inputs."""
        part = Shard(f"{name}.weight", (rows, columns), 1, 0, columns)
        return part.split(self.group.size, self.group.rank)

    def format(self, part: Shard) -> Format:
        return format_of(part.module, self.quantization, self.names)

    def stack(self, *parts: Shard, dtype: torch.dtype | None = None) -> Tensor:
        """One tensor that holds the rows of each part in turn. No format quantises them."""
        size = (sum(part.size[0] for part in parts), *parts[0].size[1:])
        tensor = self._empty(*size, dtype=dtype or self.dtype)
        self._note(parts, Format(), tensor)
        return tensor

    def dequantised(self, part: Shard) -> Tensor:
        tensor, stored = self._empty(*part.size, dtype=self.dtype), self.format(part)
        self._note((part,), Format() if isinstance(stored, Fp8OnLoad) else stored, tensor)
        return tensor

    def matrix(self, *parts: Shard) -> Weight:
        """The rows of each part in turn, in the checkpoint's format."""
        stored = self.format(parts[0])
        if other := next((part for part in parts if self.format(part) != stored), None):
            raise StartupError(f"{parts[0].module} and {other.module} must have the same format")
        heights, empty = [part.size[0] for part in parts], partial(self._empty, dtype=self.dtype)
        matrix = stored.allocate(heights, parts[0].size[1], empty)
        self.forms.append((stored, matrix.rows, matrix.depth))
        self._note(parts, stored, matrix.data if stored == Format() else matrix)
        return matrix

    def _empty(self, *size: int, dtype: torch.dtype) -> Tensor:
        self.tensors.append(torch.empty(size, dtype=dtype, device=self.device))
        return self.tensors[-1]

    def _note(self, parts: tuple[Shard, ...], stored: Format, whole: Tensor | Weight) -> None:
        firsts = accumulate((part.size[0] for part in parts), initial=0)
        self.fills += (
            LoadTask(p, stored, whole, first) for p, first in zip(parts, firsts, strict=False)
        )

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)
