"""What every request passes: its key is checked, it gets an id, and its status is recorded.

It is plain ASGI middleware, which unlike Starlette's lets a route see its caller hang up.
"""

import hmac
import logging
import re
import secrets
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from finback.server.errors import CALLER_GONE, ApiError
from finback.server.generation import Caller
from finback.server.http.exchange import error_response
from finback.server.metrics import Metrics

access_log = logging.getLogger("finback.access")

OPEN_PATHS = ("/health", "/health_generate", "/metrics")
POLLED_PATHS = (*OPEN_PATHS, "/v1/loads", "/get_load")  # by gateways, every few seconds
REQUEST_ID = re.compile(r"[ -~]{1,256}")  # which is safe in a log line and a header


class Gate:
    """Every path needs a key unless it is listed as open, so a new route is guarded too."""

    def __init__(self, app: ASGIApp, keys: tuple[str, ...], metrics: Metrics) -> None:
        self._app = app
        self._keys = [key.encode() for key in keys]
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        request_id = headers.get("x-request-id", "")
        if not REQUEST_ID.fullmatch(request_id):
            request_id = secrets.token_hex(16)

        # No coroutine of its own, since each chunk of a stream passes here.
        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                self._record(scope, message["status"], request_id)
            return send(message)

        app = self._app
        key = self._key_index(headers) if self._keys else 0
        if key is not None:
            scope["caller"] = Caller(key, request_id)
        elif scope["path"] not in OPEN_PATHS:
            app = error_response(scope["path"], ApiError("a valid API key is needed", status=401))
        await app(scope, receive, send_with_id)

    def _key_index(self, headers: Headers) -> int | None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        for each in offered:
            for index, key in enumerate(self._keys):
                if hmac.compare_digest(each.encode("latin-1"), key):
                    return index
        return None

    def _record(self, scope: Scope, status: int, request_id: str) -> None:
        if scope["path"] in POLLED_PATHS:
            return
        if status >= 400 and status != CALLER_GONE:
            self._metrics.count_error(status)
        host = (scope.get("client") or ["-"])[0]
        # %r, so that a path cannot forge a line
        access_log.info(
            "%s %s %.200r %d %s", host, scope["method"], scope["path"], status, request_id
        )
