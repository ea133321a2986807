"""What the call syntaxes share: calls whose arguments are one JSON object."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import msgspec
import regex

from finback.server.chat.reader import SPACE, Pattern, Reader, Reading

NAME = r"[\w.:/-]{1,128}"
OPEN_BRACE = regex.compile(SPACE + r"\{")
OPEN_QUOTE = regex.compile(SPACE + '"')
NULL = regex.compile(SPACE + "null")
# Runs of what JSON allows inside a string, and between strings and braces.
QUOTED_RUN = regex.compile(r'(?:[^"\\\x00-\x1f]++|\\[^\x00-\x1f])*+')
BARE_RUN = regex.compile(r"[\s\w:,.+\-\[\]]*+")
STRING_END = regex.compile('"')
ESCAPE = regex.compile(r"\\[^\x00-\x1f]")
STRUCTURE = regex.compile('["{}]')


@dataclass
class PartialCall:
    """A call while it is read. Positions are in the reader's text."""

    name: str | None = None
    arguments: str | None = None  # once they are whole
    start: int | None = None  # of arguments that are written as an object
    end: int = 0  # as far as those have been read


class CallSyntax(ABC):
    """How a family of models writes tool calls."""

    call: str  # as the model writes one, with NAME and ARGUMENTS to be filled in
    around = ("", "")  # all of a turn's calls
    between = "\n"
    tags: tuple[str, ...] = ()  # markup that a tokenizer may hold as single tokens
    trigger: str | None = None  # the tag that opens calls; without one, they look like any JSON
    opening: str  # a pattern for how a call begins
    closing: tuple[Pattern, ...] = ()  # markup that may follow a whole call, in order

    @abstractmethod
    def read(self, reader: Reader, partial: PartialCall) -> Reading[bool]:
        """Read on from the opening, as far as makes the call whole. False if it is none."""

    def write(self, calls: list[tuple[str, str]]) -> str:
        before, _, after = self.call.partition("ARGUMENTS")
        written = (before.replace("NAME", name) + arguments + after for name, arguments in calls)
        return self.around[0] + self.between.join(written) + self.around[1]


def read_arguments(reader: Reader, partial: PartialCall) -> Reading[bool]:
    """An object, a string that holds one, or null. Whether it is valid JSON is judged later."""
    if (yield from reader.match(OPEN_BRACE)):
        partial.start = reader.position - 1
        if not (yield from _read_object(reader, partial)):
            return False
        partial.arguments = reader.text[partial.start : partial.end]
    elif (yield from reader.match(OPEN_QUOTE)):
        start = reader.position - 1
        if not (yield from _read_string(reader, PartialCall())):
            return False
        try:
            inner = msgspec.json.decode(reader.text[start : reader.position], type=str)
        except msgspec.DecodeError:
            return False
        partial.arguments = inner.strip() or "{}"
    elif (yield from reader.match(NULL)):
        partial.arguments = "{}"
    return partial.arguments is not None


def _read_run(reader: Reader, run: Pattern, partial: PartialCall) -> Reading[None]:
    """The call follows the reader, so that its arguments can be streamed."""
    while True:
        found = run.match(reader.text, reader.position)
        assert found  # a run may be empty
        partial.end = reader.position = found.end()
        if reader.position < len(reader.text) or reader.ended:
            return
        yield


def _read_string(reader: Reader, partial: PartialCall) -> Reading[bool]:
    """From after its opening quote."""
    while True:
        yield from _read_run(reader, QUOTED_RUN, partial)
        if (yield from reader.match(STRING_END)):
            return True
        if not (yield from reader.match(ESCAPE)):  # one that the end of a piece cut in two
            return False


def _read_object(reader: Reader, partial: PartialCall) -> Reading[bool]:
    """From after its opening brace."""
    depth = 1
    while depth:
        yield from _read_run(reader, BARE_RUN, partial)
        if not (found := (yield from reader.match(STRUCTURE))):
            return False
        if found[0] == "{":
            depth += 1
        elif found[0] == "}":
            depth -= 1
        elif not (yield from _read_string(reader, partial)):
            return False
    partial.end = reader.position
    return True
