"""Replies as JSON. An iterator in a reply is an array that is built only as it is written."""

from collections.abc import Iterator
from typing import Any

import msgspec

_encode = msgspec.json.Encoder().encode


def json_pieces(value: Any) -> Iterator[bytes]:
    """Little work lies between one piece and the next."""
    try:
        whole = _encode(value)
    except TypeError:  # it is an iterator, or holds one
        yield from _object_pieces(value) if isinstance(value, dict) else _array_pieces(value)
    else:
        yield whole


def _object_pieces(value: dict[str, Any]) -> Iterator[bytes]:
    for index, (key, each) in enumerate(value.items()):
        yield (b"," if index else b"{") + _encode(key) + b":"
        yield from json_pieces(each)
    yield b"}"


def _array_pieces(value: Any) -> Iterator[bytes]:
    yield b"["
    for index, each in enumerate(value):
        if index:
            yield b","
        yield from json_pieces(each)
    yield b"]"


def plain(value: Any) -> Any:
    """What a caller over HTTP would get."""
    return msgspec.json.decode(b"".join(json_pieces(value)))
