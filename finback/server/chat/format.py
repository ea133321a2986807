"""A model's chat format: how its conversations are written, read back and constrained."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from finback.config import Options
from finback.server.chat.adapter import RESULT_TAGS, Adapter
from finback.server.chat.conversation import Conversation, ToolChoice
from finback.server.chat.formats import TOOL_FORMATS
from finback.server.chat.grammar import GrammarWriter
from finback.server.chat.parser import OutputParser, ParserOptions
from finback.server.chat.probes import Abilities, Probes
from finback.server.chat.reasoning import ReasoningTags, Start
from finback.server.chat.reserved import MARK, Marker, ReservedTokens, unmarked
from finback.server.chat.template import Template, find_sources
from finback.server.chat.token_cache import TokenCache
from finback.server.errors import ApiError
from finback.server.grammar.build import Constraint, Grammars
from finback.server.text.tokenizer import Encoded, Tokenizer

CONTINUE_HERE = f"{MARK}continue{MARK}"


class ChatPrompt(NamedTuple):
    text: str  # with marks in it: only `ChatFormat.encode` can tokenise it
    start: Start


class _Variant(NamedTuple):
    template: Template
    abilities: Abilities


class ChatFormat:
    """The checkpoint's template, with the call syntax and the reasoning that probes find in it."""

    tags = ReasoningTags()

    def __init__(self, folder: Path, tokenizer: Tokenizer, options: Options) -> None:
        sources = find_sources(folder, tokenizer, options.chat_template)
        self.source = sources.get("default", "")
        compiled = cache(lambda source: Template(source, tokenizer.named_tokens))
        plain = compiled(self.source)
        for_tools = compiled(sources.get("tool_use", self.source))
        plain_probes = Probes(plain, with_tools=False)
        tool_probes = Probes(for_tools, with_tools=True)

        parser = options.tool_call_parser
        self.syntax = TOOL_FORMATS[tool_probes.call_syntax() if parser == "auto" else parser]
        self._plain = _Variant(plain, plain_probes.abilities(self.syntax))
        self._for_tools = _Variant(for_tools, tool_probes.abilities(self.syntax))
        self._always_reasons = options.reasoning_parser == "deepseek-r1"
        self._may_reason = (
            options.reasoning_parser != "auto"
            or self.tags.closing in tokenizer.added
            or plain_probes.reasons(self.tags)
        )

        self._own_tags = (*self.tags, *self.syntax.tags)
        written = "\0".join([*sources.values(), *plain_probes.prompts, *tool_probes.prompts])
        # Some tokenizers add ordinary words or runs of spaces, which are no markup.
        used = [word for word in tokenizer.added if re.search(r"[^\w\s]", word) and word in written]
        self._reserved = ReservedTokens(tokenizer, [*used, *self._own_tags, *RESULT_TAGS])
        self._token_cache = TokenCache(self._reserved.encode)
        # The parser must see its tags, also those that the tokenizer marks special.
        self.pieces = tokenizer.pieces_showing(self._own_tags)
        self._grammars = GrammarWriter(tokenizer, self.tags, self.syntax)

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
        return OutputParser(self.tags, start, self.syntax, choice, options)

    def grammar(self, start: Start, choice: ToolChoice, answer: Constraint | None) -> Grammars:
        """Empty if the output is free."""
        return self._grammars.write(start, choice, answer)

    def _render(self, conversation: Conversation, tail: str = "") -> str:
        """`tail` is added to the last message."""
        template, abilities = self._for_tools if conversation.tools else self._plain
        if not template.source:
            advice = "use /v1/completions, or serve it with --chat-template"
            raise ApiError(f"this model has no chat template: {advice}", "messages")
        marker = Marker(self._reserved)
        adapter = Adapter(abilities, self.syntax, marker, self._own_tags)
        try:
            turns, tools = adapter.adapt(conversation)
            variables = marker.json(conversation.variables)
        except RecursionError:
            raise ApiError("messages: a call's arguments nest too deeply", "messages") from None
        turns[-1]["content"] += tail
        try:
            return template.render(turns, tools, variables, conversation.ending == "new turn")
        except Exception as error:  # templates meet a bad conversation with any kind of error
            cause = unmarked(str(error))
            raise ApiError(f"messages: the chat template says: {cause}", "messages") from error

    def _start_after(self, prompt: str) -> Start:
        ending = prompt.rstrip()
        if not self._may_reason or ending.endswith(self.tags.closing):
            return "answer"
        return (
            "opened" if self._always_reasons or ending.endswith(self.tags.opening) else "optional"
        )

    def _continue(self, conversation: Conversation) -> ChatPrompt:
        """The prompt ends inside its last message."""
        opening, closing = self.tags
        last = conversation.messages[-1]
        marker = Marker(self._reserved)
        begun = marker.text(last.text, keep=self._own_tags if last.role == "assistant" else ())
        if last.reasoning:
            answer = f"\n{closing}\n\n{begun}" if begun else ""
            begun = f"{opening}\n{marker.text(last.reasoning)}{answer}"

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
        inside = self._may_reason and opened and closing not in begun
        return ChatPrompt(text, "continued" if inside else "answer")

    def _as_generated(self, conversation: Conversation, begun: str) -> str:
        """Templates drop past reasoning, so write a turn that has some as the model would have."""
        opening, closing = self.tags
        *earlier, last = conversation.messages
        if not earlier or last.role != "assistant":
            raise ApiError("messages: the template cannot continue the last one", "messages")
        head = self._render(replace(conversation, messages=earlier, ending="new turn"))
        before, tag, after = head.rpartition(opening)
        reopened = tag and after.strip() in ("", closing) and begun.startswith(opening)
        return (before if reopened else head) + begun
