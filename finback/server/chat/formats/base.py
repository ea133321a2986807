"""What the call syntaxes share, and reading arguments that are one JSON object."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import regex

from finback.server.chat.conversation import Call, Tool, ToolChoice
from finback.server.chat.reader import SPACE, Pattern, Reader, Reading

Mark = Callable[[str], str]  # keeps a caller's text from spelling markup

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
    """A call while it is read."""

    offered: list[Tool]
    name: str | None = None
    begun: str = ""  # the arguments as a JSON object, as far as they can be streamed
    arguments: str | None = None  # once they are whole

    @property
    def tool(self) -> Tool | None:
        return next((tool for tool in self.offered if tool.name == self.name), None)


class CallSyntax(ABC):
    """How a family of models writes tool calls."""

    call: str  # as the model writes one, with NAME, ARGUMENTS and any NUMBER to be filled in
    around = ("", "")  # all of a turn's calls
    between = "\n"
    tags: tuple[str, ...] = ()  # markup that a tokenizer may hold as single tokens
    trigger: str | None = None  # the tag that opens calls; without one, they look like any JSON
    opening: str  # a pattern for how a call begins
    next_opening: Pattern | None = None  # for one that counts only straight after a call
    closing: tuple[Pattern, ...] = ()  # markup that may follow a whole call, in order
    # For telling a model of the syntax, where its template does not.
    arguments_form = "as a JSON object"
    example = Call("", "NAME", "ARGUMENTS")

    @abstractmethod
    def read(self, reader: Reader, partial: PartialCall) -> Reading[bool]:
        """Read on from the opening, as far as makes the call whole. False if it is none."""

    def spelled_as_in(self, prompt: str) -> "CallSyntax":
        """Of a family's spellings, the one that a prompt's calls have. Each reads them all."""
        return self

    def end_of_reasoning(self, choice: ToolChoice) -> str | None:
        """The trigger, if the model may write it without closing its reasoning first."""
        return None

    def past_id(self, call: Call, number: int) -> str:
        """The id that the model expects for a conversation's call of this number, from 0."""
        return call.id

    def write(self, calls: list[Call], mark: Mark = str) -> str:
        written = (self._write_call(call, mark) for call in calls)
        return self.around[0] + self.between.join(written) + self.around[1]

    def _write_call(self, call: Call, mark: Mark) -> str:
        before, _, after = self.call.partition("ARGUMENTS")
        arguments = self._write_arguments(call.arguments or "{}", mark)
        return self._write_head(before, call, mark) + arguments + after

    def _write_head(self, head: str, call: Call, mark: Mark) -> str:
        return head.replace("NAME", mark(call.name))

    def _write_arguments(self, arguments: str, mark: Mark) -> str:
        return mark(arguments)


class HeadedSyntax(CallSyntax):
    """A call is a head that names the tool, and then JSON."""

    head: Pattern  # all before the arguments; its group is the name
    bare: Pattern  # a whole call that has none

    def read(self, reader: Reader, partial: PartialCall) -> Reading[bool]:
        if found := (yield from reader.match(self.bare)):
            partial.name = found[1]
            return True
        if found := (yield from reader.match(self.head)):
            partial.name = found[1]
            return (yield from reader.finished()) or (yield from read_arguments(reader, partial))
        return False


def read_arguments(reader: Reader, partial: PartialCall) -> Reading[bool]:
    """An object, a string that holds one, or null. Whether it is valid JSON is judged later."""
    if (yield from reader.match(OPEN_BRACE)):
        start = reader.position - 1

        def follow() -> None:
            partial.begun += reader.text[start + len(partial.begun) : reader.position]

        if not (yield from _read_object(reader, follow)):
            return False
        partial.arguments = partial.begun
    elif (yield from reader.match(OPEN_QUOTE)):
        start = reader.position - 1
        if not (yield from _read_string(reader, follow=lambda: None)):
            return False
        try:
            inner = msgspec.json.decode(reader.text[start : reader.position], type=str)
        except msgspec.DecodeError:
            return False
        partial.arguments = inner.strip() or "{}"
    elif (yield from reader.match(NULL)):
        partial.arguments = "{}"
    return partial.arguments is not None


def _read_run(reader: Reader, run: Pattern, follow: Callable[[], None]) -> Reading[None]:
    """The call follows the reader, so that its arguments can be streamed."""
    while True:
        found = run.match(reader.text, reader.position)
        assert found  # a run may be empty
        reader.position = found.end()
        follow()
        if reader.position < len(reader.text) or reader.ended:
            return
        yield


def _read_string(reader: Reader, follow: Callable[[], None]) -> Reading[bool]:
    """From after its opening quote."""
    while True:
        yield from _read_run(reader, QUOTED_RUN, follow)
        if (yield from reader.match(STRING_END)):
            return True
        if not (yield from reader.match(ESCAPE)):  # one that the end of a piece cut in two
            return False


def _read_object(reader: Reader, follow: Callable[[], None]) -> Reading[bool]:
    """From after its opening brace."""
    depth = 1
    while depth:
        yield from _read_run(reader, BARE_RUN, follow)
        if not (found := (yield from reader.match(STRUCTURE))):
            return False
        if found[0] == "{":
            depth += 1
        elif found[0] == "}":
            depth -= 1
        elif not (yield from _read_string(reader, follow)):
            return False
    follow()
    return True
