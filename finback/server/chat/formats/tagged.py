"""Calls in which each argument has tags of its own, such as Qwen3-Coder's and GLM's.

A string is written bare and any other value as JSON. Unless the tags say which it is, only the
tool's schema tells "1" from 1.
"""

import json
from functools import cached_property

import msgspec
import regex

from finback.server.chat.argument_types import ArgumentTypes, read_value
from finback.server.chat.conversation import Call
from finback.server.chat.formats.base import NAME, CallSyntax, Mark, PartialCall
from finback.server.chat.reader import SPACE, Pattern, Reader, Reading


def _escaped(text: str) -> str:
    """As it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class TaggedSyntax(CallSyntax):
    """The arguments become JSON while they are read."""

    argument: str  # as the model writes one, with KEY, VALUE and any IS_STRING to be filled in
    no_arguments = ""  # what the model writes in a call that has none
    key_breaks = "<>\n"  # characters that end a key
    breaks: tuple[str, ...]  # text that could end a value, which a grammar keeps out of one
    head: Pattern  # from the opening to the arguments; its group is the name
    key_start: Pattern
    key_end: Pattern  # and all up to the value, with the group `is_string` if the tags say so
    value_end: Pattern  # only where more of the call follows, since a value may spell the tag
    end: Pattern
    arguments_form = "each in tags of its own, a string as it is and any other value as JSON"
    example = Call("", "NAME", '{"KEY": "VALUE"}')

    @property
    def declares_strings(self) -> bool:
        return "IS_STRING" in self.argument

    @cached_property
    def _after_key(self) -> Pattern:
        return regex.compile(f"(?=[{self.key_breaks}])")

    def markup(self, is_string: bool) -> list[str]:
        """What stands before an argument's key, before its value and after it."""
        return regex.split("KEY|VALUE", self.argument.replace("IS_STRING", json.dumps(is_string)))

    def read(self, reader: Reader, partial: PartialCall) -> Reading[bool]:
        if not (found := (yield from reader.match(self.head))):
            return False
        partial.name = found[1]
        return (yield from self._read_arguments(reader, partial))

    def _read_arguments(self, reader: Reader, partial: PartialCall) -> Reading[bool]:
        types = ArgumentTypes(partial.tool.parameters if partial.tool else None)
        partial.begun = "{"
        separator = ""
        while (yield from reader.match(self.key_start)):
            partial.begun += separator
            separator = ", "
            if not (yield from self._read_argument(reader, partial, types)):
                return False
        if not (yield from reader.match(self.end)):
            return False
        partial.begun += "}"
        partial.arguments = partial.begun
        return True

    def _read_argument(
        self, reader: Reader, partial: PartialCall, types: ArgumentTypes
    ) -> Reading[bool]:
        def stream(text: str) -> None:
            partial.begun += _escaped(text)

        start = reader.position
        partial.begun += '"'
        yield from reader.past(self._after_key, stream)
        key = reader.text[start : reader.position]
        if not (found := (yield from reader.match(self.key_end))):
            return False
        partial.begun += '": '
        declared = found.groupdict().get("is_string")
        if declared == "true" or (not declared and types.is_string(key)):
            partial.begun += '"'
            whole = yield from reader.past(self.value_end, stream)
            partial.begun += '"' if whole else ""
            return whole
        # Its type shows only at its end.
        pieces: list[str] = []
        whole = yield from reader.past(self.value_end, pieces.append)
        value = "".join(pieces)
        if whole:
            partial.begun += read_value(value)[0] if declared else types.as_json(key, value)
        else:
            partial.begun += '"' + _escaped(value)
        return whole

    def _write_arguments(self, arguments: str, mark: Mark) -> str:
        """Strings are marked once they are decoded, as an escape could spell a token."""
        try:
            raw = msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
            values = {key: bytes(value).decode() for key, value in raw.items()}
            written = [self._write_argument(key, value, mark) for key, value in values.items()]
        except (ValueError, RecursionError):
            return mark(arguments)
        return "".join(written) or self.no_arguments

    def _write_argument(self, key: str, value: str, mark: Mark) -> str:
        """`value` is JSON."""
        is_string = value.startswith('"')
        before_key, before_value, after_value = self.markup(is_string)
        bare = msgspec.json.decode(value, type=str) if is_string else value
        return before_key + mark(key) + before_value + mark(bare) + after_value


class Qwen3Coder(TaggedSyntax):
    """The model sometimes leaves out `<tool_call>`, or a `</parameter>`."""

    call = "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>"
    argument = "<parameter=KEY>\nVALUE\n</parameter>\n"
    breaks = ("\n</parameter>", "\n<parameter=", "\n</function>")
    tags = ("<tool_call>", "</tool_call>")
    trigger = "<tool_call>"
    opening = f"(?:<tool_call>{SPACE})?<function="
    head = regex.compile(f"({NAME})>")
    key_start = regex.compile(SPACE + "<parameter=")
    key_end = regex.compile(r">(?:\n|(?=[^\n]))")
    value_end = regex.compile(
        rf"\n?</parameter>(?={SPACE}(?:<parameter=|</function>))"
        rf"|\n(?=<parameter=|</function>{SPACE}</tool_call>)"
    )
    end = regex.compile(SPACE + "</function>")
    closing = (regex.compile(SPACE + "</tool_call>"),)


class Glm(TaggedSyntax):
    """From GLM-4.7 on."""

    call = "<tool_call>NAMEARGUMENTS</tool_call>"
    argument = "<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"
    between = ""
    breaks = ("</arg_value>",)
    tags = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    trigger = "<tool_call>"
    opening = "<tool_call>"
    head = regex.compile(f"{SPACE}({NAME})(?={SPACE}(?:<arg_key>|</tool_call>))")
    key_start = regex.compile(SPACE + "<arg_key>")
    key_end = regex.compile(f"</arg_key>{SPACE}<arg_value>")
    value_end = regex.compile(f"</arg_value>(?={SPACE}(?:<arg_key>|</tool_call>))")
    end = regex.compile(SPACE + "</tool_call>")

    def spelled_as_in(self, prompt: str) -> "Glm":
        return GlmInLines() if "</arg_key>\n<arg_value>" in prompt else self


class GlmInLines(Glm):
    """GLM-4.5 and 4.6."""

    call = "<tool_call>NAME\nARGUMENTS</tool_call>"
    argument = "<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n"
    between = "\n"
