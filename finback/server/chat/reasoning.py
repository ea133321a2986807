"""Taking the reasoning off the front of a chat's output, as it arrives."""

from abc import ABC, abstractmethod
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
    opening: str
    closing: str
    line_break: str  # that the model writes beside them

    def write(self, reasoning: str, answer: str | None) -> str:
        """Without an answer, the reasoning stays open."""
        gap = self.line_break
        opened = self.opening + gap + reasoning
        return opened if answer is None else opened + gap + self.closing + 2 * gap + answer


THINK = ReasoningTags("<think>", "</think>", "\n")
MISTRAL_THINK = ReasoningTags("[THINK]", "[/THINK]", "")


class Part(NamedTuple):
    """A run of the output. A `break` ends a message, which no markup or stop string spans."""

    kind: Literal["reasoning", "answer", "break"]
    text: str = ""


class Splitter(ABC):
    """Tells reasoning from the answer."""

    tokens = 0  # of the reasoning, with its markup
    counting = True  # while this holds, `add` takes one token at a time

    def __init__(self, start: Start) -> None:
        self._reader = Reader()
        self._parts: list[Part] = []
        self._reading = self._read(start)

    def add(self, text: str, last: bool) -> list[Part]:
        if self.counting and not last:
            self._count_token()
        self._reader.add(text, last)
        try:
            next(self._reading)
        except StopIteration:
            self._answer(self._reader.take())
        parts = self._parts
        self._parts = []
        return parts

    @abstractmethod
    def _read(self, start: Start) -> Reading[None]:
        """Returns when all that follows is the answer."""

    @abstractmethod
    def _count_token(self) -> None: ...

    def _reason(self, text: str) -> None:
        self._parts.append(Part("reasoning", text))

    def _answer(self, text: str) -> None:
        self._parts.append(Part("answer", text))


class TagSplitter(Splitter):
    """The reasoning comes first, between two tags."""

    def __init__(self, tags: ReasoningTags, start: Start, trigger: str | None = None) -> None:
        """A `trigger` ends the reasoning too, and begins the answer."""
        super().__init__(start)
        self.counting = start != "answer"
        self._opening = regex.compile(SPACE + regex.escape(tags.opening))
        or_trigger = f"|(?={regex.escape(trigger)})" if trigger else ""
        self._closing = regex.compile(f"{SPACE}(?:{regex.escape(tags.closing)}{or_trigger})")

    def _count_token(self) -> None:
        self.tokens += 1

    def _read(self, start: Start) -> Reading[None]:
        if start == "answer":
            return
        if start != "continued":
            opened = yield from self._reader.match(self._opening)
            if not opened and start == "optional":
                self.tokens = 0
                self.counting = False
                return
            yield from self._skip_gap()
        yield from self._reader.until(self._closing, self._reason)
        self.counting = False
        yield from self._reader.match(self._closing)
        yield from self._skip_gap()

    def _skip_gap(self) -> Reading[None]:
        """One space or any blank lines, but not the first line's indentation."""
        if not (yield from self._reader.match(BLANK_LINE)):
            yield from self._reader.match(ONE_SPACE)
        while (yield from self._reader.match(BLANK_LINE)):
            pass
