"""Where a replica's ranks meet to form their process groups."""

import os

import torch
import torch.distributed as dist

from finback.engine import network
from finback.engine.processes import Placement
from finback.models.parallel import ALONE, PATIENCE, Groups


def join_ranks(place: Placement, process: int, device: torch.device) -> Groups:
    split = place.options.split
    if split.tp == 1:
        return ALONE
    replica, rank = divmod(process, split.tp)
    for library in ("GLOO", "NCCL"):
        interface = network.interface_of(place.host) if place.host else "lo"
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface)
    store: dist.Store
    if place.store:
        listener = None if rank else place.store_socket
        store = dist.TCPStore(*place.store, split.tp, not rank, PATIENCE, master_listen_fd=listener)
    else:  # no other machine can reach a file
        store = dist.FileStore(f"{place.folder}/group{replica}", split.tp)
    return Groups.join(split, rank, device, store)
