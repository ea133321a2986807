"""How the nodes of one server find each other, and notice that one has gone.

Every other node keeps greeting node 0, which answers with where to meet or with why to stop.
Neither side may depend on node 0's event loop, which a large request can hold. So a thread answers.
C code that keeps the GIL would stop that thread too, so the other nodes also watch the connection,
whose pings libzmq answers without Python.
"""

import logging
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import msgspec
import zmq
from msgspec import Struct

from finback import __version__
from finback.config import ModelConfig, Options, StartupError
from finback.engine.cluster import network
from finback.engine.cluster.roll_call import Stage

log = logging.getLogger(__name__)

SILENCE_SECONDS = 7
POLL_MILLISECONDS = 100
STALL_SECONDS = 1  # a longer gap between node 0's polls is its own, and counts as only this long
MAX_MESSAGE_BYTES = 2**16


class Hello(Struct, tag=True):
    node: int
    settings: dict[str, str]
    failure: str | None = None
    stopping: bool = False  # it was signalled, and asks node 0 to drain
    stages: dict[int, Stage] = {}  # of its ranks


class Welcome(Struct, tag=True):
    updates: str  # empty until the frontend listens
    store_port: int


class Goodbye(Struct, tag=True):
    cause: str | None


def _model_settings(config: ModelConfig) -> dict[str, Any]:
    settings: dict[str, Any] = vars(config) | {"layers": len(config.layers)}
    for layer, indices in config.distinct_layers.items():
        for name, value in vars(layer).items():
            settings[f"{name} in layers {indices[0]} to {indices[-1]}"] = value
    return {f"the model's {name}": value for name, value in settings.items()}


def _settings(options: Options) -> dict[str, str]:
    flags: dict[str, Any] = {"finback's version": __version__}
    for name, value in options.shared_by_nodes().items():
        flags[f"--{name.replace('_', '-')}"] = value
    flags |= _model_settings(options.model_config())
    return {name: str(value)[:1000] for name, value in flags.items()}


def _socket(kind: int) -> zmq.Socket[bytes]:
    sock = zmq.Context().socket(kind)
    sock.linger = 0
    sock.maxmsgsize = MAX_MESSAGE_BYTES
    return sock


def _close(sock: zmq.Socket[bytes]) -> None:
    sock.context.destroy(linger=1000)


class Head:
    """Node 0's side. Its thread owns the socket, and leaves what it learns in the attributes."""

    def __init__(self, options: Options) -> None:
        assert options.dist_init_addr
        self.host, port = network.resolve(options.dist_init_addr)
        self._options = options
        self._settings = _settings(options)
        self._socket = _socket(zmq.ROUTER)
        address = network.bind(self._socket, network.endpoint(self.host, port))
        log.info("Node 0 listens for the other nodes on %s", address.removeprefix("tcp://"))
        # Left to itself, torch's store would listen on every interface.
        self.store = socket.create_server((self.host, 0), family=network.family(self.host))
        self.updates = ""  # where the frontend listens, once it does
        self.stopping = False
        self.failure: str | None = None  # the first cause for which the server cannot go on
        self.stages: dict[int, Stage] = {}  # of the other nodes' ranks
        self._listened = 0.0  # the clock for silences: seconds in which a node could be heard
        self._nodes: dict[int, tuple[bytes, float]] = {}  # each one's identity, and when it spoke
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="heartbeats", daemon=True)
        self._thread.start()

    def _listen(self) -> None:
        polled_at = time.monotonic()
        while not self._closing.is_set():
            if self._socket.poll(POLL_MILLISECONDS):
                sender, *_, data = self._socket.recv_multipart()
                with suppress(msgspec.MsgspecError, UnicodeDecodeError):
                    self._answer(sender, msgspec.msgpack.decode(data, type=Hello))
            now = time.monotonic()
            self._listened += min(now - polled_at, STALL_SECONDS)
            polled_at = now
            self.failure = self.failure or self._absence()

    def _absence(self) -> str | None:
        patience = self._options.dist_timeout
        for node in range(1, self._options.nnodes):
            if node not in self._nodes and self._listened > patience:
                return f"node {node} did not arrive within {patience:g} s (--dist-timeout)"
            if node in self._nodes and self._listened > self._nodes[node][1] + SILENCE_SECONDS:
                return f"node {node} has stopped answering"
        return None

    def _answer(self, sender: bytes, hello: Hello) -> None:
        if refusal := self._refusal(sender, hello):
            log.warning("Refused node %d: %r", hello.node, refusal)
            self._send(sender, Goodbye(f"node 0 refused node {hello.node}: {refusal}"))
            return
        self._nodes[hello.node] = (sender, self._listened)
        self.stopping |= hello.stopping
        self.stages = self.stages | hello.stages  # a new dict, as another thread reads it
        if hello.failure and not self.failure:
            self.failure = f"node {hello.node}: {hello.failure}"
        self._send(sender, Welcome(self.updates, self.store.getsockname()[1]))

    def _refusal(self, sender: bytes, hello: Hello) -> str | None:
        for name, ours in self._settings.items():
            if (theirs := hello.settings.get(name)) != ours:
                return f"{name} is {theirs} there and {ours} on node 0"
        taken = self._nodes.get(hello.node, (sender,))[0] != sender
        if taken or not 0 < hello.node < self._options.nnodes:
            return "its --node-rank is taken"
        return None

    def _send(self, node: bytes, message: Welcome | Goodbye) -> None:
        self._socket.send_multipart([node, msgspec.msgpack.encode(message)])

    def close(self, cause: str | None) -> None:
        self._closing.set()
        self._thread.join()
        for node, _ in self._nodes.values():
            self._send(node, Goodbye(cause))
        self.store.close()
        _close(self._socket)


class Member:
    """Another node's side."""

    def __init__(self, options: Options) -> None:
        self.hello = Hello(options.node_rank, _settings(options))
        self._options = options
        assert options.dist_init_addr
        self.head, port = network.resolve(options.dist_init_addr)
        self._socket = _socket(zmq.DEALER)
        self._heard_at = time.monotonic()
        self._welcomed = False
        self._socket.sndhwm = 1  # greetings do not pile up while node 0 is away
        self._socket.heartbeat_ivl = 1000
        self._socket.heartbeat_timeout = int(1000 * SILENCE_SECONDS)
        self._disconnections = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._connected = False
        network.connect(self._socket, network.endpoint(self.head, port))

    def greet(self, seconds: float) -> Welcome | Goodbye | None:
        """Node 0's latest answer, if one came in these seconds."""
        self._say_hello()
        time.sleep(seconds)
        answer = None
        while self._socket.poll(0) and not isinstance(answer, Goodbye):
            answer = msgspec.msgpack.decode(self._socket.recv(), type=Welcome | Goodbye)
            self._heard_at = time.monotonic()
            self._welcomed = True
            self._connected = True
        while self._disconnections.poll(0):
            self._disconnections.recv_multipart()
            self._connected = False
        silence = time.monotonic() - self._heard_at
        patience = self._options.dist_timeout
        if self._welcomed and not self._connected and silence > SILENCE_SECONDS:
            raise StartupError("node 0 has stopped answering")
        if not self._welcomed and silence > patience:
            raise StartupError(f"node 0 did not answer within {patience:g} s (--dist-timeout)")
        return answer

    def _say_hello(self) -> None:
        with suppress(zmq.Again):
            self._socket.send(msgspec.msgpack.encode(self.hello), zmq.NOBLOCK)

    def close(self, cause: str | None) -> None:
        self.hello.failure = cause
        self._say_hello()
        self._socket.disable_monitor()
        _close(self._socket)
