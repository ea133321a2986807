"""The frontend's end of the engine: submit token ids, and have the results delivered."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import zmq
import zmq.asyncio

from finback.engine import network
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
from finback.engine.processes import WATCH_SECONDS, Ranks
from finback.engine.router import Router

# A backlog is delivered before any stream writes, so a frontend that falls behind sends fewer,
# larger chunks and catches up. Past so many updates, HTTP gets its turn all the same.
UPDATES_A_TURN = 256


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
    heard_at: float = 0


class EngineClient:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self._options = ranks, ranks.placement.options
        self.ready: Ready | None = None  # all the pools together, and the least of the limits
        self.failure: str | None = None
        self.open: dict[int, Output] = {}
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

    def submit(self, requests: list[tuple[Submit, Output]]) -> None:
        batches, links = defaultdict[int, ToEngine](list), self._links
        for submit, output in requests:
            output.scheduler = self._router.choose(
                submit, [links[i].open for i in range(len(links))]
            )
            link = links[output.scheduler]
            link.heard_at = link.heard_at if link.open else time.monotonic()
            link.open += 1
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
            self._links[scheduler].socket.send(encode_batch(messages))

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
        watcher, delivered = asyncio.create_task(self._watch()), itertools.count(1)
        try:
            while not self.failure:
                message = decode(await self._updates.recv())
                if isinstance(message, Failed):
                    self.failure = message.cause
                elif isinstance(message, Ready):
                    self._connect(message)
                    if self.ready:
                        on_ready()
                else:
                    self._deliver(message)
                    on_update(message)
                    if next(delivered) % UPDATES_A_TURN == 0:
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
        patience, now = self._options.watchdog_timeout, time.monotonic()
        if any(link.open and now - link.heard_at > patience for link in self._links.values()):
            return f"a step took more than {patience:g} s (--watchdog-timeout)"
        return None

    def _deliver(self, update: Update) -> None:
        """Results for an aborted request may still arrive."""
        link, find, now = self._links[update.scheduler], self.open.get, time.monotonic()
        link.load, link.heard_at = update.load, now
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
                output.first_token_at, output.last_token_at = output.first_token_at or now, now
                if output.interval and (len(output.tokens) - 1) % output.interval == 0:
                    output.wake.set()
        for request, reason in update.finished.items():
            if output := self._close(request):
                output.finish = reason
                output.wake.set()
