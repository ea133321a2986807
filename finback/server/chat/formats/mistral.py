"""Mistral's calls: a JSON list after one tag in older models, and a tag for each in newer ones."""

from hashlib import sha256

import regex

from finback.server.chat.conversation import Call
from finback.server.chat.formats.base import NAME, HeadedSyntax, Mark, PartialCall
from finback.server.chat.formats.envelope import CLOSE_BRACE, read_fields
from finback.server.chat.reader import SPACE, Reader, Reading

CALLS = "[TOOL_CALLS]"
CALL_ID = "[CALL_ID]"
ARGUMENTS = "[ARGS]"

ID_LENGTH = 9  # the templates refuse any other
ID = f"[A-Za-z0-9]{{{ID_LENGTH}}}"
ID_FIELD = regex.compile(rf'{SPACE}"id"{SPACE}:{SPACE}"[\w-]{{0,64}}"')
LIST_ITEM = regex.compile(rf"{SPACE}(?:\[{SPACE})?\{{")
_NAMED = rf"{SPACE}({NAME})(?:{regex.escape(CALL_ID)}[\w-]{{0,64}})?"


class Mistral(HeadedSyntax):
    """From version 13 of Mistral's tokenizer on."""

    call = f"{CALLS}NAME{ARGUMENTS}ARGUMENTS"
    between = ""
    tags = (CALLS, CALL_ID, ARGUMENTS)
    trigger = CALLS
    opening = regex.escape(CALLS)
    next_opening = regex.compile(rf"{SPACE},(?={SPACE}\{{)")
    head = regex.compile(rf"{_NAMED}(?:{regex.escape(ARGUMENTS)}|(?=\{{))")
    bare = regex.compile(f"{_NAMED}(?:{regex.escape(ARGUMENTS)})?(?={opening})")
    closing = (regex.compile(SPACE + r"\]"),)

    def read(self, reader: Reader, partial: PartialCall) -> Reading[bool]:
        if not (yield from reader.match(LIST_ITEM)):
            return (yield from super().read(reader, partial))
        if not (yield from read_fields(reader, partial, idle=ID_FIELD)):
            return False
        return bool((yield from reader.match(CLOSE_BRACE)))

    def spelled_as_in(self, prompt: str) -> "Mistral":
        if CALL_ID in prompt:
            return MistralWithIds()
        return MistralList() if CALLS in prompt and ARGUMENTS not in prompt else self

    def past_id(self, call: Call, number: int) -> str:
        if regex.fullmatch(ID, call.id):
            return call.id
        return sha256(f"{number}:{call.id}".encode()).hexdigest()[:ID_LENGTH]


class MistralWithIds(Mistral):
    """Version 11, in which past calls have their ids."""

    def _write_head(self, head: str, call: Call, mark: Mark) -> str:
        return CALLS + mark(call.name) + (call.id and CALL_ID + call.id) + ARGUMENTS


class MistralList(Mistral):
    """Up to version 7."""

    call = '{"name": "NAME", "arguments": ARGUMENTS}'
    around = (CALLS + "[", "]")
    between = ", "

    def _write_call(self, call: Call, mark: Mark) -> str:
        written = super()._write_call(call, mark)
        return f'{written[:-1]}, "id": "{call.id}"}}' if call.id else written
