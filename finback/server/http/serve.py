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

from finback.config import ModelShape, Options, StartupError
from finback.engine import network
from finback.engine.client import EngineClient
from finback.engine.nodes import Head
from finback.engine.processes import Ranks
from finback.logs import set_up_logging
from finback.server.http.app import build_app
from finback.server.service import Service

log = logging.getLogger(__name__)

BACKLOG = 8192
STATUS_TICKS = 100  # uvicorn ticks ten times a second
LAST_WORDS_SECONDS = 5  # for replies that are complete but not yet read


class Server(uvicorn.Server):
    """The first signal stops admission and lets open requests finish. A second does not wait."""

    def __init__(self, service: Service, head: Head | None = None) -> None:
        options = service.options
        config = uvicorn.Config(
            build_app(service),
            log_config=None,
            log_level=options.log_level_http or options.log_level,
            lifespan="off",
            ws="none",
            backlog=BACKLOG,
            timeout_graceful_shutdown=LAST_WORDS_SECONDS,
        )
        super().__init__(config)
        self.service, self._head = service, head

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = self.force_exit = self.service.draining
        self.service.draining = True

    async def on_tick(self, counter: int) -> bool:
        engine = self.service.engine
        if engine.open and counter % STATUS_TICKS == 0:
            log.info(self.service.metrics.status())
        self.service.draining |= bool(self._head and self._head.stopping)
        drained = self.service.draining and not engine.open
        return await super().on_tick(counter) or drained or engine.failure is not None


def _listen(options: Options) -> socket.socket:
    network.raise_file_limit()
    family = network.family(options.host)
    try:
        return socket.create_server((options.host, options.port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise StartupError(f"cannot listen on {options.host}:{options.port}: {error}") from error


def _announce(service: Service, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    route, body = "completions", {"prompt": "Once upon a time", "max_tokens": 32}
    if service.template.source:
        route, body = "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    data = shlex.quote(json.dumps(body))
    curl = f"curl {url}/v1/{route} -H 'Content-Type: application/json' -d {data}"
    print(f"finback is ready at {url}. Try:\n  {curl}", flush=True)


async def _serve(options: Options, shape: ModelShape, ranks: Ranks) -> str | None:
    listener, engine = _listen(options), EngineClient(ranks)
    service = Service(options, shape, engine)
    results = asyncio.create_task(
        engine.run(lambda: _announce(service, listener), service.metrics.count_update)
    )
    server = Server(service, ranks.head)
    # Thousands of open requests make the default collections frequent and long.
    gc.freeze()
    gc.set_threshold(50_000)
    await server.serve([listener])
    failure = engine.failure
    results.cancel()
    with suppress(asyncio.CancelledError):
        await results
    return failure


def serve(options: Options, shape: ModelShape, ranks: Ranks) -> str | None:
    """Returns the cause, if the engine failed."""
    set_up_logging(options.log_level)
    return uvloop.run(_serve(options, shape, ranks))
