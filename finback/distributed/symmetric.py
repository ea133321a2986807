"""All-reduce through torch's symmetric memory, in which GPUs read each other's buffers."""

import logging
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

log = logging.getLogger(__name__)

BUFFER_BYTES = 32 * 2**20  # larger sums go to NCCL
SIZES = (2, 4, 8)  # of the groups that torch's kernels are specialised for


class SymmetricAllReduce:
    """One buffer that every rank maps. It uses NVLink's multicast where there is one."""

    def __init__(self, handle: Any, device: torch.device) -> None:
        from torch.distributed import _symmetric_memory as symmetric

        self._name = handle.group_name
        self._buffer = symmetric.empty(BUFFER_BYTES // 2, dtype=torch.bfloat16, device=device)
        multicast = symmetric.rendezvous(self._buffer, self._name).multicast_ptr
        kernels = torch.ops.symm_mem
        self._reduce = kernels.multimem_all_reduce_ if multicast else kernels.two_shot_all_reduce_

    def takes(self, x: Tensor) -> bool:
        return x.dtype == torch.bfloat16 and x.nbytes <= BUFFER_BYTES and x.nbytes % 16 == 0

    def __call__(self, x: Tensor) -> Tensor:
        """The result lies in the buffer, and must be read before the next sum."""
        shared = self._buffer[: x.numel()].view(x.shape).copy_(x)
        return self._reduce(shared, "sum", self._name)


def symmetric_all_reduce(
    handle: Any, device: torch.device, dtype: torch.dtype
) -> SymmetricAllReduce | None:
    """None, with a line in the log, unless every rank can use it."""
    found = None
    cause = "it needs bfloat16 on 2, 4 or 8 GPUs of one node"
    if handle and device.type == "cuda" and dtype == torch.bfloat16 and handle.size() in SIZES:
        try:
            found = SymmetricAllReduce(handle, device)
            cause = "another rank cannot use it"
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
        everywhere = torch.tensor(int(found is not None), device=device)
        dist.all_reduce(everywhere, dist.ReduceOp.MIN, group=handle)
        if everywhere:
            return found
    log.warning("--enable-symm-mem: using the ordinary all-reduce, as %s", cause)
    return None
