"""Ending connections that hold a socket or memory, and send no request."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from finback.server.http import body

# Longer than a load balancer's usual 60 s, or it would send requests into closing connections.
KEEP_ALIVE_SECONDS = 75
MAX_HEAD_BYTES = 2**20


class Connection(HttpToolsProtocol):
    """uvicorn bounds neither the time nor the size of a request's head."""

    _deadline: asyncio.TimerHandle | None = None
    _head_bytes: int | None = 0  # None while a request's body may still come

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head(body.SILENCE_SECONDS)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes is not None and self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response("The request's head is too long.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self.cycle and self.cycle.response_complete:
            self._expect_head(body.SILENCE_SECONDS)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._stop_waiting()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._head_bytes = 0

    def on_response_complete(self) -> None:
        # Any byte stops uvicorn's own timer, such as the rest of a body that was refused.
        if not self.pipeline and not self.transport.is_closing():
            self._expect_head(KEEP_ALIVE_SECONDS)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def _expect_head(self, seconds: float) -> None:
        self._stop_waiting()
        self._deadline = self.loop.call_later(seconds, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
