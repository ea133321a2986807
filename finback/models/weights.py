"""Allocating a rank's weights, and noting which part of which stored tensor fills each."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from finback.models.parallel import Group


class Part(NamedTuple):
    """`length` rows or columns, from `start`, of the stored tensor with this name and shape."""

    name: str
    shape: tuple[int, ...]
    axis: int
    start: int
    length: int

    @staticmethod
    def whole(name: str, *shape: int) -> "Part":
        return Part(name, shape, 0, 0, shape[0])

    def split(self, pieces: int, index: int) -> "Part":
        length = self.length // pieces
        return self._replace(start=self.start + index * length, length=length)

    def bias(self) -> "Part":
        return self._replace(name=self.name.removesuffix("weight") + "bias", shape=self.shape[:1])


@dataclass
class Weights:
    device: torch.device
    dtype: torch.dtype
    group: Group = field(default_factory=Group)
    targets: list[tuple[Part, Tensor]] = field(default_factory=list)

    def rows(self, name: str, rows: int, columns: int) -> Part:
        """This rank's share of a projection's outputs."""
        return Part.whole(f"{name}.weight", rows, columns).split(self.group.size, self.group.rank)

    def columns(self, name: str, rows: int, columns: int) -> Part:
        """This rank's share of a projection's inputs."""
        part = Part(f"{name}.weight", (rows, columns), 1, 0, columns)
        return part.split(self.group.size, self.group.rank)

    def stack(self, *parts: Part, dtype: torch.dtype | None = None) -> Tensor:
        """One tensor that holds the rows of each part in turn."""
        shapes = [(*p.shape[: p.axis], p.length, *p.shape[p.axis + 1 :]) for p in parts]
        heights = [shape[0] for shape in shapes]
        size = (sum(heights), *shapes[0][1:])
        tensor = torch.empty(size, dtype=dtype or self.dtype, device=self.device)
        self.targets += zip(parts, tensor.split(heights), strict=True)
        return tensor

    @property
    def nbytes(self) -> int:
        return sum(target.nbytes for _, target in self.targets)
