"""Plain ASGI middleware, which unlike Starlette's lets a route see its caller hang up."""

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from finback.server.errors import ApiError
from finback.server.http.exchange import error_response

OPEN_PATHS = ("/health", "/health_generate", "/metrics")


class KeyGate:
    """Every path needs the key unless it is listed as open, so a new route is guarded too."""

    def __init__(self, app: ASGIApp, keys: tuple[str, ...]) -> None:
        self._app = app
        self._keys = [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] not in OPEN_PATHS and not self._has_key(Headers(scope=scope)):
            app = error_response(scope["path"], ApiError("a valid API key is needed", status=401))
        await app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        return any(
            hmac.compare_digest(each.encode("latin-1"), key)
            for each in offered
            for key in self._keys
        )
