"""The groups of ranks that share a layer, and their collectives: NCCL on GPUs, gloo on CPUs."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from finback.config import ParallelConfig
from finback.distributed.symmetric import SymmetricSum

BACKENDS = {"cuda": "nccl", "cpu": "gloo"}
PATIENCE = timedelta(hours=2)  # ranks wait this long for one that still loads its weights
TEXT_BYTES = 256
# The second names are the only ones in torch 2.11, and deprecated later.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def nccl_warning() -> str | None:
    """From 2.16, torch's wheels lack the older back end, and give its name to the new one."""
    if dist.is_nccl_available() and dist.ProcessGroupNCCL.__name__ == "ProcessGroupNCCL2":
        return (
            f"torch {torch.__version__} has only its new NCCL back end, on which finback has not "
            "run: if ranks hang or fail, install torch 2.11"
        )
    return None


@dataclass(frozen=True)
class Group:
    """Without a `handle` it leaves its collectives out, as a rank that is alone can."""

    rank: int = 0
    size: int = 1
    handle: Any = None
    symmetric: SymmetricSum | None = None

    def sum(self, x: Tensor) -> Tensor:
        if self.symmetric and self.symmetric.takes(x):
            return self.symmetric(x)
        if self.handle:
            dist.all_reduce(x, group=self.handle)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        if not self.handle:
            return x if self.size == 1 else torch.cat([x] * self.size)
        whole = x.new_empty(self.size * len(x), *x.shape[1:])
        _all_gather(whole, x, group=self.handle)
        return whole

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """The sum over the ranks, of only the rows that this one gave to `all_gather`."""
        mine = x.chunk(self.size)[self.rank]
        if self.handle:
            mine = torch.empty_like(mine)
            _reduce_scatter(mine, x, group=self.handle)
        return mine

    def all_gather_columns(self, x: Tensor) -> Tensor:
        return self.all_gather(x).unflatten(0, (self.size, -1)).transpose(0, 1).flatten(1)

    def all_gather_text(self, text: str, device: torch.device) -> list[str]:
        """As bytes, since torch's collectives for objects would unpickle."""
        own = torch.tensor(
            [list(text.encode().ljust(TEXT_BYTES))], dtype=torch.uint8, device=device
        )
        return [bytes(row).decode().rstrip() for row in self.all_gather(own).tolist()]

    def broadcast(self, x: Tensor) -> None:
        if self.handle:
            dist.broadcast(x, group=self.handle, group_src=0)

    def most(self, values: list[int], device: torch.device | None = None) -> list[int]:
        found = torch.tensor(values, device=device)
        if self.handle:
            dist.all_reduce(found, dist.ReduceOp.MAX, group=self.handle)
        return found.tolist()


class Groups(NamedTuple):
    """One rank's place in a `ParallelConfig`."""

    all: Group  # splits the MLPs
    attention: Group  # splits the heads and the vocabulary, and has one scheduler
    peers: Group  # the ranks at the same place in each attention group
    hosts: Group  # the same ranks over gloo, for what the schedulers must agree on
    expert: Group  # splits each expert of one set; it needs no collectives of its own

    @staticmethod
    def apart(split: ParallelConfig, rank: int = 0) -> "Groups":
        """One rank's share of the work, with no communication."""
        heads, channels = split.tp // split.groups, split.tp // split.ep
        attention, peers = Group(rank % heads, heads), Group(rank // heads, split.groups)
        return Groups(
            Group(rank, split.tp), attention, peers, peers, Group(rank % channels, channels)
        )

    @staticmethod
    def join(split: ParallelConfig, rank: int, device: torch.device, store: dist.Store) -> "Groups":
        backend, groups = BACKENDS[device.type], Groups.apart(split, rank)
        gpu = device if backend == "nccl" else None
        dist.init_process_group(backend, None, PATIENCE, split.tp, rank, store, device_id=gpu)
        everyone = replace(groups.all, handle=dist.group.WORLD)
        if split.groups == 1:
            return groups._replace(all=everyone, attention=everyone)

        def connect(group: Group, members: Tensor, backend: str) -> Group:
            if group.size == 1:
                return group
            handle, _ = dist.new_subgroups_by_enumeration(members.tolist(), PATIENCE, backend)
            return replace(group, handle=handle)

        grid = torch.arange(split.tp).view(split.groups, -1)
        return groups._replace(
            all=everyone,
            attention=connect(groups.attention, grid, backend),
            peers=connect(groups.peers, grid.T, backend),
            hosts=connect(groups.hosts, grid.T, "gloo"),
        )

    def check_all_reduce(self, device: torch.device) -> None:
        """NCCL opens its connections on first use, so only a collective shows that they work."""
        uses = [
            (self.all, device),
            (self.attention, device),
            (self.peers, device),
            (self.hosts, torch.device("cpu")),
        ]
        for group, place in uses:
            total = group.sum(torch.ones(1, device=place)).item()
            if total != group.size:
                raise RuntimeError(f"an all-reduce of {group.size} ones gave {total}")


ALONE = Groups.apart(ParallelConfig())
