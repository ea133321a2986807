"""Reading text that arrives in pieces as if it were all there.

Each method that reads is a generator, which yields whenever it needs more text. So where the text
is cut changes when a parser learns something, and never what it learns.

No match of a pattern may be the beginning of a longer one, or the cut would choose between them.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Pattern = regex.Pattern[str]
Match = regex.Match[str]

# Bounded, because text that may still become markup is held back and searched again.
SPACE = r"\s{0,16}"


class Reader:
    """The text that has arrived and is still needed, and a position in it."""

    def __init__(self) -> None:
        self.text = "\n"  # patterns may look one character back, and the text begins a line
        self.position = 1
        self.ended = False
        self.cut = False  # a limit or a stop string ended it, and not the model
        self.ran_out = False  # a pattern failed only because the text ended

    def add(self, text: str, last: bool, cut: bool = False) -> None:
        self.text += text
        self.ended = last
        self.cut = cut

    def take(self, end: int | None = None) -> str:
        """The text from the position to `end`, or all of it. Earlier positions become invalid."""
        end = len(self.text) if end is None else end
        taken = self.text[self.position : end]
        self.text = self.text[end - 1 :]
        self.position = 1
        return taken

    def match(self, pattern: Pattern) -> Reading[Match | None]:
        """Move past the pattern, if it comes next."""
        while (found := pattern.match(self.text, self.position, partial=True)) and found.partial:
            if self.ended:
                self.ran_out = True
                return None
            yield
        if found:
            self.position = found.end()
        return found

    def peek(self, pattern: Pattern) -> Reading[Match | None]:
        """The pattern, if it comes next."""
        position = self.position
        found = yield from self.match(pattern)
        self.position = position
        return found

    def finished(self) -> Reading[bool]:
        """Whether the model chose to end here."""
        while self.position == len(self.text) and not self.ended:
            yield
        return self.position == len(self.text) and not self.cut

    def past(self, pattern: Pattern, emit: Callable[[str], None]) -> Reading[bool]:
        """Emit the text before the pattern, and move past both. Earlier positions stay valid."""
        while True:
            found = pattern.search(self.text, self.position, partial=not self.ended)
            end = found.start() if found else len(self.text)
            emit(self.text[self.position : end])
            self.position = end
            if found and not found.partial:
                self.position = found.end()
                return True
            if self.ended:
                self.ran_out = True
                return False
            yield

    def until(self, pattern: Pattern, emit: Callable[[str], None]) -> Reading[Match | None]:
        """Emit the text before the pattern, and stop there. None means that the text ended."""
        while True:
            found = pattern.search(self.text, self.position, partial=not self.ended)
            emit(self.take(found.start() if found else None))
            if found and not found.partial:
                return pattern.match(self.text, self.position)
            if self.ended:
                return None
            yield
