"""OpenAI's chat completions, translated onto a conversation and back."""

import json
from typing import Any, Literal

from msgspec.structs import replace
from pydantic import ConfigDict, Field

from finback.engine.messages import Logprob
from finback.server.api.content import (
    Content,
    check_readable,
    message_of,
    newest_user_turn,
    reasoning_of,
)
from finback.server.api.conversation import (
    ConversationRequest,
    Function,
    Mode,
    chat_jobs,
    choose_tools,
    shown_format,
)
from finback.server.api.openai import OpenAIAdapter, OpenAIRequest, most_logprobs
from finback.server.chat.conversation import Call, Conversation, Ending, Message, Role, Tool
from finback.server.choice import Delta
from finback.server.errors import ApiError
from finback.server.generation import Generation
from finback.server.schemas import Json, Many, Schema, Top, without_nulls
from finback.server.service import Service


class CalledFunction(Schema):
    name: str
    arguments: str | Json = "{}"


class ToolCall(Schema):
    id: str = ""
    function: CalledFunction

    def call(self) -> Call:
        arguments = self.function.arguments
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        return Call(self.id, self.function.name, text)


class ChatMessage(Schema):
    model_config = ConfigDict(extra="allow")  # templates read `name`, `tool_call_id` and the like

    role: Role
    content: Content = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Many[ToolCall] = Field(default_factory=list)
    function_call: None = None  # the form before `tool_calls`, which would be dropped

    def message(self) -> Message:
        message = message_of(self.role, self.content)
        return replace(
            message,
            text=message.text or self.refusal,
            reasoning=self.reasoning_content or self.reasoning or reasoning_of(self.content),
            calls=[call.call() for call in self.tool_calls],
            extra={key: value for key, value in (self.model_extra or {}).items() if value},
        )


class ChatTool(Schema):
    type: Literal["function"]
    function: Function
    written: Json

    @classmethod
    def prepared(cls, data: Json) -> Json:
        return data | {"written": data}

    def tool(self) -> Tool:
        """The template gets the caller's keys in the caller's order, as from transformers."""
        function = self.function
        definition = self.written | {"function": without_nulls(self.written["function"])}
        return Tool(function.name, function.parameters, function.strict, definition)


class Named(Schema):
    name: str


class NamedChoice(Schema):
    type: Literal["function"] = "function"
    function: Named


class AllowedTools(Schema):
    mode: Mode
    tools: Many[NamedChoice]


class AllowedChoice(Schema):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Thinking(Schema):
    """DeepSeek's API has this switch."""

    type: Literal["enabled", "adaptive", "disabled"]


class Reasoning(Schema):
    """OpenRouter's clients send this one."""

    effort: str | None = None
    enabled: bool | None = None


class ChatRequest(OpenAIRequest, ConversationRequest):
    messages: Many[ChatMessage] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Top = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    thinking: bool | Thinking | None = None
    verbosity: str | None = None
    tools: Many[ChatTool] = Field(default_factory=list)
    tool_choice: Mode | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True

    def conversation(self) -> Conversation:
        if (newest := newest_user_turn([each.role for each in self.messages])) is not None:
            check_readable(self.messages[newest].content, "messages")
        tools = [] if self.tool_choice == "none" else [each.tool() for each in self.tools]
        choice = self.tool_choice
        if isinstance(choice, NamedChoice):
            chosen = choose_tools(tools, "required", [choice.function.name], parallel=False)
        elif isinstance(choice, AllowedChoice):
            names = {each.function.name for each in choice.allowed_tools.tools}
            chosen = choose_tools(tools, choice.allowed_tools.mode, names, self.parallel_tool_calls)
        else:
            chosen = choose_tools(tools, choice, None, self.parallel_tool_calls)
        thinking = self.reasoning.enabled if self.thinking is None else self.thinking
        if isinstance(thinking, Thinking):
            thinking = thinking.type != "disabled"
        effort = self.reasoning_effort or self.reasoning.effort
        variables = self.variables(thinking, effort, verbosity=self.verbosity)
        messages = [each.message() for each in self.messages]
        shown = shown_format(self.response_format, "response_format")
        return Conversation(messages, tools, chosen, variables, self._ending(), shown)

    def _ending(self) -> Ending:
        if not self.continue_final_message:
            return "new turn" if self.add_generation_prompt else "none"
        if self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set:
            message = "give only one of add_generation_prompt and continue_final_message"
            raise ApiError(message, "add_generation_prompt")
        return "continue"


class Chat(OpenAIAdapter):
    """One chat completion. A choice's blocks become one message."""

    route = "/v1/chat/completions"
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, key: int, body: Any) -> None:
        request = ChatRequest.model_validate(body)
        super().__init__(service, request)
        self._top = request.top_logprobs if request.logprobs or request.top_logprobs else None
        self._told_of_prompt = False
        self._call_counts = [0] * request.n
        self.jobs = chat_jobs(
            service,
            key,
            request,
            request.conversation(),
            "messages",
            top_logprobs=most_logprobs(self._top, request.prompt_logprobs),
            score_prompt=request.prompt_logprobs is not None,
        )

    def reply(self, generation: Generation) -> Json:
        return super().reply(generation) | self.about_prompt(generation.choices[0])

    def chunks(self, generation: Generation, delta: Delta) -> list[Json]:
        chunks = super().chunks(generation, delta)
        if chunks and not self._told_of_prompt:
            self._told_of_prompt = True
            chunks[0] |= self.about_prompt(delta.choice)
        return chunks

    def usage(self, generation: Generation) -> Json:
        reasoning = sum(choice.reasoning_tokens for choice in generation.choices)
        # OpenAI's place for the count, and SGLang's
        details = {"completion_tokens_details": {"reasoning_tokens": reasoning}}
        return super().usage(generation) | details | {"reasoning_tokens": reasoning}

    def content(self, delta: Delta, first: bool) -> Json:
        choice = delta.choice
        message = self._message(delta) or {"content": ""}
        if first:
            no_text = None if "tool_calls" in message else ""
            message = {"role": "assistant", "content": no_text} | message
        logprobs = None
        if self._top is not None:
            new = slice(delta.tokens.start, delta.tokens.stop)
            entries = map(self._entry, choice.output.tokens[new], choice.output.logprobs[new])
            logprobs = {"content": entries}
        content = {"delta" if self.streamed else "message": message, "logprobs": logprobs}
        if choice.finish and choice.called:
            return content | {"finish_reason": "tool_calls"}
        return content

    def _message(self, delta: Delta) -> Json:
        message: Json = {}
        counts = self._call_counts
        index = delta.choice.index
        for block, text, opens in delta.blocks:
            if block.kind != "call":
                key = "content" if block.kind == "text" else "reasoning_content"
                message[key] = message.get(key, "") + text
                continue
            call: Json = {"function": {"arguments": text}}
            if opens:
                counts[index] += 1
                call |= {"id": f"call_{block.id}", "type": "function"}
                call["function"]["name"] = block.name
            message.setdefault("tool_calls", []).append({"index": counts[index] - 1} | call)
        return message

    def _entry(self, token: int, logprob: Logprob) -> Json:
        def describe(token: int, value: float) -> Json:
            data = list(self.tokenizer.pieces[token])
            return {"token": self.tokenizer.show(token), "logprob": value, "bytes": data}

        top = list(map(describe, logprob.top_tokens[: self._top], logprob.top_values))
        return describe(token, logprob.value) | {"top_logprobs": top}
