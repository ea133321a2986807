"""The one internal request, and the one stream of events that every route translates."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from typing import NamedTuple

from finback.engine.client import EngineClient, Output
from finback.pacing import Pacer
from finback.server.choice import Choice, Delta
from finback.server.errors import CALLER_GONE, ApiError
from finback.server.jobs import Job
from finback.server.metrics import Metrics

Names = Callable[[int], Collection[str]]  # by which /abort_request finds the choice of an index

# In one message to the engine, so that a huge batch does not hold up the event loop.
SUBMITTED_JOBS = 1024
SUBMITTED_TOKENS = 2**18
FREED_LOGPROBS = 4096  # at a time


class Caller(NamedTuple):
    """Who made a request."""

    key: int = 0  # which of the API keys it came with
    request_id: str = ""


def tenant_salt(key: int, salt: str) -> str:
    """Only requests with the same one share cached prefixes and cached token ids."""
    return f"{key}:{salt}"


class Generation:
    """The jobs of one request, from submission until `close`."""

    def __init__(
        self,
        engine: EngineClient,
        metrics: Metrics,
        jobs: list[Job],
        interval: int,
        on_close: Callable[["Generation"], None],
    ) -> None:
        """`interval` is the tokens in a chunk of a stream, or 0 for a reply in one piece."""
        self._engine = engine
        self._metrics = metrics
        self._on_close = on_close
        self._wake = asyncio.Event()
        self._closed = False
        self.choices = [
            # Stop strings are watched here, so they need to see each token.
            Choice(index, job, Output(self._wake, interval or (1 if job.text.stops else 0)))
            for index, job in enumerate(jobs)
        ]
        self.completion_tokens = 0
        self.prompt_tokens = sum(len(job.submit.prompt) for job in jobs if job.sample == 0)

    async def submit(self) -> None:
        batch: list[Choice] = []
        tokens = 0
        for choice in self.choices:
            if len(batch) == SUBMITTED_JOBS or tokens > SUBMITTED_TOKENS:
                self._send(batch)
                await asyncio.sleep(0)
                batch = []
                tokens = 0
            batch.append(choice)
            tokens += len(choice.job.submit.prompt)
        self._send(batch)

    def _send(self, batch: list[Choice]) -> None:
        if self._engine.failure:
            raise ApiError("the server is stopping", status=503)
        self._engine.submit([(c.job.submit, c.output) for c in batch if not c.aborted])

    async def deltas(self) -> AsyncIterator[Delta]:
        """A reader that falls behind gets fewer, larger deltas."""
        running = self.choices
        pacer = Pacer()
        while running:
            if not self._wake.is_set():
                await self._wake.wait()
                pacer.restart()
            self._wake.clear()
            for choice in running:
                if choice.behind and not self._closed:
                    delta = self._advance(choice, pacer)
                    if choice.behind:
                        self._wake.set()
                    yield delta
                    if pacer.due():
                        await pacer.pause()
            if self._closed:
                raise ApiError("the caller has gone", status=CALLER_GONE)
            running = [choice for choice in running if not choice.finish]
            if running and self._engine.failure:
                raise ApiError("the engine has failed", status=500)

    def _advance(self, choice: Choice, pacer: Pacer) -> Delta:
        delta = choice.advance(pacer)
        self.completion_tokens += len(delta.tokens)
        if choice.finish:
            self._engine.abort([choice.job.submit.id])  # it does not know of stop strings
            self._metrics.count_ending(choice.output, aborted=choice.finish == "abort")
        return delta

    async def finished(self) -> None:
        async for _ in self.deltas():
            pass

    async def free_logprobs(self) -> None:
        """Once it is closed. Millions of them, freed at once, would hold up the event loop."""
        pacer = Pacer()
        for choice in self.choices:
            for logprobs in (choice.output.logprobs, choice.output.prompt_logprobs):
                while logprobs:
                    del logprobs[-FREED_LOGPROBS:]
                    if pacer.due():
                        await pacer.pause()

    def abort(self, choices: list[Choice]) -> None:
        """They end with what they have, and the caller gets its reply."""
        for choice in choices:
            choice.aborted = True
        self._engine.abort([choice.job.submit.id for choice in choices])
        self._wake.set()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            unfinished = [choice for choice in self.choices if not choice.finish]
            self.abort(unfinished)
            self._metrics.count_aborts(len(unfinished))
            self._on_close(self)
