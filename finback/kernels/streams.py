"""Two independent pieces of a layer on two CUDA streams, each filling the other's idle time."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

A = TypeVar("A")
B = TypeVar("B")


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def on_two_streams(
    device: torch.device, first: Callable[[], A], second: Callable[[], B]
) -> tuple[A, B]:
    """Neither may communicate. Only one may have dense GEMMs, as split-K shares its counters."""
    if device.type != "cuda":
        return first(), second()
    main = torch.cuda.current_stream()
    side = _side_stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        b = second()
    a = first()
    main.wait_stream(side)
    return a, b
