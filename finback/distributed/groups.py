"""The groups of ranks that share a layer, and their collectives: NCCL on GPUs, gloo on CPUs."""

from dataclasses import dataclass, replace
from datetime import timedelta
from functools import reduce
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from finback.config import ParallelConfig

BACKENDS = {"cuda": "nccl", "cpu": "gloo"}
TIMEOUT = timedelta(hours=2)  # ranks wait this long for one that still loads its weights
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


def error_line(error: Exception) -> str:
    """Without the C++ stack that torch adds."""
    return " ".join(str(error).partition("Exception raised from")[0].split())


class AllReduceNorm(Protocol):
    """A kernel that sums over a group as it normalises. Start-up supplies it, from `kernels`."""

    @property
    def max_tokens(self) -> int: ...

    def __call__(
        self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, act_quant_group: int
    ) -> Any: ...


@dataclass(frozen=True)
class Group:
    """Without a `handle` it leaves its collectives out, as a rank that is alone can."""

    rank: int = 0
    size: int = 1
    handle: Any = None
    fused: AllReduceNorm | None = None
    # For batch invariance. NCCL's order of ranks depends on a value's place and the tensor's size.
    sums_in_order: bool = False

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.handle and self.sums_in_order:
            whole_shares = torch.nn.functional.pad(x.flatten(), (0, -x.numel() % self.size))
            return self.all_gather(self.reduce_scatter(whole_shares))[: x.numel()].view(x.shape)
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
        if self.handle and self.sums_in_order:
            received = torch.empty_like(x)
            dist.all_to_all_single(received, x, group=self.handle)
            first, *others = received.chunk(self.size)
            return reduce(torch.add, others, first.float()).to(x.dtype)
        mine = x.chunk(self.size)[self.rank]
        if self.handle:
            mine = torch.empty_like(mine)
            _reduce_scatter(mine, x, group=self.handle)
        return mine

    def all_gather_columns(self, x: Tensor) -> Tensor:
        return self.all_gather(x).unflatten(0, (self.size, -1)).transpose(0, 1).flatten(1)

    def all_gather_text(self, text: str, device: torch.device) -> list[str]:
        """As bytes, since torch's collectives for objects would unpickle."""
        padded = text.encode().ljust(TEXT_BYTES)[:TEXT_BYTES]
        own = torch.tensor([list(padded)], dtype=torch.uint8, device=device)
        rows = self.all_gather(own).tolist()
        return [bytes(row).decode(errors="ignore").rstrip() for row in rows]

    def broadcast(self, x: Tensor) -> None:
        if self.handle:
            dist.broadcast(x, group=self.handle, group_src=0)

    def all_reduce_max(self, values: list[int], device: torch.device | None = None) -> list[int]:
        return self._all_reduce_ints(values, dist.ReduceOp.MAX, device)

    def all_reduce_min(self, values: list[int], device: torch.device | None = None) -> list[int]:
        return self._all_reduce_ints(values, dist.ReduceOp.MIN, device)

    def _all_reduce_ints(
        self, values: list[int], op: Any, device: torch.device | None
    ) -> list[int]:
        reduced = torch.tensor(values, device=device)
        if self.handle:
            dist.all_reduce(reduced, op, group=self.handle)
        return reduced.tolist()


class Groups(NamedTuple):
    """One rank's place in a `ParallelConfig`."""

    tp: Group  # all ranks of the replica, which split the dense MLPs
    attn_tp: Group  # an attention group: it splits heads and vocabulary, and has one scheduler
    dp: Group  # the ranks at the same place in each attention group
    dp_cpu: Group  # the same ranks over gloo, for what the schedulers must agree on
    moe_tp: Group  # splits each expert of one set; it needs no collectives of its own

    @property
    def ep_size(self) -> int:
        return self.tp.size // self.moe_tp.size

    @property
    def ep_rank(self) -> int:
        """Which set of experts this rank has a shard of."""
        return self.tp.rank // self.moe_tp.size

    def with_fused(self, fused: AllReduceNorm) -> "Groups":
        """Every sum before a norm is within the attention group."""
        return self._replace(attn_tp=replace(self.attn_tp, fused=fused))

    def summing_in_order(self) -> "Groups":
        """Each sum is then made in float32, from the first rank to the last, and rounded once."""
        return self._replace(
            attn_tp=replace(self.attn_tp, sums_in_order=True),
            dp=replace(self.dp, sums_in_order=True),
        )

    @staticmethod
    def unconnected(parallel: ParallelConfig, rank: int = 0) -> "Groups":
        """One rank's shard of the work, with no communication."""
        dp_rank, attn_tp_rank = divmod(rank, parallel.attn_tp_size)
        dp = Group(dp_rank, parallel.attn_dp_size)
        return Groups(
            tp=Group(rank, parallel.tp_size),
            attn_tp=Group(attn_tp_rank, parallel.attn_tp_size),
            dp=dp,
            dp_cpu=dp,
            moe_tp=Group(rank % parallel.moe_tp_size, parallel.moe_tp_size),
        )

    @staticmethod
    def connect(
        parallel: ParallelConfig, rank: int, device: torch.device, store: dist.Store
    ) -> "Groups":
        """Every rank of the replica must call this."""
        backend = BACKENDS[device.type]
        dist.init_process_group(
            backend,
            timeout=TIMEOUT,
            world_size=parallel.tp_size,
            rank=rank,
            store=store,
            device_id=device if backend == "nccl" else None,
        )
        groups = Groups.unconnected(parallel, rank)
        tp = replace(groups.tp, handle=dist.group.WORLD)
        if parallel.attn_dp_size == 1:
            return groups._replace(tp=tp, attn_tp=tp)

        def with_handle(group: Group, members: Tensor, backend: str) -> Group:
            """Each row of `members` becomes a process group."""
            if group.size == 1:
                return group
            handle, _ = dist.new_subgroups_by_enumeration(members.tolist(), TIMEOUT, backend)
            return replace(group, handle=handle)

        ranks = torch.arange(parallel.tp_size).view(parallel.attn_dp_size, parallel.attn_tp_size)
        return groups._replace(
            tp=tp,
            attn_tp=with_handle(groups.attn_tp, ranks, backend),
            dp=with_handle(groups.dp, ranks.T, backend),
            dp_cpu=with_handle(groups.dp_cpu, ranks.T, "gloo"),
        )

    def check_all_reduce(self, device: torch.device) -> None:
        """NCCL opens its connections on first use, so only a collective shows that they work."""
        uses = [
            (self.tp, device),
            (self.attn_tp, device),
            (self.dp, device),
            (self.dp_cpu, torch.device("cpu")),
        ]
        for group, group_device in uses:
            total = group.all_reduce(torch.ones(1, device=group_device)).item()
            if total != group.size:
                raise RuntimeError(f"an all-reduce of {group.size} ones gave {total}")


ALONE = Groups.unconnected(ParallelConfig())
