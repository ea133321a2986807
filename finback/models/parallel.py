"""The ranks that share a layer, and their collectives: NCCL on GPUs, gloo on CPUs."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1

    @staticmethod
    def join(rank: int, size: int, device: torch.device, meeting_place: Path) -> "Group":
        if size > 1:
            # A TCP store would listen on every interface, so ranks meet in a file.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            store = dist.FileStore(str(meeting_place), size)
            backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=gpu)
        return Group(rank, size)

    def sum(self, x: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(x)
        return x

    def gather_rows(self, x: Tensor) -> Tensor:
        return x

    def sum_rows(self, x: Tensor) -> Tensor:
        return x

    def gather_columns(self, x: Tensor) -> Tensor:
        if self.size == 1:
            return x
        shards = x.new_empty(self.size, *x.shape)
        dist.all_gather(list(shards), x)
        return shards.transpose(0, 1).flatten(1)

    def copy_from_first(self, x: Tensor) -> None:
        if self.size > 1:
            dist.broadcast(x, 0)

    def least(self, value: int, device: torch.device) -> int:
        found = torch.tensor(value, device=device)
        if self.size > 1:
            dist.all_reduce(found, dist.ReduceOp.MIN)
        return int(found)


class Groups(NamedTuple):
    all: Group = Group()
    attention: Group = Group()
    peers: Group = Group()
    expert: Group = Group()


ALONE = Groups()
