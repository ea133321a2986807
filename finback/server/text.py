"""Tokens to text as they arrive. However the tokens are grouped, the text is the same."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back half characters, and whatever may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str] = (), keep_stop: bool = False) -> None:
        self._stops, self._keep_stop = stops, keep_stop
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._held = ""
        self.length = 0  # characters decoded so far, the held ones too
        self.matched: str | None = None

    def add(self, data: bytes, last: bool = False, may_stop: bool = True) -> str:
        """The text that is now certain. Once `matched` is set, the stream has ended."""
        new = self._decode(data, last)
        self.length += len(new)
        if not self._stops:
            return new
        text, old = self._held + new, len(self._held)
        # The stop that ends first wins, as it would if the text came a character at a time.
        starts = ((text.find(stop, max(old - len(stop) + 1, 0)), stop) for stop in self._stops)
        found = [(start + len(stop), start, stop) for start, stop in starts if start >= 0]
        if found and may_stop:
            end, start, self.matched = min(found)
            return text[: end if self._keep_stop else start]
        certain = len(text) if last else min(_unfinished(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]


def _unfinished(text: str, stop: str) -> int:
    """Where the longest tail of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
