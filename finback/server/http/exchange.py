"""One HTTP exchange on a generating route: read, validate, submit, answer, clean up."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from finback.server.errors import ApiError
from finback.server.generation import Delta, Generation, Job
from finback.server.schemas import Json
from finback.server.service import Service

MAX_BODY_BYTES = 32 * 2**20
QUICK_BODY_BYTES = 64 * 2**10  # larger ones are prepared off the event loop
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

T = TypeVar("T")


class Translation(ABC):
    """A route's dialect. Making one validates the body and sets these two."""

    jobs: list[Job]
    streamed: bool
    done = b"data: [DONE]\n\n"

    @abstractmethod
    def reply(self, generation: Generation) -> Any:
        """The whole answer, once every choice has finished."""

    @abstractmethod
    def chunks(self, generation: Generation, delta: Delta) -> list[Json]: ...

    def last_chunks(self, generation: Generation) -> list[Json]:
        return []

    def error(self, error: ApiError) -> Json:
        """The chunk that ends a failed stream."""
        return error.body()

    def frame(self, chunk: Json) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(chunk)


Translate = Callable[[Service, bytearray], Translation]


def json_response(body: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def error_response(path: str, error: ApiError) -> Response:
    body = error.anthropic_body() if path.startswith("/v1/messages") else error.body()
    return json_response(body, error.status)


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


async def parse(request: Request, service: Service, read: Callable[[Service, bytearray], T]) -> T:
    body = await _read_body(request)
    try:
        if len(body) <= QUICK_BODY_BYTES:
            return read(service, body)
        return await asyncio.to_thread(read, service, body)
    except ValidationError as error:
        raise ApiError.from_validation(error) from None


async def answer(request: Request, service: Service, translate: Translate) -> Response:
    translation = await parse(request, service, translate)
    return Reply(await service.start(translation.jobs, translation.streamed), translation)


class Reply(Response):
    """Sends a generation, and ends it as soon as the caller hangs up."""

    def __init__(self, generation: Generation, translation: Translation) -> None:
        super().__init__()
        self._generation, self._translation = generation, translation
        self._id_header = (b"x-request-id", generation.id.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._translation.streamed:
                await self._stream(send)
            else:
                await self._generation.finished()
                response = json_response(self._translation.reply(self._generation))
                response.raw_headers.append(self._id_header)
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._generation.close()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._generation.close()

    async def _stream(self, send: Send) -> None:
        generation, translation = self._generation, self._translation
        headers = [*STREAM_HEADERS, self._id_header]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for delta in generation.deltas():
                if body := b"".join(map(translation.frame, translation.chunks(generation, delta))):
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            body = b"".join(map(translation.frame, translation.last_chunks(generation)))
            body += translation.done
        except ApiError as error:
            body = translation.frame(translation.error(error))
        await send({"type": "http.response.body", "body": body})
