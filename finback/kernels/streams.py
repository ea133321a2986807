"""Two independent pieces of a layer on two streams, each filling the other's idle time."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

A = TypeVar("A")
B = TypeVar("B")


@cache
def _second_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def side_by_side(like: Tensor, first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
    """Neither may communicate. Only one may have dense products, whose splits share counters."""
    if not like.is_cuda:
        return first(), second()
    main, other = torch.cuda.current_stream(), _second_stream()
    other.wait_stream(main)
    with torch.cuda.stream(other):
        b = second()
    a = first()
    main.wait_stream(other)
    return a, b
