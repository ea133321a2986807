"""The token ids of recent turns. An agent sends its whole history again with every request."""

from array import array
from collections.abc import Callable
from hashlib import sha256
from threading import Lock

from cachetools import LRUCache

CACHED_BYTES = 256 * 2**20
ENTRY_BYTES = 400  # beside its ids: the key, the array's header and the cache's own records

EncodeParts = Callable[[list[str]], list[list[int]]]


class TokenCache:
    """Ids by the digest of a text and its owner. It may be used from several threads.

    Owners share nothing, or a quick answer would confirm a guess at another's text.
    """

    def __init__(self, encode: EncodeParts, capacity: int = CACHED_BYTES) -> None:
        self._encode = encode
        self._entries: LRUCache[bytes, array[int]] = LRUCache(capacity, _entry_bytes)
        self._lock = Lock()

    def encode(self, parts: list[str], owner: str) -> list[int]:
        """The ids of all the parts, end to end."""
        prefix = sha256(owner.encode()).digest()
        keys = [sha256(prefix + part.encode()).digest() for part in parts]
        with self._lock:
            found = {key: self._entries[key] for key in keys if key in self._entries}

        missing = {key: part for key, part in zip(keys, parts, strict=True) if key not in found}
        encoded = self._encode(list(missing.values()))
        fresh = {key: array("i", ids) for key, ids in zip(missing, encoded, strict=True)}
        with self._lock:
            for key, ids in fresh.items():
                if _entry_bytes(ids) <= self._entries.maxsize:
                    self._entries[key] = ids

        found |= fresh
        return array("i", b"".join(found[key] for key in keys)).tolist()


def _entry_bytes(ids: "array[int]") -> int:
    return ENTRY_BYTES + ids.itemsize * len(ids)
