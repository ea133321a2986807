"""DeepSeek's calls: the name and the arguments between tags of their own."""

import regex

from finback.server.chat.formats.base import NAME, CallSyntax, PartialCall, read_arguments
from finback.server.chat.reader import SPACE, Pattern, Reader, Reading

CALLS_BEGIN = "<｜tool▁calls▁begin｜>"
CALLS_END = "<｜tool▁calls▁end｜>"
BEGIN = "<｜tool▁call▁begin｜>"
SEPARATOR = "<｜tool▁sep｜>"
END = "<｜tool▁call▁end｜>"


class DeepSeek(CallSyntax):
    around = (CALLS_BEGIN, CALLS_END)
    tags = (CALLS_BEGIN, CALLS_END, BEGIN, SEPARATOR, END)
    trigger = CALLS_BEGIN
    opening = f"(?:{CALLS_BEGIN}{SPACE})?{BEGIN}"
    head: Pattern  # all before the arguments; its group is the name
    bare: Pattern  # a whole call that has none

    def read(self, reader: Reader, partial: PartialCall) -> Reading[bool]:
        if found := (yield from reader.match(self.bare)):
            partial.name = found[1]
            return True
        if found := (yield from reader.match(self.head)):
            partial.name = found[1]
            return (yield from read_arguments(reader, partial))
        return False


class DeepSeekV3(DeepSeek):
    call = f"{BEGIN}function{SEPARATOR}NAME\n```json\nARGUMENTS\n```{END}"
    head = regex.compile(f"function{SEPARATOR}({NAME}){SPACE}```json")
    bare = regex.compile(f"function{SEPARATOR}({NAME})(?:{SPACE}```json{SPACE}```)?{SPACE}{END}")
    closing = tuple(regex.compile(SPACE + markup) for markup in ("```", END, CALLS_END))


class DeepSeekV31(DeepSeek):
    call = f"{BEGIN}NAME{SEPARATOR}ARGUMENTS{END}"
    between = ""
    head = regex.compile(f"({NAME}){SEPARATOR}")
    bare = regex.compile(f"({NAME})(?:{SEPARATOR})?{SPACE}{END}")
    closing = tuple(regex.compile(SPACE + markup) for markup in (END, CALLS_END))
