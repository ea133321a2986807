"""torch's symmetric memory: a buffer on each GPU of a node, which all the others map."""

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

MAPPING_TIMEOUT = timedelta(minutes=1)


def allocate(words: int, device: torch.device) -> Tensor:
    """This rank's buffer of int32. It needs no other rank."""
    from torch.distributed import _symmetric_memory as symmetric

    return symmetric.empty(words, dtype=torch.int32, device=device)


def map_peers(own: Tensor, handle: Any) -> list[Tensor]:
    """Every rank's buffer, valid while `own` lives. The group's ranks must come here together."""
    from torch.distributed import _symmetric_memory as symmetric

    # Ranks meet in the store, where one that has failed would keep the others for hours.
    store = handle.get_group_store()
    timeout = store.timeout
    store.set_timeout(MAPPING_TIMEOUT)
    try:
        mapping = symmetric.rendezvous(own, handle.group_name)
    finally:
        store.set_timeout(timeout)
    # `buffer_ptrs` would give the starts of the pool's blocks, which need not be the tensors'.
    return [
        own if rank == mapping.rank else mapping.get_remote_tensor(rank, own.shape, own.dtype)
        for rank in range(mapping.world_size)
    ]
