"""Finished responses, for the turns that follow them."""

from collections import OrderedDict
from typing import NamedTuple

import msgspec

from finback.server.chat.conversation import Message
from finback.server.errors import ApiError
from finback.server.schemas import Json

STORED_BYTES = 256 * 2**20  # for all API keys together


class _Entry(NamedTuple):
    response: bytes
    history: bytes

    @property
    def size(self) -> int:
        return len(self.response) + len(self.history)


def item_id(response_id: str, index: int) -> str:
    """An output item's id tells where it is stored."""
    return f"item_{response_id.removeprefix('resp_')}_{index}"


class Store:
    """Those of one API key. The oldest make room for new ones."""

    def __init__(self, capacity: int) -> None:
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._room = capacity

    def put(self, response: Json, history: list[Message]) -> None:
        entry = _Entry(msgspec.json.encode(response), msgspec.json.encode(history))
        self._entries[response["id"]] = entry
        self._room -= entry.size
        while self._room < 0:
            self._room += self._entries.popitem(last=False)[1].size

    def response(self, name: str) -> bytes:
        return self._entry(name, "response_id").response

    def history(self, name: str) -> list[Message]:
        entry = self._entry(name, "previous_response_id")
        return msgspec.json.decode(entry.history, type=list[Message])

    def items(self, names: set[str]) -> dict[str, Json]:
        """The output items by these ids, and their neighbours."""
        found: dict[str, Json] = {}
        for name in names:
            response_id = "resp_" + name.removeprefix("item_").rpartition("_")[0]
            if name not in found and (entry := self._entries.get(response_id)):
                found |= {
                    item["id"]: item for item in msgspec.json.decode(entry.response)["output"]
                }
            if name not in found:
                raise ApiError(f"no item {name!r} is stored", "input", status=404)
        return found

    def _entry(self, name: str, field: str) -> _Entry:
        if (entry := self._entries.get(name)) is None:
            raise ApiError(f"no response {name!r} is stored", field, status=404)
        return entry
