"""DeepSeek's calls: the name and the arguments between tags of their own."""

import regex

from finback.server.chat.formats.base import NAME, HeadedSyntax
from finback.server.chat.reader import SPACE

CALLS_BEGIN = "<｜tool▁calls▁begin｜>"
CALLS_END = "<｜tool▁calls▁end｜>"
BEGIN = "<｜tool▁call▁begin｜>"
SEPARATOR = "<｜tool▁sep｜>"
END = "<｜tool▁call▁end｜>"


class DeepSeek(HeadedSyntax):
    around = (CALLS_BEGIN, CALLS_END)
    tags = (CALLS_BEGIN, CALLS_END, BEGIN, SEPARATOR, END)
    trigger = CALLS_BEGIN
    opening = f"(?:{CALLS_BEGIN}{SPACE})?{BEGIN}"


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
