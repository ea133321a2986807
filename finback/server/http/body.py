"""Receiving and parsing a request's body, within bounds on memory and time."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import pydantic_core
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request

from finback.server.errors import ApiError

T = TypeVar("T")

MAX_BODY_BYTES = 32 * 2**20
UPLOAD_BYTES = 512 * 2**20  # for all bodies that are arriving or waiting to be parsed
SILENCE_SECONDS = 60
# Parsed, a token id takes 40 bytes, and a string or container up to several hundred. A float or a
# long integer counts as an object too: writing 4 million back as JSON holds the GIL for 2 s.
MAX_VALUES = 2**22
MAX_OBJECTS = 2**18
NUMBER_SHAPES = bytes.maketrans(b"123456789eE", b"000000000..")  # so 12e3 becomes 00.0
SCANNED_BYTES = 2**18  # at a time
# Within these, a body is prepared on the event loop, which saves a thread's two wake-ups.
QUICK_BYTES = 64 * 2**10
QUICK_QUOTES = 1024
HUGE_BYTES = 2 * 2**20  # beyond this, bodies are prepared one at a time


def _check_size(body: bytearray) -> None:
    """Count what is outside the strings, which only a cheap scan can afford to."""
    values = 0
    objects = 0
    quotes = 0
    escape = b""
    for start in range(0, len(body), SCANNED_BYTES):
        piece = escape + body[start : start + SCANNED_BYTES]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        between = piece.split(b'"')
        outside = b"".join(between[quotes % 2 :: 2]).translate(NUMBER_SHAPES)
        quotes += len(between) - 1
        values += outside.count(b",")
        objects += outside.count(b"{") + outside.count(b"[")
        objects += outside.count(b"0.") + outside.count(b"0" * 10)
        if values > MAX_VALUES or objects + quotes // 2 > MAX_OBJECTS:
            limits = f"{MAX_VALUES} values, and {MAX_OBJECTS} strings, floats, arrays and objects"
            raise ApiError(f"a body may hold at most {limits}", status=413)


def _prepare(body: bytearray, read: Callable[[Any], T]) -> T | ApiError:
    """An error is returned bare: its traceback would keep the parsed body alive."""
    try:
        if len(body) > MAX_OBJECTS:
            _check_size(body)
        try:
            parsed = pydantic_core.from_json(body)
        except ValueError as error:
            raise ApiError(f"body: it is not JSON: {error}") from None
        body.clear()
        return read(parsed)
    except ValidationError as error:
        return ApiError.from_validation(error)
    except ApiError as error:
        error.__context__ = error.__cause__ = None
        return error.with_traceback(None)


class _Upload:
    def __init__(self) -> None:
        self.body = bytearray()
        self.size = 0  # that it holds of the budget
        self.timeout = asyncio.timeout(SILENCE_SECONDS)
        self.evicted = False


class Bodies:
    """All uploads share one budget. When it is spent, the largest unfinished one gives way."""

    def __init__(self) -> None:
        self._room = UPLOAD_BYTES
        self._arriving: set[_Upload] = set()
        self._huge = ThreadPoolExecutor(1)

    async def parse(
        self, request: Request, read: Callable[[Any], T], quick: bool = True, empty: bytes = b""
    ) -> T:
        """`quick` says that the work grows only with the body. `empty` stands in for no body."""
        upload = _Upload()
        try:
            body = await self._receive(request, upload) or bytearray(empty)
            if quick and len(body) <= QUICK_BYTES and body.count(b'"') <= QUICK_QUOTES:
                result = _prepare(body, read)
            else:
                threads = self._huge if len(body) > HUGE_BYTES else None
                loop = asyncio.get_running_loop()
                result = await loop.run_in_executor(threads, _prepare, body, read)
        finally:
            self._release(upload)
        if isinstance(result, ApiError):
            raise result
        return result

    async def _receive(self, request: Request, upload: _Upload) -> bytearray:
        self._arriving.add(upload)
        loop = asyncio.get_running_loop()
        try:
            async with upload.timeout:
                async for piece in request.stream():
                    if upload.size + len(piece) > MAX_BODY_BYTES:
                        raise ApiError(f"the body is over {MAX_BODY_BYTES >> 20} MiB", status=413)
                    upload.body += piece
                    upload.size += len(piece)
                    self._room -= len(piece)
                    while self._room < 0 and self._arriving:
                        self._evict(max(self._arriving, key=lambda each: each.size))
                    if upload.evicted:
                        raise TimeoutError
                    upload.timeout.reschedule(loop.time() + SILENCE_SECONDS)
        except ClientDisconnect:
            raise ApiError("the body was cut short") from None
        except TimeoutError:
            if upload.evicted:
                raise ApiError("too much is being uploaded: try again later", status=503) from None
            raise ApiError(
                f"no more of the body came for {SILENCE_SECONDS} s", status=408
            ) from None
        finally:
            self._arriving.discard(upload)
        return upload.body

    def _evict(self, upload: _Upload) -> None:
        upload.evicted = True
        self._arriving.remove(upload)
        self._release(upload)
        if not upload.timeout.expired():
            upload.timeout.reschedule(0)

    def _release(self, upload: _Upload) -> None:
        self._room += upload.size
        upload.size = 0
        upload.body = bytearray()
