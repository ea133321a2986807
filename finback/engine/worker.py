"""The program that each rank runs. It stays light, to watch its parent from the first moment."""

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
from finback.engine import network
from finback.engine.messages import Failed
from finback.engine.processes import Placement
from finback.logs import set_up_logging


def _exit_with_parent(folder: Path) -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main() -> None:
    rank, place = int(sys.argv[1]), msgspec.json.decode(sys.stdin.buffer.readline(), type=Placement)
    options, folder = place.options, Path(place.folder)
    threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # the frontend drains first, then ends the ranks
    set_up_logging(options.log_level if rank == options.processes[0] else "warning")
    context = zmq.Context()
    frontend = context.socket(zmq.PUSH)
    frontend.sndhwm = 0
    network.connect(frontend, place.updates)
    try:
        gc.disable()  # start-up makes few cycles, and a collection would spoil a graph's capture
        from finback.engine.loop import run_rank

        run_rank(place, rank, frontend)
    except Exception as error:
        cause = str(error)
        if not isinstance(error, StartupError):
            logging.getLogger("finback").exception("Rank %d failed", rank)
            cause = f"rank {rank} failed with {type(error).__name__}"
        frontend.send(msgspec.msgpack.encode(Failed(cause)))
        context.destroy(linger=2000)
        os._exit(1)  # a normal exit could wait for ever on the other ranks


if __name__ == "__main__":
    main()
