"""A server whose ranks all run on GPU 0, over real NCCL. They take turns there, so time nothing.

    python -m tests.one_card FLAGS

NCCL refuses two ranks of one host on one GPU. So each rank claims a host of its own, and they talk
over loopback sockets. The server starts each rank as this module, with only the rank's number.
"""

import fcntl
import sys
from dataclasses import replace
from pathlib import Path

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


def run_rank():
    from finback.engine.startup import defaults as choices
    from finback.engine.startup import start as startup

    def first_device(options, _):
        return choices.choose_device(replace(options, tp_size=1, dp_size=1), 0)

    startup.choose_device = first_device
    compile_each_kernel_once()
    worker.main()


def run_server():
    python_child = processes.python_child

    def rank_command(module, *arguments):
        if module != worker.__name__:
            return python_child(module, *arguments)
        command, environment = python_child("tests.one_card", *arguments)
        return command, environment | SHARED_CARD | {"NCCL_HOSTID": f"rank-{arguments[0]}"}

    processes.python_child = rank_command
    launch_server.main()


if __name__ == "__main__":
    if sys.argv[1].isdecimal():
        run_rank()
    else:
        run_server()
