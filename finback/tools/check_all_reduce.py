"""`check_env`'s part for several GPUs: the server's check of the fused all-reduce, and its timings.

Each rank is this module in a process of its own, and rank 0 prints the report.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from finback.config import Options, ParallelConfig
from finback.distributed.groups import Groups
from finback.engine.cluster.environment import rank_environment
from finback.engine.cluster.launcher import WATCH_SECONDS, python_child
from finback.engine.startup.all_reduce import Unusable, check_and_time, choose_sizes
from finback.engine.startup.all_reduce_trial import Form, Timings
from finback.engine.startup.defaults import choose_device

WIDTH = 7168  # DeepSeek-V3's hidden size
RANKS = (2, 4, 8)
SECONDS = 300  # for all of it, compiling included


def _options(ranks: int) -> Options:
    return Options(model_path="", tp_size=ranks)


def _table(timings: Timings) -> Iterator[str]:
    yield "passed. Microseconds for a sum and its norm:"
    yield "tokens" + "".join(f"{form:>12}" for form in Form)
    for tokens, times in timings.items():
        cells = (f"{times[form]:.1f}" if form in times else "-" for form in Form)
        yield f"{tokens:6}" + "".join(f"{cell:>12}" for cell in cells)
    one_shot_tokens, max_tokens = choose_sizes(timings)
    yield f"The fused kernel would take up to {max_tokens} tokens, {one_shot_tokens} in one shot"


def run_rank(rank: int, ranks: int, folder: str) -> None:
    device = choose_device(_options(ranks), rank)
    store = dist.FileStore(f"{folder}/store", ranks)
    groups = Groups.connect(ParallelConfig(ranks), rank, device, store)
    try:
        _, timings = check_and_time(groups, WIDTH, torch.bfloat16, device)
        report = "\n".join(_table(timings))
    except Unusable as cause:
        report = f"failed, as {cause}. The server would use NCCL"
    if rank == 0:
        Path(folder, "report").write_text(report)
    groups.check_all_reduce(device)  # no rank leaves while another still needs it
    os._exit(0)  # NCCL can hang in its teardown after graphs


def _start(rank: int, ranks: int, folder: str) -> subprocess.Popen[bytes]:
    command, inherited = python_child(__name__, str(rank), str(ranks), folder)
    environment = rank_environment(inherited, _options(ranks), host=None)
    with Path(folder, f"log{rank}").open("w") as log:
        return subprocess.Popen(command, env=environment, stdout=log, stderr=log)


def _outcome(processes: list[subprocess.Popen[bytes]], folder: str) -> str:
    deadline = time.monotonic() + SECONDS
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in processes]
        for rank, status in enumerate(statuses):
            if status:
                log = Path(folder, f"log{rank}").read_text(errors="replace")
                return f"rank {rank} ended with status {status}:\n{log[-1000:].strip()}"
        if None not in statuses:
            return Path(folder, "report").read_text()
        time.sleep(WATCH_SECONDS)
    return f"it did not end within {SECONDS} s: try NCCL_P2P_DISABLE=1, or a larger /dev/shm"


def all_reduce_report(gpus: int) -> str:
    """On the first two, four or eight of them."""
    ranks = max(each for each in RANKS if each <= gpus)
    with tempfile.TemporaryDirectory(prefix="finback-") as folder:
        processes = [_start(rank, ranks, folder) for rank in range(ranks)]
        try:
            return f"Fused all-reduce on {ranks} GPUs, width {WIDTH}: {_outcome(processes, folder)}"
        finally:
            for process in processes:
                process.kill()
                process.wait()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
