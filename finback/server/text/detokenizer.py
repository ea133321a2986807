"""Tokens to text as they arrive. However the tokens are grouped, the text is the same."""

import codecs
from collections.abc import Sequence
from typing import Any

import re2

from finback.server.errors import ApiError

PATTERN_REACH = 1024  # characters that a stop pattern looks back
PATTERN_BYTES, PATTERN_STEPS = 2**20, 1000  # of RE2's memory and program, which bound its time


def stop_pattern(patterns: Sequence[str]) -> Any:
    """RE2 never backtracks, so no pattern can hold up the event loop."""
    options = re2.Options()
    options.log_errors, options.max_mem, options.never_capture = False, PATTERN_BYTES, True
    try:
        pattern = re2.compile("|".join(f"(?:{each})" for each in patterns), options)
    except re2.error as error:
        raise ApiError(
            f"stop_regex: {error.args[0].decode(errors='replace')}", "stop_regex"
        ) from None
    if pattern.programsize > PATTERN_STEPS:
        raise ApiError("stop_regex: the pattern is too large", "stop_regex")
    return pattern


class TextStream:
    """Holds back half characters, and whatever may turn out to be the start of a stop string."""

    def __init__(
        self, stops: Sequence[str] = (), keep_stop: bool = False, pattern: Any = None
    ) -> None:
        self._pattern, self._recent = pattern, ""
        self._stops, self._keep_stop = stops, keep_stop
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._held = ""
        self.length = 0  # characters decoded so far, the held ones too
        self.matched: str | None = None

    def add(self, data: bytes, last: bool = False, may_stop: bool = True) -> str:
        """The text that is now certain. Once `matched` is set, the stream has ended."""
        new = self._decode(data, last)
        self.length += len(new)
        if self._pattern and new:
            earlier = self._recent[-PATTERN_REACH:]
            self._recent = earlier + new
            if may_stop and (found := self._pattern.search(self._recent)) and found[0]:
                text = self._before_stops(new[: max(found.end() - len(earlier), 0)], True, True)
                self.matched = self.matched or found[0]
                return text
        return self._before_stops(new, last, may_stop) if self._stops else new

    def _before_stops(self, new: str, last: bool, may_stop: bool) -> str:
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
