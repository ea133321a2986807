"""A server whose ranks all run on GPU 0, over real NCCL. They take turns there, so time nothing.

    python -m tests.one_card FLAGS

NCCL refuses two ranks of one host on one GPU. So each rank claims a host of its own, and they talk
over loopback sockets. The server starts each rank as this module, with only the rank's number.
With FINBACK_TEST_SPOIL=1, rank 1 sends wrong values to the fused all-reduce.
"""

import fcntl
import os
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

from finback import launch_server
from finback.engine import worker
from finback.engine.cluster import launcher as processes

SHARED_CARD = {
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
}


def compile_each_kernel_once():
    """Ranks want the same kernels at once. While one compiles, the others wait for its cache."""
    import triton.compiler

    compile_kernel = triton.compiler.compile
    locks = Path(triton.knobs.cache.dir, "locks")
    locks.mkdir(parents=True, exist_ok=True)

    def compile_in_turn(source, **settings):
        with (locks / source.hash()).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return compile_kernel(source, **settings)

    triton.compiler.compile = compile_in_turn


def first_device(options, _):
    from finback.engine.startup.defaults import choose_device

    return choose_device(replace(options, tp_size=1, dp_size=1), 0)


def shorten_trial():
    """Here every sum of the fused all-reduce's trial waits for each rank's turn."""
    from finback.engine.startup import all_reduce_trial as trial

    trial.TOKENS = (1, 4)
    trial.CHECK_ROUNDS = 2
    trial.SUMS_PER_GRAPH = 1
    trial.TIMED_REPLAYS = 1


def compile_without_collectives():
    """The pass that compiles runs no kernel, and each collective would wait for every rank."""
    from finback.distributed import groups
    from finback.engine.startup import warmup

    skipped = dict.fromkeys(["dist", "_all_gather", "_reduce_scatter"], mock.Mock())
    warmup.compile_kernels = mock.patch.multiple(groups, **skipped)(warmup.compile_kernels)


def spoiled_push():
    """A patch under which this rank sends one wrong value in each sum."""
    from finback.kernels.all_reduce import fused

    def launches(mailboxes, x, *rest, launches=fused.launches):
        x = x.clone()
        x[-1, -1] += 1
        return launches(mailboxes, x, *rest)

    return mock.patch.object(fused, "launches", launches)


def sharing_the_card(environment, rank):
    return environment | SHARED_CARD | {"NCCL_HOSTID": f"rank-{rank}"}


def run_rank():
    from finback.engine.startup import all_reduce
    from finback.engine.startup import start as startup

    startup.choose_device = first_device
    compile_each_kernel_once()
    compile_without_collectives()
    shorten_trial()
    all_reduce.choose_sizes = lambda _: (8, 128)  # steps take every form, whatever the timings
    if os.environ.get("FINBACK_TEST_SPOIL") and sys.argv[1] == "1":
        spoiled_push().start()
    worker.main()


def run_server():
    python_child = processes.python_child

    def rank_command(module, *arguments):
        if module != worker.__name__:
            return python_child(module, *arguments)
        command, environment = python_child("tests.one_card", *arguments)
        return command, sharing_the_card(environment, arguments[0])

    processes.python_child = rank_command
    launch_server.main()


if __name__ == "__main__":
    if sys.argv[1].isdecimal():
        run_rank()
    else:
        run_server()
