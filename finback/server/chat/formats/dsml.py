"""The calls of DeepSeek-V3.2 and later. Each argument's tag says whether it is a string."""

import regex

from finback.server.chat.formats.base import NAME, OPEN_BRACE, PartialCall, read_arguments
from finback.server.chat.formats.tagged import TaggedSyntax
from finback.server.chat.reader import SPACE, Reader, Reading

DSML = "｜DSML｜"  # the only token of the markup: the rest of each tag is plain text
# Patterns for the tags' names, in every version's spelling.
CALLS = f"{DSML} ?(?:function_|tool_)?calls"
INVOKE = f"{DSML} ?invoke"
PARAMETER = f"{DSML} ?parameter"


class Dsml(TaggedSyntax):
    key_breaks = TaggedSyntax.key_breaks + '"'
    breaks = (DSML,)
    tags = (DSML,)
    trigger = DSML
    opening = f'(?:<{CALLS}>{SPACE})?<{INVOKE} name="'
    head = regex.compile(f'({NAME})">')
    key_start = regex.compile(f'{SPACE}<{PARAMETER} name="')
    key_end = regex.compile('"(?: string="(?P<is_string>true|false)")?>')
    value_end = regex.compile(f'</{PARAMETER}>(?={SPACE}(?:<{PARAMETER} name="|</{INVOKE}>))')
    end = regex.compile(f"{SPACE}</{INVOKE}>")
    closing = (regex.compile(f"{SPACE}</{CALLS}>"),)

    def __init__(self, marker: str, block: str, no_arguments: str) -> None:
        """`marker` begins each tag's name, and `block` is the name of the tag around all calls."""
        self.call = f'<{marker}invoke name="NAME">\nARGUMENTS</{marker}invoke>'
        self.argument = (
            f'<{marker}parameter name="KEY" string="IS_STRING">VALUE</{marker}parameter>\n'
        )
        self.around = (f"\n\n<{marker}{block}>\n", f"\n</{marker}{block}>")
        self.no_arguments = no_arguments

    def spelled_as_in(self, prompt: str) -> "Dsml":
        versions = (DSML_V32, DSML_V4, DSML_V41)
        return next((each for each in versions if each.around[0].strip() in prompt), self)

    def _read_arguments(self, reader: Reader, partial: PartialCall) -> Reading[bool]:
        """One JSON object may stand in place of the tags."""
        if not (yield from reader.peek(OPEN_BRACE)):
            return (yield from super()._read_arguments(reader, partial))
        whole = yield from read_arguments(reader, partial)
        return whole and bool((yield from reader.match(self.end)))


DSML_V32 = Dsml(DSML, "function_calls", no_arguments="\n")
DSML_V4 = Dsml(DSML, "tool_calls", no_arguments="")
DSML_V41 = Dsml(f"{DSML} ", "calls", no_arguments="\n")
