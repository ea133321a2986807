"""DeepSeek-V3.2's calls. Each argument has tags of its own, which say whether it is a string."""

import regex

from finback.server.chat.formats.base import NAME, OPEN_BRACE, PartialCall, read_arguments
from finback.server.chat.formats.tagged import TaggedSyntax
from finback.server.chat.reader import SPACE, Reader, Reading

DSML = "｜DSML｜"  # the only token of the markup: the rest of each tag is plain text
CALLS = f"<{DSML}function_calls>"
CALLS_END = f"</{DSML}function_calls>"
INVOKE = f'<{DSML}invoke name="'
INVOKE_END = f"</{DSML}invoke>"
PARAMETER = f'<{DSML}parameter name="'
PARAMETER_END = f"</{DSML}parameter>"


class Dsml(TaggedSyntax):
    call = f'{INVOKE}NAME">\nARGUMENTS{INVOKE_END}'
    argument = f'{PARAMETER}KEY" string="IS_STRING">VALUE{PARAMETER_END}\n'
    no_arguments = "\n"
    around = (f"\n\n{CALLS}\n", f"\n{CALLS_END}")
    key_breaks = TaggedSyntax.key_breaks + '"'
    breaks = (DSML,)
    tags = (DSML,)
    trigger = DSML
    opening = f"(?:{CALLS}{SPACE})?{INVOKE}"
    head = regex.compile(f'({NAME})">')
    key_start = regex.compile(SPACE + PARAMETER)
    key_end = regex.compile('"(?: string="(?P<is_string>true|false)")?>')
    value_end = regex.compile(f"{PARAMETER_END}(?={SPACE}(?:{PARAMETER}|{INVOKE_END}))")
    end = regex.compile(SPACE + INVOKE_END)
    closing = (regex.compile(SPACE + CALLS_END),)

    def _read_arguments(self, reader: Reader, partial: PartialCall) -> Reading[bool]:
        """One JSON object may stand in place of the tags."""
        if not (yield from reader.peek(OPEN_BRACE)):
            return (yield from super()._read_arguments(reader, partial))
        whole = yield from read_arguments(reader, partial)
        return whole and bool((yield from reader.match(self.end)))
