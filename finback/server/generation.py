"""The one internal request, and the one stream of events that every route translates."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

from finback.engine.client import EngineClient, Output
from finback.engine.messages import Finish, Submit
from finback.server.errors import ApiError
from finback.server.text.detokenizer import TextStream
from finback.server.text.tokenizer import Encoded

DEAD_END = "the grammar cannot be followed: it is too complex, or has a dead end"
FAILURES = {
    "not finite": ("the model's logits were not finite", None, 500),
    "grammar failed": (DEAD_END, None, 400),
}


class Form(NamedTuple):
    """What a request's parameters ask of its text."""

    pieces: list[bytes]
    stops: list[str]
    keep_stop: bool
    stop_pattern: Any
    grammars: tuple[str, str] | None  # as JSON, and the field that asked for them

    @property
    def watches_text(self) -> bool:
        return bool(self.stops or self.stop_pattern)


class Job(NamedTuple):
    """One validated sample of one prompt."""

    submit: Submit
    prompt: Encoded
    sample: int  # of the prompt's `n`
    form: Form


class Choice:
    """A job's progress. `count` tokens of its output have been turned into text."""

    def __init__(self, index: int, job: Job, output: Output) -> None:
        self.index, self.job, self.output = index, job, output
        self.count, self.text = 0, ""
        self.offsets: list[int] = []  # of each token in the text, if logprobs were asked for
        self.finish: Finish | None = None
        self.matched: str | int | None = None
        self._stream = TextStream(job.form.stops, job.form.keep_stop, job.form.stop_pattern)

    def advance(self) -> "Delta | None":
        job, output, first = self.job, self.output, self.count
        if self.finish or (first == len(output.tokens) and not output.finish):
            return None
        if output.finish in FAILURES:
            raise ApiError(*FAILURES[output.finish])
        pieces = [job.form.pieces[token] for token in output.tokens[first:]]
        if output.finish == "stop" and not job.form.keep_stop:
            pieces[-1] = b""
        if job.form.watches_text or job.submit.top_logprobs is not None:
            text = self._add_each(pieces)
        else:
            text, self.count = self._stream.add(b"".join(pieces)), len(output.tokens)
        if output.finish and not self._stream.matched:
            text += self._stream.add(b"", last=True)
        if self._stream.matched:
            self.finish, self.matched = "stop", self._stream.matched
        elif output.finish:
            self.finish = output.finish
            self.matched = output.tokens[-1] if output.finish == "stop" else None
        self.text += text
        return Delta(self, text, range(first, self.count))

    def _add_each(self, pieces: list[bytes]) -> str:
        texts, least = [], self.job.submit.sampling.min_tokens
        for piece in pieces:
            self.offsets.append(self._stream.length)
            self.count += 1
            texts.append(self._stream.add(piece, may_stop=self.count >= least))
            if self._stream.matched:
                break
        return "".join(texts)

    def whole(self) -> "Delta":
        return Delta(self, self.text, range(self.count))


class Delta(NamedTuple):
    choice: Choice
    text: str
    tokens: range  # positions in the choice's output


class Generation:
    """The jobs of one HTTP request, from submission until `close`."""

    def __init__(
        self,
        engine: EngineClient,
        jobs: list[Job],
        interval: int,
        on_close: Callable[["Generation"], None],
    ) -> None:
        """`interval` is the tokens in a chunk of a stream, or 0 for a reply in one piece."""
        self._engine, self._wake, self._closed = engine, asyncio.Event(), False
        self.id, self._on_close = uuid.uuid4().hex, on_close
        self.choices = [
            Choice(index, job, Output(self._wake, interval or int(job.form.watches_text)))
            for index, job in enumerate(jobs)
        ]
        self.completion_tokens = 0
        self.prompt_tokens = sum(len(job.submit.prompt) for job in jobs if job.sample == 0)
        engine.submit([(choice.job.submit, choice.output) for choice in self.choices])

    async def deltas(self) -> AsyncIterator[Delta]:
        """A reader that falls behind gets fewer, larger deltas."""
        running = self.choices
        while running:
            await self._wake.wait()
            self._wake.clear()
            if self._closed:
                raise ApiError("the caller has gone", status=499)
            for choice in running:
                if delta := choice.advance():
                    self.completion_tokens += len(delta.tokens)
                    if choice.finish:
                        self._engine.abort([choice.job.submit.id])
                    yield delta
            running = [choice for choice in running if not choice.finish]
            if running and self._engine.failure:
                raise ApiError("the engine has failed", status=500)

    async def finished(self) -> None:
        async for _ in self.deltas():
            pass

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._engine.abort([choice.job.submit.id for choice in self.choices])
            self._wake.set()
            self._on_close(self)
