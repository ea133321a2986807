"""A model's chat format: how its conversations are written, read back and constrained."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from finback.server.chat.adapter import RESULT_TAGS, Adapter
from finback.server.chat.conversation import Conversation, ToolChoice
from finback.server.chat.formats.base import CallSyntax
from finback.server.chat.grammar import GrammarWriter, TagGrammarWriter
from finback.server.chat.lark import Lark
from finback.server.chat.parser import OutputParser, ParserOptions
from finback.server.chat.probes import Abilities
from finback.server.chat.reasoning import ReasoningTags, Splitter, Start, TagSplitter
from finback.server.chat.reserved import MARK, Marker, ReservedTokens, unmarked
from finback.server.chat.template import Template
from finback.server.chat.token_cache import TokenCache
from finback.server.errors import ApiError
from finback.server.grammar.build import Constraint, Grammars
from finback.server.text.tokenizer import Encoded, Tokenizer

CONTINUE_HERE = f"{MARK}continue{MARK}"


class ChatPrompt(NamedTuple):
    text: str  # with marks in it: only `ChatFormat.encode` can tokenise it
    start: Start


class Variant(NamedTuple):
    template: Template
    abilities: Abilities


class Findings(NamedTuple):
    """What probes and flags say of a checkpoint."""

    syntax: CallSyntax
    tags: ReasoningTags
    failure_on_calls: str | None  # the template's error, if it leaves the syntax unknown
    may_reason: bool
    always_reasons: bool
    plain: Variant
    for_tools: Variant
    written: str  # the templates, and all that they rendered for the probes


class ChatFormat:
    """The checkpoint's template, with the call syntax and the reasoning that probes find in it."""

    adapter = Adapter

    def __init__(self, tokenizer: Tokenizer, findings: Findings) -> None:
        self.source = findings.plain.template.source
        self.syntax = findings.syntax
        self.tags = findings.tags
        self._found = findings
        self._tokenizer = tokenizer
        read = {*self.own_tags, *self.syntax.tags}
        # Some tokenizers add ordinary words or runs of spaces, which are no markup.
        marks = (word for word in tokenizer.added if re.search(r"[^\w\s]", word))
        used = self._structural(marks)
        self._reserved = ReservedTokens(tokenizer, [*used, *read, *RESULT_TAGS])
        self._token_cache = TokenCache(self._reserved.encode)
        # The parser must see its tags, also those that the tokenizer marks special.
        self.pieces = tokenizer.pieces_showing(read)

    @property
    def own_tags(self) -> tuple[str, ...]:
        """Those that an assistant's text may hold as markup."""
        return (self.tags.opening, self.tags.closing, *self.syntax.tags)

    def render(self, conversation: Conversation) -> ChatPrompt:
        if conversation.ending == "continue":
            return self._continue(conversation)
        text = self._render(conversation)
        return ChatPrompt(text, self._start_after(text))

    def encode(self, text: str, owner: str) -> Encoded:
        """Only the template's own markup becomes special tokens.

        Turns that the same `owner` has sent before are not tokenised again.
        """
        return Encoded(self._token_cache.encode(self._reserved.parts(text), owner))

    def parser(self, start: Start, choice: ToolChoice, options: ParserOptions) -> OutputParser:
        return OutputParser(self._splitter(start, choice), self.syntax, choice, options)

    def grammar(self, start: Start, choice: ToolChoice, answer: Constraint | None) -> Grammars:
        """Empty if the output is free."""
        lark = Lark(self._tokenizer, self.syntax.tags)
        return self._grammar_writer(lark, start, choice).write(answer)

    def _structural(self, added: Iterable[str]) -> list[str]:
        """The added tokens that a caller's text must not spell, beside the special ones."""
        return [word for word in added if word in self._found.written]

    def _splitter(self, start: Start, choice: ToolChoice) -> Splitter:
        return TagSplitter(self.tags, start, self.syntax.end_of_reasoning(choice))

    def _grammar_writer(self, lark: Lark, start: Start, choice: ToolChoice) -> GrammarWriter:
        return TagGrammarWriter(lark, self.syntax, start, choice, self.tags)

    def _render(self, conversation: Conversation, tail: str = "") -> str:
        """`tail` is added to the last message."""
        template, abilities = self._found.for_tools if conversation.tools else self._found.plain
        if not template.source:
            advice = "use /v1/completions, or serve it with --chat-template"
            raise ApiError(f"this model has no chat template: {advice}", "messages")
        if conversation.tools and (failure := self._found.failure_on_calls):
            advice = "serve it with --tool-call-parser or --chat-template"
            raise ApiError(
                f"tools: the chat template fails on calls ({failure}): {advice}", "tools"
            )
        marker = Marker(self._reserved)
        adapter = self.adapter(abilities, self.syntax, marker, self.own_tags)
        try:
            turns, tools = adapter.adapt(conversation)
            variables = marker.json(conversation.variables)
        except RecursionError:
            raise ApiError("messages: a call's arguments nest too deeply", "messages") from None
        turns[-1]["content"] += tail
        new_turn = conversation.ending == "new turn"
        try:
            return template.render(turns, tools, variables, new_turn, abilities.waived)
        except Exception as error:  # templates meet a bad conversation with any kind of error
            cause = unmarked(str(error))
            raise ApiError(f"messages: the chat template says: {cause}", "messages") from error

    def _start_after(self, prompt: str) -> Start:
        ending = prompt.rstrip()
        if not self._found.may_reason or ending.endswith(self.tags.closing):
            return "answer"
        opened = self._found.always_reasons or ending.endswith(self.tags.opening)
        return "opened" if opened else "optional"

    def _continue(self, conversation: Conversation) -> ChatPrompt:
        """The prompt ends inside its last message."""
        opening, closing, _ = self.tags
        last = conversation.messages[-1]
        marker = Marker(self._reserved)
        begun = marker.text(last.text, keep=self.own_tags if last.role == "assistant" else ())
        if last.reasoning:
            begun = self.tags.write(marker.text(last.reasoning), begun or None)

        rendered = self._render(conversation, tail=CONTINUE_HERE + " ")
        text, found, rest = rendered.rpartition(CONTINUE_HERE)
        if not rest.startswith(" "):  # the template trims its messages
            text = text.rstrip()
        if not found or not (last.calls or text.rstrip().endswith(begun.strip())):
            text = self._as_generated(conversation, begun)

        if not begun.strip():
            return ChatPrompt(text, self._start_after(text))
        head = text.rpartition(begun.strip())[0].rstrip()
        opened = head.endswith(opening) or begun.lstrip().startswith(opening)
        inside = self._found.may_reason and opened and closing not in begun
        return ChatPrompt(text, "continued" if inside else "answer")

    def _as_generated(self, conversation: Conversation, begun: str) -> str:
        """Templates drop past reasoning, so write a turn that has some as the model would have."""
        head = self._before_last(conversation)
        if begun.startswith(self.tags.opening):  # in place of the tags that the prompt ends with
            for tag in (self.tags.closing, self.tags.opening):
                if head.rstrip().endswith(tag):
                    head = head.rpartition(tag)[0]
        return head + begun

    def _before_last(self, conversation: Conversation) -> str:
        """The prompt from which the model would have written the last message."""
        *earlier, last = conversation.messages
        if not earlier or last.role != "assistant":
            raise ApiError("messages: the template cannot continue the last one", "messages")
        return self._render(replace(conversation, messages=earlier, ending="new turn"))
