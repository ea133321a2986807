"""The program that each rank runs. It stays light, to watch its parent from the first moment."""

import errno
import gc
import logging
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import msgspec
import zmq

from finback.config import StartupError
from finback.engine.cluster import network
from finback.engine.cluster.launcher import Placement
from finback.engine.messages import Failed
from finback.logs import set_up_logging

UNWRITABLE = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT)  # such as Triton's cache


def _exit_with_parent(folder: Path) -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _report(rank: int, error: Exception) -> str:
    """The cause in one line. Only what the operator cannot mend gets a traceback too."""
    if isinstance(error, StartupError):
        return str(error)
    if isinstance(error, OSError) and error.filename and error.errno in UNWRITABLE:
        return f"rank {rank} cannot use {error.filename}: {error.strerror}"
    logging.getLogger("finback").exception("Rank %d failed", rank)
    return f"rank {rank} failed with {type(error).__name__}"


def main() -> None:
    rank = int(sys.argv[1])
    place = msgspec.json.decode(sys.stdin.buffer.readline(), type=Placement)
    options = place.options
    folder = Path(place.folder)
    threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # the frontend drains first, then ends the ranks
    set_up_logging(options.log_level if rank == options.processes[0] else "warning")
    network.raise_file_limit()  # NCCL opens sockets and files for every peer and channel
    context = zmq.Context()
    frontend = context.socket(zmq.PUSH)
    frontend.sndhwm = 0
    network.connect(frontend, place.updates)
    try:
        gc.disable()  # start-up makes few cycles, and a collection would spoil a graph's capture
        from finback.engine.loop import run_rank

        run_rank(place, rank, frontend)
    except Exception as error:
        frontend.send(msgspec.msgpack.encode(Failed(_report(rank, error))))
        context.destroy(linger=2000)
        os._exit(1)  # a normal exit could wait for ever on the other ranks


if __name__ == "__main__":
    main()
