"""Copies between host and device that the host does not wait for."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finback.arrays import Array
from finback.engine.step import Logprobs, StepOutput


def _words(array: Array) -> int:
    return -(-array.size // 4) * 4  # kernels want 16-byte alignment


def views_like(buffer: Tensor, *arrays: Array) -> list[Tensor]:
    """Where `upload` puts these arrays in an int32 buffer."""
    sizes = list(map(_words, arrays))
    return [
        (piece.view(torch.float32) if a.dtype.kind == "f" else piece)[: a.size].view(a.shape)
        for piece, a in zip(buffer[: sum(sizes)].split(sizes), arrays, strict=True)
    ]


def staging(device: torch.device, words: int) -> Tensor:
    """The pinned allocator does not reuse this block until the copy from it has finished."""
    return torch.empty(words, dtype=torch.int32, pin_memory=device.type == "cuda")


def stage(device: torch.device, *arrays: Array) -> Tensor:
    host = staging(device, sum(map(_words, arrays)))
    words, start = host.numpy(), 0
    for array in arrays:
        typed = words.view(np.float32) if array.dtype.kind == "f" else words
        typed[start : start + array.size] = array.ravel()
        start += _words(array)
    return host


def upload(device: torch.device, *arrays: Array) -> list[Tensor]:
    """Int32 or float32 copies of the arrays, in one transfer."""
    return views_like(stage(device, *arrays).to(device, non_blocking=True), *arrays)


class Pending(NamedTuple):
    """A draw's results, on their way to the host."""

    groups: list[list[Tensor]]
    copied: torch.cuda.Event | None

    @staticmethod
    def of(tokens: Tensor, *rest: list[Tensor]) -> "Pending":
        """Then the logprobs, the prompt's logprobs, and the results of drafting."""
        groups = [[t.to("cpu", non_blocking=True, copy=True) for t in g] for g in ([tokens], *rest)]
        copied = torch.cuda.current_stream().record_event() if tokens.is_cuda else None
        return Pending(groups, copied)

    def result(self) -> StepOutput:
        if self.copied:
            self.copied.synchronize()
        (tokens,), *found, drafting = ([tensor.numpy() for tensor in g] for g in self.groups)
        logprobs, scores = (Logprobs(*group) if group else None for group in found)
        return StepOutput(tokens, logprobs, scores, *drafting)
