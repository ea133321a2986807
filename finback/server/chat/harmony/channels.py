"""Reading the messages of one turn, as they arrive.

A message on `analysis` is reasoning, and one on `commentary` or `final` is text. One that has a
recipient goes on with its header, to be read as a call. What has no header is text.
"""

import regex

from finback.server.chat.fences import FENCE, read_fenced
from finback.server.chat.formats.harmony import CALL, CHANNEL, END, HEADER, RETURN, START
from finback.server.chat.reader import Match, Reading
from finback.server.chat.reasoning import Part, Splitter, Start

NEXT_HEADER = regex.compile(HEADER)
_ENDS = "|".join(map(regex.escape, (END, CALL, RETURN)))
# The model sometimes begins a message without ending the last.
MESSAGE_END = regex.compile(f"{_ENDS}|(?=<)(?={HEADER})")
TEXT_END = regex.compile(f"{MESSAGE_END.pattern}|{FENCE}")
# Narrower, since a string in the arguments may spell a tag.
CALL_END = regex.compile(f"{regex.escape(CALL)}|{regex.escape(END)}(?={regex.escape(START)})")


class ChannelSplitter(Splitter):
    """Reasoning may follow text, so it counts tokens to the end."""

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self._in_analysis = start == "continued"
        self._header_tokens = 0  # which count if the message turns out to be reasoning

    def _count_token(self) -> None:
        if self._in_analysis:
            self.tokens += 1
        else:
            self._header_tokens += 1

    def _read(self, start: Start) -> Reading[None]:
        if start == "answer":
            return
        found = yield from (self._read_analysis() if self._in_analysis else self._read_message())
        while found:
            self._reader.take(found.end())
            self._parts.append(Part("break"))
            self._in_analysis = False
            self._header_tokens = 0
            found = yield from self._read_message()

    def _read_message(self) -> Reading[Match | None]:
        """Returns its end, or None at the end of the output."""
        reader = self._reader
        reader.ran_out = False
        header = yield from reader.peek(NEXT_HEADER)
        if not header:
            rest = reader.text[reader.position :]
            if reader.ran_out and rest.startswith((START, CHANNEL)) and " to=" not in rest:
                reader.take()  # the output ends inside markup
            return (yield from self._read_text())
        written = reader.take(header.end())
        if header["recipient"]:
            self._answer(written)
            return (yield from reader.until(CALL_END, self._answer))
        if f"{CHANNEL}analysis" not in written:
            return (yield from self._read_text())
        self._in_analysis = True
        self.tokens += self._header_tokens
        return (yield from self._read_analysis())

    def _read_analysis(self) -> Reading[Match | None]:
        return (yield from self._reader.until(MESSAGE_END, self._reason))

    def _read_text(self) -> Reading[Match | None]:
        while (found := (yield from self._reader.until(TEXT_END, self._answer))) and found["fence"]:
            yield from read_fenced(self._reader, found, self._answer)
        return found
