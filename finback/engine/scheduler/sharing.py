"""Working once on what the choices of one request share, such as their prompt."""

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from finback.arrays import Array

T = TypeVar("T")


class SharedArray(Generic[T]):
    """Converts an object to a read-only array, and gives that again while the object is the same.

    Choices arrive in a run, so remembering one object is enough, and keeps little alive.
    """

    def __init__(self, convert: Callable[[T], Array]) -> None:
        self._convert = convert
        self._source: T | None = None
        self._array: Array = np.zeros(0)

    def __call__(self, source: T) -> Array:
        if source is not self._source:
            self._array = self._convert(source)
            self._array.flags.writeable = False
            self._source = source
        return self._array
