"""Kimi's calls. Each begins with an id, which holds the tool's name and the call's number."""

import regex

from finback.server.chat.conversation import Call, ToolChoice
from finback.server.chat.formats.base import NAME, HeadedSyntax, Mark
from finback.server.chat.reader import SPACE

SECTION_BEGIN = "<|tool_calls_section_begin|>"
SECTION_END = "<|tool_calls_section_end|>"
BEGIN = "<|tool_call_begin|>"
ARGUMENTS = "<|tool_call_argument_begin|>"
END = "<|tool_call_end|>"

# The name may hold colons itself, so it is lazy.
_ID = rf"{SPACE}(?:functions\.)?({NAME}?)(?::\d{{1,9}})?{SPACE}"


class Kimi(HeadedSyntax):
    call = f"{BEGIN}functions.NAME:NUMBER{ARGUMENTS}ARGUMENTS{END}"
    around = (SECTION_BEGIN, SECTION_END)
    between = ""
    tags = (SECTION_BEGIN, SECTION_END, BEGIN, ARGUMENTS, END)
    trigger = SECTION_BEGIN
    opening = f"(?:{regex.escape(SECTION_BEGIN)}{SPACE})?{regex.escape(BEGIN)}"
    head = regex.compile(_ID + regex.escape(ARGUMENTS))
    bare = regex.compile(f"{_ID}(?:{regex.escape(ARGUMENTS)}{SPACE})?{regex.escape(END)}")
    closing = tuple(regex.compile(SPACE + regex.escape(tag)) for tag in (END, SECTION_END))

    def end_of_reasoning(self, choice: ToolChoice) -> str | None:
        return SECTION_BEGIN if choice.tools else None

    def past_id(self, call: Call, number: int) -> str:
        """Shown ids of another form, the model copies that form, and names no tool."""
        return f"functions.{call.name}:{number}"

    def _write_head(self, head: str, call: Call, mark: Mark) -> str:
        return BEGIN + mark(call.id or self.past_id(call, 0)) + ARGUMENTS
