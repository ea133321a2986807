"""What the chat APIs share: their common fields, and the way from a conversation to jobs."""

import json
from collections.abc import Collection
from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from finback.server.chat.conversation import THINKING_KEYS, Conversation, Tool, ToolChoice
from finback.server.chat.formats.base import NAME
from finback.server.chat.parser import ParserOptions
from finback.server.errors import ApiError, ContextFull
from finback.server.generation import tenant_salt
from finback.server.jobs import ChatOutput, Job
from finback.server.schemas import GenerationRequest, Json, ResponseFormat, Schema
from finback.server.service import Service
from finback.server.text.length import Encode, Overflow, joint_overflow, overflow

Mode = Literal["auto", "none", "required"]
ToolName = Annotated[str, Field(pattern=f"^{NAME}$")]

MAX_TOKENISED = 2**19  # in one text, unless the context is longer
RENDERED_UNCOUNTED = 2**23  # characters of a conversation: about twice what a million tokens have


class Function(Schema):
    """A tool's definition, as chat nests it and Responses does not."""

    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def tool(self) -> Tool:
        function = self.model_dump(include={"name", "description"}, exclude_none=True)
        if self.parameters is not None:
            function["parameters"] = self.parameters
        definition = {"type": "function", "function": function}
        return Tool(self.name, self.parameters, self.strict, definition)


def json_note(title: str, value: object) -> str | None:
    """For a tool's description, since templates have no other place for further fields."""
    return f"{title}: {json.dumps(value, ensure_ascii=False)}" if value else None


class ConversationRequest(GenerationRequest):
    chat_template_kwargs: Json = Field(default_factory=dict)
    separate_reasoning: bool = True

    def variables(self, thinking: bool | None, effort: str | None, **hints: object) -> Json:
        """For the template. Each hint does whatever the template makes of it."""
        if thinking is None and effort is not None:
            thinking = effort != "none"
        asked = dict.fromkeys(THINKING_KEYS, thinking) | {"reasoning_effort": effort}
        given = {name: value for name, value in (asked | hints).items() if value is not None}
        return given | self.chat_template_kwargs

    def encoder(self, service: Service, key: int) -> Encode:
        return partial(service.chat.encode, owner=tenant_salt(key, self.salt()))


def choose_tools(
    tools: list[Tool], mode: Mode, names: Collection[str] | None, parallel: bool
) -> ToolChoice:
    """`names` narrows the tools."""
    if mode == "none":
        return ToolChoice()
    if unknown := set(names or ()).difference(tool.name for tool in tools):
        raise ApiError(f"tool_choice: tools holds no function {min(unknown)!r}", "tool_choice")
    chosen = [tool for tool in tools if names is None or tool.name in names]
    if mode == "required" and not chosen:
        raise ApiError("tool_choice: tools holds no function to call", "tool_choice")
    return ToolChoice(chosen, forced=mode == "required", parallel=parallel)


def shown_format(asked: ResponseFormat | None, field: str) -> Json | None:
    """For `Conversation.response_format`."""
    if not asked or asked.type == "text":
        return None
    if asked.type == "json_object":
        return {"type": "json_object"}
    (schema,) = asked.constraints(field)
    return schema.value


def early_overflow(conversation: Conversation, encode: Encode, most: int) -> Overflow | None:
    """Shows that a huge conversation is too long, without rendering it.

    A template copies a text several times in one hold of the GIL, and one emoji in the text makes
    every character of every copy take four bytes.
    """
    texts = conversation.texts()
    if sum(map(len, texts)) <= RENDERED_UNCOUNTED:
        return None
    return joint_overflow(texts, encode, most, counted=2 * most)


def count_tokens(service: Service, encode: Encode, conversation: Conversation) -> int:
    """Whatever the context holds. A huge prompt is counted in slices, within a few tokens each."""
    text = service.chat.render(conversation).text
    most = max(service.max_length, MAX_TOKENISED)
    found = overflow(text, encode, most, counted=float("inf"))
    return found.tokens if found else len(encode(text).tokens)


def chat_jobs(
    service: Service,
    key: int,
    request: ConversationRequest,
    conversation: Conversation,
    field: str,
    top_logprobs: int | None = None,
    score_prompt: bool = False,
    cut_calls: bool = True,
) -> list[Job]:
    """`field` is the one that holds the conversation. `ParserOptions` explains `cut_calls`."""
    chat = service.chat
    encode = request.encoder(service, key)
    context = service.max_length
    may_be_cut = service.options.allow_auto_truncate
    if not may_be_cut and (found := early_overflow(conversation, encode, context - 1)):
        raise ContextFull(field, found.tokens, context)
    rendered = chat.render(conversation)
    prompt = service.jobs.prompt(rendered.text, field, encode)
    answer = request.constraint()
    choice = conversation.choice
    start = rendered.start if request.separate_reasoning else "answer"
    options = ParserOptions(request.stream, cut_calls, strict_enforced=answer is None)
    continued = conversation.ending == "continue" and bool(conversation.messages[-1].text)
    output = ChatOutput(
        grammars=chat.grammar(rendered.start, choice, answer),
        pieces=chat.pieces,
        parser=partial(chat.parser, start, choice, options),
        strip_space=service.tokenizer.pads_first_word and not continued and not answer,
    )
    params = service.jobs.with_model_defaults(request)
    prompt_logprobs_from = 1 if score_prompt else None
    return service.jobs.build(
        [prompt], [params], context, top_logprobs, prompt_logprobs_from, output
    )
