"""The frontend's end of the engine: submit token ids, and have the results delivered."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import zmq
import zmq.asyncio

from finback.engine.cluster import network
from finback.engine.cluster.launcher import WATCH_SECONDS, Ranks
from finback.engine.messages import (
    Abort,
    Failed,
    Finish,
    Flush,
    FromEngine,
    Load,
    Logprob,
    Profile,
    Ready,
    Submit,
    ToEngine,
    Update,
    encode_batch,
)
from finback.engine.router import Router

# A backlog is delivered before any stream writes, so a frontend that falls behind sends fewer,
# larger chunks and catches up. After so long, HTTP gets its turn all the same.
BACKLOG_SECONDS = 0.05
STALL_SECONDS = 20  # of silence, after which a scheduler counts as unhealthy
STALLED_LOAD = 10**9  # open requests that the router is told such a scheduler has


@dataclass(slots=True)
class Output:
    """All that the engine has returned for one request."""

    wake: asyncio.Event  # is set when the request ends
    interval: int  # if it is not 0: also for the first token, and after each so many
    scheduler: int = 0
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    cached_tokens: int = 0
    finish: Finish | None = None
    submitted_at: float = field(default_factory=time.monotonic)
    admitted_at: float = 0
    first_token_at: float = 0
    last_token_at: float = 0


@dataclass
class Link:
    """To one scheduler."""

    socket: zmq.Socket[bytes]
    ready: Ready
    load: Load = field(default_factory=Load)
    open: int = 0
    # Since when it has had work and said nothing. Aborts are work too, so callers who give up
    # do not hide a hang.
    silent_since: float | None = None

    def silence(self) -> float:
        return 0.0 if self.silent_since is None else time.monotonic() - self.silent_since


class EngineClient:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self._options = ranks, ranks.placement.options
        self.ready: Ready | None = None  # all the pools together, and the least of the limits
        self.failure: str | None = None
        self.open: dict[int, Output] = {}
        self.on_first_token: Callable[[Output], None] = lambda _: None
        self._links: dict[int, Link] = {}
        self._context = zmq.asyncio.Context()
        self._updates = self._context.socket(zmq.PULL)
        network.bind(self._updates, ranks.placement.updates)
        if ranks.head:
            ranks.head.updates = network.bind(self._updates, network.endpoint(ranks.head.host))

    @property
    def load(self) -> Load:
        loads = (msgspec.structs.astuple(link.load) for link in self._links.values())
        return Load(*map(sum, zip(*loads, strict=True)))

    def loads(self) -> list[tuple[Load, int]]:
        """Each scheduler's, with the tokens in its pool."""
        return [(link.load, link.ready.pool_tokens) for _, link in sorted(self._links.items())]

    def silence(self) -> float:
        """The longest time for which a scheduler has had work, and has said nothing."""
        return max((link.silence() for link in self._links.values()), default=0.0)

    def submit(self, requests: list[tuple[Submit, Output]]) -> None:
        batches = defaultdict[int, ToEngine](list)
        links = [self._links[index] for index in range(len(self._links))]
        # A stalled scheduler looks idle once its callers have given up.
        handicaps = [STALLED_LOAD if link.silence() >= STALL_SECONDS else 0 for link in links]
        for submit, output in requests:
            busy = [link.open + more for link, more in zip(links, handicaps, strict=True)]
            output.scheduler = self._router.choose(submit, busy)
            links[output.scheduler].open += 1
            self.open[submit.id] = output
            batches[output.scheduler].append(submit)
        self._send(batches)

    def abort(self, ids: list[int]) -> None:
        batches = defaultdict[int, ToEngine](list)
        for each in ids:
            if output := self._close(each):
                batches[output.scheduler].append(Abort(each))
        self._send(batches)

    def flush(self) -> None:
        self._send({scheduler: [Flush()] for scheduler in self._links})

    def profile(self, trace: str | None = None) -> None:
        self._send({0: [Profile(trace)]})

    def _send(self, batches: dict[int, ToEngine]) -> None:
        for scheduler, messages in batches.items():
            link = self._links[scheduler]
            link.socket.send(encode_batch(messages))
            link.silent_since = link.silent_since or time.monotonic()

    def _close(self, request: int) -> Output | None:
        if output := self.open.pop(request, None):
            self._links[output.scheduler].open -= 1
        return output

    def _connect(self, ready: Ready) -> None:
        socket = zmq.Socket[bytes](self._context, zmq.PUSH)
        socket.sndhwm = 0  # sending never blocks the event loop
        network.connect(socket, ready.inbox)
        self._links[ready.scheduler] = Link(socket, ready)
        if len(self._links) == self._options.dp_size:
            each = [self._links[index].ready for index in sorted(self._links)]
            self._router = Router(pools := [one.pool_tokens for one in each])
            self.ready = Ready(sum(pools), min(one.max_length for one in each), gpu=ready.gpu)

    async def run(self, on_ready: Callable[[], None], on_update: Callable[[Update], None]) -> None:
        """Deliver results until the engine fails."""
        decode = msgspec.msgpack.Decoder(FromEngine).decode
        watcher = asyncio.create_task(self._watch())
        delivering = 0.0  # seconds since the loop was last given a turn
        try:
            while not self.failure:
                data = await self._updates.recv()
                start = time.monotonic()
                message = decode(data)
                if isinstance(message, Failed):
                    self.failure = message.cause
                elif isinstance(message, Ready):
                    self._connect(message)
                    if self.ready:
                        on_ready()
                else:
                    self._deliver(message)
                    on_update(message)
                    delivering += time.monotonic() - start
                    if delivering > BACKLOG_SECONDS:
                        delivering = 0.0
                        await asyncio.sleep(0)
        finally:
            watcher.cancel()
            self.failure = self.failure or "the engine has stopped"
            for output in self.open.values():
                output.wake.set()
            self.open.clear()
            for link in self._links.values():
                link.socket.close(linger=0)
            self._context.destroy(linger=0)

    async def _watch(self) -> None:
        while not (death := self.ranks.death() or self._hang()):
            await asyncio.sleep(WATCH_SECONDS)
        await asyncio.sleep(WATCH_SECONDS)  # a rank's last message says more than its status does
        self.failure = death
        self._updates.close()  # cancels the wait in `run`

    def _hang(self) -> str | None:
        patience = self._options.watchdog_timeout
        if self.silence() > patience:
            return f"a step took more than {patience:g} s (--watchdog-timeout)"
        return None

    def _deliver(self, update: Update) -> None:
        """Results for an aborted request may still arrive."""
        link, find, now = self._links[update.scheduler], self.open.get, time.monotonic()
        link.load = update.load
        for request, count in update.cached_tokens.items():
            if output := find(request):
                output.cached_tokens, output.admitted_at = count, now
        for request, scores in update.prompt_logprobs.items():
            if output := find(request):
                output.prompt_logprobs += scores
        for request, logprobs in update.logprobs.items():
            if output := find(request):
                output.logprobs += logprobs
        for request, token in zip(update.ids, update.tokens, strict=True):
            if output := find(request):
                output.tokens.append(token)
                output.last_token_at = now
                if not output.first_token_at:
                    output.first_token_at = now
                    self.on_first_token(output)
                if output.interval and (len(output.tokens) - 1) % output.interval == 0:
                    output.wake.set()
        for request, reason in update.finished.items():
            if output := self._close(request):
                output.finish = reason
                output.wake.set()
        has_work = link.open or link.load.running or link.load.waiting
        link.silent_since = now if has_work else None
