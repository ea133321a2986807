"""Starting and ending one node's ranks."""

import ctypes
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec
from msgspec import Struct

from finback.config import Options, StartupError
from finback.config.hub import is_folder
from finback.engine.cluster import network
from finback.engine.cluster.environment import rank_environment
from finback.engine.cluster.nodes import Goodbye, Head, Member, Welcome
from finback.engine.cluster.roll_call import RollCall, Stage, read_marks

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.25  # between looks at the ranks' processes and the other nodes
MFD_CLOEXEC = 1


class Placement(Struct):
    """What a rank is told when it starts."""

    options: Options
    folder: str  # private to its node
    updates: str  # the frontend's socket
    host: str | None = None  # with several nodes: the address that it listens on
    store: tuple[str, int] | None = None  # and where the ranks meet
    store_socket: int | None = None  # which rank 0 inherits, already bound
    download: tuple[str, str] | None = None  # the hub id and commit of weights to fetch
    shared_memory: int | None = None  # an empty memfd that all inherit: see `NodeMemory`


def python_child(module: str, *arguments: str) -> tuple[list[str], dict[str, str]]:
    """A command and environment that import what this process would, and nothing more."""
    command = [sys.executable, "-P", "-m", module, *arguments]
    return command, os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def new_memfd() -> int:
    """Through libc, as conda's builds of Python have no `os.memfd_create`."""
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"finback", MFD_CLOEXEC)
    if file < 0:
        raise StartupError(f"cannot make a memfd: {os.strerror(ctypes.get_errno())}")
    return file


def _make_folder() -> Path:
    """Only this user can reach the sockets in it. Their paths must stay under 108 bytes."""
    try:
        short = None if len(tempfile.gettempdir()) < 64 else "/tmp"
        return Path(tempfile.mkdtemp(prefix="finback-", dir=short))
    except OSError as error:
        raise StartupError(
            f"cannot make a temporary folder ({error}): set TMPDIR to a short, writable path"
        ) from error


def _options_for_ranks(options: Options) -> Options:
    """With no API key, and with folders for hub ids, so that ranks need not each ask the hub."""
    return replace(
        options,
        api_key=(),
        model_path=str(options.folder()),
        tokenizer_path=str(options.tokenizer_folder()),
    )


def _weights_to_download(options: Options) -> tuple[str, str] | None:
    if is_folder(options.model_path) or options.load_format == "dummy":
        return None
    # A snapshot's folder is named for its commit. The branch may have moved on since.
    return options.model_path, options.folder().name


class Ranks:
    """The processes of this node's ranks, and on node 0 the link to the other nodes."""

    def __init__(self, options: Options, met: tuple[str, Welcome] | None = None) -> None:
        """Nodes after the first give node 0's host and its answer."""
        self._rank_options = _options_for_ranks(options)
        self._roll_call = None if met else RollCall(options)
        self.folder = _make_folder()
        place = Placement(options, str(self.folder), f"ipc://{self.folder}/updates")
        place.download = _weights_to_download(options)
        try:
            self.head = Head(options) if options.nnodes > 1 and not met else None
        except StartupError:
            self.folder.rmdir()
            raise
        if self.head:
            place.host = self.head.host
            place.store_socket = self.head.store.fileno()
            place.store = self.head.store.getsockname()[:2]
        elif met:
            head_host, welcome = met
            place.host = network.own_address(head_host)
            place.updates = welcome.updates
            place.store = (head_host, welcome.store_port)
            log.info("Node %d listens on %s", options.node_rank, place.host)
        self.placement = place
        place.shared_memory = new_memfd()
        try:
            self.processes = {number: self._start(number) for number in options.processes}
        finally:
            os.close(place.shared_memory)  # so that it is freed when the ranks end

    def _start(self, number: int) -> subprocess.Popen[bytes]:
        place = msgspec.structs.replace(self.placement, options=self._rank_options)
        command, inherited = python_child("finback.engine.worker", str(number))
        environment = rank_environment(inherited, place.options, place.host)
        files = (place.shared_memory, place.store_socket if number == 0 else None)
        passed = [file for file in files if file is not None]
        process = subprocess.Popen(
            command, 0, stdin=subprocess.PIPE, env=environment, pass_fds=passed
        )
        assert process.stdin  # stays open: a rank exits when it closes
        process.stdin.write(msgspec.json.encode(place) + b"\n")
        return process

    def stages(self) -> dict[int, Stage]:
        return read_marks(self.folder, self.processes)

    def death(self) -> str | None:
        """A cause, if the server cannot go on."""
        for number, process in self.processes.items():
            if (status := process.poll()) is not None:
                return f"rank {number} ended with status {status}"
        if self.head and self.head.failure:
            return self.head.failure
        if not self._roll_call or self._roll_call.complete:
            return None
        elsewhere = self.head.stages if self.head else {}
        return self._roll_call.fault(elsewhere | self.stages())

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
    options.tokenizer_folder()  # a download between greetings would be taken for silence
    member = Member(options)
    ranks = None
    failure = None

    def on_signal(*_: object) -> None:
        if member.hello.stopping or not ranks:
            raise StartupError("it was stopped by a signal")
        member.hello.stopping = True

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    try:
        while not failure:
            if ranks:
                failure = ranks.death()
                member.hello.stages = ranks.stages()
            answer = member.greet(WATCH_SECONDS)  # node 0 may know the cause of that death
            if isinstance(answer, Goodbye):
                return answer.cause
            if answer and answer.updates and not ranks:
                ranks = Ranks(options, (member.head, answer))
    except StartupError as error:
        failure = str(error)
    finally:
        member.close(failure)
        if ranks:
            ranks.stop()
    return failure
