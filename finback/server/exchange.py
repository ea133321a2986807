"""One HTTP exchange on a generating route: read, validate, submit, answer, clean up."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import msgspec
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from finback.server.errors import ApiError
from finback.server.generation import Delta, Generation, Job
from finback.server.service import Service

MAX_BODY_BYTES = 32 * 2**20
QUICK_BODY_BYTES = 64 * 2**10  # larger ones are prepared off the event loop
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

Json = dict[str, Any]


class Translation(ABC):
    """A route's dialect. Making one validates the body and sets these two."""

    jobs: list[Job]
    streamed: bool

    @abstractmethod
    def reply(self, generation: Generation) -> Any:
        """The whole answer, once every choice has finished."""

    @abstractmethod
    def chunk(self, generation: Generation, delta: Delta) -> Json | None: ...

    def last_chunk(self, generation: Generation) -> Json | None:
        return None


def json_response(body: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


async def _read_body(request: Request) -> bytearray:
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BODY_BYTES:
                raise ApiError(f"the body is over {MAX_BODY_BYTES >> 20} MiB", status=413)
    except ClientDisconnect:
        raise ApiError("the body was cut short") from None
    return body


async def answer(
    request: Request, service: Service, translate: Callable[[Service, bytearray], Translation]
) -> Response:
    body = await _read_body(request)
    try:
        if len(body) <= QUICK_BODY_BYTES:
            translation = translate(service, body)
        else:
            translation = await asyncio.to_thread(translate, service, body)
    except ValidationError as error:
        raise ApiError.from_validation(error) from None
    return Reply(service.start(translation.jobs, translation.streamed), translation)


class Reply(Response):
    """Sends a generation, and ends it as soon as the caller hangs up."""

    def __init__(self, generation: Generation, translation: Translation) -> None:
        super().__init__()
        self._generation, self._translation = generation, translation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._translation.streamed:
                await self._stream(send)
            else:
                await (await self._fold())(scope, receive, send)
        finally:
            watcher.cancel()
            self._generation.close()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._generation.close()

    async def _fold(self) -> Response:
        try:
            async for _ in self._generation.deltas():
                pass
        except ApiError as error:
            return json_response(error.body(), error.status)
        return json_response(self._translation.reply(self._generation))

    async def _stream(self, send: Send) -> None:
        generation, translation = self._generation, self._translation
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async for delta in generation.deltas():
                if event := _event(translation.chunk(generation, delta)):
                    await send({"type": "http.response.body", "body": event, "more_body": True})
            ending = _event(translation.last_chunk(generation)) + b"data: [DONE]\n\n"
        except ApiError as error:
            ending = _event(error.body())
        await send({"type": "http.response.body", "body": ending})


def _event(chunk: Json | None) -> bytes:
    return b"" if chunk is None else b"data: %b\n\n" % msgspec.json.encode(chunk)
