"""Splitting a chat's output into reasoning, text and tool calls, as it arrives.

The grammar is a coroutine that yields whenever it needs more text. So where the text is cut
changes how parts are divided, and never what they add up to.
"""

from collections.abc import Generator, Iterator
from typing import Literal, NamedTuple

import regex

from finback.server.chat.formats import SPACE, ToolFormat

Kind = Literal["reasoning", "text", "call", "arguments"]
THINK = regex.compile(SPACE + "<think>")
THINK_END = regex.compile(SPACE + "</think>")


class Part(NamedTuple):
    kind: Kind
    text: str  # of a call, its name; its arguments follow


class OutputParser:
    def __init__(
        self, tools: ToolFormat | None, may_think: bool, thinking: bool, several: bool = True
    ) -> None:
        """`thinking` says that the prompt opened the reasoning. `several` keeps later calls."""
        self._text, self._ended, self._several = "", False, several
        self._parts: list[Part] = []
        self._grammar = self._parse(tools, may_think, thinking)

    def add(self, text: str, last: bool = False) -> list[Part]:
        self._text, self._ended, self._parts = self._text + text, last, []
        next(self._grammar, None)
        return self._parts

    def _parse(self, tools: ToolFormat | None, may_think: bool, thinking: bool) -> Iterator[None]:
        if may_think and ((yield from self._begins_with(THINK)) or thinking):
            yield from self._skip_space()
            yield from self._until(THINK_END, "reasoning")
            yield from self._skip_space()
        while tools is None:
            self._take(len(self._text), "text")
            yield
        head, end = tools.pattern(), regex.compile(regex.escape(tools.end))
        kind: Kind | None = "text"
        while call := (yield from self._until(head, kind)):
            self._parts.append(Part("call", call[1]))
            yield from self._arguments()
            if not self._several:
                return
            yield from self._until(end, None)
            kind = None  # between and after calls there are only separators

    def _take(self, count: int, kind: Kind | None) -> None:
        if count and kind:
            self._parts.append(Part(kind, self._text[:count]))
        self._text = self._text[count:]

    def _begins_with(self, pattern: regex.Pattern[str]) -> Generator[None, None, bool]:
        while (found := pattern.match(self._text, partial=not self._ended)) and found.partial:
            yield
        self._take(found.end() if found else 0, None)
        return found is not None

    def _skip_space(self) -> Iterator[None]:
        while not self._text.strip() and not self._ended:
            yield
        self._text = self._text.lstrip()

    def _until(
        self, pattern: regex.Pattern[str], kind: Kind | None
    ) -> Generator[None, None, regex.Match[str] | None]:
        """Pass on the text before the pattern. None means that the output ended first."""
        while True:
            found = pattern.search(self._text, partial=not self._ended)
            self._take(found.start() if found else len(self._text), kind)
            if found and not found.partial:
                self._take(len(found[0]), None)
                return found
            if self._ended:
                return None
            yield

    def _arguments(self) -> Iterator[None]:
        """One JSON object, up to its closing brace."""
        depth, quoted, escaped = 0, False, False
        while True:
            for index, character in enumerate(self._text):
                if escaped:
                    escaped = False
                elif character == '"':
                    quoted = not quoted
                elif quoted:
                    escaped = character == "\\"
                else:
                    depth += (character == "{") - (character == "}")
                if depth == 0:
                    self._take(index + 1, "arguments")
                    return
            self._take(len(self._text), "arguments")
            if self._ended:
                return
            yield
