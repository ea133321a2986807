"""Independent pieces of a step on two CUDA streams, each filling the other's idle time."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

A = TypeVar("A")
B = TypeVar("B")


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def on_side_stream(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.current_stream() == _side_stream()


def on_two_streams(
    device: torch.device, first: Callable[[], A], second: Callable[[], B]
) -> tuple[A, B]:
    """Neither may communicate."""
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


@cache
def _background_stream() -> torch.cuda.Stream:
    """Not the side stream, where every layer's work would queue behind a long task."""
    return torch.cuda.Stream()


def in_background(device: torch.device, task: Callable[[], None]) -> Callable[[], None]:
    """Start a task, and return what makes later kernels wait for it. The host never waits.

    The caller must hold the task's tensors until then, or their memory could be reused.
    """
    if device.type != "cuda":
        task()
        return lambda: None
    background = _background_stream()
    background.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(background):
        task()
    done = background.record_event()
    return lambda: torch.cuda.current_stream().wait_event(done)
