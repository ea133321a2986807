"""Starting and ending the ranks' processes."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from finback.config import Options


class Ranks:
    def __init__(self, options: Options) -> None:
        # Only this user can reach the sockets in here. Their paths must stay under 108 bytes.
        short = None if len(tempfile.gettempdir()) < 64 else "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="finback-", dir=short))
        self.processes = [self._start(rank, options) for rank in range(options.tp_size)]

    def _start(self, rank: int, options: Options) -> subprocess.Popen[bytes]:
        # A rank imports what this process would, and nothing more from the working directory.
        command = [sys.executable, "-P", "-m", "finback.engine.worker", str(rank), str(self.folder)]
        paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
        # On a CPU, threads that spin are several times slower once anything else wants a core.
        environment = {"OMP_WAIT_POLICY": "PASSIVE"} | os.environ | paths
        process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, env=environment)
        assert process.stdin  # stays open: a rank exits when it closes
        process.stdin.write(msgspec.json.encode(options) + b"\n")
        return process

    def death(self) -> str | None:
        for rank, process in enumerate(self.processes):
            if (status := process.poll()) is not None:
                return f"rank {rank} ended with status {status}"
        return None

    def stop(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
