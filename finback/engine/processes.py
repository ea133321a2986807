"""Starting and ending one node's ranks."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
from msgspec import Struct

from finback.config import Options, StartupError
from finback.engine import network
from finback.engine.nodes import Goodbye, Head, Member, Welcome

WATCH_SECONDS = 0.25  # between looks at the ranks' processes and the other nodes


class Placement(Struct):
    """What a rank is told when it starts."""

    options: Options
    folder: str  # private to its node
    updates: str  # the frontend's socket
    host: str | None = None  # with several nodes: the address that it listens on
    store: tuple[str, int] | None = None  # and where the ranks meet
    store_socket: int | None = None  # which rank 0 inherits, already bound


def python_child(module: str, *arguments: str) -> tuple[list[str], dict[str, str]]:
    """A command and environment that import what this process would, and nothing more."""
    command = [sys.executable, "-P", "-m", module, *arguments]
    return command, os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


class Ranks:
    def __init__(self, options: Options, met: tuple[str, Welcome] | None = None) -> None:
        """Nodes after the first give node 0's host and its answer."""
        self.head = Head(options) if options.nnodes > 1 and not met else None
        # Only this user can reach the sockets in here. Their paths must stay under 108 bytes.
        short = None if len(tempfile.gettempdir()) < 64 else "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="finback-", dir=short))
        place = Placement(options, str(self.folder), f"ipc://{self.folder}/updates")
        if self.head:
            place.host, place.store_socket = self.head.host, self.head.store.fileno()
            place.store = self.head.store.getsockname()[:2]
        elif met:
            place.host, place.updates = network.own_address(met[0]), met[1].updates
            place.store = (met[0], met[1].store_port)
        self.placement = place
        self.processes = {number: self._start(number) for number in options.processes}

    def _start(self, number: int) -> subprocess.Popen[bytes]:
        command, environment = python_child("finback.engine.worker", str(number))
        # On a CPU, threads that spin are several times slower once anything else wants a core.
        environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        store = [self.head.store.fileno()] if self.head and number == 0 else []
        process = subprocess.Popen(
            command, 0, stdin=subprocess.PIPE, env=environment, pass_fds=store
        )
        assert process.stdin  # stays open: a rank exits when it closes
        process.stdin.write(msgspec.json.encode(self.placement) + b"\n")
        return process

    def death(self) -> str | None:
        for number, process in self.processes.items():
            if (status := process.poll()) is not None:
                return f"rank {number} ended with status {status}"
        return self.head.poll() if self.head else None

    def stop(self, cause: str | None = None) -> None:
        if self.head:  # first, so that the other nodes do not take our ranks' end for a failure
            self.head.close(cause)
        for process in self.processes.values():
            process.kill()
        for process in self.processes.values():
            process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


def run_member(options: Options) -> str | None:
    """Be a node after the first until node 0 ends. Returns the cause, if that is a failure."""
    member, ranks, failure = Member(options), None, None

    def on_signal(*_: object) -> None:
        if member.hello.stopping or not ranks:
            raise StartupError("it was stopped by a signal")
        member.hello.stopping = True

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    try:
        while not failure:
            failure = ranks.death() if ranks else None
            answer = member.greet(WATCH_SECONDS)  # node 0 may know the cause of that death
            if isinstance(answer, Goodbye):
                return answer.cause
            if answer and not ranks:
                ranks = Ranks(options, (member.head, answer))
    except StartupError as error:
        failure = str(error)
    finally:
        member.close(failure)
        if ranks:
            ranks.stop()
    return failure
