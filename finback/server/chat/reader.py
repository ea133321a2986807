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
        self.ran_out = False  # a pattern failed only because the text ended

    def add(self, text: str, last: bool) -> None:
        self.text += text
        self.ended = last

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
