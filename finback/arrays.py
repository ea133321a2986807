"""Ragged NumPy arrays: runs of several lengths, laid end to end."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Count = TypeVar("Count", int, Array)
NOTHING = np.zeros(0, int)


def starts_of(lengths: Array) -> Array:
    """Where each run begins."""
    return lengths.cumsum() - lengths


def running_totals(values: Array) -> Array:
    """The prefix sums of integers, from 0 to their total: one more than there are values."""
    totals = np.zeros(len(values) + 1, int)
    values.cumsum(out=totals[1:])
    return totals


def ragged_range(firsts: Array | int, lengths: Array) -> Array:
    """range(first, first + length) for each run."""
    offsets = (firsts - starts_of(lengths)).repeat(lengths)
    return offsets + np.arange(len(offsets))


def cdiv(numerator: Count, denominator: int) -> Count:
    """Division that rounds up."""
    return -(-numerator // denominator)
