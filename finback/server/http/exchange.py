"""Sending a generation's reply or stream, a little at a time."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from finback.pacing import Pacer
from finback.server.api.base import ApiAdapter
from finback.server.api.encoding import json_pieces
from finback.server.errors import ApiError
from finback.server.generation import Generation
from finback.server.metrics import Metrics
from finback.server.schemas import Json

JSON_HEADERS = [(b"content-type", b"application/json")]
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
WRITTEN_BYTES = 2**17  # at a time; a reply within this has a Content-Length
DONE = b"data: [DONE]\n\n"


def json_response(body: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def error_response(route: str, error: ApiError) -> Response:
    return json_response(error.body(route), error.status)


def _gathered(pieces: Iterator[bytes]) -> bytes:
    """The next pieces. If they are fewer than `WRITTEN_BYTES`, they are the last."""
    gathered = []
    size = 0
    for piece in pieces:
        gathered.append(piece)
        size += len(piece)
        if size >= WRITTEN_BYTES:
            break
    return b"".join(gathered)


class Reply(Response):
    """Sends a generation, and ends it as soon as the caller hangs up."""

    def __init__(self, generation: Generation, adapter: ApiAdapter, metrics: Metrics) -> None:
        super().__init__()
        self._generation = generation
        self._adapter = adapter
        self._metrics = metrics
        self._connected = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            await (self._stream(send) if self._adapter.streamed else self._whole(send))
        finally:
            watcher.cancel()
            self._generation.close()
        await self._generation.free_logprobs()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._connected = False
        self._generation.close()

    async def _whole(self, send: Send) -> None:
        await self._generation.finished()
        pieces = json_pieces(self._adapter.reply(self._generation))
        body = _gathered(pieces)
        length = [(b"content-length", b"%d" % len(body))] if len(body) < WRITTEN_BYTES else []
        await send({"type": "http.response.start", "status": 200, "headers": JSON_HEADERS + length})
        body = await self._send_all_but_last(send, body, pieces)
        await send({"type": "http.response.body", "body": body})

    async def _stream(self, send: Send) -> None:
        generation = self._generation
        adapter = self._adapter
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async for delta in generation.deltas():
                pieces = self._events(adapter.chunks(generation, delta))
                body = _gathered(pieces)
                if len(body) >= WRITTEN_BYTES:
                    body = await self._send_all_but_last(send, body, pieces)
                if body:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            body = b"".join(self._events(adapter.last_chunks(generation)))
            body += b"" if adapter.named_events else DONE
        except ApiError as error:
            if self._connected:
                self._metrics.count_error(error.status)
            body = b"".join(self._events(adapter.error_chunks(error)))
        await send({"type": "http.response.body", "body": body})

    async def _send_all_but_last(self, send: Send, body: bytes, pieces: Iterator[bytes]) -> bytes:
        pacer = Pacer()
        while len(body) >= WRITTEN_BYTES and self._connected:
            await send({"type": "http.response.body", "body": body, "more_body": True})
            if pacer.due():
                await pacer.pause()
            body = _gathered(pieces)
        return body

    def _events(self, chunks: Iterable[Json]) -> Iterator[bytes]:
        named = self._adapter.named_events
        for chunk in chunks:
            yield b"event: %b\ndata: " % chunk["type"].encode() if named else b"data: "
            yield from json_pieces(chunk)
            yield b"\n\n"
