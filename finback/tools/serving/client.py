"""Sending streamed requests on a schedule, and timing every chunk."""

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from finback.tools import remote
from finback.tools.serving.workloads import Prompt

ROUTES = {
    "sglang": "generate", "sglang-native": "generate", "finback": "generate",
    "sglang-oai": "v1/completions", "vllm": "v1/completions", "openai": "v1/completions",
    "sglang-oai-chat": "v1/chat/completions", "vllm-chat": "v1/chat/completions",
    "openai-chat": "v1/chat/completions",
}  # fmt: skip


class Counts(Struct):
    completion_tokens: int | None = None


class Piece(Struct):
    content: str | None = None
    reasoning_content: str | None = None


class Choice(Struct):
    text: str | None = None
    delta: Piece | None = None
    finish_reason: str | None = None


class Meta(Counts):
    finish_reason: Any = None


class Chunk(Struct):
    """Only these fields are built; the decoder skips the rest."""

    text: str | None = None
    meta_info: Meta | None = None
    choices: list[Choice] = []
    usage: Counts | None = None
    error: Any = None


decode_chunk = msgspec.json.Decoder(Chunk).decode


@dataclass(slots=True)
class Trace:
    """One request. Times are `perf_counter`'s."""

    prompt: Prompt
    sent: float = 0
    ended: float = 0
    times: list[float] = field(default_factory=list)  # of the chunks with text
    counts: list[int] = field(default_factory=list)  # tokens so far at each, if the server says
    texts: list[str] = field(default_factory=list)
    tokens: int | None = None
    complete: bool = False
    error: str | None = None

    def read(self, data: bytes, now: float) -> None:
        self.ended = now
        if data.strip() == b"[DONE]":
            self.complete = True
            return
        chunk = decode_chunk(data)
        if chunk.error:
            raise aiohttp.ClientError(f"the stream failed: {str(chunk.error)[:300]}")
        if meta := chunk.meta_info:  # /generate repeats all earlier text
            count = meta.completion_tokens or 0
            before = self.counts[-1] if self.counts else 0
            if chunk.text and count > before:
                self.times.append(now)
                self.counts.append(count)
            self.texts = [chunk.text or ""]
            self.tokens = meta.completion_tokens
            self.complete = meta.finish_reason is not None
        if chunk.usage:
            self.tokens = chunk.usage.completion_tokens
        for choice in chunk.choices:
            self.complete = choice.finish_reason is not None
            delta = choice.delta
            if text := choice.text or (delta and (delta.content or delta.reasoning_content)):
                self.times.append(now)
                self.texts.append(text)


class Client:
    """Sends prompts to one route, and keeps a `Trace` of each."""

    def __init__(
        self, http: aiohttp.ClientSession, route: str, model: str, extra: dict[str, Any]
    ) -> None:
        self._http = http
        self._route = route
        self._model = model
        self._extra = extra

    def _body(self, prompt: Prompt) -> dict[str, Any]:
        greedy = {"temperature": 0, "ignore_eos": True}
        if self._route == "generate":
            given = "text" if isinstance(prompt.content, str) else "input_ids"
            params = (
                greedy | {"max_new_tokens": prompt.output} | self._extra.get("sampling_params", {})
            )
            return {given: prompt.content, "stream": True, **self._extra, "sampling_params": params}
        body = {"model": self._model, "max_tokens": prompt.output, "stream": True, **greedy}
        messages = {"messages": [{"role": "user", "content": prompt.content}]}
        asked = messages if "chat" in self._route else {"prompt": prompt.content}
        return {**body, **asked, "stream_options": {"include_usage": True}, **self._extra}

    async def send(self, prompt: Prompt) -> Trace:
        body = msgspec.json.encode(self._body(prompt))
        json = {"Content-Type": "application/json"}
        rest = b""
        trace = Trace(prompt, sent=perf_counter())
        try:
            async with self._http.post(self._route, data=body, headers=json) as response:
                await remote.check_status(response)
                async for data in response.content.iter_any():
                    now = perf_counter()
                    *lines, rest = (rest + data).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data:"):
                            trace.read(line[5:], now)
            trace.error = None if trace.complete else "the stream ended before its answer did"
        except (*remote.FAILURES, msgspec.MsgspecError) as error:
            trace.error = remote.describe(error)
        return trace

    async def load(
        self,
        prompts: list[Prompt],
        rate: float,
        concurrency: int | None,
        seed: int,
        done: Callable[[], object],
    ) -> list[Trace]:
        """Poisson arrivals at `rate` a second, with at most `concurrency` in flight."""
        slots = asyncio.Semaphore(concurrency or len(prompts))
        rng = random.Random(seed)
        due = perf_counter()
        tasks = []

        async def one(prompt: Prompt) -> Trace:
            async with slots:
                trace = await self.send(prompt)
            done()
            return trace

        for prompt in prompts:
            await asyncio.sleep(max(due - perf_counter(), 0))
            tasks.append(asyncio.create_task(one(prompt)))
            due += rng.expovariate(rate)
        return await asyncio.gather(*tasks)
