"""The frontend's end of the engine: submit token ids, and have the results delivered."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import zmq
import zmq.asyncio

from finback.engine.messages import (
    Abort,
    Failed,
    Finish,
    Flush,
    FromEngine,
    Load,
    Logprob,
    Ready,
    Submit,
    ToEngine,
    Update,
)
from finback.engine.processes import Ranks

WATCH_SECONDS = 0.25  # between looks at the ranks' processes


@dataclass(slots=True)
class Output:
    """All that the engine has returned for one request."""

    wake: asyncio.Event  # is set when the request ends
    eager: bool  # and then for each token too
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    cached_tokens: int = 0
    finish: Finish | None = None
    submitted_at: float = field(default_factory=time.monotonic)
    admitted_at: float = 0
    first_token_at: float = 0
    last_token_at: float = 0


class EngineClient:
    def __init__(self, ranks: Ranks, patience: float) -> None:
        """`patience` is how many seconds a step may take."""
        self.ranks, self.load = ranks, Load()
        self._patience, self._heard_at = patience, 0.0
        self.ready: Ready | None = None
        self.failure: str | None = None
        self.open: dict[int, Output] = {}
        self._context = zmq.asyncio.Context()
        self._updates = self._context.socket(zmq.PULL)
        self._updates.bind(f"ipc://{ranks.folder}/updates")
        self._requests = zmq.Socket[bytes](self._context, zmq.PUSH)
        self._requests.sndhwm = 0  # sending never blocks the event loop
        self._requests.connect(f"ipc://{ranks.folder}/rank0")

    def submit(self, requests: list[tuple[Submit, Output]]) -> None:
        if not self.open:
            self._heard_at = time.monotonic()
        self._send([submit for submit, _ in requests])
        self.open.update((submit.id, output) for submit, output in requests)

    def abort(self, ids: list[int]) -> None:
        if aborts := [Abort(each) for each in ids if self.open.pop(each, None)]:
            self._send([*aborts])

    def flush(self) -> None:
        self._send([Flush()])

    def _send(self, messages: ToEngine) -> None:
        self._requests.send(msgspec.msgpack.encode(messages))

    async def run(self, on_ready: Callable[[], None], on_update: Callable[[Update], None]) -> None:
        """Deliver results until the engine fails."""
        decode = msgspec.msgpack.Decoder(FromEngine).decode
        watcher = asyncio.create_task(self._watch())
        try:
            while not self.failure:
                message = decode(await self._updates.recv())
                if isinstance(message, Failed):
                    self.failure = message.cause
                elif isinstance(message, Ready):
                    self.ready = message
                    on_ready()
                else:
                    self._deliver(message)
                    on_update(message)
                    await asyncio.sleep(0)  # a backlog must not keep HTTP from running
        finally:
            watcher.cancel()
            self.failure = self.failure or "the engine has stopped"
            for output in self.open.values():
                output.wake.set()
            self.open.clear()
            self._requests.close(linger=0)
            self._context.destroy(linger=0)

    async def _watch(self) -> None:
        while not (death := self.ranks.death() or self._hang()):
            await asyncio.sleep(WATCH_SECONDS)
        await asyncio.sleep(WATCH_SECONDS)  # a rank's last message says more than its status does
        self.failure = death
        self._updates.close()  # cancels the wait in `run`

    def _hang(self) -> str | None:
        if self.open and time.monotonic() - self._heard_at > self._patience:
            return f"a step took more than {self._patience:g} s (--watchdog-timeout)"
        return None

    def _deliver(self, update: Update) -> None:
        """Results for an aborted request may still arrive."""
        self.load, find = update.load, self.open.get
        self._heard_at = now = time.monotonic()
        for request, count in update.cached_tokens.items():
            if output := find(request):
                output.cached_tokens, output.admitted_at = count, now
        for request, scores in update.prompt_logprobs.items():
            if output := find(request):
                output.prompt_logprobs += scores
        for request, logprob in update.logprobs.items():
            if output := find(request):
                output.logprobs.append(logprob)
        for request, token in zip(update.ids, update.tokens, strict=True):
            if output := find(request):
                output.tokens.append(token)
                output.first_token_at, output.last_token_at = output.first_token_at or now, now
                if output.eager:
                    output.wake.set()
        for request, reason in update.finished.items():
            if output := self.open.pop(request, None):
                output.finish = reason
                output.wake.set()
