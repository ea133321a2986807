"""Running the HTTP server beside the engine, until a signal or the engine's failure."""

import asyncio
import gc
import json
import logging
import shlex
import socket
from contextlib import suppress
from types import FrameType

import uvicorn
import uvloop

from finback.config import ModelConfig, Options, StartupError
from finback.engine.client import EngineClient
from finback.engine.cluster import network
from finback.engine.cluster.launcher import Ranks
from finback.engine.cluster.nodes import Head
from finback.logs import set_up_logging
from finback.server.http.app import build_app
from finback.server.http.connections import KEEP_ALIVE_SECONDS, Connection
from finback.server.http.middleware import access_log
from finback.server.schemas import Json
from finback.server.service import Service

log = logging.getLogger(__name__)

BACKLOG = 8192
STATUS_TICKS = 100  # uvicorn ticks ten times a second
LAST_WORDS_SECONDS = 5  # for the errors that open requests get when the engine fails
UNREAD_SECONDS = 300  # after which a caller who reads nothing of a reply is cut off
# Thousands of open requests make the default collections frequent and long. A collection holds the
# GIL for about 35 ms for each 100,000 objects, so the middle generation gathers no more than that:
# by default it would reach 600,000. Full collections stay one in about 130.
GC_THRESHOLDS = (50_000, 0, 64)


class Server(uvicorn.Server):
    """The first signal stops admission and lets open requests finish. A second does not wait."""

    def __init__(self, service: Service, head: Head | None = None) -> None:
        options = service.options
        level = options.log_level_http or options.log_level
        access_log.setLevel(level.upper())
        config = uvicorn.Config(
            build_app(service),
            http=Connection,
            log_config=None,
            log_level=level,
            access_log=False,
            lifespan="off",
            ws="none",
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self.service = service
        self._head = head
        self._logged_steps = 0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = self.force_exit = self.service.draining
        self.service.draining = True

    async def on_tick(self, counter: int) -> bool:
        engine = self.service.engine
        if engine.open and self._status_is_due(counter):
            log.info(self.service.metrics.status())
        self.service.draining |= bool(self._head and self._head.stopping)
        if engine.failure:
            self.config.timeout_graceful_shutdown = LAST_WORDS_SECONDS
        # uvicorn then waits for the replies that are still being read.
        drained = self.service.draining and not engine.open
        return await super().on_tick(counter) or drained or engine.failure is not None

    def _status_is_due(self, ticks: int) -> bool:
        interval = self.service.options.decode_log_interval
        if interval is None:
            return ticks % STATUS_TICKS == 0
        steps = self.service.metrics.steps
        due = steps // interval > self._logged_steps // interval
        self._logged_steps = steps
        return due


def _listen(options: Options) -> socket.socket:
    network.raise_file_limit()
    family = network.family(options.host)
    try:
        listener = socket.create_server(
            (options.host, options.port), family=family, backlog=BACKLOG
        )
    except OSError as error:
        raise StartupError(f"cannot listen on {options.host}:{options.port}: {error}") from error
    # Connections inherit it. Without it, one stalled reader could hold up a shutdown for ever.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000)
    return listener


def _announce(service: Service, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    route = "completions"
    body: Json = {"prompt": "Once upon a time", "max_tokens": 32}
    if service.chat.source:
        route = "chat/completions"
        body = {"messages": [{"role": "user", "content": "Hello!"}]}
    data = shlex.quote(json.dumps(body))
    curl = f"curl {url}/v1/{route} -H 'Content-Type: application/json' -d {data}"
    print(f"finback is ready at {url}. Try:\n  {curl}", flush=True)


async def _serve(options: Options, config: ModelConfig, ranks: Ranks) -> str | None:
    listener = _listen(options)
    engine = EngineClient(ranks)
    service = Service(options, config, engine)
    results = asyncio.create_task(
        engine.run(lambda: _announce(service, listener), service.metrics.count_update)
    )
    server = Server(service, ranks.head)
    gc.freeze()
    gc.set_threshold(*GC_THRESHOLDS)
    await server.serve([listener])
    failure = engine.failure
    results.cancel()
    with suppress(asyncio.CancelledError):
        await results
    return failure


def serve(options: Options, config: ModelConfig, ranks: Ranks) -> str | None:
    """Returns the cause, if the engine failed."""
    set_up_logging(options.log_level)
    return uvloop.run(_serve(options, config, ranks))
