"""Named int32 arrays at fixed places in one buffer, so that one copy takes them to the device."""

import math
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from finback.arrays import Array, cdiv

ALIGNMENT = 4  # elements: kernels are compiled for pointers that are multiples of 16 bytes

Arrays = dict[str, Array | int]


class Packing:
    """Where each array lies, given its largest shape. They reach from `start` to `end`."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], start: int = 0) -> None:
        self._shapes = shapes
        self.offsets: dict[str, int] = {}
        self.end = start
        for name, shape in shapes.items():
            self.offsets[name] = self.end
            self.end += cdiv(math.prod(shape), ALIGNMENT) * ALIGNMENT

    def write(self, buffer: Array, arrays: Arrays) -> None:
        """What lies past the end of a short array is left as it was."""
        for name, array in arrays.items():
            start = self.offsets[name]
            values = np.asarray(array).ravel()
            buffer[start : start + len(values)] = values

    def view(self, buffer: Tensor) -> dict[str, Tensor]:
        return {
            name: buffer[self.offsets[name] :][: math.prod(shape)].view(shape)
            for name, shape in self._shapes.items()
        }
