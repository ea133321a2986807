"""Errors as callers see them."""

import re
from typing import Any

from pydantic import ValidationError

LONGEST_MESSAGE = 400
CALLER_GONE = 499  # nginx's status for a caller who hung up, which is an abort and no error
ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
# Clients and gateways look for these very words before they shorten a history or change models.
OPENAI_FULL = (
    "This model's maximum context length is {context} tokens. "
    "However, your {field} resulted in {tokens} tokens, and the reply needs at least one."
)
FULL_BY_ROUTE = {
    "/v1/messages": "prompt is too long: {tokens} tokens > {most} maximum",
    "/v1/responses": "Your input exceeds the context window of this model. " + OPENAI_FULL,
    "/generate": "The input ({tokens} tokens) is longer than the model's context length "
    "({context} tokens) allows.",
}


class ApiError(Exception):
    """What went wrong with a request, and the status that says so."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code: int | str = status

    def message(self, route: str) -> str:
        # It may quote the caller's text, which need not be short, nor encodable.
        return str(self)[:LONGEST_MESSAGE].encode(errors="replace").decode()

    def body(self, route: str) -> dict[str, Any]:
        message = self.message(route)
        if route.startswith("/v1/messages"):
            kind = ANTHROPIC_TYPES.get(self.status, "api_error")
            return {"type": "error", "error": {"type": kind, "message": message}}
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    @staticmethod
    def from_validation(error: ValidationError) -> "ApiError":
        # Of a union's alternatives, the one that got furthest is the one the caller meant.
        found = error.errors(include_url=False, include_input=False, include_context=False)
        first = found[0]["loc"][:1]
        deepest = max((e for e in found if e["loc"][:1] == first), key=lambda e: len(e["loc"]))
        # Locations also name the alternatives of unions, by their types.
        parts = (str(part) for part in deepest["loc"])
        path = ".".join(p for p in parts if re.fullmatch("[a-z_0-9]+", p) and p != "str")
        param = str(first[0])[:LONGEST_MESSAGE] if first else None
        return ApiError(f"{path or 'body'}: {deepest['msg']}", param)


class ContextFull(ApiError):
    """A prompt that leaves no room for a reply."""

    def __init__(self, field: str, tokens: int, context: int) -> None:
        self._figures = {"field": field, "tokens": tokens, "context": context, "most": context - 1}
        super().__init__(OPENAI_FULL.format_map(self._figures), field.partition(".")[0])
        self.code = "context_length_exceeded"

    def message(self, route: str) -> str:
        return FULL_BY_ROUTE.get(route, OPENAI_FULL).format_map(self._figures)
