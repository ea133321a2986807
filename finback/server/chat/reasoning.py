"""Taking the reasoning off the front of a chat's output, as it arrives."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import regex

from finback.server.chat.reader import SPACE, Reader, Reading

# Where the prompt leaves the model:
#   answer     it does not reason, or has finished
#   optional   it may open its reasoning
#   opened     the reasoning is open and empty, though a model may open it again
#   continued  in the middle of reasoning that the caller began
Start = Literal["answer", "optional", "opened", "continued"]

BLANK_LINE = regex.compile(r"[ \t\r]{0,16}\n")
ONE_SPACE = regex.compile(" ")


class ReasoningTags(NamedTuple):
    opening: str = "<think>"
    closing: str = "</think>"


class ReasoningSplitter:
    """Hands the reasoning to `emit`, and returns the answer's text from `add`."""

    def __init__(self, tags: ReasoningTags, start: Start, emit: Callable[[str], None]) -> None:
        self.tokens = 0  # of the reasoning, with its tags
        self.counting = start != "answer"  # while this holds, `add` takes one token at a time
        self._opening = regex.compile(SPACE + regex.escape(tags.opening))
        self._closing = regex.compile(SPACE + regex.escape(tags.closing))
        self._emit = emit
        self._reader = Reader()
        self._reading: Reading[None] | None = self._read(start) if self.counting else None

    def add(self, text: str, last: bool) -> str:
        if not self._reading:
            return text
        if self.counting and not last:
            self.tokens += 1
        self._reader.add(text, last)
        try:
            next(self._reading)
        except StopIteration:
            self._reading = None
            return self._reader.take()
        return ""

    def _read(self, start: Start) -> Reading[None]:
        if start != "continued":
            opened = yield from self._reader.match(self._opening)
            if not opened and start == "optional":
                self.tokens = 0
                self.counting = False
                return
            yield from self._skip_gap()
        yield from self._reader.until(self._closing, self._emit)
        self.counting = False
        yield from self._reader.match(self._closing)
        yield from self._skip_gap()

    def _skip_gap(self) -> Reading[None]:
        """One space or any blank lines, but not the first line's indentation."""
        if not (yield from self._reader.match(BLANK_LINE)):
            yield from self._reader.match(ONE_SPACE)
        while (yield from self._reader.match(BLANK_LINE)):
            pass
