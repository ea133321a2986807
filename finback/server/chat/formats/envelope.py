"""Calls written as a JSON object of a name and arguments: Hermes's in tags, Llama 3's bare."""

import regex

from finback.server.chat.formats.base import NAME, CallSyntax, PartialCall, read_arguments
from finback.server.chat.reader import SPACE, Pattern, Reader, Reading

NAME_FIELD = regex.compile(f'{SPACE}"name"{SPACE}:{SPACE}"({NAME})"')
TYPE_FIELD = regex.compile(f'{SPACE}"type"{SPACE}:{SPACE}"function"')
ARGUMENTS_KEY = regex.compile(f'{SPACE}"(?:arguments|parameters)"{SPACE}:')
COMMA = regex.compile(SPACE + ",")
CLOSE_BRACE = regex.compile(SPACE + r"\}")


def read_fields(reader: Reader, partial: PartialCall, idle: Pattern = TYPE_FIELD) -> Reading[bool]:
    """In any order. A field that is not `idle` markup would be lost, so it makes them text."""
    while True:
        if not partial.name and (found := (yield from reader.match(NAME_FIELD))):
            partial.name = found[1]
        elif not partial.arguments and (yield from reader.match(ARGUMENTS_KEY)):
            if not (yield from read_arguments(reader, partial)):
                return False
        elif not (yield from reader.match(idle)):
            return False
        if not (yield from reader.match(COMMA)):
            return partial.name is not None


class Hermes(CallSyntax):
    call = '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>'
    tags = ("<tool_call>", "</tool_call>")
    trigger = "<tool_call>"
    opening = rf"<tool_call>{SPACE}\{{"
    closing = (regex.compile(SPACE + "</tool_call>"),)
    # Models often leave out the outer brace when the arguments end with one.
    _end = regex.compile(rf"{SPACE}\}}|(?={SPACE}</tool_call>)")

    def read(self, reader: Reader, partial: PartialCall) -> Reading[bool]:
        return (yield from read_fields(reader, partial)) and bool(
            (yield from reader.match(self._end))
        )


class Llama3(CallSyntax):
    call = '{"name": "NAME", "parameters": ARGUMENTS}'
    opening = r"(?:<\|python_tag\|>)?\{"
    closing = (regex.compile(";"),)  # which Llama 3.2 puts between calls

    def read(self, reader: Reader, partial: PartialCall) -> Reading[bool]:
        return (yield from read_fields(reader, partial)) and bool(
            (yield from reader.match(CLOSE_BRACE))
        )
