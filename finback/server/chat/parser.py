"""Splitting a chat's output into blocks of reasoning, text and tool calls, as it arrives.

Apart from the format's own markup, every character ends up in a block: whatever turns out to be
no call is read again as text.
"""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec
import regex

from finback.server.chat.conversation import ToolChoice
from finback.server.chat.fences import FENCE, read_fenced
from finback.server.chat.formats.base import CallSyntax, PartialCall
from finback.server.chat.reader import SPACE, Match, Reader, Reading
from finback.server.chat.reasoning import Splitter
from finback.server.chat.strict import obeys_schema

Kind = Literal["reasoning", "text", "call"]
# Takes the answer's text, and whether it breaks off there. Returns what stop strings let pass.
Watch = Callable[[str, bool], str]

# A stream cannot take a call back, so it holds one until it is whole or has this many characters.
HELD_ARGUMENTS = 256
TRAILING_SPACE = regex.compile(SPACE + r"\S")


@dataclass
class Block:
    """A run of one kind of output. A call's text is its arguments."""

    kind: Kind
    index: int
    name: str = ""
    text: str = ""
    complete: bool = False  # of a call: it was read to its end, and may be run
    id: str = field(default_factory=lambda: secrets.token_hex(12))


class BlockDelta(NamedTuple):
    block: Block
    text: str
    opens: bool


class ParserOptions(NamedTuple):
    """How the reply will be sent, and what bound the model."""

    streamed: bool = False
    cut_calls: bool = True  # the API can show a call that was cut short; if not, it is text
    strict_enforced: bool = True  # false if the caller's own grammar took the place of the tools'


class OutputParser:
    """One choice's output. It passes the splitter, the stop strings and the calls, in turn."""

    def __init__(
        self, splitter: Splitter, syntax: CallSyntax, choice: ToolChoice, options: ParserOptions
    ) -> None:
        self.blocks: list[Block] = []
        self.reasoning = splitter
        self._syntax = syntax
        self._choice = choice
        self._options = options
        streams_calls = options.streamed and options.strict_enforced
        self._held_arguments = HELD_ARGUMENTS if streams_calls else math.inf
        self._deltas: list[BlockDelta] = []
        self._called = False
        self._partial: PartialCall | None = None
        self._call: Block | None = None  # `_partial`'s block, once its arguments are streamed
        self._begin_answer()

    def add(self, text: str, last: bool = False, watch: Watch = lambda text, _: text) -> str:
        """Returns the new text of the answer, with its calls."""
        answer = ""
        for part in self.reasoning.add(text, last):
            if part.kind == "reasoning":
                self._grow("reasoning", part.text)
                continue
            answer += self._add_answer(watch(part.text, part.kind == "break"))
            if part.kind == "break":
                self.end(cut=False)
                self._begin_answer()
        return answer + self._add_answer(watch("", True)) if last else answer

    def end(self, cut: bool) -> None:
        """`cut` says that a limit or a stop string ended the output, and not the model."""
        self._reader.add("", last=True, cut=cut)
        next(self._reading)

    def _begin_answer(self) -> None:
        self._reader = Reader()
        self._reading = self._read()

    def _add_answer(self, text: str) -> str:
        if text:
            self._reader.add(text, last=False)
            next(self._reading)
            if self._partial:
                self._stream_arguments(self._partial, self._held_arguments)
        return text

    def take_deltas(self) -> list[BlockDelta]:
        deltas = self._deltas
        self._deltas = []
        return deltas

    def _open(self, kind: Kind, name: str = "") -> Block:
        block = Block(kind, len(self.blocks), name)
        self.blocks.append(block)
        self._deltas.append(BlockDelta(block, "", opens=True))
        return block

    def _grow(self, kind: Kind, text: str) -> None:
        if not text:
            return
        block = (
            self.blocks[-1] if self.blocks and self.blocks[-1].kind == kind else self._open(kind)
        )
        block.text += text
        if self._deltas and self._deltas[-1].block is block:
            self._deltas[-1] = self._deltas[-1]._replace(text=self._deltas[-1].text + text)
        else:
            self._deltas.append(BlockDelta(block, text, opens=False))

    def _text(self, text: str) -> None:
        self._grow("text", text)

    def _read(self) -> Reading[None]:
        if self._choice.tools:
            yield from self._read_calls()
        while True:
            self._text(self._reader.take())
            yield

    def _read_calls(self) -> Reading[None]:
        """Returns when no further call can follow."""
        reader = self._reader
        call_or_fence = regex.compile(f"{SPACE}(?:{self._syntax.opening})|{FENCE}")
        following: Match | None = None
        while self._choice.parallel or not self._called:
            found = following or (yield from reader.until(call_or_fence, self._text))
            following = None
            if not found:
                return
            if found.groupdict().get("fence"):
                yield from read_fenced(reader, found, self._text)
                continue
            start = reader.position
            reader.position = found.end()
            if not (yield from self._read_call()):
                reader.position = start
                self._text(reader.take(found.end()))
            elif self._syntax.next_opening:
                following = yield from reader.peek(self._syntax.next_opening)

    def _read_call(self) -> Reading[bool]:
        """False if what follows the opening is text."""
        reader = self._reader
        reader.ran_out = False
        partial = self._partial = PartialCall(self._choice.tools)
        whole = yield from self._syntax.read(reader, partial)
        cut = not whole and reader.ran_out and reader.cut
        self._stream_arguments(
            partial, 0 if cut and self._options.cut_calls else self._held_arguments
        )
        call = self._call
        self._partial = self._call = None
        if cut and call:
            reader.take()
            return True
        if not whole or not self._is_valid(partial):
            return False
        if not call:
            call = self._open("call", partial.name or "")
            self._grow("call", partial.arguments or "{}")
        call.complete = self._called = True
        yield from self._skip_closing()
        return True

    def _skip_closing(self) -> Reading[None]:
        """The markup after a call. If the output ends inside it, or after space, that goes too."""
        reader = self._reader
        reader.ran_out = False
        for markup in self._syntax.closing:
            yield from reader.match(markup)
        yield from reader.peek(TRAILING_SPACE)
        if reader.ran_out:
            reader.position = len(reader.text)

    def _stream_arguments(self, partial: PartialCall, held: float) -> None:
        """Send what has been read of them, if that is more than `held` characters."""
        if len(partial.begun) <= held:
            return
        if not self._call:
            if not partial.name or not self._may_call(partial):
                return
            self._call = self._open("call", partial.name)
        self._grow("call", partial.begun[len(self._call.text) :])

    def _may_call(self, partial: PartialCall) -> bool:
        """Bare JSON must name an offered tool. A tag marks a call, whatever it names."""
        return self._syntax.trigger is not None or partial.tool is not None

    def _is_valid(self, partial: PartialCall) -> bool:
        if not partial.name or not self._may_call(partial):
            return False
        try:
            arguments = msgspec.json.decode(partial.arguments or "{}", type=dict)
        except (msgspec.MsgspecError, RecursionError):
            return False
        tool = partial.tool
        if not tool or not tool.strict:
            return True
        verdict = obeys_schema(arguments, tool.parameters)
        return self._options.strict_enforced if verdict is None else verdict
