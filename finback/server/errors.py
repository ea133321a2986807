"""Errors as callers see them."""

import re
from typing import Any

from pydantic import ValidationError

LONGEST_MESSAGE = 400
ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.status = param, status

    def body(self) -> dict[str, Any]:
        # The message may quote the caller's text, which need not be short, nor encodable.
        message = str(self)[:LONGEST_MESSAGE].encode(errors="replace").decode()
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {"message": message, "type": kind, "param": self.param, "code": self.status}
        }

    def anthropic_body(self) -> dict[str, Any]:
        kind = ANTHROPIC_TYPES.get(self.status, "api_error")
        message = self.body()["error"]["message"]
        return {"type": "error", "error": {"type": kind, "message": message}}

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
