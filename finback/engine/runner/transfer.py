"""Copies between host and device that the host does not wait for."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from finback.arrays import Array, cdiv
from finback.engine.step import Logprobs, StepOutput
from finback.kernels.attention.packing import ALIGNMENT

Views = TypeVar("Views")


def _words(array: Array) -> int:
    return cdiv(array.size, ALIGNMENT) * ALIGNMENT


def pinned_words(device: torch.device, words: int) -> Tensor:
    """The pinned allocator does not reuse this block until the copy from it has finished."""
    return torch.empty(words, dtype=torch.int32, pin_memory=device.type == "cuda")


def _pack(device: torch.device, arrays: Sequence[Array]) -> Tensor:
    """The arrays end to end on the host, as int32 or float32."""
    packed = pinned_words(device, sum(map(_words, arrays)))
    words = packed.numpy()
    start = 0
    for array in arrays:
        typed = words.view(np.float32) if array.dtype.kind == "f" else words
        typed[start : start + array.size] = array.ravel()
        start += _words(array)
    return packed


def _unpack(packed: Tensor, arrays: Sequence[Array]) -> list[Tensor]:
    """Views of where `_pack` puts arrays like these."""
    sizes = list(map(_words, arrays))
    views = []
    for words, array in zip(packed[: sum(sizes)].split(sizes), arrays, strict=True):
        typed = words.view(torch.float32) if array.dtype.kind == "f" else words
        views.append(typed[: array.size].view(array.shape))
    return views


def upload(device: torch.device, *arrays: Array) -> list[Tensor]:
    """New int32 or float32 tensors with the arrays' values, in one transfer."""
    return _unpack(_pack(device, arrays).to(device, non_blocking=True), arrays)


class StaticInputs(Generic[Views]):
    """Arrays that graphs read, so each padded size finds them at fixed addresses.

    `padding(size)` makes the arrays for a size, filled with what unused entries should hold.
    """

    def __init__(
        self,
        record: Callable[..., Views],
        padding: Callable[[int], Sequence[Array]],
        max_size: int,
        device: torch.device,
    ) -> None:
        self._padding = padding
        self._buffer = _pack(device, padding(max_size)).to(device)
        self.views = cache(lambda size: record(*_unpack(self._buffer, padding(size))))

    def load(self, size: int, arrays: Sequence[Array]) -> None:
        """Any that are left off the end hold only padding."""
        padded = self._padding(size)
        for target, values in zip(padded, arrays, strict=False):
            target[: len(values)] = values
        packed = _pack(self._buffer.device, padded)
        self._buffer[: len(packed)].copy_(packed, non_blocking=True)


class LogprobTensors(NamedTuple):
    """`Logprobs`, on the device."""

    values: Tensor
    top_tokens: Tensor
    top_values: Tensor


def _download(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True, copy=True)


class PendingOutput:
    """A `StepOutput` on its way to the host."""

    def __init__(
        self,
        tokens: Tensor,
        logprobs: LogprobTensors | None,
        prompt_logprobs: LogprobTensors | None,
        num_accepted: Tensor | None,
        drafts: Tensor | None,
    ) -> None:
        self._tokens = _download(tokens)
        self._logprobs = [_download(each) for each in logprobs or ()]
        self._prompt_logprobs = [_download(each) for each in prompt_logprobs or ()]
        self._num_accepted = None if num_accepted is None else _download(num_accepted)
        self._drafts = None if drafts is None else _download(drafts)
        self._copied = torch.cuda.current_stream().record_event() if tokens.is_cuda else None

    def result(self) -> StepOutput:
        """This is the one place where a step waits for the device."""
        if self._copied:
            self._copied.synchronize()

        def logprobs(tensors: list[Tensor]) -> Logprobs | None:
            return Logprobs(*(each.numpy() for each in tensors)) if tensors else None

        return StepOutput(
            tokens=self._tokens.numpy(),
            logprobs=logprobs(self._logprobs),
            prompt_logprobs=logprobs(self._prompt_logprobs),
            num_accepted=None if self._num_accepted is None else self._num_accepted.numpy(),
            drafts=None if self._drafts is None else self._drafts.numpy(),
        )
