"""Errors as callers see them."""

from typing import Any

from pydantic import ValidationError

LONGEST_MESSAGE = 400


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

    @staticmethod
    def from_validation(error: ValidationError) -> "ApiError":
        # Of a union's alternatives, the one that got furthest is the one the caller meant.
        found = error.errors(include_url=False, include_input=False, include_context=False)
        first = found[0]["loc"][:1]
        deepest = max((e for e in found if e["loc"][:1] == first), key=lambda e: len(e["loc"]))
        names = [str(p) for p in deepest["loc"] if isinstance(p, int) or p.isidentifier()]
        path = ".".join(name for name in names if name not in ("str", "int", "SamplingParams"))
        param = str(first[0])[:LONGEST_MESSAGE] if first else None
        return ApiError(f"{path or 'body'}: {deepest['msg']}", param)
