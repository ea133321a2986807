"""Markdown's code fences as models write them. A call inside one is only being shown."""

from collections.abc import Callable

import regex

from finback.server.chat.reader import Match, Reader, Reading

LINE_START = r"(?<=\n)[ \t]{0,16}"
# A fence opens at the start of a line, or at the end of one.
FENCE = LINE_START + r"(?P<fence>`{3,64}+|~{3,64}+)(?s:.)|(?P<fence>`{3,64}+)\w{0,32}\n"


def read_fenced(reader: Reader, opening: Match, emit: Callable[[str], None]) -> Reading[None]:
    """Emit all from a match of `FENCE` to the fence that closes it.

    A fence that names a language opens an inner block, as in DeepSeek-V3's calls.
    """
    fence = opening["fence"]
    run = f"(?P<fence>{fence}{fence[0]}{{0,64}}+)"
    # Inside a line, it closes only if the line ends there or a tag follows.
    pattern = regex.compile(rf"{LINE_START}{run}(?:(?P<language>\w)|\W)|{run}[\n<]")
    emit(reader.take(opening.end("fence")))
    depth = 1
    while depth and (found := (yield from reader.until(pattern, emit))):
        emit(reader.take(found.end("fence")))
        depth += 1 if found["language"] else -1
