"""The process group over which a trainer broadcasts weights to a server's ranks."""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

TRAINER_RANK = 0


class TrainerGroup:
    """One rank's end of it. The trainer hosts the group's store.

    It is a bare back end, of which torch's registry knows nothing. A registered one would be split
    off the replica's NCCL communicator, in which the trainer has no part.
    """

    def __init__(
        self,
        address: tuple[str, int],
        name: str,
        rank: int,
        size: int,
        device: torch.device,
        timeout: timedelta,
    ) -> None:
        """Waits for the others. Tensors arrive on `device`: by NCCL on a GPU, and else by gloo."""
        self._device = device
        self._timeout = timeout
        store: dist.Store = dist.TCPStore(*address, size, is_master=False, timeout=timeout)
        # The trainer's keys get the first prefix from its own code, and the others from torch.
        for prefix in (name, f"{name}/", f"{device.type}/"):
            store = dist.PrefixStore(prefix, store)
        self._backend: Any
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            self._backend = dist.ProcessGroupNCCL(store, rank, size, options)
        else:
            self._backend = dist.ProcessGroupGloo(store, rank, size, timeout)

    def receive(self, tensors: Iterable[tuple[tuple[int, ...], torch.dtype]]) -> Iterator[Tensor]:
        """A broadcast for each shape and dtype. One at a time, as little memory is free."""
        options = dist.BroadcastOptions()
        options.rootRank = TRAINER_RANK
        work = None
        for shape, dtype in tensors:
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
            buffer = tensor.view(torch.uint8) if dtype.itemsize == 1 else tensor  # gloo has no FP8
            work = self._backend.broadcast([buffer], options)
            work.wait()
            yield tensor
        if work:  # without a timeout NCCL only makes the stream wait, and the host sees no failure
            work.wait(self._timeout)

    def leave(self) -> None:
        """It does not wait for the trainer, which may be dead."""
        self._backend.abort()
