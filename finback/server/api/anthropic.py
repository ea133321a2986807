"""Anthropic's Messages API, translated onto a chat and back."""

import uuid
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field

from finback.server.api.blocks import BlockTranslation
from finback.server.api.conversation import Block, chat_prompt
from finback.server.errors import ApiError
from finback.server.generation import Choice
from finback.server.schemas import ChatRequest, Json, Many, Schema, TextPart, joined
from finback.server.service import Service

DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Thinking(Schema):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Schema):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(Schema):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[TextPart] = ""


class Turn(Schema):
    role: Literal["user", "assistant", "system"]
    content: str | Many[TextPart | Thinking | ToolUse | ToolResult]

    def messages(self) -> list[Json]:
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        results = [
            {"role": "tool", "tool_call_id": b.tool_use_id, "content": joined(b.content)}
            for b in self.content
            if isinstance(b, ToolResult)
        ]
        calls = [
            {"id": b.id, "function": {"name": b.name, "arguments": b.input}}
            for b in self.content
            if isinstance(b, ToolUse)
        ]
        text = joined([b for b in self.content if isinstance(b, TextPart)])
        reasoning = "".join(b.thinking for b in self.content if isinstance(b, Thinking))
        own = {
            "role": self.role,
            "content": text,
            "tool_calls": calls,
            "reasoning_content": reasoning,
        }
        return results if results and not text else [*results, own]


class Tool(Schema):
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool = False


class Typed(Schema):
    type: str


class ToolChoice(Schema):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def chat_fields(self) -> Json:
        choices = {"any": "required", "tool": {"function": {"name": self.name}}}
        several = not self.disable_parallel_tool_use
        return {"tool_choice": choices.get(self.type, self.type), "parallel_tool_calls": several}


class OutputConfig(Schema):
    format: Json | None = None


class CountRequest(Schema):
    messages: Annotated[Many[Turn], Field(min_length=1)]
    system: str | Many[TextPart] = ""
    tools: Many[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Typed | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None  # its earlier name

    def chat(self, **fields: Any) -> ChatRequest:
        messages = [{"role": "system", "content": joined(self.system)}] if self.system else []
        messages += [message for turn in self.messages for message in turn.messages()]
        functions = (
            t.model_dump(exclude={"input_schema"}) | {"parameters": t.input_schema}
            for t in self.tools
        )
        if self.thinking:
            fields["reasoning_effort"] = "none" if self.thinking.type == "disabled" else "high"
        fields["response_format"] = self.output_config.format or self.output_format
        return ChatRequest.model_validate(
            {
                "messages": messages,
                "tools": [{"type": "function", "function": each} for each in functions],
                **self.tool_choice.chat_fields(),
                "continue_final_message": messages[-1]["role"] == "assistant",
                **fields,
            }
        )


class MessagesRequest(CountRequest):
    max_tokens: int
    stream: bool = False
    stop_sequences: Any = None  # these are checked as the chat's fields
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    cache_salt: Any = None


def count_tokens(service: Service, body: bytearray) -> Json:
    request = CountRequest.model_validate_json(body).chat()
    return {"input_tokens": len(chat_prompt(service, request).tokens)}


def _arguments(text: str) -> Json:
    """Empty if the model's JSON is broken or was cut short."""
    try:
        return msgspec.json.decode(text, type=dict)
    except (msgspec.MsgspecError, RecursionError):
        return {}


def _content(block: Block, text: str) -> Json:
    if block.kind == "call":
        arguments = _arguments(text)
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.name,
            "input": arguments,
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


class Messages(BlockTranslation):
    def __init__(self, service: Service, body: bytearray) -> None:
        request = MessagesRequest.model_validate_json(body)
        same = {"max_tokens", "stream", "temperature", "top_p", "top_k", "cache_salt"}
        fields = request.model_dump(include=same)
        super().__init__(service, request.chat(stop=request.stop_sequences, **fields))
        self._id = f"msg_{uuid.uuid4().hex}"

    def error(self, error: ApiError) -> Json:
        return error.anthropic_body()

    def whole(self, choice: Choice) -> Json:
        content = [_content(block, block.text) for block in self.blocks]
        return self._message(choice) | {"content": content} | self._ending(choice)

    def _message(self, choice: Choice) -> Json:
        cached = choice.output.cached_tokens
        usage = {
            "input_tokens": len(choice.job.prompt.tokens) - cached,
            "cache_read_input_tokens": cached,
            "output_tokens": choice.count,
        }
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}

    def _ending(self, choice: Choice) -> Json:
        if isinstance(choice.matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.matched}
        called = any(block.kind == "call" for block in self.blocks)
        reason = "max_tokens" if choice.finish == "length" else "tool_use" if called else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def begin(self, choice: Choice) -> list[Json]:
        return [{"type": "message_start", "message": self._message(choice)}]

    def open(self, block: Block) -> list[Json]:
        content = _content(block, "")
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grow(self, block: Block, text: str) -> Json:
        kind, key = DELTAS[block.kind]
        return {
            "type": "content_block_delta",
            "index": block.index,
            "delta": {"type": kind, key: text},
        }

    def close(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def end(self, choice: Choice) -> list[Json]:
        ending = {"delta": self._ending(choice), "usage": self._message(choice)["usage"]}
        return [{"type": "message_delta", **ending}, {"type": "message_stop"}]
