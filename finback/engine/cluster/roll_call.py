"""Noticing ranks that never reach the first all-reduce, or never finish it.

A rank that waits inside NCCL can report nothing. So each leaves a mark in its node's folder as it
passes a stage, and node 0's frontend, which hears of the other nodes' marks, keeps the time.
"""

import time
from collections.abc import Iterable, Mapping
from enum import IntEnum
from pathlib import Path

from finback.config import Options


class Stage(IntEnum):
    STARTED = 0
    ARRIVED = 1  # it has its device, and waits for the others
    CONNECTED = 2  # it has finished an all-reduce in each of its groups


def _mark_path(folder: Path, rank: int, stage: Stage) -> Path:
    return folder / f"rank{rank}.{stage.name.lower()}"


def leave_mark(folder: Path, rank: int, stage: Stage) -> None:
    _mark_path(folder, rank, stage).touch()


def read_marks(folder: Path, ranks: Iterable[int]) -> dict[int, Stage]:
    def furthest(rank: int) -> Stage:
        passed = (stage for stage in Stage if _mark_path(folder, rank, stage).exists())
        return max(passed, default=Stage.STARTED)

    return {rank: furthest(rank) for rank in ranks}


def connection_advice(options: Options) -> str:
    if options.nnodes == 1:
        return "run with NCCL_DEBUG=INFO, and try NCCL_P2P_DISABLE=1 or a larger /dev/shm"
    return (
        "run with NCCL_DEBUG=INFO, check the firewall, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, "
        "and try NCCL_IB_DISABLE=1"
    )


class RollCall:
    """Gives the ranks `--dist-timeout` to connect, once all nodes are there and one rank waits."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._deadline: float | None = None
        self.complete = options.tp_size == 1

    def fault(self, stages: Mapping[int, Stage]) -> str | None:
        """`stages` has the ranks of every node that has arrived."""
        options = self._options
        if len(stages) < options.tp_size * options.replicas:
            return None
        if max(stages.values()) == Stage.STARTED:
            return None
        least = min(stages.values())
        if least == Stage.CONNECTED:
            self.complete = True
            return None
        if self._deadline is None:
            self._deadline = time.monotonic() + options.dist_timeout
        if time.monotonic() < self._deadline:
            return None
        late = self._name([rank for rank in sorted(stages) if stages[rank] == least])
        limit = f"within {options.dist_timeout:g} s (--dist-timeout)"
        if least == Stage.STARTED:
            return f"{late} did not join the others {limit}: check that node's log and nvidia-smi"
        return f"{late} did not finish the first all-reduce {limit}: {connection_advice(options)}"

    def _name(self, ranks: list[int]) -> str:
        name = _listed("rank", ranks)
        if self._options.nnodes == 1:
            return name
        nodes = {rank // len(self._options.processes) for rank in ranks}
        return f"{name} on {_listed('node', sorted(nodes))}"


def _listed(noun: str, numbers: list[int]) -> str:
    plural = "s" if len(numbers) > 1 else ""
    return f"{noun}{plural} {', '.join(map(str, numbers))}"
